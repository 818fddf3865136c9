"""Recording a policy."""

import contextlib
from collections.abc import Iterator

import numpy as np

from meta_rl.data.dataset import Dataset
from meta_rl.data.env_facts import Env
from meta_rl.data.episodes import Arrays, Episodes
from meta_rl.data.layouts import MAX_BYTES
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.sim.history import past_size
from meta_rl.sim.wrappers import env_actions
from meta_rl.util.errors import UserError

AT_ONCE = 100


def fresh_episodes(
    source: MAMLSampler, count: int, purpose: str, deterministic: bool = False
) -> Iterator[Episodes]:
    """`count` whole episodes of the sampler's policy, each on a task of its own, in batches."""
    for itr, first in enumerate(range(0, count, AT_ONCE)):
        sampler = source.for_purpose(purpose, min(AT_ONCE, count - first))
        with contextlib.closing(sampler):
            sampler.rollouts_per_meta_task = sampler.envs_per_task = 1
            sampler.deterministic = deterministic
            sampler.policy.switch_to_pre_update()
            sampler.set_tasks(sampler.draw_tasks(itr), itr)
            yield sampler.obtain_samples()


def record(
    sampler: MAMLSampler, episodes: int, deterministic: bool = False, purpose: str = "collect"
) -> Dataset:
    """Whole episodes, with the actions that the env carried out and the env's own rewards."""
    width = 2 * sampler.obs_dim + sampler.action_dim + 3
    if 4 * width * sampler.max_path_length * episodes > MAX_BYTES:
        raise UserError(
            f"{episodes:,} episodes could be too large: "
            f"the limit for a dataset is {MAX_BYTES / 1e9:.0f} GB"
        )
    batches = fresh_episodes(sampler, episodes, purpose, deterministic)
    return Dataset.joined([Dataset.of(_arrays(batch, sampler.env)) for batch in batches])


def _arrays(episodes: Episodes, env: Env) -> Arrays:
    terminals, timeouts = np.zeros((2, len(episodes.rewards)), bool)
    terminals[episodes.last_steps], timeouts[episodes.last_steps] = episodes.fell, ~episodes.fell
    observations, lasts = (
        each[:, past_size(env) :] for each in (episodes.observations, episodes.last_observations)
    )
    return {
        "observations": observations,
        "actions": env_actions(env, episodes.actions),
        "rewards": episodes.env_rewards,
        "terminals": terminals,
        "timeouts": timeouts,
        "next_observations": episodes.shifted(observations, lasts),
    }

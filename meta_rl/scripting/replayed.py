"""Episodes that a user recorded in the env's own units, as the sampler would have kept them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch.special import ndtr, ndtri

from meta_rl.data.dataset import Dataset
from meta_rl.data.env_facts import Env, own_horizon, played_space
from meta_rl.data.episodes import Arrays, Ending, Episodes, PathDict
from meta_rl.data.layouts import wanted_names
from meta_rl.data.spaces import (
    Space,
    action_indices,
    action_values,
    bounds,
    flat_actions,
    flatten,
    flatten_rows,
    holds,
)
from meta_rl.nets.policy import Policy
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.sim.history import history_of, present_space
from meta_rl.sim.wrappers import NormalizedEnv
from meta_rl.util.errors import UserError
from meta_rl.util.seeding import stream

KEYS = "observations", "actions", "rewards"
FAR = 0.25  # of the width of the bounds


def as_sampled(
    episodes: Sequence[Mapping[str, Any]] | Dataset, policy: Policy, sampler: MAMLSampler
) -> Episodes:
    """One task's batch, with the distributions that `policy` gives. For a memory, one trial."""
    recorded = _split(episodes, sampler.env) if isinstance(episodes, Dataset) else episodes
    if isinstance(recorded, Mapping) or not isinstance(recorded, Sequence) or not recorded:
        raise UserError("give a list of one episode or more, each a dict, or a Dataset")
    paths = []
    for number, episode in enumerate(recorded):
        try:
            paths.append(_path(episode, policy, sampler))
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise UserError(f"episode {number}: {error}") from None
    batch = Episodes.of(paths)
    if policy.state_size:  # which is shown actions as they were carried out
        if isinstance(sampler.env, NormalizedEnv) and not policy.discrete:
            batch.actions = sampler.env.policy_actions(batch.actions)
        batch.trial_episodes = len(paths)
        return batch
    noise = policy.draw_noise(stream(0), 1, len(batch.rewards))
    _, infos = policy.draw(policy.flat(batch.observations)[None], noise)
    batch.agent_infos = {key: values[0] for key, values in infos.items()}
    if policy.discrete:
        logits = batch.agent_infos["logits"]
        _check_drawn(batch.actions == logits.argmax(-1), np.exp(logits.max(-1)))
    else:
        batch.actions = _as_drawn(batch.actions, batch.agent_infos, sampler.env)
    return batch


def _split(dataset: Dataset, env: Env) -> list[dict[str, Any]]:
    fitted = dataset.fitted_to(history.env if (history := history_of(env)) else env)
    firsts = np.flatnonzero(np.diff(dataset.episode_ids)) + 1
    return [
        {
            "observations": np.vstack(
                [fitted.observations[rows], fitted.next_observations[rows[-1]]]
            ),
            "actions": dataset.actions[rows],  # unclipped, to see how far out they lie
            "rewards": dataset.rewards[rows],
            "terminated": dataset.terminals[rows[-1]],
        }
        for rows in np.split(np.arange(len(dataset)), firsts)
    ]


def _path(episode: Mapping[str, Any], policy: Policy, sampler: MAMLSampler) -> PathDict:
    if not policy.sees_reward and isinstance(episode, Mapping) and "actions" in episode:
        episode = {**episode, "rewards": np.zeros(len(episode["actions"]))}
    if missing := [key for key in KEYS if not isinstance(episode, Mapping) or key not in episode]:
        raise ValueError(f"it needs to be a dict with {', '.join(missing)}")
    env, steps = sampler.env, len(episode["rewards"])
    seen, rewards = _observations(episode["observations"], env), np.ravel(episode["rewards"])
    if (
        not steps
        or len(seen) - steps not in (0, 1)
        or {len(episode["actions"]), len(rewards)} != {steps}
    ):
        raise ValueError(
            f"it has {len(seen)} observations, {len(episode['actions'])} actions and "
            f"{len(rewards)} rewards, and needs one of each for every step"
        )
    actions, rewards = _actions(episode["actions"], played_space(env)), rewards.astype(float)
    for key, values in zip(KEYS, (seen, actions, rewards), strict=True):
        if not np.isfinite(values).all():
            raise ValueError(f"its {key} hold NaN or infinity")
    if history := history_of(env):
        seen = history.of_episode(
            seen, actions if not policy.discrete else action_values(played_space(env), actions)
        )
    shape, dtype = policy.observation_form(env.observation_space)
    seen = seen.astype(dtype).reshape(-1, *shape)
    fell = not policy.state_size and _fell(episode, steps, sampler)  # a memory is not told
    return {
        "observations": seen[:steps],
        "last_observation": seen[-1],
        "actions": actions,
        "rewards": rewards * sampler.reward_scale,
        "env_rewards": rewards,
        "ending": Ending.TERMINATED if fell else Ending.TIME_LIMIT,
    }


def _fell(episode: Mapping[str, Any], steps: int, sampler: MAMLSampler) -> bool:
    """Whether the episode ended by itself, and not by a time limit."""
    names = wanted_names(episode)
    marks = {key: np.any(episode[names[key]]) for key in ("terminals", "timeouts") if key in names}
    if marks:
        return bool(marks["terminals"] if "terminals" in marks else not marks["timeouts"])
    if steps >= sampler.max_path_length or steps == own_horizon(sampler.env):
        return False
    raise ValueError(
        f"it has {steps} steps and the time limit is {sampler.max_path_length}, so it may have "
        "ended by itself or been cut short: add the env's last `terminated` or `truncated` to it"
    )


def _observations(values: Any, env: Env) -> np.ndarray:
    """[n, obs], from the env's own, from an array for each part of a Dict, or from flat rows."""
    space = present_space(env)
    if isinstance(values, Mapping):
        return flatten_rows(space, values)
    if (
        isinstance(values, np.ndarray)
        and values.shape[1:] == (spaces.flatdim(space),) != space.shape
    ):
        return values
    return np.array([flatten(space, value) for value in values])


def _actions(given: Any, space: Space) -> np.ndarray:
    """For a Box, the values carried out. For discrete spaces, the policy's indices."""
    values, size = np.reshape(given, (len(given), -1)).astype(float), int(np.prod(space.shape or 1))
    if values.shape[1] != size:
        raise ValueError(f"its actions have size {values.shape[1]}, and the env's have size {size}")
    if not isinstance(space, spaces.Box):
        if not holds(space, values):
            raise ValueError(f"its actions do not all lie in {space}")
        return action_indices(space, flat_actions(space, values))
    low, high = bounds(space)
    margin = FAR * np.where(np.isfinite(high - low), high - low, 1)
    if (far := (values < low - margin) | (values > high + margin)).any():
        raise ValueError(
            f"the action {values[far.any(1)][0]} lies far outside the bounds of {space}: "
            "give the actions that the env took"
        )
    return values


def _check_drawn(likeliest: np.ndarray, chances: np.ndarray) -> None:
    """Refuses actions that are all the likeliest, unless the policy could well have drawn those."""
    if likeliest.all() and np.prod(chances, dtype=float) < 1e-4:
        raise UserError(
            "these are the policy's most likely actions, which show nothing about better ones: "
            "record with load_policy(DIR, deterministic=False)"
        )


def _as_drawn(values: np.ndarray, infos: Arrays, env: Env) -> np.ndarray:
    """The policy's own actions [steps, action], from those that were carried out.

    Clipping and rounding leave only an interval in which an action was drawn. Drawing it again from
    that part of the Gaussian gives the step the distribution that it has in training.
    """
    space: Any = played_space(env)
    half = 0.0 if space.dtype.kind == "f" else 0.5
    lower, upper = values - half, values + half
    if isinstance(env, NormalizedEnv):
        low, high = bounds(space)
        rounding = 1e-6 * np.where(np.isfinite(high - low), high - low, 0)
        at_low, at_high = values <= low + rounding, values >= high - rounding
        lower, upper = (env.policy_actions(np.clip(end, low, high)) for end in (lower, upper))
        lower[at_low], upper[at_high] = -np.inf, np.inf
    mean, std = infos["mean"].astype(float), np.exp(infos["log_std"].astype(float))
    a, b = ((end - mean) / std for end in (lower, upper))
    sign = np.where(a > 0, -1.0, 1.0)  # the lower tail is the precise one
    ends = [ndtr(torch.tensor(sign * end)) for end in (a, b)]
    _check_drawn((a < 1e-3) & (b > -1e-3), (ends[1] - ends[0]).abs().numpy())
    share = torch.tensor(stream(0, "drawn again").random(values.shape))
    z = sign * ndtri(ends[0] + share * (ends[1] - ends[0])).numpy()
    nearest = np.clip(0, a, b)  # where the interval is a point, or too far out to draw from
    return (mean + std * np.where((a < b) & np.isfinite(z), z, nearest)).astype(infos["mean"].dtype)

"""The sampler: one policy call and one env call advance every episode."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from meta_rl.core import logger
from meta_rl.core.checks import Count, agreed, checked
from meta_rl.core.episodes import Arrays, Ending, Episodes
from meta_rl.core.errors import UserError
from meta_rl.core.normalizer import Normalizer
from meta_rl.core.seeding import next_seed, stream
from meta_rl.core.stats import Moments
from meta_rl.core.threads import get_threads, serial_kernels
from meta_rl.policies import Policy
from meta_rl.rollout import Rollout
from meta_rl.sim.batches import check_runnable, default_horizon, diagnose, make_batch
from meta_rl.sim.protocol import (
    Env,
    EnvBatch,
    check_policy,
    draw_tasks,
    env_name,
    has_tasks,
    space_sizes,
)
from meta_rl.sim.wrappers import NormalizedEnv
from meta_rl.stretches import latest_episodes, roll_stretch

MAX_EPISODES = 10**6  # in one batch
MAX_VALUES = 10**9  # observations, actions and adapted parameters in one batch: 4 GB


class MAMLSampler:
    """Exactly `rollouts_per_meta_task` whole episodes of each task.

    `envs_per_task` limits how many of them run at once. `parallel` puts the copies of an env that
    is not one of our families in worker processes. Neither changes the samples.

    With `steps_per_env`, each of those slots takes that many steps a batch instead: it starts a new
    episode when one ends, and carries an open one over to the next batch.
    """

    @checked
    def __init__(
        self,
        env: Any,
        policy: Any,
        rollouts_per_meta_task: Count,
        meta_batch_size: Count | None = None,
        max_path_length: Count | None = None,
        envs_per_task: Count | None = None,
        parallel: bool = False,
        *,
        steps_per_env: Count | None = None,
    ) -> None:
        check_runnable(env)
        if steps_per_env and has_tasks(env):
            raise UserError(
                f"{env_name(env)} gets new tasks each iteration, so it needs whole episodes: "
                "set steps_per_env=null"
            )
        if steps_per_env and (envs_per_task or rollouts_per_meta_task) < rollouts_per_meta_task:
            raise UserError("with steps_per_env all slots run at once: leave envs_per_task out")
        self.steps_per_env, self.deterministic = steps_per_env, False
        self.carry: Arrays | None = None  # the open episodes, between stretches
        self.env, self.policy, self.parallel = env, policy, parallel
        self.meta_batch_size, self.stated_path_length = meta_batch_size, max_path_length
        self.rollouts_per_meta_task = rollouts_per_meta_task
        self.envs_per_task = min(envs_per_task or rollouts_per_meta_task, rollouts_per_meta_task)
        self.obs_dim, self.action_dim = space_sizes(env)
        self.seed, self.purpose = next_seed("sampler"), "train"
        self.itr, self.stage, self.first_task = -1, 0, 0  # with the above, the random streams' key
        self.tasks: list[Any] | None = None
        self.figures: logger.Figures = {}  # of the latest batch
        if isinstance(policy, Policy):
            check_policy(env, policy.obs_dim, policy.action_dim, policy.discrete)
            self.meta_batch_size = policy.task_count("sampler", meta_batch_size)
        if isinstance(env, NormalizedEnv) and (env.normalize_obs or env.normalize_reward):
            if not isinstance(policy, Policy):
                raise UserError("normalize_obs and normalize_reward need one of our policies")
            if env.normalize_obs:
                policy.obs_normalizer = policy.obs_normalizer or Normalizer(env.obs_alpha)
            if env.normalize_reward:
                policy.reward_normalizer = policy.reward_normalizer or Normalizer(env.reward_alpha)

    @property
    def num_tasks(self) -> int:
        self.meta_batch_size = self.meta_batch_size or getattr(self.policy, "meta_batch_size", None)
        if self.meta_batch_size is None:
            raise UserError("give meta_batch_size to the sampler, the policy or the algorithm")
        return self.meta_batch_size

    @property
    def max_path_length(self) -> int:
        return self.stated_path_length or default_horizon(self.env)

    @property
    def steps_per_slot(self) -> int:
        """The most steps that a slot takes in one batch."""
        return self.steps_per_env or self.max_path_length

    def join(self, env: Env, algo: Any, processor: Any) -> None:
        """Settles what a trainer's parts must agree on."""
        if env.unwrapped is not self.env.unwrapped:
            raise UserError("the env given is not the sampler's: make the sampler with that env")
        self.meta_batch_size = agreed(
            "meta_batch_size", sampler=self.meta_batch_size, algorithm=algo.meta_batch_size
        )
        self.stated_path_length = agreed(
            "max_path_length",
            sampler=self.stated_path_length,
            algorithm=getattr(algo, "max_path_length", None),
            processor=getattr(processor, "max_path_length", None),
        )
        self.check_size()

    def check_size(self) -> None:
        episodes = self.num_tasks * self.rollouts_per_meta_task
        per_step = self.obs_dim + 3 * self.action_dim
        adapted = self.num_tasks * len(getattr(self.policy, "params", ()))
        values = episodes * self.steps_per_slot * per_step + adapted
        if episodes > MAX_EPISODES or values > MAX_VALUES:
            raise UserError(
                f"a batch of {episodes:,} episodes × {self.steps_per_slot:,} steps is too large: "
                f"the limits are {MAX_EPISODES:,} episodes and {MAX_VALUES:,} stored numbers"
            )

    @cached_property
    def envs(self) -> EnvBatch:
        self.check_size()
        size = self.num_tasks * self.envs_per_task
        return make_batch(self.env, size, get_threads(), self.parallel)

    def draw_tasks(self, itr: int, fixed: Any = None) -> list[Any]:
        """That iteration's tasks, or the `fixed` one in every place."""
        self.check_size()
        if fixed is not None:
            return [fixed] * self.num_tasks
        return draw_tasks(self.env, self.num_tasks, stream(self.seed, self.purpose, "tasks", itr))

    def update_tasks(self) -> None:
        self.set_tasks(self.draw_tasks(self.itr + 1))

    def set_tasks(self, tasks: Sequence[Any], itr: int | None = None) -> None:
        """Begins the next iteration, or iteration `itr`, on these tasks."""
        if len(tasks) != self.num_tasks:
            raise UserError(f"expected {self.num_tasks} tasks, got {len(tasks)}")
        self.tasks, self.itr, self.stage = list(tasks), self.itr + 1 if itr is None else itr, 0
        self.envs.set_tasks(self.tasks)

    def obtain_samples(self, log: bool = False, log_prefix: str = "") -> Episodes:
        if self.tasks is None:
            self.update_tasks()
        key = (self.seed, self.purpose, self.itr, self.stage)
        rngs = [stream(*key, self.first_task + task) for task in range(self.num_tasks)]
        self.stage += 1
        with serial_kernels():
            rollout = Rollout(self, rngs)
            (self._roll_stretch if self.steps_per_env else self._roll_episodes)(rollout, rngs)
            episodes = rollout.episodes()
        seconds = {name: Moments.of(np.array([value])) for name, value in rollout.seconds.items()}
        own = latest_episodes(self.carry) if self.carry else diagnose(self.env, episodes)
        self.figures = episode_figures(episodes) | own | seconds
        if log:
            logger.log_figures(seconds, log_prefix)
        return episodes

    def _roll_stretch(self, rollout: Rollout, rngs: list[np.random.Generator]) -> None:
        shape = (self.rollouts_per_meta_task, self.steps_per_slot + 1)
        starts = np.concatenate([self.envs.draw_starts(rng, shape[0] * shape[1]) for rng in rngs])
        starts = starts.reshape(-1, shape[1], *starts.shape[1:])
        self.carry = roll_stretch(rollout, starts, self.carry)

    def _roll_episodes(self, rollout: Rollout, rngs: list[np.random.Generator]) -> None:
        rollouts = self.rollouts_per_meta_task
        starts = np.concatenate([self.envs.draw_starts(rng, rollouts) for rng in rngs])
        task, episode = np.divmod(np.arange(len(starts)), rollouts)
        wave, seat = np.divmod(episode, self.envs_per_task)
        sims = task * self.envs_per_task + seat
        for current in range(wave.max() + 1):
            live = np.flatnonzero(wave == current)
            rollout.reset(live, sims[live], starts[live])
            for t in range(self.max_path_length):
                live = live[~rollout.step(t, live, sims[live])]
                if not len(live):
                    break

    def share(self, first: int, count: int, policy: Policy) -> Self:
        """A sampler of its own for `count` tasks, which gives them what this one would."""
        other = copy.copy(self)
        other.first_task, other.meta_batch_size, other.tasks = first, count, None
        other.policy = copy.deepcopy(policy)
        return other

    def apart(self, purpose: str, count: int | None = None, policy: Policy | None = None) -> Self:
        """A sampler of whole episodes with a copy of the policy, on streams that training lacks."""
        other = self.share(0, count or self.num_tasks, policy or self.policy)
        other.purpose, other.itr, other.steps_per_env = purpose, -1, None
        return other

    def close(self) -> None:
        if "envs" in vars(self):
            vars(self).pop("envs").close()
            self.tasks = self.carry = None

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "envs"}
        return state | {"tasks": None, "carry": None}


def episode_figures(episodes: Episodes) -> logger.Figures:
    figures = {
        "{}Return": Moments.of(episodes.row_sums(episodes.env_rewards)[episodes.whole]),
        "NumTrajs": int((episodes.endings != Ending.CUT).sum()),
        "AveragePathLength": Moments.of(episodes.lengths[episodes.whole]),
        "NumDiverged": int((episodes.endings == Ending.DIVERGED).sum()),
    }
    if "log_std" in episodes.agent_infos:
        log_std = episodes.agent_infos["log_std"][episodes.last_steps]
        figures["AveragePolicyStd"] = Moments.of(np.exp(log_std).ravel())
    return figures


MetaSampler = MAMLSampler

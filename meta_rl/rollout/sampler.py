"""The sampler: one policy call and one env call advance every episode."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from gymnasium.spaces import Discrete
from pydantic import Field

from meta_rl.data.env_facts import (
    Env,
    default_horizon,
    env_name,
    has_tasks,
    is_discrete,
    space_sizes,
)
from meta_rl.data.episodes import Arrays, Ending, Episodes
from meta_rl.data.spaces import choices
from meta_rl.nets.acting import as_actor
from meta_rl.nets.normalizer import Normalizer
from meta_rl.nets.policy import Policy
from meta_rl.rollout import divergence
from meta_rl.rollout.collector import EXEC_TIMES, Collector
from meta_rl.rollout.schedules import FixedSteps, Schedule, Trials
from meta_rl.rollout.tasks import TaskSource
from meta_rl.sim.batches import check_horizon, check_runnable, diagnose, make_batch
from meta_rl.sim.protocol import EnvBatch
from meta_rl.sim.shown import TaskReader
from meta_rl.sim.wrappers import NormalizedEnv
from meta_rl.util import logger
from meta_rl.util.checks import Count, agreed, checked
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Only, Role
from meta_rl.util.runtime import get_threads, serial_kernels
from meta_rl.util.seeding import next_seed, stream
from meta_rl.util.stats import Moments

MAX_EPISODES = 10**6  # in one batch
MAX_TRIAL_STEPS = 10_000  # through which a memory is unrolled
MAX_VALUES = 10**9  # observations, actions and adapted parameters in one batch: 4 GB
# A batch's columns beyond the names in `episode_figures`. An env's diagnostics may not take them.
OUR_COLUMNS = {f"{word}Return" for word in ("Average", "Std", "Max", "Min", "AverageDiscounted")}
OUR_COLUMNS |= {"AveragePolicyStd", "ExplainedVariance", *EXEC_TIMES}
PoolSize = Annotated[Count, Field(le=100_000)]


class MAMLSampler:
    """Exactly `rollouts_per_meta_task` whole episodes of each task.

    Args:
        env: A Gymnasium env, perhaps inside `normalize`.
        policy: One of our policies, or anything that has ProMP's `get_actions`.
        rollouts_per_meta_task: The episodes of each task in a batch, or with memory the trials.
        meta_batch_size: The tasks in an iteration. With one task, the copies of the env.
        max_path_length: The time limit. None takes the env's.
        envs_per_task: How many of a task's episodes run at once. It does not change the result.
        parallel: Whether an env that is not batched runs in worker processes. It does not change
            the result.
        steps_per_env: The steps that each copy takes in a batch, starting a new episode when one
            ends and carrying an open one over, with its task and the policy's memory. None takes
            whole episodes.
        train_tasks: Train on a fixed pool of this many tasks. None draws new ones each iteration,
            or takes all of the env's own training set.
        trial_episodes: How many episodes of one task a policy with [memory](methods/rl2.md) plays
            in turn before it forgets them.
    """

    _source: TaskSource | None = None
    labels: Sequence[str] = ()  # the entries of the task that a method learns from
    memory_share = 1.0  # of what all copies of the env may take
    shared_lowest_reward: Callable[[], float] | None = None  # a test's, in place of its own

    @checked
    def __init__(
        self,
        env: Any,
        policy: Any,
        rollouts_per_meta_task: Annotated[Count, Role.PLAY],
        meta_batch_size: Annotated[Count | None, Role.PLAY] = None,
        max_path_length: Annotated[Count | None, Role.PLAY] = None,
        envs_per_task: Annotated[Count | None, Role.PLAY, Role.RESUME] = None,
        parallel: Annotated[bool, Role.PLAY, Role.RESUME] = False,
        *,
        steps_per_env: Count | None = None,
        train_tasks: Annotated[PoolSize | None, Only(lambda _, env: has_tasks(env))] = None,
        trial_episodes: Annotated[Count, Role.START] = 1,  # since it names the log's columns
    ) -> None:
        alone = parallel or (
            meta_batch_size == 1 and (envs_per_task or rollouts_per_meta_task) == 1
        )
        check_runnable(env, together=not alone)
        if steps_per_env and (envs_per_task or rollouts_per_meta_task) < rollouts_per_meta_task:
            raise UserError("with steps_per_env all slots run at once: leave envs_per_task out")
        if train_tasks and not has_tasks(env):
            raise UserError(f"train_tasks needs tasks, and {env_name(env)} has none")
        if trial_episodes > 1 and not as_actor(policy).state_size:
            raise UserError("trial_episodes needs a policy with memory")
        self.train_tasks, self.trial_episodes = train_tasks, trial_episodes
        self.steps_per_env, self.deterministic = steps_per_env, False
        self.carry: Arrays | None = None  # the open episodes, between batches
        self.env, self.policy, self.parallel = env, policy, parallel
        self.meta_batch_size, self.stated_path_length = meta_batch_size, max_path_length
        self.rollouts_per_meta_task = rollouts_per_meta_task
        self.envs_per_task = min(envs_per_task or rollouts_per_meta_task, rollouts_per_meta_task)
        self.obs_dim, self.action_dim = space_sizes(env)
        self.seed, self.purpose = next_seed("sampler"), "train"
        self.itr, self.batches, self.first_task = -1, 0, 0  # the rest of the streams' key
        self.tasks: list[Any] | None = None
        self.figures: logger.Figures = {}  # of the latest batch
        if isinstance(policy, Policy):
            _check_policy(env, policy)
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
    def schedule(self) -> Schedule:
        if self.steps_per_env:
            tasks = self._tasks_of_slots() if self.tasks and has_tasks(self.env) else None
            return FixedSteps(self.steps_per_env, self.trial_episodes, tasks, self.itr)
        return Trials(self.max_path_length, self.envs_per_task, self.trial_episodes)

    def _tasks_of_slots(self) -> np.ndarray:
        return np.fromiter(self.tasks or (), object).repeat(self.rollouts_per_meta_task)

    def join(self, env: Env, algo: Any, processor: Any) -> None:
        """Settles what a trainer's parts must agree on."""
        if env.unwrapped is not self.env.unwrapped:
            raise UserError("the env given is not the sampler's: make the sampler with that env")
        self.meta_batch_size = agreed(
            "meta_batch_size",
            sampler=self.meta_batch_size,
            algorithm=getattr(algo, "meta_batch_size", None),
        )
        self.stated_path_length = agreed(
            "max_path_length",
            sampler=self.stated_path_length,
            algorithm=getattr(algo, "max_path_length", None),
            processor=getattr(processor, "max_path_length", None),
        )
        self.check_size()

    def check_size(self) -> None:
        check_horizon(self.env, self.max_path_length)
        slots = self.num_tasks * self.rollouts_per_meta_task
        remembered = (actor := as_actor(self.policy)).state_size
        if remembered and self.schedule.steps > MAX_TRIAL_STEPS:
            raise UserError(
                f"a trial of trial_episodes={self.trial_episodes:,} × max_path_length="
                f"{self.max_path_length:,} steps is too long: the limit is {MAX_TRIAL_STEPS:,}"
            )
        dtype = actor.observation_form(self.env.observation_space)[1]
        per_step = self.obs_dim // (4 if dtype.itemsize == 1 else 1) + 3 * self.action_dim
        adapted = 0 if remembered else self.num_tasks * len(getattr(self.policy, "params", ()))
        values = slots * self.schedule.steps * (per_step + min(remembered, 256)) + adapted
        episodes = slots * self.trial_episodes
        if episodes > MAX_EPISODES or values > MAX_VALUES:
            steps = self.steps_per_env or self.max_path_length
            raise UserError(
                f"a batch of {episodes:,} episodes × {steps:,} steps is too large: "
                f"the limits are {MAX_EPISODES:,} episodes and {MAX_VALUES:,} stored numbers"
            )

    @cached_property
    def envs(self) -> EnvBatch:
        self.check_size()
        size = self.num_tasks * self.envs_per_task
        return make_batch(
            self.env, size, get_threads(), self.parallel, not self.steps_per_env, self.memory_share
        )

    @cached_property
    def lowest_reward(self) -> float:
        """What a diverged episode is charged for each step that it misses."""
        if self.shared_lowest_reward:
            return self.shared_lowest_reward()
        return divergence.lowest_reward(self.env, self.max_path_length, self.parallel)

    def draw_tasks(self, itr: int, fixed: Any = None) -> list[Any]:
        """That iteration's tasks, or the `fixed` one in every place."""
        self.check_size()
        if fixed is not None:
            return [fixed] * self.num_tasks
        return self.source.batch(self.purpose, itr, self.num_tasks)

    @property
    def source(self) -> TaskSource:
        if not self._source or self._source.seed != self.seed:  # a checkpoint brings its own
            self._source = TaskSource(self.env, self.seed, self.train_tasks)
        return self._source

    def update_tasks(self) -> None:
        """Begins the next iteration, on new training tasks."""
        self.set_tasks(self.draw_tasks(self.itr + 1))

    def set_tasks(self, tasks: Sequence[Any], itr: int | None = None) -> None:
        """Begins an iteration on these tasks.

        Args:
            tasks: A list of `meta_batch_size` tasks.
            itr: The iteration's number, which decides its start states and noise. None is the next.
        """
        if len(tasks) != self.num_tasks:
            raise UserError(f"expected {self.num_tasks} tasks, got {len(tasks)}")
        running = self.tasks is not None and self.carry is not None
        self.tasks, self.itr, self.batches = list(tasks), self.itr + 1 if itr is None else itr, 0
        if not running:  # or else each copy takes its task when its trial is over
            self.envs.set_tasks(self.tasks)

    def obtain_samples(self, log: bool = False, log_prefix: str = "") -> Episodes:
        """One batch of `Episodes` on the present tasks, with the policy as it has adapted.

        Args:
            log: Whether to log the time that the policy and the env took.
            log_prefix: What to put before the names of those columns.
        """
        episodes = self.sample(self.policy)
        if log:
            logger.log_figures({name: self.figures[name] for name in EXEC_TIMES}, log_prefix)
        return episodes

    def sample(self, actor: Any) -> Episodes:
        """One batch on the present tasks, played by the policy or by what adapting made of it."""
        if self.tasks is None:
            self.update_tasks()
        key = (self.seed, self.purpose, self.itr, self.batches)
        rngs = [stream(*key, self.first_task + task) for task in range(self.num_tasks)]
        self.batches += 1
        schedule, actor = self.schedule, as_actor(actor)
        sizes = self.rollouts_per_meta_task, schedule.steps, self.max_path_length
        with serial_kernels():
            collector = Collector(
                self.env,
                self.envs,
                actor,
                rngs,
                *sizes,
                self.deterministic,
                lambda: self.lowest_reward,
                TaskReader(self.env, self.labels).timelines if self.labels else None,
                self.purpose == "train",
            )
            if not self.steps_per_env:
                collector.label(np.arange(collector.size), list(self._tasks_of_slots()))
            self.carry = schedule.play(collector, self.carry)
            episodes = collector.episodes(
                self.reward_scale, self.trial_episodes, not self.steps_per_env
            )
        seconds = {name: Moments.of(np.array([value])) for name, value in collector.seconds.items()}
        self.figures = self.describe(episodes) | seconds
        return episodes

    def describe(self, episodes: Episodes, k: int | None = None) -> logger.Figures:
        """Our figures and the env's for the latest batch, or for episode k of its trials."""
        if k is not None and not self.steps_per_env:
            episodes = episodes.episode_of_each_trial(k)
        ours = episode_figures(episodes) | self.schedule.figures(self.carry, k or 0)
        users = diagnose(self.env, episodes, whole=not self.steps_per_env)
        if "success" in ours:  # the schedule's is over whole episodes
            users.pop("success", None)
        return logger.with_users_figures(ours, users, OUR_COLUMNS)

    @property
    def reward_scale(self) -> float:
        scale = self.env.scale_reward if isinstance(self.env, NormalizedEnv) else 1.0
        normalizer = getattr(self.policy, "reward_normalizer", None)
        return scale / normalizer.std if normalizer else scale

    def share(self, first: int, count: int, policy: Policy) -> Self:
        """A sampler of its own for `count` tasks, which gives them what this one would."""
        other = copy.copy(self)
        other.first_task, other.meta_batch_size, other.tasks = first, count, None
        other.policy, other.memory_share = copy.deepcopy(policy), count / self.num_tasks
        return other

    def for_purpose(
        self, purpose: str, count: int | None = None, policy: Policy | None = None
    ) -> Self:
        """A sampler of single episodes and a copy of the policy, on streams that training lacks."""
        other = self.share(0, count or self.num_tasks, policy or self.policy)
        other.purpose, other.itr, other.steps_per_env = purpose, -1, None
        other.trial_episodes, other.labels, other.memory_share = 1, (), 1
        return other

    def close(self) -> None:
        if "envs" in vars(self):
            vars(self).pop("envs").close()
            self.tasks = self.carry = None

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("envs", "lowest_reward")}
        return state | {"tasks": None, "carry": None, "_source": None}


def _check_policy(env: Env, policy: Policy) -> None:
    """Refuses a policy that cannot act in `env`."""
    space, sizes = env.action_space, (policy.obs_dim, policy.action_dim)
    several = None if isinstance(space, Discrete) else choices(space) or None
    if is_discrete(env) != policy.discrete or several != policy.choices:
        wanted = "CategoricalMLPPolicy" if is_discrete(env) else "GaussianMLPPolicy"
        wanted += f" with choices={list(several)}" if several else ""
        raise UserError(f"{env_name(env)} has the action space {space}: use {wanted}")
    if sizes != space_sizes(env):
        raise UserError(
            f"the policy has (obs_dim, action_dim) = {sizes}, "
            f"but {env_name(env)} needs {space_sizes(env)}"
        )
    if (own := getattr(policy, "action_space", space)) != space:
        raise UserError(f"the policy was made for the actions {own}, but the env takes {space}")
    if policy.reads_bytes(env.observation_space) and getattr(env, "normalize_obs", False):
        raise UserError("a network reads pictures of uint8 as they are: leave normalize_obs out")


def episode_figures(episodes: Episodes) -> logger.Figures:
    figures = {
        "{}Return": Moments.of(episodes.row_sums(episodes.env_rewards)[episodes.whole]),
        "NumTrajs": int((episodes.endings != Ending.CUT).sum()),
        "AveragePathLength": Moments.of(episodes.lengths[episodes.whole]),
        "NumDiverged": int((episodes.endings == Ending.DIVERGED).sum()),
    }
    if "log_std" in episodes.agent_infos:
        totals = episodes.row_sums(np.exp(episodes.agent_infos["log_std"]).astype(float))
        figures["AveragePolicyStd"] = Moments.of((totals.T / episodes.lengths).T.ravel())
    return figures

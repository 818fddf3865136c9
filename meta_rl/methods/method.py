"""What the trainer, a test and a config need of a method."""

import contextlib
import copy
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from meta_rl.data.env_facts import Env, has_tasks, is_discrete
from meta_rl.data.episodes import Episodes
from meta_rl.data.estimates import Estimates
from meta_rl.learn.processors import Processor
from meta_rl.nets.actor import Actor, Remembering
from meta_rl.nets.heads import CategoricalMLPPolicy, GaussianMLPPolicy
from meta_rl.nets.policy import Policy
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Values
from meta_rl.util.logger import Figures
from meta_rl.util.stats import Moments, add_up

Adapting = Literal["memory", "steps", "fine-tuning"] | None
# PPO on a legged robot: many copies take a few steps each between updates.
LONG_EPISODES: Values = {
    "meta_batch_size": 256,
    "steps_per_env": 24,
    "hidden_sizes": (192, 128),
    "hidden_nonlinearity": "relu",
    "normalization_scale": 2,
    "init_std": 0.35,
    "discount": 0.985,
    "gae_lambda": 0.9,
    "entropy_bonus": 0.005,
    "max_epochs": 5,
    "num_minibatches": 8,
    "learning_rate": 5e-4,
    "final_rate_share": 0.2,
    "max_grad_norm": 0.5,
}
LONG_CRITIC: Values = {"critic_sizes": (192, 128), "critic_minibatches": 8}


class Parts(NamedTuple):
    """The classes that a config builds for a method, beside the env, the sampler and the trainer.

    Each gets its keys, and by the names of its arguments the parts that were built before it.
    """

    policy: type
    others: Sequence[tuple[str, type]] = ()  # in order, each with the name that it then goes by
    chosen: Values = {}  # the keys that chose those classes, with the values that applied
    unused: Collection[str] = ()  # their keys, or the shared parts', that could have no effect
    idle: dict[str, str] = {}  # keys that the present values switch off, each with the reason


class Method(ABC):
    """A way to train a policy, and to adapt it. Its keyword arguments are config keys.

    Args:
        policy: The policy to train.

    Attributes:
        policy_class: What a config builds as the policy, whose arguments are keys too. None takes
            the MLP policy for the env's actions.
        defaults: Values for any keys, on top of those of the base classes.
        unused_keys: Keys of the sampler or of `normalize` that would have no effect.
        adapts_by: What a step of a test is. With `memory` it is one more episode that the policy
            has seen. With `steps` it is whatever `adapted` makes of a batch of episodes, and so it
            is with `fine-tuning`, which a test does only if it is asked to. None does not adapt.
        cuts_trials: Whether it takes `steps_per_env` with tasks or a memory. A batch then begins
            in the middle of trials, whose tasks need not be the sampler's `tasks`.
        rounds: The steps that a test takes by default, if not one. A memory's follow from
            `trial_episodes`.
    """

    policy_class: ClassVar[type[Policy] | None] = None
    processor_class: ClassVar[type[Processor] | None] = None
    other_classes: ClassVar[tuple[type, ...]] = ()  # any more that `parts` reads keys from
    unused_keys: ClassVar[tuple[str, ...]] = ()
    adapts_by: ClassVar[Adapting] = None
    cuts_trials: ClassVar[bool] = False

    defaults: ClassVar[Values] = {"n_itr": 1001, "meta_batch_size": 40, "hidden_sizes": (64, 64)}
    defaults |= {"rollouts_per_meta_task": 20}  # all four are those of the ProMP paper
    # These go on top: on an env without tasks, on one with them, where the task changes how the env
    # moves, where the next few rewards are what matters, where a task changes during an episode,
    # and on a body whose episodes are long.
    one_task: ClassVar[Values] = {}
    with_tasks: ClassVar[Values] = {}
    hidden_physics: ClassVar[Values] = {}
    quick_rewards: ClassVar[Values] = {}
    with_changes: ClassVar[Values] = {}
    long_episodes: ClassVar[Values] = {}

    processor: Any = None  # the trainer's
    rounds = 0
    batches = 1  # that an iteration samples

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @classmethod
    def parts(cls, env: Env, values: Values) -> Parts:
        """The classes that a config builds, if they depend on the env or on a key.

        Args:
            env: The env, as the policy will see it.
            values: The keys as they are given.
        """
        policy = cls.policy_class or (
            CategoricalMLPPolicy if is_discrete(env) else GaussianMLPPolicy
        )
        others = [("processor", cls.processor_class)] if cls.processor_class else []
        return Parts(policy, others, unused=cls.unused_keys)

    def join(self, sampler: MAMLSampler, processor: Any, inner_steps: int) -> None:
        """Meets a trainer's other parts. A subclass refuses those that it cannot train with.

        Args:
            sampler: The trainer's sampler.
            processor: Its processor, if `processor_class` names one.
            inner_steps: Its `num_inner_grad_steps`.
        """
        self.processor = processor
        carried = has_tasks(sampler.env) or self.remembers
        if sampler.steps_per_env and carried and not self.cuts_trials:
            raise UserError(
                f"{type(self).__name__} learns from whole episodes here: set steps_per_env=null"
            )
        if self.remembers:
            self.rounds = sampler.trial_episodes - 1
        elif self.learns_to_adapt:
            self.rounds = self.rounds or 1

    def check_env(self, env: Env) -> None:
        """Refuses to train on an env that lacks what training needs, and a test does not."""

    @abstractmethod
    def iterate(self, workers: Workers, progress: float) -> Figures:
        """Samples, and changes `policy.params`. Returns a dict of figures for the log.

        Args:
            workers: They have the iteration's tasks, and the policy as it stands.
            progress: The share of the run that is done.
        """

    def update_normalizers(self, workers: Workers) -> None:
        """Lets `normalize_obs` and `normalize_reward` take in the iteration's samples.

        Call it last, so that the update sees the inputs that the policy acted on.

        Args:
            workers: Those that `iterate` was given.
        """
        for name, normalizer in self.policy.normalizers().items():
            normalizer.update(workers.sum(_moments, name))

    # Adapting

    @property
    def remembers(self) -> bool:
        return self.adapts_by == "memory"

    @property
    def learns_to_adapt(self) -> bool:
        """If not, a run has one score, and any step that a test takes is fine-tuning."""
        return self.adapts_by in ("memory", "steps")

    def actor(self, policy: Policy) -> Policy:
        """A copy of a policy that knows nothing of its task yet, if this method can adapt it."""
        if self.remembers and not policy.state_size:
            raise UserError(f"{type(self).__name__} is for policies with memory")
        return copy.deepcopy(policy).copy(adapted=None, steps_taken=0)

    def adapted(self, actor: Any, episodes: Episodes, rate: float | None = None) -> Actor:
        """A new actor, after one more step of a test. By default it remembers the episodes.

        Args:
            actor: The policy, or what an earlier call gave. It stays as it is.
            episodes: Each task's own.
            rate: The test's `inner_lr` for this step, if it has one.
        """
        if not self.remembers:
            name = type(self).__name__.lower()
            raise UserError(f"{name} does not adapt, so it has no steps to take")
        if rate is not None:
            raise UserError("a policy with memory takes no inner step, so it has no inner_lr")
        return Remembering(actor, episodes)

    def as_control(self, actor: Actor) -> Actor:
        """Who plays the wrong-task control. By default it is that actor as it stands.

        Args:
            actor: What `adapted` gave for another task's episodes.
        """
        return actor

    def estimates(
        self, env: Env, tasks: Sequence[Any], rounds: dict[int, Episodes]
    ) -> Estimates | None:
        """What the policy took the tasks to be, if it can say."""
        return None

    # What lasts

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that lasts beside the policy: dicts and lists of arrays, numbers and text."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the method from a checkpoint.

        Args:
            state: What `state_dict` gave.
        """

    def start_from(self, other: "Method") -> bool:
        """Takes what fits of all that an earlier run has learned beside its policy.

        Returns whether that includes a critic.

        Args:
            other: The method of the run that `init_from` names.
        """
        ours, theirs = self.processor, other.processor
        return bool(ours and theirs and ours.start_from(theirs))

    def follow_edits(self, earlier: Values, of_env: Sequence[str]) -> None:
        """Is told a loaded checkpoint's values of the edited keys, and which make the env."""

    # A method may keep more than a checkpoint should hold, in a file of its own.

    def check_room(self) -> None:
        """Refuses to train if the machine could not hold it."""

    def store(self, folder: Path) -> None:
        """Is called before each checkpoint, and must leave the one before usable."""

    def recover(self, folder: Path | None) -> None:
        """Is called before training goes on, in the folder of the checkpoint that was loaded."""

    def __getstate__(self) -> dict[str, Any]:
        """Workers are sent the method, and need none of a processor's data."""
        return vars(self) | {"processor": None}


class LearnedReward:
    """What `method=` chooses: a model that takes the place of the env's reward, or adds to it."""

    wrapper: ClassVar[type | None] = None  # for the env
    other_classes: ClassVar[tuple[type, ...]] = ()  # whose arguments are keys too

    @classmethod
    def parts(cls, env: Env, values: Values, parts: Parts) -> Parts:
        """From those of the single-task method that learns from it."""
        return parts

    @staticmethod
    def assess(
        sampler: MAMLSampler, processor: Any, title: str, folder: Path, deterministic: bool
    ) -> Iterator[str]:
        """Writes its own test figures into `folder`, and yields the lines to show."""
        return iter(())


class Stopwatch:
    """Adds up the seconds in each phase of an iteration, by their column in the log."""

    def __init__(self) -> None:
        self.seconds: Figures = defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, column: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[column] += time.perf_counter() - began


def _moments(shard: Shard, field: str) -> Moments:
    arrays = (getattr(stage.episodes, field) for stage in shard.samples)
    return add_up(Moments.of(a.reshape(len(a), -1) if a.ndim > 2 else a) for a in arrays)

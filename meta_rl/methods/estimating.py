"""PPO on an estimate of the task that supervised learning gives: the rest of `identify` and RMA."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from meta_rl.data.env_facts import Env
from meta_rl.data.samples import PooledSamples, Processed
from meta_rl.learn.critic import MLPBaseline
from meta_rl.learn.optim import Weights
from meta_rl.learn.processors import SampleProcessor
from meta_rl.learn.stage import Batch, Stage
from meta_rl.learn.step_rules import StepRule
from meta_rl.methods.gradient import WithClipping
from meta_rl.methods.method import LONG_CRITIC, LONG_EPISODES, Stopwatch
from meta_rl.nets.actor import Acted, Actor, Remembering, TimeStep
from meta_rl.nets.conditioning import Conditioning
from meta_rl.nets.informed import InformedPolicy
from meta_rl.nets.normalizer import Normalizer
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.sim.shown import TaskReader, task_gain
from meta_rl.util.checks import Count, Names, NonNegative, Positive, Sizes, Width
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Role, configurable, documented
from meta_rl.util.logger import Figures
from meta_rl.util.runtime import on_device
from meta_rl.util.stats import Moments


@configurable
class WithEstimate(InformedPolicy):
    """The actor reads an estimate z after each observation. Its last part is the `estimator`.

    Args:
        identify_entries: The [entries of the task](methods/identify.md#the-estimate) to learn
            from, by name. A config takes all that vary. An `EstimatingPolicy` that is made by hand
            without any learns from the dynamics.
        belief_size: The length of z, which stands for the task.
        estimator_sizes: The widths of the hidden layers of the estimator, of the dynamics model,
            or of RMA's teacher.
        conditioning: [How](methods/identify.md#conditioning) z enters the policy.
    """

    _: KW_ONLY
    identify_entries: Annotated[Names | None, Role.START] = None
    belief_size: Annotated[Count, Field(le=64)] = 8
    estimator_sizes: Sizes = (96, 96)
    conditioning: Annotated[Conditioning, Role.START] = "multiply"

    @property
    def z_size(self) -> int:
        return self.belief_size

    @property
    def label_normalizer(self) -> Normalizer:
        """That of the task's entries."""
        raise NotImplementedError

    def shown(self, z: Tensor) -> Tensor:
        """[..., z_size]: the estimate as the actor and the critic read it."""
        return z


@configurable
class EstimateCritic(MLPBaseline):
    """V(s, z, task). It serves only in training.

    Args:
        policy: An `EstimatingPolicy` or a `StudentPolicy`.
    """

    policy: Any
    _: KW_ONLY

    def __post_init__(self) -> None:
        if not isinstance(self.policy, WithEstimate):
            raise UserError("EstimateCritic needs an EstimatingPolicy or a StudentPolicy")
        self.extra_inputs = self.policy.z_size + len(self.policy.identify_entries or ())
        super().__post_init__()

    def _inputs(self, shard: Shard) -> Tensor:
        policy, samples = self.policy, shard.latest
        told = [samples.targets["estimates"]]
        if policy.identify_entries:
            told.append(policy.label_normalizer.of_array(samples.episodes.labels))
        scaled = (policy.tensor(task_gain(each.shape[1]) * each) for each in told)
        return torch.cat([super()._inputs(shard), *scaled], 1)


@documented
class EstimateProcessor(SampleProcessor):
    """GAE within each episode, as for PPO. It keeps beside each step the z that was acted on.

    Args:
        baseline: An `EstimateCritic`.
    """

    def process(self, workers: Workers) -> Figures:
        policy = self.baseline.policy
        workers.map(_add_estimates, policy)
        if policy.identify_entries:  # now, since the first batch's must be standardised too
            policy.label_normalizer.update(workers.sum(_label_moments))
        return super().process(workers)


def _add_estimates(shard: Shard, policy: WithEstimate) -> None:
    z = policy.tensor(shard.latest.episodes.agent_infos["estimate"])
    shard.latest.targets["estimates"] = policy.shown(z).numpy()


def _label_moments(shard: Shard) -> Moments:
    return Moments.of(shard.latest.episodes.labels)


@configurable
class Estimating(WithClipping):
    """Each step is stored with its estimate, so nothing is differentiated through time.

    Args:
        max_epochs: PPO's passes over the batch, unless `target_kl` stops them.
        estimator_learning_rate: The rate of the estimator's Adam. It falls as the policy's does.
        estimator_minibatches: Its Adam steps in an iteration.
    """

    adapts_by, cuts_trials = "memory", True
    policy_class: ClassVar[type[WithEstimate]]
    unused_keys: ClassVar[tuple[str, ...]] = "normalize_reward", "reward_alpha"
    defaults = {
        "max_steps": 2_000_000,
        "meta_batch_size": 32,
        "rollouts_per_meta_task": 1,
        "trial_episodes": 2,
        "normalize_obs": True,
        "normalization_scale": 1,
        "hidden_sizes": (96, 96),
        "hidden_nonlinearity": "relu",
        "init_std": 0.5,
        "output_gain": 0.01,
        "lookahead": 0.25,
        "bootstrap": True,
        "normalize_adv": True,
        "learning_rate": 1.5e-3,
        "final_rate_share": 0.2,
        "num_minibatches": 8,
        "critic_learning_rate": 2e-3,
        "critic_epochs": 3,
        "critic_minibatches": 16,
    }
    one_task = {"trial_episodes": 1}
    # Here the critic soon knows what a state is worth. With hidden goals it first learns the goals.
    hidden_physics = {"lookahead": 0.5, "gae_lambda": 0.85}
    long_episodes = LONG_EPISODES | LONG_CRITIC
    long_episodes |= {"trial_episodes": 1, "conditioning": "concatenate"}

    policy: Any
    _: KW_ONLY
    max_epochs: Count = 4
    max_grad_norm: Positive | None = 0.5  # or a rare, huge gradient can undo a whole run
    estimator_learning_rate: NonNegative = 4e-3
    estimator_minibatches: Width = 12

    def __post_init__(self) -> None:
        if not isinstance(self.policy, self.policy_class):
            raise UserError(f"{type(self).__name__} is for {self.policy_class.__name__}")
        self.estimator = Weights(self._estimator_params, self.estimator_learning_rate)
        super().__post_init__()

    def join(self, sampler: MAMLSampler, processor: Any, inner_steps: int) -> None:
        super().join(sampler, processor, inner_steps)
        critic = getattr(processor, "baseline", None)
        if not (isinstance(processor, EstimateProcessor) and isinstance(critic, EstimateCritic)):
            raise UserError(
                f"{type(self).__name__} needs an EstimateProcessor with an EstimateCritic"
            )
        self.rounds = max(self.rounds, 1)  # the control needs an episode of another task
        sampler.labels = self.policy.identify_entries or ()

    def check_env(self, env: Env) -> None:
        TaskReader(env, self.policy.identify_entries or ())  # refuses a name that it lacks

    def iterate(self, workers: Workers, progress: float) -> Figures:
        timed, weights = Stopwatch(), self.estimator
        with timed("Time-Sampling"):
            figures = workers.sample(PooledSamples)
        with timed("Time-SampleProc"):
            figures |= self.processor.process(workers)
        with timed("Time-Optimization"):
            figures |= self.update(workers, progress)
        with timed("Time-Estimator"):  # last, so that it learns on the normalisers' new statistics
            weights.params = self._estimator_params
            rate = self.estimator_learning_rate * self.share(progress, self.itr)
            weights.adam.learning_rate = rate
            figures["EstimatorLoss"] = self.fit_estimator(workers)
            self.policy.params = torch.cat([self.meta_params, weights.params])
        return figures | timed.seconds

    @abstractmethod
    def fit_estimator(self, workers: Workers) -> float:
        """Moves `self.estimator`, and returns its mean squared error."""

    @property
    def _estimator_params(self) -> Tensor:
        return self.policy.params[self.policy.places["estimator"]]

    @property
    def meta_params(self) -> Tensor:
        """PPO leaves the estimator alone."""
        return self.policy.params[: self.policy.places["estimator"].start]

    def move_to(self, meta_params: Tensor) -> None:
        self.policy.params = torch.cat([meta_params, self._estimator_params])

    def unroll(
        self, params: Tensor, samples: Sequence[Processed], items: np.ndarray, exact: bool
    ) -> list[Stage]:
        policy, params = self.policy, on_device(params)
        batch = Batch.of(samples[0], items, policy.family, params.dtype)
        seen = policy.normalized(batch.observations), self.acted_on(params, batch)
        return [Stage(params[None], policy.choose(params, *seen), batch, None, policy.actor.shapes)]

    def acted_on(self, params: Tensor, batch: Batch) -> Tensor:
        """The z of each step, [1, steps, z_size]."""
        return batch.targets["estimates"]

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return self.surrogate(stages[-1])

    @property
    def step_rule(self) -> StepRule:
        return self.passes(self.max_epochs)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"estimator_adam": self.estimator.adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.estimator.adam.load_state_dict(state["estimator_adam"])

    def as_control(self, actor: Actor) -> Actor:
        assert isinstance(actor, Remembering)
        return Unconvinced.of(actor)


class Unconvinced(Remembering):
    """Acts on the episodes that it was shown, and takes no evidence from those that it plays.

    One that went on estimating would recover from another task's episodes within a few steps.
    """

    @classmethod
    def of(cls, shown: Remembering) -> "Unconvinced":
        self = cls.__new__(cls)
        vars(self).update(vars(shown))
        return self

    def act(self, state: np.ndarray, step: TimeStep, noise: np.ndarray) -> Acted:
        if step.actions is None:  # the last step that it was shown has yet to be read
            return super().act(state, step, noise)
        return self.actor.act(state, step._replace(actions=None), noise)

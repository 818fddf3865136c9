"""PPO, and its elders VPG, NPG and TRPO. They train one policy, which does not adapt."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal, cast

import torch
from torch import Tensor

from meta_rl.data.env_facts import Env
from meta_rl.learn import losses
from meta_rl.learn.choosing import BASELINES, BaselineKey, default_baseline, find_baseline
from meta_rl.learn.inner import InnerRule
from meta_rl.learn.processors import SampleProcessor
from meta_rl.learn.stage import Stage
from meta_rl.learn.step_rules import StepRule
from meta_rl.methods.gradient import (
    WithAdam,
    WithClipping,
    WithLineSearch,
    WithNaturalStep,
    WithTaskSteps,
)
from meta_rl.methods.method import LONG_CRITIC, LONG_EPISODES, Parts, Stopwatch
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.workers.pool import Workers
from meta_rl.util.checks import Count, NonNegative
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Role, Values, configurable, keys_of, taken
from meta_rl.util.logger import Figures


@configurable
class SingleTask(WithTaskSteps):
    """Samples a batch, estimates its advantages, and takes a step.

    Args:
        inner_lr: The rate at which a test fine-tunes the policy; training does not use it. None
            takes `learning_rate`.
    """

    adapts_by, cuts_trials = "fine-tuning", True
    other_classes = BaselineKey, SampleProcessor, *BASELINES.values()
    defaults = {
        "max_steps": 1_000_000,
        "meta_batch_size": 64,  # on a family, each episode of a batch has a task of its own
        "rollouts_per_meta_task": 1,
        "normalization_scale": 1,
        "normalize_obs": True,
        "init_std": 0.6,
        "output_gain": 0.01,
        "baseline": "MLPBaseline",
        "lookahead": 0.5,
        "bootstrap": True,
        "inner_lr": 0.1,
    }
    one_task = {"meta_batch_size": 16, "steps_per_env": 256}
    inner_type = cast(Any, "likelihood_ratio")

    _: KW_ONLY
    inner_lr: Annotated[NonNegative | None, Role.ADAPT] = None

    def __post_init__(self) -> None:
        rate = getattr(self, "learning_rate", 0.1) if self.inner_lr is None else self.inner_lr
        ones = torch.ones_like(self.policy.params)
        self.inner_lr, self.rule = rate, InnerRule(self.inner_type, rate, rate * ones, ones)
        super().__post_init__()

    @classmethod
    def parts(cls, env: Env, values: Values) -> Parts:
        name = taken(keys_of(BaselineKey), values)["baseline"] or default_baseline(env, values)
        others: Any = [("baseline", find_baseline(name, env)), ("processor", SampleProcessor)]
        return super().parts(env, values)._replace(others=others, chosen={"baseline": name})

    def join(self, sampler: MAMLSampler, processor: Any, inner_steps: int) -> None:
        super().join(sampler, processor, inner_steps)
        if "advantages" not in processor.provides:
            raise UserError(f"{type(self).__name__} needs its samples from SampleProcessor")

    def iterate(self, workers: Workers, progress: float) -> Figures:
        timed, processor = Stopwatch(), self.processor
        with timed("Time-Sampling"):
            figures = workers.sample(processor.samples_type)
        with timed("Time-SampleProc"):
            figures |= processor.of_batch(0, processor.process_last(workers))
        with timed("Time-Optimization"):
            figures |= self.update(workers, progress)
        return figures | timed.seconds

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return losses.likelihood_ratio(stages[-1])

    def move_to(self, meta_params: Tensor) -> None:
        self.policy.params, self.policy.inner_rule = meta_params, None  # which no longer suits them


@configurable
class PPO(WithClipping, SingleTask):
    """Passes of Adam steps on the clipped loss.

    Args:
        max_epochs: PPO's passes over the batch, unless `target_kl` stops them.
    """

    defaults = {"learning_rate": 5e-4, "final_rate_share": 0.18}
    defaults |= {"max_epochs": 10, "num_minibatches": 16}
    with_tasks = {"hidden_sizes": (96, 96), "hidden_nonlinearity": "relu", "init_std": 0.5}
    with_tasks |= {"max_epochs": 5, "num_minibatches": 8, "critic_minibatches": 8}
    with_tasks |= {"learning_rate": 1e-3, "final_rate_share": 0.1}
    long_episodes = LONG_EPISODES | LONG_CRITIC

    _: KW_ONLY
    max_epochs: Count = 5

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return self.surrogate(stages[-1])

    @property
    def step_rule(self) -> StepRule:
        return self.passes(self.max_epochs)


@configurable
class VPG(WithAdam, SingleTask):
    """One Adam step on the policy gradient.

    Args:
        inner_type: The loss. Both have the same gradient.
    """

    defaults = {"learning_rate": 0.01}

    _: KW_ONLY
    inner_type: Literal["likelihood_ratio", "log_likelihood"] = "likelihood_ratio"

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return losses.INNER_LOSSES[self.inner_type](stages[-1])


@configurable
class NPG(WithNaturalStep, SingleTask):
    """The natural-gradient step whose KL is `step_size` to second order, taken unchecked."""

    _: KW_ONLY
    cg_damping: NonNegative = 0.1
    inner_lr: NonNegative = 0.1


@configurable
class TRPO(NPG, WithLineSearch):
    """That step, shortened until the loss falls and the KL is within `step_size`."""

    _: KW_ONLY
    max_backtracks: Count = 10

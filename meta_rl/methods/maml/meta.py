"""MAML's iteration, and the unroll through its inner steps."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
from torch import Tensor

from meta_rl.data.env_facts import Env, env_name, has_tasks, missing_task_methods
from meta_rl.data.episodes import Episodes
from meta_rl.data.samples import Processed, TaskSamples
from meta_rl.learn.choosing import BASELINES, BaselineKey, default_baseline, find_baseline
from meta_rl.learn.dice import DiceMAMLSampleProcessor
from meta_rl.learn.inner import InnerRule
from meta_rl.learn.objective import Objective
from meta_rl.learn.processors import MAMLSampleProcessor
from meta_rl.learn.stage import Stage
from meta_rl.methods.gradient import WithAdam, WithLineSearch, WithTaskSteps
from meta_rl.methods.maml.outer_critic import TaskCritic, WithOuterCritic
from meta_rl.methods.method import Method, Parts, Stopwatch
from meta_rl.nets.actor import Actor
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util.checks import Count, InnerSteps, Names, NonNegative
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Idle, Role, Values, configurable, keys_of, taken
from meta_rl.util.logger import Figures
from meta_rl.util.runtime import on_device
from meta_rl.util.stats import Moments


@configurable
class AdvantageKeys(BaselineKey):
    """Where the advantages come from.

    Args:
        return_baseline: The baseline for the outer loss of `vpg-dice` and `trpo-dice`.
        outer_critic: Whether the outer step takes its advantages from [a
            critic](methods/inner-step.md#a-critic-for-the-outer-step), in place of the `baseline`.
    """

    return_baseline: Annotated[
        str | None, Role.CODE, Idle("with outer_critic", lambda settings: settings["outer_critic"])
    ] = None
    outer_critic: bool = False


@configurable
class MAMLAlgo(WithTaskSteps):
    """Three choices make an algorithm: an `inner_type`, an `outer_loss` and a `step_rule`.

    `AdamMAML` and `TrustRegionMAML` have made the last one.

    Args:
        inner_lr: α, the size of the inner step.
        meta_batch_size: The number of tasks. None takes it from the sampler or the samples.
        num_inner_grad_steps: The inner steps, each on fresh episodes. None takes the trainer's.
        trainable_inner_step_size: Whether each parameter learns an α of its own, as in Meta-SGD.
        first_order: Whether to treat the inner gradient as a constant.
        adapt_layers: With `last`, the inner step moves only the MLP's output layer and log σ, as
            in ANIL.
        adapt_params: Shell patterns for the names of the parameters that the inner step moves,
            such as `['*bias', log_std]`. None moves them all.
        normalize_inner_gradient: Whether the inner gradient is scaled to length 1, so that the
            step has the length α whatever the scale of the gradient.
    """

    adapts_by = "steps"
    other_classes = (
        AdvantageKeys,
        MAMLSampleProcessor,
        *BASELINES.values(),
        WithOuterCritic,
        TaskCritic,
    )
    defaults = {"num_inner_grad_steps": 1}
    inner_type = cast(Any, "likelihood_ratio")  # a name, or staticmethod(a loss of one Stage)
    outer_needs = "advantages"  # the processor's target that `outer_loss` reads
    exploration = False  # adds the E-MAML term

    inner_lr: Annotated[NonNegative, Role.ADAPT] = 0.1
    meta_batch_size: Count | None = None
    num_inner_grad_steps: Annotated[InnerSteps | None, Role.PLAY] = None
    trainable_inner_step_size: bool = False
    _: KW_ONLY
    first_order: bool = False
    adapt_layers: Annotated[Literal["all", "last"], Role.ADAPT] = "all"
    adapt_params: Annotated[Names | None, Role.ADAPT] = None
    normalize_inner_gradient: Annotated[bool, Role.ADAPT] = False

    def __post_init__(self) -> None:
        self.meta_batch_size = self.policy.task_count("algorithm", self.meta_batch_size)
        self.final_rewards: Moments | None = None  # over all tasks, for E-MAML
        step_sizes = self.inner_lr * torch.ones_like(self.policy.params)
        trained = InnerRule.of(self.policy)
        if trained and self.trainable_inner_step_size and trained.inner_lr == self.inner_lr:
            step_sizes = trained.step_sizes  # go on from a snapshot's learned ones
        self.rule = InnerRule(
            self.inner_type, self.inner_lr, step_sizes, self._mask(), self.normalize_inner_gradient
        )
        super().__post_init__()

    @property
    def second_order(self) -> bool:
        return not (self.first_order or self.num_inner_grad_steps == 0)

    def _mask(self) -> Tensor:
        if self.adapt_layers == "all":
            return self.policy.mask(self.adapt_params or ["*"])
        if self.adapt_params:
            raise UserError("adapt_layers and adapt_params both choose what moves: give only one")
        return self.policy.last_layer()

    @classmethod
    def needs(cls, inner_type: Any) -> set[str]:
        """The targets that its losses read."""
        return {cls.outer_needs, "adjusted_rewards" if inner_type == "dice" else "advantages"}

    @classmethod
    def parts(cls, env: Env, values: Values) -> Parts:
        own = values if "inner_type" in keys_of(cls) else {}
        needs = cls.needs(own.get("inner_type", cls.inner_type))
        chosen, usual = taken(keys_of(AdvantageKeys), values), default_baseline(env, values)
        dice = "adjusted_rewards" in needs
        names = {"baseline": chosen.pop("baseline") or ("LinearTimeBaseline" if dice else usual)}
        names["return_baseline"] = chosen.pop("return_baseline") or usual
        if len(needs) == 1:
            del names["return_baseline"]
        others: list[tuple[str, type]] = [
            (k, find_baseline(name, env)) for k, name in names.items()
        ]
        others.append(("processor", DiceMAMLSampleProcessor if dice else MAMLSampleProcessor))
        if chosen["outer_critic"]:
            others += [("critic", TaskCritic), ("processor", WithOuterCritic)]
        unused = [*cls.unused_keys, "steps_per_env"]
        unused += [*([] if "advantages" in needs else ["gae_lambda"])]
        return Parts(super().parts(env, values).policy, others, chosen | names, unused)

    def join(self, sampler: MAMLSampler, processor: Any, inner_steps: int) -> None:
        super().join(sampler, processor, inner_steps)
        self.rounds, self.batches = inner_steps, inner_steps + 1
        if inner_steps and not has_tasks(env := sampler.env):
            raise UserError(
                f"{env_name(env)} has no tasks to adapt to: give it "
                f"{' and '.join(missing_task_methods(env))}, or use a single-task algorithm "
                "such as ppo"
            )
        if inner_steps and processor.samples_type is not TaskSamples:
            raise UserError("an inner step needs each task apart: use MAMLSampleProcessor")
        if not (needs := self.needs(self.inner_type)) <= processor.provides:
            dice = "DiceMAMLSampleProcessor" + (" with a return_baseline" if len(needs) > 1 else "")
            wanted = dice if "adjusted_rewards" in needs else "MAMLSampleProcessor"
            raise UserError(f"{type(self).__name__} needs its samples from {wanted}")

    def iterate(self, workers: Workers, progress: float) -> Figures:
        timed, processor, figures = Stopwatch(), self.processor, Figures()
        for k in range(self.rounds + 1):
            with timed("Time-Sampling"):
                figures |= workers.sample(processor.samples_type)
            with timed("Time-SampleProc"):
                process = processor.process if k < self.rounds else processor.process_last
                figures |= processor.of_batch(k, process(workers))
            if k < self.rounds:
                with timed("Time-InnerStep"):
                    workers.map(_inner_step, self.rule)
        inner = sum(timed.seconds.values())
        with timed("Time-OuterStep" if self.rounds else "Time-Optimization"):
            figures |= self.update(workers, progress)
        totals = {"Time-TotalInner": inner, "Time-MAMLSteps": sum(timed.seconds.values())}
        return figures | timed.seconds | (totals if self.rounds else {})

    def adapted(self, actor: Any, episodes: Episodes, rate: float | None = None) -> Actor:
        rule, trained = self.rule_for(actor), self.num_inner_grad_steps
        if rate is None and rule.normalized and trained and actor.steps_taken >= trained:
            # A step of fixed length would overshoot the place that training led it to.
            rate = rule.inner_lr / (10 * (actor.steps_taken - trained + 1))
        return super().adapted(actor, episodes, rate)

    # The unroll

    @property
    def meta_params(self) -> Tensor:
        """What the outer step moves: θ, and then α if the step sizes are learned."""
        if self.trainable_inner_step_size:
            return torch.cat([self.policy.params, self.rule.step_sizes])
        return self.policy.params

    def split(self, meta_params: Tensor) -> tuple[Tensor, InnerRule]:
        if not self.trainable_inner_step_size:
            return meta_params, self.rule
        theta, step_sizes = meta_params.chunk(2)
        return theta, dataclasses.replace(self.rule, step_sizes=step_sizes)

    def move_to(self, meta_params: Tensor) -> None:
        self.policy.params, self.rule = self.split(meta_params)
        self.policy.inner_rule = self.rule.state_dict() if self.itr else None

    def unroll(
        self, params: Tensor, samples: Sequence[Processed], items: np.ndarray, exact: bool
    ) -> list[Stage]:
        """Replays the inner steps of some tasks. `exact` keeps their second derivatives."""
        theta, rule = self.split(params)
        stages = [Stage.of(self.policy, theta[None], samples[0], items)]
        for following in samples[1:]:
            stage = stages[-1]
            stage.gradient = rule.gradient(stage, exact and not self.first_order)
            adapted = rule.step(stage.params, stage.gradient)
            stages.append(Stage.of(self.policy, adapted, following, items))
        return stages

    def tangent(self, stages: list[Stage], params: Tensor, vector: Tensor) -> Tensor:
        """By differentiating each θ − α ⊙ g along the vector."""
        (_, rule), (tangent, rule_tangent) = self.split(params.detach()), self.split(vector)
        tangent = on_device(tangent).expand_as(stages[-1].params)
        for stage in stages[:-1]:
            assert stage.gradient is not None
            if not self.first_order:
                tangent = tangent - on_device(rule.step_sizes) * rule.direction_change(
                    stage, tangent
                )
            if self.trainable_inner_step_size:
                tangent = rule_tangent.step(tangent, stage.gradient.detach())
        return tangent

    def loss(self, stages: list[Stage]) -> Tensor:
        loss, first, last = super().loss(stages), stages[0], stages[-1]
        if self.final_rewards:  # credits the first batch for what adaptation went on to earn
            earned = self.final_rewards.standardize(last.mean(last.batch.rewards))
            loss = loss - earned * first.mean(first.log_prob)
        return loss

    def objective(self, workers: Workers) -> Objective:
        if self.exploration:
            self.final_rewards = workers.sum(_final_rewards)
        return super().objective(workers)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"step_sizes": self.rule.step_sizes.numpy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.rule.step_sizes = torch.tensor(state["step_sizes"])
        self.move_to(self.meta_params)

    def start_from(self, other: Method) -> bool:
        """Learned step sizes come too, in proportion to this `inner_lr`."""
        learns = isinstance(other, MAMLAlgo) and self.trainable_inner_step_size
        if learns and other.policy.shapes == self.policy.shapes:
            self.rule.step_sizes = cast(MAMLAlgo, other).rule.at(self.inner_lr).step_sizes
            self.move_to(self.meta_params)
        return super().start_from(other)

    def follow_edits(self, earlier: Values, of_env: Sequence[str]) -> None:
        """Brings loaded step sizes to this `inner_lr`. Learned ones keep their proportions."""
        if "inner_lr" in earlier:
            self.rule = replace(self.rule, inner_lr=earlier["inner_lr"]).at(self.inner_lr)
            self.move_to(self.meta_params)


@configurable
class AdamMAML(WithAdam, MAMLAlgo):
    """One Adam step an iteration."""


@configurable
class TrustRegionMAML(WithLineSearch, MAMLAlgo):
    """A natural-gradient step, shortened until the adapted policies' KL is within `step_size`."""


def _inner_step(shard: Shard, rule: InnerRule) -> None:
    shard.actor = rule.adapted(shard.actor, shard.latest)


def _final_rewards(shard: Shard) -> Moments:
    return Moments.of(shard.latest.episodes.rewards)

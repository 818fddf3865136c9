"""The one unroll, and the outer objective that step rules see."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from meta_rl.algos.objective import Objective
from meta_rl.core import logger
from meta_rl.core.checks import Count, InnerSteps, NonNegative, agreed, checked
from meta_rl.core.errors import TrainingDiverged, UserError
from meta_rl.core.inner import InnerRule
from meta_rl.core.losses import Stage
from meta_rl.core.samples import PooledSamples, Processed
from meta_rl.core.seeding import next_seed
from meta_rl.core.shards import Shard, Shards
from meta_rl.core.stats import Moments, add_up
from meta_rl.core.threads import serial_kernels
from meta_rl.policies import Policy


class MAMLAlgo:
    """Set `inner_type`, write `outer_loss`, and inherit `step` from a step rule."""

    inner_type: Any = "likelihood_ratio"  # a name, or staticmethod(a loss of one Stage)
    outer_needs = "advantages"  # the processor's target that `outer_loss` reads
    exploration = False  # adds the E-MAML term
    single_task = False

    @checked
    def __init__(
        self,
        policy: Policy,
        inner_lr: NonNegative = 0.1,
        meta_batch_size: Count | None = None,
        num_inner_grad_steps: InnerSteps | None = None,
        trainable_inner_step_size: bool = False,
        *,
        first_order: bool = False,
        adapt_layers: Literal["all", "last"] = "all",
        entropy_bonus: NonNegative = 0.0,
        name: str | None = None,
    ) -> None:
        """Counts that are left out come from the Trainer or the samples."""
        if type(self).step is MAMLAlgo.step or type(self).outer_loss is MAMLAlgo.outer_loss:
            raise UserError(
                f"{type(self).__name__} needs an outer_loss, and a step rule: "
                "subclass AdamMAML or TrustRegionMAML"
            )
        self.policy, self.name = policy, name or type(self).__name__.lower()
        self.meta_batch_size = policy.task_count("algorithm", meta_batch_size)
        self.inner_lr, self.num_inner_grad_steps = inner_lr, num_inner_grad_steps
        self.trainable_inner_step_size, self.first_order = trainable_inner_step_size, first_order
        self.entropy_bonus = entropy_bonus
        self.seed, self.itr = next_seed("algorithm"), 0
        self.final_rewards: Moments | None = None  # over all tasks, for E-MAML

        ones = torch.ones_like(policy.params)
        mask = ones if adapt_layers == "all" else policy.last_layer()
        self.rule = InnerRule(self.inner_type, inner_lr, inner_lr * ones, mask)
        trained = policy.inner_rule
        if trained and trainable_inner_step_size and trained.inner_lr == inner_lr:
            self.rule.step_sizes = trained.step_sizes  # go on from a snapshot's learned ones
        if trained is None and not self.single_task:
            policy.inner_rule = self.rule

    @property
    def needs(self) -> set[str]:
        return {self.outer_needs, "adjusted_rewards" if self.inner_type == "dice" else "advantages"}

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        """[tasks], from the stages before each inner step and, last, the one after them all."""
        raise NotImplementedError

    def step(self, objective: Objective, params: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The step rule: new meta-parameters, and figures for the log."""
        raise NotImplementedError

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

    def unroll(
        self, meta_params: Tensor, samples: Sequence[Processed], items: np.ndarray, exact: bool
    ) -> list[Stage]:
        """Replays the inner steps of some tasks. `exact` keeps their second derivatives."""
        theta, rule = self.split(meta_params)
        stages = [self.policy.stage(theta[None], samples[0], items)]
        for following in samples[1:]:
            stage = stages[-1]
            stage.gradient = rule.gradient(stage, exact and not self.first_order)
            params = rule.step(stage.params, stage.gradient)
            stages.append(self.policy.stage(params, following, items))
        return stages

    def loss(self, stages: list[Stage]) -> Tensor:
        """[tasks]: the outer loss with the optional terms."""
        loss, first, last = self.outer_loss(stages), stages[0], stages[-1]
        if self.entropy_bonus:
            loss = loss - self.entropy_bonus * last.mean(last.policy.entropy())
        if self.final_rewards:  # credits the first batch for what adaptation went on to earn
            earned = self.final_rewards.standardize(last.mean(last.batch.rewards))
            loss = loss - earned * first.mean(first.log_prob)
        return loss

    # What the Trainer calls

    def objective(self, shards: Shards) -> Objective:
        if self.exploration:
            self.final_rewards = shards.sum(_final_rewards)
        return Objective(self, shards)

    @serial_kernels()
    def update(self, shards: Shards) -> dict[str, Any]:
        """One outer update on the shards' samples. Returns figures for the log."""
        objective = self.objective(shards)
        params, figures = self.step(objective, self.meta_params)
        if not params.isfinite().all():
            raise TrainingDiverged("a parameter")
        self.policy.params, self.rule = self.split(params)
        self.policy.switch_to_pre_update()
        self.policy.inner_rule = None if self.single_task else self.rule
        for field, normalizer in self.policy.normalizers().items():
            normalizer.update(shards.sum(_moments, field))
        self.itr += 1
        return figures

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "itr": self.itr, "step_sizes": self.rule.step_sizes.numpy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.itr = state["seed"], state["itr"]
        self.rule.step_sizes = torch.tensor(state["step_sizes"])
        self.policy.inner_rule = None if self.single_task else self.rule

    # ProMP's interface

    def adapt(self, samples: Processed) -> None:
        """One inner step for each task; the policy then acts with the adapted parameters."""
        self._check([samples], adapting=True)
        with serial_kernels():
            self.policy.adapt(samples, self.rule)

    _adapt = adapt

    def optimize_policy(self, all_samples: Any, log: bool = True) -> None:
        """One outer update, from the samples before each inner step and after the last."""
        figures = self.update(self._local(all_samples))
        if log:
            logger.logkvs(figures)

    def meta_gradient(self, all_samples: Any) -> dict[str, np.ndarray]:
        """The outer loss's gradient, shaped like `policy.get_param_values()`."""
        gradient = self.objective(self._local(all_samples)).gradient(self.meta_params)
        return self.policy.unflatten(self.split(gradient)[0])

    def _local(self, all_samples: Any) -> Shards:
        stages = [all_samples] if isinstance(all_samples, Processed) else list(all_samples)
        agreed("num_inner_grad_steps", algorithm=self.num_inner_grad_steps, data=len(stages) - 1)
        self._check(stages, adapting=len(stages) > 1)
        return Shards.holding(*stages)

    def _check(self, stages: Sequence[Processed], adapting: bool) -> None:
        for samples in stages:
            if not isinstance(samples, Processed):
                raise UserError("samples must come from a processor's process_samples")
            if not isinstance(samples, PooledSamples):
                agreed("meta_batch_size", algorithm=self.meta_batch_size, data=samples.num_items)
            elif adapting:
                raise UserError("an inner step needs each task apart: use MAMLSampleProcessor")


def _final_rewards(shard: Shard) -> Moments:
    return Moments.of(shard.latest.episodes.rewards)


def _moments(shard: Shard, field: str) -> Moments:
    return add_up(Moments.of(getattr(stage.episodes, field)) for stage in shard.stages)

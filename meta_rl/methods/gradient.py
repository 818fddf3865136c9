"""What the policy-gradient methods share: an update down a loss, and the keys of its step rules."""

import copy
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from meta_rl.data.episodes import Episodes
from meta_rl.data.samples import PooledSamples, Processed
from meta_rl.learn import losses
from meta_rl.learn.inner import InnerRule
from meta_rl.learn.objective import Objective
from meta_rl.learn.optim import Adam
from meta_rl.learn.stage import Stage
from meta_rl.learn.step_rules import AdamStep, LineSearch, NaturalStep, RateKeys, StepRule
from meta_rl.methods.method import Method
from meta_rl.nets.actor import Actor
from meta_rl.nets.modules import ModuleNetwork
from meta_rl.nets.policy import Policy
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.workers.pool import Workers
from meta_rl.util import logger
from meta_rl.util.checks import Count, Decay, NonNegative, Positive, agreed
from meta_rl.util.errors import TrainingDiverged, UserError
from meta_rl.util.keys import configurable
from meta_rl.util.logger import Figures
from meta_rl.util.runtime import on_device, serial_kernels
from meta_rl.util.seeding import next_seed


@configurable
class PolicyGradient(Method):
    """A method whose update descends an `outer_loss` by a `step_rule`.

    Args:
        entropy_bonus: The weight of the policy's entropy in the objective, after any inner steps.
        name: A label, which ProMP's scripts give.
    """

    logged_share = 1.0  # of the batch, on which the loss and the KL are measured after an update
    progress = 0.0  # of the run

    policy: Policy
    _: KW_ONLY
    entropy_bonus: NonNegative = 0.0
    name: str | None = None

    def __post_init__(self) -> None:
        self.name = self.name or type(self).__name__.lower()
        self.seed, self.itr = next_seed("algorithm"), 0
        if isinstance(self.policy.network, ModuleNetwork) and self.second_order:
            self.policy.network.check_second_order()

    @property
    def second_order(self) -> bool:
        """Whether an update differentiates the network twice."""
        return False

    @abstractmethod
    def outer_loss(self, stages: list[Stage]) -> Tensor:
        """The loss that the update descends, with one number for each task.

        Args:
            stages: A `Stage` for the batch before each inner step, and last one for the batch after
                them all.
        """

    @property
    @abstractmethod
    def step_rule(self) -> StepRule:
        """Asked for at each update, so that a callback may change the settings behind it."""

    # The objective

    @property
    def meta_params(self) -> Tensor:
        """What the update moves."""
        return self.policy.params

    def move_to(self, meta_params: Tensor) -> None:
        self.policy.params = meta_params

    def unroll(
        self, params: Tensor, samples: Sequence[Processed], items: np.ndarray, exact: bool
    ) -> list[Stage]:
        """Those `items` of the samples, as seen from these meta-parameters."""
        return [Stage.of(self.policy, params[None], samples[0], items)]

    def tangent(self, stages: list[Stage], params: Tensor, vector: Tensor) -> Tensor:
        """How the last stage's parameters move as the meta-parameters move along `vector`."""
        return on_device(vector).expand_as(stages[-1].params)

    def loss(self, stages: list[Stage]) -> Tensor:
        """[tasks]: the outer loss with the optional terms."""
        loss, last = self.outer_loss(stages), stages[-1]
        if self.entropy_bonus:
            loss = loss - self.entropy_bonus * last.mean(last.policy.entropy())
        return loss

    def objective(self, workers: Workers) -> Objective:
        return Objective(self, workers)

    # The update

    def descend(self, objective: Objective, params: Tensor) -> Tensor:
        return self.step_rule(objective, params)

    def measure(self, kl: Tensor) -> Figures:
        """Figures for the log, from each stage's KL after the update."""
        return {"MeanKL": kl[-1]}

    @serial_kernels()
    def update(self, workers: Workers, progress: float) -> Figures:
        """One update on the workers' samples. Returns figures for the log."""
        self.progress = progress  # first, since the objective sends the workers a copy
        objective, params = self.objective(workers), self.meta_params
        moved = self.descend(objective, params)
        some = workers.some((self.seed, self.itr, "log"), self.logged_share)
        (before, _), (after, kl) = (objective.evaluate(point, some) for point in (params, moved))
        if not math.isfinite(after):
            raise TrainingDiverged("the loss")
        if not moved.isfinite().all():
            raise TrainingDiverged("a parameter")
        figures = {"LossBefore": before, "LossAfter": after} | objective.figures | self.measure(kl)
        self.itr += 1
        self.move_to(moved)
        self.policy.switch_to_pre_update()
        self.update_normalizers(workers)
        return figures

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps. A subclass adds dicts and lists of arrays, numbers and text."""
        return {"seed": self.seed, "itr": self.itr}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the algorithm from a checkpoint.

        Args:
            state: What `state_dict` gave.
        """
        self.seed, self.itr = state["seed"], state["itr"]

    # ProMP's calls

    def optimize_policy(self, all_samples: Any, log: bool = True) -> None:
        """Takes one outer step.

        Args:
            all_samples: What `process_samples` gave for the batch before each inner step, and for
                the one after the last.
            log: Whether to log its figures.
        """
        figures = self.update(self._holding(all_samples), self.progress)
        if log:
            logger.logkvs(figures)

    def meta_gradient(self, all_samples: Any) -> dict[str, np.ndarray]:
        """The outer loss's gradient, as an array for each of the policy's weights.

        Args:
            all_samples: What `process_samples` gave for the batch before each inner step, and for
                the one after the last.
        """
        gradient = self.objective(self._holding(all_samples)).gradient(self.meta_params)
        return self.policy.unflatten(gradient[: len(self.policy.params)])

    def _holding(self, all_samples: Any) -> Workers:
        stages = [all_samples] if isinstance(all_samples, Processed) else list(all_samples)
        steps = getattr(self, "num_inner_grad_steps", 0)
        agreed("num_inner_grad_steps", algorithm=steps, data=len(stages) - 1)
        for samples in stages:
            self.check_samples(samples, adapting=len(stages) > 1)
        return Workers.holding(*stages)

    def check_samples(self, samples: Any, adapting: bool) -> None:
        if not isinstance(samples, Processed):
            raise UserError("samples must come from a processor's process_samples")
        if not isinstance(samples, PooledSamples):
            tasks = getattr(self, "meta_batch_size", None)
            agreed("meta_batch_size", algorithm=tasks, data=samples.num_items)
        elif adapting:
            raise UserError("an inner step needs each task apart: use MAMLSampleProcessor")


class WithTaskSteps(PolicyGradient):
    """Its policy has no state, and a test adapts it by a gradient step on each task."""

    unused_keys: ClassVar[tuple[str, ...]] = ("trial_episodes",)
    defaults = {"normalize_adv": True}
    rule: InnerRule

    def join(self, sampler: MAMLSampler, processor: Any, inner_steps: int) -> None:
        super().join(sampler, processor, inner_steps)
        self._refuse_memory(self.policy)
        if sampler.steps_per_env and not getattr(processor.baseline, "is_critic", False):
            raise UserError(
                "steps_per_env cuts episodes short, and only a critic can value the rest: "
                "use MLPBaseline, or steps_per_env=null"
            )

    def _refuse_memory(self, policy: Policy) -> None:
        if policy.state_size:
            raise UserError(f"{type(self).__name__} is for policies without memory")

    def rule_for(self, policy: Policy) -> InnerRule:
        return InnerRule.of(policy) or self.rule

    def actor(self, policy: Policy) -> Policy:
        self._refuse_memory(policy)
        dice = self.rule_for(policy).loss == "dice"
        if dice and "adjusted_rewards" not in self.processor.provides:
            raise UserError("this policy adapts by DiCE: use DiceMAMLSampleProcessor")
        return super().actor(policy)

    def adapted(self, actor: Any, episodes: Episodes, rate: float | None = None) -> Actor:
        # A copy, so that a test in the middle of training leaves no trace in the baseline.
        samples = copy.deepcopy(self.processor.per_task()).process_samples(episodes)
        rule = self.rule_for(actor)
        return (rule if rate is None else rule.at(rate)).adapted(actor, samples)

    @serial_kernels()
    def adapt(self, samples: Processed) -> None:
        """One inner step for each task; the policy then acts with the adapted parameters.

        Args:
            samples: What a processor's `process_samples` gave for one batch.
        """
        self.check_samples(samples, adapting=True)
        vars(self.policy).update(vars(self.rule.adapted(self.policy, samples)))

    _adapt = adapt


@configurable
class WithAdam(RateKeys, PolicyGradient):
    """One Adam step an iteration.

    Args:
        max_grad_norm: Longer gradients are shortened to this before Adam sees them.
    """

    _: KW_ONLY
    max_grad_norm: Positive | None = None

    def __post_init__(self) -> None:
        self.adam = Adam(self.learning_rate, self.max_grad_norm)
        super().__post_init__()

    @property
    def step_rule(self) -> StepRule:
        return AdamStep(self.adam)

    def descend(self, objective: Objective, params: Tensor) -> Tensor:
        self.adam.learning_rate = self.rate(self.progress, self.itr)
        objective.figures["LearningRate"] = self.adam.learning_rate
        return super().descend(objective, params)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"adam": self.adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["adam"]["first"].shape not in ((), self.meta_params.shape):
            raise UserError("it was trained with another trainable_inner_step_size")
        self.adam.load_state_dict(state["adam"])


@configurable
class WithClipping(WithAdam):
    """PPO's step: passes of Adam steps on minibatches of a clipped loss.

    Args:
        num_minibatches: The Adam steps in each pass. ProMP shares out tasks among them, PPO steps.
        clip_eps: ε: the likelihood ratio earns nothing beyond 1 ± ε.
        anneal_factor: The factor by which ε shrinks each iteration.
        target_kl: A pass that leaves the KL after adaptation above 1.5 times this is the last.
    """

    _: KW_ONLY
    num_minibatches: Count = 1
    clip_eps: Positive = 0.2
    anneal_factor: Decay = 1.0
    target_kl: Positive | None = None

    def surrogate(self, stage: Stage) -> Tensor:
        return losses.clipped(stage, self.clip_eps * self.anneal_factor**self.itr)

    def passes(self, count: int) -> StepRule:
        return AdamStep(
            self.adam, count, self.num_minibatches, self.target_kl, (self.seed, self.itr)
        )

    def measure(self, kl: Tensor) -> Figures:
        return {"KLOuter": kl[-1]}


@configurable
class WithNaturalStep(PolicyGradient):
    """The natural-gradient step whose KL is `step_size` to second order.

    Args:
        step_size: The trust region's bound on the KL.
        cg_iters: The iterations of conjugate gradients.
        cg_damping: What is added to the diagonal of the KL's Hessian.
        fisher_share: The share of the tasks on which the KL's Hessian is estimated, or with no
            inner step of the steps. The gradient and the line search use them all.
    """

    _: KW_ONLY
    step_size: Positive = 0.01
    cg_iters: Count = 10
    cg_damping: NonNegative = 1e-5
    fisher_share: Decay = 1.0

    second_order = True  # for the KL's Hessian

    @property
    def natural(self) -> NaturalStep:
        sampled = self.fisher_share, (self.seed, self.itr)
        return NaturalStep(self.step_size, self.cg_iters, self.cg_damping, *sampled)

    @property
    def step_rule(self) -> StepRule:
        return self.natural


@configurable
class WithLineSearch(WithNaturalStep):
    """That step, shortened until the loss falls and the KL is within `step_size`.

    Args:
        backtrack_ratio: The factor by which the line search shortens the step.
        max_backtracks: How many steps the line search tries.
    """

    _: KW_ONLY
    backtrack_ratio: Decay = 0.8
    max_backtracks: Count = 15

    @property
    def step_rule(self) -> StepRule:
        search = self.backtrack_ratio, self.max_backtracks
        return LineSearch(self.natural.full_step, self.step_size, *search)

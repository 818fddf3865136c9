"""Step rules. They see the objective's value, gradient and Hessian products, never its data."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Protocol

from torch import Tensor

from meta_rl.learn.objective import Objective
from meta_rl.learn.optim import Adam, conjugate_gradient
from meta_rl.util.checks import Decay, NonNegative
from meta_rl.util.keys import configurable


class StepRule(Protocol):
    def __call__(self, objective: Objective, params: Tensor) -> Tensor:
        """The next meta-parameters. It may add to `objective.figures`, for the log."""


@dataclass(frozen=True)
class AdamStep:
    """Adam on minibatches. With its defaults, one step on the whole batch; otherwise PPO's rule."""

    adam: Adam
    epochs: int = 1
    minibatches: int = 1
    target_kl: float | None = None  # an epoch that leaves the KL above 1.5 × this is the last
    key: tuple[int, ...] = (0,)  # of the shuffles' random stream

    def __call__(self, objective: Objective, params: Tensor) -> Tensor:
        for minibatch in objective.workers.epochs(self.key, self.epochs, self.minibatches):
            params = self.adam.step(params, objective.gradient(params, minibatch))
            limit = self.target_kl if minibatch.index == minibatch.count - 1 else None
            if limit and objective.evaluate(params)[1][-1] > 1.5 * limit:
                break
        return params


@dataclass(frozen=True)
class NaturalStep:
    """The natural-gradient step whose KL is `step_size` to second order."""

    step_size: float
    cg_iters: int
    cg_damping: float
    share: float = 1.0  # of the samples, on which H is estimated
    key: tuple[int, ...] = (0,)  # of the random stream that picks them

    def full_step(self, objective: Objective, params: Tensor) -> Tensor:
        """x √(2δ / xᵀHx), where H x = ∇L."""
        product = functools.partial(objective.kl_hessian_product, params)
        if self.share < 1:
            some = objective.workers.some(self.key, self.share)
            product = functools.partial(product, minibatch=some)
        x, curvature = conjugate_gradient(
            lambda v: product(v) + self.cg_damping * v,
            objective.gradient(params),
            self.cg_iters,
        )
        return x * math.sqrt(2 * self.step_size / (max(curvature, 0) + 1e-8))

    def __call__(self, objective: Objective, params: Tensor) -> Tensor:
        return params - self.full_step(objective, params)


@dataclass(frozen=True)
class LineSearch:
    """Shortens a step until the loss falls and the KL is within `max_kl`, or else takes none."""

    full_step: Callable[[Objective, Tensor], Tensor]  # what to subtract
    max_kl: float
    ratio: float
    trials: int

    def __call__(self, objective: Objective, params: Tensor) -> Tensor:
        full = self.full_step(objective, params)
        before, kl_before = objective.evaluate(params)
        for backtracks in range(self.trials):
            trial = params - self.ratio**backtracks * full
            after, kl = objective.evaluate(trial)
            if after < before and kl[-1] <= self.max_kl:
                break
        else:
            trial, after, backtracks = params, before, self.trials
        objective.figures |= {
            "dLoss": before - after,
            "MeanKLBefore": kl_before[-1],
            "BacktrackIters": backtracks,
        }
        return trial


@configurable
class RateKeys:
    """A learning rate that may fall over the run.

    Args:
        learning_rate: The rate of the policy's Adam, at the start.
        final_rate_share: The share of that rate that is left at the end of a trainer's run. It
            falls by the same factor over each equal part of the run, however long that is.
        learning_rate_decay: A factor by which the rate falls each iteration. In a config, it
            replaces a preset's `final_rate_share`.
    """

    _: KW_ONLY
    learning_rate: NonNegative = 1e-3
    final_rate_share: Decay = 1.0
    learning_rate_decay: Decay = 1.0

    def share(self, progress: float, itr: int) -> float:
        """How much of the first rate is left."""
        return self.final_rate_share**progress * self.learning_rate_decay**itr

    def rate(self, progress: float, itr: int) -> float:
        return self.learning_rate * self.share(progress, itr)

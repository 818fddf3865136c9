"""Step rules. They see the objective's value, gradient and Hessian products, never its data."""

import math
from typing import Any

from torch import Tensor

from meta_rl.algos.base import MAMLAlgo
from meta_rl.algos.objective import Objective
from meta_rl.core.checks import Count, Decay, NonNegative, Positive, checked
from meta_rl.core.errors import TrainingDiverged
from meta_rl.core.optim import Adam, conjugate_gradient


class AdamMAML(MAMLAlgo):
    """One Adam step an iteration."""

    @checked
    def __init__(
        self,
        *args: Any,
        learning_rate: NonNegative = 1e-3,
        learning_rate_decay: Decay = 1.0,
        max_grad_norm: Positive | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.learning_rate, self.learning_rate_decay = learning_rate, learning_rate_decay
        self.adam = Adam(learning_rate, max_grad_norm)

    def descend(self, objective: Objective, params: Tensor) -> Tensor:
        return self.adam.step(params, objective.gradient(params))

    def measure(self, kl: Tensor) -> dict[str, Any]:
        """Figures for the log, from each stage's KL after the update."""
        return {"MeanKL": kl[-1]}

    def step(self, objective: Objective, params: Tensor) -> tuple[Tensor, dict[str, Any]]:
        self.adam.learning_rate = self.learning_rate * self.learning_rate_decay**self.itr
        start, params = params, self.descend(objective, params)
        before, _ = objective.evaluate(start)
        after, kl = objective.evaluate(params)
        if not math.isfinite(after):
            raise TrainingDiverged("the loss")
        return params, {"LossBefore": before, "LossAfter": after} | self.measure(kl)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"adam": self.adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.adam.load_state_dict(state["adam"])


class TrustRegionMAML(MAMLAlgo):
    """A natural-gradient step, shortened until the adapted policies' KL is within `step_size`."""

    @checked
    def __init__(
        self,
        *args: Any,
        step_size: Positive = 0.01,
        cg_iters: Count = 10,
        cg_damping: NonNegative = 1e-5,
        backtrack_ratio: Decay = 0.8,
        max_backtracks: Count = 15,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.step_size, self.cg_iters, self.cg_damping = step_size, cg_iters, cg_damping
        self.backtrack_ratio, self.max_backtracks = backtrack_ratio, max_backtracks

    def natural_step(self, objective: Objective, params: Tensor) -> Tensor:
        """x √(2δ / xᵀHx), where H x = ∇L."""
        x, curvature = conjugate_gradient(
            lambda v: objective.kl_hessian_product(params, v) + self.cg_damping * v,
            objective.gradient(params),
            self.cg_iters,
        )
        return x * math.sqrt(2 * self.step_size / (max(curvature, 0) + 1e-8))

    def step(self, objective: Objective, params: Tensor) -> tuple[Tensor, dict[str, Any]]:
        full = self.natural_step(objective, params)
        before, kl_before = objective.evaluate(params)
        for backtracks in range(self.max_backtracks):
            trial = params - self.backtrack_ratio**backtracks * full
            after, kl = objective.evaluate(trial)
            if after < before and kl[-1] <= self.step_size:
                break
        else:
            trial, after, kl, backtracks = params, before, kl_before, self.max_backtracks
        return trial, {
            "LossBefore": before,
            "LossAfter": after,
            "dLoss": before - after,
            "MeanKLBefore": kl_before[-1],
            "MeanKL": kl[-1],
            "BacktrackIters": backtracks,
        }

"""ProMP: PPO through the inner steps, with a penalty on each pre-update policy's drift."""

from typing import Any

import torch
from torch import Tensor

from meta_rl.algos.objective import Objective
from meta_rl.algos.steps import AdamMAML
from meta_rl.core import losses
from meta_rl.core.checks import Count, Decay, NonNegative, Positive, checked
from meta_rl.core.errors import UserError
from meta_rl.core.losses import Stage


def adapted_penalty(coefficient: Tensor, kl: Tensor, target: float) -> Tensor:
    """Halved where the KL is under target / 1.5, doubled where it is over 1.5 × target."""
    factor = torch.where(kl < target / 1.5, 0.5, torch.where(kl > 1.5 * target, 2.0, 1.0))
    return (coefficient * factor).clamp(max=1e6)


class ProMP(AdamMAML):
    """L = clipped loss after adaptation + mean over k < K of ηₖ KL(π_old ‖ π_θₖ)."""

    @checked
    def __init__(
        self,
        *args: Any,
        num_ppo_steps: Count = 5,
        num_minibatches: Count = 1,
        clip_eps: Positive = 0.2,
        target_inner_step: NonNegative = 1e-2,
        init_inner_kl_penalty: NonNegative = 1e-2,
        adaptive_inner_kl_penalty: bool = True,
        anneal_factor: Decay = 1.0,
        target_kl: Positive | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if adaptive_inner_kl_penalty and not target_inner_step:
            raise UserError("adaptive_inner_kl_penalty needs a target_inner_step above 0")
        self.num_ppo_steps, self.num_minibatches = num_ppo_steps, num_minibatches
        self.clip_eps, self.anneal_factor, self.target_kl = clip_eps, anneal_factor, target_kl
        self.target_inner_step = target_inner_step
        self.adaptive_inner_kl_penalty = adaptive_inner_kl_penalty
        self.inner_kl_coeff = torch.tensor([init_inner_kl_penalty], dtype=torch.float64)  # [1 or K]

    def surrogate(self, stage: Stage) -> Tensor:
        return losses.clipped(stage, self.clip_eps * self.anneal_factor**self.itr)

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        *inner, last = stages
        loss = self.surrogate(last)
        for eta, stage in zip(self.inner_kl_coeff.expand(len(inner)).tolist(), inner, strict=True):
            loss = loss + eta / len(inner) * stage.kl
        return loss

    def descend(self, objective: Objective, params: Tensor) -> Tensor:
        key = (self.seed, self.itr)
        for minibatch in objective.shards.epochs(key, self.num_ppo_steps, self.num_minibatches):
            params = self.adam.step(params, objective.gradient(params, minibatch))
            limit = self.target_kl if minibatch.index == minibatch.count - 1 else None
            if limit and objective.evaluate(params)[1][-1] > 1.5 * limit:
                break
        return params

    def measure(self, kl: Tensor) -> dict[str, Any]:
        figures, inner = {"KLOuter": kl[-1]}, kl[:-1]
        if not len(inner):
            return figures
        if self.adaptive_inner_kl_penalty:
            self.inner_kl_coeff = adapted_penalty(
                self.inner_kl_coeff, inner, self.target_inner_step
            )
        return figures | {"KLInner": inner.mean(), "KLCoeffInner": self.inner_kl_coeff.mean()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"inner_kl_coeff": self.inner_kl_coeff.numpy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.inner_kl_coeff = torch.tensor(state["inner_kl_coeff"])


class PPOMAML(ProMP):
    """ProMP, or with `clip_outer=False` a penalty in place of the clip: −⟨ρA⟩ + ξ KL."""

    @checked
    def __init__(
        self,
        *args: Any,
        clip_outer: bool = True,
        target_outer_step: NonNegative = 1e-3,
        init_outer_kl_penalty: NonNegative = 1e-3,
        adaptive_outer_kl_penalty: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.clip_outer, self.target_outer_step = clip_outer, target_outer_step
        self.adaptive_outer_kl_penalty = adaptive_outer_kl_penalty and not clip_outer
        if self.adaptive_outer_kl_penalty and not target_outer_step:
            raise UserError("adaptive_outer_kl_penalty needs a target_outer_step above 0")
        self.outer_kl_coeff = torch.tensor(init_outer_kl_penalty, dtype=torch.float64)

    def surrogate(self, stage: Stage) -> Tensor:
        if self.clip_outer:
            return super().surrogate(stage)
        return losses.likelihood_ratio(stage) + self.outer_kl_coeff * stage.kl

    def measure(self, kl: Tensor) -> dict[str, Any]:
        if self.adaptive_outer_kl_penalty:
            self.outer_kl_coeff = adapted_penalty(
                self.outer_kl_coeff, kl[-1], self.target_outer_step
            )
        return super().measure(kl) | (
            {} if self.clip_outer else {"KLCoeffOuter": self.outer_kl_coeff}
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"outer_kl_coeff": self.outer_kl_coeff.numpy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.outer_kl_coeff = torch.tensor(state["outer_kl_coeff"])

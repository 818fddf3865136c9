"""The inner step, which training and testing share."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from meta_rl.policies.losses import INNER_LOSSES, Loss
from meta_rl.policies.stage import Stage

InnerType = Literal["likelihood_ratio", "log_likelihood", "dice"] | Loss


@dataclass
class InnerRule:
    """θ′ = θ − α ⊙ ∇L(θ), on the parameters that `mask` selects."""

    loss: InnerType
    inner_lr: float  # what α started from
    step_sizes: Tensor  # α, [params]
    mask: Tensor  # [params] of 0 or 1

    def gradient(self, stage: Stage, second_order: bool) -> Tensor:
        """∇L for each task, [tasks, params]. Tasks share nothing, so one sum serves them all."""
        loss = INNER_LOSSES[self.loss] if isinstance(self.loss, str) else self.loss
        (gradient,) = torch.autograd.grad(
            loss(stage).sum(), stage.params, create_graph=second_order, retain_graph=True
        )
        return gradient

    def step(self, params: Tensor, gradient: Tensor) -> Tensor:
        return params - (self.step_sizes * self.mask).to(gradient.device) * gradient

    def at(self, inner_lr: float) -> "InnerRule":
        """The rule at another rate. Learned step sizes keep their proportions."""
        shape = self.step_sizes / self.inner_lr if self.inner_lr else torch.ones_like(self.mask)
        return InnerRule(self.loss, inner_lr, inner_lr * shape, self.mask)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"step_sizes": self.step_sizes.numpy(), "mask": self.mask.numpy()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        arrays = torch.tensor(state["step_sizes"]), torch.tensor(state["mask"])
        return cls(state["loss"], state["inner_lr"], *arrays)

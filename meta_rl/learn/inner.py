"""A gradient step on each task: the inner step of training, and the step of a test."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd import grad
from torch.nn.functional import pad

from meta_rl.data.samples import Processed
from meta_rl.learn.losses import INNER_LOSSES, Loss
from meta_rl.learn.stage import Stage
from meta_rl.nets.policy import Policy
from meta_rl.util.errors import UserError

InnerType = Literal["likelihood_ratio", "log_likelihood", "dice"] | Loss


@dataclass
class InnerRule:
    """θ′ = θ − α ⊙ g on the parameters that `mask` selects, where g is ∇L(θ) or ∇L / ‖∇L‖."""

    loss: InnerType
    inner_lr: float  # what α started from
    step_sizes: Tensor  # α, [params]
    mask: Tensor  # [params] of 0 or 1
    normalized: bool = False  # whether the selected part of the gradient is scaled to length 1

    def gradient(self, stage: Stage, second_order: bool) -> Tensor:
        """∇L for each task, [tasks, params]. Tasks share nothing, so one sum serves them all."""
        context = self._only_context(stage)
        if context is None:
            return self._gradient(stage, stage.params, second_order)
        gradient = self._gradient(stage, context, second_order)
        return pad(gradient, (len(self.mask) - context.shape[1], 0))

    def _only_context(self, stage: Stage) -> Tensor | None:
        """The context, if nothing else moves. That spares the gradient of every weight."""
        if stage.context is None or not isinstance(self.loss, str):
            return None  # a user's loss may read the context by way of `stage.params`
        return None if self.mask[: -stage.context.shape[1]].any() else stage.context

    def _gradient(self, stage: Stage, of: Tensor, second_order: bool) -> Tensor:
        loss = INNER_LOSSES[self.loss] if isinstance(self.loss, str) else self.loss
        return grad(loss(stage).sum(), of, create_graph=second_order, retain_graph=True)[0]

    def direction(self, gradient: Tensor) -> Tensor:
        """g, [tasks, params]. A gradient of zero has no direction, and gives no step."""
        selected = self.mask.to(gradient.device) * gradient
        if not self.normalized:
            return selected
        squares = selected.square().sum(-1, keepdim=True)
        return selected * torch.where(squares < 1e-24, torch.inf, squares).rsqrt()

    def step(self, params: Tensor, gradient: Tensor) -> Tensor:
        return params - self.step_sizes.to(gradient.device) * self.direction(gradient)

    def adapted(self, policy: Policy, samples: Processed) -> Policy:
        """A copy of the policy after one step on each task, from wherever that task stands."""
        tasks = samples.num_items
        start = policy.params.expand(tasks, -1) if policy.adapted is None else policy.adapted
        if len(start) != tasks:
            raise UserError(f"{tasks} tasks were sampled, but {len(start)} adapted")

        @torch.enable_grad()
        def step(some: np.ndarray) -> Tensor:
            params = start[some].requires_grad_()
            gradient = self.gradient(Stage.of(policy, params, samples, some), second_order=False)
            return self.step(params.detach(), gradient.cpu())

        adapted = torch.cat([step(some) for some in samples.chunks()])
        return policy.copy(adapted=adapted, steps_taken=policy.steps_taken + 1)

    def direction_change(self, stage: Stage, tangent: Tensor) -> Tensor:
        """The derivative of g as `stage.params` moves along `tangent`, both [tasks, params].

        The Hessian is symmetric and so is the Jacobian of `direction`, so each of the two can be
        applied by a backward pass.
        """
        whole = stage.gradient
        if whole is None or self._only_context(stage) is not None:
            whole = self._gradient(stage, stage.params, second_order=True)
        (curved,) = grad(whole, stage.params, tangent, retain_graph=True)
        at = whole.detach().requires_grad_()
        return grad(self.direction(at), at, curved)[0]

    def at(self, inner_lr: float) -> "InnerRule":
        """The rule at another rate. Learned step sizes keep their proportions."""
        shape = self.step_sizes / self.inner_lr if self.inner_lr else torch.ones_like(self.mask)
        return replace(self, inner_lr=inner_lr, step_sizes=inner_lr * shape)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"step_sizes": self.step_sizes.numpy(), "mask": self.mask.numpy()}

    @classmethod
    def of(cls, policy: Policy) -> Self | None:
        """The rule that its weights were trained for, if any."""
        state: Any = policy.inner_rule
        if not state or isinstance(state, cls):  # as it is in an earlier pickle of a subclass
            return state
        arrays = torch.as_tensor(state["step_sizes"]), torch.as_tensor(state["mask"])
        return cls(state["loss"], state["inner_lr"], *arrays, state.get("normalized", False))

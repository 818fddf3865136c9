"""Optimisers on one flat vector. They are given gradients and products, never data."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from meta_rl.util.errors import TrainingDiverged, UserError

T = TypeVar("T")
Sums = tuple[int, float, Any]


class Adam:
    """Adam on one flat vector, with betas (0.9, 0.999) and eps 1e-8.

    Args:
        learning_rate: Its rate, which may be changed between steps.
        max_grad_norm: Longer gradients are shortened to this before Adam sees them.
    """

    def __init__(self, learning_rate: float, max_grad_norm: float | None = None) -> None:
        self.learning_rate, self.max_grad_norm = learning_rate, max_grad_norm
        self.steps = 0
        self.first, self.second = torch.zeros(()), torch.zeros(())

    def step(self, params: Tensor, gradient: Tensor) -> Tensor:
        """The next parameters.

        Args:
            params: [params].
            gradient: That of the loss, [params].
        """
        norm = float(gradient.norm())
        if not norm < float("inf"):
            raise TrainingDiverged("the gradient")
        if self.max_grad_norm is not None and norm > self.max_grad_norm:
            gradient = gradient * (self.max_grad_norm / norm)
        return self.unchecked_step(params, gradient)

    def unchecked_step(self, params: Tensor, gradient: Tensor) -> Tensor:
        """The same without a look at the gradient, for which the CPU would wait on a GPU."""
        self.steps += 1
        self.first = (0.9 * self.first).add(gradient, alpha=0.1)
        self.second = (0.999 * self.second).addcmul(gradient, gradient, value=0.001)
        unbiased = math.sqrt(1 - 0.999**self.steps)
        rate = self.learning_rate * unbiased / (1 - 0.9**self.steps)
        return params.addcdiv(self.first, self.second.sqrt().add_(1e-8 * unbiased), value=-rate)

    def move(self, to: Callable[[Tensor], Tensor]) -> None:
        """Takes the moments to a device, or back."""
        self.first, self.second = to(self.first), to(self.second)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "first": self.first.numpy(), "second": self.second.numpy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.first, self.second = torch.tensor(state["first"]), torch.tensor(state["second"])


def conjugate_gradient(
    product: Callable[[Tensor], Tensor], b: Tensor, iterations: int
) -> tuple[Tensor, float]:
    """Approximately solves A x = b, given v -> A v. Returns x and xᵀ A x.

    It stops at a direction of no positive curvature, so x is always a descent direction or zero.
    """
    x, residual, direction = torch.zeros_like(b), b, b
    error = residual @ residual
    for _ in range(iterations):
        if error < 1e-10:
            break
        pushed = product(direction)
        curvature = direction @ pushed
        if not curvature > 0:
            break
        x = x + error / curvature * direction
        residual = residual - error / curvature * pushed
        error, previous = residual @ residual, error
        direction = residual + error / previous * direction
    return x, float(x @ (b - residual))


class Weights:
    """A model's flat parameters, with the Adam that moves them."""

    def __init__(self, params: Tensor, learning_rate: float) -> None:
        self.params, self.adam = params, Adam(learning_rate)

    def fit(
        self,
        batches: Iterable[T],
        sums: Callable[[Tensor, T], Sums],
        basis: Callable[[Tensor], Tensor] = lambda vector: vector,
    ) -> float:
        """A step on each batch, down the mean of its items' losses. Returns the steps' mean loss.

        `sums(params, batch)` gives the number of items, and the sums of their losses and gradients.
        Adam works in the coordinates from which the symmetric map `basis` leads to the parameters.
        """
        losses = []
        for batch in batches:
            count, loss, gradient = sums(self.params, batch)
            gradient = basis(torch.as_tensor(gradient / count))
            self.params = self.params + basis(self.adam.step(torch.zeros(()), gradient))
            losses.append(loss / count)
        return sum(losses) / len(losses)

    def descend(self, loss: Callable[[Tensor], Tensor]) -> float:
        """One step on a loss of the parameters alone. Returns the loss before it."""
        return self.fit([loss], lambda params, loss: (1, *value_and_gradient(loss, params)))

    def state_dict(self) -> dict[str, Any]:
        return {"params": self.params.numpy(), "adam": self.adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["params"].shape != self.params.shape:
            raise UserError("a critic or another model was trained with other sizes")
        self.params = torch.tensor(state["params"])
        self.adam.load_state_dict(state["adam"])


@torch.enable_grad()
def value_and_gradient(loss: Callable[..., Tensor], params: Tensor, *args: Any) -> tuple[Any, Any]:
    """Of `loss(params, *args)`, as a float and an array, so that they add up over workers."""
    params = params.detach().requires_grad_()
    value = loss(params, *args)
    return value.item(), torch.autograd.grad(value, params)[0].numpy()

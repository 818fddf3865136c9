"""The two estimators. Each turns a step into evidence, and a sum of evidence into an estimate z."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from meta_rl.nets.conditioning import combined
from meta_rl.nets.dynamics import LinearInTask
from meta_rl.nets.network import MLP

LEAST_VARIANCE = 0.01  # so that whitening stretches no direction more than tenfold


class Steps(NamedTuple):
    """Steps as an estimator reads them.

    Args:
        causes: The normalised observation and the action, [..., obs + action].
        outcomes: The change of the observation, the reward and its change, all standardised:
            [..., obs + 2].
        seen: 1 for each outcome that the actor gets to see, and else 0, as that outcome then is.
    """

    causes: Tensor
    outcomes: Tensor
    seen: Tensor


class FromTask:
    """Each step gives a value m and a precision p for each number: z = Σ p m / (1 + Σ p).

    That is the mean of a posterior whose prior is N(0, 1), so z estimates the standardised task.
    """

    def __init__(
        self, causes: int, outcomes: int, sizes: Sequence[int], z_size: int, forgetting: float = 0
    ) -> None:
        self.forgetting = forgetting
        self.network = MLP((causes + outcomes + 1, *sizes, 2 * z_size), "relu")
        self.evidence_size = 2 * z_size

    @staticmethod
    def inputs(steps: Steps) -> Tensor:
        return torch.cat([steps.causes, steps.outcomes, steps.seen[..., :1]], -1)

    def evidence(self, params: Tensor, steps: Steps) -> Tensor:
        """p and p m, [..., evidence_size]."""
        inputs = self.inputs(steps)
        outputs = self.network(params, inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])
        value, certainty = outputs.chunk(2, -1)
        precision = softplus(certainty - 1) + 0.02
        return torch.cat([precision, precision * value], -1)

    def estimate(self, sums: Tensor) -> Tensor:
        """[..., evidence_size] -> [..., z_size]"""
        precision, weighted = sums.chunk(2, -1)
        return weighted / (1 + precision)

    def whitening(self, products: Tensor) -> Callable[[Tensor], Tensor]:
        """A basis for its parameters, in which it learns as if its inputs were uncorrelated.

        A fault shows in a small difference of inputs that move together, such as a servo's target
        and its angle. `products` has the mean product of each two inputs, [inputs, inputs].
        """
        variances, axes = torch.linalg.eigh(products)
        matrix = axes * (variances + LEAST_VARIANCE).rsqrt() @ axes.T
        rows, columns = next(iter(self.network.shapes.values()))

        def basis(vector: Tensor) -> Tensor:
            kernel, rest = vector.tensor_split([rows * columns])
            return torch.cat([(matrix.to(vector) @ kernel.view(rows, columns)).flatten(), rest])

        return basis

    def errors(self, params: Tensor, windows: Steps, labels: Tensor) -> Tensor:
        """[trials]: the squared error of z after each of the steps [trials, 2, window, ...].

        A likelihood would do worse: neighbouring steps are not independent, and it would answer
        that with precisions so small that z hardly moved.
        """
        z = self.estimate(_summed(self.evidence(params, windows).flatten(1, 2), self.forgetting))
        return (z - labels.flatten(1, 2)).square().mean((1, 2))


class FromDynamics:
    """A model predicts each outcome y as f₀ + F z, and z is its ridge regression on the steps.

    So z = (I + Σ FᵀF)⁻¹ Σ Fᵀ(y − f₀), and no labels are needed.
    """

    def __init__(
        self, causes: int, outcomes: int, sizes: Sequence[int], z_size: int, forgetting: float = 0
    ) -> None:
        self.forgetting = forgetting
        self.network = LinearInTask(causes, sizes, outcomes, z_size)
        self.z_size, self.evidence_size = z_size, z_size * (z_size + 1)

    def _terms(self, params: Tensor, steps: Steps) -> Tensor:
        """f₀ − y, and then Fᵀ: [..., z_size + 1, outcomes]. What was not seen is zero."""
        terms = self.network.terms(params, steps.causes.flatten(0, -2))
        terms = terms.unflatten(0, steps.causes.shape[:-1]) * steps.seen.unsqueeze(-2)
        return torch.cat([terms[..., :1, :] - steps.outcomes.unsqueeze(-2), terms[..., 1:, :]], -2)

    def evidence(self, params: Tensor, steps: Steps) -> Tensor:
        """Fᵀ(f₀ − y) beside FᵀF, [..., evidence_size]."""
        return _products(self._terms(params, steps))

    def estimate(self, sums: Tensor) -> Tensor:
        """[..., evidence_size] -> [..., z_size]"""
        slope, curvature = sums.unflatten(-1, (self.z_size, -1)).tensor_split([1], -1)
        # A long trial's sum is rounded by more than the prior adds, so the ridge grows with it.
        ridge = torch.diag_embed(1 + 1e-4 * curvature.diagonal(0, -2, -1))
        solve = eliminated if torch.compiler.is_exporting() else torch.linalg.solve
        return -solve(curvature + ridge, slope)[..., 0]

    def errors(self, params: Tensor, windows: Steps, labels: Tensor) -> Tensor:
        """[trials]: after each step of one window, the model's squared error on one of the other's.

        On steps from the same moment, z could do well by noting the model's own error there.
        """
        terms = self._terms(params, windows)
        z = self.estimate(_summed(_products(terms), self.forgetting))
        return combined(terms, z.flip(1)).square().mean((1, 2, 3))


def _products(terms: Tensor) -> Tensor:
    return (terms[..., 1:, :] @ terms.mT).flatten(-2)


def _summed(evidence: Tensor, forgetting: float) -> Tensor:
    """[..., steps, size]: after each step, the sum of what is still remembered."""
    if not forgetting:
        return evidence.cumsum(-2)
    times = torch.arange(evidence.shape[-2]).to(evidence)
    return ((1 - forgetting) ** (times[:, None] - times).abs()).tril() @ evidence


def eliminated(matrix: Tensor, right: Tensor) -> Tensor:
    """`torch.linalg.solve` for a positive definite matrix, in operations that ONNX has."""
    table, size = torch.cat([matrix, right], -1), matrix.shape[-1]
    for k, unit in enumerate(torch.eye(size, dtype=matrix.dtype)[..., None].unbind()):
        row = table[..., k : k + 1, :] / table[..., k : k + 1, k : k + 1]
        table = table - (table[..., k : k + 1] - unit) * row
    return table[..., size:]

"""How a context, a belief, an estimate or the task itself enters a policy."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from meta_rl.nets import kernels
from meta_rl.nets.network import MLP, Nonlinearity, activate

Conditioning = Literal["concatenate", "multiply"]
MAX_FACTORS = 8


def combined(terms: Tensor, z: Tensor) -> Tensor:
    """terms₀ + Σₖ zₖ termsₖ: terms [..., K + 1, outputs] and z [..., K] -> [..., outputs]"""
    weights = torch.nn.functional.pad(z, (1, 0), value=1.0)
    return (weights.unsqueeze(-1) * terms).sum(-2)


class MultipliedMLP:
    """An MLP whose last inputs, z, also multiply its outputs: out₀ + Σₖ zₖ outₖ / √K.

    A reversed motor then needs one weight, where a plain MLP has to learn a product. The √K keeps
    the sum's spread the same however long z is, and beyond `MAX_FACTORS` a learned projection
    shortens z first.
    """

    def __init__(
        self, sizes: Sequence[int], z_size: int, hidden: Nonlinearity, output: Nonlinearity
    ) -> None:
        self.z_size, self.factors, self.output = z_size, min(z_size, MAX_FACTORS), output
        self.mlp = MLP((*sizes[:-1], (self.factors + 1) * sizes[-1]), hidden)
        self.shapes = dict(self.mlp.shapes)
        if z_size > self.factors:
            self.shapes["projection"] = z_size, self.factors
        self.size = sum(map(math.prod, self.shapes.values()))

    def initial(self, rng: np.random.Generator, output_gain: float = 1.0) -> Tensor:
        weights = self.mlp.initial(rng, output_gain)
        projection = rng.normal(0, self.z_size**-0.5, self.size - self.mlp.size)
        return torch.cat([weights, torch.as_tensor(projection).to(weights)])

    def __call__(self, params: Tensor, x: Tensor) -> Tensor:
        """params [tasks or 1, size], x [tasks, n, inputs] -> [tasks, n, outputs]"""
        if self.output is None and self.mlp.suits_numpy(params, x):
            return torch.from_numpy(self.in_numpy(params.numpy(force=True), x.numpy(force=True)))
        z = x[..., -self.z_size :]
        if "projection" in self.shapes:
            params, projection = params.tensor_split([self.mlp.size], -1)
            z = kernels.matmul(z, projection.unflatten(-1, self.shapes["projection"]))
        terms = self.mlp(params, x).unflatten(-1, (self.factors + 1, -1))
        return activate(self.output, combined(terms, z * self.factors**-0.5))

    @np.errstate(all="ignore")  # callers check that their results are finite
    def in_numpy(self, params: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The same but for rounding, and sooner for a few inputs."""
        z = x[..., -self.z_size :]
        if "projection" in self.shapes:
            projection = params[..., self.mlp.size : self.size]
            z = z @ projection.reshape(*params.shape[:-1], *self.shapes["projection"])
        terms = self.mlp.in_numpy(params, x).reshape(*z.shape[:-1], self.factors + 1, -1)
        return terms[..., 0, :] + ((z * self.factors**-0.5)[..., None] * terms[..., 1:, :]).sum(-2)

"""What a policy needs of its network, and the MLP: functions of one flat parameter vector."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from meta_rl.nets import kernels
from meta_rl.util.errors import UserError

MAX_PARAMETERS = 20_000_000
Shapes = Mapping[str, tuple[int, ...]]


class Network(Protocol):
    """A pure function of flat parameters, so that each task can have its own."""

    shapes: dict[str, tuple[int, ...]]  # by name, in the flat vector's order
    size: int

    def initial(self, rng: np.random.Generator, output_gain: float = 1.0) -> Tensor:
        """[size]"""

    def __call__(self, params: Tensor, x: Tensor) -> Tensor:
        """params [tasks or 1, size], x [tasks, n, inputs] -> [tasks, n, outputs]"""


def checked_size(size: int) -> int:
    if size > MAX_PARAMETERS:
        raise UserError(f"{size:,} parameters is too large: the limit is {MAX_PARAMETERS:,}")
    return size


def unflatten(flat: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    """[..., size] -> [..., *shape] for each name."""
    parts = flat.split([math.prod(shape) for shape in shapes.values()], -1)
    return {
        name: part.reshape((*flat.shape[:-1], *shape))
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


Function = Callable[[Tensor], Tensor]
Nonlinearity = Literal["tanh", "relu", "elu", "silu", "sigmoid"] | Function | None

_NAMED: dict[object, Function] = {
    "tanh": kernels.tanh_,
    torch.tanh: kernels.tanh_,
    "relu": torch.relu_,
    "elu": torch.nn.functional.elu,
    "silu": lambda x: torch.nn.functional.silu(x, inplace=not x.requires_grad),
    "sigmoid": torch.sigmoid,
}
# For NumPy's arrays, in place.
IN_NUMPY: dict[object, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
}


def activate(nonlinearity: Nonlinearity, x: Tensor) -> Tensor:
    function = _NAMED.get(nonlinearity, nonlinearity)
    return function(x) if callable(function) else x


class MLP:
    """Holds sizes only. Parameters are an argument, so each task can have its own."""

    def __init__(
        self, sizes: Sequence[int], hidden: Nonlinearity = "tanh", output: Nonlinearity = None
    ) -> None:
        self.hidden, self.output = hidden, output
        self.shapes: dict[str, tuple[int, ...]] = {}
        for i, (inputs, outputs) in enumerate(pairwise(sizes)):
            layer = "output" if i == len(sizes) - 2 else f"hidden_{i}"
            self.shapes |= {f"{layer}/kernel": (inputs, outputs), f"{layer}/bias": (outputs,)}
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = checked_size(sum(self._sizes))

    def initial(self, rng: np.random.Generator, output_gain: float = 1.0) -> Tensor:
        """[size]: Glorot-uniform weights and zero biases."""
        parts = []
        for name, shape in self.shapes.items():
            limit = math.sqrt(6 / sum(shape)) * (output_gain if name == "output/kernel" else 1)
            parts.append(rng.uniform(-limit, limit, shape) if len(shape) == 2 else np.zeros(shape))
        flat = np.concatenate([part.ravel() for part in parts])
        return torch.as_tensor(flat, dtype=torch.get_default_dtype())

    def __call__(self, params: Tensor, x: Tensor) -> Tensor:
        """params [..., size], x [..., n, inputs] -> [..., n, outputs]"""
        if self.suits_numpy(params, x):
            return torch.from_numpy(self.in_numpy(params.numpy(force=True), x.numpy(force=True)))
        parts = params.split(self._sizes, -1)
        for i in range(0, len(parts), 2):
            kernel = parts[i].unflatten(-1, (x.shape[-1], -1))
            x = kernels.matmul(x, kernel).add_(parts[i + 1].unsqueeze(-2))
            x = activate(self.output if i == len(parts) - 2 else self.hidden, x)
        return x

    def suits_numpy(self, params: Tensor, x: Tensor) -> bool:
        plain = not torch.is_grad_enabled() and self.hidden in IN_NUMPY and self.output is None
        return plain and kernels.suits_numpy(x) and kernels.suits_numpy(params)

    @np.errstate(all="ignore")  # callers check that their results are finite
    def in_numpy(self, params: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The same bits. For a few inputs, most of torch's time goes into starting operations."""
        first, layers = 0, zip(self._sizes[::2], self._sizes[1::2], strict=True)
        for depth, (weights, biases) in enumerate(layers):
            layer = params[..., first : (first := first + weights + biases)]
            kernel = layer[..., :weights].reshape(*params.shape[:-1], -1, biases)
            x = (IN_NUMPY[self.hidden](x) if depth else x) @ kernel
            x += layer[..., None, weights:]
        return x

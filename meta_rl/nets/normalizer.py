"""Running mean and spread, frozen between explicit updates."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from meta_rl.util.stats import Moments


class Normalizer:
    """The identity until its first update. Each update forgets a share `alpha` of the past."""

    floor = 1e-4  # added to the variance, in states that were stored without one of their own
    gains: Any = 1.0  # the spread that each feature is given

    def __init__(self, alpha: float) -> None:
        self.alpha, self.floor = alpha, 0.0
        self.count = 0.0
        self.mean: Any = np.zeros(())
        self.var: Any = np.ones(())

    @property
    def std(self) -> Any:
        """What a feature is divided by. It follows the feature's unit, however small that is."""
        if self.floor:
            return np.sqrt(self.var + self.floor)
        spread, size = np.sqrt(self.var), np.abs(self.mean)
        # Rounding is no signal, and would be blown up. Such a feature is measured by its size.
        zero = 1e-12 * np.max(spread + size, initial=0)
        varies = spread > np.maximum(1e-6 * size, zero)
        return np.where(varies, spread, np.where(size > zero, size, 1.0)) / self.gains

    def update(self, new: Moments) -> None:
        kept = self.count * (1 - self.alpha)
        self.count = kept + new.count
        share, shift = new.count / self.count, new.mean - self.mean
        self.var = (1 - share) * self.var + share * new.std**2 + share * (1 - share) * shift**2
        self.mean = self.mean + share * shift

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop("_scale", None)
        super().__setattr__(name, value)

    def __call__(self, x: Tensor, clip: bool = True) -> Tensor:
        """[..., features], standardised and clipped to ±10."""
        if not self.count:
            return x
        mean, scale = (torch.as_tensor(v).to(x) for v in (self.mean, self._scale))
        standard = (x - mean).mul_(scale)
        return standard.clamp(-10, 10) if clip else standard

    def of_array(self, x: np.ndarray) -> np.ndarray:
        """The same for an array, in its own precision."""
        if not self.count:
            return x
        dtype = np.promote_types(x.dtype, np.float32)
        standard = (x - np.asarray(self.mean, dtype)) * self._scale.astype(dtype)
        return np.minimum(np.maximum(standard, -10), 10)

    @cached_property
    def _scale(self) -> Any:
        return np.asarray(1 / self.std)

    def inverse(self, x: Tensor) -> Tensor:
        mean, std = (torch.as_tensor(v).to(x) for v in (self.mean, self.std))
        return torch.addcmul(mean, x, std)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_scale"}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        self = cls.__new__(cls)
        vars(self).update(state)
        return self

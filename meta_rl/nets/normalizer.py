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
        vars(self).pop("_terms", None)
        super().__setattr__(name, value)

    def __call__(self, x: Tensor, clip: bool = True) -> Tensor:
        """[..., features], standardised and clipped to ±10."""
        if not self.count:
            return x
        mean, scale = self._terms[x.dtype == torch.float32]
        standard = (x - torch.from_numpy(mean).to(x.device)).mul_(
            torch.from_numpy(scale).to(x.device)
        )
        return standard.clamp(-10, 10) if clip else standard

    def of_array(self, x: np.ndarray) -> np.ndarray:
        """The same for an array, in its own precision."""
        if not self.count:
            return x
        mean, scale = self._terms[np.promote_types(x.dtype, np.float32) == np.float32]
        return np.minimum(np.maximum((x - mean) * scale, -10), 10)

    @cached_property
    def _terms(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The mean and 1 / std, in double and in single precision."""
        return [
            (np.array(self.mean, dtype), np.array(1 / self.std, dtype))
            for dtype in (np.float64, np.float32)
        ]

    def inverse(self, x: Tensor) -> Tensor:
        mean, std = (torch.as_tensor(v).to(x) for v in (self.mean, self.std))
        return torch.addcmul(mean, x, std)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_terms"}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        self = cls.__new__(cls)
        vars(self).update(state)
        return self

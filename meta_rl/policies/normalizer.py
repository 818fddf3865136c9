"""Running mean and spread, frozen between explicit updates."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from meta_rl.support.stats import Moments


class Normalizer:
    """The identity until its first update. Each update forgets a share `alpha` of the past."""

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha
        self.count = 0.0
        self.mean: Any = np.zeros(())
        self.var: Any = np.ones(())

    @property
    def std(self) -> Any:
        # A feature that has not varied yet would otherwise be blown up when it first does.
        return np.sqrt(self.var + 1e-4)

    def update(self, new: Moments) -> None:
        kept = self.count * (1 - self.alpha)
        self.count = kept + new.count
        share, shift = new.count / self.count, new.mean - self.mean
        self.var = (1 - share) * self.var + share * new.std**2 + share * (1 - share) * shift**2
        self.mean = self.mean + share * shift

    def __call__(self, x: Tensor, clip: bool = True) -> Tensor:
        """[..., features], standardised and clipped to ±10."""
        if not self.count:
            return x
        mean, scale = (torch.as_tensor(v).to(x) for v in (self.mean, 1 / self.std))
        standard = (x - mean).mul_(scale)
        return standard.clamp(-10, 10) if clip else standard

    def inverse(self, x: Tensor) -> Tensor:
        mean, std = (torch.as_tensor(v).to(x) for v in (self.mean, self.std))
        return torch.addcmul(mean, x, std)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        self = cls(state["alpha"])
        self.count, self.mean, self.var = state["count"], state["mean"], state["var"]
        return self

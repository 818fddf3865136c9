"""MAML, E-MAML and LVC, which differ in `inner_type` and `exploration`."""

from typing import Any

from torch import Tensor

from meta_rl.algos.base import MAMLAlgo
from meta_rl.algos.steps import AdamMAML, TrustRegionMAML
from meta_rl.core import losses
from meta_rl.core.checks import checked
from meta_rl.core.inner import InnerType
from meta_rl.core.losses import Stage


class Variant(MAMLAlgo):
    """LVC by default; MAML with `inner_type="log_likelihood"`; E-MAML with `exploration` too."""

    @checked
    def __init__(
        self,
        *args: Any,
        inner_type: InnerType = "likelihood_ratio",
        exploration: bool = False,
        **kwargs: Any,
    ) -> None:
        self.inner_type, self.exploration = inner_type, exploration
        super().__init__(*args, **kwargs)


class VPGMAML(Variant, AdamMAML):
    """One Adam step on −⟨A log π⟩ after adaptation."""

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return losses.log_likelihood(stages[-1])


class TRPOMAML(Variant, TrustRegionMAML):
    """A trust-region step on −⟨A ρ⟩ after adaptation."""

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return losses.likelihood_ratio(stages[-1])

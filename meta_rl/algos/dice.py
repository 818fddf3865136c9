"""Algorithms whose inner step is DiCE's: an unbiased Hessian, at the price of variance."""

from typing import Any

from torch import Tensor

from meta_rl.algos.base import MAMLAlgo
from meta_rl.algos.steps import AdamMAML, TrustRegionMAML
from meta_rl.core import losses
from meta_rl.core.checks import Count, checked
from meta_rl.core.losses import Stage


class DiceAlgo(MAMLAlgo):
    inner_type = "dice"

    @checked
    def __init__(self, max_path_length: Count | None = None, *args: Any, **kwargs: Any) -> None:
        """`max_path_length` is only checked against the sampler's, since nothing is padded."""
        super().__init__(*args, **kwargs)
        self.max_path_length = max_path_length


class DICEMAML(DiceAlgo, AdamMAML):
    outer_needs = "adjusted_rewards"

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return losses.dice(stages[-1])


class VPG_DICEMAML(DiceAlgo, AdamMAML):
    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return losses.log_likelihood(stages[-1])


class TRPO_DICEMAML(DiceAlgo, TrustRegionMAML):
    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return losses.likelihood_ratio(stages[-1])

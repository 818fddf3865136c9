"""Single-task algorithms: the same machinery with no inner step."""

from typing import Literal

from torch import Tensor

from meta_rl.algos.steps import AdamMAML
from meta_rl.core import losses
from meta_rl.core.checks import NonNegative, checked
from meta_rl.core.losses import Stage
from meta_rl.policies import Policy


class VPG(AdamMAML):
    """One Adam step on the policy gradient.

    Given to a Tester, it lends its loss and rate to a policy that has no inner rule of its own.
    """

    single_task = True

    @checked
    def __init__(
        self,
        policy: Policy,
        *,
        name: str = "vpg",
        learning_rate: NonNegative = 1e-3,
        inner_type: Literal["likelihood_ratio", "log_likelihood"] = "likelihood_ratio",
    ) -> None:
        self.inner_type = inner_type
        super().__init__(policy, learning_rate, None, 0, name=name, learning_rate=learning_rate)

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return losses.INNER_LOSSES[self.inner_type](stages[-1])

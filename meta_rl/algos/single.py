"""Single-task algorithms: the meta-algorithms with no inner step.

`inner_lr` plays no part in training. It is the rate at which a Tester fine-tunes the policy.
"""

from typing import Any, Literal

from torch import Tensor

from meta_rl.algos.maml import TRPOMAML
from meta_rl.algos.objective import Objective
from meta_rl.algos.promp import ProMP
from meta_rl.algos.steps import AdamMAML
from meta_rl.core import losses
from meta_rl.core.checks import Count, Decay, NonNegative, Positive, checked
from meta_rl.core.losses import Stage
from meta_rl.policies import Policy


class VPG(AdamMAML):
    """One Adam step on the policy gradient."""

    single_task = True

    @checked
    def __init__(
        self,
        policy: Policy,
        *,
        name: str = "vpg",
        learning_rate: NonNegative = 1e-3,
        inner_type: Literal["likelihood_ratio", "log_likelihood"] = "likelihood_ratio",
        learning_rate_decay: Decay = 1.0,
        max_grad_norm: Positive | None = None,
        entropy_bonus: NonNegative = 0.0,
        inner_lr: NonNegative | None = None,
    ) -> None:
        self.inner_type = inner_type
        super().__init__(
            policy,
            inner_lr=learning_rate if inner_lr is None else inner_lr,
            num_inner_grad_steps=0,
            name=name,
            learning_rate=learning_rate,
            learning_rate_decay=learning_rate_decay,
            max_grad_norm=max_grad_norm,
            entropy_bonus=entropy_bonus,
        )

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return losses.INNER_LOSSES[self.inner_type](stages[-1])


class PPO(ProMP):
    """Up to `max_epochs` passes of Adam steps on the clipped loss."""

    single_task = True

    @checked
    def __init__(
        self,
        policy: Policy,
        *,
        name: str = "ppo",
        learning_rate: NonNegative = 1e-3,
        clip_eps: Positive = 0.2,
        max_epochs: Count = 5,
        num_minibatches: Count = 1,
        target_kl: Positive | None = None,
        anneal_factor: Decay = 1.0,
        learning_rate_decay: Decay = 1.0,
        max_grad_norm: Positive | None = None,
        entropy_bonus: NonNegative = 0.0,
        inner_lr: NonNegative | None = None,
    ) -> None:
        super().__init__(
            policy,
            inner_lr=learning_rate if inner_lr is None else inner_lr,
            num_inner_grad_steps=0,
            name=name,
            learning_rate=learning_rate,
            clip_eps=clip_eps,
            num_ppo_steps=max_epochs,
            num_minibatches=num_minibatches,
            target_kl=target_kl,
            anneal_factor=anneal_factor,
            learning_rate_decay=learning_rate_decay,
            max_grad_norm=max_grad_norm,
            entropy_bonus=entropy_bonus,
        )


class NPG(TRPOMAML):
    """The natural-gradient step whose KL is `step_size` to second order, taken unchecked."""

    single_task = True

    @checked
    def __init__(
        self,
        policy: Policy,
        *,
        name: str | None = None,
        step_size: Positive = 0.01,
        cg_iters: Count = 10,
        cg_damping: NonNegative = 0.1,
        entropy_bonus: NonNegative = 0.0,
        inner_lr: NonNegative = 0.1,
    ) -> None:
        super().__init__(
            policy,
            inner_lr=inner_lr,
            num_inner_grad_steps=0,
            name=name,
            step_size=step_size,
            cg_iters=cg_iters,
            cg_damping=cg_damping,
            entropy_bonus=entropy_bonus,
        )

    def step(self, objective: Objective, params: Tensor) -> tuple[Tensor, dict[str, Any]]:
        moved = params - self.natural_step(objective, params)
        (before, _), (after, kl) = objective.evaluate(params), objective.evaluate(moved)
        return moved, {"LossBefore": before, "LossAfter": after, "MeanKL": kl[-1]}


class TRPO(NPG):
    """That step, shortened until the loss falls and the KL is within `step_size`."""

    step = TRPOMAML.step

    @checked
    def __init__(
        self, *args: Any, backtrack_ratio: Decay = 0.8, max_backtracks: Count = 10, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.backtrack_ratio, self.max_backtracks = backtrack_ratio, max_backtracks

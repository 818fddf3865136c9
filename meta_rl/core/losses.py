"""Policy-gradient losses. Each maps a Stage to one number per task, to be minimised."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from meta_rl.core.distributions import Distribution
from meta_rl.core.samples import Batch


@dataclass
class Stage:
    """One batch, seen through the parameters that each task has at that point of the unroll."""

    params: Tensor  # [tasks, params]
    policy: Distribution
    batch: Batch
    gradient: Tensor | None = None  # of the inner loss, where an inner step follows

    def mean(self, values: Tensor) -> Tensor:
        """⟨values⟩ over each task's real steps: [tasks, steps] -> [tasks]."""
        return (values * self.batch.weights).sum(-1)

    @property
    def log_prob(self) -> Tensor:
        """log π(a|s), [tasks, steps]"""
        return self.policy.log_prob(self.batch.actions)

    @property
    def ratio(self) -> Tensor:
        """ρ = π(a|s) / π_old(a|s), [tasks, steps]"""
        return torch.exp(self.log_prob - self.batch.old.log_prob(self.batch.actions))

    @property
    def kl(self) -> Tensor:
        """⟨KL(π_old ‖ π)⟩, [tasks]"""
        return self.mean(self.batch.old.kl(self.policy))


Loss = Callable[[Stage], Tensor]


def log_likelihood(stage: Stage) -> Tensor:
    """−⟨A log π⟩. Its Hessian leaves out how the parameters shape the data."""
    return -stage.mean(stage.batch.advantages * stage.log_prob)


def likelihood_ratio(stage: Stage) -> Tensor:
    """−⟨A ρ⟩: the same gradient, and the low-variance curvature (LVC) as its Hessian."""
    return -stage.mean(stage.batch.advantages * stage.ratio)


def clipped(stage: Stage, eps: float) -> Tensor:
    """−⟨min(ρ A, clip(ρ, 1 ± ε) A)⟩"""
    ratio, advantages = stage.ratio, stage.batch.advantages
    return -stage.mean(torch.min(ratio * advantages, ratio.clamp(1 - eps, 1 + eps) * advantages))


def dice(stage: Stage) -> Tensor:
    """−⟨r̃ₜ exp(τₜ − stop(τₜ))⟩, τₜ = Σ_{j ≤ t} log π(aⱼ|sⱼ): unbiased in every derivative."""
    log_prob = stage.log_prob
    score = log_prob - log_prob.detach()
    running = score.cumsum(-1)
    tau = running - (running - score).gather(-1, stage.batch.starts)  # restart at each episode
    return -stage.mean(stage.batch.adjusted_rewards * tau.exp())


INNER_LOSSES: dict[str, Loss] = {
    "log_likelihood": log_likelihood,
    "likelihood_ratio": likelihood_ratio,
    "dice": dice,
}

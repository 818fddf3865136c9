"""The outer loss as step rules see it: values, gradients and Hessian products, summed by shards."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import grad

from meta_rl.core.devices import placed
from meta_rl.core.errors import TrainingDiverged
from meta_rl.core.shards import Minibatch, Shard, Shards


class Objective:
    """The algorithm's loss as a function of the meta-parameters: a mean over all shards' tasks."""

    def __init__(self, algo: Any, shards: Shards) -> None:
        self.shards = shards
        shards.map(_hold, algo)
        self._known: list[tuple[Tensor, float, Tensor]] = []  # the first whole gradient's values

    def evaluate(self, params: Tensor) -> tuple[float, Tensor]:
        """The loss, and each stage's KL [inner steps + 1] from the policy that sampled it."""
        for point, known_loss, known_kl in self._known:
            if point is params:
                return known_loss, known_kl
        loss, kl = self._mean(_value, None, params)
        return float(loss), kl

    def gradient(self, params: Tensor, minibatch: Minibatch | None = None) -> Tensor:
        remember = not self._known and (minibatch is None or minibatch.count == 1)
        loss, gradient, *kl = self._mean(_gradient, minibatch, params, remember)
        if not loss.isfinite() or not gradient.isfinite().all():
            raise TrainingDiverged("the loss or its gradient")
        if remember:
            self._known.append((params, float(loss), kl[0]))
        return gradient

    def kl_hessian_product(self, params: Tensor, vector: Tensor) -> Tensor:
        """∇²KL · vector for the last stage's KL, at the parameters that sampled it."""
        return self._mean(_kl_hessian_product, None, params, vector)[0]

    def _mean(self, quantity: Any, minibatch: Minibatch | None, *args: Any) -> list[Tensor]:
        count, *sums = self.shards.sum(_shard_sum, minibatch, quantity, *args)
        return [torch.tensor(total / count) for total in sums]


def _hold(shard: Shard, algo: Any) -> None:
    shard.held["algo"] = algo


def _shard_sum(
    shard: Shard, minibatch: Minibatch | None, quantity: Any, params: Tensor, *args: Any
) -> Any:
    algo = shard.held["algo"]

    @torch.enable_grad()
    def chunk(items: np.ndarray) -> tuple[Any, ...]:
        sums = quantity(algo, shard, items, params.detach().requires_grad_(), *args)
        return len(items), *(total.numpy(force=True) for total in sums)

    return shard.sum_chunks(chunk, minibatch)


@torch.no_grad()
def _kls(stages: list[Any]) -> Tensor:
    return torch.stack([stage.kl.sum() for stage in stages])


def _value(algo: Any, shard: Shard, items: np.ndarray, params: Tensor) -> list[Tensor]:
    stages = algo.unroll(params, shard.stages, items, exact=False)
    return [algo.loss(stages).sum(), _kls(stages)]


def _gradient(
    algo: Any, shard: Shard, items: np.ndarray, params: Tensor, with_kl: bool
) -> list[Tensor]:
    stages = algo.unroll(params, shard.stages, items, exact=True)
    loss = algo.loss(stages).sum()
    return [loss, grad(loss, params)[0], *([_kls(stages)] if with_kl else [])]


def _kl_hessian_product(
    algo: Any, shard: Shard, items: np.ndarray, params: Tensor, vector: Tensor
) -> list[Tensor]:
    """Jᵀ F J v, with J the Jacobian of the inner steps and F the KL's Hessian after them.

    The Hessian has one more term, the KL's gradient times J's own derivative. That gradient is zero
    at the sampling parameters, so leaving the term out is exact and saves a third derivative.
    """
    *inner, last = algo.unroll(params, shard.stages, items, exact=True)
    (_, rule), (tangent, rule_tangent) = algo.split(params.detach()), algo.split(vector)
    tangent = placed(tangent).expand_as(last.params)
    for stage in inner:  # J v, by differentiating θ − α ⊙ g along v
        if not algo.first_order:
            (curved,) = grad(stage.gradient, stage.params, tangent, retain_graph=True)
            tangent = rule.step(tangent, curved)
        if algo.trainable_inner_step_size:
            tangent = rule_tangent.step(tangent, stage.gradient.detach())
    (slope,) = grad(last.kl.sum(), last.params, create_graph=True)
    (pushed,) = grad(slope, last.params, tangent)
    return [grad(last.params, params, pushed)[0]]

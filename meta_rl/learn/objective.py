"""The outer loss as step rules see it: the workers' sums of values, gradients and products."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.autograd import grad

from meta_rl.data.samples import Processed
from meta_rl.learn.stage import Stage
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Minibatch, Shard
from meta_rl.util.errors import TrainingDiverged

Quantity = Callable[..., list[Tensor]]  # some sums over one chunk


class Unrolled(Protocol):
    """A loss of some stages, and the way from the parameters to those stages."""

    def unroll(
        self, params: Tensor, samples: Sequence[Processed], items: np.ndarray, exact: bool
    ) -> list[Stage]: ...

    def loss(self, stages: list[Stage]) -> Tensor: ...

    def tangent(self, stages: list[Stage], params: Tensor, vector: Tensor) -> Tensor: ...


class _Problem(NamedTuple):
    algo: Unrolled
    samples: Sequence[Processed]


class Objective:
    """The algorithm's loss as a function of the meta-parameters: a mean over all workers' tasks."""

    def __init__(self, algo: Unrolled, workers: Workers) -> None:
        self.workers = workers
        self.figures: dict[str, Any] = {}  # what a step rule wants logged
        workers.map(_pose, algo)
        # The values at the first whole gradient, and at the latest other point that was asked for.
        self._known: dict[str, tuple[Tensor, float, Tensor]] = {}

    def evaluate(self, params: Tensor, minibatch: Minibatch | None = None) -> tuple[float, Tensor]:
        """The loss, and each stage's KL [inner steps + 1] from the policy that sampled it."""
        if minibatch and not minibatch.whole:
            loss, kl = self._mean(_value, minibatch, params)
            return float(loss), kl
        for point, known_loss, known_kl in self._known.values():
            if torch.equal(point, params):
                return known_loss, known_kl
        loss, kl = self._mean(_value, None, params)
        self._known["latest"] = params.clone(), float(loss), kl
        return float(loss), kl

    def gradient(self, params: Tensor, minibatch: Minibatch | None = None) -> Tensor:
        remember = "first" not in self._known and (minibatch is None or minibatch.whole)
        loss, gradient, *kl = self._mean(_gradient, minibatch, params, remember)
        if not (np.isfinite(loss.numpy()) and np.isfinite(gradient.numpy()).all()):
            raise TrainingDiverged("the loss or its gradient")
        if remember:
            self._known["first"] = params.clone(), float(loss), kl[0]
        return gradient

    def kl_hessian_product(
        self, params: Tensor, vector: Tensor, minibatch: Minibatch | None = None
    ) -> Tensor:
        """∇²KL · vector for the last stage's KL, at the parameters that sampled it."""
        return self._mean(_kl_hessian_product, minibatch, params, vector)[0]

    def _mean(self, quantity: Quantity, minibatch: Minibatch | None, *args: Any) -> list[Tensor]:
        count, *sums = self.workers.sum(_shard_sum, minibatch, quantity, *args)
        return [torch.from_numpy(np.asarray(total / count)) for total in sums]


def _pose(shard: Shard, algo: Unrolled) -> None:
    shard.keep(_Problem(algo, shard.samples))


@torch.enable_grad()
def _shard_sum(
    shard: Shard, minibatch: Minibatch | None, quantity: Quantity, params: Tensor, *args: Any
) -> Any:
    def of_chunk(items: np.ndarray) -> tuple[Any, ...]:
        sums = quantity(*shard.kept(_Problem), items, params.detach().requires_grad_(), *args)
        return len(items), *(total.numpy(force=True) for total in sums)

    return shard.sum_chunks(of_chunk, minibatch)


@torch.no_grad()
def _kls(stages: list[Stage]) -> Tensor:
    return torch.stack([stage.kl.sum() for stage in stages])


def _value(
    algo: Unrolled, samples: Sequence[Processed], items: np.ndarray, params: Tensor
) -> list[Tensor]:
    stages = algo.unroll(params, samples, items, exact=False)
    return [algo.loss(stages).sum(), _kls(stages)]


def _gradient(
    algo: Unrolled, samples: Sequence[Processed], items: np.ndarray, params: Tensor, with_kl: bool
) -> list[Tensor]:
    stages = algo.unroll(params, samples, items, exact=True)
    loss = algo.loss(stages).sum()
    return [loss, grad(loss, params)[0], *([_kls(stages)] if with_kl else [])]


def _kl_hessian_product(
    algo: Unrolled, samples: Sequence[Processed], items: np.ndarray, params: Tensor, vector: Tensor
) -> list[Tensor]:
    """Jᵀ F J v, with J the Jacobian of any inner steps and F the KL's Hessian after them.

    The Hessian has one more term, the KL's gradient times J's own derivative. That gradient is zero
    at the sampling parameters, so leaving the term out is exact and saves a third derivative.
    """
    stages = algo.unroll(params, samples, items, exact=True)
    last, tangent = stages[-1], algo.tangent(stages, params, vector)
    (slope,) = grad(last.kl.sum(), last.params, create_graph=True)
    (pushed,) = grad(slope, last.params, tangent)
    return [grad(last.params, params, pushed)[0]]

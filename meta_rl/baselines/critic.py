"""A neural critic, as one more baseline."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meta_rl.baselines.base import Baseline
from meta_rl.data.samples import chunk_steps, in_chunks
from meta_rl.policies.mlp import MLP
from meta_rl.policies.normalizer import Normalizer
from meta_rl.policies.pictures import coarse
from meta_rl.policies.policy import Policy
from meta_rl.shards.local import Minibatch, Shard, Shards, minibatches
from meta_rl.support.checks import Count, Positive, Sizes, checked
from meta_rl.support.optim import Weights, value_and_gradient
from meta_rl.support.seeding import next_seed, stream
from meta_rl.support.stats import Moments


class MLPBaseline(Baseline):
    """V(s) from an MLP on the policy's normalised observations, trained by Adam on λ-returns.

    The network predicts standardised values, so one learning rate suits any scale of reward. If
    the policy reads pictures, the critic sees them averaged down to 12 × 12.

    Args:
        policy: The policy whose normalised observations the critic sees.
        critic_sizes: The widths of the critic's hidden layers.
        critic_learning_rate: The rate of the critic's Adam.
        critic_epochs: The critic's passes over each batch.
        critic_minibatches: Its Adam steps in each pass.
    """

    is_critic = True
    extra_inputs = 0  # beyond the observation

    @checked
    def __init__(
        self,
        policy: Policy,
        critic_sizes: Sizes = (64, 64),
        critic_learning_rate: Positive = 1e-3,
        critic_epochs: Count = 5,
        critic_minibatches: Count = 16,
    ) -> None:
        self.policy, self.epochs, self.minibatches = policy, critic_epochs, critic_minibatches
        size = self._seen(np.zeros((1, policy.obs_dim))).shape[1] + self.extra_inputs
        self.network = MLP((size, *critic_sizes, 1))
        self.seed = next_seed("critic")
        params = self.network.initial(stream(self.seed), output_gain=0.0)
        self.weights = Weights(params, critic_learning_rate)
        self.scale = Normalizer(alpha=0.1)  # of the targets

    def _seen(self, observations: np.ndarray) -> Tensor:
        """[steps, inputs]"""
        policy = self.policy
        if not policy.picture:
            return policy.normalized(policy.tensor(observations))
        blocks = np.array_split(policy.flat(observations), math.ceil(observations.size / 2**22))
        pictures = (policy.normalized(policy.tensor(block)) for block in blocks)
        small = torch.cat([coarse(block.unflatten(1, policy.picture)) for block in pictures])
        return small / 255 if observations.dtype == np.uint8 else small

    def values(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self._values(self._seen(observations))

    @torch.no_grad()
    def _values(self, inputs: Tensor) -> np.ndarray:
        standard = self.network(self.weights.params, inputs)[:, 0].numpy()
        return self.scale.mean + self.scale.std * standard.astype(float)

    def fit_values(
        self, observations: np.ndarray, times: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        self._rescale(Moments.of(targets))
        data = self._seen(observations), self._standard(targets)
        for _ in range(self.epochs * self.minibatches):
            _, gradient = value_and_gradient(_error, self.weights.params, self.network, *data)
            self.weights.step(gradient / len(targets))
        return self.values(observations, times)

    def fit_shards(self, shards: Shards) -> None:
        self._rescale(shards.sum(_target_moments))
        steps = shards.map(self._prepare)
        key = (self.seed, self.weights.adam.steps)
        for minibatch in minibatches(key, self.epochs, self.minibatches, steps):
            count, gradient = shards.sum(_gradient, self.weights.params, minibatch)
            self.weights.step(gradient / count)

    def _rescale(self, targets: Moments) -> None:
        """Follows the targets' scale, and changes the output layer so that V stays as it was."""
        mean, std = float(self.scale.mean), float(self.scale.std)
        self.scale.update(targets)
        params, (width, _) = self.weights.params.clone(), self.network.shapes["output/kernel"]
        params[-width - 1 :] *= std / self.scale.std
        params[-1] += (mean - self.scale.mean) / self.scale.std
        self.weights.params = params

    def _standard(self, targets: np.ndarray) -> Tensor:
        return self.policy.tensor((targets - self.scale.mean) / self.scale.std)

    def _inputs(self, shard: Shard) -> Tensor:
        """[steps, inputs] of the latest batch."""
        return self._seen(shard.latest.episodes.observations)

    def _prepare(self, shard: Shard) -> int:
        targets = self._standard(shard.latest.targets["lambda_returns"])
        shard.keep(_Regression(self.network, self._inputs(shard), targets))
        return len(targets)

    def state_dict(self) -> dict[str, Any]:
        parts = {"weights": self.weights.state_dict(), "scale": self.scale.state_dict()}
        return parts | {"seed": self.seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.scale = state["seed"], Normalizer.from_state(state["scale"])
        self.weights.load_state_dict(state["weights"])


class _Regression(NamedTuple):
    network: MLP
    inputs: Tensor
    targets: Tensor


def _error(params: Tensor, network: MLP, inputs: Tensor, targets: Tensor) -> Tensor:
    return (network(params, inputs)[:, 0] - targets).square().sum()


def _target_moments(shard: Shard) -> Moments:
    return Moments.of(shard.latest.targets["lambda_returns"])


def _gradient(shard: Shard, params: Tensor, minibatch: Minibatch) -> Any:
    chunks = in_chunks(minibatch.items(shard.rank), chunk_steps(), shard.pieces)
    return shard.sum_pieces(_piece, _Regression, chunks, params)


def _piece(data: _Regression, steps: np.ndarray, params: Tensor) -> tuple[int, np.ndarray]:
    chosen = data.inputs[steps], data.targets[steps]
    return len(steps), value_and_gradient(_error, params, data.network, *chosen)[1]

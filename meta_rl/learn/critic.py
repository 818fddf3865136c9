"""Neural critics: of a state, as one more baseline, and twins of a state and an action."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meta_rl.data.samples import chunk_steps, in_chunks
from meta_rl.learn.baselines import Baseline
from meta_rl.learn.optim import Sums, Weights, value_and_gradient
from meta_rl.learn.privileged import Privileged
from meta_rl.nets.informed import PrivilegedKey
from meta_rl.nets.network import MLP
from meta_rl.nets.normalizer import Normalizer
from meta_rl.nets.pictures import coarse
from meta_rl.nets.policy import Policy
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Minibatch, Shard, minibatches
from meta_rl.util.checks import Count, Positive, Sizes
from meta_rl.util.keys import configurable
from meta_rl.util.seeding import next_seed, stream
from meta_rl.util.stats import Moments, add_up


@configurable
class MLPBaseline(PrivilegedKey, Baseline):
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

    policy: Policy
    critic_sizes: Sizes = (64, 64)
    critic_learning_rate: Positive = 1e-3
    critic_epochs: Count = 5
    critic_minibatches: Count = 16

    def __post_init__(self) -> None:
        size = self._seen(np.zeros((1, self.policy.obs_dim))).shape[1] + self.extra_inputs
        self.network = MLP((size + self.privileged_size, *self.critic_sizes, 1))
        self.seed, self.privileged = next_seed("critic"), Privileged(self.privileged_size)
        params = self.network.initial(stream(self.seed), output_gain=0.0)
        self.weights = Weights(params, self.critic_learning_rate)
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
        return self._values(self._unprivileged(observations))

    def _unprivileged(self, observations: np.ndarray) -> Tensor:
        """What is privileged is taken to be as usual."""
        return torch.nn.functional.pad(self._seen(observations), (0, self.privileged_size))

    def latest_values(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        """V of the latest batch's steps [steps], and of what follows each row [rows]."""
        episodes, inputs = shard.latest.episodes, self._inputs(shard)
        known = self._seen(episodes.last_observations), self.privileged.of(episodes)[1]
        last = torch.cat([known[0], self.policy.tensor(known[1])], 1)
        rest = inputs[episodes.last_steps, last.shape[1] :]  # what a subclass adds stays as it was
        return self._values(inputs), self._values(torch.cat([last, rest], 1))

    @torch.no_grad()
    def _values(self, inputs: Tensor) -> np.ndarray:
        standard = self.network(self.weights.params, inputs)[:, 0].numpy()
        return self.scale.mean + self.scale.std * standard.astype(float)

    def fit_values(
        self, observations: np.ndarray, times: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        self._rescale(Moments.of(targets))
        data = _Regression(self.network, self._unprivileged(observations), self._standard(targets))
        batches = [np.arange(len(targets))] * self.critic_epochs * self.critic_minibatches
        self.weights.fit(batches, lambda params, steps: _piece(data, steps, params))
        return self.values(observations, times)

    def fit_workers(self, workers: Workers) -> None:
        self._rescale(workers.sum(_target_moments))
        self.privileged.follow(workers)
        steps, key = workers.map(self._prepare), (self.seed, self.weights.adam.steps)
        batches = minibatches(key, self.critic_epochs, self.critic_minibatches, steps)
        self.weights.fit(batches, functools.partial(workers.sum, _gradient))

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
        episodes = shard.latest.episodes
        privileged = self.policy.tensor(self.privileged.of(episodes)[0])
        return torch.cat([self._seen(episodes.observations), privileged], 1)

    def _prepare(self, shard: Shard) -> int:
        targets = self._standard(shard.latest.targets["lambda_returns"])
        shard.keep(_Regression(self.network, self._inputs(shard), targets))
        return len(targets)

    def start_from(self, other: Any) -> bool:
        if type(other) is not type(self) or other.network.shapes != self.network.shapes:
            return False
        if other.privileged_size != self.privileged_size:
            return False
        weights = self.weights.state_dict() | {"params": other.weights.params.numpy()}
        self.load_state_dict(other.state_dict() | {"weights": weights, "seed": self.seed})
        return True

    def state_dict(self) -> dict[str, Any]:
        parts = {"weights": self.weights.state_dict(), "scale": self.scale.state_dict()}
        return parts | {"seed": self.seed} | self.privileged.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.scale = state["seed"], Normalizer.from_state(state["scale"])
        self.weights.load_state_dict(state["weights"])
        self.privileged.load_state_dict(state)


class _Regression(NamedTuple):
    network: MLP
    inputs: Tensor
    targets: Tensor


def _error(params: Tensor, network: MLP, inputs: Tensor, targets: Tensor) -> Tensor:
    return (network(params, inputs)[:, 0] - targets).square().sum()


def _target_moments(shard: Shard) -> Moments:
    return Moments.of(shard.latest.targets["lambda_returns"])


def _gradient(shard: Shard, params: Tensor, minibatch: Minibatch) -> Any:
    data, chunks = shard.kept(_Regression), in_chunks(minibatch.items(shard.rank), chunk_steps())
    return add_up(_piece(data, steps, params) for steps in chunks)


def _piece(data: _Regression, steps: np.ndarray, params: Tensor) -> Sums:
    chosen = data.inputs[steps], data.targets[steps]
    return len(steps), *value_and_gradient(_error, params, data.network, *chosen)


class Transitions(NamedTuple):
    states: Tensor  # [n, obs], standardised
    actions: Tensor  # [n, action], in ±1
    rewards: Tensor  # [n]
    next_states: Tensor  # [n, obs], standardised
    alive: Tensor  # [n]: 0 after a fall. A time limit is none.

    def backup(self, discount: float, next_values: Tensor) -> Tensor:
        """[n]: r + γ V(s′), with nothing after a fall."""
        return self.rewards + discount * self.alive * next_values


class TwinCritics:
    """Holds sizes only. Each layer of both is one product."""

    def __init__(self, inputs: int, sizes: Sequence[int]) -> None:
        self.network = MLP((inputs, *sizes, 1), "relu")

    def initial(self, rng: np.random.Generator) -> Tensor:
        """[2, params]"""
        return torch.stack([self.network.initial(rng, 0.1) for _ in range(2)])

    def __call__(self, params: Tensor, states: Tensor, actions: Tensor) -> Tensor:
        """params [2, params] -> [2, n]; or one critic's [params] -> [n]."""
        inputs = torch.cat([states, actions], -1).expand(*params.shape[:-1], -1, -1)
        return self.network(params, inputs)[..., 0]

"""Choosing who acts for a policy during one batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from meta_rl.data.episodes import Arrays
from meta_rl.data.spaces import Space
from meta_rl.policies.actor import Actor, Form, ListActor, TimeStep
from meta_rl.policies.heads import GaussianMLPPolicy
from meta_rl.policies.mlp import MLP
from meta_rl.policies.network import unflatten
from meta_rl.policies.policy import Policy
from meta_rl.support.runtime import get_device

_IN_PLACE: dict[object, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
}


def as_actor(policy: Any) -> Actor:
    """The policy itself, unless it has a `get_actions` of its own or there is a quicker way."""
    if type(policy).get_actions is not Policy.get_actions:
        return ListActor(policy)
    return QuickActor(policy) if QuickActor.suits(policy) else policy


class QuickActor:
    """The usual policy's `act` in NumPy alone, with the same bits.

    All other cores wait while a step's actions are chosen, and for a hundred observations
    most of torch's time goes into starting its operations.
    """

    def __init__(self, policy: GaussianMLPPolicy) -> None:
        self.policy = policy

    def observation_form(self, space: Space) -> Form:
        return self.policy.observation_form(space)

    def draw_noise(self, rng: np.random.Generator, slots: int, steps: int) -> np.ndarray:
        return self.policy.draw_noise(rng, slots, steps)

    @staticmethod
    def suits(policy: Policy) -> bool:
        network = policy.network
        return (
            type(policy) is GaussianMLPPolicy
            and type(network) is MLP
            and network.hidden in _IN_PLACE
            and network.output is None
            and not policy.state_dependent_std
            and not vars(policy).keys() & {"act", "distribution", "head", "normalized"}
            and get_device() == "cpu"
        )

    def begin(self, tasks: int, slots: int) -> None:
        policy = self.policy
        parts = unflatten(policy.acting_params(tasks).detach(), policy.shapes)
        log_std = parts.pop("log_std").clamp(min=policy.min_log_std)[:, None]
        self.std = log_std.exp().numpy()
        self.log_std = np.broadcast_to(log_std.numpy(), (tasks, slots, policy.action_dim))
        self.inputs = np.zeros((tasks, slots, policy.obs_dim + policy.context_size), self.std.dtype)
        if policy.context_size:
            self.inputs[..., policy.obs_dim :] = parts.pop("context")[:, None].numpy()
        arrays = [part.numpy() for part in parts.values()]
        self.layers = [(k, b[:, None]) for k, b in zip(arrays[::2], arrays[1::2], strict=True)]
        self.activate = _IN_PLACE[getattr(policy.network, "hidden", None)]
        normalizer, self.standard = policy.obs_normalizer, None
        if normalizer and normalizer.count:
            self.standard = np.array([normalizer.mean, 1 / normalizer.std], self.std.dtype)

    @np.errstate(all="ignore")  # the collector checks that actions are finite
    def respond(
        self, state: None, step: TimeStep, noise: np.ndarray
    ) -> tuple[np.ndarray, Arrays, None]:
        x, seen = self.inputs, step.observations
        if self.standard is not None:
            seen = ((seen - self.standard[0]) * self.standard[1]).clip(-10, 10)
        x[..., : self.policy.obs_dim] = seen
        for depth, (kernel, bias) in enumerate(self.layers):
            x = (self.activate(x) if depth else x) @ kernel
            x += bias
        return x + self.std * noise, {"mean": x, "log_std": self.log_std}, None

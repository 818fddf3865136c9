"""Choosing who acts for a policy during one batch."""

from typing import Any

import numpy as np

from meta_rl.data.spaces import Space
from meta_rl.nets.actor import Acted, Actor, Form, TimeStep
from meta_rl.nets.conditioning import MultipliedMLP
from meta_rl.nets.heads import GaussianMLPPolicy
from meta_rl.nets.network import IN_NUMPY, MLP, unflatten
from meta_rl.nets.policy import Policy
from meta_rl.util.runtime import get_device


def as_actor(policy: Any) -> Actor:
    """The policy itself, unless it has a `get_actions` of its own or there is a quicker way."""
    if getattr(type(policy), "get_actions", Policy.get_actions) is not Policy.get_actions:
        return ListActor(policy)
    return QuickActor(policy) if QuickActor.suits(policy) else policy


class ListActor(Actor):
    """Drives anyone's policy that has ProMP's `get_actions`. It makes its own noise."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def act(self, state: np.ndarray, step: TimeStep, noise: np.ndarray) -> Acted:
        actions, infos = self.policy.get_actions(list(step.observations.copy()))
        keys = infos[0][0] if infos is not None and len(infos) and len(infos[0]) else ()
        stacked = {key: np.array([[info[key] for info in task] for task in infos]) for key in keys}
        return np.array(actions), stacked, state


class QuickActor(Actor):
    """The usual policy's `act` in NumPy alone, with the same bits but for `multiply`'s rounding.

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
        return (
            type(policy) is GaussianMLPPolicy
            and type(policy.network) in (MLP, MultipliedMLP)
            and policy.hidden_nonlinearity in IN_NUMPY
            and policy.output_nonlinearity is None
            and not policy.state_dependent_std
            and not vars(policy).keys() & {"act", "distribution", "head", "normalized"}
            and get_device() == "cpu"
        )

    def begin(self, tasks: int, slots: int) -> np.ndarray:
        policy = self.policy
        params = policy.acting_params(tasks).detach()
        self.params, parts = params.numpy(), unflatten(params, policy.shapes)
        log_std = parts["log_std"].clamp(min=policy.min_log_std)[:, None]
        self.std = log_std.exp().numpy()
        self.log_std = np.broadcast_to(log_std.numpy(), (tasks, slots, policy.action_dim))
        self.inputs = np.zeros((tasks, slots, policy.obs_dim + policy.context_size), self.std.dtype)
        if policy.context_size:
            self.inputs[..., policy.obs_dim :] = parts["context"][:, None].numpy()
        return super().begin(tasks, slots)

    @np.errstate(all="ignore")  # the collector checks that actions are finite
    def act(self, state: np.ndarray, step: TimeStep, noise: np.ndarray) -> Acted:
        policy: Any = self.policy
        seen, normalizer = step.observations, policy.obs_normalizer
        self.inputs[..., : policy.obs_dim] = normalizer.of_array(seen) if normalizer else seen
        x = policy.network.in_numpy(self.params, self.inputs)
        return x + self.std * noise, {"mean": x, "log_std": self.log_std}, state

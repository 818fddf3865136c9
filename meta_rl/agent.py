"""A trained policy in a user's hands: it acts, adapts and leaves as a torch module."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from meta_rl.data.dataset import Dataset
from meta_rl.data.env_facts import Env, played_space
from meta_rl.data.spaces import flatten, own_actions
from meta_rl.policies.policy import Policy
from meta_rl.sampling.exported import ExportedPolicy
from meta_rl.sampling.replayed import as_sampled
from meta_rl.sim.wrappers import env_actions
from meta_rl.support.checks import NonNegative, convert
from meta_rl.support.errors import UserError
from meta_rl.support.threads import serial_kernels
from meta_rl.trainer import Trainer


class Agent:
    """Does for one plain Gymnasium env what the sampler does: flatten, act, scale and clip.

    Args:
        policy: The policy that acts.
        env: The env as it was trained on, which gives the spaces and the scale of the actions.
        deterministic: Whether to take the most likely action, or else to draw one.
        trainer: The policy's trainer, which knows how to adapt it.
    """

    def __init__(
        self, policy: Policy, env: Env, deterministic: bool = True, trainer: Trainer | None = None
    ) -> None:
        self.policy, self.env, self.deterministic = policy, env, deterministic
        self.trainer = trainer

    def __call__(self, observation: Any) -> Any:
        policy, flat = self.policy, flatten(self.env.observation_space, observation)
        noise = policy.draw_noise(policy.rng, 1, 1)
        actions, _ = policy.act(flat[None, None], noise * (not self.deterministic))
        return own_actions(played_space(self.env), env_actions(self.env, actions[0]))[0]

    def adapt(
        self, episodes: Sequence[Mapping[str, Any]] | Dataset, inner_lr: float | None = None
    ) -> "Agent":
        """A new agent after one inner step. This one stays as it is.

        Args:
            episodes: Whole episodes of one task, played by this agent with `deterministic=False`.
                Each is a dict of `observations`, `actions` and `rewards`, as the env gave and took
                them, with one entry for each step. The last observation may be added.
            inner_lr: The rate. None keeps the trained one.
        """
        if (trainer := self.trainer) is None:
            raise UserError("this agent cannot adapt: use load_policy, or give it its trainer")
        rate = convert("inner_lr", NonNegative | None, inner_lr)
        learner = trainer.algo.learner(trainer.sampler, trainer.processor, 0)
        with trainer.runtime.active("adapt"), serial_kernels():
            sampled = as_sampled(episodes, self.policy, trainer.sampler)
            policy = learner.adapt(self.policy, sampled, rate)
        policy.rng = copy.deepcopy(self.policy.rng)
        return Agent(policy, self.env, self.deterministic, trainer)

    def to_torch(self) -> nn.Module:
        """A module from raw observations [n, ...] to the env's most likely actions [n, ...].

        The normaliser, the scale of the actions and their clipping are inside. Observations of a
        Dict or a Tuple are given as a dict or a tuple of tensors. `torch.export` accepts it.
        """
        return ExportedPolicy(self.policy, self.env).eval()

"""What the policies share that read their own steps, and act on what they make of them."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from meta_rl.data.spaces import choices
from meta_rl.nets.distributions import Distribution
from meta_rl.nets.heads import CategoricalMLPPolicy, GaussianMLPPolicy, LayerKeys, SpreadKeys
from meta_rl.nets.memory import Memory
from meta_rl.nets.network import Network
from meta_rl.nets.normalizer import Normalizer
from meta_rl.nets.policy import Policy
from meta_rl.nets.stateful import StatefulPolicy
from meta_rl.util.checks import Natural, Sizes
from meta_rl.util.keys import Only, Role, configurable


@configurable
class PrivilegedKey:
    """For the parts that serve only in training.

    Args:
        privileged_size: How many [privileged](reference/families.md#the-hooks) numbers the critic
            and a teacher get. A config takes all that the env gives, and 0 hides them.
    """

    _: KW_ONLY
    privileged_size: Annotated[
        Natural, Role.START, Only(lambda values, env: "privileged_size" in values)
    ] = 0


@configurable
class RewardKey:
    """For the policies that adapt while they act.

    Args:
        sees_reward: Whether the policy reads the reward while it acts. A real robot often has
            none. Training needs it either way.
    """

    _: KW_ONLY
    sees_reward: Annotated[bool, Role.START] = True


@configurable
class InformedPolicy(LayerKeys, SpreadKeys, RewardKey, StatefulPolicy):
    """An MLP, the actor, reads each observation and then some numbers that other parts work out.

    Args:
        action_space: That of the sampler's env, so of `normalize(env)` if you use that.
    """

    positional = ["obs_dim", "action_space", "name"]

    action_space: Any
    _: KW_ONLY
    hidden_sizes: Sizes = (64, 64)

    def set_up(self, informed_size: int) -> None:
        """Makes the actor, for so many numbers after the observation."""
        space, inputs = self.action_space, self.obs_dim + informed_size
        keys = ["hidden_sizes", "hidden_nonlinearity", "output_gain"]
        given: dict[str, Any] = {key: getattr(self, key) for key in keys}
        given["task_size"] = informed_size
        given["conditioning"] = getattr(self, "conditioning", "concatenate")
        actor: Policy
        if isinstance(space, Box):
            given |= {"init_std": self.init_std, "min_std": self.min_std}
            actor = GaussianMLPPolicy(inputs, space.low.size, **given)
        else:
            several = None if isinstance(space, Discrete) else choices(space)
            actor = CategoricalMLPPolicy(inputs, sum(choices(space)), choices=several, **given)
        sizes = self.obs_dim, actor.action_dim
        Policy.__init__(self, *sizes, self.name, actor.network, 1.0, self.meta_batch_size)
        self.actor, self.family, self.choices = actor, actor.family, actor.choices
        self.shapes, self.params = dict(actor.shapes), actor.params
        self.places = {"actor": slice(len(self.params))}
        self.reward_normalizer = Normalizer(alpha=1e-3)

    def add_part(self, name: str, part: Network | Memory, output_gain: float = 1.0) -> None:
        """Appends a network's parameters, which are then `params[places[name]]`."""
        self.places[name] = slice(len(self.params), len(self.params) + part.size)
        self.add_network(name, part, output_gain)

    def choose(self, params: Tensor, inputs: Tensor, informed: Tensor) -> Distribution:
        """From normalised observations and the numbers that follow them, both [tasks, n, ...]."""
        seen = torch.cat([inputs, informed], -1)
        return self.actor.head(params[None, self.places["actor"]], seen)

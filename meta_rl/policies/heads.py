"""Policies for continuous and for discrete actions, on our MLP or on anyone's module."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from meta_rl.policies.distributions import (
    IMPOSSIBLE,
    Categorical,
    Distribution,
    Gaussian,
    MultiCategorical,
)
from meta_rl.policies.mlp import MLP, Nonlinearity
from meta_rl.policies.modules import ModuleNetwork, NetworkSource
from meta_rl.policies.network import Network
from meta_rl.policies.policy import Policy
from meta_rl.support.checks import Count, Natural, Positive, Sizes, checked
from meta_rl.support.docstrings import documented
from meta_rl.support.errors import UserError

ContextSize = Annotated[Natural, Field(le=1024)]
MLP_DEFAULTS: dict[str, Any] = {
    "hidden_sizes": (32, 32),
    "hidden_nonlinearity": "tanh",
    "output_nonlinearity": None,
    "output_gain": 1.0,
}


class NetworkPolicy(Policy):
    """A policy that makes its own network: the MLP, unless it is given a module.

    Args:
        hidden_sizes: The widths of the MLP's hidden layers.
        hidden_nonlinearity: What follows each hidden layer.
        output_nonlinearity: What follows the MLP's last layer, for continuous actions.
        network: [A torch module](how-to/network.md) in place of the MLP, as `module:Class` or a
            class, or `cnn` for [pictures](reference/envs.md#pictures). A policy that is made by
            hand also takes an object.
        network_args: The class is called as `Class(observation_shape, outputs, **network_args)`.
        observation_shape: The shape in which the module gets an observation. None is flat.
        context_size: The length of a parameter called `context`, which starts at zero and which
            the network gets after each flat observation. With `adapt_params=[context]` this is
            [CAVIA](methods/cavia.md).
    """

    @staticmethod
    def make_network(
        inputs: int,
        outputs: int,
        source: NetworkSource | None,
        arguments: Mapping[str, Any] | None,
        shape: Sizes | None,
        context_size: int,
        **mlp: Any,
    ) -> Network:
        if context_size and shape and len(shape) > 1:
            raise UserError(
                "context_size needs flat observations. For pictures, set context_size=0 and "
                "adapt_params=null, or give your own network a parameter to adapt"
            )
        if source is None:
            if arguments:
                raise UserError("network_args need a network")
            sizes = (inputs + context_size, *mlp["hidden_sizes"], outputs)
            return MLP(sizes, mlp["hidden_nonlinearity"], mlp.get("output_nonlinearity"))
        if idle := [name for name, value in mlp.items() if value != MLP_DEFAULTS[name]]:
            raise UserError(f"{idle[0]} is for the built-in MLP, and does not apply to a network")
        if shape and math.prod(shape) != inputs:
            raise UserError(f"observation_shape={shape} does not hold obs_dim={inputs} numbers")
        shape = shape if shape and not context_size else (inputs + context_size,)
        return ModuleNetwork(source, arguments, tuple(shape), outputs)


@documented
class GaussianMLPPolicy(NetworkPolicy):
    """The network gives the mean of each action; log σ is a parameter of its own.

    Args:
        learn_std: Whether σ is trained and adapted.
        init_std: σ at the start.
        min_std: The floor under σ.
        state_dependent_std: Whether the network has a second output for each action, which is
            added to log σ. The means come first.
    """

    family = Gaussian
    state_dependent_std = False

    @checked
    def __init__(
        self,
        obs_dim: Count,
        action_dim: Count,
        name: str = "policy",
        hidden_sizes: Sizes = (32, 32),
        learn_std: bool = True,
        hidden_nonlinearity: Nonlinearity = "tanh",
        output_nonlinearity: Nonlinearity = None,
        *,
        init_std: Positive = 1.0,
        min_std: Positive = 1e-6,
        output_gain: Positive = 1.0,
        meta_batch_size: Count | None = None,
        state_dependent_std: bool = False,
        network: NetworkSource | None = None,
        network_args: dict[str, Any] | None = None,
        observation_shape: Sizes | None = None,
        context_size: ContextSize = 0,
    ) -> None:
        if state_dependent_std and not learn_std:
            raise UserError("state_dependent_std needs learn_std")
        made = self.make_network(
            obs_dim,
            2 * action_dim if state_dependent_std else action_dim,
            network,
            network_args,
            observation_shape,
            context_size,
            hidden_sizes=hidden_sizes,
            hidden_nonlinearity=hidden_nonlinearity,
            output_nonlinearity=output_nonlinearity,
            output_gain=output_gain,
        )
        super().__init__(obs_dim, action_dim, name, made, output_gain, meta_batch_size)
        self.learn_std, self.min_log_std = learn_std, math.log(min_std)
        self.state_dependent_std = state_dependent_std
        self.add_parameter("log_std", torch.full((action_dim,), math.log(init_std)))
        self.add_context(context_size)

    def head(self, params: Tensor, inputs: Tensor) -> Distribution:
        weights, log_std = params.split([self.network.size, self.action_dim], -1)
        log_std = (log_std if self.learn_std else log_std.detach()).unsqueeze(-2)
        mean = self.network(weights, inputs)
        if self.state_dependent_std:
            mean, shift = mean.chunk(2, -1)
            log_std = log_std + shift
        return Gaussian(mean, log_std.clamp(min=self.min_log_std))


@documented
class CategoricalMLPPolicy(NetworkPolicy):
    """The network gives the logits of `action_dim` discrete actions.

    Args:
        choices: For `MultiDiscrete` or `MultiBinary` actions, how many options each choice has.
            Their sum is `action_dim`.
    """

    family: type[Distribution] = Categorical

    @checked
    def __init__(
        self,
        obs_dim: Count,
        action_dim: Count,
        name: str = "policy",
        hidden_sizes: Sizes = (32, 32),
        hidden_nonlinearity: Nonlinearity = "tanh",
        *,
        output_gain: Positive = 1.0,
        meta_batch_size: Count | None = None,
        network: NetworkSource | None = None,
        network_args: dict[str, Any] | None = None,
        observation_shape: Sizes | None = None,
        context_size: ContextSize = 0,
        choices: Sequence[Count] | None = None,
    ) -> None:
        if choices:
            if sum(choices) != action_dim:
                raise UserError(f"choices={list(choices)} do not add up to action_dim={action_dim}")
            self.family, self.choices = MultiCategorical, tuple(choices)
        made = self.make_network(
            obs_dim,
            action_dim,
            network,
            network_args,
            observation_shape,
            context_size,
            hidden_sizes=hidden_sizes,
            hidden_nonlinearity=hidden_nonlinearity,
            output_gain=output_gain,
        )
        super().__init__(obs_dim, action_dim, name, made, output_gain, meta_batch_size)
        self.add_context(context_size)

    def head(self, params: Tensor, inputs: Tensor) -> Distribution:
        logits = self.network(params, inputs)
        if not self.choices:
            return Categorical(logits.log_softmax(-1))
        parts, most = logits.split(list(self.choices), -1), max(self.choices)
        padded = [pad(part, (0, most - part.shape[-1]), value=IMPOSSIBLE) for part in parts]
        return MultiCategorical(torch.stack(padded, -2).log_softmax(-1))

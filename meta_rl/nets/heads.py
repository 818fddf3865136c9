"""Policies for continuous and for discrete actions, on our MLP or on anyone's module."""

import math
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any, cast

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from meta_rl.data.env_facts import is_discrete
from meta_rl.nets.conditioning import Conditioning, MultipliedMLP
from meta_rl.nets.distributions import (
    IMPOSSIBLE,
    Categorical,
    Distribution,
    Gaussian,
    MultiCategorical,
)
from meta_rl.nets.modules import ModuleNetwork, NetworkSource
from meta_rl.nets.network import MLP, Network, Nonlinearity
from meta_rl.nets.policy import Policy
from meta_rl.sim.shown import WithTask
from meta_rl.util.checks import Count, Natural, Positive, Sizes
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Only, Role, configurable, keys_of, roles

MLP_ONLY = Only(lambda values, env: not values.get("network"))
CONTINUOUS_ONLY = Only(lambda values, env: not is_discrete(env))
WITH_Z = Only(
    lambda values, env: (
        values.get("context_size") or values.get("belief_size") or isinstance(env, WithTask)
    )
)
if TYPE_CHECKING:  # the attribute of this name then holds what was made from it
    Source = Any
else:
    Source = Annotated[NetworkSource | None, Role.PLAY, Role.CODE]


@configurable
class LayerKeys:
    """What every one of our policies takes.

    Args:
        obs_dim: The length of a flattened observation.
        name: A label, which ProMP's scripts give.
        hidden_sizes: The widths of the MLP's hidden layers.
        hidden_nonlinearity: What follows each hidden layer.
        output_gain: Scales the first weights of the MLP's output layer.
        meta_batch_size: The number of tasks, unless the sampler or the algorithm is told it.
    """

    obs_dim: Count
    _: KW_ONLY
    name: str = "policy"
    hidden_sizes: Annotated[Sizes, MLP_ONLY] = (32, 32)
    hidden_nonlinearity: Annotated[Nonlinearity, MLP_ONLY, Role.PLAY] = "tanh"
    output_gain: Annotated[Positive, MLP_ONLY, Role.START] = 1.0
    meta_batch_size: Count | None = None


@configurable
class SpreadKeys:
    """For a Gaussian whose log σ is a parameter of its own.

    Args:
        init_std: σ at the start.
        min_std: The floor under σ.
    """

    _: KW_ONLY
    init_std: Annotated[Positive, CONTINUOUS_ONLY, Role.START] = 1.0
    min_std: Annotated[Positive, CONTINUOUS_ONLY, Role.PLAY] = 1e-6


@configurable
class NetworkPolicy(LayerKeys, Policy):
    """A policy that makes its own network: the MLP, unless it is given a module.

    Args:
        network: [A torch module](how-to/network.md) in place of the MLP, as `module:Class` or a
            class, or `cnn` for [pictures](reference/envs.md#pictures). A policy that is made by
            hand also takes an object.
        network_args: The class is called as `Class(observation_shape, outputs, **network_args)`.
        conditioning: [How](methods/identify.md#conditioning) a context, a belief, an estimate or a
            task that is shown enters the MLP.
        task_size: How many of an observation's last numbers show the task.
    """

    _: KW_ONLY
    network: Source = None
    network_args: Annotated[
        dict[str, Any] | None, Role.PLAY, Only(lambda values, env: values.get("network"))
    ] = None
    conditioning: Annotated[Conditioning, MLP_ONLY, WITH_Z, Role.START] = "concatenate"
    task_size: Natural = 0

    def set_up(
        self, action_dim: int, shape: tuple[int, ...], outputs: int, last: Nonlinearity = None
    ) -> None:
        """Makes a network from inputs of that shape. `last` follows the MLP's last layer."""
        network: Network
        if self.network is None:
            if self.network_args:
                raise UserError("network_args need a network")
            sizes = math.prod(shape), *self.hidden_sizes, outputs
            z_size = self.task_size + sizes[0] - self.obs_dim  # all that follows the observation
            if self.conditioning == "concatenate":
                network = MLP(sizes, self.hidden_nonlinearity, last)
            elif z_size > 0:
                network = MultipliedMLP(sizes, z_size, self.hidden_nonlinearity, last)
            else:
                raise UserError("conditioning=multiply needs a context_size or a task_size")
        else:
            for name, key in keys_of(cast(Any, type(self))).items():
                if MLP_ONLY in roles(key) and getattr(self, name) != key.default:
                    raise UserError(
                        f"{name} is for the built-in MLP, and does not apply to a network"
                    )
            network = ModuleNetwork(self.network, self.network_args, shape, outputs)
        sizes = self.obs_dim, action_dim
        Policy.__init__(self, *sizes, self.name, network, self.output_gain, self.meta_batch_size)


@configurable
class MLPPolicy(NetworkPolicy):
    """A policy that acts on the present observation alone.

    Args:
        observation_shape: The shape in which the module gets an observation. None is flat.
        context_size: The length of a parameter called `context`, which starts at zero and which
            the network gets after each flat observation. With `adapt_params=[context]` this is
            [CAVIA](methods/cavia.md).
    """

    action_dim: Count
    _: KW_ONLY
    observation_shape: Sizes | None = None
    context_size: Annotated[Natural, Field(le=1024)] = 0

    @property
    def input_shape(self) -> tuple[int, ...]:
        """That of what the network reads."""
        shape = tuple(self.observation_shape or [self.obs_dim])
        if self.context_size and len(shape) > 1:
            raise UserError(
                "context_size needs flat observations. For pictures, set context_size=0 and "
                "adapt_params=null, or give your own network a parameter to adapt"
            )
        if math.prod(shape) != self.obs_dim:
            raise UserError(
                f"observation_shape={shape} does not hold obs_dim={self.obs_dim} numbers"
            )
        return (self.obs_dim + self.context_size,) if self.context_size else shape


@configurable
class GaussianMLPPolicy(SpreadKeys, MLPPolicy):
    """The network gives the mean of each action; log σ is a parameter of its own.

    Args:
        learn_std: Whether σ is trained and adapted.
        output_nonlinearity: What follows the MLP's last layer, for continuous actions.
        state_dependent_std: Whether the network has a second output for each action, which is
            added to log σ. The means come first.
    """

    family = Gaussian
    positional = ["obs_dim", "action_dim", "name", "hidden_sizes", "learn_std"]
    positional += ["hidden_nonlinearity", "output_nonlinearity"]

    _: KW_ONLY
    learn_std: Annotated[bool, Role.ADAPT] = True
    output_nonlinearity: Annotated[Nonlinearity, MLP_ONLY, Role.PLAY] = None
    state_dependent_std: bool = False

    def __post_init__(self) -> None:
        if self.state_dependent_std and not self.learn_std:
            raise UserError("state_dependent_std needs learn_std")
        outputs = self.action_dim * (1 + self.state_dependent_std)
        self.set_up(self.action_dim, self.input_shape, outputs, self.output_nonlinearity)
        self.min_log_std = math.log(self.min_std)
        self.add_parameter("log_std", torch.full((self.action_dim,), math.log(self.init_std)))
        self.add_context(self.context_size)

    def head(self, params: Tensor, inputs: Tensor) -> Distribution:
        size = self.network.size
        weights, log_std, _ = params.split(
            [size, self.action_dim, params.shape[-1] - size - self.action_dim], -1
        )
        log_std = (log_std if self.learn_std else log_std.detach()).unsqueeze(-2)
        mean = self.network(weights, inputs)
        if self.state_dependent_std:
            mean, shift = mean.chunk(2, -1)
            log_std = log_std + shift
        return Gaussian(mean, log_std.clamp(min=self.min_log_std))


@configurable
class CategoricalMLPPolicy(MLPPolicy):
    """The network gives the logits of `action_dim` discrete actions.

    Args:
        choices: For `MultiDiscrete` or `MultiBinary` actions, how many options each choice has.
            Their sum is `action_dim`.
    """

    family = cast(type[Distribution], Categorical)
    positional = ["obs_dim", "action_dim", "name", "hidden_sizes", "hidden_nonlinearity"]

    _: KW_ONLY
    choices: tuple[Count, ...] | None = None

    def __post_init__(self) -> None:
        if options := self.choices:
            if sum(options) != self.action_dim:
                raise UserError(
                    f"choices={list(options)} do not add up to action_dim={self.action_dim}"
                )
            self.family = MultiCategorical
        self.set_up(self.action_dim, self.input_shape, self.action_dim)
        self.add_context(self.context_size)

    def head(self, params: Tensor, inputs: Tensor) -> Distribution:
        logits = self.network(params[:, : self.network.size], inputs)
        if not self.choices:
            return Categorical(logits.log_softmax(-1))
        parts, most = logits.split(list(self.choices), -1), max(self.choices)
        padded = [pad(part, (0, most - part.shape[-1]), value=IMPOSSIBLE) for part in parts]
        return MultiCategorical(torch.stack(padded, -2).log_softmax(-1))

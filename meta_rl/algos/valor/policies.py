"""Policies that are shown a context."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meta_rl.policies.distributions import Distribution
from meta_rl.policies.heads import CategoricalMLPPolicy, GaussianMLPPolicy
from meta_rl.policies.mlp import Nonlinearity
from meta_rl.policies.modules import NetworkSource
from meta_rl.policies.policy import Policy
from meta_rl.support import kernels
from meta_rl.support.checks import Count, Positive, Sizes, Width, checked, passed_on
from meta_rl.support.docstrings import documented


class ContextPolicy(Policy):
    """The network sees a learned vector for the context, in place of its one-hot code.

    Args:
        max_contexts: The number of contexts at which the curriculum ends.
        embedding_size: The length of a context's learned vector.
    """

    def __init__(self, obs_dim: int, max_contexts: int, embedding_size: int, **others: Any) -> None:
        super().__init__(obs_dim - max_contexts + embedding_size, **others)
        self.obs_dim, self.state_dim = obs_dim, obs_dim - max_contexts
        table = self.rng.normal(size=(max_contexts, embedding_size))
        self.add_parameter("embedding", self.tensor(table))

    def normalized(self, observations: Tensor) -> Tensor:
        state = super().normalized(observations)[..., : self.state_dim]
        return torch.cat([state, observations[..., self.state_dim :]], -1)

    def head(self, params: Tensor, inputs: Tensor) -> Distribution:
        shape = self.shapes.get("policy/embedding") or self.shapes["embedding"]
        own, table = params.tensor_split([-math.prod(shape)], -1)
        state, context = inputs.tensor_split([self.state_dim], -1)
        embedded = kernels.matmul(context, table.unflatten(-1, shape))
        return super().head(own, torch.cat([state, embedded], -1))


@documented
class GaussianContextPolicy(ContextPolicy, GaussianMLPPolicy):
    """`GaussianMLPPolicy` for an env in `WithContexts`. It learns a vector for each context."""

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
        max_contexts: Width = 8,
        embedding_size: Width = 32,
    ) -> None:
        super().__init__(**passed_on(locals()))


@documented
class CategoricalContextPolicy(ContextPolicy, CategoricalMLPPolicy):
    """`CategoricalMLPPolicy` for an env in `WithContexts`. It learns a vector for each context."""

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
        max_contexts: Width = 8,
        embedding_size: Width = 32,
        choices: Sequence[Count] | None = None,
    ) -> None:
        super().__init__(**passed_on(locals()))

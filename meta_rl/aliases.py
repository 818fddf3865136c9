"""The other names that ProMP's two branches have for our classes."""

from typing import Any

from meta_rl.policies.heads import CategoricalMLPPolicy, GaussianMLPPolicy
from meta_rl.policies.mlp import Nonlinearity
from meta_rl.policies.modules import NetworkSource
from meta_rl.processing.dice import DiceMAMLSampleProcessor
from meta_rl.processing.processors import MAMLSampleProcessor, SampleProcessor
from meta_rl.sampling.sampler import MAMLSampler
from meta_rl.support.checks import REQUIRED, Count, Positive, Sizes, checked, passed_on
from meta_rl.support.docstrings import documented

MetaSampler = MAMLSampler
MetaSampleProcessor = MAMLSampleProcessor
DiceMetaSampleProcessor = DiceMAMLSampleProcessor
SingleSampleProcessor = SampleProcessor


@documented
class MetaGaussianMLPPolicy(GaussianMLPPolicy):
    """`GaussianMLPPolicy`, with `meta_batch_size` as its first argument."""

    @checked
    def __init__(
        self,
        meta_batch_size: Count | None = None,
        obs_dim: Count = REQUIRED,
        action_dim: Count = REQUIRED,
        name: str = "policy",
        hidden_sizes: Sizes = (32, 32),
        learn_std: bool = True,
        hidden_nonlinearity: Nonlinearity = "tanh",
        output_nonlinearity: Nonlinearity = None,
        *,
        init_std: Positive = 1.0,
        min_std: Positive = 1e-6,
        output_gain: Positive = 1.0,
        state_dependent_std: bool = False,
        network: NetworkSource | None = None,
        network_args: dict[str, Any] | None = None,
        observation_shape: Sizes | None = None,
    ) -> None:
        super().__init__(**passed_on(locals()))


@documented
class MetaCategoricalMLPPolicy(CategoricalMLPPolicy):
    """`CategoricalMLPPolicy`, with `meta_batch_size` as its first argument."""

    @checked
    def __init__(
        self,
        meta_batch_size: Count | None = None,
        obs_dim: Count = REQUIRED,
        action_dim: Count = REQUIRED,
        name: str = "policy",
        hidden_sizes: Sizes = (32, 32),
        hidden_nonlinearity: Nonlinearity = "tanh",
        *,
        output_gain: Positive = 1.0,
        network: NetworkSource | None = None,
        network_args: dict[str, Any] | None = None,
        observation_shape: Sizes | None = None,
    ) -> None:
        super().__init__(**passed_on(locals()))

"""CAVIA whose inner step fits a model of the dynamics, and reads no reward."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from meta_rl.data.env_facts import Env, is_discrete
from meta_rl.learn.stage import Stage
from meta_rl.methods.maml.promp import ProMP
from meta_rl.methods.method import Parts
from meta_rl.nets.conditioning import combined
from meta_rl.nets.dynamics import LinearInTask
from meta_rl.nets.heads import CategoricalMLPPolicy, GaussianMLPPolicy, MLPPolicy
from meta_rl.nets.normalizer import Normalizer
from meta_rl.nets.stateful import as_inputs
from meta_rl.util.checks import Count, NonNegative, Sizes
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Values, configurable


@configurable
class ModelPolicy(MLPPolicy):
    """Its context c also enters a model of the observation's change: f₀(s, a) + Σₖ cₖ fₖ(s, a).

    Args:
        action_space: That of the sampler's env, so of `normalize(env)` if you use that.
        estimator_sizes: The widths of the hidden layers of the estimator, or of the dynamics model.
    """

    sees_reward = False
    normalizer_names = (*MLPPolicy.normalizer_names, "change_normalizer")

    _: KW_ONLY
    action_space: Any
    context_size: Annotated[Count, Field(le=64)] = 8
    estimator_sizes: Sizes = (64, 64)

    def add_context(self, size: int) -> None:
        inputs = self.obs_dim + self.action_dim
        self.model = LinearInTask(inputs, self.estimator_sizes, self.obs_dim, size)
        self.model_place = slice(len(self.params), len(self.params) + self.model.size)
        self.add_network("model", self.model, output_gain=0.3)
        self.change_normalizer = Normalizer(alpha=1e-3)
        super().add_context(size)

    def normalizers(self) -> dict[str, Normalizer]:
        return super().normalizers() | {"changes": self.change_normalizer}


@configurable
class GaussianModelPolicy(ModelPolicy, GaussianMLPPolicy):
    """`GaussianMLPPolicy` with a dynamics model that shares its context."""


@configurable
class CategoricalModelPolicy(ModelPolicy, CategoricalMLPPolicy):
    """`CategoricalMLPPolicy` with a dynamics model that shares its context."""


def model_error(stage: Stage) -> Tensor:
    """[tasks]: the model's mean squared error on the standardised changes of the observation."""
    policy, batch = stage.owner, stage.batch
    assert isinstance(policy, ModelPolicy)
    seen, context = batch.observations, stage.params[:, None, -policy.context_size :]
    taken = as_inputs(policy.action_space, batch.actions.flatten(0, 1)).unflatten(0, seen.shape[:2])
    causes = torch.cat([policy.normalized(seen), taken], -1)[:, :-1]
    # No step moves the model, so one task's copy of its weights serves them all.
    terms = policy.model.terms(stage.params[0, policy.model_place], causes.flatten(0, 1))
    predicted = combined(terms.unflatten(0, causes.shape[:2]), context)
    # Until the first update their scale is unknown, and they count as none.
    changes = policy.change_normalizer(seen.diff(dim=1)) * bool(policy.change_normalizer.count)
    goes_on = (batch.starts.diff(dim=1) == 0) & (batch.weights[:, 1:] > 0)
    errors = (predicted - changes).square().mean(-1)
    return (goes_on * errors).sum(1) / goes_on.sum(1).clamp(min=1)


@configurable
class DynamicsCAVIA(ProMP):
    """The inner step is c − α ∇꜀ E, where E is the model's error. The outer loss is ProMP's + w E.

    There E is taken on the episodes after the step, so the model learns to make one step count.

    Args:
        policy: A `GaussianModelPolicy` or a `CategoricalModelPolicy`.
        model_weight: The weight w of the dynamics model's error in the outer loss.
    """

    inner_type = staticmethod(model_error)
    other_classes = (*ProMP.other_classes, GaussianModelPolicy)
    unused_keys = (*ProMP.unused_keys, "adapt_layers", "adapt_params")
    defaults = {
        "max_steps": 4_000_000,
        "meta_batch_size": 64,
        "rollouts_per_meta_task": 1,
        "normalize_obs": True,
        "normalization_scale": 1,
        "hidden_sizes": (96, 96),
        "hidden_nonlinearity": "relu",
        "context_size": 8,
        "conditioning": "multiply",
        "init_std": 0.5,
        "output_gain": 0.01,
        "inner_lr": 40,
        "outer_critic": True,
        "critic_minibatches": 6,
        "lookahead": 0.5,
        "gae_lambda": 0.8,
        "clip_eps": 0.2,
        "num_ppo_steps": 4,
        "num_minibatches": 6,
        "learning_rate": 1.5e-3,
        "final_rate_share": 0.2,
    }

    _: KW_ONLY
    model_weight: NonNegative = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.policy, ModelPolicy):
            raise UserError("DynamicsCAVIA needs a GaussianModelPolicy or a CategoricalModelPolicy")
        if self.adapt_layers != "all" or list(self.adapt_params or ["context"]) != ["context"]:
            raise UserError("the inner step of DynamicsCAVIA moves the context alone")
        self.adapt_params = ["context"]
        super().__post_init__()

    @classmethod
    def parts(cls, env: Env, values: Values) -> Parts:
        policy = CategoricalModelPolicy if is_discrete(env) else GaussianModelPolicy
        return super().parts(env, values)._replace(policy=policy)

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return super().outer_loss(stages) + self.model_weight * model_error(stages[-1])

"""What a loss is computed from: a batch of tensors, and the policy's view of it."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from meta_rl.data.samples import Processed
from meta_rl.nets.distributions import Distribution
from meta_rl.nets.network import Shapes, unflatten
from meta_rl.nets.policy import Policy
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.runtime import on_device


@dataclass(frozen=True)
class Batch:
    """Some tasks' steps. Every tensor is [tasks, steps, ...]; padding repeats a real step."""

    observations: Tensor  # flat, and not normalised
    actions: Tensor
    rewards: Tensor
    old: Distribution  # what the actions were drawn from
    weights: Tensor  # 0 on padding; 1/steps for a task's steps; 1 for pooled steps
    starts: Tensor  # the index of the first step of each step's row
    targets: dict[str, Tensor]  # what the processor added

    @classmethod
    def of(
        cls, samples: Processed, items: np.ndarray, family: type[Distribution], dtype: torch.dtype
    ) -> Self:
        """Those `items` of the samples, on the device."""
        episodes, (index, weights) = samples.episodes, samples.locate(items)
        if missing := set(family._fields) - set(episodes.agent_infos):
            raise UserError(f"the paths' agent_infos lack {sorted(missing)}")

        def take(values: np.ndarray) -> Tensor:
            return on_device(torch.as_tensor(values.take(index, axis=0), dtype=dtype))

        starts = np.maximum(index - index[:, :1] - episodes.times[index], 0)
        return cls(
            observations=take(episodes.observations).flatten(2),
            actions=take(episodes.actions),
            rewards=take(episodes.rewards),
            old=family(*(take(episodes.agent_infos[key]) for key in family._fields)),
            weights=on_device(torch.as_tensor(weights, dtype=dtype)),
            starts=on_device(torch.as_tensor(starts)),
            targets={name: take(values) for name, values in samples.targets.items()},
        )

    def _target(self, name: str, remedy: str) -> Tensor:
        if name not in self.targets:
            raise UserError(f"this loss needs {name}: {remedy}")
        return self.targets[name]

    @property
    def advantages(self) -> Tensor:
        remedy = "use MAMLSampleProcessor, or give the DiCE processor a return_baseline"
        return self._target("advantages", remedy)

    @property
    def adjusted_rewards(self) -> Tensor:
        return self._target("adjusted_rewards", "use DiceMAMLSampleProcessor")


@dataclass
class Stage:
    """One batch, seen through the parameters that each task has at that point of the unroll.

    Args:
        params: Each task's flat parameters, [tasks, params].
        policy: The distribution that they give for each step's action.
        batch: The steps, as tensors [tasks, steps, ...].
        gradient: That of the inner loss, [tasks, params], where an inner step follows. If the
            step moves only the policy's context, it is zero elsewhere.
        shapes: The name and shape of each parameter, in the flat vector's order.
        context: The end of `params` that is the policy's context, [tasks, context_size], if any.
        owner: The policy whose parameters these are, for a loss that needs its other parts.
    """

    params: Tensor
    policy: Distribution
    batch: Batch
    gradient: Tensor | None = None
    shapes: Shapes = field(default_factory=dict)
    context: Tensor | None = None
    owner: Policy | None = None

    @classmethod
    def of(cls, policy: Policy, params: Tensor, samples: Processed, items: np.ndarray) -> "Stage":
        """Those `items` of the samples, seen through params [tasks or 1, params]."""
        batch = Batch.of(samples, items, policy.family, params.dtype)
        params = on_device(params).expand(len(batch.weights), -1)
        if not policy.context_size:
            found = policy.distribution(params, batch.observations)
            return Stage(params, found, batch, None, policy.shapes, owner=policy)
        context = params[:, -policy.context_size :]
        found = policy.in_context(params, context, batch.observations)
        return Stage(params, found, batch, None, policy.shapes, context, policy)

    def mean(self, values: Tensor) -> Tensor:
        """The mean over each task's steps, without their padding: [tasks].

        Args:
            values: [tasks, steps].
        """
        return (values * self.batch.weights).sum(-1)

    def parameter(self, name: str) -> Tensor:
        """One of the policy's parameters, [tasks, *shape].

        Args:
            name: Its name, as in `policy.get_param_values()`.
        """
        if name not in self.shapes:
            raise unknown("parameter", name, self.shapes)
        return unflatten(self.params, self.shapes)[name]

    @property
    def log_prob(self) -> Tensor:
        """log π(a|s), [tasks, steps]"""
        return self.policy.log_prob(self.batch.actions)

    @property
    def ratio(self) -> Tensor:
        """ρ = π(a|s) / π_old(a|s), [tasks, steps]"""
        return torch.exp(self.log_prob - self.batch.old.log_prob(self.batch.actions))

    @property
    def kl(self) -> Tensor:
        """⟨KL(π_old ‖ π)⟩, [tasks]"""
        return self.mean(self.batch.old.kl(self.policy))

"""A policy, its normaliser and its action scale as one torch module."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from meta_rl.data.env_facts import Env, played_space
from meta_rl.data.spaces import Space, action_values, choices, part_items
from meta_rl.policies.policy import Policy
from meta_rl.sim.wrappers import NormalizedEnv


class ExportedPolicy(nn.Module):
    """What a deterministic `Agent` does, for a batch and in torch alone."""

    params: Tensor
    scaling: Tensor  # [4, action]: centre, gain, lowest, highest

    def __init__(self, policy: Policy, env: Env) -> None:
        super().__init__()
        self.policy, self.observed = copy.deepcopy(policy), env.observation_space
        self.played = space = played_space(env)
        params = policy.params if policy.adapted is None else policy.adapted[0]
        self.params = nn.Parameter(params.clone(), requires_grad=False)
        if options := choices(space):
            first = action_values(space, np.zeros((1, len(options))))[0]
            scaling = np.broadcast_arrays(first, 1, -np.inf, np.inf)
        elif isinstance(env, NormalizedEnv):
            scaling = env.scaling
        else:
            scaling = np.broadcast_arrays(np.zeros(policy.action_dim), 1, -np.inf, np.inf)
        self.register_buffer("scaling", torch.tensor(np.array(scaling)).to(params))
        self.whole = np.dtype(space.dtype).kind != "f"

    def forward(self, observations: Any) -> Tensor:
        flat = _flatten(self.observed, observations, self.params)
        first, *_ = self.policy.distribution(self.params[None], flat[None])
        chosen = (
            first[0].argmax(-1).reshape(flat.shape[0], -1)
            if self.policy.discrete
            else self.policy.bounded(first[0])
        )
        centre, gain, low, high = self.scaling
        values = torch.clamp(centre + gain * chosen, low, high)
        values = values.round().long() if self.whole else values
        return values.reshape(flat.shape[0], *(self.played.shape or ()))


def _flatten(space: Space, values: Any, like: Tensor) -> Tensor:
    """`flatten_rows`, in operations that can be exported."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return torch.cat([_flatten(part, values[key], like) for key, part in part_items(space)], 1)
    rows = values.reshape(values.shape[0], -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        ranges = enumerate(zip(np.ravel(space.start).tolist(), choices(space), strict=True))
        hot = [
            rows[:, i, None] == torch.arange(s, s + n, device=like.device) for i, (s, n) in ranges
        ]
        rows = torch.cat(hot, 1)
    return rows.to(like.dtype)

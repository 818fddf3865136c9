"""Policies whose memory is a torch function, so that acting and exporting share one."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from meta_rl.data.spaces import Space, choices
from meta_rl.nets.actor import Acted, TimeStep
from meta_rl.nets.distributions import Distribution
from meta_rl.nets.policy import Policy

Advanced = tuple[Distribution, dict[str, Tensor], Tensor]


class Seen(NamedTuple):
    """A `TimeStep` of n slots as tensors, with the step's noise.

    Args:
        observations: [n, obs], not normalised.
        actions: The last ones, as they were drawn: [n, action], or the indices of choices.
        rewards: What those earned, [n, 1].
        ended: [n, 1], 1 if they ended an episode.
        taken: [n, 1], 0 if there was no last step, and the three before this mean nothing.
        noise: [n, ...].
        privileged: Tensors [n, size] for a teacher, in training.
    """

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    ended: Tensor
    taken: Tensor
    noise: Tensor
    privileged: dict[str, Tensor] = {}


def as_inputs(space: Space, actions: Tensor) -> Tensor:
    """A policy's actions [n, ...] as a network reads them, clipped or one-hot: [n, action_dim]."""
    rows = actions.reshape(actions.shape[0], -1)
    if isinstance(space, Box):
        return rows.clamp(rows.new_tensor(space.low.ravel()), rows.new_tensor(space.high.ravel()))
    options = [torch.arange(count, device=rows.device) for count in choices(space)]
    return torch.cat([rows[:, k, None] == each for k, each in enumerate(options)], 1).to(rows.dtype)


class StatefulPolicy(Policy):
    """A subclass sets `state_size` and `action_space`, and writes `advance`."""

    action_space: Any

    @property
    def drawn_size(self) -> int:
        """How many numbers an action is, as it is drawn."""
        return len(choices(self.action_space)) or self.action_dim

    def advance(self, params: Tensor, state: Tensor, seen: Seen) -> Advanced:
        """The actions' distribution [1, n, ...], any more `agent_infos` [n, ...], the next state.

        It is traced for an export, so it may not branch on the value of a tensor.

        Args:
            params: The policy's, [params].
            state: [n, state_size], zero when a trial begins.
            seen: What those n slots have just seen.
        """
        raise NotImplementedError

    @torch.inference_mode()
    def act(self, state: np.ndarray, step: TimeStep, noise: np.ndarray) -> Acted:
        grid, n = state.shape[:2], state[..., 0].size

        def rows(values: np.ndarray) -> Tensor:
            return self.tensor(values.reshape(n, -1))

        actions = np.zeros((n, self.drawn_size)) if step.actions is None else step.actions
        taken = np.full(grid, step.actions is not None)
        taken &= True if step.begins is None else ~step.begins
        noise = noise.reshape(n, *noise.shape[2:])
        parts = step.observations, actions, step.rewards, step.endings > 0, taken
        told = {name: rows(values) for name, values in step.privileged.items()}
        seen = Seen._make([*map(rows, parts), self.tensor(noise), told])
        found, more, after = self.advance(self.params, rows(state), seen)
        drawn, infos = self.sample(found, noise[None])
        infos |= {key: values.numpy(force=True)[None] for key, values in more.items()}
        infos = {key: values.reshape(*grid, *values.shape[2:]) for key, values in infos.items()}
        return drawn.reshape(*grid, *drawn.shape[2:]), infos, after.cpu().view(*grid, -1).numpy()

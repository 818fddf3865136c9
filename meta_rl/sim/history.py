"""`history`: an observation that holds the last few observations and actions."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, flatdim

from meta_rl.data.env_facts import Env, space_sizes
from meta_rl.data.spaces import Space, action_features, picture_shape
from meta_rl.sim.protocol import Step
from meta_rl.sim.transforms import Copies, Inner, Transform
from meta_rl.util.checks import Count, checked
from meta_rl.util.errors import UserError
from meta_rl.util.portable import Portable

MAX_NUMBERS = 20_000


class History(Portable, Transform):
    """Shows the episode's last pairs of an action and the observation after it, oldest first.

    Before the episode's start, the action is zero and the observation is the first.

    Args:
        env: The env to wrap.
        history: How many pairs.
    """

    @checked
    def __init__(self, env: Any, history: Count) -> None:
        super().__init__(env)
        self.pairs, self.obs_dim = history, space_sizes(env)[0]
        self.action_size = flatdim(env.action_space)
        self.pair_size = self.action_size + self.obs_dim
        self.state_size = history * self.pair_size
        self.past_size = self.state_size - self.obs_dim  # what precedes the present observation
        if picture_shape(env.observation_space) or self.state_size > MAX_NUMBERS:
            raise UserError(
                f"history is for flat observations, and up to {MAX_NUMBERS:,} numbers in all. "
                f"This would be {history:,} × ({self.obs_dim:,} + {self.action_size:,})"
            )
        self.observation_space = Box(-np.inf, np.inf, (self.state_size,), np.float64)

    def begun(self, observations: np.ndarray) -> np.ndarray:
        """[n, obs] -> [n, state_size]"""
        return np.tile(np.pad(observations, ((0, 0), (self.action_size, 0))), self.pairs)

    def moved(self, pairs: np.ndarray, actions: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """[n, state_size], after the env carried out those actions and gave those observations."""
        taken = action_features(self.env.action_space, actions)
        return np.hstack([pairs[:, self.pair_size :], taken, observations])

    def of_episode(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """A recorded episode's observations [steps, size], each after its history."""
        now, shown = np.hsplit(observations, [self.obs_dim])
        found = [self.begun(now[:1])]
        for t in range(1, len(now)):
            found.append(self.moved(found[-1], actions[t - 1 : t], now[t : t + 1]))
        return np.hstack([np.vstack(found), shown])

    def on_reset(self, observations: np.ndarray, copies: Copies) -> np.ndarray:
        copies.state[:] = self.begun(observations)
        return copies.state.copy()

    def on_step(self, inner: Inner, actions: np.ndarray, copies: Copies) -> Step:
        step = inner(actions)
        copies.state[:] = pairs = self.moved(copies.state, actions, step.observations)
        return step._replace(observations=pairs)


def history_of(env: Env) -> History | None:
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, History):
        env = env.env
    return env if isinstance(env, History) else None


def past_size(env: Env) -> int:
    """How many of an observation's first numbers are its history."""
    return history.past_size if (history := history_of(env)) else 0


def present_space(env: Env) -> Space:
    """The observations without their history, as a user gives them to an agent."""
    if not (history := history_of(env)):
        return env.observation_space
    if (size := space_sizes(env)[0] - history.past_size) == history.obs_dim:
        return history.env.observation_space
    return Box(-np.inf, np.inf, (size,), np.float64)  # a task is shown after them

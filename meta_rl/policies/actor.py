"""What the collector needs of whoever acts."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.spaces import flatdim

from meta_rl.data.episodes import Arrays
from meta_rl.data.spaces import Space

Form = tuple[tuple[int, ...], np.dtype[Any]]


class TimeStep(NamedTuple):
    """What each slot has just seen. Every array is [tasks, slots, ...]."""

    observations: np.ndarray
    actions: np.ndarray | None  # the last one taken; None at the first step of a trial
    rewards: np.ndarray  # what it earned
    endings: np.ndarray  # what followed it, as an Ending


class Actor(Protocol):
    """Acts for all slots at once. Whatever it remembers is in the state that it hands back."""

    def observation_form(self, space: Space) -> Form:
        """The shape and dtype in which its observations of that space are kept."""

    def draw_noise(self, rng: np.random.Generator, slots: int, steps: int) -> np.ndarray:
        """All the chance in one task's actions, [slots, steps, noise]. Zeros give the mode."""

    def begin(self, tasks: int, slots: int) -> Any:
        """The state before the first step of a trial."""

    def respond(
        self, state: Any, step: TimeStep, noise: np.ndarray
    ) -> tuple[np.ndarray, Arrays, Any]:
        """Actions and the distribution they came from, [tasks, slots, ...], and the next state."""


class ListActor:
    """Drives anyone's policy that has ProMP's `get_actions`. It makes its own noise."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def observation_form(self, space: Space) -> Form:
        return (flatdim(space),), np.dtype(float)

    def draw_noise(self, rng: np.random.Generator, slots: int, steps: int) -> np.ndarray:
        return np.zeros((slots, steps, 0))

    def begin(self, tasks: int, slots: int) -> None:
        return None

    def respond(
        self, state: None, step: TimeStep, noise: np.ndarray
    ) -> tuple[np.ndarray, Arrays, None]:
        actions, infos = self.policy.get_actions(list(step.observations.copy()))
        keys = infos[0][0] if infos is not None and len(infos) and len(infos[0]) else ()
        stacked = {key: np.array([[info[key] for info in task] for task in infos]) for key in keys}
        return np.array(actions), stacked, None

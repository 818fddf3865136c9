"""Making an env from a class, a function or a Gymnasium id, in a way that can be repeated."""

import copy
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from meta_rl.data.env_facts import Env, mujoco_data
from meta_rl.sim.looped.task_styles import with_our_task_methods
from meta_rl.sim.mujoco.graphics import choose_graphics
from meta_rl.util.files import moved
from meta_rl.util.seeding import preserved_globals


@dataclass(frozen=True)
class Recipe:
    """Calling it makes the env again, from the state that the global generators had at first."""

    make: Callable[..., Env]
    arguments: Mapping[str, Any]
    wrappers: Sequence[tuple[Callable[..., Env], Mapping[str, Any]]] = ()
    generators: tuple[Any, Any] = field(
        default_factory=lambda: (random.getstate(), np.random.get_state())
    )

    def follow(self) -> Env:
        """The env, with the global generators as they are."""
        env = self.make(**_own_containers(self.arguments))
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"it gave a {type(env).__name__}, which is no gymnasium.Env")
        if env.render_mode not in (None, "human") and mujoco_data(env) is not None:
            choose_graphics()  # Gymnasium's own choice needs a screen
        for wrapper, arguments in self.wrappers:
            env = wrapper(env, **_own_containers(arguments))
        return with_our_task_methods(env)

    @preserved_globals()
    def __call__(self) -> Env:
        random.setstate(self.generators[0])
        np.random.set_state(self.generators[1])
        return self.follow()


def _own_containers(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor may keep a list that it is given, and change it."""
    mutable = list | dict | np.ndarray
    return {
        k: copy.deepcopy(v) if isinstance(v, mutable) else moved(v) for k, v in arguments.items()
    }


def from_id(name: str) -> Callable[..., Env]:
    """It holds the id's spec, so it works in a process where the id was never registered."""
    return functools.partial(gymnasium.make, gymnasium.spec(name), disable_env_checker=True)

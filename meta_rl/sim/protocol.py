"""What a sampler needs from many copies of an env, and what it asks of the env itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from meta_rl.core.episodes import Arrays
from meta_rl.core.errors import UserError
from meta_rl.core.seeding import seeded_globals

Env = gymnasium.Env[Any, Any]
TASK_METHODS = ("sample_tasks", "set_task", "get_task")


class Step(NamedTuple):
    """One step of n copies."""

    observations: np.ndarray  # [n, obs]
    rewards: np.ndarray  # [n]
    endings: np.ndarray  # [n] of Ending
    infos: Arrays  # [n, ...]


class EnvBatch:
    """Copies of one env. `ids` are sorted indices; the other copies are left alone, at no cost.

    All chance is drawn beforehand by `draw_starts` and `draw_noise`, from the caller's generators.
    """

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        """Gives each task to an equal run of copies."""
        raise NotImplementedError

    def draw_starts(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """[n, ...]: what `reset` needs to begin n episodes."""
        raise NotImplementedError

    def draw_noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """[n, noise]: what n steps need."""
        return np.zeros((n, 0))

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        raise NotImplementedError

    def get_state(self) -> np.ndarray | None:
        """[copies, state]: all that the open episodes need to go on exactly, if it can be had."""
        return None

    def set_state(self, state: np.ndarray) -> None:
        """Takes back what `get_state` gave."""
        raise NotImplementedError

    def close(self) -> None:
        """Ends any worker processes."""


def env_name(env: Env) -> str:
    return env.spec.id if env.spec else type(env.unwrapped).__name__


def has_tasks(env: Env) -> bool:
    return all(
        env.has_wrapper_attr(name) and callable(env.get_wrapper_attr(name)) for name in TASK_METHODS
    )


def draw_tasks(env: Env, n: int, rng: np.random.Generator) -> list[Any]:
    """`env.sample_tasks(n)`, with each generator that it might read seeded from `rng`."""
    if not has_tasks(env):
        return [None] * n
    own_generator, env.np_random = env.np_random, rng
    with seeded_globals(int(rng.integers(2**32))):
        tasks = list(env.get_wrapper_attr("sample_tasks")(n))
    env.np_random = own_generator
    if len(tasks) != n:
        raise UserError(f"{env_name(env)}.sample_tasks({n}) returned {len(tasks)} tasks")
    return tasks


def space_sizes(env: Env) -> tuple[int, int]:
    """The length of a flattened observation, and of an action or the number of actions."""
    if not isinstance(env, gymnasium.Env):
        raise UserError(f"{type(env).__name__} must be a subclass of gymnasium.Env")
    name = env_name(env)
    observations = getattr(env, "observation_space", None)
    actions = getattr(env, "action_space", None)
    if not isinstance(observations, spaces.Space) or not observations.is_np_flattenable:
        raise UserError(
            f"{name} has the observation space {observations}; "
            "use a Gymnasium Box or Discrete, or a Dict or Tuple of them"
        )
    if not isinstance(actions, spaces.Box | spaces.Discrete):
        raise UserError(f"{name} has the action space {actions}; use a Gymnasium Box or Discrete")
    return spaces.flatdim(observations), spaces.flatdim(actions)


def is_discrete(env: Env) -> bool:
    return isinstance(env.action_space, spaces.Discrete)


def check_policy(env: Env, obs_dim: int, action_dim: int, discrete: bool) -> None:
    """Refuses a policy that cannot act in `env`."""
    if is_discrete(env) != discrete:
        wanted = "GaussianMLPPolicy" if discrete else "CategoricalMLPPolicy"
        raise UserError(f"{env_name(env)} has the action space {env.action_space}: use {wanted}")
    if (obs_dim, action_dim) != space_sizes(env):
        raise UserError(
            f"the policy has (obs_dim, action_dim) = {obs_dim, action_dim}, "
            f"but {env_name(env)} needs {space_sizes(env)}"
        )

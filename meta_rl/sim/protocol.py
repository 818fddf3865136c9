"""What a sampler needs from many copies of an env, and what it asks of the env itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meta_rl.data.env_facts import Env, env_name, has_tasks, is_discrete, space_sizes
from meta_rl.data.episodes import Arrays
from meta_rl.support.errors import UserError
from meta_rl.support.seeding import seeded_globals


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

"""What a sampler needs from many copies of an env, and what it asks of the env itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meta_rl.data.env_facts import Env, env_name, has_method, has_tasks
from meta_rl.data.episodes import Arrays, Ending
from meta_rl.util.errors import UserError
from meta_rl.util.seeding import seeded_globals


class Step(NamedTuple):
    """One step of n copies of an env.

    Args:
        observations: [n, obs], flat.
        rewards: [n].
        endings: [n] of `Ending`.
        infos: A dict of arrays [n, ...], which are logged as the numbers in `info` are.
    """

    observations: np.ndarray
    rewards: np.ndarray
    endings: np.ndarray
    infos: Arrays


class EnvBatch:
    """Copies of one env. `ids` are sorted indices; the other copies are left alone, at no cost.

    All chance is drawn beforehand by `draw_starts` and `draw_noise`, from the caller's generators.
    Actions are the values that the env carries out.
    """

    capacity: int | None = None  # if set, only ids that share `id // capacity` can run together

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        """Gives each task to an equal run of copies."""
        raise NotImplementedError

    def retask(self, ids: np.ndarray, tasks: Sequence[Any]) -> None:
        """After `set_tasks`, gives some copies a task each. The others' episodes go on."""
        raise UserError("this env changes all of its copies' tasks at once: set steps_per_env=null")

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

    def privileged(self, ids: np.ndarray) -> np.ndarray:
        """[n, size]: what a critic may know of these copies, beside their latest observations."""
        return np.zeros((len(ids), 0))

    def get_state(self) -> np.ndarray | None:
        """[copies, state]: all that the open episodes need to go on exactly, if it can be had."""
        return None

    def set_state(self, state: np.ndarray) -> None:
        """Takes back what `get_state` gave."""
        raise NotImplementedError

    def close(self) -> None:
        """Ends any worker processes."""


class BatchAround(EnvBatch):
    """Passes everything on to another batch. A subclass changes what it has to."""

    def __init__(self, batch: EnvBatch) -> None:
        self.batch, self.capacity = batch, batch.capacity

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        self.batch.set_tasks(tasks)

    def retask(self, ids: np.ndarray, tasks: Sequence[Any]) -> None:
        self.batch.retask(ids, tasks)

    def draw_starts(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return self.batch.draw_starts(rng, n)

    def draw_noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return self.batch.draw_noise(rng, n)

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return self.batch.reset(ids, starts)

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        return self.batch.step(ids, actions, noise)

    def privileged(self, ids: np.ndarray) -> np.ndarray:
        return self.batch.privileged(ids)

    def get_state(self) -> np.ndarray | None:
        return self.batch.get_state()

    def set_state(self, state: np.ndarray) -> None:
        self.batch.set_state(state)

    def close(self) -> None:
        self.batch.close()


def with_own_draws(inner: np.ndarray, rng: np.random.Generator, size: int) -> np.ndarray:
    """[n, 1] records of an `env`'s draws and `size` of our `own`, which leave its stream alone."""
    both = np.zeros(
        (len(inner), 1), [("env", inner.dtype, inner.shape[1:]), ("own", float, (size,))]
    )
    both["env"][:, 0], both["own"][:, 0] = inner, rng.spawn(1)[0].random((len(inner), size))
    return both


def endings_of(terminated: Any, n: int) -> np.ndarray:
    """[n] of Ending, from a family's one flag, or its flag for each copy."""
    if terminated is False:
        return np.zeros(n, int)
    if np.size(terminated) not in (1, n):
        raise ValueError(f"terminated has shape {np.shape(terminated)}, not ({n},)")
    return np.where(np.ravel(terminated), Ending.TERMINATED, np.zeros(n, int))


def task_set(env: Env, split: str) -> list[Any] | None:
    """The env's own finite set for that split, or None if it has no such sets."""
    if not has_method(env, "task_set"):
        return None
    try:
        with seeded_globals(0):
            found = env.get_wrapper_attr("task_set")(split)
    except (KeyError, ValueError, NotImplementedError) as error:
        raise UserError(f"{env_name(env)}.task_set has no {split} tasks: {error!r}") from None
    if found is None and has_method(env, "sample_tasks"):  # this split is drawn
        return None
    if not (tasks := [] if found is None else list(found)):
        raise UserError(f"{env_name(env)}.task_set has no {split} tasks")
    return tasks


def chosen(tasks: Sequence[Any], n: int, rng: np.random.Generator) -> list[Any]:
    """n of these tasks, each as equally often as n allows."""
    return [tasks[i] for i in np.resize(rng.permutation(len(tasks)), n).tolist()]


def draw_tasks(env: Env, n: int, rng: np.random.Generator) -> list[Any]:
    """`env.sample_tasks(n)`, with each generator that it might read seeded from `rng`."""
    if not has_tasks(env):
        return [None] * n
    if not has_method(env, "sample_tasks"):
        return chosen(task_set(env, "train") or [], n, rng)
    inner = env.unwrapped
    own_generator, inner._np_random = inner._np_random, rng
    try:
        with seeded_globals(int(rng.integers(2**32))):
            tasks = list(env.get_wrapper_attr("sample_tasks")(n))
    finally:
        inner._np_random = own_generator
    if len(tasks) != n:
        raise UserError(f"{env_name(env)}.sample_tasks({n}) returned {len(tasks)} tasks")
    return tasks

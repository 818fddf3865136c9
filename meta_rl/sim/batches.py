"""Choosing how to run many copies of an env."""

import reprlib
import traceback
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import gymnasium
import numpy as np

from meta_rl.data.env_facts import Env, env_name, space_sizes
from meta_rl.data.episodes import Episodes
from meta_rl.sim.family import Family
from meta_rl.sim.looping import LoopBatch, WorkerBatch, probe_env
from meta_rl.sim.protocol import EnvBatch, Step
from meta_rl.sim.wrappers import BatchWrapper, NormalizedEnv
from meta_rl.support import logger
from meta_rl.support.errors import EnvError, UserError
from meta_rl.support.stats import Moments


def layers(env: Env) -> tuple[list[BatchWrapper], Env]:
    """The wrappers that work on whole batches, from the inside out, and the env under them."""
    env, wrappers = env.env if isinstance(env, NormalizedEnv) else env, list[BatchWrapper]()
    while isinstance(env, BatchWrapper):
        wrappers.insert(0, env)
        env = env.env
    return wrappers, env


def inner_env(env: Env) -> Env:
    return layers(env)[1]


def batched_family(env: Env) -> Family | None:
    """The env as a family, unless a wrapper or an override would be lost by batching it."""
    env = inner_env(env)
    if not isinstance(env, Family):
        return None
    faces = ("step", "reset", "set_task")
    return env if all(getattr(type(env), f) is getattr(Family, f) for f in faces) else None


def check_runnable(env: Env) -> None:
    space_sizes(env)
    layer = env
    while isinstance(layer, gymnasium.Wrapper):
        layer = layer.env
        if isinstance(layer, NormalizedEnv) and (
            layer.normalize_obs or layer.normalize_reward or layer.scale_reward != 1
        ):
            raise UserError("with these options, normalize must be the outermost wrapper")
    if not batched_family(env):
        probe_env(inner_env(env))


def diagnose(env: Env, episodes: Episodes) -> logger.Figures:
    """The env's own figures for some whole episodes."""
    family = batched_family(env)
    if family and type(family).log_diagnostics is Family.log_diagnostics:
        return family.figures(episodes)
    with logger.captured() as row:
        if env.has_wrapper_attr("log_diagnostics"):
            env.get_wrapper_attr("log_diagnostics")(episodes.paths(), "")
    rows = len(episodes.lengths)  # so that shards are averaged by their episodes
    return {
        k: Moments.of(np.full(rows, v)) if isinstance(v, Real) else str(v) for k, v in row.items()
    }


def make_batch(env: Env, size: int, threads: int, parallel: bool) -> EnvBatch:
    wrappers, inner = layers(env)
    batch: EnvBatch
    if family := batched_family(env):
        batch = _Guarded(family, size, threads)
    else:
        batch = WorkerBatch(inner, size, threads) if parallel else LoopBatch(inner, size)
    for wrapper in wrappers:
        batch = wrapper.around_batch(batch, size)
    return batch


class _Guarded(EnvBatch):
    """A family's batch, with its failures traced to the env and the task."""

    def __init__(self, family: Family, size: int, threads: int) -> None:
        self.name, self.obs_dim = env_name(family), space_sizes(family)[0]
        self.batch = family.batch(size, threads)
        self.tasks: Sequence[Any] = []

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        self.tasks = tasks
        self.batch.set_tasks(tasks)

    def draw_starts(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return self.batch.draw_starts(rng, n)

    def draw_noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return self.batch.draw_noise(rng, n)

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        observations = self._call(self.batch.reset, ids, starts)
        self._check(ids, "observations", observations, self.obs_dim)
        return observations

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        step = self._call(self.batch.step, ids, actions, noise)
        self._check(ids, "observations", step.observations, self.obs_dim)
        self._check(ids, "rewards", step.rewards)
        return step

    def get_state(self) -> np.ndarray | None:
        return self.batch.get_state()

    def set_state(self, state: np.ndarray) -> None:
        self.batch.set_state(state)

    def _task_indices(self, ids: np.ndarray) -> np.ndarray:
        return ids * len(self.tasks) // self.batch.size

    def _failure(self, task: int, reason: str) -> EnvError:
        return EnvError(f"{self.name} failed on the task {reprlib.repr(self.tasks[task])}:{reason}")

    def _call(self, method: Callable[..., Any], ids: np.ndarray, *arrays: np.ndarray) -> Any:
        try:
            return method(ids, *arrays)
        except Exception:
            trace, owners = traceback.format_exc(), self._task_indices(ids)
        for task in np.unique(owners):  # the run is over anyway, so try each task alone
            try:
                method(ids[owners == task], *(array[owners == task] for array in arrays))
            except Exception:
                raise self._failure(task, f"\n{trace}") from None
        raise EnvError(f"{self.name} failed on several tasks together:\n{trace}")

    def _check(self, ids: np.ndarray, what: str, values: np.ndarray, *shape: int) -> None:
        if np.shape(values) != (len(ids), *shape):
            reason = f" {what} have shape {np.shape(values)}, not {(len(ids), *shape)}"
            raise self._failure(self._task_indices(ids)[0], reason)
        if not np.isfinite(values).all():
            row = np.argwhere(~np.isfinite(values))[0, 0]
            raise self._failure(self._task_indices(ids)[row], f" {what} hold NaN or infinity")

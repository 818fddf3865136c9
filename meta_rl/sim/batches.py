"""Choosing how to run many copies of an env."""

import reprlib
import traceback
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import gymnasium
import mujoco
import numpy as np

from meta_rl.data.env_facts import Env, env_name, has_method, has_tasks, space_sizes
from meta_rl.data.episodes import SUM, Arrays, Episodes, info_metrics
from meta_rl.data.spaces import picture_shape
from meta_rl.sim.family import Family, TaskFamily
from meta_rl.sim.looped.comparing import settings
from meta_rl.sim.looped.copies import copier, same_first_episodes, unrepeatable, weight
from meta_rl.sim.looped.looping import InTurns, LoopBatch, WorkerBatch
from meta_rl.sim.looped.task_styles import unusable_tasks, with_our_task_methods
from meta_rl.sim.mujoco.engine import MEASURED, VELOCITIES
from meta_rl.sim.mujoco.physics import MujocoFamily
from meta_rl.sim.protocol import BatchAround, EnvBatch, Step
from meta_rl.sim.randomize.randomized import Randomized
from meta_rl.sim.transforms import Transform, TransformedBatch
from meta_rl.sim.wrappers import NormalizedEnv
from meta_rl.util import logger
from meta_rl.util.errors import EnvError, UserError
from meta_rl.util.stats import Moments

COPIES_BYTES = 256 * 10**6  # if all copies of a looped env would take more, they play in turns


def layers(env: Env) -> tuple[list[Transform], Env]:
    """The outermost transforms, from the inside out, and the env under them."""
    env, wrappers = env.env if isinstance(env, NormalizedEnv) else env, list[Transform]()
    while isinstance(env, Transform):
        wrappers.insert(0, env)
        env = env.env
    return wrappers, env


def inner_env(env: Env) -> Env:
    return layers(env)[1]


def batched_family(env: Env) -> Family | Randomized | None:
    """The env as a family, unless a wrapper or an override would be lost by batching it."""
    env = family = inner_env(env)
    if type(env) is Randomized:
        family = env.env
        usual = MujocoFamily.batch, TaskFamily.batch
        if getattr(type(family), "batch", None) not in usual:
            return None
    if not isinstance(family, Family):
        return None
    faces = ("step", "reset", "set_task")
    whole = all(getattr(type(family), face) is getattr(Family, face) for face in faces)
    return env if whole else None  # type: ignore[return-value]


def live_settings(env: Env) -> dict[str, int]:
    """Checksums of what a running batch reads from the env itself. A looped one has copies."""
    found = settings(env, but=mujoco.MjModel)  # which cannot be edited under a batch
    if batched_family(env):
        return found
    inner = "env." * (1 + isinstance(env, NormalizedEnv) + len(layers(env)[0]))
    return {path: value for path, value in found.items() if not path.startswith(inner)}


def check_task(env: Env, task: Any) -> None:
    """Refuses a task that does not suit the env, if it is one of ours."""
    inner = inner_env(env)
    judge = inner if isinstance(inner, Randomized) else env.unwrapped
    if isinstance(judge, Family | Randomized):
        judge.check_task(task)


def check_horizon(env: Env, steps: int) -> None:
    """Refuses a time limit that the env cannot reach, or that comes before its effects."""
    if isinstance(family := env.unwrapped, Family):
        family.check_horizon(steps)
    if isinstance(inner := inner_env(env), Randomized):
        inner.entries.check_horizon(steps)


def changes_in_episodes(env: Env) -> bool:
    """Whether `randomize` has an `at_step` for a part of the task."""
    entries = inner.entries.of_task if isinstance(inner := inner_env(env), Randomized) else []
    return any(each.entry.at_step for each in entries)


def privileged_size(env: Env) -> int:
    """How many numbers its batches' `privileged` gives."""
    if not (family := batched_family(env)) or not (size := family.unwrapped.privileged_size):  # type: ignore[attr-defined]
        return 0
    drawn = family.entries.drawn if isinstance(family, Randomized) else []
    return size + sum(len(each.labels) for each in drawn)


def check_runnable(env: Env, together: bool = False) -> None:
    """`together` says that several copies will run at once in one process."""
    space_sizes(env)
    layer = env
    while isinstance(layer, gymnasium.Wrapper):
        layer = layer.env
        if isinstance(layer, NormalizedEnv) and (
            layer.normalize_obs or layer.normalize_reward or layer.scale_reward != 1
        ):
            raise UserError("with these options, normalize must be the outermost wrapper")
    if not batched_family(env):
        copier(inner := inner_env(env), together)
        if with_our_task_methods(inner) is not inner:
            raise UserError(
                f"{env_name(env)} changes its task by reset_task. For its tasks to be used, make "
                "it with meta_rl.make_env(Class, env_args). For one task, set env.reset_task = None"
            )


def unfit_for_a_run(env: Env) -> str | None:
    """Why a run on this env would mislead, if it would. Ask after `check_runnable`."""
    inner = inner_env(env)
    if not isinstance(inner.unwrapped, Family) and (problem := unusable_tasks(inner)):
        return problem
    return unfit_copies(env)


def unfit_copies(env: Env) -> str | None:
    """Why its copies, today or after a resume, would not stand for the env, if they would not."""
    inner = inner_env(env)
    return None if batched_family(env) else unrepeatable(inner) or same_first_episodes(inner)


def metrics(env: Env, episodes: Episodes) -> Arrays:
    """[rows] for each: a family's diagnostics, and the numbers in `info` that those leave out."""
    family, found = env.unwrapped, info_metrics(episodes)
    if not isinstance(family, Family):
        return found
    own = family.measure(episodes)
    covered = set(own)
    if isinstance(family, MujocoFamily):
        covered |= {*VELOCITIES, *(MEASURED + name for name in own)}
        covered |= {name.removesuffix(SUM) for name in own}
    return own | {key: values for key, values in found.items() if key not in covered}


def users_hook(env: Env) -> Callable[..., Any] | None:
    """ProMP's `log_diagnostics`, if the env has one of its own."""
    hook = env.get_wrapper_attr("log_diagnostics") if has_method(env, "log_diagnostics") else None
    return None if getattr(hook, "__func__", None) is Family.log_diagnostics else hook


def diagnose(env: Env, episodes: Episodes, whole: bool = True) -> logger.Figures:
    """The env's own figures. Unless the episodes are `whole`, a family gives few of them."""
    family = env.unwrapped
    ours = isinstance(family, Family) and family.diagnostics.__module__.startswith("meta_rl.")
    spreads = family.spreads if isinstance(family, Family) else ()
    figures: logger.Figures = {}
    if whole or not (ours or (isinstance(family, Family) and has_tasks(env))):
        found = metrics(env, episodes)
    else:  # a figure of a whole episode would mislead, and a mean over steps does not
        found = {k: v for k, v in episodes.env_infos.items() if k.startswith(MEASURED)}
    for key, values in found.items():
        name = "{}" + key if key in spreads else key.replace("{}", "{ }")
        figures[name] = Moments.of(np.asarray(values)[~np.isnan(values)])
    if hook := users_hook(env):
        with logger.captured() as row:
            hook(episodes.paths(), "")
        rows = len(episodes.lengths)  # so that shards are averaged by their episodes
        for key, value in row.items():
            figures[key] = (
                Moments.of(np.full(rows, value)) if isinstance(value, Real) else str(value)
            )
    return figures


def make_batch(
    env: Env, size: int, threads: int, parallel: bool, in_turns: bool = False, share: float = 1
) -> EnvBatch:
    """`size` copies. `in_turns` says that the caller heeds the batch's `capacity`.

    One of several batches may use its `share` of `COPIES_BYTES`.
    """
    wrappers, inner = layers(env)
    batch: EnvBatch
    if family := batched_family(env):
        batch = _Guarded(family, size, threads)
    else:
        if problem := same_first_episodes(inner):
            raise UserError(problem)
        affordable = max(int(share * COPIES_BYTES / weight(inner)), threads if parallel else 1)
        count = min(size, affordable) if in_turns else size
        batch = WorkerBatch(inner, count, threads) if parallel else LoopBatch(inner, count)
        batch = InTurns(batch, size, count) if count < size else batch
    for wrapper in wrappers:
        batch = TransformedBatch(batch, wrapper, size)
    return batch


class _Guarded(BatchAround):
    """A family's batch, with its failures traced to the env and the task."""

    def __init__(self, family: Family | Randomized, size: int, threads: int) -> None:
        self.name, self.obs_dim = env_name(family), space_sizes(family)[0]
        super().__init__(family.batch(size, threads))
        self.size, self.picture = size, picture_shape(family.observation_space)
        self.tasks: list[Any] = []

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        self.tasks = list(tasks)
        self.batch.set_tasks(tasks)

    def retask(self, ids: np.ndarray, tasks: Sequence[Any]) -> None:
        self.tasks = [self.tasks[k] for k in self._task_indices(np.arange(self.size))]
        for i, task in zip(ids, tasks, strict=True):
            self.tasks[i] = task
        self.batch.retask(ids, tasks)

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return self._flat(ids, self._call(self.batch.reset, ids, starts))

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        step = self._call(self.batch.step, ids, actions, noise)
        observations = self._flat(ids, step.observations)
        self._check(ids, "rewards", step.rewards)
        return step._replace(observations=observations)

    def _flat(self, ids: np.ndarray, observations: np.ndarray) -> np.ndarray:
        if np.shape(observations)[1:] == self.picture:
            observations = observations.reshape(len(observations), -1)
        self._check(ids, "observations", observations, self.obs_dim)
        return observations

    def _task_indices(self, ids: np.ndarray) -> np.ndarray:
        return ids * len(self.tasks) // self.size

    def _failure(self, task: int, reason: str) -> EnvError:
        return EnvError(f"{self.name} failed on the task {reprlib.repr(self.tasks[task])}:{reason}")

    def _call(self, method: Callable[..., Any], ids: np.ndarray, *arrays: np.ndarray) -> Any:
        try:
            return method(ids, *arrays)
        except (Exception, SystemExit):
            trace, owners = traceback.format_exc(), self._task_indices(ids)
        for task in np.unique(owners):  # the run is over anyway, so try each task alone
            try:
                method(ids[owners == task], *(array[owners == task] for array in arrays))
            except (Exception, SystemExit):
                raise self._failure(task, f"\n{trace}") from None
        raise EnvError(f"{self.name} failed on several tasks together:\n{trace}")

    def _check(self, ids: np.ndarray, what: str, values: np.ndarray, *shape: int) -> None:
        if np.shape(values) != (len(ids), *shape):
            reason = f" {what} have shape {np.shape(values)}, not {(len(ids), *shape)}"
            raise self._failure(self._task_indices(ids)[0], reason)
        if not np.isfinite(values).all():
            row = np.argwhere(~np.isfinite(values))[0, 0]
            raise self._failure(self._task_indices(ids)[row], f" {what} hold NaN or infinity")

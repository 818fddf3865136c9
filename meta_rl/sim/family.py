"""Task families: written once over a batch, usable as a batch or as one Gymnasium env."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np

from meta_rl.data.env_facts import has_tasks
from meta_rl.data.episodes import Arrays, Ending, Episodes, PathDict
from meta_rl.data.spaces import flat_actions, picture_shape
from meta_rl.sim.protocol import EnvBatch, Step, draw_tasks, endings_of, task_set
from meta_rl.util import logger
from meta_rl.util.errors import UserError
from meta_rl.util.portable import Portable
from meta_rl.util.seeding import seeded_globals
from meta_rl.util.stats import Moments

_ONLY = np.zeros(1, int)
_WHILE_PLAYING = "_single", "_camera", "_variation"  # made when needed, and never copied


class Family(Portable, gymnasium.Env[Any, Any]):
    """The Gymnasium face of a batched env: a batch of one."""

    horizon = 100  # the default max_path_length; it is no time limit of the env itself
    test_keys: Mapping[str, Any] = {}  # a benchmark's protocol, as config keys
    recorded_args: tuple[str, ...] = ()  # attributes that a run adds to its env_args
    spreads: tuple[str, ...] = ()  # diagnostics that are logged with their min, max and std too
    privileged_size = 0  # of what its batches tell a critic
    sample_tasks: Callable[[int], Sequence[Any]]  # left undefined by an env without tasks
    _task: Any = None
    _task_is_given = True  # or else `reset` drew it, and its seed decides it

    def batch(self, size: int, threads: int) -> "FamilyBatch":
        raise NotImplementedError

    def start(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """The start states of n episodes, [n, state].

        Args:
            rng: The NumPy generator to draw from.
            n: How many to draw.
        """
        raise NotImplementedError

    def diagnostics(self, episodes: Episodes) -> Arrays:
        """Figures for the log: a dict of arrays with one number for each episode.

        Args:
            episodes: The `Episodes` of a batch.
        """
        return {}

    def measure(self, episodes: Episodes) -> Arrays:
        """The diagnostics, if these episodes hold what they need."""
        return self.diagnostics(episodes)

    def figures(self, episodes: Episodes) -> logger.Figures:
        figures = {key: Moments.of(value) for key, value in self.measure(episodes).items()}
        return {("{}" + key if key in self.spreads else key): m for key, m in figures.items()}

    def log_diagnostics(self, paths: Sequence[PathDict], prefix: str = "") -> None:
        logger.log_figures(self.figures(Episodes.of(paths)), prefix)

    def set_task(self, task: Any) -> None:
        """Sets the task that `reset` and `step` play.

        Args:
            task: A value like those that `sample_tasks` gives.
        """
        self.check_task(task)
        self._task, self._task_is_given = copy.deepcopy(task), True
        if "_single" in vars(self):
            self._single.set_tasks([task])

    def get_task(self) -> Any:
        """The present task. If none has been set, one is drawn."""
        if self._task is None and has_tasks(self):
            self._task = self._any_task()
        return copy.deepcopy(self._task)

    def check_horizon(self, steps: int) -> None:
        """Refuses a time limit that the env cannot reach."""

    def check_task(self, task: Any) -> None:
        """Refuses a task of the wrong shape, which broadcasting could otherwise hide."""
        if _shapes(task) != self._task_shapes:
            raise UserError(
                f"a task of {type(self).__name__} has the shape {self._task_shapes}, "
                f"not {_shapes(task)}; see sample_tasks"
            )

    @cached_property
    def _task_shapes(self) -> Any:
        return _shapes(self.example_task())

    def example_task(self) -> Any:
        """Always the same one, and drawing it changes no generator."""
        with seeded_globals(0):
            return self._any_task() if has_tasks(self) else None

    def _any_task(self) -> Any:
        tasks = self.sample_tasks(1) if hasattr(self, "sample_tasks") else task_set(self, "train")
        return next(iter(tasks if tasks is not None else ()))

    @cached_property
    def _single(self) -> "FamilyBatch":
        batch = self.batch(1, 1)
        batch.set_tasks([self.get_task()])
        return batch

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if has_tasks(self) and (self._task is None or not (self._task_is_given or seed is None)):
            (task,) = draw_tasks(self, 1, self.np_random.spawn(1)[0])
            self.set_task(task)
            self._task_is_given = False
        start = self.start(self.np_random, 1)
        return self._shown(self._current().reset(_ONLY, start)[0]), {}

    def _current(self) -> "FamilyBatch":
        """The batch of one, up to date with whatever has been changed in the env."""
        return self._single

    def _shown(self, observation: np.ndarray) -> np.ndarray:
        shape = picture_shape(self.observation_space) or observation.shape
        return observation.astype(self.observation_space.dtype).reshape(shape)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if "_single" not in vars(self):
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        if np.shape(action) != self.action_space.shape:
            raise UserError(
                f"an action has shape {self.action_space.shape}, not {np.shape(action)}"
            )
        batch, actions = self._current(), flat_actions(self.action_space, [action])
        step = batch.step(_ONLY, actions, batch.draw_noise(self.np_random, 1))
        info = {key: value[0] for key, value in step.infos.items()}
        if step.endings[0] == Ending.DIVERGED:
            info["diverged"] = True
        observation = self._shown(step.observations[0])
        truncated = bool(step.endings[0] == Ending.TIME_LIMIT)
        terminated = bool(step.endings[0]) and not truncated
        return observation, float(step.rewards[0]), terminated, truncated, info

    def render(self) -> Any:
        """None, unless the family has a picture to give."""

    def state_dict(self) -> dict[str, Any]:
        """The task, and the public attributes, which a user may have changed."""
        derived = ("_", "observation_space", "action_space", "spec", "metadata")
        public = {key: value for key, value in vars(self).items() if not key.startswith(derived)}
        return public | {"task": self._task}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._task = vars(self).pop("task")

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in _WHILE_PLAYING}


def success_info(flags: Any, n: int) -> Arrays:
    return {} if flags is None else {"success": np.reshape(flags, n).astype(bool)}


def _shapes(task: Any) -> Any:
    if isinstance(task, Mapping):
        return {key: _shapes(value) for key, value in task.items()}
    try:
        return np.shape(task)
    except ValueError:
        return "a ragged one"


def _stacked(tasks: Sequence[Any]) -> Any:
    if isinstance(tasks[0], Mapping):
        return {key: np.array([task[key] for task in tasks]) for key in tasks[0]}
    return np.array(tasks)


class FamilyBatch(EnvBatch):
    """Keeps the tasks as arrays with a leading axis of copies."""

    def __init__(self, family: Family, size: int) -> None:
        self.family, self.size = family, size
        self.tasks: Any = {}

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        self.given = [task for task in self._checked(tasks) for _ in range(self.size // len(tasks))]
        self.tasks = _stacked(self.given)

    def retask(self, ids: np.ndarray, tasks: Sequence[Any]) -> None:
        for i, task in zip(ids, self._checked(tasks), strict=True):
            self.given[i] = task
        self.tasks = _stacked(self.given)  # anew, since these may need a wider dtype

    def _checked(self, tasks: Sequence[Any]) -> Sequence[Any]:
        for task in tasks:
            self.family.check_task(task)
        return tasks

    def tasks_of(self, ids: np.ndarray) -> Any:
        if isinstance(self.tasks, dict):
            return {key: value[ids] for key, value in self.tasks.items()}
        return self.tasks[ids]

    def draw_starts(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return self.family.start(rng, n)


class TaskFamily(Family):
    """A family of tasks in NumPy, written over a batch of states. It is also a Gymnasium env.

    A subclass writes `start`, `transition` and `sample_tasks(n)`, which returns a list of n tasks.
    A task is a number, an array, or a dict of them.

    Attributes:
        observation_space: A Gymnasium space.
        action_space: A Gymnasium space.
        horizon: The default `max_path_length`.
    """

    def noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """The random numbers that n steps of `transition` need, [n, noise]. By default none.

        Args:
            rng: The NumPy generator to draw from.
            n: The number of steps.
        """
        return np.zeros((n, 0))

    def observe(self, state: np.ndarray) -> np.ndarray:
        """What the policy sees, [n, obs], or for pictures [n, *shape]. By default the state.

        Args:
            state: [n, state].
        """
        return state

    def transition(
        self, state: np.ndarray, action: np.ndarray, task: Any, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        """The next state [n, state], the reward [n], and whether it terminated ([n] or False).

        Args:
            state: The states before the step, [n, state].
            action: The env's own actions: [n, action], or [n] for a `Discrete` space.
            task: Each copy's task: an array [n, ...], or a dict of such arrays.
            noise: What `noise` drew for this step, [n, noise].
        """
        raise NotImplementedError

    def succeeded(self, state: np.ndarray, task: Any) -> np.ndarray | None:
        """[n] of bool: whether these states solve their tasks. None if there is no such thing.

        Args:
            state: The states after a step, [n, state].
            task: Each copy's task: an array [n, ...], or a dict of such arrays.
        """
        return None

    @property
    def current_state(self) -> np.ndarray:
        """[state], as `reset` and `step` have left it."""
        return self._single.states[0].copy()  # type: ignore[attr-defined]

    def batch(self, size: int, threads: int) -> FamilyBatch:
        return _ArrayBatch(self, size)


class _ArrayBatch(FamilyBatch):
    family: TaskFamily

    def __init__(self, family: TaskFamily, size: int) -> None:
        super().__init__(family, size)
        self.states = family.start(np.random.default_rng(0), size).astype(float)

    def draw_noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return self.family.noise(rng, n)

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        self.states[ids] = starts
        return self.family.observe(self.states[ids])

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        tasks = self.tasks_of(ids)
        states, rewards, terminated = self.family.transition(
            self.states[ids], actions, tasks, noise
        )
        infos = success_info(self.family.succeeded(states, tasks), len(ids))
        self.states[ids] = states
        return Step(self.family.observe(states), rewards, endings_of(terminated, len(ids)), infos)

    def get_state(self) -> np.ndarray:
        return self.states.copy()

    def set_state(self, state: np.ndarray) -> None:
        self.states[:] = state

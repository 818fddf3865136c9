"""A task as named numbers, and showing them to the policy after each observation."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from meta_rl.data.env_facts import Env, env_name, has_method, has_tasks, space_sizes
from meta_rl.data.tasks import in_force, number_names, task_numbers
from meta_rl.sim.protocol import Step, draw_tasks
from meta_rl.sim.transforms import Copies, Inner, Transform
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.portable import Portable
from meta_rl.util.seeding import stream

MAX_TASK_NUMBERS = 1000  # of a task that is repeated for every step


def task_code(env: Env, task: Any) -> Any:
    """What stands for a task: itself, unless the env has a method `task_code`."""
    return env.get_wrapper_attr("task_code")(task) if has_method(env, "task_code") else task


def entry_names(env: Env, prefix: str = "") -> list[str]:
    """A name for each number of the env's tasks, if they are numbers. It may give `task_names`."""
    code = task_code(env, draw_tasks(env, 1, stream(0))[0]) if has_tasks(env) else None
    if (numbers := task_numbers(code)) is None:
        return []
    if not has_method(env, "task_names"):
        return number_names(code, prefix)
    names = [str(name) for name in env.get_wrapper_attr("task_names")()]
    if not len(set(names)) == len(names) == len(numbers):
        raise UserError(
            f"task_names of {env_name(env)} must give {len(numbers)} different names, "
            f"one for each number of a task or of its task_code, and gives {reprlib.repr(names)}"
        )
    return names


class TaskReader:
    """Reads the numbers with those `names` from tasks of an env."""

    def __init__(self, env: Env, names: Sequence[str]) -> None:
        self.env, self.known = env, entry_names(env) if names else []
        if strangers := [name for name in names if name not in self.known]:
            raise unknown(f"entry of a task of {env_name(env)}:", strangers[0], self.known)
        self.columns = [self.known.index(name) for name in names]

    def timelines(self, tasks: Sequence[Any]) -> np.ndarray:
        """[tasks, 3, names]: the numbers, what they are at first, and the step when they change."""
        found = np.zeros((len(tasks), 3, size := len(self.known)))
        for timeline, task in zip(found, tasks if size else (), strict=False):
            numbers = task_numbers(task_code(self.env, task))
            if numbers is None or len(numbers) != size or not np.isfinite(numbers).all():
                raise UserError(
                    f"every task of {env_name(self.env)} has to be {size} finite numbers, "
                    f"and one is {reprlib.repr(task)}"
                )
            timeline[:2] = numbers
            if (changes := _changes(self.env, task)) is not None:
                timeline[1:] = changes
        return found[..., self.columns]


def _changes(env: Env, task: Any) -> np.ndarray | None:
    return env.get_wrapper_attr("task_changes")(task) if has_method(env, "task_changes") else None


def varying_entries(env: Env) -> list[str]:
    """The names of those that differ among 256 tasks. None do, unless all tasks are alike."""
    if not 0 < len(names := entry_names(env)) <= MAX_TASK_NUMBERS:
        return []
    tasks = [task for k in range(8) for task in draw_tasks(env, 32, stream(0, "entries", k))]
    rows: list[Any] = [task_numbers(task_code(env, task)) for task in tasks]
    if any(row is None or len(row) != len(names) or not np.isfinite(row).all() for row in rows):
        return []
    return [name for name, spread in zip(names, np.ptp(rows, 0), strict=True) if spread]


def task_gain(size: int) -> float:
    """The spread to give each of so many standardised numbers of a task, as a network's inputs.

    At full strength, dozens of them drown the state, and let the network learn each episode by
    heart. An oracle then falls behind a blind policy.
    """
    return min(1, 6 / size) ** 1.5


class Showing(Transform):
    """Appends `size` numbers for the task to each flattened observation."""

    def __init__(self, env: Env, size: int) -> None:
        super().__init__(env)
        self.observation_space = spaces.Box(
            -np.inf, np.inf, (space_sizes(env)[0] + size,), np.float64
        )

    def shown(self, copies: Copies) -> np.ndarray:
        return copies.task

    def on_reset(self, observations: np.ndarray, copies: Copies) -> np.ndarray:
        return np.hstack([observations, self.shown(copies)])

    def on_step(self, inner: Inner, actions: np.ndarray, copies: Copies) -> Step:
        step = inner(actions)
        copies.state[:] += 1
        return step._replace(observations=np.hstack([step.observations, self.shown(copies)]))


class WithTask(Portable, Showing):
    """`observe_task`: appends the task's own numbers, those of a dict by its sorted keys.

    A number that changes during an episode is shown as it is now, and not as it will be.

    Args:
        env: An env whose tasks are numbers, arrays, or dicts of them. If it has a method
            `task_code(task)`, what that returns is shown in their place.
    """

    def __init__(self, env: Any) -> None:
        if not has_tasks(env):
            raise UserError(f"observe_task needs tasks, and {env_name(env)} has none")
        self.env = env
        self._size: int | None = None
        self._size = len(self._numbers(example := draw_tasks(env, 1, stream(0))[0]))
        self.state_size = int(_changes(env, example) is not None)  # the steps so far
        self._set: list[Any] = []  # the task, once one has been set through this wrapper
        super().__init__(env, self._size)

    def code(self, task: Any) -> np.ndarray:
        changes = _changes(self.env, task)
        return np.append(self._numbers(task), [] if changes is None else changes)

    def shown(self, copies: Copies) -> np.ndarray:
        if not self.state_size:
            return copies.task
        return in_force(copies.task.reshape(len(copies.task), 3, -1), copies.state[:, 0])

    def _numbers(self, task: Any) -> np.ndarray:
        numbers = task_numbers(task_code(self.env, task))
        if numbers is None or not numbers.size or self._size not in (None, numbers.size):
            raise UserError(
                "observe_task needs tasks that are numbers, always equally many, "
                f"and {env_name(self.env)} has the task {reprlib.repr(task)}"
            )
        return numbers

    def set_task(self, task: Any) -> None:
        self.env.get_wrapper_attr("set_task")(task)
        self._set = [task]

    def get_task(self) -> Any:
        own = has_method(self.env, "get_task") or not self._set
        return self.env.get_wrapper_attr("get_task")() if own else self._set[0]

    @property
    def task_size(self) -> int:
        return space_sizes(self)[0] - space_sizes(self.env)[0]

    def gains(self, obs_dim: int) -> np.ndarray:
        """[obs_dim]: the spread that a normaliser should give each input."""
        gains, first = np.ones(obs_dim), space_sizes(self.env)[0]
        gains[first : first + self.task_size] = task_gain(self.task_size)
        return gains

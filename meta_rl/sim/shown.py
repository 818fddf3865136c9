"""Showing the policy its task, as numbers after each observation."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from meta_rl.data.env_facts import Env, env_name, has_method, has_tasks, space_sizes
from meta_rl.data.spaces import flatten
from meta_rl.data.tasks import task_numbers
from meta_rl.sim.protocol import BatchAround, EnvBatch, Step, draw_tasks
from meta_rl.sim.wrappers import BatchWrapper
from meta_rl.support.errors import UserError
from meta_rl.support.portable import Portable
from meta_rl.support.seeding import stream


class Showing(BatchWrapper):
    """Appends `size` numbers for the task to each flattened observation."""

    def __init__(self, env: Env, size: int) -> None:
        super().__init__(env)
        self.observation_space = spaces.Box(
            -np.inf, np.inf, (space_sizes(env)[0] + size,), np.float64
        )

    def code(self, task: Any) -> np.ndarray:
        """[size]"""
        raise NotImplementedError

    def around_batch(self, batch: EnvBatch, size: int) -> EnvBatch:
        return _ShowingBatch(batch, size, self.code, has_tasks(self.env))

    def _shown(self, observation: Any) -> np.ndarray:
        code = self.code(self.get_wrapper_attr("get_task")())
        return np.append(flatten(self.env.observation_space, observation), code)

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return self._shown(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._shown(observation), reward, terminated, truncated, info


class WithTask(Portable, Showing):
    """`observe_task`: appends the task's own numbers, those of a dict by its sorted keys.

    Args:
        env: An env whose tasks are numbers, arrays, or dicts of them. If it has a method
            `task_code(task)`, what that returns is shown in their place.
    """

    def __init__(self, env: Any) -> None:
        if not has_tasks(env):
            raise UserError(f"observe_task needs tasks, and {env_name(env)} has none")
        self.env = env
        self._size: int | None = None
        self._size = len(self.code(draw_tasks(env, 1, stream(0))[0]))
        self._set: list[Any] = []  # the task, once one has been set through this wrapper
        super().__init__(env, self._size)

    def code(self, task: Any) -> np.ndarray:
        own = has_method(self.env, "task_code")
        numbers = task_numbers(self.env.get_wrapper_attr("task_code")(task) if own else task)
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


class _ShowingBatch(BatchAround):
    def __init__(
        self, batch: EnvBatch, size: int, code: Callable[[Any], np.ndarray], passes_on: bool
    ) -> None:
        super().__init__(batch)
        self.size, self.code, self.passes_on = size, code, passes_on

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        self.codes = np.repeat([self.code(task) for task in tasks], self.size // len(tasks), 0)
        self.batch.set_tasks(tasks if self.passes_on else [None] * len(tasks))

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return np.hstack([self.batch.reset(ids, starts), self.codes[ids]])

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        step = self.batch.step(ids, actions, noise)
        return step._replace(observations=np.hstack([step.observations, self.codes[ids]]))

"""Anyone's Gymnasium env as a batch: a loop over copies, here or in worker processes."""

import copy
import reprlib
import traceback
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from meta_rl.data.env_facts import Env, env_name, has_tasks, mujoco_data
from meta_rl.data.episodes import Arrays, Ending, concatenate
from meta_rl.data.spaces import flatten, own_actions
from meta_rl.sim.family import Family
from meta_rl.sim.looped.copies import Packed, copier
from meta_rl.sim.mujoco.models import quiet_mujoco
from meta_rl.sim.mujoco.physics import MujocoFamily
from meta_rl.sim.protocol import BatchAround, EnvBatch, Step
from meta_rl.util.errors import EnvError, WorkerLost
from meta_rl.util.processes import Kept, Process, opened, order
from meta_rl.util.seeding import preserved_globals, seed_globals


class OneCopy:
    """Steps one env, and sees whether MuJoCo's physics blew up in it.

    MuJoCo then puts the body back at its default pose, and the env would play on as if it had
    moved there. As in a batch, that step ends the episode where it was, and earns nothing.
    """

    def __init__(self, env: Env) -> None:
        self.env, self.ours = env, isinstance(env.unwrapped, Family)

    def reset(self, seed: int) -> Any:
        self.observation, _ = self.env.reset(seed=seed)
        self.data = mujoco_data(self.env)
        if self.data is not None:  # the env may write the next one over it
            self.observation = copy.deepcopy(self.observation)
        return self.observation

    def step(self, action: Any) -> tuple[Any, Any, Ending, dict[str, Any]]:
        """The observation, the reward, the ending and the numbers in `info`."""
        if self.data is not None:
            self.data.warning.number[:] = 0
        observation, reward, terminated, truncated, info = self.env.step(action)
        numbers = {key: value for key, value in info.items() if _is_numeric(value)}
        if self.data is not None:
            if _blew_up(self.data):
                zeros = {key: np.zeros_like(value) for key, value in numbers.items()}
                return self.observation, 0.0, Ending.DIVERGED, zeros
            self.observation = copy.deepcopy(observation)
        ending = Ending.TIME_LIMIT if truncated else Ending.NONE
        ending = Ending.TERMINATED if terminated else ending
        if self.ours and numbers.pop("diverged", False):
            ending = Ending.DIVERGED
        return observation, reward, ending, numbers


def _is_numeric(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, int | float | np.number | np.bool_)


def _blew_up(data: Any) -> bool:
    return (
        data.warning.number.any() or not np.abs(data.qvel).max(initial=0) < MujocoFamily.max_speed
    )


class LoopBatch(EnvBatch):
    """A start is a seed for `reset`.

    Envs written for ProMP draw from np.random, so the global generators are seeded before every
    reset and step too. What they give then depends on neither the other copies nor the workers.
    """

    salt = 0  # shifts the global seeds, which lets `check_env` see who relies on them

    def __init__(self, env: Env, size: int) -> None:
        self.name, self.has_tasks = env_name(env), has_tasks(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        make = copier(env, together=size > 1)
        self.envs = [make() for _ in range(size)]
        self.copies = [OneCopy(each) for each in self.envs]
        self.tasks: list[Any] = [None] * size

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        copies = len(self.envs) // len(tasks)
        self.retask(np.arange(len(self.envs)), [task for task in tasks for _ in range(copies)])

    def retask(self, ids: np.ndarray, tasks: Sequence[Any]) -> None:
        for i, task in zip(ids, tasks, strict=True):
            self.tasks[i] = copy.deepcopy(task)
        if self.has_tasks:
            self._each(self._set_task, ids, [self.tasks[i] for i in ids])

    def draw_starts(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return rng.integers(2**32, size=n)

    def draw_noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return rng.integers(2**32, size=(n, 1))

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return np.array(self._each(self._reset, ids, starts.tolist()))

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        values = own_actions(self.action_space, actions)
        observations, rewards, endings, infos = zip(
            *self._each(self._step, ids, zip(values, noise[:, 0].tolist(), strict=True)),
            strict=True,
        )
        stacked = concatenate(infos, [1] * len(ids))
        return Step(np.array(observations), np.array(rewards), np.array(endings), stacked)

    def close(self) -> None:
        for env in self.envs:
            env.close()

    @quiet_mujoco()
    @preserved_globals()
    def _each(self, call: Callable[[OneCopy, Any], Any], ids: np.ndarray, values: Any) -> list[Any]:
        results = []
        for i, value in zip(ids, values, strict=True):
            try:
                results.append(call(self.copies[i], value))
            except (Exception, SystemExit):
                task = f" on the task {reprlib.repr(self.tasks[i])}" if self.has_tasks else ""
                raise EnvError(f"{self.name} failed{task}:\n{traceback.format_exc()}") from None
        return results

    def _set_task(self, one: OneCopy, task: Any) -> None:
        one.env.get_wrapper_attr("set_task")(task)

    def _reset(self, one: OneCopy, seed: int) -> np.ndarray:
        seed_globals(seed ^ self.salt)
        return self._flat(one.reset(seed))

    def _step(self, one: OneCopy, order: tuple[Any, int]) -> tuple[np.ndarray, float, int, Arrays]:
        action, seed = order
        seed_globals(seed ^ self.salt)
        observation, reward, ending, numbers = one.step(action)
        earned = np.asarray(reward, float)
        if earned.size != 1 or not np.isfinite(earned):
            raise ValueError(f"the reward must be one finite number, not {reward!r}")
        infos = {key: np.array([value]) for key, value in numbers.items()}
        return self._flat(observation), earned.item(), ending, infos

    def _flat(self, observation: Any) -> np.ndarray:
        flat = flatten(self.observation_space, observation)
        if flat.dtype.kind == "f" and not np.isfinite(flat).all():
            raise ValueError(f"an observation holds NaN or infinity: {flat}")
        return flat


def _build(kept: Kept, make: Callable[..., EnvBatch], *arguments: Any) -> None:
    kept.batch = make(*arguments)


def _call(kept: Kept, method: str, *args: Any) -> Any:
    return getattr(kept.batch, method)(*args)


class WorkerBatch(EnvBatch):
    """The same loop, with the copies shared out among processes.

    Each holds `make(its share of size)` in place of a loop, if that is given.
    """

    draw_starts, draw_noise = LoopBatch.draw_starts, LoopBatch.draw_noise

    def __init__(
        self, env: Env, size: int, workers: int, make: Callable[[int], EnvBatch] | None = None
    ) -> None:
        self.name, self.size = env_name(env), size
        if not make:
            copier(env, together=size > workers)  # settles how the env travels
        self.recipe = (make,) if make else (LoopBatch, Packed(env))
        self.bounds = np.linspace(0, size, min(workers, size) + 1).astype(int)
        self.task_orders: dict[int, bytes] = {}
        self._start()

    def _start(self) -> None:
        self.processes = [Process() for _ in self.bounds[1:]]
        self._ask({k: order(_build, *self.recipe, n) for k, n in enumerate(np.diff(self.bounds))})
        self._ask(self.task_orders)

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        each = [task for task in tasks for _ in range(self.size // len(tasks))]
        shares = enumerate(pairwise(self.bounds))
        self.task_orders = {k: order(_call, "set_tasks", each[a:b]) for k, (a, b) in shares}
        self._ask(self.task_orders)

    def retask(self, ids: np.ndarray, tasks: Sequence[Any]) -> None:
        self._spread("retask", ids, tasks)

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return np.concatenate(self._spread("reset", ids, starts))

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        observations, rewards, endings, infos = zip(
            *self._spread("step", ids, actions, noise), strict=True
        )
        joined = concatenate(infos, [len(part) for part in rewards])
        return Step(np.vstack(observations), np.hstack(rewards), np.hstack(endings), joined)

    def close(self) -> None:
        for process in self.processes:
            process.send(order(_call, "close"))
        while self.processes:
            self.processes[-1].pipe.poll(2)  # it may be stuck in a step
            self.processes.pop().close()

    def _spread(self, method: str, ids: np.ndarray, *arrays: Any) -> list[Any]:
        shares = enumerate(pairwise(np.searchsorted(ids, self.bounds)))
        return self._ask(
            {
                k: order(_call, method, ids[a:b] - self.bounds[k], *(each[a:b] for each in arrays))
                for k, (a, b) in shares
                if b > a
            }
        )

    def _ask(self, orders: dict[int, bytes]) -> list[Any]:
        if not self.processes:
            self._start()
        try:
            for k, given in orders.items():
                self.processes[k].send(given)
            answers = [self.processes[k].receive() for k in orders]
        except BaseException as error:
            while self.processes:  # or the next call would read what is still on its way
                self.processes.pop().close()
            if isinstance(error, WorkerLost):
                raise EnvError(f"a worker running {self.name} died: {error}") from None
            raise
        return list(map(opened, answers))


class InTurns(BatchAround):
    """`size` copies played by the `capacity` that `batch` has, one block of ids after another."""

    capacity: int

    def __init__(self, batch: EnvBatch, size: int, capacity: int) -> None:
        self.batch, self.size, self.capacity = batch, size, capacity
        self.tasks: list[Any] = []
        self.block: int | None = None  # whose tasks the real copies have

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        self.tasks = [task for task in tasks for _ in range(self.size // len(tasks))]
        self.block = None

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        if (block := ids[0] // self.capacity) != self.block:
            tasks = self.tasks[block * self.capacity :][: self.capacity]
            self.batch.set_tasks(tasks + tasks[-1:] * (self.capacity - len(tasks)))
            self.block = block
        return self.batch.reset(ids % self.capacity, starts)

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        return self.batch.step(ids % self.capacity, actions, noise)

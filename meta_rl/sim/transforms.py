"""Effects on an env that work on all of its copies at once, so that a batch stays a batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import flatdim

from meta_rl.data.env_facts import Env, env_name, has_method, has_tasks
from meta_rl.data.episodes import Ending
from meta_rl.data.spaces import flat_actions, flatten, own_actions
from meta_rl.sim.protocol import BatchAround, EnvBatch, Step, with_own_draws
from meta_rl.util.errors import EnvError, UserError
from meta_rl.util.seeding import stream

Inner = Callable[[np.ndarray], Step]


class Copies(NamedTuple):
    """What a transform has for each of the n copies that it is called for.

    Args:
        state: [n, state_size], to read, and to write with `[:]`. It is zero when an episode begins.
        noise: [n, noise_size], uniform in [0, 1) and new for each call.
        task: [n, size], what `code` gave for each copy's task.
    """

    state: np.ndarray
    noise: np.ndarray
    task: np.ndarray


class Transform(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A Gymnasium wrapper that is written for n copies of its env.

    It keeps nothing about an episode in its own attributes, and draws no random numbers. Both come
    in `Copies`, so a run repeats and resumes exactly, on any number of workers.

    Args:
        env: The env to wrap.

    Attributes:
        state_size: How many numbers each copy keeps through an episode.
        noise_size: How many random numbers each copy needs for a reset, and for a step.
    """

    state_size = noise_size = 0

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._rng, self._state = np.random.default_rng(), np.zeros((1, 0))

    def on_reset(self, observations: np.ndarray, copies: Copies) -> np.ndarray:
        """The first observations of some episodes, [n, obs].

        Args:
            observations: The env's own, flat: [n, obs].
            copies: Their state, noise and task.
        """
        return observations

    def on_step(self, inner: Inner, actions: np.ndarray, copies: Copies) -> Step:
        """One step of some copies.

        Args:
            inner: Steps the wrapped env's copies by some actions, and gives their `Step`. Call it
                exactly once.
            actions: In the env's own units: [n, action], or [n] for a `Discrete` space.
            copies: Their state, noise and task.
        """
        return inner(actions)

    def code(self, task: Any) -> np.ndarray:
        """The numbers that `copies.task` should hold. By default there are none.

        Args:
            task: One task of the env: under `randomize` a dict, and without tasks None.
        """
        return np.zeros(0)

    def around(self, env: Env) -> Env:
        """The same transform, around another copy of its env."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), env=env)
        return other

    # As a wrapper of one env

    def _copy(self) -> Copies:
        asks = type(self).code is not Transform.code and has_tasks(self)
        if asks and not has_method(self, "get_task"):
            raise UserError(
                f"{type(self).__name__} reads the task, so give {env_name(self)} a get_task"
            )
        code = self.code(self.get_wrapper_attr("get_task")() if asks else None)
        return Copies(self._state, self._rng.random((1, self.noise_size)), code[None])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._rng = self._rng if seed is None else stream(seed, str(self))
        self._state = np.zeros((1, self.state_size))
        first = self.on_reset(flatten(self.env.observation_space, observation)[None], self._copy())
        return spaces.unflatten(self.observation_space, first[0]), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        info: dict[str, Any] = {}

        def inner(actions: np.ndarray) -> Step:
            (own,) = own_actions(self.env.action_space, actions)
            observation, reward, terminated, truncated, said = self.env.step(own)
            info.update(said)
            ending = Ending.TERMINATED if terminated else Ending.TIME_LIMIT if truncated else 0
            flat = flatten(self.env.observation_space, observation)
            return Step(flat[None], np.array([reward], float), np.array([ending]), {})

        step = _stepped(self, inner, flat_actions(self.action_space, [action]), self._copy())
        info |= {key: values[0] for key, values in step.infos.items()}
        ended = (
            bool(step.endings[0] == Ending.TERMINATED),
            bool(step.endings[0] == Ending.TIME_LIMIT),
        )
        observation = spaces.unflatten(self.observation_space, step.observations[0])
        return observation, float(step.rewards[0]), *ended, info


class TransformedBatch(BatchAround):
    """`size` copies of a transform, around as many of its env."""

    def __init__(self, batch: EnvBatch, transform: Transform, size: int) -> None:
        super().__init__(batch)
        self.transform, self.state = transform, np.zeros((size, transform.state_size))

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        codes = [self.transform.code(task) for task in tasks]
        self.codes = np.repeat(codes, len(self.state) // len(tasks), 0)
        self.batch.set_tasks(tasks if has_tasks(self.transform.env) else [None] * len(tasks))

    def retask(self, ids: np.ndarray, tasks: Sequence[Any]) -> None:
        self.codes[ids] = [self.transform.code(task) for task in tasks]
        if has_tasks(self.transform.env):
            self.batch.retask(ids, tasks)

    def draw_starts(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return with_own_draws(self.batch.draw_starts(rng, n), rng, self.transform.noise_size)

    def draw_noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return with_own_draws(self.batch.draw_noise(rng, n), rng, self.transform.noise_size)

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        copies = Copies(np.zeros_like(self.state[ids]), starts["own"][:, 0], self.codes[ids])
        observations = self.transform.on_reset(self.batch.reset(ids, starts["env"][:, 0]), copies)
        self.state[ids] = copies.state
        _check(
            self.transform,
            "observations",
            observations,
            (len(ids), flatdim(self.transform.observation_space)),
        )
        return observations

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        def inner(actions: np.ndarray) -> Step:
            return self.batch.step(ids, actions, noise["env"][:, 0])

        copies = Copies(self.state[ids], noise["own"][:, 0], self.codes[ids])
        step = _stepped(self.transform, inner, actions, copies)
        self.state[ids] = copies.state
        return step

    def get_state(self) -> np.ndarray | None:
        inner = self.batch.get_state()
        return None if inner is None else np.hstack([inner, self.state])

    def set_state(self, state: np.ndarray) -> None:
        inner, self.state[:] = np.hsplit(state, [state.shape[1] - self.state.shape[1]])
        self.batch.set_state(inner)


def _stepped(transform: Transform, inner: Inner, actions: np.ndarray, copies: Copies) -> Step:
    """A second call of `inner` would step copies that have ended, and with the same noise."""
    calls: list[None] = []

    def counted(actions: np.ndarray) -> Step:
        calls.append(None)
        return inner(actions)

    step, n = transform.on_step(counted, actions, copies), len(actions)
    if len(calls) != 1:
        raise EnvError(f"{type(transform).__name__}.on_step must call inner exactly once")
    _check(transform, "observations", step.observations, (n, flatdim(transform.observation_space)))
    _check(transform, "rewards", step.rewards, (n,))
    return step


def _check(transform: Transform, what: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    name = type(transform).__name__
    if np.shape(values) != shape:
        raise EnvError(f"{name} gave {what} of shape {np.shape(values)}, and not {shape}")
    if not np.isfinite(values).all():
        raise EnvError(f"{name} gave {what} that hold NaN or infinity")

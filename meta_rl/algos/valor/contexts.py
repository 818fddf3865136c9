"""Contexts as tasks: a number that the policy is shown, and that changes nothing in the env."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from meta_rl.data.env_facts import env_name, has_tasks, space_sizes
from meta_rl.data.spaces import flatten
from meta_rl.sim.protocol import BatchAround, EnvBatch, Step
from meta_rl.sim.wrappers import BatchWrapper
from meta_rl.support.checks import Width, checked
from meta_rl.support.errors import UserError
from meta_rl.support.portable import Portable


class WithContexts(Portable, BatchWrapper):
    """Appends the context, one-hot, to each observation. Tasks are the first `num_contexts`.

    Args:
        env: An env without tasks of its own.
        max_contexts: The number of contexts at which the curriculum ends.
    """

    @checked
    def __init__(self, env: Any, max_contexts: Width = 8) -> None:
        size = space_sizes(env)[0] + max_contexts
        if has_tasks(env):
            raise UserError(f"{env_name(env)} has tasks of its own, so it cannot take contexts")
        super().__init__(env)
        self.max_contexts = self.num_contexts = max_contexts
        self.context = 0
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)

    def around_batch(self, batch: EnvBatch, size: int) -> EnvBatch:
        return ContextBatch(batch, size, self.max_contexts)

    def sample_tasks(self, n: int) -> list[int]:
        """As evenly as n allows."""
        return np.resize(np.random.permutation(self.num_contexts), n).tolist()

    def set_task(self, task: int) -> None:
        self.context = int(_one_hot([task], self.max_contexts).argmax())

    def get_task(self) -> int:
        return self.context

    def _shown(self, observation: Any) -> np.ndarray:
        state = flatten(self.env.observation_space, observation)
        return np.append(state, _one_hot([self.context], self.max_contexts))

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return self._shown(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._shown(observation), reward, terminated, truncated, info

    def state_dict(self) -> dict[str, Any]:
        return {"num_contexts": self.num_contexts, "context": self.context}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.num_contexts, self.context = state["num_contexts"], state["context"]


def _one_hot(contexts: Sequence[Any], size: int) -> np.ndarray:
    if any(context not in range(size) for context in contexts):
        raise UserError(f"a context is a whole number from 0 to {size - 1}")
    return np.equal.outer(contexts, np.arange(size)).astype(float)


class ContextBatch(BatchAround):
    """The same for a batch of envs."""

    def __init__(self, batch: EnvBatch, size: int, max_contexts: int) -> None:
        super().__init__(batch)
        self.contexts = np.zeros((size, max_contexts))

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        size, max_contexts = self.contexts.shape
        self.contexts = _one_hot(tasks, max_contexts).repeat(size // len(tasks), 0)
        self.batch.set_tasks([None] * len(tasks))

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return np.hstack([self.batch.reset(ids, starts), self.contexts[ids]])

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        step = self.batch.step(ids, actions, noise)
        return step._replace(observations=np.hstack([step.observations, self.contexts[ids]]))

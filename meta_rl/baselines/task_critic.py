"""A critic that is told the task, which the policy never is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meta_rl.baselines.critic import MLPBaseline
from meta_rl.data.env_facts import Env, has_tasks
from meta_rl.data.tasks import task_numbers
from meta_rl.policies.normalizer import Normalizer
from meta_rl.policies.policy import Policy
from meta_rl.sampling.sampler import MAMLSampler
from meta_rl.shards.local import Shard, Shards
from meta_rl.sim.protocol import draw_tasks
from meta_rl.support.checks import Count, Positive, Sizes, checked, passed_on
from meta_rl.support.docstrings import documented
from meta_rl.support.seeding import stream
from meta_rl.support.stats import Moments
from meta_rl.support.threads import thread_map

MAX_TASK_NUMBERS = 1000  # they are repeated for every step


@documented
class TaskCritic(MLPBaseline):
    """V(s, task), for the outer step. Where a task is not numbers, it is V(s).

    Args:
        env: The env, whose tasks say how many numbers to expect.
        critic_sees_task: Whether the outer step's critic is shown the task's numbers.
    """

    @checked
    def __init__(
        self,
        policy: Policy,
        env: Any,
        critic_sizes: Sizes = (64, 64),
        critic_learning_rate: Positive = 3e-3,
        critic_epochs: Count = 4,
        critic_minibatches: Count = 2,
        critic_sees_task: bool = True,
    ) -> None:
        self.extra_inputs, self.sees_task = _task_size(env), critic_sees_task
        self.tasks = Normalizer(alpha=0.001)
        super().__init__(**passed_on(locals(), "env", "critic_sees_task"))

    def _numbers(self, tasks: Sequence[Any]) -> np.ndarray:
        """[tasks, extra_inputs]. NaN stands for a task that has not that many numbers."""
        rows = np.full((len(tasks), self.extra_inputs), np.nan)
        for row, task in zip(rows, tasks, strict=True):
            numbers = task_numbers(task) if self.sees_task and len(row) else None
            if numbers is not None and len(numbers) == len(row) and np.isfinite(numbers).all():
                row[:] = numbers
        return rows

    def _codes(self, shard: Shard[MAMLSampler]) -> Tensor:
        """[tasks, extra_inputs], standardised. An unknown task looks like the average one."""
        numbers = torch.tensor(self._numbers(shard.sampler.tasks or []))
        return self.policy.tensor(self.tasks(numbers).nan_to_num(0).numpy())

    def _shown(self, observations: np.ndarray, code: Tensor) -> Tensor:
        seen = self._seen(observations)
        return torch.cat([seen, code.expand(len(seen), -1)], 1)

    def _inputs(self, shard: Shard) -> Tensor:
        episodes = shard.latest.episodes
        tasks = zip(episodes.task_slices, self._codes(shard), strict=True)
        return torch.cat([self._shown(episodes.observations[steps], code) for steps, code in tasks])

    def follow_tasks(self, shards: Shards) -> None:
        """Takes the shards' tasks into the statistics by which they are standardised."""
        if (moments := shards.sum(self._task_moments)).count:
            self.tasks.update(moments)

    def _task_moments(self, shard: Shard[MAMLSampler]) -> Moments:
        numbers = self._numbers(shard.sampler.tasks or [])
        return Moments.of(numbers[~np.isnan(numbers).any(1)])

    def latest_values(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        """V of the latest batch's steps [steps], and of what follows each row [rows]."""
        episodes = shard.latest.episodes

        def values(task: tuple[slice, slice, Tensor]) -> list[np.ndarray]:
            steps, rows, code = task
            states = episodes.observations[steps], episodes.last_observations[rows]
            return np.split(
                self._values(self._shown(np.concatenate(states), code)), [len(states[0])]
            )

        tasks = zip(episodes.task_slices, episodes.task_rows, self._codes(shard), strict=True)
        of_steps, of_rows = zip(*thread_map(values, list(tasks)), strict=True)
        return np.concatenate(of_steps), np.concatenate(of_rows)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"tasks": self.tasks.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["weights"]["params"]) != len(self.weights.params):
            return  # the tasks or the layers now have another size, so it starts afresh
        super().load_state_dict(state)
        self.tasks = Normalizer.from_state(state["tasks"])


def _task_size(env: Env) -> int:
    numbers = task_numbers(draw_tasks(env, 1, stream(0))[0]) if has_tasks(env) else None
    return 0 if numbers is None or len(numbers) > MAX_TASK_NUMBERS else len(numbers)

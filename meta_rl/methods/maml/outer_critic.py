"""The outer step's advantages, from a critic that is told the task, which the policy never is."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meta_rl.data.env_facts import Env, has_tasks
from meta_rl.data.tasks import task_numbers
from meta_rl.learn.critic import MLPBaseline
from meta_rl.learn.processors import MAMLSampleProcessor, Processor, explained_variance
from meta_rl.learn.returns import gae
from meta_rl.nets.normalizer import Normalizer
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.sim.protocol import draw_tasks
from meta_rl.sim.shown import MAX_TASK_NUMBERS
from meta_rl.util.checks import Count, Fraction, Positive, checked
from meta_rl.util.keys import configurable
from meta_rl.util.logger import Figures
from meta_rl.util.seeding import stream
from meta_rl.util.stats import Moments


@configurable
class TaskCritic(MLPBaseline):
    """V(s, task), for the outer step. Where a task is not numbers, it is V(s).

    Args:
        env: The env, whose tasks say how many numbers to expect.
        critic_sees_task: Whether the outer step's critic is shown the task's numbers.
    """

    positional = ["policy", "env", "critic_sizes", "critic_learning_rate", "critic_epochs"]
    positional += ["critic_minibatches", "critic_sees_task"]

    _: KW_ONLY
    env: Any
    critic_learning_rate: Positive = 3e-3
    critic_epochs: Count = 4
    critic_minibatches: Count = 2
    critic_sees_task: bool = True

    def __post_init__(self) -> None:
        self.extra_inputs, self.tasks = _task_size(self.env), Normalizer(alpha=0.001)
        del self.env  # or each worker would be sent it
        super().__post_init__()

    def _numbers(self, tasks: Sequence[Any]) -> np.ndarray:
        """[tasks, extra_inputs]. NaN stands for a task that has not that many numbers."""
        rows = np.full((len(tasks), self.extra_inputs), np.nan)
        for row, task in zip(rows, tasks, strict=True):
            numbers = task_numbers(task) if self.critic_sees_task and len(row) else None
            if numbers is not None and len(numbers) == len(row) and np.isfinite(numbers).all():
                row[:] = numbers
        return rows

    def _codes(self, shard: Shard) -> Tensor:
        """[tasks, extra_inputs], standardised. An unknown task looks like the average one."""
        numbers = torch.tensor(self._numbers(shard.sampler.tasks or []))
        return self.policy.tensor(self.tasks(numbers).nan_to_num(0).numpy())

    def _shown(self, observations: np.ndarray, privileged: np.ndarray, code: Tensor) -> Tensor:
        seen = self._seen(observations)
        return torch.cat([seen, self.policy.tensor(privileged), code.expand(len(seen), -1)], 1)

    def _inputs(self, shard: Shard) -> Tensor:
        counts = torch.as_tensor(np.diff(shard.latest.episodes.task_bounds))
        codes = self._codes(shard).repeat_interleave(counts, 0)
        return torch.cat([super()._inputs(shard), codes], 1)

    def follow_tasks(self, workers: Workers) -> None:
        """Takes the workers' tasks into the statistics by which they are standardised."""
        if (moments := workers.sum(self._task_moments)).count:
            self.tasks.update(moments)

    def _task_moments(self, shard: Shard) -> Moments:
        numbers = self._numbers(shard.sampler.tasks or [])
        return Moments.of(numbers[~np.isnan(numbers).any(1)])

    def latest_values(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        """V of the latest batch's steps [steps], and of what follows each row [rows]."""
        episodes = shard.latest.episodes
        privileged, last_privileged = self.privileged.of(episodes)

        def values(task: tuple[slice, slice, Tensor]) -> list[np.ndarray]:
            steps, rows, code = task
            states = episodes.observations[steps], episodes.last_observations[rows]
            known = np.concatenate([privileged[steps], last_privileged[rows]])
            inputs = self._shown(np.concatenate(states), known, code)
            return np.split(self._values(inputs), [len(states[0])])

        tasks = zip(episodes.task_slices, episodes.task_rows, self._codes(shard), strict=True)
        of_steps, of_rows = zip(*map(values, tasks), strict=True)
        return np.concatenate(of_steps), np.concatenate(of_rows)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"tasks": self.tasks.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["weights"]["params"]) != len(self.weights.params):
            return  # the tasks or the layers now have another size, so it starts afresh
        super().load_state_dict(state)
        self.tasks = Normalizer.from_state(state["tasks"])


class WithOuterCritic(Processor):
    """`processor` serves the inner steps and the tests, and `critic` the batch after the last step.

    The critic values the state at a time limit, whatever `bootstrap` says. It needs a trainer's
    tasks, so `process_samples` gives what `processor` alone does.

    Args:
        processor: The processor for each task, whose standardising applies to both.
        critic: The critic.
        outer_discount: γ for the critic and the outer step. None takes `discount`.
        outer_gae_lambda: λ for the critic and the outer step. None takes `gae_lambda`.
    """

    @checked
    def __init__(
        self,
        processor: MAMLSampleProcessor,
        critic: TaskCritic,
        outer_discount: Fraction | None = None,
        outer_gae_lambda: Fraction | None = None,
    ) -> None:
        super().__init__(
            processor.baseline,
            processor.discount if outer_discount is None else outer_discount,
            processor.gae_lambda if outer_gae_lambda is None else outer_gae_lambda,
            processor.normalize_adv,
            processor.positive_adv,
        )
        self.processor, self.critic = processor, critic

    @property
    def provides(self) -> set[str]:
        return self.processor.provides

    @property
    def max_path_length(self) -> int | None:
        return getattr(self.processor, "max_path_length", None)

    def process(self, workers: Workers) -> Figures:
        return self.processor.process(workers)

    def process_last(self, workers: Workers) -> Figures:
        figures = workers.sum(self._add_returns)
        self.critic.follow_tasks(workers)
        errors, returns = workers.sum(self._add_advantages)
        self.critic.fit_workers(workers)
        return figures | explained_variance(errors, returns)

    def _add_advantages(self, shard: Shard) -> tuple[Moments, Moments]:
        episodes, targets = shard.latest.episodes, shard.latest.targets
        values, last_values = self.critic.latest_values(shard)
        last_values[episodes.fell] = 0
        advantages = gae(episodes, values, last_values, self.discount, self.gae_lambda)
        targets["lambda_returns"] = advantages + values
        errors = Moments.of(advantages)
        for steps in episodes.task_slices:
            advantages[steps] = self._shaped(advantages[steps], Moments.of(advantages[steps]))
        targets["advantages"] = advantages
        if "adjusted_rewards" in self.provides:
            # DiCE credits an action with the sum of these from its step on, which is its advantage.
            targets["adjusted_rewards"] = advantages - episodes.shifted(advantages, 0)
        return errors, Moments.of(targets["lambda_returns"])

    def per_task(self) -> Processor:
        return self.processor

    def start_from(self, other: Processor) -> bool:
        return isinstance(other, WithOuterCritic) and self.critic.start_from(other.critic)

    def state_dict(self) -> dict[str, Any]:
        return self.processor.state_dict() | {"critic": self.critic.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.processor.load_state_dict(state)
        if "critic" in state:  # or else it has just been switched on, and starts afresh
            self.critic.load_state_dict(state["critic"])


def _task_size(env: Env) -> int:
    numbers = task_numbers(draw_tasks(env, 1, stream(0))[0]) if has_tasks(env) else None
    return 0 if numbers is None or len(numbers) > MAX_TASK_NUMBERS else len(numbers)

"""The outer step's advantages, from a critic that learns across iterations and tasks."""

from typing import Any

from meta_rl.baselines.task_critic import TaskCritic
from meta_rl.processing.processors import MAMLSampleProcessor, Processor, explained_variance
from meta_rl.processing.returns import gae
from meta_rl.shards.local import Shard, Shards
from meta_rl.support.checks import Fraction, checked
from meta_rl.support.logger import Figures
from meta_rl.support.stats import Moments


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

    def process(self, shards: Shards) -> Figures:
        return self.processor.process(shards)

    def process_last(self, shards: Shards) -> Figures:
        figures = shards.sum(self._add_returns)
        self.critic.follow_tasks(shards)
        errors, returns = shards.sum(self._add_advantages)
        self.critic.fit_shards(shards)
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

    def state_dict(self) -> dict[str, Any]:
        return self.processor.state_dict() | {"critic": self.critic.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.processor.load_state_dict(state)
        if "critic" in state:  # or else it has just been switched on, and starts afresh
            self.critic.load_state_dict(state["critic"])

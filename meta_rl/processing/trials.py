"""Advantages for a policy with memory. They run on from one episode of a trial into the next."""

from typing import Any

import numpy as np
import torch

from meta_rl.data.episodes import Episodes
from meta_rl.data.samples import TrialSamples
from meta_rl.policies.normalizer import Normalizer
from meta_rl.policies.recurrent import RecurrentPolicy
from meta_rl.processing.processors import Processor, explained_variance
from meta_rl.processing.returns import gae
from meta_rl.shards.local import Shard, Shards
from meta_rl.support.checks import Count, Fraction, checked
from meta_rl.support.docstrings import documented
from meta_rl.support.errors import UserError
from meta_rl.support.logger import Figures
from meta_rl.support.stats import Moments


@documented
class TrialProcessor(Processor):
    """GAE on the policy's own critic, standardised over the batch. Nothing follows a trial's end.

    Args:
        policy: The policy that sampled.
        max_path_length: The sampler's time limit.
    """

    samples_type = TrialSamples
    columns = ("ExplainedVariance", "{}TrialReturn")

    @checked
    def __init__(
        self,
        policy: RecurrentPolicy,
        max_path_length: Count,
        discount: Fraction = 0.99,
        gae_lambda: Fraction = 0.9,
    ) -> None:
        self.policy, self.max_path_length, self.baseline = policy, max_path_length, None
        self.discount, self.gae_lambda = discount, gae_lambda
        self.scale = Normalizer(alpha=0.05)  # the critic predicts standardised values

    def process(self, shards: Shards) -> Figures:
        advantages, returns, earned = shards.sum(self._add_advantages)
        self.scale.update(returns)
        shards.map(self._standardize, advantages, advantages.count / earned.count)
        return {"{}TrialReturn": earned} | explained_variance(advantages, returns)

    def _add_advantages(self, shard: Shard) -> tuple[Moments, ...]:
        episodes, targets = shard.latest.episodes, shard.latest.targets
        if "memory" not in episodes.agent_infos:
            raise UserError("TrialProcessor needs the samples of a policy with memory")
        trials, policy = episodes.trials(), self.policy
        targets["progress"] = self._progress(episodes)
        targets["feedback"] = policy.feedback_of(episodes).numpy()
        if not self.scale.count:  # the first batch
            policy.check_replay(trials, targets["feedback"])

        seen = episodes.observations, episodes.agent_infos["memory"], targets["progress"]
        observations, *others = (policy.tensor(part)[None] for part in seen)
        with torch.no_grad():
            standard = policy.values(policy.params, policy.normalized(observations), *others)
        values = self.scale.mean + self.scale.std * standard[0].numpy().astype(float)
        nothing = np.zeros(len(trials.lengths))
        targets["advantages"] = gae(trials, values, nothing, self.discount, self.gae_lambda)
        targets["values"] = targets["advantages"] + values
        earned = trials.row_sums(episodes.env_rewards)
        return tuple(map(Moments.of, (targets["advantages"], targets["values"], earned)))

    def _progress(self, episodes: Episodes) -> np.ndarray:
        """[steps, 2]: the share of its episode, and of its trial, that lies before each step."""
        n, share = episodes.trial_episodes, episodes.times / self.max_path_length
        number = np.repeat(np.arange(len(episodes.lengths)) % n, episodes.lengths)
        return np.column_stack([share, (number + share) / n])

    def _standardize(self, shard: Shard, advantages: Moments, mean_steps: float) -> None:
        samples, targets = shard.latest, shard.latest.targets
        assert isinstance(samples, TrialSamples)
        samples.mean_steps = mean_steps
        targets["advantages"] = advantages.standardize(targets["advantages"])
        targets["values"] = (targets["values"] - self.scale.mean) / self.scale.std

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = Normalizer.from_state(state["scale"])

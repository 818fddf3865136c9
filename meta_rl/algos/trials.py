"""The iteration of the methods that adapt by remembering."""

import copy

from meta_rl.algos.learner import MAMLLearner, timed_as
from meta_rl.data.episodes import Episodes
from meta_rl.data.samples import TrialSamples
from meta_rl.policies.policy import Policy
from meta_rl.sampling.sampler import MAMLSampler
from meta_rl.shards.local import Shard, Shards
from meta_rl.support.errors import UserError
from meta_rl.support.logger import Figures


class TrialLearner(MAMLLearner):
    """The iteration with no inner step. A round of adaptation is one more episode remembered."""

    @timed_as("Time-Sampling")
    def sample(self, shards: Shards, k: int) -> None:
        steps, figures = shards.sum(_sample)
        self.env_steps += steps
        self.figures |= figures

    def actor(self, policy: Policy) -> Policy:
        if not policy.has_memory:
            raise UserError(f"{type(self.algo).__name__} is for policies with memory")
        actor = copy.deepcopy(policy)
        actor.switch_to_pre_update()
        return actor

    def adapt(self, actor: Policy, episodes: Episodes, rate: float | None = None) -> Policy:
        if rate is not None:
            raise UserError("a policy with memory takes no inner step, so it has no inner_lr")
        adapted = copy.deepcopy(actor)
        adapted.remember(episodes)
        return adapted

    def check(self) -> None:
        if getattr(self.processor, "policy", None) is not self.algo.policy:
            raise UserError(f"{type(self.algo).__name__} needs a TrialProcessor of its policy")


def _sample(shard: Shard[MAMLSampler]) -> tuple[int, Figures]:
    """The first and the last episode are logged as the batches before and after adaptation."""
    sampler = shard.sampler
    shard.samples.append(TrialSamples(episodes := sampler.obtain_samples()))
    figures: Figures = {}
    for k in sorted({0, sampler.trial_episodes - 1}):
        described = sampler.describe(episodes.episode_of_each_trial(k))
        figures |= {f"Step_{k}-{name}": value for name, value in described.items()}
    whole = ("NumDiverged", "PolicyExecTime", "EnvExecTime")
    return len(episodes.rewards), figures | {name: sampler.figures[name] for name in whole}

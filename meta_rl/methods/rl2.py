"""RL² (Duan et al., 2016): PPO on trials, where all of the adapting is done by the memory."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from meta_rl.data.samples import Processed, TrialSamples
from meta_rl.learn.privileged import Privileged
from meta_rl.learn.processors import Processor, explained_variance
from meta_rl.learn.returns import gae
from meta_rl.learn.stage import Batch, Stage
from meta_rl.learn.step_rules import StepRule
from meta_rl.methods.gradient import WithClipping
from meta_rl.methods.method import LONG_EPISODES, Stopwatch
from meta_rl.nets.actor import TimeStep
from meta_rl.nets.normalizer import Normalizer
from meta_rl.nets.recurrent import RecurrentPolicy
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util.checks import Count, Fraction, NonNegative, Positive, checked
from meta_rl.util.errors import UserError
from meta_rl.util.keys import configurable, documented
from meta_rl.util.logger import Figures
from meta_rl.util.runtime import on_device
from meta_rl.util.seeding import stream
from meta_rl.util.stats import Moments


@documented
class TrialProcessor(Processor):
    """GAE on the policy's own critic, standardised over the batch. Nothing follows a trial's end.

    Where `steps_per_env` cuts a trial, the critic values the rest of it.

    Args:
        policy: The policy that sampled.
        max_path_length: The sampler's time limit.
    """

    samples_type = TrialSamples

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
        self.privileged = Privileged(policy.privileged_size)

    def process(self, workers: Workers) -> Figures:
        self.privileged.follow(workers)
        advantages, returns, earned = workers.sum(self._add_advantages)
        self.scale.update(returns)
        cut = any(workers.map(_is_cut))
        workers.map(self._standardize, advantages, advantages.count / earned.count)
        return ({} if cut else {"{}TrialReturn": earned}) | explained_variance(advantages, returns)

    def _add_advantages(self, shard: Shard) -> tuple[Moments, ...]:
        samples, policy = shard.latest, self.policy
        episodes, targets = samples.episodes, samples.targets
        if "memory" not in episodes.agent_infos:
            raise UserError("TrialProcessor needs the samples of a policy with memory")
        assert isinstance(samples, TrialSamples)
        trials, samples.starts = samples.trials, policy.starts_of(episodes)
        numbers, privileged = (
            episodes.numbers.repeat(episodes.lengths),
            self.privileged.of(episodes),
        )
        targets["told"] = self._told(
            episodes.times, numbers, episodes.trial_episodes, privileged[0]
        )
        targets["feedback"] = policy.feedback_of(episodes).numpy()
        if not self.scale.count:  # the first batch
            policy.check_replay(trials, targets["feedback"], samples.starts)

        values = self._values(
            episodes.observations, episodes.agent_infos["memory"], targets["told"]
        )
        rest = self._rest(shard) if _is_cut(shard) else np.zeros(len(trials.lengths))
        targets["advantages"] = gae(trials, values, rest, self.discount, self.gae_lambda)
        targets["values"] = targets["advantages"] + values
        earned = trials.row_sums(episodes.env_rewards)
        return tuple(map(Moments.of, (targets["advantages"], targets["values"], earned)))

    def _told(
        self, times: np.ndarray, numbers: np.ndarray, episodes: int, privileged: np.ndarray
    ) -> np.ndarray:
        """For n steps, how far their episode and their trial have come, and what is privileged."""
        share = times / self.max_path_length
        progress = np.column_stack([share, (numbers + share) / episodes]).astype(np.float32)
        return np.hstack([4 * progress - 2, privileged])

    @torch.no_grad()
    def _values(self, *seen: np.ndarray) -> np.ndarray:
        policy = self.policy
        observations, *others = (policy.tensor(part)[None] for part in seen)
        standard = policy.values(policy.params, policy.normalized(observations), *others)
        return self.scale.mean + self.scale.std * standard[0].numpy().astype(float)

    def _rest(self, shard: Shard) -> np.ndarray:
        """[trials]: the value of what is left of each, from where the next batch will find it."""
        carry, trials = shard.sampler.carry, shard.latest.episodes.trials()
        parts = (carry[name][None] for name in ("observations", "actions", "rewards", "endings"))
        noise = self.policy.draw_noise(stream(0), len(carry["times"]), 1)
        _, infos, _ = self.policy.act(carry["states"][None], TimeStep(*parts), noise.swapaxes(0, 1))
        lasts = trials.row_bounds[1:] % shard.sampler.steps_per_env == 0  # each slot's
        privileged = self.privileged.of(trials)[1][lasts]
        episodes = shard.latest.episodes.trial_episodes
        told = self._told(carry["times"], carry["numbers"], episodes, privileged)
        rest = np.zeros(len(lasts))
        rest[lasts] = (
            self._values(carry["observations"], infos["memory"][0], told) * ~carry["begins"]
        )
        return rest

    def _standardize(self, shard: Shard, advantages: Moments, mean_steps: float) -> None:
        samples, targets = shard.latest, shard.latest.targets
        assert isinstance(samples, TrialSamples)
        samples.mean_steps = mean_steps
        targets["advantages"] = advantages.standardize(targets["advantages"])
        targets["values"] = (targets["values"] - self.scale.mean) / self.scale.std

    def start_from(self, other: Processor) -> bool:
        """The critic's weights came with the policy's, and these are its scales."""
        if not isinstance(other, TrialProcessor):
            return False
        if fits := other.policy.critic.shapes == self.policy.critic.shapes:
            self.load_state_dict(other.state_dict())
        return fits

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale.state_dict()} | self.privileged.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = Normalizer.from_state(state["scale"])
        self.privileged.load_state_dict(state)


def _is_cut(shard: Shard) -> bool:
    return bool(shard.latest.episodes.before)


@dataclass(kw_only=True)
class TrialStage(Stage):
    """Some trials end to end, as if they were one task. Every tensor is [1, steps, ...].

    Args:
        values: The critic's, standardised.
        memory: What the memory gives at each step, with its gradient.
        lengths: The steps in each trial, [trials].
    """

    values: Tensor
    memory: Tensor
    lengths: np.ndarray


@configurable
class RL2(WithClipping):
    """L = PPO's clipped loss + c ⟨(V − its λ-return)²⟩, through the memory of whole trials.

    Args:
        policy: A `RecurrentPolicy`.
        max_epochs: PPO's passes over the batch, unless `target_kl` stops them.
        value_weight: c, the weight of the critic's squared error, on standardised values.
    """

    adapts_by, cuts_trials = "memory", True
    policy_class: ClassVar[type[RecurrentPolicy]] = RecurrentPolicy
    processor_class = TrialProcessor
    # Rewards, values and advantages are always standardised.
    unused_keys = "scale_reward", "normalize_reward", "reward_alpha"
    defaults = {
        "max_steps": 3_000_000,
        "meta_batch_size": 64,
        "rollouts_per_meta_task": 1,
        "trial_episodes": 2,
        "normalize_obs": True,
        "normalization_scale": 1,
        "init_std": 0.6,
        "output_gain": 0.01,
        "hidden_nonlinearity": "relu",
        "lookahead": 0.5,
        "learning_rate": 2e-3,
        "final_rate_share": 0.31,
    }
    one_task = {"max_steps": 1_000_000, "trial_episodes": 1, "meta_batch_size": 32}
    long_episodes = LONG_EPISODES | {"trial_episodes": 1, "max_epochs": 3}
    logged_share = 0.125  # two passes over all of it would take a fifth of the update's time

    policy: Any
    _: KW_ONLY
    max_epochs: Count = 2
    num_minibatches: Count = 4
    max_grad_norm: Positive | None = 0.5
    value_weight: NonNegative = 0.5

    def __post_init__(self) -> None:
        if not isinstance(self.policy, self.policy_class):
            raise UserError(f"{type(self).__name__} needs a {self.policy_class.__name__}")
        if hasattr(self.policy, "belief") and not hasattr(self, "belief_loss"):
            raise UserError("only VariBAD trains the belief of a BeliefPolicy")
        super().__post_init__()

    def join(self, sampler: MAMLSampler, processor: Any, inner_steps: int) -> None:
        super().join(sampler, processor, inner_steps)
        if getattr(processor, "policy", None) is not self.policy:
            raise UserError(f"{type(self).__name__} needs a TrialProcessor of its policy")

    def iterate(self, workers: Workers, progress: float) -> Figures:
        timed = Stopwatch()
        with timed("Time-Sampling"):
            figures = workers.sample(TrialSamples)
        with timed("Time-SampleProc"):
            figures |= self.processor.process(workers)
        with timed("Time-Optimization"):
            figures |= self.update(workers, progress)
        return figures | timed.seconds

    def unroll(
        self, params: Tensor, samples: Sequence[Processed], items: np.ndarray, exact: bool
    ) -> list[Stage]:
        """Plays the memory through those trials again, this time with its gradient."""
        (trials,), policy = samples, self.policy
        if not isinstance(trials, TrialSamples):
            raise UserError("a policy with memory learns from trials: use TrialProcessor")
        batch = Batch.of(trials, items, policy.family, params.dtype)
        params, lengths = on_device(params[None]), trials.trials.lengths[items]
        inputs = policy.normalized(batch.observations)
        before = batch.targets["feedback"][0], lengths, on_device(trials.starts[items])
        memory = policy.replayed(params[0], inputs[0], *before)[None]
        seen = params[0], inputs, self.shown(memory, batch)
        values = policy.values(*seen, batch.targets["told"])
        extra: Any = {"values": values, "memory": memory, "lengths": lengths}
        return [TrialStage(params, policy.choose(*seen), batch, None, policy.shapes, **extra)]

    def shown(self, memory: Tensor, batch: Batch) -> Tensor:
        """What the actor and the critic read, [1, steps, recalled_size]."""
        return memory

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        (stage,) = stages
        assert isinstance(stage, TrialStage)
        errors = stage.values - stage.batch.targets["values"]
        return self.surrogate(stage) + self.value_weight * stage.mean(errors.square())

    @property
    def step_rule(self) -> StepRule:
        return self.passes(self.max_epochs)

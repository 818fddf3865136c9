"""GAIL: the reward is how well a step passes for the expert's."""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from meta_rl.data.dataset import Dataset
from meta_rl.data.env_facts import Env, played_space
from meta_rl.data.spaces import action_features
from meta_rl.learn.optim import Sums, Weights, value_and_gradient
from meta_rl.learn.processors import Relabeler, SampleProcessor
from meta_rl.methods.method import LearnedReward, Parts
from meta_rl.nets.network import MLP
from meta_rl.nets.normalizer import Normalizer
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Minibatch, Shard
from meta_rl.sim.wrappers import env_actions
from meta_rl.util import logger
from meta_rl.util.checks import Count, NonNegative, Positive, Sizes, checked
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Role, Values, configurable, documented
from meta_rl.util.seeding import next_seed, stream
from meta_rl.util.stats import Moments

MAX_LOGIT = 10.0
# From the logit of D = P(expert).
REWARDS: dict[str, Any] = {
    "positive": softplus,  # −log(1 − D)
    "logit": torch.clone,  # log D − log(1 − D)
    "negative": logsigmoid,  # log D
}


class Discriminator:
    """What workers need to tell the learner's steps from the expert's. It holds no weights."""

    def __init__(
        self, env: Any, expert: Dataset, sizes: Sizes, state_only: bool, penalty: float
    ) -> None:
        self.state_only, self.penalty = state_only, penalty
        self.action_space = played_space(env)
        self.normalizer = Normalizer(alpha=0)
        raw = self.inputs(*_steps(expert))
        self.normalizer.update(Moments.of(raw.numpy()))
        self.network = MLP((raw.shape[1], *sizes, 1))

    def inputs(self, observations: np.ndarray, actions: np.ndarray, after: np.ndarray) -> Tensor:
        """[steps, inputs]: state and action, or else the state that the action led to."""
        states = (after if self.state_only else observations).reshape(len(actions), -1)
        features = [] if self.state_only else [action_features(self.action_space, actions)]
        raw = np.hstack([states, *features])
        return self.normalizer(torch.tensor(raw, dtype=torch.get_default_dtype()))

    def loss(self, params: Tensor, inputs: Tensor, sign: int) -> Tensor:
        """Σ cross-entropy + penalty · ‖∇ₓ logit‖², for the expert (sign 1) or the learner (−1)."""
        logits = self.network(params, inputs.requires_grad_(self.penalty > 0))
        loss = softplus(-sign * logits).sum()
        if not self.penalty:
            return loss
        (slope,) = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
        return loss + self.penalty * slope.square().sum()


@documented
class GAILProcessor(Relabeler):
    """Trains the discriminator on each batch, replaces the rewards, then runs `processor`.

    With `absorbing`, a fall leads to a state that is never left and is rewarded like any other, so
    the sign of the reward no longer pays for surviving, or for falling.

    Args:
        env: The env, as the sampler has it.
        dataset: The expert's steps.
        state_only: Whether to judge the state that a step led to, without its action.
        imitation_reward: The reward, from D = P(expert): −log(1 − D), log D − log(1 − D) or log D.
        absorbing: Whether to reward the state after a fall, so that surviving is not paid for.
        discriminator_sizes: The widths of the discriminator's hidden layers.
        discriminator_learning_rate: The rate of its Adam.
        discriminator_minibatches: Its Adam steps on each batch.
        gradient_penalty: The weight of ‖∇ₓ logit‖² in its loss.
    """

    columns = ("AverageImitationReward", "LossDiscriminator")

    @checked
    def __init__(
        self,
        processor: SampleProcessor,
        env: Any,
        dataset: Dataset,
        *,
        state_only: bool = False,
        imitation_reward: Literal["positive", "logit", "negative"] = "positive",
        absorbing: bool = True,
        discriminator_sizes: Sizes = (64, 64),
        discriminator_learning_rate: Positive = 1e-3,
        discriminator_minibatches: Count = 16,
        gradient_penalty: NonNegative = 0.05,
    ) -> None:
        super().__init__(processor)
        if absorbing and processor.discount == 1:
            raise UserError("absorbing needs a discount below 1")
        self.env, dataset = env, dataset.fitted_to(env)
        self.discriminator = judge = Discriminator(
            env, dataset, discriminator_sizes, state_only, gradient_penalty
        )
        steps = judge.inputs(*_steps(dataset))
        self.expert = steps[dataset.has_next] if state_only else steps  # [steps, inputs]
        if not len(self.expert):
            raise UserError("state_only needs the expert's next observations, and there are none")
        self.expert_falls = dataset.terminals.mean()  # per step
        self.reward, self.absorbing = imitation_reward, absorbing
        self.minibatches, self.seed = discriminator_minibatches, next_seed("discriminator")
        self.weights = Weights(
            judge.network.initial(stream(self.seed)), discriminator_learning_rate
        )

    def process(self, workers: Workers) -> logger.Figures:
        env = None if workers.shards[0].sampler else self.env  # a shard has its own
        steps, falls = workers.sum(_prepare, self.discriminator, env)
        loss, after_fall = self._train(workers), self._after_fall(falls / steps)
        figures = workers.sum(_relabel, self.weights.params, self.reward, after_fall)
        figures |= self.processor.process(workers)
        del figures["AverageDiscountedReturn"]  # returns in the log are always the env's own
        return figures | {"LossDiscriminator": loss}

    def _train(self, workers: Workers) -> float:
        """One pass over the batch, against as many of the expert's steps. Returns the mean loss."""
        key = self.seed, self.weights.adam.steps
        rng = stream(*key, "expert")

        def sums(params: Tensor, minibatch: Minibatch) -> Sums:
            count, (loss, gradient) = workers.sum(_learner_gradient, params, minibatch)
            expert = self.expert[rng.integers(len(self.expert), size=count)]
            other, pull = value_and_gradient(self.discriminator.loss, params, expert, 1)
            return count, loss + other, gradient + pull

        return self.weights.fit(workers.epochs(key, 1, self.minibatches), sums)

    def _after_fall(self, learner_falls: float) -> float:
        """Σ_{j ≥ 1} γʲ r(absorbing state). The best logit there is known: the ratio of falls."""
        if not self.absorbing or not learner_falls:
            return 0.0
        logit = torch.tensor(self.expert_falls / learner_falls).log().clamp(-MAX_LOGIT, MAX_LOGIT)
        discount = self.processor.discount
        return float(REWARDS[self.reward](logit)) * discount / (1 - discount)

    def state_dict(self) -> dict[str, Any]:
        own = {"discriminator": self.weights.state_dict(), "seed": self.seed}
        own |= {} if self.discriminator.normalizer.floor else {"floor": 0.0}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.seed = state["seed"]
        self.discriminator.normalizer.floor = state.get("floor", Normalizer.floor)
        self.weights.load_state_dict(state["discriminator"])


@configurable
class GAIL(LearnedReward):
    """`method=gail`

    Args:
        expert: A dataset, or a run folder to record ten episodes from.
    """

    other_classes = (GAILProcessor,)

    expert: Annotated[str | None, Role.DATASET, Role.START] = None

    @classmethod
    def parts(cls, env: Env, values: Values, parts: Parts) -> Parts:
        if values.get("expert") is None:
            raise UserError("GAIL needs expert=PATH: a dataset or a run folder")
        if values.get("history"):
            raise UserError("an expert's dataset has no history, so GAIL takes none")
        others = [*parts.others, ("reward", cls), ("processor", GAILProcessor)]
        unused = [*parts.unused, "scale_reward", "normalize_reward", "reward_alpha"]
        return parts._replace(others=others, unused=unused)


class _Judged(NamedTuple):
    judge: Discriminator
    inputs: Tensor


def _steps(dataset: Dataset) -> tuple[np.ndarray, ...]:
    return dataset.observations, dataset.actions, dataset.next_observations


def _prepare(shard: Shard, judge: Discriminator, env: Any) -> tuple[int, int]:
    episodes, env = shard.latest.episodes, env or shard.sampler.env
    after = episodes.shifted(episodes.observations, episodes.last_observations)
    actions = env_actions(env, episodes.actions)  # what the body did, as in the expert's data
    shard.keep(_Judged(judge, judge.inputs(episodes.observations, actions, after)))
    return len(actions), int(episodes.fell.sum())


def _learner_gradient(shard: Shard, params: Tensor, minibatch: Minibatch) -> Any:
    judge, inputs = shard.kept(_Judged)
    return shard.sum_chunks(
        lambda steps: (len(steps), value_and_gradient(judge.loss, params, inputs[steps], -1)),
        minibatch,
    )


@torch.no_grad()
def _relabel(shard: Shard, params: Tensor, reward: str, after_fall: float) -> logger.Figures:
    (judge, inputs), samples = shard.kept(_Judged), shard.latest
    logits = judge.network(params, inputs)[:, 0].clamp(-MAX_LOGIT, MAX_LOGIT)
    rewards = REWARDS[reward](logits).numpy().astype(float)
    figures = {"AverageImitationReward": Moments.of(rewards)}
    rewards[samples.episodes.last_steps[samples.episodes.fell]] += after_fall
    samples.episodes = dataclasses.replace(samples.episodes, rewards=rewards)
    return figures

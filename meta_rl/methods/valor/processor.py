"""The decoder, and the advantages that its guesses give."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meta_rl.data.env_facts import space_sizes
from meta_rl.data.episodes import Episodes
from meta_rl.learn.optim import Sums, Weights, value_and_gradient
from meta_rl.learn.processors import Relabeler, SampleProcessor
from meta_rl.methods.valor.contexts import WithContexts
from meta_rl.nets.normalizer import Normalizer
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util import logger
from meta_rl.util.checks import Count, Fraction, NonNegative, Positive, Width, checked
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Role, documented
from meta_rl.util.seeding import next_seed, stream
from meta_rl.util.stats import Moments

INTERVALS = 10  # the decoder sees the differences of 11 evenly spaced states


class Decoder:
    """A bidirectional LSTM, and a linear map from its mean output to a logit for each context."""

    def __init__(self, state_dim: int, width: int, max_contexts: int) -> None:
        self.state_dim, self.width = state_dim, width
        gates = 4 * width
        one_way = [(gates, state_dim), (gates, width), (gates,), (gates,)]
        self.shapes = [*one_way, *one_way, (2 * width, max_contexts), (max_contexts,)]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.normalizer = Normalizer(alpha=0.05)

    def initial(self, rng: np.random.Generator) -> Tensor:
        params = rng.uniform(-1, 1, sum(self.sizes)) / math.sqrt(self.width)
        return torch.as_tensor(params, dtype=torch.get_default_dtype())

    def read(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Each episode's state differences [rows, INTERVALS, state], and its context [rows]."""
        times = np.arange(INTERVALS + 1) * episodes.lengths[:, None] // INTERVALS
        states = episodes.observations[episodes.row_bounds[:-1, None] + times[:, :-1]]
        states = np.concatenate([states, episodes.last_observations[:, None]], 1)
        contexts = episodes.last_observations[:, self.state_dim :].argmax(1)
        return np.diff(states[..., : self.state_dim], axis=1), contexts

    def __call__(self, params: Tensor, differences: np.ndarray, num_contexts: int) -> Tensor:
        """log P(context | episode), [rows, num_contexts]"""
        parts = zip(params.split(self.sizes), self.shapes, strict=True)
        *lstm, kernel, bias = (part.view(shape) for part, shape in parts)
        inputs = self.normalizer(torch.tensor(differences, dtype=params.dtype))
        zeros = inputs.new_zeros(2, len(inputs), self.width)
        options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "train": True}
        outputs, _, _ = torch.lstm(  # type: ignore[call-overload]
            inputs, (zeros, zeros), lstm, **options, bidirectional=True, batch_first=True
        )
        return (outputs.mean(1) @ kernel + bias)[:, :num_contexts].log_softmax(-1)


@documented
class VALORProcessor(Relabeler):
    """Advantage = k · (the env's, from `processor`) + standardised log P(true context | episode).

    Each batch is scored before the decoder trains on it. Once the true context's mean probability
    reaches `curriculum_threshold`, n contexts become min(⌊1.5 n + 1⌋, max_contexts).

    Args:
        env: The env, with `WithContexts` among its wrappers.
        k: The weight of the env's own advantage.
        initial_contexts: The number of contexts at which the curriculum starts.
        curriculum_threshold: The true context's mean probability at which that number grows.
        decoder_size: The decoder's LSTM cells in each direction.
        decoder_learning_rate: The rate of its Adam.
        decoder_steps: Its Adam steps on each batch.
    """

    columns = ("DecoderAccuracy", "DecoderProbability", "NumContexts")

    @checked
    def __init__(
        self,
        processor: SampleProcessor,
        env: Any,
        *,
        k: NonNegative = 0.0,
        initial_contexts: Annotated[Count, Role.START] = 2,
        curriculum_threshold: Fraction = 0.86,
        decoder_size: Width = 32,
        decoder_learning_rate: Positive = 3e-3,
        decoder_steps: Count = 10,
    ) -> None:
        super().__init__(processor)
        while not isinstance(env, WithContexts):
            if not hasattr(env, "env"):
                raise UserError("VALOR needs an env that is wrapped in WithContexts")
            env = env.env
        self.env, env.num_contexts = env, min(initial_contexts, env.max_contexts)
        self.k, self.threshold, self.steps = k, curriculum_threshold, decoder_steps
        self.decoder = Decoder(space_sizes(env.env)[0], decoder_size, env.max_contexts)
        params = self.decoder.initial(stream(next_seed("decoder")))
        self.weights = Weights(params, decoder_learning_rate)

    def process(self, workers: Workers) -> logger.Figures:
        if any(workers.map(_is_cut)):
            raise UserError("VALOR learns from whole episodes: set steps_per_env=null")
        count = self.env.num_contexts
        figures = self.processor.process(workers) if self.k else {}
        scores, differences, own = workers.sum(_score, self.decoder, self.weights.params, count)
        workers.map(_add_scores, scores, self.k)
        self.decoder.normalizer.update(differences)
        self.weights.fit(
            range(self.steps), lambda params, _: workers.sum(_gradient, self.decoder, params, count)
        )
        if own["DecoderProbability"].mean >= self.threshold:
            self.env.num_contexts = min(int(1.5 * count + 1), self.env.max_contexts)
        return figures | own | {"NumContexts": count}

    @torch.no_grad()
    def decode(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """The decoder's guess at each episode's context, and the true one: both [rows]."""
        differences, contexts = self.decoder.read(episodes)
        log_probs = self.decoder(self.weights.params, differences, self.env.num_contexts)
        return log_probs.argmax(1).numpy(), contexts

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "decoder": self.weights.state_dict(),
            "differences": self.decoder.normalizer.state_dict(),
            "num_contexts": self.env.num_contexts,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.weights.load_state_dict(state["decoder"])
        self.decoder.normalizer = Normalizer.from_state(state["differences"])
        self.env.num_contexts = state["num_contexts"]


class _Read(NamedTuple):
    differences: np.ndarray
    contexts: np.ndarray


@torch.no_grad()
def _score(shard: Shard, decoder: Decoder, params: Tensor, count: int) -> tuple[Any, ...]:
    samples = shard.latest
    differences, contexts = decoder.read(samples.episodes)
    shard.keep(_Read(differences, contexts))
    log_probs = decoder(params, differences, count).numpy().astype(float)
    true = log_probs[np.arange(len(contexts)), contexts]
    samples.targets["scores"] = true.repeat(samples.episodes.lengths)
    figures = {
        "DecoderAccuracy": Moments.of(log_probs.argmax(1) == contexts),
        "DecoderProbability": Moments.of(np.exp(true)),
    }
    steps = differences.reshape(-1, decoder.state_dim)
    return Moments.of(samples.targets["scores"]), Moments.of(steps), figures


def _add_scores(shard: Shard, scores: Moments, k: float) -> None:
    targets = shard.latest.targets
    targets["advantages"] = scores.standardize(targets["scores"]) + k * targets.get("advantages", 0)


def _gradient(shard: Shard, decoder: Decoder, params: Tensor, count: int) -> Sums:
    differences, contexts = shard.kept(_Read)

    def loss(params: Tensor) -> Tensor:
        return -decoder(params, differences, count)[np.arange(len(contexts)), contexts].sum()

    return len(contexts), *value_and_gradient(loss, params)


def _is_cut(shard: Shard) -> bool:
    return not shard.latest.episodes.whole.all()

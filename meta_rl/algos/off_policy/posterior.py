"""PEARL's policy. It acts on a guess z of its task, drawn anew for each episode."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from meta_rl.algos.off_policy.squashed import SquashedPolicy
from meta_rl.data.episodes import Arrays, Episodes
from meta_rl.policies.actor import TimeStep
from meta_rl.policies.distributions import Gaussian
from meta_rl.policies.mlp import MLP, Nonlinearity
from meta_rl.policies.modules import NetworkSource
from meta_rl.support.checks import Count, Positive, Sizes, Width, checked, passed_on
from meta_rl.support.docstrings import documented
from meta_rl.support.errors import UserError


class Evidence(NamedTuple):
    """All that each slot knows of its task. Both are [tasks, slots, ...]."""

    sums: Tensor  # of the steps' factors
    episodes: Tensor  # [..., 1]: how many have ended


class Guess(NamedTuple):
    """A slot's state in the middle of a trial."""

    evidence: Evidence
    z: Tensor
    inputs: Tensor  # the normalised observation at which its last step began


def posterior(sums: Tensor) -> Gaussian:
    """The product of Gaussians, from [..., 2 × belief_size]: Σ 1/σᵢ², and then Σ μᵢ/σᵢ²."""
    precision, weighted = sums.chunk(2, -1)
    return Gaussian(weighted / precision, -0.5 * precision.log())


@documented
class PosteriorPolicy(SquashedPolicy):
    """An encoder turns each step into a Gaussian over z, and the belief is their product.

    The actor reads z after each observation.

    Args:
        belief_size: The length of z, which stands for the task.
        encoder_sizes: The widths of the hidden layers of PEARL's encoder.
        encode_motion: Whether the encoder reads s′ − s beside (s, a, r). It must, if the tasks
            differ in their dynamics.
        prior_episodes: How many of a trial's episodes draw z from N(0, I), before the belief is
            used.
    """

    @checked
    def __init__(
        self,
        obs_dim: Count,
        action_space: Any,
        name: str = "policy",
        *,
        hidden_sizes: Sizes = (32, 32),
        hidden_nonlinearity: Nonlinearity = "tanh",
        output_gain: Positive = 1.0,
        network: NetworkSource | None = None,
        network_args: dict[str, Any] | None = None,
        meta_batch_size: Count | None = None,
        belief_size: Width = 5,
        encoder_sizes: Sizes = (64, 64),
        encode_motion: bool = True,
        prior_episodes: Count = 1,
    ) -> None:
        own = "belief_size", "encoder_sizes", "encode_motion", "prior_episodes"
        self.memory_outputs = self.belief_size = belief_size
        self.encode_motion, self.prior_episodes = encode_motion, prior_episodes
        super().__init__(**passed_on(locals(), "own", *own))
        inputs = obs_dim * (1 + encode_motion) + self.action_dim + 1
        self.encoder = MLP((inputs, *encoder_sizes, 2 * belief_size), "relu")
        self.add_network("encoder", self.encoder, output_gain=0.1)
        self.evidence: Evidence | None = None  # where trials begin, once it was shown episodes

    def context(
        self, inputs: Tensor, actions: Tensor, rewards: Tensor, following: Tensor, ended: Tensor
    ) -> Tensor:
        """Steps as the encoder reads them, [..., features].

        Args:
            inputs: The normalised observations at which they began, [..., obs].
            actions: In ±1, [..., action].
            rewards: The env's own, [..., 1].
            following: The normalised observations after them, [..., obs].
            ended: [..., 1], 1 for an episode's last step. An actor never sees where that led, so
                it counts as no motion.
        """
        earned = self.reward_normalizer(rewards) if self.reward_normalizer else rewards
        motion = [(following - inputs) * (1 - ended)] if self.encode_motion else []
        return torch.cat([inputs, actions, earned, *motion], -1)

    def factors(self, params: Tensor, context: Tensor) -> Tensor:
        """[..., 2 × belief_size]: 1/σᵢ² and μᵢ/σᵢ² of each step, under the policy's [params]."""
        outputs = self.encoder(params[self.network.size :], context.flatten(0, -2))
        mean, spread = outputs.unflatten(0, context.shape[:-1]).chunk(2, -1)
        precision = softplus(spread).clamp(min=1e-7).reciprocal()
        return torch.cat([precision, mean * precision], -1)

    def belief(self, evidence: Evidence) -> Gaussian:
        """[tasks, slots, belief_size]: what z is drawn from, which is N(0, I) at first."""
        informed = evidence.episodes >= self.prior_episodes
        return Gaussian(*(torch.where(informed, part, 0) for part in posterior(evidence.sums)))

    def distribution(self, params: Tensor, observations: Tensor) -> Gaussian:
        raise UserError(
            "this policy infers its task, so one observation does not decide its action: "
            "play it with a sampler, or with the agent that load_policy gives"
        )

    # Acting

    def draw_noise(self, rng: np.random.Generator, slots: int, steps: int) -> np.ndarray:
        """An action's, and then z's, which counts only at an episode's first step."""
        return Gaussian.draw_noise(rng, (slots, steps, self.action_dim + self.belief_size))

    def begin(self, tasks: int, slots: int) -> Guess:
        def zeros(size: int) -> Tensor:
            return self.params.new_zeros(tasks, slots, size)

        evidence = Evidence(zeros(2 * self.belief_size), zeros(1))
        if self.evidence is not None:
            evidence = Evidence(*(self.for_slots(part, tasks, slots) for part in self.evidence))
        return Guess(evidence, zeros(self.belief_size), zeros(self.obs_dim))

    @torch.no_grad()
    def respond(
        self, state: Guess, step: TimeStep, noise: np.ndarray
    ) -> tuple[np.ndarray, Arrays, Guess]:
        inputs, evidence = self.normalized(self.tensor(step.observations)), state.evidence
        own_noise, z_noise = self.tensor(noise).split([self.action_dim, self.belief_size], -1)
        if step.actions is None:
            z = self.belief(evidence).sample(z_noise)
        else:
            rewards, ended = (self.tensor(v[..., None]) for v in (step.rewards, step.endings > 0))
            last = state.inputs, self.tensor(self.unit(step.actions)), rewards, inputs, ended
            sums = evidence.sums + self.factors(self.params, self.context(*last))
            evidence, z = Evidence(sums, evidence.episodes + ended), state.z
            if step.endings.any():
                z = torch.where(ended > 0, self.belief(evidence).sample(z_noise), z)
        seen = torch.cat([inputs, z], -1).flatten(0, 1)[None]
        found = Gaussian(*(p.view(own_noise.shape) for p in self.head(self.params[None], seen)))
        infos = {key: value.numpy() for key, value in found._asdict().items()} | {"z": z.numpy()}
        return self.bounded(found.sample(own_noise)).numpy(), infos, Guess(evidence, z, inputs)

    # Adapting

    @torch.no_grad()
    def remember(self, episodes: Episodes) -> None:
        trials = episodes.trials()
        grid = len(trials), int(trials.rows_per_task[0])
        inputs = self.normalized(self.tensor(episodes.observations))
        ended = episodes.shifted(np.zeros(len(inputs)), 1)
        taken = self.unit(episodes.actions), episodes.env_rewards[:, None], ended[:, None]
        actions, rewards, last = map(self.tensor, taken)
        context = self.context(inputs, actions, rewards, inputs.roll(-1, 0), last)
        sums = self.tensor(trials.row_sums(self.factors(self.params, context).numpy()))
        before = self.begin(*grid).evidence
        self.evidence = Evidence(
            before.sums + sums.unflatten(0, grid), before.episodes + episodes.trial_episodes
        )

    def switch_to_pre_update(self) -> None:
        self.evidence = None

    def of_task(self, task: int) -> Self:
        one = copy.deepcopy(self)
        if self.evidence is not None:  # that of the task's first slot
            one.evidence = Evidence(*(part[None, task, :1] for part in self.evidence))
        return one

    def state_dict(self) -> dict[str, Any]:
        known = {} if self.evidence is None else {"evidence": [p.numpy() for p in self.evidence]}
        return super().state_dict() | known

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        known = state.get("evidence")
        self.evidence = None if known is None else Evidence(*map(torch.tensor, known))

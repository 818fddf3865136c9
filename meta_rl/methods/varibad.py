"""VariBAD (Zintgraf et al., 2020): RL², with a memory that a decoder trains to hold a belief."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from meta_rl.learn.objective import Objective
from meta_rl.learn.stage import Batch, Stage
from meta_rl.methods.rl2 import RL2, TrialStage
from meta_rl.nets.conditioning import Conditioning
from meta_rl.nets.distributions import Gaussian
from meta_rl.nets.network import MLP
from meta_rl.nets.recurrent import RecurrentPolicy
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util.checks import Count, NonNegative, Sizes, Width
from meta_rl.util.keys import Role, configurable
from meta_rl.util.runtime import on_device
from meta_rl.util.seeding import stream


@configurable
class BeliefPolicy(RecurrentPolicy):
    """A layer on the memory gives a Gaussian belief q, and the actor and critic read μ and log σ.

    Args:
        belief_size: The length of z, which stands for the task.
        decode: What the decoder predicts from z: each step's reward from (s, a, s′); its next
            state from (s, a); `both` of those from (s, a); or for `goals` its reward from s′ alone.
            A config takes `both` where the task changes how the env moves.
        decoder_sizes: The widths of the hidden layers of VariBAD's decoder.
        conditioning: [How](methods/identify.md#conditioning) the belief enters the actor.
    """

    _: KW_ONLY
    conditioning: Annotated[Conditioning, Role.START] = "concatenate"
    belief_size: Width = 5
    decode: Literal["rewards", "states", "both", "goals"] = "rewards"
    decoder_sizes: Sizes = (64, 32)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.belief = MLP((self.memory_size, 2 * self.belief_size))
        self.add_part("belief", self.belief)
        step = torch.zeros(1, self.feedback_size), torch.zeros(1, self.obs_dim)
        given, wanted = (part.shape[1] for part in self.transitions(*step))
        self.decoder = MLP((self.belief_size + given, *self.decoder_sizes, wanted), "relu")
        self.add_part("decoder", self.decoder)

    @property
    def recalled_size(self) -> int:
        return 2 * self.belief_size

    def unroll(
        self, params: Tensor, inputs: Tensor, feedback: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs, state = super().unroll(params, inputs, feedback, state)
        beliefs = self.belief(params[self.places["belief"]], outputs.flatten(0, 1))
        return beliefs.unflatten(0, outputs.shape[:2]), state

    def transitions(self, feedback: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        """What the decoder is given beside z, and what it should predict.

        Args:
            feedback: Some steps as the memory reads them, [steps, feedback_size].
            following: The observation after each, [steps, obs].
        """
        after, taken, rewards = self.normalized(following), feedback[:, :-2], feedback[:, -2:-1]
        if self.decode in ("states", "both"):
            motion = after - taken[:, : self.obs_dim]
            return taken, torch.cat([motion, rewards], -1) if self.decode == "both" else motion
        return after if self.decode == "goals" else torch.cat([taken, after], -1), rewards

    def predict(self, params: Tensor, z: Tensor, given: Tensor) -> Tensor:
        """z [n, belief_size] and what `transitions` gives [n, ...] -> [n, outcome]"""
        return self.decoder(params[self.places["decoder"]], torch.cat([z, given], -1))


@configurable
class VariBAD(RL2):
    """RL²'s loss, which stops at the belief, plus for each trial of T steps

    Σₜ [Σⱼ ‖decoder(zₜ, step j) − its outcome‖² + β KL(qₜ ‖ qₜ₋₁)] / T²

    Here zₜ ~ qₜ, and q₋₁ = N(0, I). Each belief has to explain the whole trial, its future too.

    Args:
        policy: A `BeliefPolicy`.
        belief_kl_weight: β, the price of changing the belief.
        decoded_steps: On how many steps j each belief is decoded, spread evenly over its trial.
            They estimate the sum over all of them.
    """

    policy_class = BeliefPolicy
    hidden_physics = {"decode": "both"}

    _: KW_ONLY
    belief_kl_weight: NonNegative = 0.1
    decoded_steps: Annotated[Count, Field(le=256)] = 4

    def shown(self, memory: Tensor, batch: Batch) -> Tensor:
        """The beliefs that it acted on, so that PPO's gradient stops short of the memory."""
        return batch.targets["beliefs"]

    def objective(self, workers: Workers) -> Objective:
        workers.map(_add_targets, (self.seed, "beliefs", self.itr), self.policy.belief_size)
        return super().objective(workers)

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        assert isinstance(stages[0], TrialStage)
        return super().outer_loss(stages) + self.belief_loss(stages[0])

    def belief_loss(self, stage: TrialStage) -> Tensor:
        """[1]: the sum over the stage's trials, with the batch's mean length for the T in T²."""
        batch, count = stage.batch, self.decoded_steps
        targets = {name: values[0] for name, values in batch.targets.items()}
        firsts, lengths = (
            on_device(torch.as_tensor(np.repeat(values, stage.lengths)))
            for values in (np.cumsum(stage.lengths) - stage.lengths, stage.lengths)
        )
        goes_on = on_device(torch.arange(len(firsts))) != firsts
        beliefs = stage.memory[0]
        earlier = torch.where(goes_on[:, None], beliefs.roll(1, 0), targets["priors"])
        belief = Gaussian(*beliefs.chunk(2, -1))
        kl = belief.kl(Gaussian(*earlier.chunk(2, -1)))

        offsets = (targets["offsets"] * lengths).long().minimum(lengths - 1)[:, None]
        spaced = lengths[:, None] * on_device(torch.arange(count))
        steps = (firsts[:, None] + (offsets + spaced) // count).ravel()  # j, [steps × count]
        given, wanted = self.policy.transitions(targets["feedback"], targets["next_observations"])
        z = belief.sample(targets["noise"])[:, None].expand(-1, count, -1).flatten(0, 1)
        errors = self.policy.predict(stage.params[0], z, given[steps]) - wanted[steps]
        decoding = lengths * errors.square().sum(-1).view(-1, count).mean(-1)
        return stage.mean((decoding + self.belief_kl_weight * kl) * batch.weights)


def _add_targets(shard: Shard, key: tuple[Any, ...], belief_size: int) -> None:
    """The decoder's chance is drawn for each task, so that it does not depend on the workers."""
    episodes, targets = shard.latest.episodes, shard.latest.targets
    targets["beliefs"] = episodes.agent_infos["memory"]
    # A trial follows N(0, I). One that was cut is held to the belief that it went on with.
    resumes = episodes.before.get("resumes", np.zeros(len(episodes.lengths), bool))
    targets["priors"] = targets["beliefs"] * resumes.repeat(episodes.lengths)[:, None]
    targets["next_observations"] = episodes.shifted(
        episodes.observations, episodes.last_observations
    )
    first, noise, offsets = shard.sampler.first_task if shard.sampler else 0, [], []
    for task, steps in enumerate(np.diff(episodes.task_bounds), first):
        rng = stream(*key, task)
        noise.append(Gaussian.draw_noise(rng, (steps, belief_size)))
        offsets.append(rng.random(steps))
    targets["noise"], targets["offsets"] = np.concatenate(noise), np.concatenate(offsets)

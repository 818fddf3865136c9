"""PEARL (Rakelly et al., 2019): SAC on many tasks, each of which an encoder sums up as z."""

from dataclasses import KW_ONLY
from typing import Annotated, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from meta_rl.data.env_facts import env_name, has_tasks
from meta_rl.data.episodes import Arrays
from meta_rl.learn.critic import Transitions
from meta_rl.methods.sac.method import SAC, Draw
from meta_rl.methods.sac.policy import SquashedPolicy
from meta_rl.methods.sac.replay import ReplayProcessor
from meta_rl.nets.distributions import Distribution, Gaussian
from meta_rl.nets.informed import RewardKey
from meta_rl.nets.network import MLP
from meta_rl.nets.stateful import Advanced, Seen, StatefulPolicy
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.util.checks import Count, NonNegative, Sizes, Width
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Role, configurable


def posterior(sums: Tensor) -> Gaussian:
    """The product of Gaussians, from [..., 2 × belief_size]: Σ 1/σᵢ², and then Σ μᵢ/σᵢ²."""
    precision, weighted = sums.chunk(2, -1)
    return Gaussian(weighted / precision, -0.5 * precision.log())


@configurable
class PosteriorPolicy(RewardKey, SquashedPolicy, StatefulPolicy):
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

    _: KW_ONLY
    belief_size: Width = 5
    encoder_sizes: Sizes = (64, 64)
    encode_motion: bool = True
    prior_episodes: Annotated[Count, Role.PLAY] = 1

    def __post_init__(self) -> None:
        self.extra_inputs = self.belief_size
        super().__post_init__()
        inputs = self.obs_dim * (1 + self.encode_motion) + self.action_dim + 1
        self.encoder = MLP((inputs, *self.encoder_sizes, 2 * self.belief_size), "relu")
        self.add_network("encoder", self.encoder, output_gain=0.1)

    @property
    def state_parts(self) -> list[int]:
        """The sums of the factors, the episodes that have ended, z, and the last observation."""
        return [2 * self.belief_size, 1, self.belief_size, self.obs_dim]

    @property
    def state_size(self) -> int:  # type: ignore[override]
        return sum(self.state_parts)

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
        earned = earned if self.sees_reward else torch.zeros_like(earned)
        motion = [(following - inputs) * (1 - ended)] if self.encode_motion else []
        return torch.cat([inputs, actions, earned, *motion], -1)

    def factors(self, params: Tensor, context: Tensor) -> Tensor:
        """[..., 2 × belief_size]: 1/σᵢ² and μᵢ/σᵢ² of each step, under the policy's [params]."""
        outputs = self.encoder(params[self.network.size :], context.flatten(0, -2))
        mean, spread = outputs.unflatten(0, context.shape[:-1]).chunk(2, -1)
        precision = softplus(spread).clamp(min=1e-7).reciprocal()
        return torch.cat([precision, mean * precision], -1)

    def belief(self, sums: Tensor, episodes: Tensor) -> Gaussian:
        """[..., belief_size]: what z is drawn from, which is N(0, I) at first."""
        informed = episodes >= self.prior_episodes
        return Gaussian(*(torch.where(informed, part, 0) for part in posterior(sums)))

    def draw_noise(self, rng: np.random.Generator, slots: int, steps: int) -> np.ndarray:
        """An action's, and then z's, which counts only at an episode's first step."""
        return Gaussian.draw_noise(rng, (slots, steps, self.action_dim + self.belief_size))

    def sample(self, distribution: Distribution, noise: np.ndarray) -> tuple[np.ndarray, Arrays]:
        return super().sample(distribution, noise[..., : self.action_dim])

    def advance(self, params: Tensor, state: Tensor, seen: Seen) -> Advanced:
        sums, episodes, z, earlier = state.split(self.state_parts, -1)
        inputs, ended = self.normalized(seen.observations), seen.ended * seen.taken
        centre, reach = (state.new_tensor(each) for each in (self.centre, self.reach))
        taken = ((seen.actions - centre) / reach).clamp(-1, 1)
        last = self.context(earlier, taken, seen.rewards, inputs, ended)
        sums, episodes = sums + seen.taken * self.factors(params, last), episodes + ended
        drawn = self.belief(sums, episodes).sample(seen.noise[:, self.action_dim :])
        z = torch.where(seen.taken > ended, z, drawn)
        found = self.head(params[None], torch.cat([inputs, z], -1)[None])
        return found, {"z": z}, torch.cat([sums, episodes, z, inputs], -1)


MAX_ROWS = 2**20  # in one update


@configurable
class PEARL(SAC):
    """SAC's losses on (s, z) with z ~ q(z | context), plus β KL(q ‖ N(0, I)), averaged over tasks.

    The encoder learns from L_Q and the KL alone. A context comes from its task's latest visit.

    Args:
        policy: A `PosteriorPolicy`.
        tasks_per_update: How many tasks each update draws, with replacement.
        context_steps: The steps in each one's context. They are evenly spaced, and repeat if there
            are fewer.
        context_episodes: From how many of a trial's first episodes. None is all but the last,
            which is what a test gives the encoder.
        belief_kl_weight: β, the price of what z says.
    """

    adapts_by = "memory"  # a visit to a task is a trial
    policy_class: ClassVar[type[PosteriorPolicy]] = PosteriorPolicy
    unused_keys = "normalization_scale", "steps_per_env"
    defaults = {
        "max_steps": 500_000,
        "train_tasks": 100,
        "meta_batch_size": 5,
        "trial_episodes": 3,
        "replay_size": 10_000,
        "normalize_reward": True,
        "tasks_per_update": 16,
        "batch_size": 16,
        "context_steps": 16,
        "updates_per_step": 0.3,
        "final_rate_share": 0.37,
        "encode_motion": False,
        "belief_size": 3,
        "belief_kl_weight": 0.03,
        "target_entropy": -0.3,  # with less, or with a shorter view, a body settles for a slow gait
        "init_temperature": 0.05,
    }
    hidden_physics = {"encode_motion": True, "belief_size": 8, "belief_kl_weight": 0.003}
    # With no gait to find, the work is in telling many tasks apart.
    quick_rewards = {
        "train_tasks": 400,
        "meta_batch_size": 10,
        "hidden_sizes": (64, 64),
        "tasks_per_update": 32,
        "batch_size": 8,
        "context_steps": 20,
        "learning_rate": 3e-3,
        "final_rate_share": 0.19,
        "discount": 0.9,
        "belief_size": 16,
        "belief_kl_weight": 5e-4,
        "target_entropy": -2,
    }

    policy: PosteriorPolicy
    _: KW_ONLY
    tasks_per_update: Width = 16
    context_steps: Width = 20
    context_episodes: Count | None = None
    belief_kl_weight: NonNegative = 0.002

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rows_per_update > MAX_ROWS:
            raise UserError(
                f"an update on {self.rows_per_update:,} steps is too large: the limit is "
                f"{MAX_ROWS:,} for tasks_per_update × (batch_size + context_steps)"
            )

    @property
    def rows_per_update(self) -> int:
        return self.tasks_per_update * (self.batch_size + self.context_steps)

    def draw(
        self, source: ReplayProcessor, rng: np.random.Generator, updates: int, reward_scale: float
    ) -> Draw:
        tasks = rng.choice(np.flatnonzero(source.recent), (updates, self.tasks_per_update))
        context = source.draw(rng, tasks, self.context_steps, recent=True)
        noise = Gaussian.draw_noise(rng, (*tasks.shape, self.policy.belief_size))
        own = {"context": self.policy.context(*context[:-1]), "z_noise": self.policy.tensor(noise)}
        return self.with_noise(source.draw(rng, tasks, self.batch_size), rng, reward_scale) | own

    def losses(self, meta_params: Tensor, targets: Tensor, draw: Draw) -> dict[str, Tensor]:
        params, critics, log_temperature = self.split(meta_params)
        belief = posterior(self.policy.factors(params, draw["context"]).sum(1))
        z = belief.sample(draw["z_noise"])[:, None].expand(-1, self.batch_size, -1).flatten(0, 1)
        batch = Transitions(*(draw[name] for name in Transitions._fields))._replace(
            states=torch.cat([draw["states"], z], -1),
            next_states=torch.cat([draw["next_states"], z.detach()], -1),
        )
        zeros = torch.zeros_like(belief.mean)
        kl = self.belief_kl_weight * belief.kl(Gaussian(zeros, zeros)).mean()
        soft = self.soft_losses(params, critics, log_temperature, targets, batch, draw["noise"])
        return soft | {"KLLoss": kl}

    def arrange(self, sampler: MAMLSampler, processor: ReplayProcessor) -> None:
        episodes = sampler.trial_episodes
        if not has_tasks(sampler.env):
            raise UserError(f"{env_name(sampler.env)} has no tasks to infer: use sac")
        if not sampler.source.pool:
            raise UserError(
                "pearl keeps a replay for each task, so it needs a pool: set train_tasks"
            )
        if (prior := self.policy.prior_episodes) >= episodes:
            raise UserError(
                f"with prior_episodes={prior} and trial_episodes={episodes}, no episode would use "
                "the belief: make the trial longer"
            )
        if (context := self.context_episodes or episodes - 1) > episodes:
            raise UserError(f"context_episodes={context} is more than trial_episodes={episodes}")
        processor.arrange(sampler, sampler.source.pool, context)

"""A policy that acts on its estimate of the task, and whose state is a sum of evidence."""

from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from meta_rl.data.episodes import Arrays, Episodes
from meta_rl.methods.identify.estimators import FromDynamics, FromTask, Steps
from meta_rl.nets.actor import Acted, TimeStep
from meta_rl.nets.conditioning import Conditioning
from meta_rl.nets.informed import InformedPolicy, as_inputs
from meta_rl.nets.normalizer import Normalizer
from meta_rl.util.checks import Count, Names, Sizes
from meta_rl.util.keys import Role, configurable


def raw_steps(episodes: Episodes) -> Arrays:
    """Each of their steps, as the arguments of `EstimatingPolicy.steps`."""
    return {
        "observations": episodes.observations,
        "actions": episodes.actions,
        "rewards": episodes.env_rewards,
        "reward_changes": episodes.reward_changes,
        "following": episodes.shifted(episodes.observations, episodes.last_observations),
        "ended": episodes.shifted(np.zeros(len(episodes.rewards), bool), True),
    }


@configurable
class EstimatingPolicy(InformedPolicy):
    """An estimator reads each step, and the actor reads its estimate z after each observation.

    Args:
        identify_entries: The [entries of the task](methods/identify.md#the-estimate) to estimate,
            by name. A config takes all that vary. A policy that is made by hand without any learns
            from the dynamics.
        belief_size: The length of z, which stands for the task.
        estimator_sizes: The widths of the hidden layers of the estimator, or of the dynamics model.
        conditioning: [How](methods/identify.md#conditioning) z enters the policy.
    """

    normalizer_names = (*InformedPolicy.normalizer_names, "change_normalizer", "z_normalizer")
    normalizer_names += ("reward_change_normalizer",)

    _: KW_ONLY
    identify_entries: Annotated[Names | None, Role.START] = None
    belief_size: Annotated[Count, Field(le=64)] = 8
    estimator_sizes: Sizes = (96, 96)
    conditioning: Annotated[Conditioning, Role.START] = "multiply"

    def __post_init__(self) -> None:
        self.z_size = len(self.identify_entries or ()) or self.belief_size
        self.set_up(self.z_size)
        kind = FromTask if self.identify_entries else FromDynamics
        sizes = self.obs_dim + self.action_dim, self.obs_dim + 2, self.estimator_sizes, self.z_size
        self.estimator = kind(*sizes)
        self.add_part("estimator", self.estimator.network, output_gain=0.3)
        # The sums are followed by the last observation, the reward before it, and 1 if it had one.
        self.state_size = self.estimator.evidence_size + self.obs_dim + 2
        self.change_normalizer = Normalizer(alpha=1e-3)
        self.reward_change_normalizer = Normalizer(alpha=1e-3)
        # Of the task's entries, or else of z, whose scale drifts as the dynamics model learns.
        self.z_normalizer = Normalizer(alpha=1e-3 if self.identify_entries else 0.2)

    def normalizers(self) -> dict[str, Normalizer]:
        own = {"changes": self.change_normalizer, "reward_changes": self.reward_change_normalizer}
        return super().normalizers() | own

    def steps(
        self,
        observations: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        reward_changes: np.ndarray,
        following: np.ndarray,
        ended: np.ndarray,
    ) -> Steps:
        """n steps as the estimator reads them.

        Args:
            observations: Those at which they began, [n, obs].
            actions: As they were drawn, [n, ...].
            rewards: The env's own, [n].
            reward_changes: Each less the one before it, [n]. They show which way a goal lies.
            following: The observations after them, [n, obs].
            ended: Whether each was the last of its episode, [n]. An actor never sees where such a
                step led.
        """
        assert self.reward_normalizer
        inputs = self.obs_normalizer.of_array(observations) if self.obs_normalizer else observations
        causes = np.concatenate([inputs, as_inputs(self.action_space, actions)], 1)
        outcomes, seen = np.zeros((2, len(causes), self.obs_dim + 2), np.float32)
        if self.reward_normalizer.count:  # until the first update, their scale is unknown
            seen[:, :-2], seen[:, -2:] = ~ended[:, None], self.sees_reward
            outcomes[:, :-2] = self.change_normalizer.of_array(following - observations)
            if self.sees_reward:
                outcomes[:, -2] = self.reward_normalizer.of_array(rewards)
                outcomes[:, -1] = self.reward_change_normalizer.of_array(reward_changes)
        return Steps(*map(self.tensor, (causes, outcomes * seen, seen)))

    def shown(self, z: Tensor) -> Tensor:
        """[..., z_size]: the estimate as the actor and the critic read it."""
        return z if self.identify_entries else self.tensor(self.z_normalizer.of_array(z.numpy()))

    @torch.no_grad()
    def act(self, state: np.ndarray, step: TimeStep, noise: np.ndarray) -> Acted:
        grid, rows = state.shape[:2], state.reshape(-1, self.state_size)
        size, now = self.estimator.evidence_size, step.observations.reshape(len(rows), -1)
        sums, rewards, goes_on = (
            self.tensor(rows[:, :size]),
            step.rewards.ravel(),
            np.zeros(len(rows)),
        )
        if step.actions is not None:
            taken = rows[:, size:-2], step.actions.reshape(len(rows), -1)
            changes, goes_on = (rewards - rows[:, -2]) * rows[:, -1], step.endings.ravel() == 0
            last = self.steps(*taken, rewards, changes, now, goes_on == 0)
            sums += self.estimator.evidence(self.params[self.places["estimator"]], last)
        z = self.estimator.estimate(sums)
        inputs = self.obs_normalizer.of_array(now) if self.obs_normalizer else now
        found = self.choose(self.params, self.tensor(inputs[None]), self.shown(z)[None])
        drawn, infos = self.sample(found, noise.reshape(1, len(rows), *noise.shape[2:]))
        infos = {key: values.reshape(noise.shape) for key, values in infos.items()}
        infos["estimate"] = z.numpy().reshape(*grid, -1)
        state = np.column_stack([sums.numpy(), now, rewards, goes_on]).reshape(*grid, -1)
        return drawn.reshape(*grid, *drawn.shape[2:]), infos, state

    def in_own_units(self, z: np.ndarray) -> np.ndarray:
        """[..., z_size]: the entries of the task, or z itself if it stands for none."""
        statistics = self.z_normalizer
        return statistics.mean + np.sqrt(statistics.var) * z if self.identify_entries else z

    def estimate(self, state: np.ndarray) -> dict[str, float]:
        z = self.estimator.estimate(self.tensor(state[: self.estimator.evidence_size])).numpy()
        names = self.identify_entries or [f"z[{k}]" for k in range(self.z_size)]
        return dict(zip(names, self.in_own_units(z).tolist(), strict=True))

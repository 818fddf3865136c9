"""A policy that acts on its estimate of the task, and whose state is a sum of evidence."""

from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from meta_rl.data.episodes import Arrays, Episodes
from meta_rl.methods.estimating import WithEstimate
from meta_rl.methods.identify.estimators import FromDynamics, FromTask, Steps
from meta_rl.nets.normalizer import Normalizer
from meta_rl.nets.stateful import Advanced, Seen, as_inputs
from meta_rl.util.checks import Fraction
from meta_rl.util.keys import Role, configurable


def raw_steps(episodes: Episodes) -> Arrays:
    """Each of their steps, as the arguments of `EstimatingPolicy.steps`."""
    return {
        "observations": episodes.observations,
        "actions": episodes.actions,
        "rewards": episodes.env_rewards[:, None],
        "reward_changes": episodes.reward_changes[:, None],
        "following": episodes.shifted(episodes.observations, episodes.last_observations),
        "ended": episodes.ended[:, None],
    }


@configurable
class EstimatingPolicy(WithEstimate):
    """An estimator reads each step, and the actor reads its estimate z after each observation.

    Args:
        forgetting: The share of the evidence so far that each step drops, so that the estimate
            follows a change. A config takes 0.15 if the task changes during an episode.
    """

    normalizer_names = (*WithEstimate.normalizer_names, "change_normalizer", "z_normalizer")
    normalizer_names += ("reward_change_normalizer",)

    _: KW_ONLY
    forgetting: Annotated[Fraction, Field(lt=1), Role.PLAY] = 0.0

    def __post_init__(self) -> None:
        self.set_up(self.z_size)
        kind = FromTask if self.identify_entries else FromDynamics
        sizes = self.obs_dim + self.action_dim, self.obs_dim + 2, self.estimator_sizes, self.z_size
        self.estimator = kind(*sizes, self.forgetting)
        self.add_part("estimator", self.estimator.network, output_gain=0.3)
        # The sums are followed by the last observation, the reward before it, and 1 if it had one.
        self.state_size = self.estimator.evidence_size + self.obs_dim + 2
        self.change_normalizer = Normalizer(alpha=1e-3)
        self.reward_change_normalizer = Normalizer(alpha=1e-3)
        # Of the task's entries, or else of z, whose scale drifts as the dynamics model learns.
        self.z_normalizer = Normalizer(alpha=1e-3 if self.identify_entries else 0.2)

    @property
    def z_size(self) -> int:
        return len(self.identify_entries or ()) or self.belief_size

    @property
    def label_normalizer(self) -> Normalizer:
        return self.z_normalizer

    def normalizers(self) -> dict[str, Normalizer]:
        own = {"changes": self.change_normalizer, "reward_changes": self.reward_change_normalizer}
        return super().normalizers() | own

    def steps(
        self,
        observations: Tensor,
        actions: Tensor,
        rewards: Tensor,
        reward_changes: Tensor,
        following: Tensor,
        ended: Tensor,
    ) -> Steps:
        """n steps as the estimator reads them.

        Args:
            observations: Those at which they began, [n, obs].
            actions: As they were drawn, [n, ...].
            rewards: The env's own, [n, 1].
            reward_changes: Each less the one before it, [n, 1]. They show which way a goal lies.
            following: The observations after them, [n, obs].
            ended: 1 for the last of an episode, [n, 1]. An actor never sees where that step led.
        """
        assert self.reward_normalizer
        causes = [self.normalized(observations), as_inputs(self.action_space, actions)]
        earned = [ended.new_zeros(ended.shape[0], 2)]
        if self.sees_reward:
            earned = [
                self.reward_normalizer(rewards),
                self.reward_change_normalizer(reward_changes),
            ]
        outcomes = torch.cat([self.change_normalizer(following - observations), *earned], 1)
        seen = pad((1 - ended).expand(-1, self.obs_dim), (0, 2), value=float(self.sees_reward))
        if not self.reward_normalizer.count:  # until the first update, their scale is unknown
            seen = 0 * seen
        return Steps(torch.cat(causes, 1), outcomes * seen, seen)

    def shown(self, z: Tensor) -> Tensor:
        return z if self.identify_entries else self.z_normalizer(z)

    def advance(self, params: Tensor, state: Tensor, seen: Seen) -> Advanced:
        sizes, now = [self.estimator.evidence_size, self.obs_dim, 1, 1], seen.observations
        sums, earlier, earlier_reward, had_one = state.split(sizes, 1)
        rewards = seen.rewards, (seen.rewards - earlier_reward) * had_one
        last = self.steps(earlier, seen.actions, *rewards, now, seen.ended)
        evidence = self.estimator.evidence(params[self.places["estimator"]], last)
        sums = torch.where(seen.taken > 0, evidence.add(sums, alpha=1 - self.forgetting), sums)
        z = self.estimator.estimate(sums)
        found = self.choose(params, self.normalized(now)[None], self.shown(z)[None])
        state = torch.cat([sums, now, seen.rewards, seen.taken * (1 - seen.ended)], 1)
        return found, {"estimate": z}, state

    def in_own_units(self, z: np.ndarray) -> np.ndarray:
        """[..., z_size]: the entries of the task, or z itself if it stands for none."""
        statistics = self.z_normalizer
        return statistics.mean + np.sqrt(statistics.var) * z if self.identify_entries else z

    def estimate(self, state: np.ndarray) -> dict[str, float]:
        z = self.estimator.estimate(self.tensor(state[: self.estimator.evidence_size])).numpy()
        names = self.identify_entries or [f"z[{k}]" for k in range(self.z_size)]
        return dict(zip(names, self.in_own_units(z).tolist(), strict=True))

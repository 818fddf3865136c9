"""A policy with memory: an actor and a critic that read a recurrent state and the observation."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from meta_rl.data.episodes import Episodes
from meta_rl.nets.gru import GRU
from meta_rl.nets.heads import (
    Source,
)
from meta_rl.nets.informed import InformedPolicy, PrivilegedKey
from meta_rl.nets.memory import ModuleMemory
from meta_rl.nets.network import MLP
from meta_rl.nets.stateful import Advanced, Seen, as_inputs
from meta_rl.util.checks import Width
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Role, configurable
from meta_rl.util.runtime import on_device


@configurable
class RecurrentPolicy(PrivilegedKey, InformedPolicy):
    """The memory reads each observation with the step before: s, a, r, and whether it was final.

    An MLP actor and an MLP critic read the memory's output and the observation. The critic, which
    serves only in training, also sees how far the episode and the trial have come, and
    what is privileged.

    Args:
        memory_size: How many numbers the memory gives at each step: the width of the GRU.
        memory: [A recurrent torch module](how-to/network.md#a-memory) in place of the GRU, as
            `module:Class` or a class, or [`fast-weights`](methods/rl2.md#fast-weights).
        memory_args: The class is called as `Class(inputs, memory_size, **memory_args)`.
    """

    _: KW_ONLY
    memory_size: Width = 64
    memory: Source = None
    memory_args: Annotated[dict[str, Any] | None, Role.PLAY] = None

    def __post_init__(self) -> None:
        if self.memory_args and self.memory is None:
            raise UserError("memory_args need a memory")
        inputs, hidden = self.obs_dim + self.recalled_size, self.hidden_nonlinearity
        self.set_up(self.recalled_size)
        self.feedback_size = self.obs_dim + self.action_dim + 2
        source, sizes = self.memory, (self.obs_dim + self.feedback_size, self.memory_size)
        self.memory = ModuleMemory(source, self.memory_args, *sizes) if source else GRU(*sizes)
        self.add_part("memory", self.memory)
        self.critic = MLP((inputs + 2 + self.privileged_size, *self.hidden_sizes, 1), hidden)
        self.add_part("critic", self.critic, output_gain=0.1)
        if self.user_module and self.memory.picklable:
            # A copy must not draw the module's constants again.
            self._arguments[1].update(memory=self.memory.module, memory_args=None)

    @property
    def recalled_size(self) -> int:
        """How many numbers the actor and the critic get from `unroll`."""
        return self.memory_size

    @property
    def state_size(self) -> int:  # type: ignore[override]
        """The memory's state, and then the normalised observation at which the last step began."""
        return self.memory.state_size + self.obs_dim

    @property
    def user_module(self) -> ModuleMemory | None:
        return self.memory if isinstance(self.memory, ModuleMemory) else None

    # The three networks

    def feedback(self, inputs: Tensor, actions: Tensor, rewards: Tensor, ended: Tensor) -> Tensor:
        """n steps as the memory reads them, [n, obs_dim + action_dim + 2].

        Args:
            inputs: The normalised observations at which they began, [n, obs].
            actions: As they were drawn, [n, ...]. The memory gets them clipped, or one-hot.
            rewards: The env's own, [n, 1].
            ended: 1 for the last of an episode, [n, 1].
        """
        assert self.reward_normalizer
        taken = as_inputs(self.action_space, actions)
        return torch.cat([inputs, taken, self.reward_normalizer(rewards), ended], 1)

    def feedback_of(self, episodes: Episodes) -> Tensor:
        """That of each step, [steps, feedback_size]."""
        inputs = self.normalized(self.tensor(episodes.observations))
        rest = episodes.actions, episodes.env_rewards[:, None], episodes.ended[:, None]
        return self.feedback(inputs, *map(self.tensor, rest))

    def starts_of(self, episodes: Episodes) -> Tensor:
        """[trials, size]: the memory's state and the feedback with which the batch found each."""
        before, size = episodes.before, self.memory.state_size + self.feedback_size
        starts = self.params.new_zeros(len(episodes.trial_rows), size)
        if "states" in before and before["resumes"].any():
            hidden, earlier = self.tensor(before["states"]).tensor_split([-self.obs_dim], 1)
            rest = before["actions"], before["rewards"][:, None], before["endings"][:, None] > 0
            feedback = self.feedback(earlier, *map(self.tensor, rest))
            starts[before["resumes"][episodes.trial_rows]] = torch.cat([hidden, feedback], 1)
        return starts

    def unroll(
        self, params: Tensor, inputs: Tensor, feedback: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The memory's outputs [n, time, recalled_size], and its last state [n, state_size].

        Args:
            params: All of the policy's, [params].
            inputs: Normalised observations, [n, time, obs].
            feedback: That of the step before each, [n, time, feedback_size].
            state: The memory's state before them, [n, state_size].
        """
        if not self.sees_reward:
            feedback = feedback.index_fill(-1, torch.tensor([-2], device=feedback.device), 0)
        return self.memory(params[self.places["memory"]], torch.cat([inputs, feedback], -1), state)

    def values(self, params: Tensor, inputs: Tensor, memory: Tensor, told: Tensor) -> Tensor:
        """[1, n], from what `choose` reads, and the critic's own [1, n, 2 + privileged_size]."""
        seen = torch.cat([inputs, memory, told], -1)
        return self.critic(params[None, self.places["critic"]], seen)[..., 0]

    def advance(self, params: Tensor, state: Tensor, seen: Seen) -> Advanced:
        hidden, earlier = state.split([self.memory.state_size, self.obs_dim], 1)
        feedback = self.feedback(earlier, seen.actions, seen.rewards, seen.ended) * seen.taken
        parts = params, self.normalized(seen.observations), feedback, hidden
        params, inputs, feedback, hidden = map(on_device, parts)
        memory, hidden = self.unroll(params, inputs[:, None], feedback[:, None], hidden)
        found = self.choose(params, inputs[None], memory[None, :, 0])
        return found, {"memory": memory[:, 0]}, torch.cat([hidden, inputs], 1)

    # Learning

    @torch.no_grad()
    def check_replay(self, trials: Episodes, feedback: np.ndarray, starts: Tensor) -> None:
        """A user's module may go wrong only late in a trial, so it is tried on the longest."""
        if isinstance(self.memory, ModuleMemory):
            row = trials.lengths.argmax()
            steps = slice(*trials.row_bounds[row : row + 2])
            seen, alone = self.tensor(feedback[steps]), (trials.lengths[[row]], starts[[row]])
            whole = self.replayed(self.params, seen[:, : self.obs_dim], seen, *alone)
            self.memory.check_agreement(
                self.tensor(trials.agent_infos["memory"][steps]), whole, 1e-2
            )

    def replayed(
        self, params: Tensor, inputs: Tensor, feedback: Tensor, lengths: np.ndarray, starts: Tensor
    ) -> Tensor:
        """The memory's outputs for trials that lie end to end: [steps, ...] in and out."""
        times, firsts = np.arange(lengths.max()), np.cumsum(lengths) - lengths
        table = firsts[:, None] + np.minimum(times, lengths[:, None] - 1)  # padding comes last
        state, first = starts.tensor_split([self.memory.state_size], 1)
        earlier = torch.cat([first[:, None], feedback[table[:, :-1]]], 1)
        outputs, _ = self.unroll(params, inputs[table], earlier, state)
        real = np.flatnonzero(times < lengths[:, None])
        return outputs.flatten(0, 1).index_select(0, torch.as_tensor(real).to(outputs.device))

"""A trained policy in a user's hands: it acts, adapts and leaves as a torch module."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meta_rl.data.dataset import Dataset
from meta_rl.data.env_facts import Env, played_space
from meta_rl.data.spaces import checked_observation, own_actions
from meta_rl.nets.actor import Actor, TimeStep
from meta_rl.nets.policy import Policy
from meta_rl.nets.stateful import StatefulPolicy
from meta_rl.scripting.exported import ExportedMemory, ExportedPolicy
from meta_rl.scripting.replayed import as_sampled
from meta_rl.scripting.trainer import Trainer
from meta_rl.sim.history import history_of, present_space
from meta_rl.sim.wrappers import env_actions
from meta_rl.util.checks import NonNegative, Real, convert
from meta_rl.util.errors import UserError
from meta_rl.util.runtime import serial_kernels


class Agent:
    """Does for one plain Gymnasium env what the sampler does: flatten, act, scale and clip.

    Args:
        policy: The policy that acts.
        env: The env as it was trained on, which gives the spaces and the scale of the actions.
        deterministic: Whether to take the most likely action, or else to draw one.
        trainer: The policy's trainer, which knows how to adapt it.

    Attributes:
        trial_episodes: After this many episodes a policy with memory forgets, as it did in
            training. With None, as without a trainer, only `reset` makes it forget.
    """

    def __init__(
        self, policy: Policy, env: Env, deterministic: bool = True, trainer: Trainer | None = None
    ) -> None:
        self.policy, self.env, self.deterministic = policy, env, deterministic
        self.trainer = trainer
        self.actor: Actor = policy  # or what adapting has made of it
        self.trial_episodes = trainer.sampler.trial_episodes if trainer else None
        self.reset()

    def reset(self) -> None:
        """Begins a new trial: a policy with memory forgets all that it has been called with."""
        self._state: Any = None
        self._actions: np.ndarray | None = None
        self._pairs: Any = None  # with `history`: those that the last action was chosen on
        self._episodes = 0  # that have ended in this trial

    def __call__(self, observation: Any, reward: float | None = None, done: bool = False) -> Any:
        """The action for that observation. Only a policy with memory reads the other two.

        A call that raises leaves the memory as it was.

        Args:
            observation: As the env gave it. After an episode has ended, the first of the next.
            reward: What the last action earned. The first call after `reset` needs none, and
                with `sees_reward=false` no call does.
            done: Whether that action ended an episode, by a fall or by the time limit. After the
                last episode of a trial the agent forgets, as it did in training. A `history`
                begins anew with each episode.
        """
        actor, flat = self.actor, checked_observation(present_space(self.env), observation)
        pairs = None
        if history := history_of(self.env):
            now, shown = np.split(flat[None], [history.obs_dim], 1)
            if self._actions is None or done:
                pairs = history.begun(now)
            else:
                pairs = history.moved(self._pairs, env_actions(self.env, self._actions[0]), now)
            flat = np.append(pairs, shown)
        state, last, earned = self._state, self._actions, 0.0
        episodes = self._episodes + bool(done)
        reads_reward = actor.state_size and self.policy.sees_reward
        if last is None or episodes >= (self.trial_episodes or np.inf):
            state, last, episodes = actor.begin(1, 1), None, 0
        elif reads_reward and reward is None:
            raise UserError(
                "this agent has memory, and must be told what its last action earned: call "
                "agent(observation, reward=reward, done=done), or agent.reset() for a new trial"
            )
        elif reads_reward:
            earned = convert("reward", Real, np.squeeze(np.asarray(reward, float)).tolist())
        step = TimeStep(flat[None, None], last, np.array([[earned]]), np.array([[bool(done)]]))
        noise = actor.draw_noise(self.policy.rng, 1, 1) * (not self.deterministic)
        actions, infos, state = actor.act(state, step, noise)
        if any(np.isnan(values).any() for values in (actions, *infos.values())):
            raise UserError("the observation or the reward is too large to act on")
        self._state, self._actions, self._episodes = state, actions, episodes
        self._pairs = pairs
        return own_actions(played_space(self.env), env_actions(self.env, actions[0]))[0]

    @property
    def estimate(self) -> dict[str, float]:
        """What an agent of `identify` now takes its task to be: each entry, in its own units."""
        state = self.actor.begin(1, 1) if self._actions is None else self._state
        return self.policy.estimate(state[0, 0])

    def adapt(
        self, episodes: Sequence[Mapping[str, Any]] | Dataset, inner_lr: float | None = None
    ) -> "Agent":
        """A new agent after one inner step. This one stays as it is.

        An agent with memory instead remembers the episodes, in turn, whoever played them. Its
        trials then begin from there, and are shorter by those episodes.

        Args:
            episodes: Whole episodes of one task, played by this agent with `deterministic=False`.
                Each is a dict of `observations`, `actions` and `rewards`, as the env gave and took
                them, with one entry for each step. The last observation may be added. One that
                is shorter than the time limit also needs `terminated` or `truncated`. An agent that
                adapts without the reward needs no `rewards`.
            inner_lr: The rate. None keeps the trained one.
        """
        if (trainer := self.trainer) is None:
            raise UserError("this agent cannot adapt: use load_policy, or give it its trainer")
        if trainer.algo.remembers and trainer.sampler.trial_episodes == 1:
            raise UserError(
                "this agent was trained on trials of one episode, so it never learned to use "
                "earlier ones: train it with trial_episodes=2 or more"
            )
        rate = convert("inner_lr", NonNegative | None, inner_lr)
        with trainer.runtime.active("adapt"), serial_kernels():
            sampled = as_sampled(episodes, self.policy, trainer.sampler)
            actor = trainer.algo.adapted(self.actor, sampled, rate)
        policy = actor if isinstance(actor, Policy) else self.policy
        left = self.trial_episodes and max(self.trial_episodes - len(sampled.lengths), 1)
        adapted = Agent(
            policy.copy(rng=copy.deepcopy(policy.rng)), self.env, self.deterministic, trainer
        )
        adapted.actor, adapted.trial_episodes = actor, left
        return adapted

    def to_torch(self) -> ExportedPolicy:
        """A module from raw observations [n, ...] to the env's most likely actions [n, ...].

        The normaliser, the scale of the actions and their clipping are inside, and in its
        `state_dict`. Observations of a Dict or a Tuple are given as a dict or a tuple of tensors.
        `torch.export` accepts it. With a memory or a `history`, it is called as
        `module(observation, state, done, reward)`, and gives the action and the next state.
        """
        if type(self.policy).act not in (Policy.act, StatefulPolicy.act):
            raise UserError("this policy has an act of its own, which is no torch: call the agent")
        if self.actor.state_size or history_of(self.env):
            return ExportedMemory(self.policy, self.env, self.actor, self.trial_episodes).eval()
        return ExportedPolicy(self.policy, self.env).eval()

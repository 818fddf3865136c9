"""Whoever acts. All that an actor remembers is in a state, which nobody else looks into."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import flatdim

from meta_rl.data.episodes import Arrays, Episodes
from meta_rl.data.spaces import Space
from meta_rl.util.seeding import stream

Form = tuple[tuple[int, ...], np.dtype[Any]]
Acted = tuple[np.ndarray, Arrays, np.ndarray]


class TimeStep(NamedTuple):
    """What each slot has just seen. A slot is one copy of the env, in which a trial is played.

    Args:
        observations: [tasks, slots, obs], flat and not normalised. After an ending, they are the
            first of the next episode.
        actions: The last ones, as the actor gave them: [tasks, slots, ...]. None at the first step
            of a trial.
        rewards: What those earned, in the env's own unit: [tasks, slots].
        endings: What followed them, as an `Ending`: [tasks, slots].
        begins: [tasks, slots] of bool, if trials may begin at different steps, as with
            `steps_per_env`. Where it holds, the last action, reward and ending mean nothing.
        privileged: Only in training, arrays [tasks, slots, size] for a teacher: see `Episodes`.
    """

    observations: np.ndarray
    actions: np.ndarray | None
    rewards: np.ndarray
    endings: np.ndarray
    begins: np.ndarray | None = None
    privileged: Arrays = {}


class Actor:
    """Acts for all slots at once. Every policy is an actor.

    Attributes:
        state_size: How many numbers each slot keeps through a trial. They begin at zero.
    """

    state_size = 0

    def act(self, state: np.ndarray, step: TimeStep, noise: np.ndarray) -> Acted:
        """The actions, a dict of arrays that is kept as their `agent_infos`, and the next state.

        All of them are [tasks, slots, ...]. Read the last action from `step`, and not from the
        state, since a memory can also be shown episodes that someone else has played.

        Args:
            state: [tasks, slots, state_size]. Give back a new one, and leave this as it is.
            step: What each slot has just seen.
            noise: All of the step's chance, [tasks, slots, ...]. Zeros give the likeliest action.
        """
        raise NotImplementedError

    def begin(self, tasks: int, slots: int) -> np.ndarray:
        """The state before the first step of a trial."""
        return np.zeros((tasks, slots, self.state_size), np.float32)

    def draw_noise(self, rng: np.random.Generator, slots: int, steps: int) -> np.ndarray:
        """The noise for one task's batch, [slots, steps, ...].

        Args:
            rng: The NumPy generator to draw from.
            slots: The task's copies of the env.
            steps: The most steps that each takes.
        """
        return np.zeros((slots, steps, 0))

    def observation_form(self, space: Space) -> Form:
        """The shape and dtype in which its observations of that space are kept."""
        return (flatdim(space),), np.dtype(float)


class Remembering(Actor):
    """An actor that has been shown a trial in each slot, and whose own trials go on from there."""

    def __init__(self, actor: Actor, episodes: Episodes) -> None:
        self.actor: Actor = actor.actor if isinstance(actor, Remembering) else actor
        self.state_size, trials = actor.state_size, episodes.trials()
        tasks, slots = len(trials), int(trials.rows_per_task[0])
        firsts, lengths = (
            a.reshape(tasks, slots) for a in (trials.row_bounds[:-1], trials.lengths)
        )
        observations = episodes.observations.reshape(len(episodes.rewards), -1)
        endings = episodes.shifted(np.zeros(len(observations), int), episodes.endings)
        noise = 0 * actor.draw_noise(stream(0), tasks, slots)
        state = actor.begin(tasks, slots)
        last: tuple[Any, ...] = None, np.zeros((tasks, slots)), np.zeros((tasks, slots), int)
        for t in range(lengths.max()):
            now = firsts + np.minimum(t, lengths - 1)
            *_, after = actor.act(state, TimeStep(observations[now], *last), noise)
            state = np.where((t < lengths)[..., None], after, state)
            last = episodes.actions[now], episodes.env_rewards[now], endings[now]
        self.state, self.last = state, last

    def begin(self, tasks: int, slots: int) -> np.ndarray:
        """More slots than were shown a trial take those trials in turn."""
        return self.state.take(range(slots), 1, mode="wrap")

    def act(self, state: np.ndarray, step: TimeStep, noise: np.ndarray) -> Acted:
        if step.actions is None:
            last = (part.take(range(state.shape[1]), 1, mode="wrap") for part in self.last)
            step = TimeStep(step.observations, *last)
        return self.actor.act(state, step, noise)

    def draw_noise(self, rng: np.random.Generator, slots: int, steps: int) -> np.ndarray:
        return self.actor.draw_noise(rng, slots, steps)

    def observation_form(self, space: Space) -> Form:
        return self.actor.observation_form(space)

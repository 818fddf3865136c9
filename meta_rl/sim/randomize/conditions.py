"""What `randomize` does during episodes, to n copies of an env at once."""

from typing import Protocol

import numpy as np

from meta_rl.data.episodes import Arrays
from meta_rl.sim.randomize.draws import drawn_by
from meta_rl.sim.randomize.entries import DELAY, Entries


class Bodies(Protocol):
    """The simulations of those copies."""

    def vary(self, ids: np.ndarray, draws: Arrays) -> None:
        """Gives their models these draws of the rules, each [n, size]."""

    def push(self, ids: np.ndarray, dofs: list[int], kicks: np.ndarray) -> None:
        """Adds [n, dofs] to their velocities."""

    def tell(self, ids: np.ndarray, actions: np.ndarray) -> None:
        """Says which actions have just been sent, although they have yet to arrive."""


class Conditions:
    """Each copy's draws, the age of its episode, and the actions that are on their way to it.

    It draws nothing. A start takes `start_width` numbers in [0, 1), and a step `step_width`.
    """

    def __init__(self, entries: Entries, size: int, bodies: Bodies) -> None:
        self.entries, self.bodies, delay = entries, bodies, entries.delay
        self.draws = {k: np.zeros((size, n)) for d in entries.drawn for k, n in d.sizes.items()}
        self.times = np.zeros(size)
        self.queue = np.zeros((size, *((delay.steps[1] + 1, delay.rest.size) if delay else (0, 0))))
        self.noise_width = sum(len(each.places) for each in entries.noises.values() if each.std)
        self.start_width = self.noise_width + sum(each.width for each in entries.nuisances)
        self.step_width = self.noise_width + sum(1 + len(each.dofs) for each in entries.pushes)
        ruled = entries.rules.placed if entries.rules else {}
        self.of_model = [each for each in entries.drawn if each.name in ruled]
        self.timed = [each for each in self.of_model if each.entry.at_step]
        self.unsteady = bool(self.timed) or any(d.entry.redraw == "episode" for d in self.of_model)
        for each in entries.nuisances:  # until the first episode
            self.draws[each.name][:] = each.entry.neutral

    def set_draws(self, ids: np.ndarray, draws: Arrays) -> None:
        for name, values in draws.items():
            self.draws[name][ids] = values

    def in_force(self, ids: np.ndarray) -> Arrays:
        """For each entry that draws, what holds for those copies' next step: [n, size]."""
        draws, times = {name: values[ids] for name, values in self.draws.items()}, self.times[ids]
        return {each.name: each.in_force(draws, times) for each in self.entries.drawn}

    def begin(self, ids: np.ndarray, uniform: np.ndarray) -> None:
        """Comes before the env's own reset."""
        self.set_draws(ids, drawn_by(self.entries.nuisances, uniform[:, self.noise_width :]))
        self.times[ids] = 0
        if self.entries.delay:
            self.queue[ids] = self.entries.delay.rest
        if self.unsteady:
            self.bodies.vary(ids, self.in_force(ids))

    def before_step(self, ids: np.ndarray, actions: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Pushes the bodies, and returns the actions that arrive now."""
        first = self.noise_width
        for push in self.entries.pushes:
            kicks = push.kicks(uniform[:, first : (first := first + 1 + len(push.dofs))])
            if (hit := kicks.any(1)).any():
                self.bodies.push(ids[hit], push.dofs, kicks[hit])
        if not self.entries.delay:
            return actions
        self.bodies.tell(ids, actions)
        queue = np.concatenate([actions.reshape(len(ids), 1, -1), self.queue[ids, :-1]], 1)
        self.queue[ids], late = queue, self.in_force(ids)[DELAY][:, 0].astype(int)
        return queue[np.arange(len(ids)), late].reshape(actions.shape).astype(actions.dtype)

    def after_step(self, ids: np.ndarray) -> None:
        """Changes the models whose time has come."""
        self.times[ids] += 1
        if self.timed:
            due = [each.steps(self.draws)[ids, 0] == self.times[ids] for each in self.timed]
            if len(changing := ids[np.any(due, 0)]):
                self.bodies.vary(changing, self.in_force(changing))

    def observed(self, ids: np.ndarray, true: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """What the policy sees of flat observations [n, obs]."""
        if not self.entries.noises:
            return true
        seen, first = true.astype(float), 0
        for name, effect in self.entries.noises.items():
            if effect.std:
                share = uniform[:, first : (first := first + len(effect.places))]
                seen[:, effect.places] += effect.noise(share)
            if effect.bias:
                seen[:, effect.places] += self.in_force(ids)[name]
        return seen

    @property
    def state(self) -> list[np.ndarray]:
        """Views [size, ...] of all that changes in an episode."""
        nuisances = [self.draws[name] for each in self.entries.nuisances for name in each.sizes]
        return [self.times[:, None], self.queue.reshape(len(self.times), -1), *nuisances]

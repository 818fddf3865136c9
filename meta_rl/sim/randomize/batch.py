"""`randomize` around a family's batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meta_rl.data.episodes import Arrays
from meta_rl.sim.protocol import BatchAround, Step, with_own_draws
from meta_rl.sim.randomize.conditions import Conditions
from meta_rl.sim.randomize.entries import Entries

Parted = Callable[[Sequence[Any]], tuple[list[Any], Arrays]]  # tasks -> goals, and draws


class RandomizedBatch(BatchAround):
    """Gives each copy its task's model, and nothing more. It is the `Bodies` of its conditions."""

    batch: Any  # a MujocoBatch, unless there are only delays and noise

    def __init__(self, batch: Any, entries: Entries, parted: Parted) -> None:
        super().__init__(batch)
        self.rules, self.parted = entries.rules, parted
        self.conditions, self.everyone = (
            Conditions(entries, batch.size, self),
            np.arange(batch.size),
        )

    def _prepare(self, draws: Arrays) -> None:
        """For the copies whose models are written next."""
        if self.rules:
            self.batch.variation = functools.partial(self.rules.applied, draws=draws)

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        (goals, draws), copies = self.parted(tasks), self.batch.size // len(tasks)
        self.conditions.set_draws(self.everyone, {k: v.repeat(copies, 0) for k, v in draws.items()})
        self._prepare(self.conditions.in_force(self.everyone))
        self.batch.set_tasks(goals)

    def retask(self, ids: np.ndarray, tasks: Sequence[Any]) -> None:
        goals, draws = self.parted(tasks)
        self.conditions.set_draws(ids, draws)
        self._prepare(self.conditions.in_force(ids))
        self.batch.retask(ids, goals)

    def privileged(self, ids: np.ndarray) -> np.ndarray:
        """A family that shows its critic anything also shows it the draws."""
        if not (own := self.batch.privileged(ids)).shape[1]:
            return own
        return np.hstack([own, *self.conditions.in_force(ids).values()])

    def vary(self, ids: np.ndarray, draws: Arrays) -> None:
        self._prepare(draws)
        self.batch.rewrite(ids)

    def push(self, ids: np.ndarray, dofs: list[int], kicks: np.ndarray) -> None:
        self.batch.push(ids, dofs, kicks)

    def tell(self, ids: np.ndarray, actions: np.ndarray) -> None:
        self.batch.sent = actions


class DisturbedBatch(RandomizedBatch):
    """The same with effects, nuisances or timed changes, which act during episodes."""

    def draw_starts(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return with_own_draws(self.batch.draw_starts(rng, n), rng, self.conditions.start_width)

    def draw_noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return with_own_draws(self.batch.draw_noise(rng, n), rng, self.conditions.step_width)

    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        self.conditions.begin(ids, own := starts["own"][:, 0])
        observations = self.batch.reset(ids, starts["env"][:, 0])
        return self.conditions.observed(ids, _flat(observations), own)

    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        arriving = self.conditions.before_step(ids, actions, own := noise["own"][:, 0])
        step = self.batch.step(ids, arriving, noise["env"][:, 0])
        self.conditions.after_step(ids)
        return step._replace(
            observations=self.conditions.observed(ids, _flat(step.observations), own)
        )

    def get_state(self) -> np.ndarray | None:
        inner = self.batch.get_state()
        return None if inner is None else np.hstack([*self.conditions.state, inner])

    def set_state(self, state: np.ndarray) -> None:
        own = self.conditions.state
        *parts, inner = np.hsplit(state, np.cumsum([part.shape[1] for part in own]))
        for view, part in zip(own, parts, strict=True):
            view[:] = part
        if self.conditions.unsteady:
            self.vary(self.everyone, self.conditions.in_force(self.everyone))
        self.batch.set_state(inner)


def _flat(observations: np.ndarray) -> np.ndarray:
    return np.reshape(observations, (len(observations), -1))

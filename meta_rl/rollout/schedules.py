"""Schedules say when each slot of a batch begins an episode, and when it stops."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from meta_rl.data.episodes import Arrays, step_success
from meta_rl.rollout.collector import Collector
from meta_rl.util.logger import Figures
from meta_rl.util.stats import Moments


class Schedule(Protocol):
    """The carry is what runs on from one batch into the next. Its arrays are [slots, ...]."""

    @property
    def steps(self) -> int:
        """The most steps that a slot takes in one batch."""

    def play(self, collector: Collector, carry: Arrays | None) -> Arrays | None:
        """Fills the collector, and returns the next carry."""

    def figures(self, carry: Any, episode: int) -> Figures:
        """What to log about that episode of each trial, beyond what the batch alone shows."""


@dataclass(frozen=True)
class Trials:
    """Each slot plays `episodes` whole episodes, each as soon as the last one has ended.

    A task's slots take turns on its `envs_per_task` copies.
    """

    horizon: int
    envs_per_task: int
    episodes: int = 1

    @property
    def steps(self) -> int:
        return self.episodes * self.horizon

    def play(self, collector: Collector, carry: Arrays | None) -> None:
        starts = collector.draw_starts(self.episodes)
        task, trial = np.divmod(np.arange(collector.size), collector.grid[1])
        turn, seat = np.divmod(trial, self.envs_per_task)
        sims = task * self.envs_per_task + seat
        if capacity := collector.envs.capacity:
            turn += sims // capacity * (turn.max() + 1)
        for current in np.unique(turn):
            self._play_turn(collector, np.flatnonzero(turn == current), sims, starts)

    def _play_turn(
        self, collector: Collector, live: np.ndarray, sims: np.ndarray, starts: np.ndarray
    ) -> None:
        played = np.zeros(collector.size, int)
        collector.begin_trials()
        collector.reset(live, sims[live], starts[live, 0])
        for t in range(self.steps):
            ended = live[collector.step(t, live, sims[live])]
            if not len(ended):
                continue
            played[ended] += 1
            live = live[played[live] < self.episodes]
            if not len(live):
                break
            if len(again := ended[played[ended] < self.episodes]):
                collector.reset(again, sims[again], starts[again, played[again]])

    def figures(self, carry: Any, episode: int) -> Figures:
        return {}


@dataclass(frozen=True)
class FixedSteps:
    """Every slot takes `steps` steps, begins a new episode when one ends, and carries the last.

    After a trial of `episodes`, the actor forgets, and the slot takes its task of this iteration.

    Args:
        steps: Those of each slot in a batch.
        episodes: Those of a trial.
        tasks: This iteration's, one for each slot. None if the env has none.
        itr: The iteration's number, by which a carried task can be drawn again.
    """

    steps: int
    episodes: int = 1
    tasks: np.ndarray | None = None
    itr: int = 0

    def play(self, collector: Collector, carry: Arrays | None) -> Arrays:
        starts, slots = collector.draw_starts(self.steps + 1), np.arange(collector.size)
        own = self._take_up(collector, carry, starts[:, 0])
        successes = own.pop("successes", np.zeros((len(slots), 2), bool))  # open, and last whole
        judged = "successes" in (carry or {})
        for t in range(self.steps):
            ended = slots[collector.step(t, slots, slots)]
            if (success := step_success(collector.env_infos[-1])) is not None:
                successes[:, 0], judged = successes[:, 0] | success, True
            if len(ended):
                successes[ended, 1], successes[ended, 0] = successes[ended, 0], False
                self._go_on(collector, own, ended)
                collector.reset(ended, ended, starts[ended, t + 1])
        state = collector.envs.get_state()
        own |= {"successes": successes} if judged else {}
        return own | collector.open_episodes() | ({} if state is None else {"envs": state})

    def _take_up(self, collector: Collector, carry: Arrays | None, starts: np.ndarray) -> Arrays:
        """Puts the envs and the collector where the carry left them, and returns the rest of it."""
        slots, size = np.arange(collector.size), collector.size
        own = {name: np.zeros((size, self.episodes)) for name in ("returns", "lengths")}
        if self.tasks is not None:
            own |= {"tasks": self.tasks.copy(), "drawn_in": np.full(size, self.itr)}
        for name, values in (carry or {}).items():
            if name in (*own, "successes"):
                own[name] = values.reshape(own.get(name, values).shape).copy()
        collector.begin_trials()
        # Envs that stand where the carry says, or that have no state to give, are left running.
        state: Any = (carry or {}).get("envs")
        lost = state is not None and not np.array_equal(state, np.array(collector.envs.get_state()))
        if carry is None or lost:
            if self.tasks is not None:
                collector.envs.retask(slots, list(own["tasks"]))
            collector.reset(slots, slots, starts)
        if carry is not None:
            collector.take_up(carry)
        elif self.tasks is not None:
            collector.label(slots, list(own["tasks"]))
        if lost:
            collector.envs.set_state(state)
        return own

    def _go_on(self, collector: Collector, own: Arrays, ended: np.ndarray) -> None:
        """Notes the episodes that have ended, and begins new trials where they were the last."""
        number = collector.numbers[ended]
        own["returns"][ended, number] = collector.earned[ended]
        own["lengths"][ended, number] = collector.times[ended]
        collector.numbers[ended] += 1
        if len(over := ended[number + 1 == self.episodes]):
            collector.forget(over)
            if self.tasks is not None:
                own["tasks"][over], own["drawn_in"][over] = self.tasks[over], self.itr
                collector.envs.retask(over, list(self.tasks[over]))
                collector.label(over, list(self.tasks[over]))

    def figures(self, carry: Any, episode: int) -> Figures:
        """Those of each slot's latest whole episode, since a batch may see none of them end."""
        returns, lengths = carry["returns"][:, episode], carry["lengths"][:, episode]
        figures = {
            "{}Return": Moments.of(returns[lengths > 0]),
            "AveragePathLength": Moments.of(lengths[lengths > 0]),
        }
        if "successes" in carry:
            figures["success"] = Moments.of(carry["successes"][lengths > 0, 1])
        return figures


def join_carries(parts: list[Any]) -> Arrays | None:
    """All workers' carries as one, if they are enough to restore the envs from."""
    if not all(part and "envs" in part for part in parts):
        return None
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

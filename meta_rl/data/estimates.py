"""What a policy took its task to be during a test, beside the truth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from meta_rl.data.episodes import Episodes
from meta_rl.data.tasks import in_force
from meta_rl.util.stats import ENOUGH_TASKS

MAX_TASKS, MAX_TIMES = 100, 100  # that are kept


@dataclass
class Estimates:
    """One episode of each task, after some numbers of rounds of adaptation.

    Args:
        names: Those of the task's entries.
        truth: At those times, [tasks, times, entries].
        times: The steps of an episode that are kept, [times].
        values: For each number of rounds, [tasks, times, entries]. NaN follows an episode's end.
        left_out: The names of the entries that are not estimated.
        by_step: For each number of rounds, the estimate at every step of the batch.
    """

    names: Sequence[str]
    truth: np.ndarray
    times: np.ndarray
    values: dict[int, np.ndarray]
    left_out: Sequence[str] = ()
    by_step: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        timelines: np.ndarray,
        rounds: dict[int, Episodes],
        values: dict[int, np.ndarray],
    ) -> Self:
        """From the tasks' timelines, each round's episodes, and its estimates [steps, entries]."""
        longest = max(episodes.lengths.max() for episodes in rounds.values())
        times, kept = np.unique(np.linspace(0, longest - 1, MAX_TIMES).round().astype(int)), {}
        for k, episodes in rounds.items():
            rows = np.array([rows.start for rows in episodes.task_rows[:MAX_TASKS]])
            firsts, lengths = episodes.row_bounds[rows, None], episodes.lengths[rows, None]
            found = values[k][firsts + np.minimum(times, lengths - 1)]
            kept[k] = np.where((times < lengths)[..., None], found, np.nan)
        truth = np.stack([in_force(timelines[:MAX_TASKS], t[None]) for t in times], 1)
        return cls(names, truth, times, kept, by_step=values)

    def errors(self) -> np.ndarray:
        """[3, entries]: the root mean square error at the start, after one episode, and last.

        The first is measured against the task that the episode ends with.
        """
        first, last = self.values[min(self.values)], self.values[max(self.values)]
        ends = [
            (np.arange(len(values)), (~np.isnan(values[..., 0])).sum(1) - 1)
            for values in (first, first, last)
        ]
        found = first[:, 0], first[ends[1]], last[ends[2]]
        errors = [each - self.truth[end] for each, end in zip(found, ends, strict=True)]
        return np.sqrt(np.square(errors).mean(1))

    def verdicts(self) -> list[str]:
        """Whether each entry was identified, by the share of its squared error that is left."""
        if len(self.truth) < ENOUGH_TASKS:
            return ["too few tasks to tell"] * len(self.names)
        before, _, after = self.errors() ** 2
        return [
            "the same in all tasks" if same else _verdict(left, whole)
            for same, left, whole in zip(
                np.ptp(self.truth, (0, 1)) == 0, after, before, strict=True
            )
        ]

    def rows(self) -> Iterator[dict[str, Any]]:
        """Those of `estimates.csv`."""
        for step, values in self.values.items():
            for task, time, entry in zip(*np.nonzero(~np.isnan(values)), strict=True):
                yield {
                    "task": int(task),
                    "step": step,
                    "time": int(self.times[time]),
                    "entry": self.names[entry],
                    "estimate": float(values[task, time, entry]),
                    "truth": float(self.truth[task, time, entry]),
                }


def _verdict(left: float, whole: float) -> str:
    if left < 0.25 * whole:
        return "identified"
    return "partly identified" if left < 0.75 * whole else "not identified"

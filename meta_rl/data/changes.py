"""What happened in a test around the step at which a task changed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from meta_rl.data.episodes import Arrays, Episodes
from meta_rl.data.estimates import Estimates

OFFSETS = np.arange(-50, 101)  # steps from the change


@dataclass
class Change:
    """Means over the episodes that reached their task's first change, at each of `OFFSETS`.

    Args:
        episodes: How many there were.
        curves: For each number of rounds of adaptation, arrays [offsets]: the `reward`, which is
            zero after a fall; the share that has `fallen`; and for each field that changed, the
            share of the change that the estimate has followed, as `estimate:FIELD`.
    """

    episodes: int
    curves: dict[int, Arrays]

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        timelines: np.ndarray,
        rounds: dict[int, Episodes],
        estimates: Estimates | None,
    ) -> Self | None:
        """From the tasks' timelines [tasks, 3, names]. None if no episode saw a change."""
        final, first, steps = timelines.swapaxes(0, 1)
        moments = np.where((final != first) & (steps > 0), steps, np.inf).min(1, initial=np.inf)
        curves, counts = {}, []
        for k, episodes in rounds.items():
            tasks = np.arange(len(episodes)).repeat(episodes.rows_per_task)
            if not len(rows := np.flatnonzero(episodes.lengths > moments[tasks])):
                continue
            tasks, lengths = tasks[rows], episodes.lengths[rows, None]
            times = moments[tasks, None].astype(int) + OFFSETS
            live, fallen = (times >= 0) & (times < lengths), times >= lengths
            fallen &= episodes.fell[rows, None]
            index = episodes.row_bounds[rows, None] + np.clip(times, 0, lengths - 1)
            curves[k] = {
                "reward": _ratio(live * episodes.env_rewards[index], live | fallen),
                "fallen": _ratio(fallen, live | fallen),
            }
            fields = defaultdict(list)
            for column, name in enumerate(estimates.names if estimates else ()):
                at = names.index(name)
                jump = live * ((final - first) * (steps == moments[:, None]))[tasks, at, None]
                if estimates and jump.any():
                    moved = estimates.by_step[k][index, column] - first[tasks, at, None]
                    fields[name.partition("[")[0]].append((moved * jump, jump**2))
            curves[k] |= {f"estimate:{f}": _ratio(*np.sum(each, 0)) for f, each in fields.items()}
            counts.append(len(rows))
        return cls(counts[0], curves) if curves else None

    def rows(self) -> Iterator[dict[str, Any]]:
        """Those of `change.csv`."""
        for step, curves in self.curves.items():
            for k in np.flatnonzero(~np.isnan(curves["reward"])):
                found = {name: each[k] for name, each in curves.items()}
                cells = {name: "" if np.isnan(v) else float(v) for name, v in found.items()}
                yield {"step": step, "time": int(OFFSETS[k])} | cells


def _ratio(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return values.sum(0) / weights.sum(0)

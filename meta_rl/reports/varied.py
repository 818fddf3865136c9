"""The score against one entry of the task, from tests with `--vary`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.transforms import ScaledTranslation

from meta_rl.runs.results import Results
from meta_rl.util import figures
from meta_rl.util.figures import Look
from meta_rl.util.stats import t_interval

TRAINED: dict[str, Any] = {"color": "0.92", "linewidth": 0, "zorder": 0}
BEFORE: dict[str, Any] = {"linestyle": "--", "linewidth": 0.9}
INTERVAL = "95% interval"
Legend = list[tuple[Any, str]]


def draw_varied(
    axes: Axes, groups: Sequence[tuple[str, Look, Sequence[Results]]], column: str
) -> Legend:
    """A line for each group: its name, its look and its seeds' tests. Gives the legend's entries.

    A bar is the 95% interval over the seeds, or with one seed over its tasks.
    """
    entries: Legend = []
    for k, (name, look, tests) in enumerate(groups):
        seeds = [sorted(test.by_value(), key=lambda part: part[0]) for test in tests]
        x = [value for value, _ in seeds[0]]
        scores = np.array([[part.table[column] for _, part in seed] for seed in seeds])
        # [seeds or tasks, values, steps]
        scores = scores.mean(2) if len(tests) > 1 else scores[0].swapaxes(0, 1)
        after = scores[..., -1]
        mean, ends = after.mean(0), np.array(t_interval(after))
        # Each group is drawn a few points to the side, so that its bars can be told apart.
        aside = ScaledTranslation((k - (len(groups) - 1) / 2) / 24, 0, axes.figure.dpi_scale_trans)
        style: dict[str, Any] = {"color": look["color"], "transform": axes.transData + aside}
        (line,) = axes.plot(x, mean, **style | look)
        axes.vlines(x, *ends, linewidth=0.8, **style)
        entries.append((line, name + f" ({len(tests)} seeds)" * (len(tests) > 1)))
        if scores.shape[-1] > 1:
            axes.plot(x, scores[..., 0].mean(0), **style, **BEFORE)
        for y in *ends, scores[..., 0].mean(0):
            axes.update_datalim(np.column_stack([x, y]))
    axes.autoscale_view()
    every = [test for *_, tests in groups for test in tests]
    if any(test.returns.shape[1] > 1 for test in every):
        entries.append((Line2D([], [], color="0.3", **BEFORE), "before adaptation"))
    entries.append((Line2D([], [], color="0.3", linestyle="", marker="|", markersize=9), INTERVAL))
    ranges = np.array([test.settings["trained_range"] or [np.nan] * 2 for test in every])
    if (low := ranges[:, 0].max()) <= (high := ranges[:, 1].min()):  # what all of them have had
        axes.axvspan(low, high, **TRAINED | {"linewidth": 1})
        entries.append((Patch(**TRAINED), "trained range"))
    return entries


def plot_varied(results: Results, title: str, folder: Path) -> None:
    """As `adaptation.png`."""
    figure, axes = figures.new_axes(title, results.varied, "Return")
    name = "after adaptation" if results.returns.shape[1] > 1 else "return"
    figures.legend_below(
        axes, draw_varied(axes, [(name, figures.looks(1)[0], [results])], "return")
    )
    figures.save(figure, folder / "adaptation.png")

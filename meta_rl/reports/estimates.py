"""What a test says and draws about a policy's estimate of its task."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from meta_rl.data.estimates import Estimates
from meta_rl.util.figures import label, save

MAX_PANELS, SHOWN_TASKS = 24, 4


def error_rows(estimates: Estimates) -> list[list[Any]]:
    """Each entry's name, its three errors and its verdict."""
    found = zip(estimates.names, estimates.errors().T, estimates.verdicts(), strict=True)
    return [[name, *(f"{e:.3g}" for e in errors), verdict] for name, errors, verdict in found]


def plot_estimates(estimates: Estimates, folder: Path) -> None:
    """`estimates.png`: a panel for each entry, with some tasks from across its range."""
    names, verdicts = estimates.names[:MAX_PANELS], estimates.verdicts()
    columns = min(len(names), 3 if len(names) < 10 else 4)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(max(3.2 * columns, 5.5), 2.3 * rows + 0.5), layout="constrained")
    for k, name in enumerate(names):
        axes = label(figure.add_subplot(rows, columns, k + 1), "", "Step of the first episode", "")
        axes.set_title(f"{name}: {verdicts[k]}", parse_math=False, fontsize=9)
        order = estimates.truth[:, -1, k].argsort()
        for n, place in enumerate(
            np.unique(np.linspace(0, len(order) - 1, SHOWN_TASKS, dtype=int))
        ):
            task = order[place]
            axes.plot(estimates.times, estimates.values[0][task, :, k], color=f"C{n}", linewidth=1)
            axes.plot(estimates.times, estimates.truth[task, :, k], f"C{n}--", linewidth=0.8)
    left_out = f", for the first {MAX_PANELS} entries" if len(verdicts) > MAX_PANELS else ""
    figure.suptitle(f"The estimate (solid) and the truth (dashed){left_out}", fontsize=10)
    save(figure, folder / "estimates.png")

"""The figures of a test."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from meta_rl.data.tasks import number_names, task_numbers
from meta_rl.reports.varied import plot_varied
from meta_rl.runs.results import Results
from meta_rl.runs.settings import Settings
from meta_rl.util.figures import label, legend_below, new_axes, save
from meta_rl.util.stats import t_interval

STEPS = "Rounds of adaptation"


def env_title(settings: Settings) -> str:
    """Returns under different physics do not compare, so they never share a panel."""
    name = str(settings.get("env", ""))
    return f"{name}, physics=fast" if settings.get("physics") == "fast" else name


def plot_test(results: Results, title: str, folder: Path) -> None:
    """`adaptation.png`, and `tasks.png` if a task is one or two numbers."""
    if results.varied:
        plot_varied(results, title, folder)
        return
    shown = [name for name in ("return", "success") if name in results.table]
    figure = Figure(figsize=(5.5 * len(shown), 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        label(axes, title, STEPS, name.capitalize())
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        values = results.table[name]
        axes.plot(values[:100].T, color="0.6", alpha=0.3, linewidth=0.7)
        lines = [(_means(axes, values, "C0o-"), f"mean of {len(values)} tasks, 95% interval")]
        if np.isfinite(wrong := results.table.get(f"wrong_task_{name}", np.nan)).any():
            from_start = np.column_stack([values[:, 0], np.asarray(wrong)[:, 1:]])
            lines.append((_means(axes, from_start, "C3s:"), "adapted to another task"))
        legend_below(axes, lines)
    save(figure, folder / "adaptation.png")
    if (places := task_places(results)) is not None:
        figure, axes = new_axes(title, "", "")
        legend_below(axes, draw_tasks(axes, places, results))
        save(figure, folder / "tasks.png")


def _means(axes: Axes, values: np.ndarray, style: str) -> Artist:
    mean, (low, high) = values.mean(0), t_interval(values)
    errors = np.abs([mean - low, high - mean])
    return axes.errorbar(range(len(mean)), mean, errors, fmt=style, capsize=4)[0]


def task_places(results: Results) -> np.ndarray | None:
    """[tasks, 1 or 2], if that is all that a task holds."""
    numbers: list[Any] = [task_numbers(task) for task in results.tasks or [None]]
    sizes = {0 if each is None else len(each) for each in numbers}
    return np.array(numbers) if sizes in ({1}, {2}) else None


def draw_tasks(axes: Axes, places: np.ndarray, results: Results) -> list[tuple[Artist, str]]:
    """Each task's return against its value. Gives the legend's entries."""
    returns, adapts = results.returns, results.returns.shape[1] > 1
    names = number_names((results.tasks or [0])[0])
    if places.shape[1] == 2:
        label(axes, axes.get_title(), *names)
        axes.locator_params(nbins=5)  # since the colour bar leaves little room
        dots = axes.scatter(places[:, 0], places[:, 1], c=returns[:, -1], s=30)
        axes.figure.colorbar(dots, ax=axes, label="Return after adaptation" if adapts else "Return")
        return []
    label(axes, axes.get_title(), names[0], "Return")
    series = {"before adaptation": (returns[:, 0], "0.6", "s")} if adapts else {}
    series["after adaptation" if adapts else "return"] = returns[:, -1], "C0", "o"
    if np.isfinite(wrong := results.table.get("wrong_task_return", returns * np.nan)).any():
        series["adapted to another task"] = wrong[:, -1], "C3", "x"
    return [
        (axes.scatter(places, y, color=colour, marker=marker, s=14), name)
        for name, (y, colour, marker) in series.items()
    ]


def pooled(tests: list[Results]) -> Results:
    """The tasks of several seeds as one test, at their first and last steps."""
    names = [name for name in tests[0].table if all(name in test.table for test in tests)]
    steps = [0, -1] if any(test.returns.shape[1] > 1 for test in tests) else [0]
    table = {name: np.vstack([test.table[name][:, steps] for test in tests]) for name in names}
    return Results(table, {}, [task for test in tests for task in test.tasks or [None]])

"""Figures. They are drawn without pyplot, so no screen is needed."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from meta_rl.core.files import atomic
from meta_rl.core.stats import bootstrap_interval

# Journals want fonts embedded as TrueType, and editors want an SVG's text left as text.
_FOR_PAPERS: Any = {"pdf.fonttype": 42, "svg.fonttype": "none"}


def env_title(settings: dict[str, Any]) -> str:
    """Returns under different physics do not compare, so they never share a panel."""
    return str(settings.get("env", "")) + ", physics=fast" * (settings.get("physics") == "fast")


def label(axes: Axes, title: str, xlabel: str, ylabel: str) -> Axes:
    """Users' text stays text: a `$` does not start a formula."""
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def new_axes(title: str, xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    return figure, label(figure.add_subplot(), title, xlabel, ylabel)


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file, rc_context(_FOR_PAPERS):
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def plot_adaptation(returns: np.ndarray, title: str, path: Path) -> None:
    """returns [tasks, steps + 1]: each task faintly, and their mean with its interval."""
    figure, axes = new_axes(title, "Gradient steps on an unseen task", "Return")
    steps, mean = np.arange(returns.shape[1]), returns.mean(0)
    low, high = bootstrap_interval(returns)
    axes.plot(steps, returns[:100].T, color="0.6", alpha=0.3, linewidth=0.7)
    label = f"mean of {len(returns)} tasks, 95% interval"
    axes.errorbar(
        steps, mean, np.abs([mean - low, high - mean]), marker="o", capsize=4, label=label
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    save(figure, path)


def plot_contexts(
    tracks: list[np.ndarray], contexts: list[int], title: str, labels: tuple[str, str], path: Path
) -> None:
    """Each episode's track [steps, 2], in the colour of its context."""
    figure, axes = new_axes(title, *labels)
    count = max(contexts) + 1
    colours = colormaps["tab10"] if count <= 10 else colormaps["turbo"].resampled(count)
    for track, context in zip(tracks, contexts, strict=True):
        axes.plot(*track.T, color=colours(context), alpha=0.5, linewidth=0.6)
    save(figure, path)

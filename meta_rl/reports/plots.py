"""The figure of a test."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from meta_rl.support.figures import new_axes, save
from meta_rl.support.stats import bootstrap_interval


def env_title(settings: dict[str, Any]) -> str:
    """Returns under different physics do not compare, so they never share a panel."""
    return str(settings.get("env", "")) + ", physics=fast" * (settings.get("physics") == "fast")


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

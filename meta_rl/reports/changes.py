"""The figure of a test whose tasks change during an episode."""

from pathlib import Path

from matplotlib.figure import Figure

from meta_rl.data.changes import OFFSETS, Change
from meta_rl.util.figures import label, save


def plot_change(change: Change, folder: Path) -> None:
    """`change.png`: the reward, the falls and the estimate around the moment of change."""
    titles = {"reward": "Reward in a step", "fallen": "Share of episodes fallen"}
    for name in (name for curves in change.curves.values() for name in curves):
        titles.setdefault(name, f"Estimate of {name.partition(':')[2]} (0 old, 1 new)")
    figure = Figure(figsize=(3.4 * len(titles), 3), layout="constrained")
    for k, (name, title) in enumerate(titles.items(), 1):
        axes = label(figure.add_subplot(1, len(titles), k), "", "Steps since the change", "")
        axes.set_title(title, parse_math=False, fontsize=9)
        axes.axvline(0, color="grey", linewidth=0.8)
        for (step, curves), style in zip(change.curves.items(), ("-", "--"), strict=False):
            if name in curves:
                axes.plot(OFFSETS, curves[name], style, label=f"step {step} of the test")
        if k == 1 and len(change.curves) > 1:
            axes.legend()
    figure.suptitle(f"Means over {change.episodes:,} episodes that reached a change", fontsize=10)
    save(figure, folder / "change.png")

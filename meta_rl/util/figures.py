"""What every figure shares. They are drawn without pyplot, so no screen is needed."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from meta_rl.util.files import atomic

# Journals want fonts embedded as TrueType, and editors want an SVG's text left as text.
_FOR_PAPERS: Any = {"pdf.fonttype": 42, "svg.fonttype": "none"}
MARKERS = "osD^vP<>X*"
Look = dict[str, Any]


class Shown(Figure):
    """A notebook shows a plain figure only once pyplot has been imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def looks(count: int) -> list[Look]:
    """A colour for each of so many lines, and a marker, so that they differ in grey too."""
    paired = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])
    colours = paired[:count] if count <= 20 else colormaps["turbo"](np.linspace(0, 1, count))
    return [
        {"color": tuple(colour), "marker": MARKERS[k % len(MARKERS)], "markersize": 4.5}
        for k, colour in enumerate(colours)
    ]


def label(axes: Axes, title: str, xlabel: str, ylabel: str) -> Axes:
    """Users' text stays text: a `$` does not start a formula."""
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def legend_below(axes: Axes, entries: Sequence[tuple[Any, str]]) -> None:
    """Under the axis's label, where it hides nothing. Each entry is an artist and its name."""
    if not entries:
        return
    artists, names = zip(*entries, strict=True)
    drop = ScaledTranslation(0, -0.5, axes.figure.dpi_scale_trans)  # in inches
    place: Any = {"bbox_to_anchor": (0.5, 0), "bbox_transform": axes.transAxes + drop}
    columns = 2 if max(map(len, names)) <= 32 else 1
    # Matplotlib would leave out a name that begins with an underscore.
    legend = axes.legend(
        artists,
        ["x"] * len(names),
        loc="upper center",
        ncols=columns,
        frameon=False,
        fontsize=8,
        **place,
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def new_axes(title: str, xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    return figure, label(figure.add_subplot(), title, xlabel, ylabel)


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file, rc_context(_FOR_PAPERS):
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)

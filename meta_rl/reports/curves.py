"""`meta-rl plot`: find runs, group those that differ only in their seed, and draw each group."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from meta_rl.reports import plots
from meta_rl.runs import config
from meta_rl.runs.config import Values
from meta_rl.support import figures
from meta_rl.support.errors import UserError, unknown
from meta_rl.support.formats import read_log
from meta_rl.support.stats import bootstrap_interval

AXES = {
    "steps": ("n_timesteps", "Env steps"),
    "time": ("Time", "Training time (s)"),
    "iterations": ("Itr", "Iterations"),
}
# What says how a run was carried out, not what it learns.
IGNORED = {"folder", "threads", "parallel", "envs_per_task", "num_shards", "format_strs", "n_itr"}
IGNORED |= {"max_steps", "snapshot_mode", "snapshot_gap", "ray_workers", "ray_address"}
IGNORED |= {"worker_threads", "exp_name", "device"}
Curve = tuple[np.ndarray, np.ndarray]


def _number(cell: Any) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return math.nan


def _columns(path: Path) -> dict[str, np.ndarray]:
    try:
        rows = read_log(path) if path.is_file() else []
    except UserError:
        raise UserError(f"{path} is not a CSV file; the plot's own name follows --out") from None
    return {key: np.array([_number(row[key]) for row in rows]) for key in (rows or [{}])[0]}


@dataclass
class Log:
    folder: Path
    settings: Values
    columns: dict[str, np.ndarray]

    @classmethod
    def read(cls, path: Path) -> "Log":
        params = path.with_name("params.json")
        values = config.read_file(params) if params.is_file() else {"path": str(path.parent)}
        settings = {key: config.plain(value) for key, value in values.items()}
        settings.setdefault("seed", str(path))
        return cls(path.parent, settings | {"folder": str(path.parent)}, _columns(path))

    @property
    def returns(self) -> list[str]:
        """The return's columns, from before adaptation to after it."""
        found = [
            key for key in self.columns if re.fullmatch(r"(Step_\d+-|train-)?AverageReturn", key)
        ]
        return sorted(found, key=lambda key: (len(key), key))

    def curve(self, x: str, y: str) -> Curve | None:
        if x not in self.columns or y not in self.columns:
            return None
        known = np.isfinite(self.columns[x]) & np.isfinite(self.columns[y])
        return (self.columns[x][known], self.columns[y][known]) if known.any() else None

    def adaptation(self) -> Curve | None:
        test = _columns(self.folder / "test" / "adaptation.csv")
        if not test:
            return None
        steps = np.unique(test["step"])
        return steps, np.array([test["return"][test["step"] == step].mean() for step in steps])


def find_logs(places: Sequence[Path]) -> list[Log]:
    paths: dict[Path, Path] = {}
    for place in places:
        if not (found := [place] if place.is_file() else sorted(place.rglob("progress.csv"))):
            raise UserError(f"there is no progress.csv in {place}")
        paths |= {path.resolve(): path for path in found}
    logs = [log for log in map(Log.read, paths.values()) if "offline_algo" not in log.settings]
    if not (logs := [log for log in logs if log.columns]):
        raise UserError("these runs have not logged a training iteration yet")
    return logs


def grouped(logs: Sequence[Log]) -> dict[str, list[Log]]:
    """By a label with the fewest keys that tell the groups apart."""
    keys = sorted({key for log in logs for key in log.settings} - {"seed"})
    keys.sort(key=lambda key: (key != "algo", key != "method", key in IGNORED, key == "folder"))

    def groups(by: list[str]) -> dict[str, list[Log]]:
        found = defaultdict(list)
        for log in logs:
            found[json.dumps([log.settings.get(key) for key in by])].append(log)
        return found

    chosen: list[str] = []
    for key in keys:
        seed = ["seed"] if key in IGNORED else []  # these only part runs that share their seed
        if len(groups([*chosen, *seed, key])) > len(groups([*chosen, *seed])):
            chosen.append(key)
    named = {}
    for members in groups(chosen).values():
        settings = members[0].settings
        words = [f"{key}={settings[key]}" for key in chosen if settings.get(key) is not None]
        name = ", ".join(words).removeprefix("algo=").removeprefix("path=")
        named[name or str(settings.get("algo", "run"))] = members
    return named


def _band(axes: Axes, curves: Sequence[Curve | None], **style: Any) -> None:
    """The mean over seeds and its 95% interval, as far as all of them have come."""
    if not (known := [curve for curve in curves if curve]):
        return
    first, last = max(x[0] for x, _ in known), min(x[-1] for x, _ in known)
    grid = np.unique(np.clip(known[0][0], min(first, last), last))
    values = np.array([np.interp(grid, *curve) for curve in known])  # [seeds, points]
    style.setdefault("marker", "o" if len(grid) < 2 else None)
    axes.plot(grid, values.mean(0), **style)
    if len(known) > 1:
        axes.fill_between(grid, *bootstrap_interval(values), color=style["color"], alpha=0.18, lw=0)


def plot_runs(
    places: Sequence[Path],
    out: Path,
    x: str = "steps",
    columns: Sequence[str] = (),
    adaptation: bool = False,
) -> Figure:
    """A row of panels for each env: the return or each of `columns`, then adaptation."""
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{out}: a plot's name ends in .png, .svg or .pdf")
    if x not in AXES:
        raise unknown("x axis", x, AXES)
    logs = find_logs(places)
    present = {key for log in logs for key in log.columns}
    if missing := [key for key in (AXES[x][0], *columns) if key not in present]:
        raise unknown("column", missing[0], filter(None, present))
    if not columns and not any(log.returns for log in logs):
        raise UserError("these logs have no column of returns: name one with --column")
    if adaptation and not any(log.adaptation() for log in logs):
        raise UserError("none of these runs has been tested: run `meta-rl test` on them first")
    envs = defaultdict(list)
    for log in logs:
        envs[plots.env_title(log.settings)].append(log)
    width = max(len(columns), 1) + adaptation
    figure = Figure(figsize=(5 * width, 3.4 * len(envs)), layout="constrained")
    rows = figure.subplots(len(envs), width, squeeze=False)
    for (env, members), row in zip(envs.items(), rows, strict=True):
        _draw_row(list(row), env, grouped(members), x, columns, adaptation)
    figures.save(figure, out)
    return figure


def _draw_row(
    row: list[Axes],
    env: str,
    groups: dict[str, list[Log]],
    x: str,
    columns: Sequence[str],
    adaptation: bool,
) -> None:
    (key, xlabel), legend = AXES[x], []
    for axes, ylabel in zip(row, columns or ["Return"], strict=False):
        figures.label(axes, env, xlabel, ylabel).xaxis.set_major_formatter(EngFormatter(sep=""))
    if adaptation:
        figures.label(row[-1], env, "Gradient steps on an unseen task", "Return")
        row[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    adapts = False
    for index, (name, logs) in enumerate(groups.items()):
        colour, returns = f"C{index}", [] if columns else logs[0].returns
        for axes, column in zip(row, columns or returns[-1:], strict=False):
            _band(axes, [log.curve(key, column) for log in logs], color=colour)
        if len(returns) > 1:
            before = [log.curve(key, returns[0]) for log in logs]
            _band(row[0], before, color=colour, linestyle="--", linewidth=0.9)
            adapts = True
        if adaptation:
            _band(row[-1], [log.adaptation() for log in logs], color=colour, marker="o")
        seeds = f" ({len(logs)} seeds)" * (len(logs) > 1)
        legend.append((Line2D([], [], color=colour), name + seeds))
    if adapts:
        dashed = Line2D([], [], color="0.3", linestyle="--", linewidth=0.9)
        legend.append((dashed, "before adaptation"))
    for text in row[0].legend(*zip(*legend, strict=True), frameon=False, fontsize=8).get_texts():
        text.set_parse_math(False)

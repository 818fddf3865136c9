"""`meta-rl plot`: a line for each group of seeds, and a row of panels for each env."""

import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from meta_rl.reports import plots
from meta_rl.reports.logs import (
    MINUTES,
    PROBLEM_KEYS,
    Curve,
    Folders,
    RunLog,
    as_paths,
    find_logs,
    finite_curve,
    grouped,
    read_columns,
    renamed,
)
from meta_rl.reports.varied import BEFORE, INTERVAL, draw_varied
from meta_rl.rollout.evaluation import OURS, WRONG
from meta_rl.runs.results import Results
from meta_rl.util import figures
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.formats import csv_rows
from meta_rl.util.stats import t_interval

AXES = {
    "steps": ("n_timesteps", "Env steps"),
    "time": ("Time", "Training time (s)"),
    "minutes": (MINUTES, "Training time (minutes)"),
    "iterations": ("Itr", "Iterations"),
}
MAX_POINTS = 1000  # a longer curve is averaged down to this many
MAX_MARKERS = 12  # on one line
SAME_FOR_ALL = ["protocol", "test_seed", "checkpoint", "split", "given_tasks", "tasks"]
SAME_FOR_ALL += ["deterministic", "vary", "units"]
SAME_FOR_SEEDS = "changed", "inner_lr"
MISLED = {"linestyle": ":", "linewidth": 1.2}
BAND: dict[str, Any] = {"alpha": 0.18, "linewidth": 0}


def plot(
    folders: Folders,
    out: str | Path | None = None,
    x: str = "steps",
    columns: str | Sequence[str] = (),
    adaptation: bool = False,
    *,
    validation: bool = False,
    by_task: bool = False,
    vary: str | Sequence[str] = (),
    smooth: int = 1,
    log_x: bool = False,
    labels: Sequence[str] = (),
    title: str | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
) -> Figure:
    """The figure of `meta-rl plot`. What has to be left out gets a warning.

    Args:
        folders: Runs, or folders that hold runs. One needs no list.
        out: A `.png`, `.svg` or `.pdf` file to save it in. None saves nothing.
        x: `steps`, `time`, `minutes` or `iterations`. Several, with commas, get a panel each.
        columns: Columns to draw in place of the return. `success` means `Step_k-success`. The
            env's metrics also take its place in the panels of tests and of validation.
        adaptation: Whether to add a panel of the latest tests.
        validation: Whether to add a panel of the validation curves.
        by_task: Whether to add, for each group, the test's return against the task's value.
        vary: Entries of the task. Each gets a panel of the latest tests that varied it, and there
            are then no training curves.
        smooth: Each point of a training curve is the mean of up to this many iterations.
        log_x: Whether the training curves have a logarithmic x axis.
        labels: The groups' names, in order or each as `NAME=TEXT`.
        title: In place of the env's name.
        xlabel: That of the training curves, or of the varied entry.
        ylabel: Likewise.
    """
    if out and Path(out).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{out}: a plot's name ends in .png, .svg or .pdf")
    columns, vary = ([each] if isinstance(each, str) else list(each) for each in (columns, vary))
    if valued := [name for name in vary if "=" in name]:
        raise UserError(f"{valued[0]}: give the values to `test` or `report`, and plot the name")
    if strangers := [name for name in x.split(",") if name not in AXES]:
        raise unknown("x axis", strangers[0], AXES)
    xs = dict(AXES[name] for name in x.split(","))
    if not (logs := [log for log in find_logs(as_paths(folders)) if log.names]):
        raise UserError("these runs have not logged a training iteration yet")
    if adaptation or by_task or vary:
        for log in logs:
            log.load([])  # its count of iterations tells whether a test is stale
    known = {name for log in logs for name in log.varied()} if vary else set()
    if known and (strangers := [name for name in vary if name not in known]):
        raise unknown("varied entry", strangers[0], known)
    tested = _tested_columns(logs, vary or [""]) if adaptation or by_task or vary else set()
    validated = _validated_columns(logs) if validation else set()
    curves = [] if vary else _loaded(logs, list(xs), columns, tested | validated)
    if vary and (strangers := [name for name in columns if tested and name not in tested]):
        raise unknown("column", strangers[0], tested, 3)
    scores = [name for name in columns if name in tested] or ["return"]
    checks = ([name for name in columns if name in validated] or ["return"]) * validation
    envs = defaultdict(list)
    for log in logs:
        envs[plots.env_title(log.settings)].append(log)
    rows = {env: grouped(members, shown=PROBLEM_KEYS) for env, members in envs.items()}
    names = renamed(list({name: None for groups in rows.values() for name in groups}), labels)
    looks = dict(zip(names, figures.looks(len(names)), strict=True))
    most = max(map(len, rows.values()))
    width = len(curves) * len(xs) + len(checks) + (adaptation + len(vary)) * len(scores)
    width += by_task * most
    first_x = next(iter(xs))
    size = 5 * width, (3.6 + 0.15 * most) * len(rows)
    figure = figures.Shown(figsize=size, layout="constrained")
    grid = figure.subplots(len(rows), width, squeeze=False)
    for (env, members), cells in zip(rows.items(), grid, strict=True):
        groups = [_Group(names[name], looks[name], each) for name, each in members.items()]
        row = _Row(groups, list(cells), env if title is None else title, first_x)
        for column, key in itertools.product(curves, xs):
            axis_names = xlabel or xs[key], ylabel or (column if columns else "Return")
            row.training(key, column, *axis_names, smooth, log_x)
        for name, column in itertools.product(vary, scores):
            row.varied(name, column, xlabel, ylabel)
        for column in checks:
            row.validation(xlabel or xs[first_x], column)
        for column in scores * adaptation:
            row.adaptation(column)
        if by_task:
            row.by_task()
        row.finish()
    if out:
        figures.save(figure, Path(out))
    return figure


def _tested_columns(logs: list[RunLog], entries: Sequence[str]) -> set[str]:
    tests = filter(None, (log.test(name) for log in logs for name in entries))
    return {name for test in tests for name in (*OURS, *test.metrics)}


def _validated_columns(logs: list[RunLog]) -> set[str]:
    paths = [path for log in logs if (path := log.folder / "validation.csv").is_file()]
    return {name for path in paths for name in next(csv_rows(path), {})}


def _loaded(logs: list[RunLog], xs: list[str], columns: list[str], others: set[str]) -> list[str]:
    """Reads the training curves, and names them. A column among `others` need not have one."""

    def logged(name: str) -> bool:
        return any(log.column_names(name) for log in logs)

    curves = [name for name in columns if logged(name) or name not in others]
    if missing := [name for name in (*xs, *curves) if not logged(name)]:
        known = {re.sub(r"^Step_\d+-", "", name) for log in logs for name in log.names}
        raise unknown("column", missing[0], known | others, 3)
    if not columns and not logged("AverageReturn"):
        raise UserError("these logs have no column of returns: name one with --column")
    curves = curves if columns else ["AverageReturn"]
    for log in logs:
        log.load([*xs, *(key for name in curves for key in log.column_names(name))])
    for x, name in itertools.product(xs, curves):
        if not any(log.curve(x, key) for log in logs for key in log.column_names(name)):
            raise UserError(f"no row of these logs has a number for both {x} and {name}")
    return curves


def _heading(column: str) -> str:
    return "Return" if column == "return" else column


@dataclass
class _Group:
    name: str
    look: figures.Look
    logs: list[RunLog]


class _Row:
    """One env's panels. Each method fills the next free one."""

    def __init__(self, groups: list[_Group], free: list[Axes], title: str, x: str) -> None:
        self.groups, self.first, self.free, self.title, self.x = groups, free[0], free, title, x
        self.seeds: dict[str, int] = {}  # the groups that have a line
        self.tested_with: dict[str, str] = {}  # the groups whose tests had keys of their own
        self.styles: dict[str, dict[str, Any]] = {}

    def _panel(self, xlabel: str, ylabel: str, log_x: bool = False) -> Axes:
        axes = figures.label(self.free.pop(0), self.title, xlabel, ylabel)
        axes.set_xscale("log" if log_x else "linear")
        thousands = EngFormatter(sep="")
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if abs(x) < 1 else thousands(x))
        return axes

    def _draw(self, axes: Axes, group: _Group, curves: list[Any], what: str) -> None:
        for log, curve in zip(group.logs, curves, strict=True):
            if not curve:
                warnings.warn(f"{log.folder} has no {what}, and is left out there", stacklevel=1)
        if known := [curve for curve in curves if curve]:
            self.seeds.setdefault(group.name, len(known))
            _band(axes, known, **group.look)

    def _aside(self, axes: Axes, group: _Group, curves: list[Any], name: str, style: Any) -> None:
        if known := [curve for curve in curves if curve]:
            self.styles[name] = style
            _band(axes, known, color=group.look["color"], **style)

    def training(
        self, x: str, column: str, xlabel: str, ylabel: str, smooth: int, log_x: bool
    ) -> None:
        axes = self._panel(xlabel, ylabel, log_x)
        for group in self.groups:
            steps = [
                [_smoothed(log.curve(x, key), smooth) for key in log.column_names(column)] or [None]
                for log in group.logs
            ]
            self._draw(axes, group, [curves[-1] for curves in steps], f"numbers for {column}")
            before = [curves[0] for curves in steps if len(curves) > 1]
            self._aside(axes, group, before, "before adaptation", BEFORE)

    def validation(self, xlabel: str, column: str) -> None:
        axes = self._panel(xlabel, f"{_heading(column)} on validation tasks")
        for group in self.groups:
            curves = [_validation(log, self.x, column) for log in group.logs]
            self._draw(axes, group, curves, "validation curve")
        if not axes.lines:
            raise UserError(f"no run of {self.title} has been validated: train with eval_every=N")

    def _tests(self, vary: str = "", column: str = "return") -> list[list[Results | None]]:
        """Each group's latest tests, which must compare. A method may have keys of its own."""
        tests = [[log.test(vary) for log in group.logs] for group in self.groups]
        tests = [[t if t and column in t.table else None for t in seeds] for seeds in tests]
        _check_alike(self.title, [test for seeds in tests for test in seeds], SAME_FOR_ALL)
        for group, seeds in zip(self.groups, tests, strict=True):
            _check_alike(group.name, seeds, SAME_FOR_SEEDS)
        own = [_own_keys(seeds) for seeds in tests]
        if len({keys for keys in own if keys is not None}) > 1:
            self.tested_with = {g.name: k for g, k in zip(self.groups, own, strict=True) if k}
        return tests

    def varied(
        self, name: str, column: str, xlabel: str | None = None, ylabel: str | None = None
    ) -> None:
        lines = []
        for group, found in zip(self.groups, self._tests(name, column), strict=True):
            for log in (log for log, test in zip(group.logs, found, strict=True) if not test):
                warnings.warn(f"{log.folder} has no test of {name}, and is left out", stacklevel=1)
            _check_alike(group.name, found, ["steps"])
            if tests := [test for test in found if test]:
                lines.append((group.name + self._keys_of(group), group.look, tests))
        if not lines:
            raise UserError(f"{_UNTESTED.format(self.title)}, with --vary {name}=A,B,C")
        names = self.title, xlabel or name, ylabel or _heading(column)
        axes = figures.label(self.free.pop(0), *names)
        figures.legend_below(axes, draw_varied(axes, lines, column))

    def _latest_varied(self) -> str:
        return next((test.varied for tests in self._tests() for test in tests if test), "")

    def adaptation(self, column: str) -> None:
        if name := self._latest_varied():
            self.varied(name, column)
            return
        axes = self._panel(plots.STEPS, _heading(column))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        found = self._tests(column=column)
        rounds = max((t.returns.shape[1] for tests in found for t in tests if t), default=1)
        for group, tests in zip(self.groups, found, strict=True):
            own = [test and _by_step(test.table[column], rounds) for test in tests]
            self._draw(axes, group, own, "test since it was last trained")
            wrong = [
                _by_step(np.column_stack([t.table[column][:, 0], t.table[WRONG + column][:, 1:]]))
                for t in tests
                if t and np.isfinite(t.table.get(WRONG + column, np.nan)).any()
            ]
            self._aside(axes, group, wrong, "adapted to another task", MISLED)
        if not axes.lines:
            raise UserError(_UNTESTED.format(self.title))

    def by_task(self) -> None:
        if name := self._latest_varied():
            self.varied(name, "return")
            return
        for group, found in zip(self.groups, self._tests(), strict=True):
            if not (tests := [test for test in found if test]):
                raise UserError(_UNTESTED.format(group.name))
            pooled = plots.pooled(tests)
            if (places := plots.task_places(pooled)) is None:
                raise UserError(f"a task of {self.title} is not one or two numbers")
            axes = figures.label(self.free.pop(0), f"{self.title}: {group.name}", "", "")
            figures.legend_below(axes, plots.draw_tasks(axes, places, pooled))

    def _keys_of(self, group: _Group) -> str:
        return f", tested with {keys}" if (keys := self.tested_with.get(group.name)) else ""

    def finish(self) -> None:
        entries: list[tuple[Line2D | Patch, str]] = []
        for group in self.groups:
            if seeds := self.seeds.get(group.name):
                name = group.name + (f" ({seeds} seeds)" if seeds > 1 else "")
                entries.append((Line2D([], [], **group.look), name + self._keys_of(group)))
        entries += [(Line2D([], [], color="0.3", **s), name) for name, s in self.styles.items()]
        if max(self.seeds.values(), default=0) > 1:
            entries.append((Patch(color="0.3", **BAND), INTERVAL))
        figures.legend_below(self.first, entries)
        for axes in self.free:
            axes.remove()


_UNTESTED = "no run of {} has been tested since it was last trained: run `meta-rl test` first"


def _check_alike(name: str, tests: list[Results | None], keys: Sequence[str]) -> None:
    for key in keys:
        if len({repr(test.settings.get(key)) for test in tests if test}) > 1:
            what = "the release that made them" if key == "protocol" else key
            same = ", with the same test_seed=N" if key == "test_seed" else ""
            same = ", with the same rules as randomize=" if key == "units" else same
            raise UserError(
                f"the latest tests of {name} differ in {what}: run `meta-rl test` alike on "
                f"each{same}"
            )


def _own_keys(tests: list[Results | None]) -> str | None:
    """What a group's tests changed, as text. None if it has no test."""
    for test in filter(None, tests):
        rates = test.settings.get("inner_lr")
        keys = test.settings.get("changed", {}) | ({"inner_lr": rates} if rates else {})
        return ", ".join(f"{key}={value}" for key, value in keys.items())
    return None


def _by_step(returns: np.ndarray, rounds: int = 1) -> Curve:
    """The one score of a test without steps is a level line, `rounds` points long."""
    means = returns.mean(0)
    means = np.repeat(means, rounds) if len(means) == 1 else means
    return np.arange(len(means)), means


def _validation(log: RunLog, x: str, column: str) -> Curve | None:
    if not (path := log.folder / "validation.csv").is_file() or not (axis := log.curve("Itr", x)):
        return None
    found = read_columns(path, ["iteration", column])
    return finite_curve(np.interp(found["iteration"] - 1, *axis), found[column])


def _smoothed(curve: Curve | None, window: int) -> Curve | None:
    """The mean of each point and the `window - 1` before it, as far as there are any."""
    if not curve or window <= 1:
        return curve
    sums, ends = np.append(0, np.cumsum(curve[1])), np.arange(1, len(curve[1]) + 1)
    starts = np.maximum(ends - window, 0)
    return curve[0], (sums[ends] - sums[starts]) / (ends - starts)


def _band(axes: Axes, curves: Sequence[Curve], **style: Any) -> None:
    """The mean over seeds and its 95% interval, as far as all of them have come."""
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.clip(curves[0][0], min(first, last), last))
    table = np.array([grid, *(np.interp(grid, *curve) for curve in curves)])
    if len(grid) > MAX_POINTS:
        table = np.column_stack([part.mean(1) for part in np.array_split(table, MAX_POINTS, 1)])
    grid, values = table[0], table[1:]  # [points], [seeds, points]
    style.setdefault("marker", "o" if len(grid) < 2 else None)
    axes.plot(grid, values.mean(0), markevery=-(-len(grid) // MAX_MARKERS), **style)
    if len(curves) > 1:
        axes.fill_between(grid, *t_interval(values), color=style["color"], **BAND)

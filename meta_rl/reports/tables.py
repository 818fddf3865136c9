"""`meta-rl report`: a row for each group of seeds, as Markdown, LaTeX or CSV."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meta_rl.reports import plots
from meta_rl.reports.logs import IGNORED, RunLog, find_logs, grouped, renamed
from meta_rl.runs.run import Run, opened_for_test
from meta_rl.runs.testing import Plan, steps_are_episodes
from meta_rl.support.errors import UserError, unknown
from meta_rl.support.formats import as_text, csv_text
from meta_rl.support.stats import bootstrap_interval, interquartile_mean, t_interval

HEADINGS = {
    "steps": "Steps",
    "minutes": "Minutes",
    "before": "Before",
    "after": "After",
    "wrong_task": "Wrong task",
    "own_minus_wrong": "Own - wrong",
    "success": "Success",
    "trial": "Whole trial",
    "success_before": "Success before",
    "wrong_task_success": "Success, wrong task",
    "final_success": "Success at the end",
}
COSTS = "steps", "minutes"  # these get no interval


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None


class Row(NamedTuple):
    name: str
    seeds: int
    cells: dict[str, Estimate]
    fine_tuned: bool = False  # it was not trained to adapt, and yet its test takes steps


@dataclass
class Study:
    """Runs to be tested alike.

    Args:
        plan: The test. A run's stored one is used if it is that test, of the same weights.
        keys: Config keys for the tests. One that is written `LABEL:KEY` goes only to the runs with
            that label.
        checkpoint: The weights to test: `last` or `best`.
        tell: Gets each notice.
    """

    plan: Plan
    keys: Mapping[str, Any]
    checkpoint: str
    tell: Callable[[str], None]

    def rows(
        self, places: Sequence[Path], iqm: bool = False, labels: Sequence[str] = ()
    ) -> list[Row]:
        if files := [place for place in places if place.is_file()]:
            raise UserError(f"{files[0]} is no run folder; the table's own name follows --out")
        groups = grouped(find_logs(places, "versions.json"), IGNORED)
        names, rows = renamed(groups, labels), []
        known = {_label(log) for logs in groups.values() for log in logs}
        if strays := {key.rpartition(":")[0] for key in self.keys} - known - {""}:
            raise UserError(f"none of these runs has the label {min(strays)!r}")
        runs = {
            name: [run for log in logs if (run := self._trained(log))]
            for name, logs in groups.items()
        }
        any_size = not self.plan.tasks and self._tested_alike(
            [r for each in runs.values() for r in each]
        )
        for name in groups:
            seeds = [self._figures(run, any_size) for run in runs[name]]
            keys = [key for key in HEADINGS if seeds and all(key in seed for seed in seeds)]
            cells = {key: _estimate(np.array([seed[key] for seed in seeds]), iqm) for key in keys}
            fine_tuned = any(map(self._fine_tuned, runs[name]))
            rows += [Row(names[name], len(seeds), cells, fine_tuned)] if seeds else []
        if not rows:
            raise UserError("none of these runs has been trained yet")
        return rows

    def _keys(self, log: RunLog) -> dict[str, Any]:
        """The keys for all runs, and over them those for this run's label."""
        own = f"{_label(log)}:"
        shared = {key: value for key, value in self.keys.items() if ":" not in key}
        return shared | {k.removeprefix(own): v for k, v in self.keys.items() if k.startswith(own)}

    def _trained(self, log: RunLog) -> Run | None:
        run = opened_for_test(log.folder, self._keys(log), self.checkpoint, self.plan.steps)
        for notice in run.experiment.notices:
            self.tell(f"{log.folder}: {notice}")
        if not run.trainer.itr:
            self.tell(f"{log.folder} has no checkpoint, and is left out")
        return run if run.trainer.itr else None

    def _plan(self, run: Run) -> Plan:
        """A method that cannot adapt takes no steps, however many the others take."""
        return self.plan if run.trainer.algo.adapts else replace(self.plan, steps=0)

    def _fine_tuned(self, run: Run) -> bool:
        trainer, steps = run.trainer, self._plan(run).steps
        plain = trainer.algo.single_task and not trainer.policy.has_memory
        return plain and bool(run.default_steps if steps is None else steps)

    def _tested_alike(self, runs: list[Run]) -> bool:
        """Whether every run has a stored test, and all of them on equally many tasks."""
        stored = [run.stored_results(self._plan(run), any_size=True) for run in runs]
        return all(stored) and len({len(each.returns) for each in stored if each}) == 1

    def _figures(self, run: Run, any_size: bool) -> dict[str, float]:
        trainer = run.trainer
        if (results := run.stored_results(self._plan(run), any_size)) is None:
            self.tell(f"testing {run.folder}")
            results = run.results(self._plan(run))
            try:
                results.write(run.test_folder)
                plots.plot_test(results, plots.env_title(run.experiment.settings), run.test_folder)
            except OSError as error:
                self.tell(f"that test was not saved: {error}")
        if trainer.progress < 1 and results.settings["checkpoint"] == "last":
            self.tell(
                f"{run.folder} is unfinished: it counts as it is after {trainer.itr} iterations"
            )
        last = {key: values[:, -1].mean() for key, values in results.table.items()}
        figures = {"steps": trainer.n_timesteps, "minutes": trainer.elapsed / 60}
        figures |= {"before": results.returns[:, 0].mean(), "after": last["return"]}
        figures |= {"wrong_task": last.get("wrong_task_return", np.nan)}
        figures |= {"own_minus_wrong": figures["after"] - figures["wrong_task"]}
        figures |= {key: last[key] for key in last if key.endswith("success") and key in HEADINGS}
        if "wrong_task_success" in last:
            figures["success_before"] = results.table["success"][:, 0].mean()
        episodes = trainer.sampler.trial_episodes
        if steps_are_episodes(run.experiment) and episodes <= results.returns.shape[1]:
            figures["trial"] = results.returns[:, :episodes].sum(1).mean()
        return {key: float(value) for key, value in figures.items() if not np.isnan(value)}


def _label(log: RunLog) -> str:
    return str(log.settings.get("label") or "")


def _estimate(values: np.ndarray, iqm: bool) -> Estimate:
    if len(values) < 2:
        return Estimate(values[0], None)
    if iqm:
        return Estimate(interquartile_mean(values), bootstrap_interval(values, interquartile_mean))
    return Estimate(values.mean(), t_interval(values))


def caption(rows: Sequence[Row], iqm: bool, keys: Sequence[str]) -> str:
    """One line, so that it stays a comment in LaTeX. `keys` are the tests' KEY=VALUE words."""
    sentences = []
    if any(row.seeds > 1 for row in rows):
        middle, kind = ("interquartile mean", "bootstrap") if iqm else ("mean", "Student's t")
        sentences.append(f"Each cell is the {middle} over seeds, with its 95% {kind} interval.")
    if any(row.seeds == 1 for row in rows):
        sentences.append("A row from one seed has no interval.")
    if plain := [row.name for row in rows if row.fine_tuned]:
        sentences.append(
            f"Read Before for {' and '.join(plain)}: the later columns are after fine-tuning."
        )
    if keys:
        sentences.append(f"The tests had {', '.join(keys)}.")
    return " ".join(" ".join(sentences).split())


def _shown(key: str, cell: Estimate | None) -> str:
    if cell is None:
        return ""
    if key == "steps":
        return f"{cell.value / 1e6:.1f}M" if cell.value >= 1e6 else f"{cell.value:,.0f}"
    digits = 1 if key == "minutes" or abs(cell.value) >= 10 else 2
    ends = ", ".join(f"{end:.{digits}f}" for end in cell.interval or ())
    return f"{cell.value:.{digits}f}" + (f" [{ends}]" if ends and key not in COSTS else "")


def _lines(rows: Sequence[Row], escaped: Callable[[str], str]) -> list[list[str]]:
    """The heading and the rows as text, without the columns that no row has."""
    keys = [key for key in HEADINGS if any(key in row.cells for row in rows)]
    lines = [["Group", "Seeds", *(HEADINGS[key] for key in keys)]]
    for name, seeds, cells, _ in rows:
        figures = [_shown(key, cells.get(key)) for key in keys]
        lines.append([escaped(" ".join(name.split())), str(seeds), *figures])
    return lines


def markdown(rows: Sequence[Row], note: str) -> str:
    # An underscore within a word means nothing to Markdown, and keys are full of them.
    special = r"[\\`*|<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_])"
    escaped = functools.partial(re.sub, special, r"\\\g<0>")
    heading, *body = _lines(rows, escaped)
    lines = [heading, ["---"] * len(heading), *body]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{escaped(note)}\n"


_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[*"}  # after a line break, these would be its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def latex(rows: Sequence[Row], note: str) -> str:
    """A `tabular` that needs no package."""
    heading, *body = (
        " & ".join([name, *(cell.replace("-", "$-$") for cell in cells)]) + r" \\"
        for name, *cells in _lines(rows, lambda text: text.translate(_LATEX))
    )
    begin = rf"\begin{{tabular}}{{l{'r' * heading.count('&')}}}"
    lines = [f"% {note}", begin, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def csv(rows: Sequence[Row], note: str) -> str:
    """In full precision, with each interval as the columns `…_low` and `…_high`."""
    records = []
    for name, seeds, cells, _ in rows:
        record: dict[str, Any] = {"group": as_text(name), "seeds": seeds}
        for key in HEADINGS:
            value, interval = cells.get(key, ("", None))
            record[key] = value
            if key not in COSTS:
                record[f"{key}_low"], record[f"{key}_high"] = interval or ("", "")
        records.append(record)
    return csv_text(records, list(records[0]))


FORMATS: Mapping[str, Callable[[Sequence[Row], str], str]] = {
    "markdown": markdown,
    "latex": latex,
    "csv": csv,
}
SUFFIXES = {".tex": "latex", ".csv": "csv"}


def chosen_format(name: str | None, out: Path | None) -> str:
    name = name or SUFFIXES.get(out.suffix.lower() if out else "", "markdown")
    if name not in FORMATS:
        raise unknown("format", name, FORMATS)
    return name

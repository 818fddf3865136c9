"""`meta-rl report`: testing runs alike, and a row for each group of seeds."""

import contextlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from meta_rl.reports import plots
from meta_rl.reports.logs import (
    IGNORED,
    PROBLEM_KEYS,
    Folders,
    RunLog,
    as_paths,
    find_logs,
    grouped,
    renamed,
)
from meta_rl.reports.tables import COSTS, HEADINGS, caption
from meta_rl.rollout.evaluation import OURS, WRONG
from meta_rl.runs import catalog
from meta_rl.runs.catalog import RunKeys
from meta_rl.runs.results import Results
from meta_rl.runs.run import Run, opened_for_test
from meta_rl.runs.testing import Plan, steps_are_episodes
from meta_rl.runs.warm_start import earlier_steps
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.keys import Role
from meta_rl.util.stats import interquartile_interval, interquartile_mean, t_interval

STEP_KEYS = {
    *catalog.having(Role.ADAPT),
    "adaptation_episodes",
}  # these mean nothing without a step
FINISHED = "100%"


def report(
    folders: Folders,
    column: str = "return",
    *,
    iqm: bool = False,
    labels: Sequence[str] = (),
    steps: int | None = None,
    tasks: int | None = None,
    split: str = "test",
    task_file: str | Path | None = None,
    vary: Mapping[str, Sequence[float]] | None = None,
    checkpoint: Literal["last", "best"] = "last",
    deterministic: bool = False,
    fine_tune: bool = False,
    keys: Mapping[str, Any] | None = None,
    tell: Callable[[str], None] = lambda notice: print(notice, file=sys.stderr),
) -> pd.DataFrame:
    """The table of `meta-rl report`, with a row for each group of runs that differ in their seed.

    Its columns are [those of the CSV](reference/commands.md#report), and `attrs["caption"]` says
    how it was made. Runs that have no such test yet are tested first.

    Args:
        folders: Runs, or folders that hold runs. One needs no list.
        column: What is scored: the return, or one of the env's metrics.
        iqm: Whether to take the interquartile mean over seeds, or else the mean.
        labels: The groups' names, in order or each as `NAME=TEXT`.
        steps: The rounds of adaptation. None takes each run's default.
        tasks: How many tasks. None takes 40, or all of a set.
        split: Which tasks: `train`, `validation` or `test`.
        task_file: A JSON or YAML list of tasks, in place of a split.
        vary: One entry of the task, with values to hold it at. Each value gets its own rows.
        checkpoint: The last weights, or those that scored best in validation.
        deterministic: Whether to score mean actions.
        fine_tune: Whether the runs that were not trained to adapt take steps too.
        keys: Config keys for the tests. One that is written `LABEL:KEY` is for that label alone.
        tell: A function that gets each notice.
    """
    given = Path(task_file) if task_file else None
    plan = Plan(steps, None, deterministic, tasks, split, given, vary=vary)
    study = Study(plan, keys or {}, checkpoint, tell, fine_tune, column)
    table = study.table(as_paths(folders), iqm, labels)
    table.attrs["caption"] = caption(table, column, iqm, keys or {})
    return table


@dataclass
class _Entry:
    """One run, and how it is tested."""

    log: RunLog
    run: Run
    plan: Plan

    def stored(self, any_size: bool, column: str = "return") -> Results | None:
        if not (results := self.run.stored_results(self.plan, any_size)):
            return None
        # Until format 7, the control had none of the env's metrics.
        lacking = WRONG + "return" in results.table and WRONG + column not in results.table
        return None if lacking and column in results.table else results


@dataclass
class Study:
    """Runs to be tested alike.

    Args:
        plan: The test. A run's stored one is used if it is that test, of the same weights.
        keys: Config keys for the tests. One that is written `LABEL:KEY` goes only to the runs with
            that label.
        checkpoint: The weights to test: `last` or `best`.
        tell: Gets each notice.
        fine_tune: Whether the runs that were not trained to adapt take steps too.
        column: What is scored: the return, or a metric of the env's.
    """

    plan: Plan
    keys: Mapping[str, Any]
    checkpoint: str
    tell: Callable[[str], None]
    fine_tune: bool = False
    column: str = "return"

    def table(self, places: Sequence[Path], iqm: bool, labels: Sequence[str]) -> pd.DataFrame:
        """Runs share a row only if they differ in nothing but their seed."""
        if files := [place for place in places if place.is_file()]:
            raise UserError(f"{files[0]} is no run folder; the table's own name follows --out")
        groups = grouped(logs := find_logs(places, "versions.json"), IGNORED)
        names = renamed(groups, labels)
        if strays := {key.rpartition(":")[0] for key in self.keys} - {"", *map(_label, logs)}:
            raise UserError(f"none of these runs has the label {min(strays)!r}")
        entries = self._entries([log for members in groups.values() for log in members])
        any_size = not self.plan.tasks and _tested_alike(entries)
        name_of = {log.folder: name for name, members in groups.items() for log in members}
        for entry in entries if self.column not in OURS else ():
            if not (entry.log.column_names(self.column) or entry.stored(any_size)):
                self._check_column(entry, entry.run.results(Plan(steps=0, tasks=1)))
        records = []
        for entry in entries:
            results = entry.stored(any_size, self.column) or self._tested(entry)
            self._check_column(entry, results)
            tuned = results.settings["steps"] and not entry.run.trainer.algo.learns_to_adapt
            name = names[name_of[entry.log.folder]] + ", fine-tuned" * bool(tuned)
            shared = {"group": name, "task_set": results.settings["task_set"]}
            shared |= {"key": name_of[entry.log.folder]} | _conditions(entry, results)
            parts = results.by_value() if results.varied else [(0.0, results)]
            for value, part in dict(parts).items():
                records.append(shared | {"varied": value} | _figures(entry.run, part, self.column))
        table = _over_seeds(pd.DataFrame(records), iqm)
        if not self.plan.vary:
            return table.drop(columns="varied")
        table.attrs["varied"] = next(iter(self.plan.vary))
        return table

    def _check_column(self, entry: _Entry, results: Results) -> None:
        if self.column not in (known := [*OURS, *results.metrics]):
            raise unknown(f"column of a test of {entry.log.folder}:", self.column, known, 3)

    def _entries(self, logs: list[RunLog]) -> list[_Entry]:
        """Those of the runs that have been trained, all with one `test_seed`."""
        opened = []
        for log in logs:
            keys = {key: value for key, value in self._keys(log).items() if key not in STEP_KEYS}
            if (run := opened_for_test(log.folder, keys, self.checkpoint)).trainer.itr:
                opened.append((log, keys, run))
            else:
                self.tell(f"{log.folder} has no checkpoint, and is left out")
        if not opened:
            raise UserError("none of these runs has been trained yet")
        seeds = {run.experiment.settings["test_seed"] for *_, run in opened}
        shared = {"test_seed": RunKeys.test_seed} if len(seeds) > 1 else {}
        # Where no run adapts, steps and their keys can only mean fine-tuning.
        asked = bool(self.plan.steps or STEP_KEYS & self.keys.keys())
        tune_all = self.fine_tune or (
            asked and not any(run.trainer.algo.learns_to_adapt for *_, run in opened)
        )
        entries = []
        for log, first_keys, run in opened:
            keys, plan = self._keys(log), self.plan
            named = any(f"{_label(log)}:{key}" in self.keys for key in STEP_KEYS)
            if not run.trainer.algo.learns_to_adapt:
                tuned = (tune_all or named) and bool(run.trainer.algo.adapts_by)
                steps = 1 if plan.steps is None else plan.steps
                keys, plan = keys if tuned else first_keys, replace(plan, steps=steps * tuned)
            if (keys := shared | keys) != first_keys:
                run = opened_for_test(log.folder, keys, self.checkpoint, plan)
            for notice in run.experiment.notices:
                self.tell(f"{log.folder}: {notice}")
            entries.append(_Entry(log, run, plan))
        return entries

    def _keys(self, log: RunLog) -> dict[str, Any]:
        """The keys for all runs, and over them those for this run's label."""
        own = f"{_label(log)}:"
        shared = {key: value for key, value in self.keys.items() if ":" not in key}
        return shared | {k.removeprefix(own): v for k, v in self.keys.items() if k.startswith(own)}

    def _tested(self, entry: _Entry) -> Results:
        run = entry.run
        self.tell(f"testing {run.folder}")
        results = run.results(entry.plan)
        try:
            with results.saved(run.test_folder):
                plots.plot_test(results, plots.env_title(run.experiment.settings), run.test_folder)
        except OSError as error:
            self.tell(f"that test was not saved: {error}")
        return results


def _label(log: RunLog) -> str:
    return str(log.settings.get("label") or "")


def _tested_alike(entries: list[_Entry]) -> bool:
    """Whether every run has a stored test, and all of them on equally many tasks."""
    stored = [entry.stored(any_size=True) for entry in entries]
    return all(stored) and len({each.settings["tasks"] for each in stored if each}) == 1


def _conditions(entry: _Entry, results: Results) -> dict[str, str]:
    """All that a score depends on, other than the method and its seed."""
    test, settings = results.settings, results.settings["config"]
    found = {key: settings.get(key) for key in PROBLEM_KEYS} | {
        "physics": settings.get("physics", "published"),
        "max_path_length": test["path_length"],
        "tasks": test["tasks"],
        "test_episodes": test["episodes"],
        "rounds": test["steps"],
    }
    each = 1 if entry.run.trainer.algo.remembers else test["episodes"]
    found["adaptation_episodes"] = (settings["adaptation_episodes"] or each) * bool(test["steps"])
    found["test_keys"] = {key: v for key, v in test["changed"].items() if key not in found}
    found["trained"] = f"{int(100 * _progress(entry))}%"
    return {key: _text(value) for key, value in found.items()}


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, sort_keys=True, ensure_ascii=False) if value else ""
    return "" if value is None else str(value)


def _progress(entry: _Entry) -> float:
    """That of the run, which may be far beyond its best checkpoint."""
    trainer, log = entry.run.trainer, entry.log
    shares = [trainer.progress]
    if entry.run.checkpoint == "best":
        with contextlib.suppress(OSError, KeyError, ValueError):
            log.load(["n_timesteps"])
            steps = log.columns["n_timesteps"]
            limits = (len(steps), trainer.n_itr), (np.nanmax(steps), trainer.max_steps)
            shares += [done / limit for done, limit in limits if limit]
    return min(max(shares), 1)


def _figures(run: Run, results: Results, column: str) -> dict[str, float]:
    trainer, scores = run.trainer, results.table[column]
    last = {key: values[:, -1].mean() for key, values in results.table.items()}
    figures = {"steps": trainer.n_timesteps, "minutes": trainer.elapsed / 60}
    figures |= {"earlier_steps": earlier_steps(run.folder)}
    figures |= {"before": scores[:, 0].mean(), "after": last[column]}
    figures |= {"wrong_task": last.get(WRONG + column, np.nan)}
    figures |= {"own_minus_wrong": figures["after"] - figures["wrong_task"]}
    figures |= {key: last[key] for key in last if key.endswith("success") and key in HEADINGS}
    if "wrong_task_success" in last:
        figures["success_before"] = results.table["success"][:, 0].mean()
    episodes = trainer.sampler.trial_episodes
    if column == "return" and steps_are_episodes(run.experiment) and episodes <= scores.shape[1]:
        figures["trial"] = results.returns[:, :episodes].sum(1).mean()
    shares = [results.table.get(key, [np.nan]) for key in ("diverged", "wrong_task_diverged")]
    figures["diverged"] = float(np.nanmean(np.concatenate(shares, axis=None)))
    return {key: float(figures.get(key, np.nan)) for key in HEADINGS}


def _over_seeds(runs: pd.DataFrame, iqm: bool) -> pd.DataFrame:
    """A row for each group, with the conditions that not all of them share."""
    runs["task_set"] = (pd.factorize(runs["task_set"])[0] + 1).astype(str)
    own = "group", "key", "varied", "task_set", *HEADINGS
    conditions, rows = [key for key in runs.columns if key not in own], []
    for _, seeds in runs.groupby(["key", "varied", *conditions], sort=False):
        first = seeds.iloc[0]
        row = {"group": first["group"], "varied": first["varied"], "seeds": len(seeds)}
        for key in HEADINGS:
            # Trimming must not hide a seed that diverged.
            row[key], *ends = _estimate(seeds[key].to_numpy(), iqm and key != "diverged")
            row |= {} if key in COSTS else {f"{key}_low": ends[0], f"{key}_high": ends[1]}
        row |= {key: first[key] for key in conditions}
        rows.append(row | {"task_set": ", ".join(seeds["task_set"].unique())})
    shared = [key for key in (*conditions, "task_set") if runs[key].nunique() == 1]
    shared = [key for key in shared if key != "trained" or runs[key][0] == FINISHED]
    return pd.DataFrame(rows).drop(columns=shared)


def _estimate(values: np.ndarray, iqm: bool) -> tuple[float, float, float]:
    """With the ends of its interval. All three are NaN unless every seed has the figure."""
    if len(values) < 2 or np.isnan(values).any():
        return values.mean(), np.nan, np.nan
    if iqm:
        return interquartile_mean(values), *interquartile_interval(values)
    return values.mean(), *t_interval(values)

"""What `meta-rl test` says and draws."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meta_rl.data.env_facts import has_tasks
from meta_rl.data.episodes import Arrays
from meta_rl.data.tasks import task_key
from meta_rl.reports import plots
from meta_rl.reports.changes import plot_change
from meta_rl.reports.estimates import error_rows, plot_estimates
from meta_rl.rollout.evaluation import WRONG
from meta_rl.runs.results import Results
from meta_rl.runs.run import Run
from meta_rl.runs.testing import Plan, seeded_for_tests, steps_are_episodes
from meta_rl.sim.batches import inner_env
from meta_rl.util.digits import shown
from meta_rl.util.stats import ENOUGH_TASKS, t_interval

CHARGED = "A diverged episode loses its gains, and is charged for each step that it misses."


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]


def interval(values: np.ndarray) -> str:
    """Empty for a column that has no values at this step."""
    if np.isnan(values).any():
        return ""
    return shown(values.mean(), 2, t_interval(values) if len(values) > 1 else None)


def report(run: Run, plan: Plan, out: Path | None = None) -> Iterator[str | Table]:
    """The scores come first, so that they are shown even if they cannot be saved."""
    results, folder = run.results(plan), out or run.test_folder
    yield _heading(results, run)
    if results.settings["steps"] and (adapting := run.experiment.settings["adaptation_episodes"]):
        scored, length = results.settings["episodes"], results.settings["path_length"]
        yield (
            f"A step adapts on {adapting} episodes of each task, and {scored} others are scored. "
            f"An episode lasts up to {length} steps."
        )
    if results.settings["steps"] and not run.trainer.algo.learns_to_adapt:
        yield "This policy was not trained to adapt, so its steps are fine-tuning."
    yield from _varied_tables(results) if results.varied else _tables(results, run)
    sampler, runtime = seeded_for_tests(run.experiment)
    settings, processor = run.experiment.settings, run.trainer.processor
    try:
        with results.saved(folder), runtime.active("assess"):
            plots.plot_test(results, plots.env_title(settings), folder)
            if results.estimates:
                plot_estimates(results.estimates, folder)
            if results.change:
                plot_change(results.change, folder)
            parts = sampler, processor, settings["env"], folder, plan.deterministic
            more = list(run.experiment.reward.assess(*parts))
    except OSError as error:
        raise OSError(f"the results were not saved, so give --out FOLDER: {error}") from None
    yield f"Wrote {folder / 'adaptation.csv'} and {folder / 'adaptation.png'}"
    if results.estimates:
        yield f"Wrote {folder / 'estimates.csv'} and {folder / 'estimates.png'}"
    if results.change:
        yield f"Wrote {folder / 'change.csv'} and {folder / 'change.png'}"
    yield from more


def _tables(results: Results, run: Run) -> Iterator[str | Table]:
    yield _table(results)
    if _diverged(results):
        yield CHARGED
    if "success" in results.table:
        yield from ("", _success_table(results))
    if len(results.by_name()) > 1:
        yield from ("", _names_table(results))
    if metrics := [name for name in results.metrics if name not in ("success", "final_success")]:
        rows = [[name, *_scores(results, name).values()] for name in metrics]
        yield from ("", Table(["metric", *_scores(results, "return")], rows), "")
    if steps_are_episodes(run.experiment) and (episodes := results.returns.shape[1]) > 1:
        whole = interval(results.returns.sum(1))
        yield f"Each row is one episode of a trial. All {episodes} together earn {whole}."
    if "wrong_task_return" in results.table:
        yield verdict(results, run.trainer.algo.remembers)
    if results.estimates:
        yield from ("", "The root mean square error of the estimate, in each entry's own units")
        columns = ["entry", "at the start", "after one episode", "at the end", ""]
        yield Table(columns, error_rows(results.estimates))
        if names := results.estimates.left_out:
            shortened = textwrap.shorten(", ".join(names), 200)
            yield f"Not estimated, as they never varied in training or were left out: {shortened}"


def _scores(results: Results, name: str) -> dict[str, str]:
    """One column of the test, at its first and last steps."""
    values = results.table[name]
    if values.shape[1] == 1:
        return {"mean": interval(values[:, 0])}
    found = {"before": interval(values[:, 0]), "after": interval(values[:, -1])}
    if WRONG + "return" in results.table:
        wrong = results.table.get(WRONG + name, values * np.nan)
        found["wrong task"] = interval(wrong[:, -1])
    return found


def _varied_tables(results: Results) -> Iterator[str | Table]:
    parts, diverged = results.by_value(), bool(_diverged(results))
    rows = [
        [f"{value:g}", *_scores(part, "return").values()]
        + [f"{part.table['diverged'].mean():.1%}"] * diverged
        for value, part in parts
    ]
    headings = [name.replace("mean", "return") for name in _scores(results, "return")]
    yield Table([results.varied, *headings, *["diverged"] * diverged], rows)
    if diverged:
        yield CHARGED
    if trained := results.settings["trained_range"]:
        yield f"In training, {results.varied} was from {trained[0]:.3g} to {trained[1]:.3g}."
    if results.metrics:
        rows = [
            [name, *(shown(part.table[name][:, -1].mean(), 2) for _, part in parts)]
            for name in results.metrics
        ]
        yield from ("", Table(["metric", *(f"at {value:g}" for value, _ in parts)], rows))


def _heading(results: Results, run: Run) -> str:
    count, seen, each = (results.settings[k] for k in ("tasks", "tasks_in_training", "episodes"))
    if results.varied:
        unit = f"tasks at each {results.varied}"
    elif not has_tasks(inner_env(run.trainer.env)):
        unit = "episodes" if each == 1 else f"sets of {each} episodes"
    else:
        different = len({task_key(task) for task in results.tasks or ()})
        unit = "unseen tasks" if seen == 0 else "tasks"
        unit += f" ({different} different)" if different < count else ""
        unit += f", of which training had {seen}" if seen else ""
    fast = ", with physics=fast" if run.experiment.settings.get("physics") == "fast" else ""
    best = results.settings["checkpoint"] == "best"
    which = f", at the best checkpoint (iteration {run.trainer.itr})" if best else ""
    return f"Mean and 95% interval over {count} {unit}{fast}{which}"


def _table(results: Results) -> Table:
    table, returns = results.table, results.returns
    means = {"return": returns}
    if returns.shape[1] > 1:
        means["gain over step 0"] = returns - returns[:, :1]
        means["gain over step 0"][:, 0] = np.nan
    if "wrong_task_return" in table:
        means["wrong task"] = table["wrong_task_return"]
        means["own - wrong"] = returns - table["wrong_task_return"]
    columns, rows = _by_step(means)
    for heading, shares in _diverged(results).items():
        columns.append(heading)
        episodes = results.settings["episodes"] * len(shares)
        for row, share in zip(rows, shares.mean(0), strict=True):
            row.append("" if np.isnan(share) else f"{share * episodes:.0f} of {episodes}")
    return Table(columns, rows)


def _diverged(results: Results) -> Arrays:
    """Those columns in which some episode diverged."""
    keys = {"diverged": "diverged", "wrong task, diverged": WRONG + "diverged"}
    found = {heading: results.table.get(key, np.zeros(0)) for heading, key in keys.items()}
    return {heading: shares for heading, shares in found.items() if (shares > 0).any()}


def _success_table(results: Results) -> Table:
    """A sweep that passes through the goal is a success too, but seldom one at the end."""
    table = results.table
    columns = {"success": table["success"]}
    if "wrong_task_success" in table:
        columns["wrong task"] = table["wrong_task_success"]
        columns["own - wrong"] = table["success"] - table["wrong_task_success"]
    finals = {"at the end": "final_success", "wrong task, at the end": "wrong_task_final_success"}
    return _by_step(columns | {name: table[key] for name, key in finals.items() if key in table})


def _by_step(columns: Arrays) -> Table:
    steps = range(next(iter(columns.values())).shape[1])
    rows = [[k, *(interval(values[:, k]) for values in columns.values())] for k in steps]
    return Table(["step", *columns], rows)


def _names_table(results: Results) -> Table:
    """The means for each name: of success where there is such a thing, or else of the return."""
    what = "success" if "success" in results.table else "return"
    cells = {what: (what, 0)}
    if results.returns.shape[1] > 1:
        cells = {f"{what} before": (what, 0), "after": (what, -1), "wrong task": (WRONG + what, -1)}
    cells["at the end"] = "final_success", -1
    cells = {heading: cell for heading, cell in cells.items() if cell[0] in results.table}
    rows = [
        [name, len(table[what]), *(shown(table[key][:, k].mean(), 2) for key, k in cells.values())]
        for name, table in results.by_name().items()
    ]
    return Table(["name", "tasks", *cells], rows)


def verdict(results: Results, remembers: bool = False) -> str:
    """What paired t-tests over the tasks show after the last step, in one sentence."""
    before, after = results.returns[:, 0], results.returns[:, -1]
    lead = after - results.table["wrong_task_return"][:, -1]
    if np.isnan(lead).any():
        return "There is no wrong-task control: neither this test nor training has another task."
    if len(lead) < ENOUGH_TASKS:
        return f"It takes at least {ENOUGH_TASKS} tasks to tell whether the policy adapts."
    if not lead.any():
        return "Adapting to another task earns exactly as much, so this shows no adaptation."
    low, high = t_interval(lead)
    own = f"Adapting to its own task earns {shown(abs(lead.mean()), 0)}"
    if high < 0:
        return f"{own} less than adapting to another, so this shows no adaptation."
    if low <= 0:
        return (
            f"The lead over adapting to another task is {interval(lead)}, which may be chance, so "
            "this shows no adaptation. It does not rule out a lead within that interval."
        )
    more = f"{own} more than adapting to another"
    if results.tasks and len({task_key(task) for task in results.tasks}) == 1:
        return f"{more}, but a test of one task cannot tell whether that holds the other way round."
    if t_interval(after - before)[0] <= 0:
        if remembers:
            return f"{more}, but not clearly more than its first episode, where it adapts as well."
        return f"{more}, but not clearly more than taking no step."
    return f"{more}, so the policy really adapts."

"""What `meta-rl test` says and draws."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meta_rl.data.env_facts import has_tasks
from meta_rl.data.episodes import Arrays
from meta_rl.data.tasks import task_key
from meta_rl.evaluation import WRONG
from meta_rl.reports import plots
from meta_rl.runs.results import Results
from meta_rl.runs.run import Run
from meta_rl.runs.testing import Plan, steps_are_episodes
from meta_rl.sim.batches import inner_env
from meta_rl.support.stats import bootstrap_interval

ENOUGH_TASKS = 5  # with fewer, a bootstrap's interval leaves out zero far too often


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]


def interval(values: np.ndarray) -> str:
    """Empty for a column that has no values at this step."""
    if np.isnan(values).any():
        return ""
    low, high = bootstrap_interval(values)
    return f"{values.mean():.2f}" + (f" [{low:.2f}, {high:.2f}]" if len(values) > 1 else "")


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
    yield _table(results)
    if "success" in results.table:
        yield from ("", _success_table(results))
    if len(results.by_name()) > 1:
        yield from ("", _names_table(results))
    if steps_are_episodes(run.experiment) and (episodes := results.returns.shape[1]) > 1:
        whole = interval(results.returns.sum(1))
        yield f"A step is one more episode remembered. All {episodes} together earn {whole}."
    if "wrong_task_return" in results.table:
        yield verdict(results)
    try:
        results.write(folder)
    except OSError as error:
        raise OSError(f"the results were not saved, so give --out FOLDER: {error}") from None
    plots.plot_test(results, plots.env_title(run.experiment.settings), folder)
    yield f"Wrote {folder / 'adaptation.csv'} and {folder / 'adaptation.png'}"
    trainer, name = run.trainer, run.experiment.settings["env"]
    with trainer.runtime.active("assess"):
        parts = trainer.sampler, trainer.processor, name, folder, plan.deterministic
        yield from run.experiment.method.assess(*parts)


def _heading(results: Results, run: Run) -> str:
    count, seen, each = (results.settings[k] for k in ("tasks", "tasks_in_training", "episodes"))
    if not has_tasks(inner_env(run.trainer.env)):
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
    columns = {"return": returns}
    if returns.shape[1] > 1:
        columns["gain over step 0"] = returns - returns[:, :1]
        columns["gain over step 0"][:, 0] = np.nan
    if "wrong_task_return" in table:
        columns["wrong task"] = table["wrong_task_return"]
        columns["own - wrong"] = returns - table["wrong_task_return"]
    return _by_step(columns)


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
        cells = {f"{what} before": (what, 0), "after": (what, -1), "wrong task": (WRONG[what], -1)}
    cells["at the end"] = "final_success", -1
    cells = {heading: cell for heading, cell in cells.items() if cell[0] in results.table}
    rows = [
        [name, len(table[what]), *(f"{table[key][:, k].mean():.2f}" for key, k in cells.values())]
        for name, table in results.by_name().items()
    ]
    return Table(["name", "tasks", *cells], rows)


def verdict(results: Results) -> str:
    """What the control shows after the last step, in one sentence."""
    before, after = results.returns[:, 0], results.returns[:, -1]
    lead = after - results.table["wrong_task_return"][:, -1]
    if np.isnan(lead).any():
        return "There is no wrong-task control: neither this test nor training has another task."
    if len(lead) < ENOUGH_TASKS:
        return f"It takes at least {ENOUGH_TASKS} tasks to tell whether the policy adapts."
    low, high = bootstrap_interval(lead)
    if high < 0:
        return "Adapting to another task earns more than adapting to its own, so it did not adapt."
    if low <= 0:
        return "Adapting to another task does as well, so this shows no adaptation to the task."
    more = f"Adapting to its own task earns {lead.mean():.4g} more than adapting to another"
    if bootstrap_interval(after - before)[0] <= 0:
        return f"{more}, but not clearly more than taking no step."
    return f"{more}, so the policy really adapts."

"""What the commands show in the terminal."""

import contextlib
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich.table import Column, Table

from meta_rl.util import digits
from meta_rl.util.bars import Bars, plain_console

if TYPE_CHECKING:
    from meta_rl.runs.offline import OfflineRun
    from meta_rl.runs.run import Run
    from meta_rl.runs.sweeps import Sweep
    from meta_rl.runs.tuning import Search

AGAIN = "The same command goes on from here."
out, err = plain_console(), plain_console(stderr=True)
wide = plain_console(width=1000, soft_wrap=False)  # a file has room for a row


def table(columns: list[str], rows: list[list[Any]]) -> None:
    shown = Table(*(Column(name, overflow="fold") for name in columns), box=None, pad_edge=False)
    for row in rows:
        shown.add_row(*map(str, row))
    (out if out.is_terminal else wide).print(shown)


def show(part: str | tuple[list[str], list[list[Any]]]) -> None:
    """A line, or a table's columns and rows."""
    if isinstance(part, str):
        out.print(part)
    else:
        table(*part)


def notes(notices: list[str]) -> None:
    for notice in notices:
        err.print(f"note: {notice}")


@contextlib.contextmanager
def _stoppable(advice: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        err.print(f"Stopped. {advice}")
        raise


def _training(run: "Run | OfflineRun") -> contextlib.AbstractContextManager[None]:
    notes(run.experiment.notices)
    out.print(f"Training in {run.folder}")
    return _stoppable(f"To go on: meta-rl resume {shlex.quote(str(run.folder))}")


def train(run: "Run") -> None:
    """Trains under a progress bar, then says what to do next."""
    from meta_rl.util.processes import close_spare

    with _training(run):
        run.train(lambda row: close_spare(), bar=True)
    out.print(f"Finished {run.trainer.itr} iterations. The results are in {run.folder}")
    out.print(f"Next: meta-rl test {shlex.quote(str(run.folder))}")


def offline(run: "OfflineRun") -> None:
    """Runs each stage under a bar of its own, then shows the scores."""

    def show(stage: str, figures: dict[str, Any]) -> None:
        words = [f"{key} {value:.4g}" for key, value in figures.items() if key != "progress"]
        bars.show(stage, figures["progress"], " · ".join([stage, *words]))

    out.print(run.estimate())
    with _training(run), Bars() as bars:
        results = run.train(show)
    rows = []
    for name in ("dataset", "cloning", "actor", "planner"):
        score, episodes = results[f"{name}_score"], len(results[f"{name}_returns"])
        mean = digits.shown(results[f"{name}_return"], 1)
        rows.append([name, episodes, mean, "" if score is None else f"{score:.1f}"])
    table(["", "episodes", "return", "D4RL's scale" if rows[0][-1] else ""], rows)
    out.print("Planner:", *(f"{k}={v}" for k, v in results["planner_settings"].items()))
    if results["chosen_online"]:
        out.print(
            "This setting was chosen online, by episodes in the real env, so the result is not "
            "purely offline. The scores above are from fresh episodes."
        )
    out.print(f"The results are in {run.folder / 'results.json'}")


def sweep(grid: "Sweep", ray: str | None, jobs: int | None) -> bool:
    """A line as each run ends, then the table. Returns whether all of them finished."""
    notes(grid.notices)
    out.print(f"{len(grid.runs)} runs in {grid.out}, {len(grid.unfinished)} still to train")
    with _stoppable(AGAIN):
        rows = grid.run(ray, jobs=jobs, bar=True)
    columns = list({key: None for row in rows for key in row})
    cells = [[row.get(key, "") for key in columns] for row in rows]
    table(
        columns, [[digits.shown(c, 1) if isinstance(c, float) else c for c in row] for row in cells]
    )
    out.print("These returns are of the last training batch alone: before adapting, and after.")
    out.print(f"Next: meta-rl report {shlex.quote(str(grid.out))}")
    return all(row["status"] == "finished" for row in rows)


def tune(search: "Search", trials: int, jobs: int | None, ray: str | None) -> None:
    """A line as each trial ends, then the best settings and their score on fresh seeds."""
    import numpy as np

    from meta_rl.util.stats import t_interval

    notes(search.space.example.notices)
    with _stoppable(AGAIN), Bars() as bars:
        best, scores = search.run(trials, jobs, ray, bars)
    values = np.array(list(scores.values()))
    mean = digits.shown(values.mean(), 1, t_interval(values) if len(values) > 1 else None)
    seeds = ", ".join(f"{seed}: {digits.shown(score, 1)}" for seed, score in scores.items())
    out.print(f"The best is {best.name}, with {best.settings}.")
    out.print(f"On fresh seeds it earns {mean} on the validation tasks ({seeds}).")
    own = digits.shown(best.score, 1)
    out.print(f"Report that, and not the trial's own {own}, which was chosen for being high.")
    out.print(f"Wrote {search.out / 'trials.csv'} and {search.out / 'best.yaml'}")
    out.print(f"Next: meta-rl report {shlex.quote(str(search.fresh_folder(best)))}")

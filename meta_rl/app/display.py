"""What the commands show in the terminal."""

import shlex
import time
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

if TYPE_CHECKING:
    from meta_rl.app.runs import Run

# Without markup, brackets in a user's path or value stay as they are.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def table(columns: list[str], rows: list[list[Any]]) -> None:
    shown = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        shown.add_row(*map(str, row))
    out.print(shown)


def train(run: "Run") -> None:
    """Trains under a progress bar, then says what to do next."""
    trainer, folder = run.trainer, shlex.quote(str(run.folder))
    for notice in run.experiment.notices:
        err.print(f"note: {notice}")
    out.print(f"Training in {run.folder}")
    columns = BarColumn(20), TextColumn("{task.description}"), TimeRemainingColumn()
    bar = Progress(*columns, console=out, speed_estimate_period=600)
    task = bar.add_task("sampling the first batch", total=1)
    bar.update(task, completed=trainer.progress)
    began, first_step, printed = time.monotonic(), trainer.n_timesteps, 0.0
    returns: dict[str, float] = {}

    def show(row: dict[str, Any]) -> None:
        nonlocal printed
        returns.update({key: v for key, v in row.items() if key.endswith("-AverageReturn")})
        speed = (trainer.n_timesteps - first_step) / (time.monotonic() - began)
        text = " → ".join(f"{value:.1f}" for value in returns.values()) or "…"
        text = f"return {text} · {trainer.n_timesteps:,} steps · {speed:,.0f} steps/s"
        bar.update(task, completed=trainer.progress, description=text)
        if not out.is_terminal and time.monotonic() - printed > 30:  # a log file gets plain lines
            out.print(f"{trainer.progress:4.0%} {text}")
            printed = time.monotonic()

    try:
        with bar:
            run.train(show)
    except KeyboardInterrupt:
        err.print(f"Stopped. To go on: meta-rl resume {folder}")
        raise
    out.print(f"Finished {trainer.itr} iterations. The results are in {run.folder}")
    out.print(f"Next: meta-rl test {folder}")

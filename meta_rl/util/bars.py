"""Progress bars: live in a terminal or a notebook, and now and then a plain line in a log file."""

import math
import time
from typing import Any, Self, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table

LINE_SECONDS, NOTEBOOK_SECONDS = 30, 0.2  # between two lines of a log file, and two redrawings


def plain_console(soft_wrap: bool = True, **options: Any) -> Console:
    """Without markup, brackets in a user's path or value stay as they are."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=soft_wrap, **options)


class Bars:
    """A context in which `show` draws a bar for each name.

    Args:
        shown: Whether to draw at all. None draws in a notebook alone.
    """

    def __init__(self, shown: bool | None = True) -> None:
        self.console = plain_console()
        self.shown = self.console.is_jupyter if shown is None else shown
        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        self._progress = Progress(
            *columns, TimeRemainingColumn(), console=self.console, speed_estimate_period=600
        )
        self._tasks: dict[str, TaskID] = {}
        self._drawn = -math.inf
        self._cell: Any = None

    def __enter__(self) -> Self:
        if self.shown and self.console.is_jupyter:  # where rich's own display needs widgets
            from IPython.display import display

            self._cell = display(self._table(), display_id=True)
        elif self.shown and self.console.is_terminal:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._cell:
            self._cell.update(self._table())
        elif self._progress.live.is_started:
            self._progress.stop()

    def _table(self) -> Table:
        return self._progress.make_tasks_table(self._progress.tasks)

    def show(self, name: str, share: float, text: str) -> None:
        """Moves the bar of that name to `share`, from 0 to 1, with `text` beside it."""
        if name not in self._tasks:
            self._tasks[name] = self._progress.add_task(text, total=1, completed=cast(int, share))
            return
        self._progress.update(self._tasks[name], completed=share, description=text)
        waited = time.monotonic() - self._drawn
        if self._cell and waited > NOTEBOOK_SECONDS:
            self._cell.update(self._table())
            self._drawn = time.monotonic()
        elif not (self._cell or self.console.is_terminal) and (waited > LINE_SECONDS or share >= 1):
            self.say(f"{share:4.0%} {text}")
            self._drawn = time.monotonic()

    def remove(self, name: str) -> None:
        if name in self._tasks:
            self._progress.remove_task(self._tasks.pop(name))

    def say(self, line: str) -> None:
        """A line above the bars."""
        if self.shown:
            self.console.print(line)

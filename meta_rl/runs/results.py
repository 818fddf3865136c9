"""A test's results, and the folders that keep them."""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from meta_rl.data.changes import Change
from meta_rl.data.episodes import Arrays
from meta_rl.data.estimates import Estimates
from meta_rl.data.tasks import as_json, task_name
from meta_rl.rollout.evaluation import OURS, WRONG
from meta_rl.runs.config import read_data, read_file
from meta_rl.scripting.log_folders import new_folder
from meta_rl.util.errors import UserError
from meta_rl.util.files import LOCK, locked, write_text
from meta_rl.util.formats import number, read_log, write_csv
from meta_rl.util.keys import Values

MAX_TASK_BYTES = 2**24
FILES = (
    "adaptation.csv",
    "adaptation.png",
    "by_name.csv",
    "change.csv",
    "change.png",
    "estimates.csv",
    "estimates.png",
    "tasks.json",
    "tasks.png",
    "settings.json",
)


@dataclass
class Results:
    """What a test found.

    Args:
        table: Each column of `adaptation.csv`, as [tasks, steps + 1]. NaN is an empty cell.
        settings: All that it depended on. The first release's tests have none.
        tasks: The tasks, where they are known.
        estimates: What the policy took them to be, if it says. They are written, and not read back.
        change: What happened around a change of the task, if any. Nor is that read back.
    """

    table: Arrays
    settings: Values
    tasks: list[Any] | None = None
    estimates: Estimates | None = None
    change: Change | None = None

    @property
    def returns(self) -> np.ndarray:
        return self.table["return"]

    @property
    def metrics(self) -> list[str]:
        """The columns that come from the env."""
        return [k for k in self.table if k not in (*OURS, "varied") and not k.startswith(WRONG)]

    @property
    def varied(self) -> str:
        """The name of the entry that `--vary` held, if any."""
        return next(iter(self.settings.get("vary") or [""]))

    def by_value(self) -> list[tuple[float, "Results"]]:
        """With `--vary`, each value and the test at it."""
        values = self.settings["vary"][self.varied]
        parts = {key: np.split(cells, len(values)) for key, cells in self.table.items()}
        return [
            (value, Results({key: part[k] for key, part in parts.items()}, self.settings))
            for k, value in enumerate(values)
        ]

    def by_name(self) -> dict[str, Arrays]:
        """The table's rows for each name, if the tasks have names."""
        names: list[Any] = [task_name(task) for task in self.tasks or [None]]
        if self.varied or not all(names):
            return {}
        rows = {name: np.equal(names, name) for name in dict.fromkeys(names)}
        return {name: {k: v[own] for k, v in self.table.items()} for name, own in rows.items()}

    @contextlib.contextmanager
    def saved(self, folder: Path) -> Iterator[None]:
        """Writes the tables, and keeps other tests out of `folder` while the block adds figures.

        An earlier test in `folder` is set aside, unless it had the same settings.
        """
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, wait=True):
            if (folder / FILES[0]).exists() and stored_settings(folder) != self.settings:
                _set_aside(folder)
            self._write(folder)
            yield

    def write(self, folder: Path) -> None:
        """The tables alone."""
        with self.saved(folder):
            pass

    def _write(self, folder: Path) -> None:
        # The settings come last, and vouch for the rest.
        (folder / "settings.json").unlink(missing_ok=True)
        rows = [
            {"task": task, "step": step}
            | {key: _cell(values[task, step]) for key, values in self.table.items()}
            for task, step in np.ndindex(self.returns.shape)
        ]
        write_csv(folder / "adaptation.csv", rows)
        means = [
            {"name": name, "tasks": len(table["return"]), "step": step}
            | {key: _cell(values[:, step].mean()) for key, values in table.items()}
            for name, table in self.by_name().items()
            for step in range(self.returns.shape[1])
        ]
        if means:
            write_csv(folder / "by_name.csv", means)
        if self.estimates:
            write_csv(folder / "estimates.csv", list(self.estimates.rows()))
        if self.change:
            write_csv(folder / "change.csv", list(self.change.rows()))
        with contextlib.suppress(TypeError):
            if self.tasks is not None:
                lines = ",\n".join(json.dumps(as_json(task)) for task in self.tasks)
                write_text(folder / "tasks.json", f"[\n{lines}\n]\n")
        write_text(folder / "settings.json", json.dumps(self.settings, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path, with_tasks: bool = False) -> Self:
        rows = read_log(path := folder / "adaptation.csv")
        table = {key: np.array([number(row[key]) for row in rows]) for key in (rows or [{}])[0]}
        try:
            order = np.lexsort([table["step"], table["task"]])  # a spreadsheet may have sorted them
            shape = len(set(table.pop("task"))), len(set(table.pop("step")))
            table = {key: values[order].reshape(shape) for key, values in table.items()}
            if not np.isfinite(table["return"]).all():
                raise ValueError
        except (KeyError, ValueError):
            raise UserError(f"{path} lacks a return for some task or step: test again") from None
        known = with_tasks and (folder / "tasks.json").exists()
        tasks = read_data(folder / "tasks.json", MAX_TASK_BYTES, "a task file") if known else None
        return cls(table, stored_settings(folder), tasks)


def stored_settings(folder: Path) -> Values:
    path = folder / "settings.json"
    return read_file(path) if path.exists() else {}


def _cell(value: Any) -> float | str:
    return "" if math.isnan(value) else float(value)


def _set_aside(folder: Path) -> None:
    """A run's own test folder moves whole. From any other, only our files do."""
    ours = (folder.parent / "params.json").exists() and folder.name.startswith("test")
    earlier = new_folder(folder.parent, folder.name) if ours else new_folder(folder, "earlier")
    for path in list(folder.iterdir()):
        if (ours and path.name != LOCK) or path.name in FILES:
            path.rename(earlier / path.name)

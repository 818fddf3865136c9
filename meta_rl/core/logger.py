"""One logger for the process, as in ProMP: gather a row with `logkv`, write it with `dumpkvs`."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import cloudpickle
import numpy as np
from pydantic import BeforeValidator

from meta_rl.core.checks import Count, Natural, checked, listed
from meta_rl.core.files import atomic
from meta_rl.core.formats import FORMATS, Format, Row, Stdout
from meta_rl.core.stats import Moments

# Figures add up over shards. Moments are logged by their mean; a name that holds "{}" is filled
# with Average, Std, Max and Min.
Figures = dict[str, Any]
SnapshotMode = Literal["all", "last", "gap", "last_gap", "none"]
FormatNames = Annotated[
    tuple[Literal["stdout", "log", "csv", "json", "tensorboard"], ...], BeforeValidator(listed)
]


@dataclass
class _Logger:
    folder: Path | None = None
    formats: list[Format] = field(default_factory=lambda: [Stdout(Path(), None)])
    snapshot_mode: str = "last"
    snapshot_gap: int = 1
    row: Row = field(default_factory=dict)


_current = _Logger()


@checked
def configure(
    dir: Path | None = None,
    format_strs: FormatNames | None = None,
    snapshot_mode: SnapshotMode = "last",
    snapshot_gap: Count = 1,
    *,
    keep_rows: Natural | None = None,
) -> None:
    """Logs to `dir`, after the rows that are there (or the first `keep_rows` of them).

    Without a folder nothing is written to disk.
    """
    global _current
    for old in _current.formats:
        old.close()
    names = ("stdout", "log", "csv") if format_strs is None else dict.fromkeys(format_strs)
    if dir is not None:
        dir.mkdir(parents=True, exist_ok=True)
    formats = [FORMATS[name](dir or Path(), keep_rows) for name in names if dir or name == "stdout"]
    _current = _Logger(dir, formats, snapshot_mode, snapshot_gap)


def get_dir() -> str | None:
    return str(_current.folder) if _current.folder else None


def log(*words: object) -> None:
    for output in _current.formats:
        output.say(" ".join(map(str, words)))


def logkv(key: str, value: Any) -> None:
    _current.row[key] = value.item() if hasattr(value, "item") and not np.ndim(value) else value


def logkvs(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        logkv(key, value)


def log_figures(figures: Figures, prefix: str = "") -> None:
    for name, value in figures.items():
        if not isinstance(value, Moments):
            logkv(prefix + name, value)
        elif value.count and "{}" in name:
            spread = {"Average": value.mean, "Std": value.std, "Max": value.max, "Min": value.min}
            logkvs({prefix + name.replace("{}", word): v for word, v in spread.items()})
        elif value.count:
            logkv(prefix + name, value.mean)


def getkvs() -> Row:
    return _current.row


def dumpkvs() -> Row:
    """Writes the row, starts a new one, and returns the one written."""
    row, _current.row = _current.row, {}
    for output in _current.formats if row else ():
        output.write(row)
    return row


@contextlib.contextmanager
def captured() -> Iterator[Row]:
    """Collects what a block logs, apart from the current row."""
    kept, _current.row = _current.row, {}
    try:
        yield _current.row
    finally:
        _current.row = kept


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Nothing that a block logs is shown or written."""
    global _current
    kept, _current = _current, _Logger(formats=[])
    try:
        yield
    finally:
        _current = kept


def save_itr_params(itr: int, params: Mapping[str, Any], final: bool = False) -> None:
    """Pickles a snapshot, if the snapshot mode asks for one. The final iteration always does."""
    mode = _current.snapshot_mode
    due = final or "gap" not in mode or itr % _current.snapshot_gap == 0
    if _current.folder and mode != "none" and due:
        name = "params.pkl" if mode.startswith("last") else f"itr_{itr}.pkl"
        with atomic(_current.folder / name) as file:
            cloudpickle.dump(params, file)  # takes lambdas too; joblib.load reads it

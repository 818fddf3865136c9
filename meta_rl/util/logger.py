"""Logs. Each run has its own, and ProMP's functions here reach the one that is at work.

Outside a run they reach the default log, which `configure` sets: gather a row with `logkv`, and
write it with `dumpkvs`.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import cloudpickle
import numpy as np
from pydantic import AfterValidator, BeforeValidator

from meta_rl.util.checks import Count, Natural, checked, listed
from meta_rl.util.files import atomic
from meta_rl.util.formats import Format, Row, Stdout, find_format, known_format
from meta_rl.util.scopes import Scoped
from meta_rl.util.stats import Moments

# Figures add up over workers. Moments are logged by their mean; a name that holds "{}" is filled
# with Average, Std, Max and Min.
Figures = dict[str, Any]
SnapshotMode = Literal["all", "last", "gap", "last_gap", "none"]
if TYPE_CHECKING:
    FormatNames = Sequence[str]
else:
    FormatNames = Annotated[
        tuple[Annotated[str, AfterValidator(known_format)], ...], BeforeValidator(listed)
    ]


@dataclass(eq=False)
class Log:
    """Where rows, prose and snapshots go. Without a folder nothing is written to disk."""

    folder: Path | None = None
    format_names: Sequence[str] = ()
    snapshot_mode: str = "last"
    snapshot_gap: int = 1
    keep_rows: int | None = None  # of those that the folder holds; None keeps them all
    row: Row = field(default_factory=dict, init=False)
    claimed: bool = field(default=False, init=False)  # whether a trainer has taken it
    found: dict[str, bytes] = field(default_factory=dict, init=False)  # files that may be replaced
    training: bool = field(default=False, init=False)  # if so, each row is an iteration

    def __post_init__(self) -> None:
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            cut = () if self.keep_rows is None else ("progress.csv", "progress.json")
            paths = (self.folder / name for name in ("params.json", *cut))
            self.found = {path.name: path.read_bytes() for path in paths if path.is_file()}
        self.formats: list[Format] = []
        self.open(self.keep_rows)

    def open(self, keep_rows: int | None) -> None:
        """Goes on after the first `keep_rows` of the folder's rows, or with None after all."""
        self.close()
        names = [name for name in self.format_names if self.folder or name == "stdout"]
        self.formats = [
            find_format(name)(self.folder or Path(), keep_rows) for name in dict.fromkeys(names)
        ]

    def count_rows(self) -> int:
        return max([0, *(output.count() for output in self.formats)])

    def close(self) -> None:
        for output in self.formats:
            output.close()

    def receiving(self) -> contextlib.AbstractContextManager["Log"]:
        """In this block, the module's functions reach this log."""
        return _log.using(self)

    def say(self, message: str) -> None:
        for output in self.formats:
            output.say(message)

    def write_row(self) -> Row:
        """Writes the gathered row, starts a new one, and returns the one written."""
        row, self.row = self.row, {}
        for output in self.formats if row else ():
            output.write(row)
        return row

    def amend_row(self) -> None:
        """Adds what has been gathered since the last row to that row."""
        more, self.row = self.row, {}
        for output in self.formats if more else ():
            output.amend(more)

    def write_aside(self, row: Row) -> None:
        """A row that is no iteration. During training it is only shown as text."""
        for output in self.formats:
            if isinstance(output, Stdout) or not self.training:
                output.write(row)

    def save_snapshot(self, itr: int, objects: Mapping[str, Any], final: bool) -> None:
        """Pickles `objects`, if the snapshot mode asks for it. The final iteration always does."""
        mode = self.snapshot_mode
        due = final or "gap" not in mode or itr % self.snapshot_gap == 0
        if self.folder and mode != "none" and due:
            name = "params.pkl" if mode.startswith("last") else f"itr_{itr}.pkl"
            with atomic(self.folder / name) as file:
                cloudpickle.dump(objects, file)  # takes lambdas too; joblib.load reads it


class Notes(Log):
    """Holds what is logged in another process, for the run's own log."""

    def __init__(self) -> None:
        super().__init__()
        self.training, self.said = True, list[str]()

    def say(self, message: str) -> None:
        self.said.append(message)

    def pass_on(self) -> None:
        current().row.update(self.row)
        for message in self.said:
            log(message)


_log = Scoped(Log(None, ["stdout"]))
current = _log.get


def default() -> Log:
    return _log.default


@checked
def configure(
    dir: Path | str | None = None,
    format_strs: FormatNames | None = None,
    snapshot_mode: SnapshotMode = "last",
    snapshot_gap: Count = 1,
    *,
    keep_rows: Natural | None = None,
) -> None:
    """Sets the default log, which the next trainer that is made by hand takes for its own.

    Args:
        dir: The folder for logs, snapshots and checkpoints. Without one nothing is written.
        format_strs: Which logs to keep. None means `stdout`, `log` and `csv`.
        snapshot_mode: When to pickle a snapshot.
        snapshot_gap: The iterations between snapshots, in the `gap` modes.
        keep_rows: How many of the folder's rows to go on from. None keeps them all.
    """
    default().close()
    names = ("stdout", "log", "csv") if format_strs is None else format_strs
    folder = None if dir is None else Path(dir)
    _log.set(Log(folder, names, snapshot_mode, snapshot_gap, keep_rows))


def get_dir() -> str | None:
    """The folder of the present log, or None."""
    return str(folder) if (folder := current().folder) else None


def log(*words: object) -> None:
    """Writes a line of text to the log.

    Args:
        words: What to write, with spaces between.
    """
    current().say(" ".join(map(str, words)))


def logkv(key: str, value: Any) -> None:
    """Adds a value to the present row, which during training is the iteration's.

    Args:
        key: The name of the column.
        value: A number or a text.
    """
    current().row[key] = value.item() if hasattr(value, "item") and not np.ndim(value) else value


def logkvs(values: Mapping[str, Any]) -> None:
    """Adds several values to the present row.

    Args:
        values: A dict from column to value.
    """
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


def with_users_figures(
    ours: Mapping[str, Any], users: Mapping[str, Any], taken: Collection[str] = ()
) -> Row:
    """Both in one table. A user's name that is one of ours, or is `taken`, becomes `env/NAME`."""
    table = dict(ours)
    for name, value in users.items():
        while name in table or name in taken:
            name = f"env/{name}"
        table[name] = value
    return table


def getkvs() -> Row:
    """The present row, as a dict."""
    return current().row


def dumpkvs() -> Row:
    """Writes the row and returns it. During training the trainer does the writing."""
    return dict(getkvs()) if current().training else current().write_row()


@contextlib.contextmanager
def captured() -> Iterator[Row]:
    """Collects the values that a block logs, apart from the current row. Its prose is passed on."""
    aside = Log()
    aside.folder, aside.formats, aside.training = current().folder, current().formats, True
    with aside.receiving():
        yield aside.row


def silenced() -> contextlib.AbstractContextManager[Log]:
    """Nothing that a block logs is shown or written."""
    return Log().receiving()


def save_itr_params(itr: int, params: Mapping[str, Any], final: bool = False) -> None:
    """Pickles a snapshot into the log's folder, if `snapshot_mode` asks for one.

    Args:
        itr: The number of the iteration.
        params: A dict of the objects to keep.
        final: Whether this is the last iteration, which no `snapshot_gap` skips.
    """
    current().save_snapshot(itr, params, final)

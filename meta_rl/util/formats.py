"""The places that a log row can go."""

import csv
import io
import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meta_rl.util.errors import UserError, import_extra, unknown, writing
from meta_rl.util.files import write_text
from meta_rl.util.imports import import_class

if TYPE_CHECKING:
    import pandas

Row = dict[str, Any]


class Format:
    """A place for log rows. A subclass writes `write`, and is named as `module:Class`.

    Args:
        folder: The run folder.
        keep: How many of the rows written there so far the run goes on from. None is all.
    """

    def __init__(self, folder: Path, keep: int | None) -> None:
        self.folder = folder

    def write(self, row: Row) -> None:
        """Adds one row.

        Args:
            row: A dict from each column to its value, with the env steps as `n_timesteps`.
        """

    def count(self) -> int:
        """How many rows there are, where the format can tell."""
        return 0

    def amend(self, more: Row) -> None:
        """Adds cells to the last row."""
        self.write(more)

    def say(self, message: str) -> None:
        """Adds a line of prose, where the format has a place for it."""

    def close(self) -> None:
        """Releases anything held open."""


def _append(path: Path, text: str) -> None:
    with writing(path), path.open("a", encoding="utf-8", newline="") as file:
        file.write(text)


class Stdout(Format):
    def write(self, row: Row) -> None:
        width = max(map(len, row))
        cells = {key: f"{v:.6g}" if isinstance(v, float) else v for key, v in row.items()}
        self.say("".join(f"{key:<{width}}  {cell}\n" for key, cell in cells.items()))

    def say(self, message: str) -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(message.encode(encoding, "replace").decode(encoding), flush=True)


class Text(Stdout):
    def say(self, message: str) -> None:
        _append(self.folder / "log.txt", message + "\n")


def as_text(cell: Any) -> Any:
    """Keeps a spreadsheet from reading a user's text as a formula."""
    risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return "'" + cell if risky else cell


def csv_text(rows: list[Row], columns: list[str], header: bool = True) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _as_texts(row: Row) -> Row:
    return {as_text(key): as_text(cell) for key, cell in row.items()}


def write_csv(path: Path, rows: list[Row]) -> None:
    rows = [_as_texts(row) for row in rows]
    write_text(path, csv_text(rows, list({key: None for row in rows for key in row})))


def read_csv(path: Path) -> list[Row]:
    return list(csv_rows(path))


def csv_rows(path: Path) -> Iterator[Row]:
    """Also as a spreadsheet saves them: with semicolons or tabs, and then decimal commas."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            delimiter = max(",;\t", key=file.readline().count)
            file.seek(0)
            for row in csv.DictReader(file, delimiter=delimiter, skipinitialspace=True):
                if any(row.values()):
                    yield row if delimiter == "," else {k: _with_point(v) for k, v in row.items()}
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{path} is not a CSV file in UTF-8: {error}") from None


def _with_point(cell: Any) -> Any:
    number = isinstance(cell, str) and re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", cell)
    return cell.replace(",", ".") if number else cell


def number(cell: Any) -> float:
    """NaN for a cell that holds none."""
    try:
        return float(cell.replace("−", "-") if isinstance(cell, str) else cell)
    except (TypeError, ValueError):
        return math.nan


def read_log(path: Path) -> list[Row]:
    """The whole rows of a log that may still be growing."""
    return [row for row in read_csv(path) if None not in row.values()]


def as_frame(rows: list[Row]) -> "pandas.DataFrame":
    """Rows that were read as text, with a type for each column."""
    import pandas  # which training never needs

    if not rows:
        return pandas.DataFrame()
    text = io.StringIO(csv_text(rows, [key for key in rows[0] if key is not None]))
    return pandas.read_csv(text)


class Csv(Format):
    """Columns keep the order in which they first appeared; the header grows when needed."""

    def __init__(self, folder: Path, keep: int | None) -> None:
        self.path = folder / "progress.csv"
        if self.path.exists():
            self._rewrite(read_csv(self.path)[:keep])

    def _rewrite(self, rows: list[Row]) -> None:
        columns = list({key: None for row in rows for key in row if key is not None})
        write_text(self.path, csv_text(rows, columns, header=bool(rows)))

    def write(self, row: Row) -> None:
        row = _as_texts(row)
        with self.path.open("a+", encoding="utf-8", newline="") as file:
            file.seek(0)  # another log may have added columns since
            columns = next(csv.reader(file), [])
        if set(row) <= set(columns):
            _append(self.path, csv_text([row], columns, header=False))
        else:
            self._rewrite([*read_csv(self.path), row])

    def count(self) -> int:
        return len(read_csv(self.path)) if self.path.exists() else 0

    def amend(self, more: Row) -> None:
        *rows, last = read_csv(self.path)
        self._rewrite([*rows, last | _as_texts(more)])


class Json(Format):
    """One object a line."""

    def __init__(self, folder: Path, keep: int | None) -> None:
        self.path = folder / "progress.json"
        if self.path.exists():
            write_text(self.path, "".join(self.path.read_text("utf-8").splitlines(True)[:keep]))

    def write(self, row: Row) -> None:
        _append(self.path, _json_line(row))

    def count(self) -> int:
        return self.path.read_text("utf-8").count("\n") if self.path.exists() else 0

    def amend(self, more: Row) -> None:
        *lines, last = self.path.read_text("utf-8").splitlines(True)
        write_text(self.path, "".join(lines) + _json_line(json.loads(last) | more))


def _json_line(row: Row) -> str:
    cells = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(cells, default=str) + "\n"


class TensorBoard(Format):
    """Its axis is env steps. Rows without any, and runs of the first release, count rows."""

    SUFFIX = ".steps"

    def __init__(self, folder: Path, keep: int | None) -> None:
        import_extra("tensorboard", "tensorboard")
        self.folder, self.rows, self.purges = folder / "tensorboard", keep or 0, keep is not None
        earlier = list(self.folder.glob("events.*")) if keep != 0 else []
        self.by_steps = not earlier or any(path.suffix == self.SUFFIX for path in earlier)
        self.step = 0
        self.writer: Any = None

    def write(self, row: Row) -> None:
        from torch.utils.tensorboard import SummaryWriter

        steps = row.get("n_timesteps") if self.by_steps else None
        self.step, self.rows = steps if isinstance(steps, int) else self.rows, self.rows + 1
        if not self.writer:  # only now do we know from which step to drop a lost iteration
            self.writer = SummaryWriter(
                str(self.folder),
                purge_step=self.step if self.purges else None,
                filename_suffix=self.SUFFIX if self.by_steps else "",
            )
        self.amend(row)

    def count(self) -> int:
        return self.rows

    def amend(self, more: Row) -> None:
        with writing(self.folder):
            for key, value in more.items():
                if isinstance(value, int | float):
                    self.writer.add_scalar(key, value, self.step)
            self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()


FORMATS = {"stdout": Stdout, "log": Text, "csv": Csv, "json": Json, "tensorboard": TensorBoard}
LogWriter = Format


def known_format(name: str) -> str:
    if name not in FORMATS and ":" not in name:
        raise unknown("format", name, FORMATS)
    return name


def find_format(name: str) -> type[Format]:
    return FORMATS.get(name) or import_class(name, Format)

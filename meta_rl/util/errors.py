"""The errors that the library raises on purpose."""

import contextlib
import difflib
import importlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

MAX_LISTED = 20  # choices in one message
# Torch raises a plain RuntimeError, on the CPU and on a GPU.
_SIGNS = re.compile("can't allocate memory|not enough memory|out of memory|bad_alloc")


class UserError(ValueError):
    """A mistake in what the user asked for. The message names the cause."""


class EnvError(RuntimeError):
    """An env raised, or returned something that cannot be learned from."""


class TrainingDiverged(FloatingPointError):
    """A loss, gradient or action is no longer finite."""

    def __str__(self) -> str:
        return f"{self.args[0]} is not finite; try a smaller inner_lr or learning_rate"


class WorkerLost(EnvError):
    """A worker died, and what it held with it."""


def unknown(
    kind: str, name: object, choices: Iterable[str], nearest: int = 1, listed_by: str = ""
) -> UserError:
    """The error for a name that is not among `choices`.

    It offers up to `nearest` close ones, or else all if they are few. `listed_by` is a command
    that shows them all.
    """
    options, pointer = sorted(choices), f" `{listed_by}` shows them all" if listed_by else ""
    found = difflib.get_close_matches(str(name), options, n=nearest)
    if not found and len(options) <= MAX_LISTED:
        return UserError(f"unknown {kind} {name!r}; choose from {', '.join(options)}")
    if found:
        offer = f"did you mean {' or '.join(map(repr, found))}?"
    else:
        found = difflib.get_close_matches(str(name), options, n=3, cutoff=0)
        offer = f"the nearest of {len(options)} are {', '.join(map(repr, found))}."
    return UserError(f"unknown {kind} {name!r}; {offer}{pointer}")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes a failed write name its file, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def import_extra(module: str, extra: str) -> Any:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise UserError(
            f'this needs {module}: run pip install ".[{extra}]" in your clone of meta-rl'
        ) from None


def shortage(error: BaseException) -> str | None:
    """The message for an error that means that memory ran out. None for any other."""
    said = str(error).strip().partition("\n")[0]
    if not (
        isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _SIGNS.search(said))
    ):
        return None
    size = re.search(r"allocate ([\d.]+ \w+)", said)
    return (
        f"out of memory{f' when asking for {size[1]} more' if size else ''}: allow the process "
        "more, or make the batch, the replay or the networks smaller"
    )

"""Writing a file so that a crash leaves either the old one or the new one, and locks."""

import contextlib
import errno
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeVar, cast

import filelock

from meta_rl.util.errors import UserError, writing

T = TypeVar("T")
LOCK = ".lock"
MIRROR = "META_RL_MIRROR"  # on a node, the folder that holds its copies of the user's files
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):  # an error would name the partial file, or none
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def mirrored(path: Path, folder: Path) -> Path:
    """The place of an absolute path in a folder that stands for the whole disk."""
    return folder / path.relative_to(path.anchor)


def moved(path: T) -> T:
    """On a node, the copy of a file that the user named by an absolute path. Otherwise `path`."""
    if MIRROR in os.environ and isinstance(path, str | Path) and Path(path).is_absolute():
        copy = mirrored(Path(os.path.normpath(str(path))), Path(os.environ[MIRROR]))
        with contextlib.suppress(OSError):  # any text may begin with a slash
            return cast(T, type(path)(copy)) if copy.is_file() else path
    return path


@contextlib.contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Refuses a folder that another command is using, or with `wait` takes its turn.

    Where the file system has no locks, as on some clusters, it warns and goes on.
    """
    lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    try:
        lock = filelock.FileLock(folder / LOCK, thread_local=False).acquire(blocking=wait)
    except filelock.Timeout:
        raise UserError(f"another command is using {folder}") from None
    except (NotImplementedError, OSError) as error:
        if getattr(error, "errno", errno.ENOSYS) not in _NO_LOCKS:
            raise
        warnings.warn(
            f"{folder} cannot be locked, so run one command at a time in it", stacklevel=1
        )
    with lock:
        yield

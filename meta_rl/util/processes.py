"""The one kind of worker process. It keeps things between orders, and never outlives its parent.

An order is a pickled `(function, args)`. The function gets what the process keeps, and then `args`.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import cloudpickle
import psutil
from joblib.externals.loky.backend import get_context

from meta_rl.util.errors import WorkerLost

Kept = SimpleNamespace


def order(function: Callable[..., Any], *args: Any) -> bytes:
    return cloudpickle.dumps((function, args))


def carry_out(kept: Kept, given: bytes) -> bytes:
    """The pickled answer, which is a result or an error."""
    try:
        function, args = pickle.loads(given)
        return cloudpickle.dumps((function(kept, *args), None))
    except (Exception, SystemExit) as error:
        trace = traceback.format_exc()
        error.add_note(f"In a worker:\n{trace}")
        try:
            pickle.loads(answer := cloudpickle.dumps((None, error)))
        except Exception:  # an error of the user's own may hold anything
            answer = cloudpickle.dumps((None, RuntimeError(trace)))
        return answer
    finally:
        sys.stdout.flush()  # of a user's prints, which a kill would lose


def opened(answer: bytes) -> Any:
    result, error = pickle.loads(answer)
    if error is not None:
        raise error
    return result


class Process:
    """Answers each order in turn. After an interrupted `send` or `receive`, close it.

    It is reached through a bare pipe: an executor's own threads would wait for a free core, and
    take longer over that than many orders take.
    """

    def __init__(self) -> None:
        context = get_context("loky")  # which does not run the user's script again
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, os.getpid()))
        self.process.daemon = True
        self.process.start()
        theirs.close()

    def send(self, given: bytes) -> None:
        with contextlib.suppress(OSError):  # `receive` reports that it has died
            self.pipe.send_bytes(given)

    def receive(self) -> bytes:
        try:
            return self.pipe.recv_bytes()
        except (EOFError, OSError):
            self.process.join(1)
            raise WorkerLost(f"a worker died with exit code {self.process.exitcode}") from None

    def close(self) -> None:
        """Kills it, with any simulator that its envs have started."""
        with contextlib.suppress(psutil.Error):
            if self.process.is_alive():
                own = psutil.Process(self.process.pid)
                for each in [*own.children(recursive=True), own]:
                    with contextlib.suppress(psutil.Error):
                        each.kill()
        self.pipe.close()
        self.process.join()


_spare: list[Process] = []


def start_spare(module: str) -> None:
    """Starts a process that imports `module` while this one does, since each needs seconds."""
    _spare.append(process := Process())
    process.send(order(_import, module))


def spare_or_new() -> Process:
    if not _spare:
        return Process()
    (process := _spare.pop()).send(order(_follow, sys.path))  # which a user's module has added to
    process.receive(), process.receive()
    return process


def close_spare() -> None:
    while _spare:
        _spare.pop().close()


def _import(kept: Kept, module: str) -> None:
    importlib.import_module(module)


def _follow(kept: Kept, path: list[str]) -> None:
    sys.path[:] = path


def _serve(pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    multiprocessing.current_process().daemon = False  # so that it may have workers of its own
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    kept = Kept()
    with contextlib.suppress(EOFError, OSError):
        while True:
            pipe.send_bytes(carry_out(kept, pipe.recv_bytes()))
    os._exit(0)  # what it keeps may be in no state to be cleaned up


def _exit_with(parent: int) -> None:
    """A busy process would not see that its pipe has closed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)

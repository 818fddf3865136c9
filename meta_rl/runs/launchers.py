"""Training many run folders at once, here or on a Ray cluster.

Each launcher takes `prepare(name)`, which gives a folder to resume and its overrides, and yields
`(name, what went wrong or None)` as the runs end.
"""

import contextlib
import json
import math
import pickle
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle
import joblib

from meta_rl.rollout.workers import nodes
from meta_rl.rollout.workers.connection import PATIENCE, connected, room, wait_for_room
from meta_rl.rollout.workers.users_files import UsersFiles
from meta_rl.runs.config import read_file
from meta_rl.runs.run import Run
from meta_rl.runs.syncing import Patch, Watched, apply
from meta_rl.scripting.trainer import MAX_LOSSES
from meta_rl.util.errors import EnvError, TrainingDiverged, UserError, shortage
from meta_rl.util.keys import Values
from meta_rl.util.processes import Kept, Process, opened, order

Prepare = Callable[[str], tuple[Path, Values]]
Outcomes = Generator[tuple[str, str | None], None, None]
SYNC_SECONDS = 30  # how much of a remote run a killed sweep can lose


def _described(error: BaseException) -> str:
    if isinstance(error, UserError | EnvError | TrainingDiverged | OSError):
        return str(error)
    return shortage(error) or "".join(traceback.format_exception(error))


def on_this_machine(names: Sequence[str], prepare: Prepare, threads: int | None) -> Outcomes:
    """A process for each run, so that a crash takes no other with it."""
    cores, waiting = joblib.cpu_count(), list(names)
    jobs = max(1, min(cores // (threads or 1), len(names)))
    live: dict[Any, tuple[str, Process]] = {}
    try:
        while waiting or live:
            while waiting and len(live) < jobs:
                folder, keys = prepare(name := waiting.pop(0))
                process, keys = Process(), {"threads": threads or cores // jobs} | keys
                live[process.pipe] = name, process
                process.send(order(_train, folder, keys, _script_classes(folder)))
            for pipe in wait(live):
                name, process = live.pop(pipe)
                yield name, _failure(process)
    finally:
        for _, process in live.values():
            process.close()


def _failure(process: Process) -> str | None:
    with contextlib.closing(process):
        try:
            return opened(process.receive())
        except (Exception, SystemExit) as error:
            return _described(error)


def _script_classes(folder: Path) -> bytes:
    """Those that a run names as `__main__:Class`, by value: no other process could import them."""
    names = re.findall(
        r'"__main__:(\w+)"', json.dumps(read_file(folder / "params.json"), ensure_ascii=False)
    )
    return cloudpickle.dumps({name: getattr(sys.modules["__main__"], name) for name in names})


def _train(kept: Kept, folder: Path, keys: Values, classes: bytes) -> None:
    vars(sys.modules["__main__"]).update(pickle.loads(classes))
    Run.resume(folder, keys).train()


def on_cluster(
    names: Sequence[str],
    prepare: Prepare,
    threads: int | None,
    address: str,
    files: UsersFiles,
    gpus: int = 0,
) -> Outcomes:
    """Each run's folder travels to a node, and comes back now and then and at the end."""
    waiting, threads, lost = list(names), threads or 1, Counter[str]()
    live: dict[Any, tuple[str, Path]] = {}
    with connected(address, max(joblib.cpu_count(), threads)) as ray, contextlib.ExitStack() as end:
        # A program's own connection outlasts the sweep, and so would its runs.
        end.callback(lambda: [ray.cancel(stream, force=True) for stream in live])
        # With max_calls=1 each run has a fresh process, and with no retries it is resumed by us.
        sizes = {"num_cpus": threads, "num_gpus": gpus}
        train = ray.remote(**sizes, max_calls=1, max_retries=0)(nodes.stream)
        deadline: float | None = None  # for the first run to be placed
        while waiting or live:
            wait_for_room(ray, 1, threads, gpus)
            while waiting and len(live) < room(ray, threads, gpus):  # nodes come and go
                folder, keys = prepare(name := waiting.pop(0))
                stored = Watched(folder).news()
                args = stored, {"threads": threads} | keys, _script_classes(folder)
                live[train.remote(files, pickle.dumps((_train_away, args)))] = name, folder
            deadline = deadline or time.monotonic() + PATIENCE
            ready, _ = ray.wait(list(live), timeout=1)
            if not ready:
                if time.monotonic() > deadline:
                    raise UserError(
                        f"the cluster started no run in {PATIENCE} s: its cores are busy"
                    )
                continue
            (stream,), deadline = ready, math.inf
            name, folder = live[stream]
            try:
                apply(folder, ray.get(next(stream)) or {})
            except StopIteration:
                yield live.pop(stream)[0], None
            except ray.exceptions.RayError as error:
                del live[stream]
                lost[name] += 1
                if isinstance(error, ray.exceptions.RayTaskError) or lost[name] == MAX_LOSSES:
                    yield name, _described(getattr(error, "cause", error))
                else:  # its process or its node has gone, so it goes on from what came back
                    waiting.insert(0, name)


def _train_away(
    home: Path, stored: dict[str, Patch], keys: Values, classes: bytes
) -> Iterator[dict[str, Patch]]:
    vars(sys.modules["__main__"]).update(pickle.loads(classes))
    apply(folder := Path(tempfile.mkdtemp(dir=home)), stored)
    (watched := Watched(folder)).news()  # which the other side has
    synced = time.monotonic()
    try:
        for _ in Run.resume(folder, keys).iterations():
            if time.monotonic() - synced > SYNC_SECONDS:
                yield watched.news()
                synced = time.monotonic()
    finally:
        yield watched.news()  # a failed run's log comes back too

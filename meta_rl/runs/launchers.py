"""Training many run folders at once, here or on a Ray cluster.

A launcher takes each job only once it has room for it, and yields a job whenever it has news.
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
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import joblib

from meta_rl.rollout.workers import nodes
from meta_rl.rollout.workers.connection import PATIENCE, connected, room, wait_for_room
from meta_rl.rollout.workers.users_files import UsersFiles
from meta_rl.runs import validation
from meta_rl.runs.config import read_file
from meta_rl.runs.run import Run
from meta_rl.runs.syncing import Patch, Watched, apply
from meta_rl.scripting.trainer import MAX_LOSSES
from meta_rl.util.bars import Bars
from meta_rl.util.errors import EnvError, TrainingDiverged, UserError, shortage, writing
from meta_rl.util.keys import Values
from meta_rl.util.processes import Kept, Process, opened, order

NEWS_SECONDS = 0.5
SYNC_SECONDS = 30  # how much of a remote run a killed sweep can lose


class News(NamedTuple):
    progress: float
    scores: dict[int, float]  # for the checks that have just been reached, counting from 1


@dataclass
class Job:
    """A folder to resume with `keys`. It is validated after each of `checks` equal parts."""

    folder: Path
    keys: Values = field(default_factory=dict)
    checks: int = 0
    progress: float = 0.0
    scores: dict[int, float] = field(default_factory=dict)
    ended: bool = False  # a caller that sets it stops the run
    error: str = ""  # in one line
    diverged: bool = False
    losses: int = 0  # of its node

    def hear(self, news: News) -> None:
        self.progress, self.ended = news.progress, news.progress == 1
        self.scores |= news.scores

    def fail(self, error: BaseException) -> None:
        """Notes the cause in the run's `log.txt`, with a traceback if it is none that we know."""
        known = isinstance(error, UserError | EnvError | TrainingDiverged | OSError)
        text = str(error) if known else shortage(error)
        self.error = (text or repr(error)).strip().rpartition("\n")[2]
        self.ended, self.diverged = True, isinstance(error, TrainingDiverged)
        with writing(log := self.folder / "log.txt"), log.open("a", encoding="utf-8") as file:
            file.write(f"Failed: {text or ''.join(traceback.format_exception(error))}\n")


Jobs = Generator[Job, None, None]


@dataclass
class Launcher:
    """Where runs train.

    Args:
        at_once: The most runs at a time. None fills the cores.
        threads: The cores of each. None shares out this machine's, or takes one of a cluster's.
        ray: A cluster's `HOST:PORT`, or `local`. None trains on this machine without Ray.
        models: The MuJoCo files that a cluster needs.
        gpus: How many each run needs on a cluster.
    """

    at_once: int | None
    threads: int | None
    ray: str | None
    models: Collection[Path]
    gpus: int = 0

    def train(self, jobs: Iterator[Job], count: int, bars: Bars) -> Jobs:
        """Trains `count` jobs under one display."""
        if not count:
            return
        if self.ray:
            files, most = UsersFiles.read(self.models), self.at_once or count
            heard = on_cluster(jobs, most, self.threads or 1, self.ray, files, self.gpus)
        else:
            cores = joblib.cpu_count()
            most = max(1, min(self.at_once or cores // (self.threads or 1), count))
            heard = on_this_machine(jobs, most, self.threads or max(1, cores // most))
        shares: dict[str, float] = {}
        bars.show("", 0, f"0 of {count} runs")
        with contextlib.closing(heard):
            for job in heard:
                yield job
                shares[name := job.folder.name] = 1 if job.ended else job.progress
                done = list(shares.values())
                bars.show("", sum(done) / count, f"{done.count(1)} of {count} runs")
                if job.ended:
                    bars.remove(name)
                else:
                    bars.show(name, job.progress, name)
        bars.remove("")


def news_of(run: Run, checks: int) -> Iterator[News]:
    """Trains to the end, where the progress is 1."""
    trainer, told = run.trainer, time.monotonic()
    checked = int(trainer.progress * checks)
    with contextlib.closing(run.iterations()) as rows:
        for _ in rows:
            if trainer.progress == 1:
                continue  # so that the folder is closed before anyone hears of it
            if (reached := int(trainer.progress * checks)) > checked:
                yield News(trainer.progress, {reached: validation.score(run.experiment)})
            elif time.monotonic() - told > NEWS_SECONDS:
                yield News(trainer.progress, {})
            else:
                continue
            checked, told = reached, time.monotonic()
    yield News(1, {checks: validation.score(run.experiment)} if checks else {})


def _script_classes(folder: Path) -> bytes:
    """Those that a run names as `__main__:Class`, by value: no other process could import them."""
    names = re.findall(
        r'"__main__:(\w+)"', json.dumps(read_file(folder / "params.json"), ensure_ascii=False)
    )
    return cloudpickle.dumps({name: getattr(sys.modules["__main__"], name) for name in names})


def on_this_machine(jobs: Iterator[Job], at_once: int, threads: int) -> Jobs:
    """A process for each run, so that a crash takes no other with it."""
    live: dict[Any, tuple[Job, Process]] = {}
    try:
        while True:
            while len(live) < at_once and (job := next(jobs, None)):
                process, keys = Process(), {"threads": threads} | job.keys
                live[process.pipe] = job, process
                process.send(
                    order(_begin, job.folder, keys, job.checks, _script_classes(job.folder))
                )
            if not live:
                return
            for pipe in wait(live):
                job, process = live[pipe]
                try:
                    job.hear(opened(process.receive()))
                except (Exception, SystemExit) as error:
                    job.fail(error)
                yield job
                if job.ended:
                    live.pop(pipe)[1].close()
                else:
                    process.send(order(_go_on))
    finally:
        for _, process in live.values():
            process.close()


def _begin(kept: Kept, folder: Path, keys: Values, checks: int, classes: bytes) -> News:
    vars(sys.modules["__main__"]).update(pickle.loads(classes))
    kept.news = news_of(Run.resume(folder, keys), checks)
    return _go_on(kept)


def _go_on(kept: Kept) -> News:
    return next(kept.news)


def on_cluster(
    jobs: Iterator[Job], at_once: int, threads: int, address: str, files: UsersFiles, gpus: int
) -> Jobs:
    """Each run's folder travels to a node, and comes back now and then and at the end."""
    live: dict[Any, Job] = {}
    lost: list[Job] = []
    with connected(address, max(joblib.cpu_count(), threads)) as ray, contextlib.ExitStack() as end:
        # A program's own connection outlasts the sweep, and so would its runs.
        end.callback(lambda: [ray.cancel(stream, force=True) for stream in live])
        # With max_calls=1 each run has a fresh process, and with no retries it is resumed by us.
        sizes = {"num_cpus": threads, "num_gpus": int(gpus)}
        train = ray.remote(**sizes, max_calls=1, max_retries=0)(nodes.stream)
        deadline: float | None = None  # for the first run to be placed
        while True:
            wait_for_room(ray, 1, threads, gpus)
            while len(live) < min(at_once, max(room(ray, threads, gpus), 1)):  # nodes come and go
                if not (job := lost.pop() if lost else next(jobs, None)):
                    break
                stored, keys = Watched(job.folder).news(), {"threads": threads} | job.keys
                args = stored, keys, job.checks, _script_classes(job.folder)
                live[train.remote(files, pickle.dumps((_train_away, args)))] = job
            if not live:
                return
            deadline = deadline or time.monotonic() + PATIENCE
            ready, _ = ray.wait(list(live), timeout=1)
            if not ready:
                if time.monotonic() > deadline:
                    raise UserError(
                        f"the cluster started no run in {PATIENCE} s: its cores are busy"
                    )
                continue
            (stream,), deadline = ready, math.inf
            job = live[stream]
            try:
                patches, news = ray.get(next(stream)) or ({}, News(job.progress, {}))
                apply(job.folder, patches)
                job.hear(news)
            except ray.exceptions.RayError as error:
                job.losses += 1
                if not isinstance(error, ray.exceptions.RayTaskError) and job.losses < MAX_LOSSES:
                    lost.append(live.pop(stream))  # it goes on from what came back
                    continue
                job.fail(getattr(error, "cause", error))
            yield job
            if job.ended:
                del live[stream]
                if job.progress < 1:
                    ray.cancel(stream, force=True)


def _train_away(
    home: Path, stored: dict[str, Patch], keys: Values, checks: int, classes: bytes
) -> Iterator[tuple[dict[str, Patch], News]]:
    vars(sys.modules["__main__"]).update(pickle.loads(classes))
    apply(folder := Path(tempfile.mkdtemp(dir=home)), stored)
    (watched := Watched(folder)).news()  # which the other side has
    synced, news = time.monotonic(), News(0, {})
    try:
        for news in news_of(Run.resume(folder, keys), checks):
            if news.scores or news.progress == 1 or time.monotonic() - synced > SYNC_SECONDS:
                yield watched.news(), news
                synced = time.monotonic()
            else:
                yield {}, news
    except Exception:
        yield watched.news(), news  # a failed run's log comes back too
        raise

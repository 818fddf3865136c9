"""The training loop: iterations of a method, each followed by a log row and a checkpoint."""

import contextlib
import copy
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from meta_rl.data import checkpoint
from meta_rl.data.env_facts import env_name, has_tasks
from meta_rl.data.episodes import Arrays
from meta_rl.learn.processors import Processor
from meta_rl.methods.method import Method
from meta_rl.nets.policy import Policy
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.schedules import join_carries
from meta_rl.rollout.workers.following import Follower
from meta_rl.rollout.workers.pool import Workers, in_shares
from meta_rl.rollout.workers.remote import RayWorkers
from meta_rl.rollout.workers.shards import Shard, default_shards
from meta_rl.rollout.workers.users_files import UsersFiles
from meta_rl.scripting import log_folders
from meta_rl.sim.batches import check_task, users_hook
from meta_rl.sim.looped.copies import Packed
from meta_rl.sim.mujoco.models import model_files
from meta_rl.util import logger
from meta_rl.util.checks import Count, InnerSteps, Natural, Width, agreed
from meta_rl.util.errors import EnvError, UserError, WorkerLost
from meta_rl.util.formats import Row
from meta_rl.util.keys import Only, Role, configurable
from meta_rl.util.logger import Log
from meta_rl.util.runtime import Runtime, serial_kernels
from meta_rl.util.seeding import borrowed_globals, stream

MAX_LOSSES = 4  # in one iteration; then it is the work itself that kills them
NO_KEY = Only(lambda values, env: False)  # a config gives it to the method that has a use for it
RAY_ONLY = Only(lambda values, env: values.get("ray_workers"))


@configurable
class Trainer:
    """Runs until `n_itr` iterations or `max_steps` env steps, whichever comes first.

    It keeps the threads, the device and the log's folder that were set when it was made. If a
    folder is set after that, and no other trainer is made for it, it takes that one instead.

    Args:
        algo: The method, made on `policy`.
        env: The sampler's env.
        sampler: The sampler, made on `env` and `policy`.
        sample_processor: What turns episodes into advantages, if the method takes one.
        policy: The policy to train.
        n_itr: Stop after this many iterations.
        start_itr: The number of the first iteration.
        num_inner_grad_steps: The inner steps, each on fresh episodes. None takes the algorithm's
            number, or else 1.
        sess: Not used. ProMP's scripts give it.
        task: Train on this one task alone.
        max_steps: Stop after the iteration that reaches this many env steps.
        num_shards: Into how many [shards](reference/performance.md#more-cores) the tasks are split,
            for workers to share. It changes only rounding. None follows the size of the batch.
        ray_workers: How many [Ray actors](how-to/cluster.md) share the shards. It does not change
            the result. With 0, processes on this machine do.
        ray_address: A cluster's `HOST:PORT`, or `local` for a private instance.
        worker_threads: The cores of each Ray actor.
    """

    algo: Method
    env: Any
    sampler: MAMLSampler
    sample_processor: Processor | None
    policy: Policy
    n_itr: Annotated[Natural | None, Role.RESUME] = None
    start_itr: Natural = 0
    num_inner_grad_steps: Annotated[InnerSteps | None, NO_KEY] = None
    sess: Any = None
    _: KW_ONLY
    task: Annotated[Any, Role.PLAY] = None
    max_steps: Annotated[Count | None, Role.RESUME] = None
    num_shards: Annotated[Count | None, Role.RESUME] = None
    ray_workers: Annotated[Natural, Role.RESUME] = 0
    ray_address: Annotated[str, Role.RESUME, RAY_ONLY] = "local"
    worker_threads: Annotated[Width, Role.RESUME, RAY_ONLY] = 1

    def __post_init__(self) -> None:
        self.processor: Any = self.sample_processor
        self.itr, self.n_timesteps, self.elapsed = self.start_itr, 0, 0.0
        self.carry: Arrays | None = None  # all workers' open episodes, where they can be saved
        own = getattr(self.algo, "num_inner_grad_steps", 0)
        steps = agreed("num_inner_grad_steps", trainer=self.num_inner_grad_steps, algorithm=own)
        self.num_inner_grad_steps = 1 if steps is None else steps
        self.sampler.join(self.env, self.algo, self.processor)
        self.env, self.runtime = self.sampler.env, Runtime()
        self._check()
        self._follower: Follower | None = None
        self._log: Log | None = None
        self._saves_in: Path | None = None  # a folder whose checkpoint is known to be ours
        self._running: Callable[[], Generator[Row, None, None] | None] | None = None
        self._claim_default_log()

    def _claim_default_log(self) -> None:
        log = logger.default()
        if log.folder and not log.claimed and log is logger.current():
            self._log, log.claimed = log, True

    def _check(self) -> None:
        algo, sampler = self.algo, self.sampler
        if self.ray_workers and self.runtime.device != "cpu":
            raise UserError("Ray workers compute on the CPU: use device=cpu with ray_workers")
        if self.n_itr is None and self.max_steps is None:
            raise UserError("set n_itr or max_steps")
        if algo.policy is not self.policy or sampler.policy is not self.policy:
            raise UserError(
                "the trainer, the algorithm and the sampler need the same policy object"
            )
        if self.task is not None and not has_tasks(sampler.env):
            raise UserError(f"{env_name(sampler.env)} has no tasks, so it takes no task")
        if self.task is not None:
            check_task(sampler.env, self.task)
        if self.task is not None and sampler.train_tasks:
            raise UserError("task and train_tasks both choose the training tasks: give only one")
        sampler.source.finite("train")  # refuses a set that is missing or too small
        algo.join(sampler, self.processor, self.num_inner_grad_steps or 0)

    @property
    def progress(self) -> float:
        """From 0 to 1."""
        if self.n_itr == 0:
            return 1
        limits = (self.itr, self.n_itr), (self.n_timesteps, self.max_steps)
        return max(min(done / limit, 1) for done, limit in limits if limit)

    def train(self, callback: Callable[[Row], None] | None = None) -> None:
        """Trains to the end.

        Args:
            callback: Gets each iteration's log row, once that iteration is safely on disk. What
                it gives to `logger.logkv` is added to that row.
        """
        with contextlib.closing(self.iterations()) as rows:
            for row in rows:
                if callback:
                    callback(row)

    def iterations(self) -> Generator[Row, None, None]:
        """Trains as `train` does, and yields each row of the log. It ends any earlier such loop."""
        if earlier := self._running and self._running():
            earlier.close()
        rows = self._iterations_in_own_folder()
        self._running = weakref.ref(rows)
        return rows

    def _iterations_in_own_folder(self) -> Generator[Row, None, None]:
        with log_folders.exclusive(self._own_log(), self._continues) as log:
            yield from self.iterations_into(log)

    def _own_log(self) -> Log:
        self._claim_default_log()
        return self._log or (logger.default() if logger.current().training else logger.current())

    def iterations_into(self, log: Log) -> Generator[Row, None, None]:
        """The loop itself, on a log whose folder is known to be this trainer's."""
        self.recover(log.folder)
        rows, log.training = log.count_rows(), True
        self._log, self._saves_in = log if log.folder else None, log.folder
        try:
            with contextlib.closing(self.make_workers()) as workers:
                while self.progress < 1:
                    with log.receiving():
                        row = self._advance(workers, log, rows)
                        rows += 1
                        try:
                            yield row
                        finally:
                            log.amend_row()
        finally:
            log.training = False
            log.close()

    def recover(self, folder: Path | None) -> None:
        """Reads what further training needs beside the checkpoint, if anything."""
        self._check()  # another trainer may have had the method since
        if self.progress < 1:
            self.algo.recover(folder)

    def _advance(self, workers: Workers, log: Log, rows: int) -> Row:
        """An iteration, its row and its checkpoint: all three, or if interrupted none."""
        before = copy.deepcopy(self.state_dict())
        try:
            self._iterate_despite_losses(workers, before)
            row = log.write_row()
            if log.folder:
                self.save()
        except BaseException:
            finished, log.row = self.itr > before["itr"], {}
            if not (finished and log.folder and self._continues(log.folder / checkpoint.NAME)):
                self.load_state_dict(before)
                if finished:
                    log.open(rows)
            raise
        return row

    def _iterate_despite_losses(self, workers: Workers, before: dict[str, Any]) -> None:
        for _ in range(MAX_LOSSES):
            try:
                return self.iterate(workers)
            except WorkerLost as loss:
                logger.log(f"{loss}; repeating iteration {self.itr}")
                self.load_state_dict(copy.deepcopy(before))
        raise EnvError(f"workers died {MAX_LOSSES} times in iteration {self.itr}; see log.txt")

    def _continues(self, path: Path) -> bool:
        """Whether this trainer stands where that checkpoint ends."""
        with contextlib.suppress(UserError, OSError, KeyError):
            saved = checkpoint.load(path)
            weights = np.concatenate([part.ravel() for part in saved["policy"]["params"].values()])
            same = saved["elapsed"] == self.elapsed or np.array_equal(weights, self.policy.params)
            return same and saved["itr"] == self.itr
        return False

    @property
    def shard_count(self) -> int:
        """By default a user's own parts get one shard, since they may keep a state as they work."""
        sampler, processor = self.sampler, self.processor and self.processor.per_task()
        parts = [self.algo, sampler, self.processor, processor]
        parts += [getattr(processor, name, None) for name in ("baseline", "return_baseline")]
        parts += [getattr(self.processor, "baseline", None)]
        homes = {type(part).__module__.partition(".")[0] for part in parts if part is not None}
        copies = sampler.num_tasks * sampler.rollouts_per_meta_task
        steps = copies * sampler.schedule.steps
        suits = homes == {"meta_rl"} and self.runtime.device == "cpu" and not users_hook(self.env)
        usual = default_shards(steps * self.algo.batches, copies) if suits else 1
        return min(self.num_shards or usual, sampler.num_tasks)

    def make_workers(self) -> Workers:
        if self.shard_count == 1 and not self.ray_workers:
            self._follower = None
            return Workers([Shard(self.sampler)])
        shards, self._follower = self._new_shards(self.shard_count), Follower(self.sampler)
        if not self.ray_workers:
            return Workers(shards, self.runtime)
        files = UsersFiles.read(model_files(self.env))
        return RayWorkers(shards, self.ray_workers, self.worker_threads, self.ray_address, files)

    def _new_shards(self, count: int) -> list[Shard]:
        return [
            Shard(self.sampler.share(tasks.start, len(tasks), self.policy), rank=rank, alone=False)
            for rank, tasks in enumerate(in_shares(self.sampler.num_tasks, count))
        ]

    @contextlib.contextmanager
    def _sharing(self, workers: Workers) -> Iterator[None]:
        """Around an iteration's work, unless it is done on the sampler itself."""
        if not self._follower:
            yield
            return
        self._follower.catch_up(workers, lambda: self._new_shards(len(workers.shards)))
        workers.seeds = stream(self.sampler.seed, "shards", self.itr)
        with borrowed_globals(int(workers.seeds.integers(2**31))):
            yield
        self._follower.note()

    def iterate(self, workers: Workers) -> None:
        """One iteration. Its figures are left in the logger's row."""
        began = time.perf_counter()
        logger.logkvs({"Itr": self.itr, "n_timesteps": None})
        with self.runtime.active("train", self.itr), serial_kernels():
            tasks = self.sampler.draw_tasks(self.itr, self.task)
            self._redraw_carried_tasks()
            with self._sharing(workers):
                own_tasks = (tasks[shard.tasks] for shard in workers.shards)
                parts = list(zip(own_tasks, workers.split(self.carry or {}), strict=True))
                workers.scatter(Shard.begin, parts, self.policy.state_dict(), self.itr)
                workers.env_steps = 0
                figures = self.algo.iterate(workers, self.progress) or {}
                if self.sampler.steps_per_env:
                    self.carry = join_carries(workers.map(_carry))
        seconds = time.perf_counter() - began
        self.n_timesteps, self.elapsed = (
            self.n_timesteps + workers.env_steps,
            self.elapsed + seconds,
        )
        self.itr += 1
        logger.log_figures(figures)
        logger.logkvs({"n_timesteps": self.n_timesteps, "Time": self.elapsed, "ItrTime": seconds})

    def _redraw_carried_tasks(self) -> None:
        """A task may be any object, so a checkpoint notes only the iteration that drew it."""
        if (carry := self.carry) and "drawn_in" in carry and "tasks" not in carry:
            drawn = {
                k: self.sampler.draw_tasks(k, self.task) for k in set(carry["drawn_in"].tolist())
            }
            each = self.sampler.rollouts_per_meta_task
            tasks = (drawn[k][slot // each] for slot, k in enumerate(carry["drawn_in"]))
            self.carry = carry | {"tasks": np.fromiter(tasks, object)}

    def save(self) -> None:
        """Writes a snapshot and a checkpoint, if the log has a folder."""
        log = self._log if self._log and self._log.training else self._own_log()
        if log.folder and log.folder != self._saves_in:
            with log_folders.exclusive(log, self._continues) as log:
                self._log, self._saves_in = log, log.folder
        if log.folder:
            objects = {
                "policy": self.policy,
                "env": Packed(self.env),
                "baseline": self.processor and self.processor.baseline,
            }
            log.save_snapshot(self.itr - 1, {"itr": self.itr - 1} | objects, self.progress == 1)
            self.algo.store(log.folder)
            checkpoint.save(log.folder / checkpoint.NAME, self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        counts = {"itr": self.itr, "n_timesteps": self.n_timesteps, "elapsed": self.elapsed}
        return counts | {
            "seed": self.sampler.seed,
            "policy": self.policy.state_dict() | {"inner_rule": None},  # the method restores it
            "algo": self.algo.state_dict(),
            "processor": self.processor and self.processor.state_dict(),
            "carry": self.carry and {k: v for k, v in self.carry.items() if k != "tasks"},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.itr, self.n_timesteps = state["itr"], state["n_timesteps"]
        self.elapsed, self.sampler.seed = state["elapsed"], state["seed"]
        self.policy.load_state_dict(state["policy"])
        self.algo.load_state_dict(state["algo"])
        if self.processor:
            self.processor.load_state_dict(state["processor"])
        self.carry = state.get("carry")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None, "_log": None, "_saves_in": None, "_follower": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.algo.processor = self.processor


def _carry(shard: Shard) -> Arrays | None:
    return shard.sampler.carry

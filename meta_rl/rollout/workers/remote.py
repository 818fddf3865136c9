"""The pool's workers as Ray actors. Functions and sums travel; envs and samples stay."""

import contextlib
from collections.abc import Sequence
from typing import Any

from meta_rl.rollout.workers.connection import (
    PATIENCE,
    check_versions,
    connected,
    room,
    wait_for_room,
)
from meta_rl.rollout.workers.nodes import RayActor
from meta_rl.rollout.workers.pool import Worker, Workers, in_shares
from meta_rl.rollout.workers.shards import Shard
from meta_rl.rollout.workers.users_files import UsersFiles
from meta_rl.util import logger
from meta_rl.util.errors import UserError, WorkerLost
from meta_rl.util.runtime import Runtime


class RayWorker:
    def __init__(self, ray: Any, files: UsersFiles, cpus: int) -> None:
        kind = ray.remote(num_cpus=cpus, scheduling_strategy="DEFAULT" if cpus else "SPREAD")
        self.ray, self.actor = ray, kind(RayActor).remote(files)
        self.pending = self.actor.__ray_ready__.remote()

    def send(self, given: bytes) -> None:
        self.pending = self.actor.call.remote(given)

    def receive(self) -> bytes:
        errors = self.ray.exceptions
        try:
            return self.ray.get(self.pending)
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError):
            raise WorkerLost("a worker or its node died") from None

    def close(self) -> None:
        self.ray.wait([self.actor.leave.remote()], timeout=0.5)
        self.ray.kill(self.actor)


class RayWorkers(Workers):
    """`count` actors of `threads` cores each share the shards, and this process has none."""

    def __init__(
        self, shards: Sequence[Shard], count: int, threads: int, address: str, files: UsersFiles
    ) -> None:
        super().__init__(shards)
        self.own, self.shares = range(0), in_shares(len(shards), min(count, len(shards)))
        self.runtime, self.threads, self.files = Runtime(threads), threads, files
        self.replacing = False
        with contextlib.ExitStack() as stack:
            self.ray = stack.enter_context(connected(address, len(self.shares) * threads))
            wait_for_room(self.ray, len(self.shares), threads)
            self._start()
            self.stack, self.replacing = stack.pop_all(), True

    def new_workers(self) -> list[Worker]:
        """If cores have gone since the start, workers share the rest. That changes no number."""
        check_versions(self.ray)  # a node may have joined since
        fits = room(self.ray, self.threads) >= len(self.shares)
        if fits and (placed := self._placed(self.threads)):
            return placed
        if self.replacing and (placed := self._placed(0)):
            logger.log("the cluster has shrunk, so workers share its cores")
            return placed
        raise UserError(
            f"the cluster did not place {len(self.shares)} workers in {PATIENCE} s: "
            "its cores are busy"
        )

    def _placed(self, cpus: int) -> list[Worker]:
        """All of them, or none."""
        workers = [RayWorker(self.ray, self.files, cpus) for _ in self.shares]
        waiting = [worker.pending for worker in workers]
        while waiting:  # an actor that does not fit would wait for ever
            ready, waiting = self.ray.wait(waiting, timeout=PATIENCE)
            if not ready:
                for worker in workers:
                    self.ray.kill(worker.actor)
                return []
        return list(workers)

    def close(self) -> None:
        with self.stack:
            super().close()

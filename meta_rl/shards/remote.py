"""Each shard as a Ray actor. Functions and sums travel; envs and samples stay where they are."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import torch

from meta_rl.shards.connection import PATIENCE, check_room, connected
from meta_rl.shards.files import users_files
from meta_rl.shards.local import Shard, Shards
from meta_rl.shards.worker import Worker
from meta_rl.sim.copies import Packed
from meta_rl.support.errors import UserError, WorkerLost
from meta_rl.support.runtime import set_threads
from meta_rl.support.threads import serial_kernels


class RayShards(Shards):
    """`shards` are kept as they were before any work, to replace a lost one from."""

    def __init__(self, shards: Sequence[Shard], address: str, threads: int) -> None:
        self.shards, self.threads = shards, threads
        self.traffic = 0  # bytes to and from all workers
        self.actors: dict[int, Any] = {}
        with contextlib.ExitStack() as stack:
            self.ray = stack.enter_context(connected(address, len(shards) * threads))
            check_room(self.ray, len(shards), threads)
            stack.callback(self._stop_workers)
            self._start_workers(range(len(shards)))
            self.stack = stack.pop_all()

    def _start_workers(self, ranks: Sequence[int]) -> None:
        kind, files = self.ray.remote(num_cpus=self.threads)(Worker), users_files()
        self.actors |= {rank: kind.remote(files) for rank in ranks}
        waiting = [self.actors[rank].__ray_ready__.remote() for rank in ranks]
        while waiting:  # an actor that does not fit would wait for ever
            placed, waiting = self.ray.wait(waiting, timeout=PATIENCE)
            if not placed:
                raise UserError(
                    f"the cluster did not place {len(waiting)} of {len(self.shards)} workers in "
                    f"{PATIENCE} s: its cores are busy"
                )
        self.without_shard = list(ranks)

    def map(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        if self.without_shard:
            settings = self.threads, torch.get_default_dtype()
            ranks, self.without_shard = self.without_shard, []
            self._ask(
                {rank: _order(_take_shard, Packed(self.shards[rank]), *settings) for rank in ranks}
            )
        return self._ask(dict.fromkeys(self.actors, _order(_serve, function, args)))

    def _ask(self, orders: dict[int, bytes]) -> list[Any]:
        errors = self.ray.exceptions
        pending = {rank: self.actors[rank].call.remote(order) for rank, order in orders.items()}
        answers, lost = [], []
        for rank, promise in pending.items():
            try:
                answers.append(self.ray.get(promise))
            except errors.RayTaskError as error:
                raise error.cause from None
            except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError):
                lost.append(rank)
        if lost:
            self._stop_workers(lost)
            self._start_workers(lost)
            raise WorkerLost(f"lost and replaced worker {', '.join(map(str, lost))}")
        self.traffic += sum(map(len, [*orders.values(), *answers]))
        return [pickle.loads(answer) for answer in answers]

    def _stop_workers(self, ranks: Sequence[int] | None = None) -> None:
        actors = [self.actors[rank] for rank in ranks or self.actors]
        self.ray.wait(
            [actor.leave.remote() for actor in actors], num_returns=len(actors), timeout=2
        )
        for actor in actors:
            self.ray.kill(actor)

    def close(self) -> None:
        self.stack.close()


def _order(function: Callable[..., Any], *args: Any) -> bytes:
    return cloudpickle.dumps((function, args))


def _take_shard(worker: Worker, shard: Shard, threads: int, dtype: torch.dtype) -> None:
    set_threads(threads)
    torch.set_default_dtype(dtype)
    worker.shard = shard


def _serve(worker: Worker, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    with serial_kernels():
        return function(worker.shard, *args)

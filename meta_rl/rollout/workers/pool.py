"""The pool of workers. Everything else sends it functions, and adds up their answers."""

import contextlib
import io
import multiprocessing
import pickle
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Protocol, Self

import gymnasium
import numpy as np
import torch

from meta_rl.data.episodes import Arrays
from meta_rl.data.samples import Processed, TrialSamples
from meta_rl.nets.policy import Policy
from meta_rl.rollout.workers.shards import Minibatch, Shard, minibatches, with_zeros
from meta_rl.sim.looped.copies import EnvPickler
from meta_rl.util import logger
from meta_rl.util.errors import UserError
from meta_rl.util.logger import Figures
from meta_rl.util.portable import Portable
from meta_rl.util.processes import Kept, opened, spare_or_new
from meta_rl.util.runtime import Runtime, serial_kernels, set_threads
from meta_rl.util.seeding import reseed, stream
from meta_rl.util.stats import add_up


class Worker(Protocol):
    """A process, here or on a cluster. `receive` raises `WorkerLost` if it has died."""

    def send(self, given: bytes) -> None: ...

    def receive(self) -> bytes: ...

    def close(self) -> None: ...


class Workers:
    """All of a run's shards, wherever they are. A method sends functions, and adds up the answers.

    A function is called once for each shard, and the answers are added in the shards' order, so the
    number of workers never changes a bit of a sum. A worker in another process gets a pickled copy
    of the function and its arguments, and what it changes in them stays there.

    Args:
        shards: As they are before any work.
        runtime: Its `threads` say how many processes share the shards, with this one. None takes
            this one alone.
    """

    env_steps = 0  # that they have taken in this iteration
    traffic = 0  # bytes to and from other processes, ever

    def __init__(self, shards: Sequence[Shard], runtime: Runtime | None = None) -> None:
        self.shards, self.others = shards, list[Worker]()
        self.seeds = stream(0)  # for the global generators, one for each call
        # A GPU takes one call at a time anyway, and a process of a Pool may start no others.
        shared = (
            runtime and runtime.device == "cpu" and not multiprocessing.current_process().daemon
        )
        count = min(runtime.threads, len(shards)) if runtime and shared else 1
        self.own, *self.shares = in_shares(len(shards), count)
        self.runtime = runtime and Runtime(runtime.threads // count, runtime.device)

    @classmethod
    def holding(cls, *samples: Processed) -> Self:
        """One shard that has these samples and no sampler."""
        return cls([Shard(None, list(samples))])

    def map(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """The list of what a function gives for each shard.

        Args:
            function: It is called as `function(shard, *args)`.
            args: Its further arguments.
        """
        return self._call(function, [args] * len(self.shards))

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        """The sum of that list, which holds numbers or arrays, or tuples or dicts of them.

        Args:
            function: It is called as `function(shard, *args)`.
            args: Its further arguments.
        """
        return add_up(self.map(function, *args))

    def scatter(self, function: Callable[..., Any], parts: Sequence[Any], *args: Any) -> list[Any]:
        """As `map`, for `function(shard, its part, *args)`. Each part travels only to its shard."""
        return self._call(function, [(part, *args) for part in parts])

    def split(self, arrays: Arrays) -> list[Arrays]:
        """Each shard's rows of some arrays [slots, ...]."""
        return [{name: each[shard.slots] for name, each in arrays.items()} for shard in self.shards]

    def sample(self, kind: type[Processed] = TrialSamples) -> Figures:
        """Each shard plays a batch, and keeps it. Returns the returns and others, for the log.

        Args:
            kind: How a batch is cut into minibatches. By default their items are whole trials.
        """
        steps, figures = zip(*self.map(Shard.sample, kind), strict=True)
        self.env_steps += sum(steps)
        return add_up(with_zeros(figures))

    def epochs(self, key: tuple[Any, ...], epochs: int, count: int) -> Iterator[Minibatch]:
        """Minibatches of the latest samples' items."""
        return minibatches(key, epochs, count, self.map(Shard.num_items))

    def some(self, key: tuple[Any, ...], share: float) -> Minibatch:
        """A random share of the latest samples' items."""
        return Minibatch(key, 0, 1, tuple(self.map(Shard.num_items)), share)

    def _call(self, function: Callable[..., Any], args: list[tuple[Any, ...]]) -> list[Any]:
        if len(self.shards) == 1 and self.own:
            with serial_kernels():
                return [function(self.shards[0], *args[0])]
        seed = int(self.seeds.integers(2**31))
        self._start()
        orders = [_order(_serve, function, args[a:b], seed) for a, b in _ends(self.shares)]
        with self._asking(orders) as answers, self._own_threads():
            results = _on_each(self.shards[: len(self.own)], function, args, seed)
        reseed(seed + len(self.shards))
        for more, notes in map(opened, answers):
            results += more
            notes.pass_on()
        return results

    def _own_threads(self) -> contextlib.AbstractContextManager[Any]:
        return self.runtime.threads_only() if self.runtime else contextlib.nullcontext()

    @contextlib.contextmanager
    def _asking(self, orders: list[bytes]) -> Iterator[list[bytes]]:
        """The other workers carry out an order each during the block. Then the list has answers."""
        answers: list[bytes] = []
        try:
            for worker, given in zip(self.others, orders, strict=True):
                worker.send(given)
            yield answers
            answers += [worker.receive() for worker in self.others]
        except BaseException:
            self._stop()  # or the next call would read what is still on its way
            raise
        self.traffic += sum(map(len, orders + answers))

    def _start(self) -> None:
        """Starts the workers, at first and after any have been lost."""
        if self.shares and not self.others:
            self.others = self.new_workers()
            self._hand_out()

    def _hand_out(self) -> None:
        assert self.runtime
        settings = self.runtime.threads, torch.get_default_dtype()
        try:
            self._ask([_order(_take, self.shards[a:b], *settings) for a, b in _ends(self.shares)])
        except BaseException:
            self._stop()
            raise

    def _ask(self, orders: list[bytes]) -> None:
        with self._asking(orders) as answers:
            pass
        for answer in answers:
            opened(answer)

    def on_others(self, function: Callable[..., None], *args: Any) -> None:
        """Calls `function(kept, *args)` once in each other process."""
        self._start()
        self._ask([_order(function, *args)] * len(self.others))

    def replace(self, shards: Sequence[Shard]) -> None:
        """Closes the shards, and takes as many new ones."""
        self._close_own()
        self.shards = shards
        if self.others:
            self.on_others(_leave)
            self._hand_out()

    def new_workers(self) -> list[Worker]:
        """One for each of the `shares`."""
        return [spare_or_new() for _ in self.shares]

    def _close_own(self) -> None:
        for shard in self.shards[: len(self.own)]:
            shard.close()

    def _stop(self) -> None:
        while self.others:
            self.others.pop().close()

    def close(self) -> None:
        try:
            with contextlib.suppress(Exception):  # one may have died
                self._ask([_order(_leave)] * len(self.others))
        finally:
            self._stop()
        self._close_own()


def in_shares(count: int, parts: int) -> list[range]:
    """The first is the smallest, since the driver has work of its own."""
    return [range(a, b) for a, b in pairwise(count * k // parts for k in range(parts + 1))]


def _ends(shares: list[range]) -> list[tuple[int, int]]:
    return [(share.start, share.stop) for share in shares]


def _on_each(
    shards: Sequence[Shard], function: Callable[..., Any], args: list[Any], seed: int
) -> list[Any]:
    results = []
    with serial_kernels():
        for shard, own in zip(shards, args, strict=False):
            reseed(seed + shard.rank)  # users' code may draw from the global generators
            results.append(function(shard, *own))
    return results


def _take(kept: Kept, shards: Sequence[Shard], threads: int, dtype: torch.dtype) -> None:
    set_threads(threads)
    torch.set_default_dtype(dtype)
    kept.shards = shards
    if not hasattr(kept, "serial"):
        kept.serial = serial_kernels()
        kept.serial.__enter__()  # for good, since switching takes longer than a small order


def _serve(kept: Kept, function: Callable[..., Any], args: list[Any], seed: int) -> Any:
    with logger.Notes().receiving() as notes:
        return _on_each(kept.shards, function, args, seed), notes


def _leave(kept: Kept) -> None:
    for shard in kept.shards:
        shard.close()


class _OrderPickler(EnvPickler):
    """Tensors, policies and critics by their contents. Their own ways take ten times as long."""

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is torch.Tensor and thing.is_cpu and thing.dtype in _IN_NUMPY:
            return _tensor, (thing.numpy(force=True), thing.requires_grad)
        module = thing.user_module if isinstance(thing, Policy) else None
        if isinstance(thing, Portable) and not isinstance(thing, gymnasium.Env):
            return thing.by_attributes() if not module or module.picklable else NotImplemented
        return super().reducer_override(thing)


_IN_NUMPY = torch.float32, torch.float64


def _tensor(values: np.ndarray, requires_grad: bool) -> torch.Tensor:
    # A copy, which torch aligns as it does its own: a kernel may round by the alignment.
    return torch.from_numpy(values).clone().requires_grad_(requires_grad)


def _order(function: Callable[..., Any], *args: Any) -> bytes:
    try:
        _OrderPickler(file := io.BytesIO()).dump((function, args))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise UserError(
            f"a part of the run cannot be sent to another process ({error}): set num_shards=1, "
            "and no ray_workers"
        ) from None
    return file.getvalue()

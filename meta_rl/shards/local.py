"""Shards own the data. Everything else sends them functions and adds up the answers."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from meta_rl.data.samples import Processed
from meta_rl.shards.helpers import Helpers, Piece
from meta_rl.support.seeding import stream
from meta_rl.support.stats import add_up
from meta_rl.support.threads import serial_kernels, thread_map


@functools.lru_cache(maxsize=1)  # every minibatch of an epoch asks for the same one
def _shuffled(key: tuple[Any, ...], total: int) -> np.ndarray:
    return stream(*key).permutation(total)


@dataclass(frozen=True)
class Minibatch:
    """Part `index` of `count` of a shuffle of all shards' items, however they are shared out."""

    key: tuple[Any, ...]
    index: int
    count: int
    sizes: tuple[int, ...]  # items in each shard
    share: float = 1.0  # how much of that part to take, rounded up

    @property
    def whole(self) -> bool:
        return self.count == self.share == 1

    def items(self, rank: int) -> np.ndarray:
        chosen = _shuffled(self.key, sum(self.sizes))[self.index :: self.count]
        local = chosen[: math.ceil(self.share * len(chosen))] - sum(self.sizes[:rank])
        return np.sort(local[(local >= 0) & (local < self.sizes[rank])])


def minibatches(
    key: tuple[Any, ...], epochs: int, count: int, sizes: Sequence[int]
) -> Iterator[Minibatch]:
    """`count` minibatches for each epoch, or one item each if there are fewer items."""
    count = min(count, sum(sizes))
    for epoch in range(epochs):
        for index in range(count):
            yield Minibatch((*key, epoch), index, count, tuple(sizes))


class Closeable(Protocol):
    def close(self) -> None: ...


S = TypeVar("S", bound=Closeable | None)
T = TypeVar("T")


@dataclass
class Shard(Generic[S]):
    """Some tasks: their sampler, and this iteration's samples before and after each inner step."""

    sampler: S
    samples: list[Processed] = field(default_factory=list)
    rank: int = 0
    pieces: int = 1  # the fewest chunks that `sum_pieces` is given
    helpers: Helpers | None = None
    _kept: dict[type, Any] = field(default_factory=dict)

    @property
    def latest(self) -> Processed:
        return self.samples[-1]

    def keep(self, thing: object) -> None:
        """Holds what is sent or made once for many calls, one thing of each type."""
        self._kept[type(thing)] = thing

    def kept(self, kind: type[T]) -> T:
        return self._kept[kind]

    def num_items(self) -> int:
        return self.latest.num_items

    def chunks(self, minibatch: Minibatch | None, at_least: int = 1) -> list[np.ndarray]:
        widest = min(self.samples, key=lambda samples: samples.items_per_chunk)
        return widest.chunks(minibatch.items(self.rank) if minibatch else None, at_least)

    def sum_chunks(
        self, function: Callable[[np.ndarray], Any], minibatch: Minibatch | None = None
    ) -> Any:
        """Adds up `function(items)` over cache-sized chunks, in order, on all threads."""
        return add_up(thread_map(function, self.chunks(minibatch)))

    def sum_pieces(self, function: Piece, kind: type, chunks: list[np.ndarray], *args: Any) -> Any:
        """Adds up `function(self.kept(kind), items, *args)`, with the helpers if there are any."""
        data: Any = self.kept(kind)
        if self.helpers:
            return add_up(self.helpers.map(function, data, chunks, *args))
        return add_up(thread_map(lambda items: function(data, items, *args), chunks))


class Shards:
    """Shards in this process. A subclass may keep them elsewhere by overriding `map`."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards

    @classmethod
    def holding(cls, *samples: Processed) -> Self:
        """One shard that has these samples and no sampler."""
        return cls([Shard(None, list(samples))])

    def map(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """`function(shard, *args)` for each shard."""
        with serial_kernels():
            return [function(shard, *args) for shard in self.shards]

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        return add_up(self.map(function, *args))

    def epochs(self, key: tuple[Any, ...], epochs: int, count: int) -> Iterator[Minibatch]:
        """Minibatches of the latest samples' items."""
        return minibatches(key, epochs, count, self.map(Shard.num_items))

    def some(self, key: tuple[Any, ...], share: float) -> Minibatch:
        """A random share of the latest samples' items."""
        return Minibatch(key, 0, 1, tuple(self.map(Shard.num_items)), share)

    def close(self) -> None:
        for shard in self.shards:
            if shard.helpers:
                shard.helpers.close()
            shard.sampler.close()

"""Shards own the data. Everything else sends them functions and adds up the answers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from meta_rl.core.samples import Processed
from meta_rl.core.seeding import stream
from meta_rl.core.stats import add_up
from meta_rl.core.threads import serial_kernels, thread_map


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

    def items(self, rank: int) -> np.ndarray:
        chosen = _shuffled(self.key, sum(self.sizes))[self.index :: self.count]
        local = chosen - sum(self.sizes[:rank])
        return np.sort(local[(local >= 0) & (local < self.sizes[rank])])


@dataclass
class Shard:
    """Some tasks: their sampler, and this iteration's samples before and after each inner step."""

    stages: list[Processed] = field(default_factory=list)
    sampler: Any = None
    rank: int = 0
    held: dict[str, Any] = field(default_factory=dict)  # what is sent or made once for many calls

    @property
    def latest(self) -> Processed:
        return self.stages[-1]

    def num_items(self) -> int:
        return self.latest.num_items

    def sum_chunks(
        self, function: Callable[[np.ndarray], Any], minibatch: Minibatch | None = None
    ) -> Any:
        """Adds up `function(items)` over cache-sized chunks, in order, on all threads."""
        widest = min(self.stages, key=lambda stage: stage.items_per_chunk)
        chunks = widest.chunks(minibatch.items(self.rank) if minibatch else None)
        return add_up(thread_map(function, chunks))


class Shards:
    """Shards in this process. A subclass may keep them elsewhere by overriding `map`."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards

    @classmethod
    def holding(cls, *stages: Processed) -> Self:
        return cls([Shard(list(stages))])

    def map(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """`function(shard, *args)` for each shard."""
        with serial_kernels():
            return [function(shard, *args) for shard in self.shards]

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        return add_up(self.map(function, *args))

    def epochs(self, key: tuple[Any, ...], epochs: int, count: int) -> Iterator[Minibatch]:
        """`count` minibatches for each epoch, or one item each if there are fewer items."""
        sizes = tuple(self.map(Shard.num_items))
        count = min(count, sum(sizes))
        for epoch in range(epochs):
            for index in range(count):
                yield Minibatch((*key, epoch), index, count, sizes)

    def close(self) -> None:
        for shard in self.shards:
            shard.sampler.close()

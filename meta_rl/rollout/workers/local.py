"""Workers own the data. Everything else sends them functions and adds up the answers."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np

from meta_rl.data.episodes import Arrays
from meta_rl.data.samples import Processed, TrialSamples
from meta_rl.rollout.collector import EXEC_TIMES
from meta_rl.rollout.workers.helpers import Helpers, Piece
from meta_rl.util.keys import Values
from meta_rl.util.logger import Figures
from meta_rl.util.runtime import serial_kernels, thread_map
from meta_rl.util.seeding import stream
from meta_rl.util.stats import add_up


@functools.lru_cache(maxsize=1)  # every minibatch of an epoch asks for the same one
def _shuffled(key: tuple[Any, ...], total: int) -> np.ndarray:
    return stream(*key).permutation(total)


@dataclass(frozen=True)
class Minibatch:
    """Part `index` of `count` of a shuffle of all workers' items, however they are shared out."""

    key: tuple[Any, ...]
    index: int
    count: int
    sizes: tuple[int, ...]  # items in each worker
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


T = TypeVar("T")


@dataclass
class Worker:
    """Some of an iteration's tasks, with their envs and their samples.

    Args:
        sampler: It plays those tasks, which are its `tasks`, with its own copy of the policy.
        samples: The iteration's batches so far. Each has its `episodes`, and a dict `targets` for
            arrays [steps, ...] that are worked out from them. `latest` is the last.
        rank: Its place among the workers.
        pieces: Into at least how many pieces a gradient is cut.
        helpers: The processes that share those pieces, if any.
    """

    sampler: Any
    samples: list[Processed] = field(default_factory=list)
    rank: int = 0
    pieces: int = 1
    helpers: Helpers | None = None

    def __post_init__(self) -> None:
        self.actor = self.sampler and self.sampler.policy  # who plays the next batch
        self._kept: dict[type, Any] = {}

    def begin(self, policy: Values, tasks: Sequence[Any], itr: int, carry: Arrays | None) -> None:
        """Takes the policy's state, and its share of all workers' tasks and open episodes."""
        sampler, self.actor = self.sampler, self.sampler.policy
        self.samples.clear()
        sampler.policy.load_state_dict(policy)
        sampler.policy.switch_to_pre_update()
        sampler.set_tasks(tasks[sampler.first_task :][: sampler.num_tasks], itr)
        if carry:
            first, count = (
                n * sampler.envs_per_task for n in (sampler.first_task, sampler.num_tasks)
            )
            sampler.carry = {key: value[first : first + count] for key, value in carry.items()}
        elif itr == 0:  # it may be a second attempt, after a lost worker
            sampler.carry = None

    def sample(self, kind: type[Processed]) -> tuple[int, Figures]:
        """The first and the last episode of a trial are logged as before and after adapting."""
        sampler = self.sampler
        episodes = sampler.sample(self.actor)
        batches, whole = {len(self.samples): sampler.figures}, {}
        if kind is TrialSamples or sampler.trial_episodes > 1:
            ends = sorted({0, sampler.trial_episodes - 1})
            batches = {k: sampler.describe(episodes, k) for k in ends}
            whole = {name: sampler.figures[name] for name in ("NumDiverged", *EXEC_TIMES)}
        self.samples.append(kind(episodes))
        figures = {f"Step_{k}-{n}": v for k, each in batches.items() for n, v in each.items()}
        return len(episodes.rewards), figures | whole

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


class Workers:
    """All of a run's workers. A method sends them functions, and adds up their answers.

    On Ray, a function and its arguments are pickled, and what it changes in them stays there.

    Args:
        workers: Those in this process. A subclass may keep them elsewhere by overriding `map`.
    """

    env_steps = 0  # that they have taken in this iteration

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers

    @classmethod
    def holding(cls, *samples: Processed) -> Self:
        """One worker that has these samples and no sampler."""
        return cls([Worker(None, list(samples))])

    def map(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """The list of what a function gives for each worker.

        Args:
            function: It is called as `function(worker, *args)`.
            args: Its further arguments.
        """
        with serial_kernels():
            return [function(worker, *args) for worker in self.workers]

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        """The sum of that list, which holds numbers or arrays, or tuples or dicts of them.

        Args:
            function: It is called as `function(worker, *args)`.
            args: Its further arguments.
        """
        return add_up(self.map(function, *args))

    def sample(self, kind: type[Processed] = TrialSamples) -> Figures:
        """Each worker plays a batch, and keeps it. Returns the returns and others, for the log.

        Args:
            kind: How a batch is cut into minibatches. By default their items are whole trials.
        """
        steps, figures = self.sum(Worker.sample, kind)
        self.env_steps += steps
        return figures

    def epochs(self, key: tuple[Any, ...], epochs: int, count: int) -> Iterator[Minibatch]:
        """Minibatches of the latest samples' items."""
        return minibatches(key, epochs, count, self.map(Worker.num_items))

    def some(self, key: tuple[Any, ...], share: float) -> Minibatch:
        """A random share of the latest samples' items."""
        return Minibatch(key, 0, 1, tuple(self.map(Worker.num_items)), share)

    def close(self) -> None:
        for worker in self.workers:
            if worker.helpers:
                worker.helpers.close()
            worker.sampler.close()

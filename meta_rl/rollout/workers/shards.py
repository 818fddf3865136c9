"""A shard owns some tasks, from their physics to their gradient."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from meta_rl.data.episodes import SUM, Arrays
from meta_rl.data.samples import Processed, TrialSamples
from meta_rl.rollout.collector import EXEC_TIMES
from meta_rl.util.keys import Values
from meta_rl.util.logger import Figures
from meta_rl.util.seeding import stream
from meta_rl.util.stats import Moments, add_up

T = TypeVar("T")
SHARED_STEPS = 4_500  # a smaller iteration would spend more on a second shard than it saves
SHARED_COPIES = 32


def default_shards(steps: int, copies: int) -> int:
    """For an iteration of so many env steps: twice as many shards for four times the steps.

    Each shard repeats the Python of every step and gradient, so a few large ones cost least.
    More than two need enough `copies` of the env in each.
    """
    if steps < SHARED_STEPS:
        return 1
    most = max(math.log2(copies / SHARED_COPIES), 1)
    return 2 ** math.floor(min(math.log(steps / SHARED_STEPS, 4) + 1, most))


@functools.lru_cache(maxsize=1)  # every minibatch of an epoch asks for the same one
def _shuffled(key: tuple[Any, ...], total: int) -> np.ndarray:
    return stream(*key).permutation(total)


@dataclass(frozen=True)
class Minibatch:
    """Part `index` of `count` of a shuffle of all shards' items, however many those are."""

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


def with_zeros(figures: Sequence[Figures]) -> Iterator[Figures]:
    """An env may tell of a success or a reward only when there is one, so a shard may lack them."""
    names = dict.fromkeys(name for each in figures for name in each)
    for own in figures:
        for name in names:
            if name not in own and name.endswith(("-success", SUM)):
                episodes = own[name.partition("-")[0] + "-{}Return"].count
                own = own | {name: Moments.of(np.zeros(episodes))}
        yield own


@dataclass
class Shard:
    """Some of an iteration's tasks, with their envs and their samples.

    Args:
        sampler: It plays those tasks, which are its `tasks`, with its own copy of the policy.
        samples: The iteration's batches so far. Each has its `episodes`, and a dict `targets` for
            arrays [steps, ...] that are worked out from them. `latest` is the last.
        rank: Its place among the shards.
        alone: Whether there are no others.
    """

    sampler: Any
    samples: list[Processed] = field(default_factory=list)
    rank: int = 0
    alone: bool = True

    def __post_init__(self) -> None:
        self.actor = self.sampler and self.sampler.policy  # who plays the next batch
        self._kept: dict[type, Any] = {}

    @property
    def tasks(self) -> slice:
        """Its own among all shards' tasks."""
        return slice(first := self.sampler.first_task, first + self.sampler.num_tasks)

    @property
    def slots(self) -> slice:
        """Likewise among their slots, in each of which one trial is played at a time."""
        each = self.sampler.rollouts_per_meta_task
        return slice(self.tasks.start * each, self.tasks.stop * each)

    def begin(self, own: tuple[Sequence[Any], Arrays], policy: Values, itr: int) -> None:
        """Takes its tasks and open episodes, and the policy's state."""
        (tasks, carry), sampler, self.actor = own, self.sampler, self.sampler.policy
        self.samples.clear()
        sampler.policy.load_state_dict(policy)
        sampler.policy.switch_to_pre_update()
        sampler.set_tasks(tasks, itr)
        if carry or itr == 0:  # it may be a second attempt, after a lost worker
            sampler.carry = carry or None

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

    def own(self, thing: T) -> T:
        """For it to change. One of several shards gets a copy, as it would in another process."""
        return thing if self.alone else copy.deepcopy(thing)

    def num_items(self) -> int:
        return self.latest.num_items

    def sum_chunks(
        self, function: Callable[[np.ndarray], Any], minibatch: Minibatch | None = None
    ) -> Any:
        """Adds up `function(items)` over cache-sized chunks of its items."""
        widest = min(self.samples, key=lambda samples: samples.items_per_chunk)
        chunks = widest.chunks(minibatch.items(self.rank) if minibatch else None)
        return add_up(map(function, chunks))

    def close(self) -> None:
        if self.sampler:
            self.sampler.close()

"""Processed episodes, and how they are cut into chunks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from meta_rl.data.episodes import Arrays, Ending, Episodes
from meta_rl.util.runtime import get_device
from meta_rl.util.stats import Moments


def chunk_steps() -> int:
    """A chunk's activations should stay in a processor's cache, or keep a GPU busy."""
    return 4096 if get_device() == "cpu" else 2**17


def in_chunks(items: np.ndarray, size: int) -> list[np.ndarray]:
    return [items[i : i + size] for i in range(0, len(items), size)]


@dataclass(eq=False)
class Processed:
    """Episodes with the per-step `targets` [steps] that a processor worked out.

    Its items are what chunks and minibatches are made of.
    """

    episodes: Episodes
    targets: Arrays = field(default_factory=dict)

    @property
    def num_items(self) -> int:
        raise NotImplementedError

    @property
    def items_per_chunk(self) -> int:
        raise NotImplementedError

    @property
    def steps_per_chunk(self) -> int:
        """Fewer for pictures, each of which takes the memory of many plain observations."""
        shape = self.episodes.observations.shape[1:]
        return max(1, chunk_steps() // (math.ceil(math.prod(shape) / 256) if shape[1:] else 1))

    def locate(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Step indices and their weights, both [tasks, steps]."""
        raise NotImplementedError

    def chunks(self, items: np.ndarray | None = None) -> list[np.ndarray]:
        items = np.arange(self.num_items) if items is None else items
        return in_chunks(items, self.items_per_chunk)

    def _view(self, steps: slice) -> dict[str, Any]:
        episodes = self.episodes
        dones = np.zeros(len(episodes.rewards), bool)
        dones[episodes.last_steps] = episodes.endings != Ending.CUT
        return {
            "observations": episodes.observations[steps],
            "actions": episodes.actions[steps],
            "rewards": episodes.rewards[steps],
            "dones": dones[steps],
            "agent_infos": {key: value[steps] for key, value in episodes.agent_infos.items()},
            "env_infos": {key: value[steps] for key, value in episodes.env_infos.items()},
        } | {name: values[steps] for name, values in self.targets.items()}


class TaskSamples(Processed, Sequence[dict[str, Any]]):
    """Each task counts equally. `samples[i]` is task i's flat dict."""

    @property
    def num_items(self) -> int:
        return len(self.episodes)

    @property
    def items_per_chunk(self) -> int:
        return max(1, self.steps_per_chunk // int(np.diff(self.episodes.task_bounds).max()))

    def locate(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bounds = self.episodes.task_bounds
        first, counts = bounds[items, None], (bounds[items + 1] - bounds[items])[:, None]
        steps = np.arange(counts.max())
        return first + np.minimum(steps, counts - 1), (steps < counts) / counts

    def __len__(self) -> int:
        return self.num_items

    def __getitem__(self, task: Any) -> Any:
        if isinstance(task, slice):
            return [self[i] for i in range(len(self))[task]]
        view, rewards = self._view(self.episodes.task_slices[task]), self.episodes.rewards
        view["adj_avg_rewards"] = Moments.of(rewards).standardize(view["rewards"])
        return view


class PooledSamples(Processed, Mapping[str, Any]):
    """Each step counts equally, whatever its task. It reads as one flat dict."""

    @property
    def num_items(self) -> int:
        return len(self.episodes.rewards)

    @property
    def items_per_chunk(self) -> int:
        return self.steps_per_chunk

    def locate(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return items[None], np.ones((1, len(items)))

    def __getitem__(self, key: str) -> Any:
        return self._view(slice(None))[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._view(slice(None)))

    def __len__(self) -> int:
        return len(self._view(slice(None)))


class TrialSamples(Processed):
    """Whole trials are the items, and each step counts equally, however long its trial."""

    mean_steps = 1.0  # of a trial, over all shards
    starts: Any = None  # [trials, size]: what a memory held when the batch found each

    @cached_property
    def trials(self) -> Episodes:
        return self.episodes.trials()

    @property
    def num_items(self) -> int:
        return len(self.trials.lengths)

    @property
    def items_per_chunk(self) -> int:
        return max(1, self.steps_per_chunk // int(self.trials.lengths.max()))

    def locate(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The trials' steps end to end, as if they were one task's."""
        lengths = self.trials.lengths[items]
        shifts = self.trials.row_bounds[items] - (np.cumsum(lengths) - lengths)
        index = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        return index[None], np.full((1, len(index)), 1 / self.mean_steps)

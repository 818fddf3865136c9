"""What a processor needs of a baseline, and how it gets that from one in ProMP's style."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from meta_rl.data.episodes import PathDict, path_times
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util.errors import UserError
from meta_rl.util.portable import Portable


class Baseline(Portable):
    """An estimate V(s, t) of the return that is still to come.

    A subclass writes `values` and `fit_values`, or else `fit` and `predict`.
    """

    # A critic keeps what it has learned, and is trained after it has given the advantages.
    is_critic = False

    def values(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The estimate for each step, [steps].

        Args:
            observations: [steps, obs].
            times: Counted from the start of each episode, [steps].
        """
        raise NotImplementedError

    def fit_values(
        self, observations: np.ndarray, times: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """Fits to one task's steps, and returns the values of those steps.

        Args:
            observations: [steps, obs].
            times: Counted from the start of each episode, [steps].
            targets: The returns to fit, [steps].
        """
        raise NotImplementedError

    def fit_workers(self, workers: Workers) -> None:
        """Fits to all workers' steps: to their `returns`, or a critic to `lambda_returns`."""
        raise NotImplementedError

    def start_from(self, other: object) -> bool:
        """A critic takes the weights of an earlier run's, and returns whether they fit."""
        return False

    def __copy__(self) -> Self:
        """One for each task, so that tasks can be fitted side by side."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def fit(self, paths: Sequence[PathDict], target_key: str = "returns") -> None:
        """Fits to one task's episodes.

        Args:
            paths: A dict for each episode, with its `observations` and its targets.
            target_key: The key of the targets.
        """
        if not paths or any(target_key not in path for path in paths):
            raise UserError(f"fit needs paths that each hold {target_key!r}")
        self.fit_values(
            np.concatenate([path["observations"] for path in paths]),
            np.concatenate([path_times(path) for path in paths]),
            np.concatenate([path[target_key] for path in paths]),
        )

    def predict(self, path: PathDict) -> np.ndarray:
        """The estimate for each step of one episode, [steps].

        Args:
            path: A dict with its `observations`.
        """
        return self.values(np.asarray(path["observations"]), path_times(path))


class PathBaseline(Baseline):
    """Drives anyone's baseline that has ProMP's `fit(paths, target_key)` and `predict(path)`."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __copy__(self) -> Self:
        return type(self)(copy.deepcopy(self.inner))

    def _paths(self, times: np.ndarray, **arrays: np.ndarray) -> list[PathDict]:
        rows = np.split(np.arange(len(times)), np.flatnonzero(np.diff(times) != 1) + 1)
        return [
            {k: v[row] for k, v in arrays.items()} | {"start_time": times[row[0]]} for row in rows
        ]

    def values(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        paths = self._paths(times, observations=observations)
        return np.concatenate([self.inner.predict(path) for path in paths])

    def fit_values(
        self, observations: np.ndarray, times: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        paths = self._paths(times, observations=observations, returns=targets)
        self.inner.fit(paths, target_key="returns")
        return self.values(observations, times)

    def fit_workers(self, workers: Workers) -> None:
        self.fit_values(*map(np.concatenate, zip(*workers.map(_steps), strict=True)))


def _steps(shard: Shard) -> tuple[np.ndarray, ...]:
    samples = shard.latest
    return samples.episodes.observations, samples.episodes.times, samples.targets["returns"]


def on_arrays(baseline: Any) -> Baseline:
    """The baseline itself, unless it has a `fit` or `predict` of its own to go through."""
    methods = [getattr(type(baseline), name, None) for name in ("fit", "predict")]
    if not all(methods) or isinstance(baseline, type):
        raise UserError(f"a baseline is an object with fit and predict, not {baseline!r}")
    return baseline if methods == [Baseline.fit, Baseline.predict] else PathBaseline(baseline)

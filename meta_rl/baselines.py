"""Baselines that are refitted from scratch to each batch."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from meta_rl.core.checks import Positive, checked
from meta_rl.core.episodes import PathDict, path_times
from meta_rl.core.errors import TrainingDiverged, UserError
from meta_rl.core.portable import Portable
from meta_rl.core.shards import Shard, Shards


class Baseline(Portable):
    """V(s, t). Arrays are observations [steps, obs], times [steps] and targets [steps]."""

    # A critic keeps what it has learned, and is trained after it has given the advantages.
    is_critic = False

    def values(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def fit_values(
        self, observations: np.ndarray, times: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """Fits to one task's steps, and returns the values of those steps."""
        raise NotImplementedError

    def fit_shards(self, shards: Shards) -> None:
        """Fits to all shards' pooled steps: to their `returns`, or a critic to `lambda_returns`."""
        raise NotImplementedError

    def __copy__(self) -> Self:
        """One for each task, so that tasks can be fitted side by side."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def fit(self, paths: Sequence[PathDict], target_key: str = "returns") -> None:
        if not paths or any(target_key not in path for path in paths):
            raise UserError(f"fit needs paths that each hold {target_key!r}")
        self.fit_values(
            np.concatenate([path["observations"] for path in paths]),
            np.concatenate([path_times(path) for path in paths]),
            np.concatenate([path[target_key] for path in paths]),
        )

    def predict(self, path: PathDict) -> np.ndarray:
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

    def fit_shards(self, shards: Shards) -> None:
        self.fit_values(*map(np.concatenate, zip(*shards.map(_steps), strict=True)))


def _steps(shard: Shard) -> tuple[np.ndarray, ...]:
    samples = shard.latest
    return samples.episodes.observations, samples.episodes.times, samples.targets["returns"]


def on_arrays(baseline: Any) -> Baseline:
    """The baseline itself, unless it has a `fit` or `predict` of its own to go through."""
    methods = [getattr(type(baseline), name, None) for name in ("fit", "predict")]
    if not all(methods) or isinstance(baseline, type):
        raise UserError(f"a baseline is an object with fit and predict, not {baseline!r}")
    return baseline if methods == [Baseline.fit, Baseline.predict] else PathBaseline(baseline)


class LinearBaseline(Baseline):
    """Ridge regression on `features`: (ΦᵀΦ + c I) w = Φᵀ y. It predicts zero until fitted."""

    @checked
    def __init__(self, reg_coeff: Positive = 1e-5) -> None:
        self.reg_coeff = reg_coeff
        self.weights: np.ndarray | None = None

    def features(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Φ, [steps, features] in float64."""
        raise NotImplementedError

    def values(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        if self.weights is None:
            return np.zeros(len(times))
        return self.features(observations, times) @ self.weights

    def fit_values(
        self, observations: np.ndarray, times: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        features = self.features(observations, times)
        self.weights = self._solve(features.T @ features, features.T @ targets)
        return features @ self.weights

    def fit_shards(self, shards: Shards) -> None:
        self.weights = self._solve(*shards.sum(self._normal_equations))

    def _normal_equations(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        episodes, returns = shard.latest.episodes, shard.latest.targets["returns"]

        def sums(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            features = self.features(episodes.observations[steps], episodes.times[steps])
            return features.T @ features, features.T @ returns[steps]

        return shard.sum_chunks(sums)

    def _solve(self, gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
        for ridge in self.reg_coeff * 10.0 ** np.arange(5):
            try:
                weights = np.linalg.solve(gram + ridge * np.eye(len(gram)), moments)
            except np.linalg.LinAlgError:  # the ridge was lost in rounding
                continue
            if np.isfinite(weights).all():
                return weights
        raise TrainingDiverged("the baseline's fit")

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights = state["weights"]


def _time_features(times: np.ndarray) -> list[np.ndarray]:
    u = times[:, None] / 100
    return [u, u * u, u * u * u, np.ones_like(u)]


class LinearFeatureBaseline(LinearBaseline):
    """Features o, o², u, u², u³ and 1, with o clipped to ±10 and u = t / 100."""

    def features(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        clipped = np.clip(observations.reshape(len(times), -1), -10, 10, dtype=np.float64)
        return np.hstack([clipped, clipped * clipped, *_time_features(times)])


class LinearTimeBaseline(LinearBaseline):
    """Features u, u², u³ and 1."""

    def features(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        return np.hstack(_time_features(times))


class ZeroBaseline(LinearBaseline):
    """No features, so always zero."""

    def __init__(self) -> None:
        super().__init__()

    def features(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        return np.zeros((len(times), 0))

"""Baselines that are refitted from scratch to each batch."""

import functools
import math
from typing import Annotated, Any

import numpy as np

from meta_rl.learn.baselines import Baseline
from meta_rl.nets.normalizer import Normalizer
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util.checks import Positive, checked
from meta_rl.util.errors import TrainingDiverged, UserError
from meta_rl.util.keys import Role, documented
from meta_rl.util.seeding import stream
from meta_rl.util.stats import Moments

LARGE_OBSERVATION = 400  # beyond this, LinearFeatureBaseline takes longer than all the rest
MAX_OBSERVATION = 10_000  # its normal equations then take 3 GB


class LinearBaseline(Baseline):
    """Ridge regression on `features`: (ΦᵀΦ + c I) w = Φᵀ y. It predicts zero until fitted.

    Args:
        reg_coeff: The ridge c of a linear baseline.
    """

    @checked
    def __init__(self, reg_coeff: Annotated[Positive, Role.ADAPT] = 1e-5) -> None:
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

    def fit_workers(self, workers: Workers) -> None:
        self.weights = self._solve(*workers.sum(self._normal_equations))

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


@documented
class LinearFeatureBaseline(LinearBaseline):
    """Features o, o², u, u², u³ and 1, with o clipped to ±10 and u = t / 100."""

    def features(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        self.check_size(math.prod(observations.shape[1:]))
        clipped = np.clip(observations.reshape(len(times), -1), -10, 10, dtype=np.float64)
        return np.hstack([clipped, clipped * clipped, *_time_features(times)])

    @staticmethod
    def check_size(obs_dim: int) -> None:
        if obs_dim > MAX_OBSERVATION:
            raise UserError(
                f"observations of {obs_dim:,} numbers are too large for LinearFeatureBaseline, "
                f"whose limit is {MAX_OBSERVATION:,}: use LinearSketchBaseline"
            )


@documented
class LinearScaledBaseline(LinearFeatureBaseline):
    """The same on observations that each fit standardises, so that their units do not matter."""

    scale = Normalizer(alpha=1)  # never updated: each fit makes its own

    def features(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        flat = observations.reshape(len(times), -1)
        return super().features((flat - self.scale.mean) / self.scale.std, times)

    def fit_values(
        self, observations: np.ndarray, times: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        self._rescale(_moments(observations))
        return super().fit_values(observations, times, targets)

    def fit_workers(self, workers: Workers) -> None:
        self._rescale(workers.sum(_latest_moments))
        super().fit_workers(workers)

    def _rescale(self, observations: Moments) -> None:
        self.scale = Normalizer(alpha=1)
        self.scale.update(observations)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scale": self.scale.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.scale = Normalizer.from_state(state["scale"])


def _moments(observations: np.ndarray) -> Moments:
    return Moments.of(observations.reshape(len(observations), -1))


def _latest_moments(shard: Shard) -> Moments:
    return _moments(shard.latest.episodes.observations)


@documented
class LinearSketchBaseline(LinearBaseline):
    """For large observations: features s, s², u, u², u³ and 1.

    s holds 16 fixed random projections of the observation, with a picture's bytes divided by 255.
    """

    def features(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        flat = observations.reshape(len(times), -1)
        directions = _directions(flat.shape[1]) / (255 if flat.dtype == np.uint8 else 1)
        blocks = np.array_split(flat, math.ceil(flat.size / 2**22))  # never all of it as floats
        sketch = np.vstack([block.astype(np.float32) @ directions for block in blocks])
        return np.hstack([sketch, np.square(sketch, dtype=float), *_time_features(times)])


@functools.cache
def _directions(size: int) -> np.ndarray:
    return (stream(0, "sketch").normal(size=(size, 16)) / math.sqrt(size)).astype(np.float32)


@documented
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

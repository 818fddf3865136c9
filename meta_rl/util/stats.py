"""Statistics that add up over workers, and confidence intervals."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

ENOUGH_TASKS = 5  # fewer all-or-nothing returns agree by chance too often


@dataclass(frozen=True)
class Moments:
    """Count, sums and range of some values along their first axis. `a + b` pools two sets."""

    count: float
    total: Any
    squares: Any
    min: Any
    max: Any

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        values = np.asarray(values, np.float64)
        return cls(
            len(values),
            values.sum(0),
            np.einsum("i...,i...->...", values, values),
            values.min(0, initial=np.inf),
            values.max(0, initial=-np.inf),
        )

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            np.minimum(self.min, other.min),
            np.maximum(self.max, other.max),
        )

    @property
    def mean(self) -> Any:
        return self.total / self.count

    @property
    def std(self) -> Any:
        return np.sqrt(np.maximum(self.squares / self.count - self.mean**2, 0))

    @property
    def constant(self) -> bool:
        """Whether the values differ by no more than rounding."""
        return bool(np.all(self.max - self.min <= 1e-12 * np.maximum(self.max, -self.min)))

    def standardize(self, values: Any) -> Any:
        """Zeros if these moments are of a constant, whose rounding error is no signal."""
        if self.constant:
            return values * 0
        return (values - self.mean) / (self.std + 1e-8)


def _add(a: Any, b: Any) -> Any:
    if isinstance(a, dict):
        return a | b | {key: _add(a[key], b[key]) for key in a if key in b}
    if isinstance(a, tuple):
        return tuple(map(_add, a, b))
    return a if isinstance(a, str) else a + b


def add_up(parts: Iterable[Any]) -> Any:
    """The sum, in order, of numbers, arrays, Moments, or dicts and tuples of them.

    None stands for a part that had nothing to add.
    """
    present = [part for part in parts if part is not None]
    return functools.reduce(_add, present) if present else None


def t_interval(values: np.ndarray) -> tuple[Any, Any]:
    """Student's 95% interval of the mean along the first axis. One value gives no width."""
    return _trimmed_interval(values, 0)


def interquartile_mean(values: np.ndarray) -> Any:
    """The mean along the first axis without the lowest and the highest quarter, rounded down."""
    cut = len(values) // 4
    return np.sort(values, 0)[cut : len(values) - cut].mean(0)


def interquartile_interval(values: np.ndarray) -> tuple[Any, Any]:
    """Yuen's 95% interval of that mean. For a few seeds, a bootstrap's is far too narrow."""
    return _trimmed_interval(values, len(values) // 4)


def _trimmed_interval(values: np.ndarray, cut: int) -> tuple[Any, Any]:
    from scipy.stats import t  # it takes most of a second to import, and training never needs it

    kept = np.sort(values, 0)[cut : len(values) - cut]
    mean, n = kept.mean(0), len(kept)
    if n < 2:
        return mean, mean
    winsorized = np.clip(values, kept[0], kept[-1])
    half = t.ppf(0.975, n - 1) * np.sqrt(len(values) * winsorized.var(0) / (n * (n - 1)))
    return mean - half, mean + half

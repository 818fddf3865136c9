"""Random streams keyed by what they are for, so that no result depends on who draws them."""

import contextlib
import random
import zlib
from collections import Counter
from collections.abc import Iterator

import numpy as np

from meta_rl.core.checks import Natural, checked

_seed: int | None = None
_handed_out: Counter[str] = Counter()


@checked
def set_seed(seed: Natural) -> None:
    """Seeds every object made from now on, and the global generators that users' code reads."""
    import torch

    global _seed
    _seed = seed
    _handed_out.clear()
    seed_globals(seed % 2**32)
    torch.manual_seed(seed % 2**63)


def stream(seed: int, *key: int | str) -> np.random.Generator:
    """The generator for one key, such as `(seed, "train", iteration, stage, task)`."""
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in key]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=words))


def next_seed(kind: str) -> int:
    """The seed for one more object of `kind`; objects of other kinds do not shift it."""
    if _seed is None:
        return int(np.random.randint(2**31))
    _handed_out[kind] += 1
    return int(stream(_seed, kind, _handed_out[kind]).integers(2**63))


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Whatever a block draws or seeds, later code gets the numbers that it would have got."""
    global _seed, _handed_out
    python_state, numpy_state = random.getstate(), np.random.get_state()
    seed, handed_out = _seed, _handed_out.copy()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        _seed, _handed_out = seed, handed_out


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seeds Python's and NumPy's global generators for one block."""
    with undisturbed():
        seed_globals(seed)
        yield

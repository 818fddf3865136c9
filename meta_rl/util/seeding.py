"""Random streams keyed by what they are for, so that no result depends on who draws them.

Users' code may draw from the global generators instead. Those are seeded around it, and put back.
"""

import contextlib
import copy
import random
import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meta_rl.util.checks import Natural, checked
from meta_rl.util.scopes import Scoped


@dataclass
class _Seeds:
    seed: int | None = None
    handed_out: Counter[str] = field(default_factory=Counter)


_seeds = Scoped(_Seeds())
_globals_lock = threading.RLock()
_borrowed: dict[object, tuple[Any, ...]] = {}  # for each open block, the states to put back


@checked
def set_seed(seed: Natural) -> None:
    """Seeds the objects that are made by hand from now on, and the global generators.

    Args:
        seed: A whole number from 0 up.
    """
    import torch

    _seeds.set(_Seeds(seed))
    with _globals_lock:
        seed_globals(seed % 2**32)
        torch.manual_seed(seed % 2**63)


def stream(seed: int, *key: int | str) -> np.random.Generator:
    """The generator for one key, such as `(seed, "train", iteration, stage, task)`."""
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in key]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=words))


def next_seed(kind: str) -> int:
    """The seed for one more object of `kind`; objects of other kinds do not shift it."""
    seeds = _seeds.get()
    if seeds.seed is None:
        return int(np.random.randint(2**31))
    seeds.handed_out[kind] += 1
    return first_seed(seeds.seed, kind, seeds.handed_out[kind])


def first_seed(seed: int, kind: str, number: int = 1) -> int:
    """That of a run's first object of `kind`, or of a later one."""
    return int(stream(seed, kind, number).integers(2**63))


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def reseed(seed: int) -> None:
    """Seeds torch's global generator too, and puts nothing back."""
    from torch import default_generator

    with _globals_lock:
        seed_globals(seed % 2**32)
        default_generator.manual_seed(seed % 2**63)


@contextlib.contextmanager
def preserved_globals() -> Iterator[None]:
    """A block has Python's and NumPy's global generators to itself, and leaves no trace in them."""
    with _globals_lock:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """The same, with those generators seeded."""
    with preserved_globals():
        seed_globals(seed)
        yield


@contextlib.contextmanager
def borrowed_globals(seed: int) -> Iterator[None]:
    """Seeds torch's generator too, for a block that is too long to keep other threads waiting."""
    from torch import default_generator

    with _globals_lock:
        block = object()
        _borrowed[block] = random.getstate(), np.random.get_state(), default_generator.get_state()
        reseed(seed)
    try:
        yield
    finally:
        with _globals_lock:
            later = list(_borrowed)[list(_borrowed).index(block) + 1 :]
            states = _borrowed.pop(block)
            if later:  # another thread's block is still open, so it puts these back
                _borrowed[later[0]] = states
            else:
                random.setstate(states[0])
                np.random.set_state(states[1])
                default_generator.set_state(states[2])


@contextlib.contextmanager
def own_seed(seed: int) -> Iterator[None]:
    """Objects made in this block are seeded as after `set_seed(seed)`. Nothing else changes."""
    with _globals_lock, borrowed_globals(seed), _seeds.using(_Seeds(seed)):
        yield


@contextlib.contextmanager
def no_seed_spent() -> Iterator[None]:
    """Objects made in this block do not shift the seeds of later ones."""
    with preserved_globals(), _seeds.using(copy.deepcopy(_seeds.get())):
        yield

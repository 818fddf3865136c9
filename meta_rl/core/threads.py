"""How many cores to use, and how.

Work is spread over whole simulations and whole chunks of tasks, each on one thread. Torch's and
BLAS's own threads would spin against the physics, and would make sums depend on the core count.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import joblib
import torch
from threadpoolctl import ThreadpoolController

from meta_rl.core.checks import Width, checked

T = TypeVar("T")
R = TypeVar("R")

_threads: int = joblib.cpu_count()
_serial = False
_controller = functools.cache(ThreadpoolController)


@checked
def set_threads(threads: Width | None) -> None:
    """Sets the number of threads for physics and updates. None is every available core."""
    global _threads
    _threads = threads or joblib.cpu_count()


def get_threads() -> int:
    return _threads


@contextlib.contextmanager
def serial_kernels() -> Iterator[None]:
    """Holds torch and BLAS to one thread each."""
    global _serial
    if _serial:  # asking BLAS again would cost as much as a small minibatch
        yield
        return
    before, _serial = torch.get_num_threads(), True
    torch.set_num_threads(1)
    try:
        with _controller().limit(limits=1, user_api="blas"):
            yield
    finally:
        _serial = False
        torch.set_num_threads(before)


def thread_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item, in order."""
    if min(_threads, len(items)) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(_threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return list(pool.map(function, items))

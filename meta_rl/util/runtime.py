"""A run's threads, device and global generators.

Parameters, samples and checkpoints always live on the CPU, and visit the device for each call. So
nothing that is stored, or sent to a worker, depends on the device.

Torch and BLAS are held to one thread. Their own threads would spin against the other workers, and
would make sums depend on the number of cores.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

import joblib
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from meta_rl.util.checks import Width, checked
from meta_rl.util.errors import UserError
from meta_rl.util.scopes import Scoped, Shared
from meta_rl.util.seeding import borrowed_globals, stream

Device = Literal["cpu", "cuda"]
_threads = Scoped[int](joblib.cpu_count())
_device = Scoped[Device]("cpu")
get_threads, get_device = _threads.get, _device.get


@Shared
@contextlib.contextmanager
def _repeatable_cudnn() -> Iterator[None]:
    """By default cuDNN may sum in any order, and rounds its products to 10 bits."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:2")  # as torch's page on RNNs asks
    with torch.backends.cudnn.flags(
        torch.backends.cudnn.enabled, benchmark=False, deterministic=True, allow_tf32=False
    ):
        yield


@Shared
@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """For recurrent layers. cuDNN's have no second derivative, and no first in `eval()` mode."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


@dataclass(frozen=True)
class Runtime:
    """What a run computes with. Whatever is left out is read from the present settings, once."""

    threads: int = field(default_factory=get_threads)
    device: Device = field(default_factory=get_device)
    seed: int | None = None  # for the global generators; None leaves them to the program

    @classmethod
    def of(cls, threads: int | None, device: Device = "cpu", seed: int | None = None) -> "Runtime":
        """From a user's settings, where no number of threads means every core."""
        if device == "cuda" and not torch.cuda.is_available():
            why = "it sees none" if torch.version.cuda else "this is its CPU build"
            raise UserError(
                f"device=cuda needs a GPU that torch can use, and {why}: use device=cpu"
            )
        return cls(threads or joblib.cpu_count(), device, seed)

    @contextlib.contextmanager
    def active(self, *purpose: int | str) -> Iterator[None]:
        """For one piece of work. Its `purpose` keys what users' code draws from global streams."""
        seed = None if self.seed is None else int(stream(self.seed, *purpose).integers(2**32))
        generators = contextlib.nullcontext() if seed is None else borrowed_globals(seed)
        kernels = _repeatable_cudnn() if self.device == "cuda" else contextlib.nullcontext()
        with _threads.using(self.threads), _device.using(self.device), generators, kernels:
            yield

    def threads_only(self) -> contextlib.AbstractContextManager[int]:
        return _threads.using(self.threads)


@checked
def set_threads(threads: Width | None) -> None:
    """Sets the number of threads for the trainers that are made by hand from now on.

    Args:
        threads: How many cores do the physics and the updates. None is every available core.
    """
    _threads.set(Runtime.of(threads).threads)


@checked
def set_device(device: Device) -> None:
    """Sets the device for the trainers that are made by hand from now on.

    Args:
        device: Where the policy and its update are computed.
    """
    _device.set(Runtime.of(None, device).device)


def on_device(tensor: Tensor) -> Tensor:
    """On the device. Gradients flow back through the move."""
    return tensor.to(get_device())


_serial = Scoped(False)
_blas = functools.cache(lambda: ThreadpoolController().select(user_api="blas"))


@Shared
@contextlib.contextmanager
def _serial_process() -> Iterator[int]:
    """Gives the number of threads that torch had before any run changed it."""
    # Only the thread that limited BLAS's pool can free it, and the last run may be on another.
    with ThreadPoolExecutor(1) as owner:
        limit = owner.submit(lambda: _blas().limit(limits=1).__enter__()).result()
        try:
            yield torch.get_num_threads()
        finally:
            owner.submit(limit.__exit__, None, None, None).result()


@contextlib.contextmanager
def serial_kernels() -> Iterator[None]:
    """Holds torch and BLAS to one thread each."""
    if _serial.get():  # asking again would cost as much as a small minibatch
        yield
        return
    # Some builds of BLAS keep a count for each thread, as torch does.
    with _serial_process() as before, _blas().limit(limits=1), _serial.using(True):
        torch.get_num_threads()  # a thread's first call takes on the process's count
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)

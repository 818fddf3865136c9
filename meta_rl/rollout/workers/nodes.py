"""What runs on a node of a cluster. It imports no torch, so it answers as soon as it is placed."""

import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meta_rl.rollout.workers.users_files import UsersFiles
from meta_rl.util.processes import Kept, carry_out

USERS_HOME = "META_RL_USERS_HOME"  # set where Ray itself was given another home


def _settle(files: UsersFiles) -> Path:
    files.move_in(folder := Path(tempfile.mkdtemp(prefix="meta-rl-")))
    if USERS_HOME in os.environ:
        os.environ["HOME"] = os.environ[USERS_HOME]
    return folder


class RayActor:
    """Orders are pickled by hand, so that they are opened after the user's files are here."""

    def __init__(self, files: UsersFiles) -> None:
        self.folder, self.kept = _settle(files), Kept()

    def leave(self) -> None:
        shutil.rmtree(self.folder)

    def call(self, order: bytes) -> bytes:
        return carry_out(self.kept, order)


def stream(files: UsersFiles, order: bytes) -> Iterator[Any]:
    """A task that yields None once it is placed, and then whatever its order yields."""
    yield None
    folder = _settle(files)
    try:
        function, args = pickle.loads(order)
        yield from function(folder, *args)
    finally:
        shutil.rmtree(folder)

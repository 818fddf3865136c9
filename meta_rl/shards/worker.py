"""The actor. It imports no torch, so it answers as soon as it has been placed."""

import pickle
import shutil
from typing import Any

import cloudpickle

from meta_rl.shards.files import Files, move_in


class Worker:
    shard: Any

    def __init__(self, files: Files) -> None:
        self.folder = move_in(files)

    def leave(self) -> None:
        shutil.rmtree(self.folder)

    def call(self, order: bytes) -> bytes:
        """Orders are pickled by hand, so that they are opened after the user's files are here."""
        function, args = pickle.loads(order)
        return cloudpickle.dumps(function(self, *args))

"""Keeps the shards up with what a script changes, as a curriculum does from a callback.

A shard has a copy of the sampler, and in another process also of the env and the user's modules.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.rollout.workers.users_files import users_modules
from meta_rl.sim.batches import layers, live_settings
from meta_rl.sim.looped.comparing import is_data

MAX_ITEMS = 10_000  # a longer value is a dataset or a log, and no setting
Values = list[tuple[str | type, dict[str, Any]]]  # of each class, or module by its name


class Follower:
    def __init__(self, sampler: MAMLSampler) -> None:
        self.sampler, self.sent = sampler, b""
        self.modules = [
            path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            for path in users_modules()
        ]
        parts = *layers(sampler.env)[0], sampler.env.unwrapped
        self.classes = list(dict.fromkeys(kind for part in parts for kind in type(part).__mro__))
        self.note()

    def note(self) -> None:
        """Takes the settings as they stand for those of the shards."""
        self.settings = self._settings()

    def _settings(self) -> Any:
        return cloudpickle.dumps(_data(self.sampler)), live_settings(self.sampler.env)

    def catch_up(self, workers: Workers, new_shards: Callable[[], Sequence[Shard]]) -> None:
        if self._settings() != self.settings:
            workers.replace(new_shards())
        values: Values = [(name, _data(sys.modules.get(name))) for name in self.modules]
        values += [(kind, _data(kind)) for kind in self.classes]
        now = cloudpickle.dumps(values)  # a script's own class goes whole, with its globals
        if workers.shares and (now != self.sent or not workers.others):
            workers.on_others(_set_values, values)
            self.sent = now


def _data(owner: Any) -> dict[str, Any]:
    """Its attributes that are numbers, text, arrays, or containers of those."""
    return {
        name: value
        for name, value in list(getattr(owner, "__dict__", {}).items())
        if not name.startswith("_") and _is_short(value) and (value is None or is_data(value))
    }


def _is_short(value: Any) -> bool:
    size = len(value) if isinstance(value, list | tuple | dict) else 1
    return (value.size if isinstance(value, np.ndarray) else size) <= MAX_ITEMS


def _set_values(kept: Any, values: Values) -> None:
    for owner, each in values:
        if found := sys.modules.get(owner) if isinstance(owner, str) else owner:
            for name, value in each.items():
                setattr(found, name, value)

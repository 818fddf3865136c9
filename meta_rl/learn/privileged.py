"""What an env tells a critic, and not the policy."""

from typing import Any

import numpy as np

from meta_rl.data.episodes import Episodes
from meta_rl.nets.normalizer import Normalizer
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util.errors import UserError
from meta_rl.util.stats import Moments


class Privileged:
    """Standardises `size` such numbers. With none, it gives empty columns and keeps nothing."""

    def __init__(self, size: int) -> None:
        self.size, self.normalizer = size, Normalizer(alpha=1e-3)

    def follow(self, workers: Workers) -> None:
        """Takes in the latest batch."""
        if self.size:
            self.normalizer.update(workers.sum(self._moments))

    def _moments(self, shard: Shard) -> Moments:
        found = shard.latest.episodes.privileged_states
        if found.shape[1] != self.size:
            raise UserError(f"privileged_size={self.size}, but the env gives {found.shape[1]}")
        return Moments.of(found)

    def of(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Those of each step [steps, size], and those after each row [rows, size]."""
        if not self.size:
            return np.zeros((len(episodes.rewards), 0)), np.zeros((len(episodes.lengths), 0))
        found = episodes.privileged["state"], episodes.last_privileged["state"]
        return self.normalizer.of_array(found[0]), self.normalizer.of_array(found[1])

    def state_dict(self) -> dict[str, Any]:
        return {"privileged": self.normalizer.state_dict()} if self.size else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.size and "privileged" in state:
            self.normalizer = Normalizer.from_state(state["privileged"])

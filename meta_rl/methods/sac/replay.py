"""The processor of the off-policy methods. It keeps every step, to be learned from many times."""

import math
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meta_rl.data.replay import Replay
from meta_rl.data.samples import PooledSamples
from meta_rl.data.tasks import task_checksum, task_key, task_numbers
from meta_rl.learn.processors import Processor
from meta_rl.methods.sac.policy import SquashedPolicy
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util.checks import Count, checked
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Role, documented
from meta_rl.util.logger import Figures
from meta_rl.util.stats import Moments

FILE = "replay.bin"


class Steps(NamedTuple):
    """Rows of a replay. Each is [..., size]."""

    inputs: Tensor  # normalised observations
    actions: Tensor  # in ±1
    rewards: Tensor  # the env's own
    following: Tensor  # the normalised observations after them
    ended: Tensor  # 1 for the last step of an episode
    alive: Tensor  # 0 if that was a fall


@documented
class ReplayProcessor(Processor):
    """Adds each batch to the replay, and to the statistics of the policy's normalisers.

    Args:
        policy: The policy that samples.
        replay_size: The steps that are [kept](methods/sac.md#the-replay) of each task, or with
            `sac` of all together.
    """

    samples_type = PooledSamples

    @checked
    def __init__(
        self, policy: SquashedPolicy, replay_size: Annotated[Count, Role.START] = 1_000_000
    ) -> None:
        self.policy, self.replay_size, self.baseline = policy, replay_size, None
        self.widths = [policy.obs_dim, policy.action_dim, 1, policy.obs_dim, 1, 1]
        self.rings: dict[Hashable, int] | None = None  # each task's, unless all share one
        self.replay = Replay(0, 0, 0, 0)  # until `arrange`
        self.recent = np.zeros(0, int)  # [rings]: how many of the newest rows may be a context
        self._layout = self._loaded_layout = ""

    def arrange(
        self, sampler: MAMLSampler, pool: list[Any] | None, context_episodes: int = 0
    ) -> None:
        """Makes the replay, once.

        Args:
            sampler: Training's, which says how much an iteration can bring.
            pool: Each distinct task of these gets a ring. With None, all share one.
            context_episodes: How many of a trial's first episodes count as `recent`.
        """
        if self._layout:
            return
        keys = [task_key(task) for task in pool or [None]]
        rings = {key: ring for ring, key in enumerate(dict.fromkeys(keys))}
        self.rings, self.context_episodes = rings if pool else None, context_episodes
        copies = np.bincount([rings[key] for key in keys]).max()
        places = min(copies * math.ceil(sampler.num_tasks / len(keys)), sampler.num_tasks)
        spare = int(places) * sampler.rollouts_per_meta_task * sampler.schedule.steps
        self.replay = Replay(len(rings), self.replay_size, sum(self.widths), spare)
        self.recent = np.zeros(len(rings), int)
        numbers = task_numbers(pool)
        checksum = task_checksum(pool) if numbers is None else zlib.crc32(numbers.data)
        self._layout = f"{self.replay.shape} {checksum if pool else 0}"

    def process(self, workers: Workers) -> Figures:
        visits: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
        for task, *visit in (each for found in workers.map(_visits) for each in found):
            visits.setdefault(self.rings[task_key(task)] if self.rings else 0, []).append(visit)
        added = []
        for ring, parts in visits.items():
            rows, numbers = map(np.concatenate, zip(*parts, strict=True))
            in_context = numbers < self.context_episodes
            self.replay.add(ring, np.vstack([rows[~in_context], rows[in_context]]))
            self.recent[ring] = in_context.sum()
            added.append(rows)
        observations, _, rewards, *_ = np.hsplit(np.vstack(added), np.cumsum(self.widths))
        for field, normalizer in self.policy.normalizers().items():
            normalizer.update(
                Moments.of(observations if field == "observations" else rewards[:, 0])
            )
        return {"ReplaySteps": int(self.replay.held.sum())}

    def draw(
        self, rng: np.random.Generator, rings: np.ndarray, count: int, recent: bool = False
    ) -> Steps:
        """[..., count, size]: steps of each of `rings` [...]; if `recent`, of its latest visit."""
        rows = self.replay.draw(rng, rings, count, self.recent if recent else None)
        steps = Steps(*torch.from_numpy(rows).to(self.policy.params.dtype).split(self.widths, -1))
        inputs, following = map(self.policy.normalized, (steps.inputs, steps.following))
        return steps._replace(inputs=inputs, following=following)

    def recover(self, folder: Path | None) -> None:
        unchecked = f"{self.replay.shape} 0"  # before format 4, for tasks that are not all numbers
        if self._loaded_layout not in ("", unchecked, self._layout):
            raise UserError(
                "the replay holds other tasks than this run would now train on: put back its "
                "env_args and train_tasks, or start a new run"
            )
        self.replay.check_room()
        self.replay.recover(folder and folder / FILE)
        self._loaded_layout = ""

    def state_dict(self) -> dict[str, Any]:
        layout = self._loaded_layout or self._layout
        return {"replay": self.replay.state_dict(), "recent": self.recent, "layout": layout}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.replay.load_state_dict(state["replay"])
        self.recent, self._loaded_layout = state["recent"].copy(), state["layout"]


def _visits(shard: Shard) -> list[tuple[Any, np.ndarray, np.ndarray]]:
    """Each task, with its rows and the number that each one's episode has in its trial."""
    episodes, sampler = shard.latest.episodes, shard.sampler
    ones = np.ones(len(episodes.rewards))
    columns = [
        episodes.observations,
        sampler.policy.unit(episodes.actions),
        episodes.env_rewards,
        episodes.shifted(episodes.observations, episodes.last_observations),
        episodes.shifted(0 * ones, 1),
        episodes.shifted(ones, ~episodes.fell),
    ]
    rows = np.column_stack(columns).astype(np.float32)
    numbers = np.arange(len(episodes.lengths)).repeat(episodes.lengths) % episodes.trial_episodes
    tasks = zip(sampler.tasks or (), episodes.task_slices, strict=True)
    return [(task, rows[steps], numbers[steps]) for task, steps in tasks]

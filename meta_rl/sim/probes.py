"""What a few random episodes tell about an env, for the settings that have to suit it.

They are the same episodes for every run, so that all seeds and methods get the same answers.
"""

import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from meta_rl.data.env_facts import Env
from meta_rl.data.spaces import Space, action_values, bounds, choices
from meta_rl.sim.batches import changes_in_episodes, make_batch
from meta_rl.sim.protocol import draw_tasks
from meta_rl.util.seeding import stream

EPISODES, MAX_STEPS = 32, 50
SOON = 5  # steps


class Probe:
    """Plays the same episodes several times, with one thing changed.

    Args:
        env: An env with tasks, and with its own actions and observations.
        horizon: Its time limit.
        parallel: Whether its copies need processes of their own.
    """

    def __init__(self, env: Env, horizon: int, parallel: bool) -> None:
        self.env, self.steps, self.parallel = env, min(horizon, MAX_STEPS), parallel

    @cached_property
    def tasks(self) -> list[Any]:
        return draw_tasks(self.env, EPISODES, stream(0, "probe", "tasks"))

    @cached_property
    def rewards_come_soon(self) -> bool:
        """Whether what an action earns in the next few steps foretells what it earns after them.

        That holds where an action moves a position for good, and is paid by that position. It
        does not where a body can fall or has to find a gait, or where a reward is late or rare.
        """
        if self.steps < 6 or np.isnan(self._usual[1]).any(1).mean() > 0.1:
            return False
        change = np.nan_to_num(self._usual[1] - self._play(self.tasks, opening=1)[1])
        soon, later = (part.sum(1) for part in np.split(change, [min(SOON, self.steps // 3)], 1))
        aligned = soon @ later > 0.9 * np.linalg.norm(soon) * np.linalg.norm(later)
        return bool(aligned and np.mean(soon * later > 0) > 0.75)

    @cached_property
    def tasks_change_motion(self) -> bool:
        """Whether the same actions lead to other observations in another task."""
        return changes_in_episodes(self.env) or bool(self._by_other_tasks[0].any())

    @property
    def tasks_change_rewards(self) -> bool:
        """Whether the same actions earn other rewards in another task."""
        return bool(self._by_other_tasks[1].any())

    @property
    def tasks_show(self) -> bool:
        """Whether any observation differs in another task, the first one included."""
        return self.tasks_change_motion or bool(self._by_other_tasks[2].any())

    @cached_property
    def _by_other_tasks(self) -> np.ndarray:
        return np.nan_to_num(self._usual - self._play(self.tasks[::-1]))

    @cached_property
    def _usual(self) -> np.ndarray:
        return self._play(self.tasks)

    def _play(self, tasks: Sequence[Any], opening: int = 0) -> np.ndarray:
        """[3, episodes, steps]: a checksum of each observation, the reward, and one of the start.

        NaN follows an ending. Only the first action depends on `opening`.
        """
        rng, space = stream(0, "probe"), self.env.action_space
        actions = [_random_actions(space, stream(opening, "probe", "opening"))]
        actions += [_random_actions(space, rng) for _ in range(self.steps - 1)]
        played = np.full((3, EPISODES, self.steps), np.nan)
        batch = make_batch(self.env, EPISODES, 1, self.parallel, in_turns=True)
        with contextlib.closing(batch):
            batch.set_tasks(tasks)
            starts = batch.draw_starts(rng, EPISODES)
            noise = [batch.draw_noise(rng, EPISODES) for _ in actions]
            for first in range(0, EPISODES, together := batch.capacity or EPISODES):
                live = np.arange(EPISODES)[first : first + together]
                played[2, live, 0] = _checksums(batch.reset(live, starts[live]))
                for t in range(self.steps):
                    step = batch.step(live, actions[t][live], noise[t][live])
                    played[:2, live, t] = _checksums(step.observations), step.rewards
                    if not len(live := live[step.endings == 0]):
                        break
        return played


def _checksums(observations: np.ndarray) -> np.ndarray:
    """A plain sum would not tell one-hots apart."""
    return (observations * np.sqrt(2 + np.arange(observations.shape[1]))).sum(1)


def _random_actions(space: Space, rng: np.random.Generator) -> np.ndarray:
    """[episodes, ...], within the middle half of a Box."""
    if options := choices(space):
        indices = rng.integers(options, size=(EPISODES, len(options)))
        return action_values(space, indices if space.shape else indices[:, 0])
    assert isinstance(space, Box)
    low, high = bounds(space)
    centre, bounded = np.clip(0, low, high), np.isfinite(high - low)
    low = np.where(bounded, low, np.maximum(low, centre - 1))
    high = np.where(bounded, high, np.minimum(high, centre + 1))
    return action_values(space, low + (high - low) * rng.uniform(0.25, 0.75, (EPISODES, len(low))))

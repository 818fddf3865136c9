"""Batches of a fixed number of steps, with episodes that run on from one batch into the next."""

from typing import Any

import numpy as np

from meta_rl.core import logger
from meta_rl.core.episodes import Arrays
from meta_rl.core.stats import Moments
from meta_rl.rollout import Rollout


def roll_stretch(rollout: Rollout, starts: np.ndarray, carry: Arrays | None) -> Arrays:
    """Steps every slot alike, from where `carry` left it. `starts` is [slots, steps + 1, ...].

    Returns the next carry, in which every array is [slots, ...].
    """
    slots, envs = np.arange(len(starts)), rollout.envs
    if carry is None or "envs" in carry:  # otherwise the envs have simply been left running
        rollout.reset(slots, slots, starts[:, 0])
    totals = np.zeros((3, len(slots)))
    if carry is not None:
        rollout.observations[:], rollout.times[:] = carry["observations"], carry["times"]
        totals[:] = carry["earned"], carry["returns"], carry["lengths"]
        if "envs" in carry:
            envs.set_state(carry["envs"])
    earned, returns, lengths = totals  # so far; and of each slot's latest whole episode
    for t in range(starts.shape[1] - 1):
        ended = slots[rollout.step(t, slots, slots)]
        earned += rollout.steps[-1]["rewards"]
        if len(ended):
            returns[ended], lengths[ended], earned[ended] = earned[ended], rollout.times[ended], 0
            rollout.reset(ended, ended, starts[ended, t + 1])
    carry = {"observations": rollout.observations, "times": rollout.times}
    carry |= {"earned": earned, "returns": returns, "lengths": lengths}
    state = envs.get_state()
    return carry if state is None else carry | {"envs": state}


def latest_episodes(carry: Arrays) -> logger.Figures:
    """Figures of each slot's latest whole episode, since a batch may see none of them end."""
    whole = carry["lengths"] > 0
    return {
        "{}Return": Moments.of(carry["returns"][whole]),
        "AveragePathLength": Moments.of(carry["lengths"][whole]),
    }


def join_carries(parts: list[Any]) -> Arrays | None:
    """All shards' carries as one, if they are enough to restore the envs from."""
    if not all(part and "envs" in part for part in parts):
        return None
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

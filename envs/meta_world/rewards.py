"""The rewards and successes of reach, push and pick-place, for many simulations at once.

They are Meta-World's v2 rewards (Yu et al., 2021, Appendix E). Where the paper and the package
differ, they follow the package. Lengths are in metres.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RADIUS = 0.05  # around the goal, where the reward is full
XZ = [0, 2]


class Layout(NamedTuple):
    """What a task fixes. Each is [n, 3]."""

    goal: np.ndarray
    puck: np.ndarray  # at the start
    fingers: np.ndarray  # the point between the fingertips, at the start
    home: np.ndarray  # where the hand was sent at the start


class Moment(NamedTuple):
    """The state after a step."""

    puck: np.ndarray  # [n, 3]
    fingers: np.ndarray  # [n, 3]
    pads: np.ndarray  # [2, n]: the y of the left pad and of the right
    opening: np.ndarray  # [n], from 0 to 1
    grip: np.ndarray  # [n]: the action's last number


Outcome = tuple[np.ndarray, np.ndarray]  # the reward [n], and whether it is a success [n]


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.linalg.norm(a - b, axis=-1)


def closeness(x: np.ndarray, low: float, high: float, scale: np.ndarray) -> np.ndarray:
    """1 between the bounds, and 1 / (1 + 9 (gap / scale)²) beyond, which is 0.1 at one scale."""
    gap = np.maximum(low - x, x - high)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(gap <= 0, 1.0, 1 / (1 + 9 * (gap / scale) ** 2))


def both(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The Hamacher product, a soft "and" of numbers from 0 to 1."""
    either = a + b - a * b
    return a * b / np.where(either > 0, either, 1)


def grasp(start: Layout, now: Moment, gaps: np.ndarray, reference_y: np.ndarray) -> np.ndarray:
    """[n]: up to a half for having the puck between the pads, and the rest for then closing them.

    Args:
        start: The tasks.
        now: The states.
        gaps: [2, n], from each pad to the puck along y.
        reference_y: [n]. A pad's distance from it sets the scale for that pad's gap.
    """
    sideways = both(*closeness(gaps, 0.015, 0.05, np.abs(np.abs(now.pads - reference_y) - 0.05)))
    at_first = distance(start.puck[:, XZ], start.fingers[:, XZ])
    level = closeness(distance(now.puck[:, XZ], now.fingers[:, XZ]), 0, 0.005, at_first - 0.005)
    caged = both(sideways, level)
    squeezing = np.where(caged > 0.97, now.grip.clip(0, 1), 0)
    return (caged + both(caged, squeezing)) / 2


def _progress(start: Layout, now: Moment) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The puck's distance from its goal, the closeness of the two, and whether it is in hand."""
    left = distance(now.puck, start.goal)
    in_hand = (distance(now.puck, now.fingers) < 0.02) & (now.opening > 0)
    return left, closeness(left, 0, RADIUS, distance(start.puck, start.goal)), in_hand


def reach(start: Layout, now: Moment) -> Outcome:
    left = distance(now.fingers, start.goal)
    return 10 * closeness(left, 0, RADIUS, distance(start.home, start.goal)), left <= RADIUS


def push(start: Layout, now: Moment) -> Outcome:
    left, placed, in_hand = _progress(start, now)
    grasped = grasp(start, now, np.abs(now.pads - now.puck[:, 1]), start.puck[:, 1])
    on_the_way = np.where(in_hand, 1 + 4 * grasped + 5 * placed, 2 * grasped)
    return np.where(left < RADIUS, 10.0, on_the_way), left <= RADIUS


def pick_place(start: Layout, now: Moment) -> Outcome:
    left, placed, in_hand = _progress(start, now)
    inward = np.array([[1], [-1]])  # a pad on the wrong side of the puck has a negative gap
    grasped = grasp(start, now, inward * (now.pads - now.puck[:, 1]), now.puck[:, 1])
    lifted = in_hand & (now.puck[:, 2] - 0.01 > start.puck[:, 2])
    on_the_way = both(grasped, placed) + np.where(lifted, 1 + 5 * placed, 0)
    return np.where(left < RADIUS, 10.0, on_the_way), left <= 0.07


REWARDS: dict[str, Callable[[Layout, Moment], Outcome]] = {
    "reach-v3": reach,
    "push-v3": push,
    "pick-place-v3": pick_place,
}

"""The entries of `randomize` that leave the model alone: a delay, noise and pushes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from scipy.special import ndtri

from meta_rl.data.env_facts import Env, env_name, mujoco_data, space_sizes
from meta_rl.data.spaces import Space, action_values, bounds, choices, parts
from meta_rl.sim.mujoco.physics import MujocoFamily
from meta_rl.sim.mujoco.poses import horizontal_dofs, robot_root
from meta_rl.sim.randomize.draws import Columns, Varying, read, whole_numbers
from meta_rl.util.checks import Fraction, NonNegative, StepRange
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.keys import configurable

MAX_DELAY = 1000


@configurable
class ActionDelay(Varying):
    """Each task's actions arrive some steps late. Until then the action is zero.

    Args:
        steps: How many, or a range of them.
    """

    steps: StepRange

    def fit(self, env: Env) -> None:
        if self.steps[1] > MAX_DELAY:
            raise UserError(
                f"a delay of {self.steps[1]:,} steps is past the limit of {MAX_DELAY:,}"
            )
        self.rest = _nearest_to_zero(env.action_space)

    def draws(self, uniform: np.ndarray) -> np.ndarray:
        return whole_numbers(self.steps, uniform)


def _nearest_to_zero(space: Space) -> np.ndarray:
    if isinstance(space, Box):
        return np.clip(0, *bounds(space))
    ends = np.outer([0, 1], np.array(choices(space)) - 1)
    return np.clip(0, *action_values(space, ends))


@configurable
class ObservationNoise(Varying):
    """Adds to what the policy sees. The reward and the ending follow the true state.

    Args:
        std: The spread of Gaussian noise that is new at each step.
        bias: Each task has an offset for each number, of up to this much either way.
        columns: The places in the flattened observation that get them. None takes all.
    """

    std: NonNegative = 0.0
    bias: NonNegative = 0.0
    columns: Columns | None = None

    def fit(self, env: Env) -> None:
        size = space_sizes(env)[0]
        for place, part in parts(env.observation_space):
            if not (isinstance(part, Box) and part.dtype.kind == "f"):
                raise UserError(f"noise needs real numbers, and the {place} has the space {part}")
        if max(self.columns or [0]) >= size:
            raise UserError(
                f"columns names {max(self.columns or [0])}, but {env_name(env)} observes {size} "
                "numbers, which count from 0"
            )
        if not self.bias and (self.at_step or self.redraw != "task"):
            raise UserError("at_step and redraw are for a bias, and this noise has none")
        self.places = np.unique(self.columns or range(size))

    def draws(self, uniform: np.ndarray) -> np.ndarray:
        return self.bias * (2 * uniform - 1)

    def noise(self, uniform: np.ndarray) -> np.ndarray:
        return self.std * ndtri(uniform.clip(1e-16))


@configurable
class Push:
    """Changes the horizontal velocity of the robot's base, before a step.

    Args:
        speed: Up to this much is added either way, along each horizontal axis.
        chance: The probability of a push at each step.
    """

    speed: NonNegative
    chance: Fraction

    def fit(self, env: Env) -> None:
        body: Any = env.unwrapped
        if not isinstance(body, MujocoFamily) and mujoco_data(env) is None:
            raise UserError(f"a push needs a MuJoCo body, and {env_name(env)} has none")
        self.dofs = horizontal_dofs(body.model, root := robot_root(body.model))
        if not self.dofs:
            raise UserError(
                f"a push needs a base with a free joint or a horizontal slide, and the body "
                f"{body.model.body(root).name or root} of {env_name(env)} has neither"
            )

    def kicks(self, uniform: np.ndarray) -> np.ndarray:
        """[n, 1 + dofs] -> [n, dofs]"""
        return (uniform[:, :1] < self.chance) * self.speed * (2 * uniform[:, 1:] - 1)


Effect = ActionDelay | ObservationNoise | Push
EFFECTS: dict[str, type[Effect]] = {
    "action_delay": ActionDelay,
    "observation_noise": ObservationNoise,
    "push": Push,
}


def read_effect(entry: Mapping[str, Any], env: Env) -> Effect:
    """Checked against the env."""
    keys = dict(entry)
    if (name := str(keys.pop("effect"))) not in EFFECTS:
        raise unknown("effect", name, EFFECTS)
    effect: Effect = read(EFFECTS[name], keys)
    effect.fit(env)
    return effect

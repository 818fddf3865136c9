"""Bodies whose motors are reversed or dead, which feedback alone hides badly."""

from typing import Annotated, Any

import mujoco
import numpy as np
from pydantic import BeforeValidator, Field

from meta_rl.data.episodes import Arrays
from meta_rl.sim.mujoco.engine import Sims
from meta_rl.sim.mujoco.physics import MujocoFamily
from meta_rl.util.checks import Fraction, checked, listed

from .ant import Ant
from .half_cheetah import HalfCheetah

Legs = Annotated[
    tuple[Annotated[int, Field(ge=0, le=3)], ...], Field(min_length=1), BeforeValidator(listed)
]


class FaultyMotors(MujocoFamily):
    """A task multiplies each motor's gear. Videos show the limbs of faulty motors in red."""

    def gear_factors(self, task: np.ndarray) -> np.ndarray:
        """[..., task] -> [..., motors]"""
        return task

    def model_fields(self, task: Any) -> Arrays:
        return {"actuator_gear": self.model.actuator_gear * self.gear_factors(task)[..., None]}

    def paint(self, model: mujoco.MjModel, task: Any) -> None:
        limbs = model.jnt_bodyid[model.actuator_trnid[:, 0]]
        faulty = limbs[self.gear_factors(np.asarray(task)) != 1]
        model.geom_rgba[model.geom_bodyid > 0] = 0.8, 0.7, 0.55, 1
        model.geom_rgba[np.isin(model.geom_bodyid, faulty)] = 0.9, 0.1, 0.1, 1


class HalfCheetahRandMotorsEnv(FaultyMotors, HalfCheetah):
    """Run forwards, with each of the six motors reversed (−1) or not (+1).

    Args:
        chance: The probability that a motor is reversed.
    """

    @checked
    def __init__(self, chance: Fraction = 0.5) -> None:
        super().__init__()
        self.chance = chance

    def sample_tasks(self, n: int) -> list[np.ndarray]:
        return list(np.where(np.random.uniform(size=(n, self.model.nu)) < self.chance, -1.0, 1.0))

    def task_names(self) -> list[str]:
        return [self.model.actuator(k).name for k in range(self.model.nu)]


class AntRandLegEnv(FaultyMotors, Ant):
    """Run forwards with one weak leg. A task gives each leg's power, such as [1, 0.3, 1, 1].

    Any leg may be the weak one, with up to half of its power. Either argument asks for the hard
    split instead, where the leg is dead, and a test has a leg that training never lost.

    Args:
        train_legs: The legs, of 0 to 3, that are dead in training and validation. None is 0 to 2.
        test_legs: Those that are dead in a test. None is 3.
    """

    integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    any_leg = False  # in a pickle that does not say

    @checked
    def __init__(self, train_legs: Legs | None = None, test_legs: Legs | None = None) -> None:
        super().__init__()
        self.any_leg = not (train_legs or test_legs)
        self.train_legs, self.test_legs = train_legs or (0, 1, 2), test_legs or (3,)

    def task_set(self, split: str) -> list[np.ndarray] | None:
        legs = self.test_legs if split == "test" else self.train_legs
        return None if self.any_leg else [1 - np.eye(4)[k] for k in legs]

    def sample_tasks(self, n: int) -> list[np.ndarray]:
        if not self.any_leg:
            return list(1 - np.eye(4)[np.random.choice(self.train_legs, n)])
        leg, power = np.random.uniform(size=(n, 2)).T
        return list(1 - (1 - power[:, None] / 2) * np.eye(4)[(4 * leg).astype(int)])

    def task_names(self) -> list[str]:
        return [f"leg {k}" for k in range(4)]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.any_leg = False
        super().load_state_dict(state)

    def gear_factors(self, task: np.ndarray) -> np.ndarray:
        joints = self.model.actuator_trnid[:, 0]  # the free joint comes first, then two a leg
        return task[..., (joints - 1) // 2]

    def observe(self, sim: Sims) -> np.ndarray:
        return np.hstack([sim.qpos[:, 2:], sim.qvel])

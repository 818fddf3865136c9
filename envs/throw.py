"""A throw: the hidden physics acts only after the arm has let go."""

from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from meta_rl.data.episodes import Arrays
from meta_rl.sim.mujoco.engine import Sims
from meta_rl.sim.mujoco.physics import MujocoFamily
from meta_rl.util.checks import Positive, PositiveRange, checked


class ThrowEnv(MujocoFamily):
    """Push a puck off a sheet of ice, so that it stops on a mark on the mat beyond.

    The task is the mat's friction. The arm cannot reach past the ice, so nothing that the policy
    sees of the task can change what it does to the puck.

    Args:
        frictions: The range of the mat's coefficient of friction, which is drawn log-uniformly.
        mark: The mark's distance from the puck's start, in metres.
    """

    model_file = Path(__file__).with_name("throw.xml")
    horizon = 40
    frame_skip = 10

    @checked
    def __init__(self, frictions: PositiveRange = (0.15, 0.6), mark: Positive = 1.5) -> None:
        super().__init__()
        self.frictions, self.mark = frictions, mark

    def sample_tasks(self, n: int) -> list[float]:
        low, high = np.log(self.frictions)
        return np.exp(np.random.uniform(low, high, n)).tolist()

    def task_names(self) -> list[str]:
        return ["friction"]

    def model_fields(self, task: Any) -> Arrays:
        friction = np.tile(self.model.geom_friction, (len(task), 1, 1))
        friction[:, self.model.geom("mat").id, 0] = task
        return {"geom_friction": friction}

    def start(self, rng: np.random.Generator, n: int) -> np.ndarray:
        starts = np.zeros((n, self.model.nq + self.model.nv))
        starts[:, 1] = rng.uniform(0, 0.005, n)  # a small gap between the hand and the puck
        return starts

    def position(self, sim: Sims) -> np.ndarray:
        return sim.qpos[:, 1:2]  # the puck's

    def observe(self, sim: Sims) -> np.ndarray:
        return np.hstack([sim.qpos[:, :2], sim.qvel[:, :2]])

    def _miss(self, sim: Sims) -> np.ndarray:
        return np.abs(sim.qpos[:, 1] - self.mark)

    def reward_terms(
        self, sim: Sims, velocity: np.ndarray, action: np.ndarray, task: Any
    ) -> Arrays:
        return {"reward_distance": -self._miss(sim)}

    def measures(self, sim: Sims, task: Any) -> Arrays:
        return {"GoalDistance": self._miss(sim)}

    def succeeded(self, sim: Sims, task: Any) -> np.ndarray:
        return (self._miss(sim) < 0.1) & (np.abs(sim.qvel[:, 1]) < 0.05)

    def goal_place(self, task: Any) -> np.ndarray:
        return np.array([self.mark, 0, 0])

    def paint(self, model: mujoco.MjModel, task: Any) -> None:
        """A rougher mat is darker."""
        model.geom("mat").rgba[:3] = np.array([0.75, 1.0, 0.7]) * np.exp(-2.5 * task)

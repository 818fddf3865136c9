"""A quadruped that follows a commanded velocity, with only the senses that the real one has."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from meta_rl.data.episodes import Arrays, Episodes
from meta_rl.sim.mujoco.engine import MEASURED, Sims
from meta_rl.sim.mujoco.physics import MujocoFamily

COMMANDS = (0.3, -0.3, -0.5), (1.0, 0.3, 0.5)  # forward and sideways in m/s, turning in rad/s
REACH = 1.2  # rad from the rest pose, of a servo's target at full action
FOOT, CLEARANCE = 0.023, 0.07  # m: a foot's radius, and how high it should swing
STRIDE = 0.36  # s
TROT = np.array([1, -1, -1, 1])  # the feet that swing together


class Go1Env(MujocoFamily):
    """Unitree's Go1 walks at a commanded velocity. A task is the command, which the robot sees.

    An action moves the targets of the twelve position servos. `randomize` gives it hidden physics.
    """

    model_file = Path(__file__).with_name("go1.xml")
    frame_skip, horizon, reset_noise = 4, 400, 0.02
    action_space = Box(-1, 1, (12,))

    def sample_tasks(self, n: int) -> list[np.ndarray]:
        return list(np.random.uniform(*COMMANDS, (n, 3)))

    def task_code(self, task: Any) -> np.ndarray:
        """Nothing of a command is hidden, so there is nothing to estimate or to show."""
        return np.zeros(0)

    def controls(self, sim: Sims, action: np.ndarray) -> np.ndarray:
        return self.rest_pose[7:] + REACH * action

    def observe(self, sim: Sims) -> np.ndarray:
        """Gravity, the gyroscope, the command, the joints, the last action, the stride's clock."""
        angles, speeds = sim.qpos[:, 7:] - self.rest_pose[7:], sim.qvel[:, 6:]
        return np.hstack(
            [gravity(sim), sim.qvel[:, 3:6], sim.task, angles, speeds, sim.last_action, clock(sim)]
        )

    def privileged(self, sim: Sims) -> np.ndarray:
        """The trunk's velocity and height."""
        return np.hstack([sim.sensordata[:, :3], sim.qpos[:, 2:3]])

    def position(self, sim: Sims) -> np.ndarray:
        return sim.qpos[:, :2]

    def reward_terms(
        self, sim: Sims, velocity: np.ndarray, action: np.ndarray, task: Any
    ) -> Arrays:
        heights = sim.sensordata[:, 5:15:3] - FOOT
        wanted = CLEARANCE * np.maximum(TROT * clock(sim)[:, :1], 0)
        foot_speeds = np.linalg.norm(sim.sensordata[:, 15:27].reshape(-1, 4, 3)[..., :2], axis=2)
        error, turning = speed_error(sim, task), sim.qvel[:, 5] - task[:, 2]
        # The broad bell shows the way from a standstill, and the narrow one asks for precision.
        earned = 0.6 * np.exp(-4 * error**2) + 0.6 * np.exp(-25 * error**2)
        earned += 0.5 * np.exp(-4 * turning**2)
        trot = 0.4 * np.exp(-squared(heights - wanted) / 0.003)
        posture = 0.5 * sim.qvel[:, 2] ** 2 + 0.02 * squared(sim.qvel[:, 3:5])
        posture += 4 * squared(gravity(sim)[:, :2]) + 30 * (sim.qpos[:, 2] - 0.27) ** 2
        gait = 0.1 * ((heights < 0.01) * foot_speeds).sum(1)  # for feet that drag
        gait += 0.3 * squared(sim.qpos[:, 7::3]) + 0.08 * squared(action - sim.last_action)
        terms = {"tracking": earned / 4, "trot": trot / 4}
        # Untidiness takes a share and never all, or after a fault it would cost nothing to fall.
        untidy = np.expm1(-0.6 * (posture + gait)) * sum(terms.values())
        return terms | {"untidy": untidy, "alive": np.full(len(error), 0.1)}

    def terminated(self, sim: Sims) -> np.ndarray:
        """It has tilted by more than 53°, or sunk below 0.14 m."""
        return (gravity(sim)[:, 2] > -0.6) | (sim.qpos[:, 2] < 0.14)

    def measures(self, sim: Sims, task: Any) -> Arrays:
        return {"speed_error": speed_error(sim, task)}

    def diagnostics(self, episodes: Episodes) -> Arrays:
        errors = episodes.row_sums(episodes.env_infos[MEASURED + "speed_error"]) / episodes.lengths
        return super().diagnostics(episodes) | {"speed_error": errors, "fell": 1.0 * episodes.fell}


def clock(sim: Sims) -> np.ndarray:
    """[n, 2]: the sine and cosine of the stride's phase."""
    return np.sin(2 * np.pi * sim.time[:, None] / STRIDE + [0, np.pi / 2])


def gravity(sim: Sims) -> np.ndarray:
    """[n, 3]: which way is down, in the trunk's frame."""
    w, x, y, z = sim.qpos[:, 3:7].T
    return np.column_stack([2 * (w * y - x * z), -2 * (y * z + w * x), 2 * (x * x + y * y) - 1])


def speed_error(sim: Sims, task: np.ndarray) -> np.ndarray:
    """[n], in m/s: from the command to the horizontal velocity, seen the way the trunk faces."""
    w, x, y, z = sim.qpos[:, 3:7].T
    heading = np.arctan2(2 * (x * y + w * z), 1 - 2 * (y * y + z * z))
    velocity = (sim.qvel[:, 0] + 1j * sim.qvel[:, 1]) * np.exp(-1j * heading)
    return np.abs(velocity - (task[:, 0] + 1j * task[:, 1]))


def squared(values: np.ndarray) -> np.ndarray:
    return np.square(values).sum(1)

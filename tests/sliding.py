"""2 kg on a frictionless rail. A step of 0.1 s under the force u adds 0.05 u to its speed."""

from pathlib import Path

import gymnasium
import mujoco
import numpy as np
from gymnasium.spaces import Box

import meta_rl

XML = """<mujoco><option timestep="0.1"/><worldbody><body name="mass">
<joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="2"/></body></worldbody>
<actuator><motor name="motor" joint="x" ctrlrange="-1 1"/></actuator></mujoco>"""


class Mass(meta_rl.MujocoFamily):
    """It observes its place and its speed, and earns its speed."""

    frame_skip, reset_noise, horizon = 1, 0.0, 8

    def __init__(self):
        self.model_file = Path("mass.xml").absolute()
        self.model_file.write_text(XML)
        super().__init__()

    def reward_terms(self, sim, velocity, action, task):
        return {"speed": sim.qvel[:, 0]}


class Servo(Mass):
    """It is told a speed, and observes its place and its last action."""

    action_space = Box(-3, 3, (1,))

    def controls(self, sim, action):
        return action - sim.qvel

    def observe(self, sim):
        return np.hstack([sim.qpos, sim.last_action])

    def privileged(self, sim):
        return sim.qvel

    def reward_terms(self, sim, velocity, action, task):
        return {"change": (action - sim.last_action)[:, 0]}


class PlainMass(gymnasium.Env):
    """`Mass`, as someone else would write it."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,), float), Box(-1, 1, (1,))
    horizon = 8

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(XML)
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        mujoco.mj_resetData(self.model, self.data)
        return np.zeros(2), {}

    def step(self, action):
        self.data.ctrl = action
        mujoco.mj_step(self.model, self.data)
        return np.append(self.data.qpos, self.data.qvel), self.data.qvel[0], False, False, {}


DELAY = {"effect": "action_delay", "steps": [0, 2]}
NOISE = {"effect": "observation_noise", "std": 0.1, "bias": 0.5}
PUSH = {"effect": "push", "speed": 0.5, "chance": 0.3}
HEAVIER = {"field": "body_mass", "names": ["mass"], "scale": [1, 4]}
REVERSED = {"field": "actuator_gear", "choose": [1, -1], "at_step": [1, 4]}
EVERYTHING = [DELAY, NOISE, PUSH, HEAVIER | {"redraw": "episode"}, REVERSED]

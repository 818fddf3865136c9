"""The Go1 against its published figures, and against a hand calculation."""

from types import SimpleNamespace

import mujoco
import numpy as np
import pytest

from meta_rl import make_env
from meta_rl.envs.go1 import Go1Env, gravity, speed_error
from meta_rl.experiments.go1 import FAULT


def test_it_has_the_published_mass_and_stands_on_four_feet():
    env = Go1Env()
    assert env.model.body_mass.sum() == pytest.approx(5.204 + 4 * (0.68 + 1.009 + 0.196))
    assert env.dt == pytest.approx(0.02) and env.model.nmesh == 0
    env.reset(seed=0)
    for _ in range(100):
        observation, _, fell, *_ = env.step(np.zeros(12))
    model, data = env.simulation()
    mujoco.mj_forward(model, data)
    assert not fell and 0.24 < data.qpos[2] < 0.29 and data.ncon == 4
    np.testing.assert_allclose(observation[:9], [0, 0, -1, 0, 0, 0, *env.get_task()], atol=0.1)


def test_gravity_and_the_speed_error_are_in_the_trunks_frame():
    half = np.sqrt(0.5)
    facing_y, nose_down = [0, 0, 0, half, 0, 0, half], [0, 0, 0, half, 0, half, 0]
    sim = SimpleNamespace(qpos=np.array([facing_y, nose_down]), qvel=np.array([[-0.4, 1.3]] * 2))
    np.testing.assert_allclose(gravity(sim), [[0, 0, -1], [1, 0, 0]], atol=1e-12)
    assert speed_error(sim, np.array([[1.0, 0, 0]] * 2))[0] == pytest.approx(0.5)


def test_a_motor_gives_no_torque_from_its_step_on():
    env, torques = make_env("Go1Env", randomize=[FAULT | {"at_step": 3}]), []
    env.set_task({"goal": [0.5, 0, 0], "actuator_gear": 1.0 * (np.arange(12) != 2)})
    env.reset(seed=0)
    for _ in range(6):
        env.step(np.full(12, 0.3))
        torques.append(env.unwrapped.single.bind("qfrc_actuator")[0, 6:].copy())
    assert np.argwhere(np.equal(torques, 0)).tolist() == [[3, 2], [4, 2], [5, 2]]

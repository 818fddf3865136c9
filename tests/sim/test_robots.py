"""A user's own model: its fields, starts, snapshots and pictures."""

import contextlib
import pickle

import mujoco
import numpy as np
import pytest
from helpers import TINY, build

from meta_rl import MujocoFamily, RandomPhysics, Run, UserError, envs
from meta_rl.sim.batches import make_batch, metrics
from meta_rl.sim.physics import ASSETS

ARM = """<mujoco><option><flag sleep="enable"/></option>
<worldbody><geom type="plane" size="1 1 1"/>
  <body name="upper" pos="0 0 0.3"><joint name="shoulder" axis="0 1 0" range="0 60"/>
    <geom type="capsule" fromto="0 0 0 .2 0 0" size=".02"/><site name="tip" pos=".2 0 0"/>
    <body pos=".2 0 0"><joint type="ball" range="0 5"/><geom pos=".05 0 0" size=".02"/></body>
  </body>
  <body pos="0 .3 .02"><freejoint/><geom type="box" size=".02 .02 .02"/></body></worldbody>
<actuator><position joint="shoulder" kp="9" ctrlrange="0 1"/></actuator>
<sensor><jointpos joint="shoulder"/></sensor>
<keyframe><key name="up" qpos="0.5 1 0 0 0 0 .3 .019 1 0 0 0"/>
  <key name="home" qpos="1 1 0 0 0 0 .3 .019 1 0 0 0" ctrl="1"/></keyframe></mujoco>"""


class Arm(MujocoFamily):
    def __init__(self, file, reads=("qpos",), **attributes):
        self.model_file, self.reads = file, reads
        vars(self).update(attributes)
        super().__init__()

    def sample_tasks(self, n):
        return np.random.uniform(0, 1, n).tolist()

    def observe(self, sim):
        return np.hstack([getattr(sim, name).reshape(len(sim.qpos), -1) for name in self.reads])

    def reward_terms(self, sim, velocity, action, task):
        return {"miss": -np.abs(sim.qpos[:, 0] - task)}

    def measures(self, sim, task):
        return {"Error": sim.qpos[:, 0] - task}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "arm.xml").write_text(ARM)
    return tmp_path / "arm.xml"


@pytest.mark.parametrize(
    "field", ["subtree_linvel", "subtree_angmom", "cacc", "cfrc_int", "cfrc_ext", "energy"]
)
def test_fields_that_mujoco_leaves_out_are_computed_when_they_are_read(field, file):
    env = Arm(file, (field, "sensordata"), reset_noise=0, frame_skip=1)
    env.model.opt.gravity[2] = -3  # an edit, which must be kept
    env.reset(seed=0)
    model = mujoco.MjModel.from_xml_string(ARM.replace("sleep=", "energy="))
    model.opt.gravity[2] = -3
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 1)
    data.ctrl = 0.5
    for _ in range(3):
        seen = env.step(np.array([0.5]))[0]
        mujoco.mj_forward(model, data)
        mujoco.mj_rnePostConstraint(model, data)
        mujoco.mj_subtreeVel(model, data)
        expected = np.r_[getattr(data, field).ravel(), data.sensordata]
        mujoco.mj_step(model, data)
    assert np.abs(expected[:-1]).max() > 1e-4
    np.testing.assert_allclose(seen, expected, atol=1e-6)


def test_a_field_that_is_first_read_late_is_not_zero(file):
    class Late(Arm):
        def terminated(self, sim):
            return sim.time[0] > 0.015 and sim.site_xpos[0, 0, 2] == 0

    env = Late(file)
    env.reset(seed=0)
    assert not any(env.step(np.ones(1))[2] for _ in range(3))


def test_starts_follow_the_keyframe_and_the_limits(file):
    starts = Arm(file).start(np.random.default_rng(0), 500)
    assert starts[:, 0].min() == pytest.approx(0.9, abs=0.01)
    assert starts[:, 0].max() == pytest.approx(np.radians(60))
    for quaternions in (starts[:, 1:5], starts[:, 8:12]):
        np.testing.assert_allclose(np.linalg.norm(quaternions, axis=1), 1)
    assert 2 * np.arccos(starts[:, 1]).max() == pytest.approx(np.radians(5))

    env = Arm(file, ("qpos", "ctrl"), reset_noise=0)
    assert env.reset()[0][[0, -1]].tolist() == [1, 1]
    assert Arm(file, keyframe="up", reset_noise=0).reset()[0][0] == 0.5
    with pytest.raises(UserError, match="did you mean 'home'"):
        Arm(file, keyframe="hom").reset()


def test_an_arm_sees_its_task_and_logs_no_distance(file):
    env = Arm(file, ("task", "qpos"))
    sampler = build(env="test_robots:Arm", env_args={"file": str(file), "reads": env.reads}).sampler
    episodes = sampler.obtain_samples()
    last = episodes.last_observations
    np.testing.assert_allclose(last[:, 0], np.repeat(sampler.tasks, 3), rtol=1e-6)
    found = metrics(env, episodes)
    assert found.keys() == {"Error", "miss"}
    np.testing.assert_allclose(found["Error"], last[:, 1] - last[:, 0], atol=1e-6)


def test_a_total_mass_reaches_springs_and_servos(tmp_path):
    (tmp_path / "spring.xml").write_text(
        """<mujoco><compiler settotalmass="100"/><worldbody><body>
        <joint name="j" type="slide" springdamper="0.1 1"/><geom size=".1"/></body></worldbody>
        <actuator><position joint="j" kp="100" dampratio="1"/></actuator></mujoco>"""
    )
    model = Arm(tmp_path / "spring.xml").model
    assert model.jnt_stiffness[0] == pytest.approx(100 / 0.1**2)
    assert model.actuator_biasprm[0, 2] == pytest.approx(-2 * np.sqrt(100 * 100))


def test_a_snapshot_outlives_its_file_and_its_mujoco(file, monkeypatch):
    env = Arm(file)
    env.model.body_mass[1] = 7
    ours = envs.HopperRandParamsEnv().use_fast_physics()
    ours.model.opt.gravity[2] = -3
    stored = pickle.dumps((env, ours))
    with monkeypatch.context() as patch:
        patch.setattr(mujoco, "__version__", "99")
        patch.setattr(mujoco.MjModel, "__setstate__", None)
        arm, hopper = pickle.loads(stored)
    assert arm.model.body_mass[1] == 7
    assert hopper.model.opt.gravity[2] == -3 and not hopper.uses_rk4
    file.unlink()
    assert pickle.loads(stored)[0].model.body_mass[1] == 7


class OwnHopper(RandomPhysics):
    model_file = ASSETS / "hopper.xml"

    def reward_terms(self, sim, velocity, action, task):
        return {}


def test_a_users_random_bodies_are_possible_and_may_vary_an_option():
    inertias = np.array([task["body_inertia"] for task in OwnHopper().sample_tasks(50)])
    assert (2 * inertias.max(2) <= inertias.sum(2)).all()
    env = OwnHopper(bases={"opt.gravity": 1.5})
    batch, tasks, ids = make_batch(env, 2, 1, False), env.sample_tasks(2), np.arange(2)
    batch.set_tasks(tasks)
    batch.reset(ids, np.tile(np.r_[0, 5, np.zeros(10)], (2, 1)))
    falling = batch.step(ids, np.zeros((2, 3)), np.zeros((2, 0))).observations[:, 7]
    np.testing.assert_allclose(falling, [task["opt.gravity"][2] * env.dt for task in tasks])
    with pytest.raises(UserError, match="did you mean 'body_mass'"):
        OwnHopper(bases={"body_mas": 2})


def test_a_run_of_the_first_release_is_told_of_the_corrections():
    run = Run.create("point", TINY | {"env": "test_robots:OwnHopper", "n_itr": 1}, "run")
    run.train()
    assert not Run.resume("run").experiment.notices
    (run.folder / "trained.json").unlink()  # format 1 has none
    starts, inertia = Run.resume("run").experiment.notices
    assert "published_starts" in starts and "published_inertia" in inertia


def red_centre(picture):
    """Where the red pixels are, from −1 to 1 rightwards and upwards."""
    r, g, b = np.moveaxis(picture.astype(int), 2, 0)
    rows, columns = np.nonzero((r > 2 * g + 20) & (r > 2 * b + 20))
    return np.array([columns.mean(), len(picture) - rows.mean()]) / len(picture) * 2 - 1


@pytest.mark.parametrize(("name", "reach"), [("ReacherRandGoalEnv", 0.18), ("AntRandGoalEnv", 2.5)])
def test_a_goal_is_drawn_where_it_is(name, reach):
    with contextlib.closing(envs.make_family(name, "rgb_array")) as env:
        for direction in ([-1, 0], [0, 1], [0, -1]):
            env.set_task(reach * np.array(direction, float))
            env.reset(seed=0)
            assert red_centre(env.render()) @ direction > 0.08

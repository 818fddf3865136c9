"""`randomize`, against models that are compiled afresh from XML with a task's values."""

import json
import pickle
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from helpers import TINY, build, command, timeless
from hypothesis import given, settings
from hypothesis import strategies as st
from mujoco.batch import MODEL_FIELDS

from meta_rl import MujocoFamily, Randomized, Run, UserError, check_env, envs, make_env
from meta_rl.sim import fields
from meta_rl.sim.batches import batched_family, make_batch
from meta_rl.sim.copies import Packed, copier
from meta_rl.sim.models import read_field
from meta_rl.sim.rehearsal import same
from meta_rl.sim.rules import Rules

XML = """<mujoco><option gravity="0 0 {gravity}" wind="{wind} 0 0" viscosity="{viscosity}"/>
<worldbody><geom name="floor" type="plane" size="5 5 1" friction="0.01"/>
  <body name="torso" pos="0 0 0.21">
    <joint name="x" type="slide" axis="1 0 0"/><joint name="z" type="slide" axis="0 0 1"/>
    <inertial pos="0 0 0" mass="{mass}" diaginertia=".1 .1 .1"/><geom name="ball" size="0.05"/>
    <body name="leg" pos="0 0 {hip}" gravcomp="{gravcomp}">
      <joint name="hip" axis="0 1 0" damping="{damping}" frictionloss="{loss}" range="-30 30"
             armature="{armature}" stiffness="{stiffness}"/>
      <inertial pos="0 0 {centre}" mass="1" diaginertia="{inertia} {inertia} {inertia}"/>
      <geom name="foot" pos="0 0 {ankle}" size="{size}" friction="{friction} {spin} {roll}"/>
      <geom pos="0.2 0 0" size="0.02"/>
    </body>
  </body></worldbody>
<actuator><motor joint="hip" gear="{gear}" ctrlrange="-1 1"/></actuator></mujoco>"""
NOMINAL = {"gravity": -9.81, "wind": 0, "viscosity": 0.1, "mass": 2, "damping": 0.5, "loss": 0}
NOMINAL |= {"armature": 0.01, "stiffness": 1, "inertia": 0.01, "size": 0.05, "gear": 5}
NOMINAL |= {"friction": 0.5, "spin": 0.01, "roll": 0.001, "centre": -0.1, "ankle": -0.15}
NOMINAL |= {"hip": 0.01, "gravcomp": 0}
WIDE = {"scale": [0.4, 2.5]}
# A rule, and the numbers of the XML that its one draw changes.
CASES = {
    "mass": ({"field": "body_mass", "names": ["torso"], **WIDE}, ["mass"]),
    "payload": ({"field": "body_mass", "names": "t*", "add": [-1, 3]}, ["mass"]),
    "inertia": ({"field": "body_inertia", "names": "leg", **WIDE}, ["inertia"]),
    "gravity": ({"field": "opt.gravity", **WIDE}, ["gravity"]),
    "more gravity": ({"field": "opt.gravity", "add": [-5, 2]}, ["gravity"]),
    "wind": ({"field": "opt.wind", "columns": [0], "add": [-9, 9]}, ["wind"]),
    "viscosity": ({"field": "opt.viscosity", **WIDE}, ["viscosity"]),
    "friction": ({"field": "geom_friction", "names": "foot", **WIDE}, ["friction", "spin", "roll"]),
    "gear": ({"field": "actuator_gear", "names": "hip", "choose": [-1, 0, 2]}, ["gear"]),
    "damping": ({"field": "dof_damping", "names": "hip", **WIDE}, ["damping"]),
    "dry friction": ({"field": "dof_frictionloss", "names": "hip", "add": [0, 2]}, ["loss"]),
    "size": ({"field": "geom_size", "names": "foot", "scale": [1.2, 4]}, ["size"]),
    "ankle": ({"field": "geom_pos", "names": "foot", "scale": [1.1, 2]}, ["ankle"]),
    "centre": ({"field": "body_ipos", "names": "leg", **WIDE}, ["centre"]),
    "hip": ({"field": "body_pos", "names": "leg", **WIDE}, ["hip"]),
    "gravcomp": ({"field": "body_gravcomp", "names": "leg", "add": [0, 2]}, ["gravcomp"]),
    "two fields": (
        {"field": ["dof_armature", "jnt_stiffness"], "names": "hip", **WIDE},
        ["armature", "stiffness"],
    ),
}
MASS = {"field": "body_mass", "scale": [0.5, 2]}
ACTIONS = np.sin(np.arange(30) / 2)[:, None].astype("f").astype(float)  # as looped envs round them


class Kicker(MujocoFamily):
    reset_noise = 0.0

    def __init__(self, file):
        self.model_file = file
        super().__init__()

    def reward_terms(self, sim, velocity, action, task):
        return {"speed": velocity[:, 0]}


class GymKicker(gymnasium.envs.mujoco.MujocoEnv):
    def __init__(self, file):
        super().__init__(str(file), 5, gymnasium.spaces.Box(-np.inf, np.inf, (6,), float))

    def reset_model(self):
        return self.state_vector()

    def step(self, action):
        self.do_simulation(action, 5)
        return self.state_vector(), 0.0, False, False, {}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "kicker.xml").write_text(XML.format(**NOMINAL))
    return tmp_path / "kicker.xml"


def afresh(values):
    model = mujoco.MjModel.from_xml_string(XML.format(**values))
    data, states = mujoco.MjData(model), []
    for action in ACTIONS:
        data.ctrl = action
        mujoco.mj_step(model, data, 5)
        states.append(np.r_[data.qpos, data.qvel])
    return np.array(states)


def played(env, tasks):
    """[tasks, time, state]"""
    batch, ids = make_batch(env, len(tasks), 2, False), np.arange(len(tasks))
    batch.set_tasks(tasks[::-1])  # which must leave no trace
    batch.set_tasks(tasks)
    rng = np.random.default_rng(0)
    batch.reset(ids, batch.draw_starts(rng, len(ids)))
    noise = batch.draw_noise(rng, len(ids))
    steps = [batch.step(ids, np.tile(action, (len(ids), 1)), noise) for action in ACTIONS]
    return np.stack([step.observations for step in steps], 1)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("way", ["batched", "looped family", "gymnasium"])
def test_a_task_equals_a_model_compiled_with_its_values(case, way, file):
    (rule, changed), wrappers = CASES[case], ["OrderEnforcing"] if way == "looped family" else None
    env = make_env(GymKicker if way == "gymnasium" else Kicker, {"file": file}, wrappers, [rule])
    assert bool(batched_family(env)) == (way == "batched")
    np.random.seed(0)
    tasks = env.sample_tasks(3)
    for task, states in zip(tasks, played(env, tasks), strict=True):
        ((draw,),) = task.values()
        new = {k: NOMINAL[k] + draw if "add" in rule else NOMINAL[k] * draw for k in changed}
        np.testing.assert_allclose(states, afresh(NOMINAL | new), atol=1e-7)
        assert np.abs(states - afresh(NOMINAL)).max() > 1e-4


def test_draws_are_log_uniform_and_one_for_each_element():
    rules = [MASS, {"field": "dof_damping", "scale": [1, 4], "together": True}]
    rules += [{"field": "actuator_gear", "names": ["b*", "ffoot"], "choose": [-1, 1, 1]}]
    env = make_env("HalfCheetah-v5", randomize=rules)
    np.random.seed(0)
    tasks = env.sample_tasks(3000)
    masses, dampings, gears = (np.array([task[key] for task in tasks]) for key in tasks[0])
    assert (masses.shape, dampings.shape, gears.shape) == ((3000, 7), (3000, 1), (3000, 4))
    quartiles = np.quantile(np.log2(masses), [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(quartiles, [-1, -0.5, 0, 0.5, 1], atol=0.03)
    np.testing.assert_allclose(np.corrcoef(masses.T), np.eye(7), atol=0.07)
    assert np.median(dampings) == pytest.approx(2, abs=0.1)
    assert (gears == -1).mean() == pytest.approx(1 / 3, abs=0.02)


HUMANOID = envs.HumanoidRandDirecEnv().model


def test_an_amount_to_add_is_uniform_over_its_range():
    env = make_env("HalfCheetah-v5", randomize=[{"field": "opt.gravity", "add": [-2, 6]}])
    amounts = [task["opt.gravity"] for task in env.sample_tasks(3000)]
    quartiles = np.quantile(amounts, [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(quartiles, [-2, 0, 2, 4, 6], atol=0.3)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(0.01, 1), st.floats(1, 100), st.floats(0, 1), st.integers(0, 99))
def test_inertias_stay_possible_and_keep_their_proportions(low, high, most, seed):
    entries = [{"field": "body_inertia", "scale": [low, high]}]
    rules = Rules([*entries, {"field": "body_inertia", "add": [0, most]}], HUMANOID)
    draws = {name: draw[None] for name, draw in rules.draw(np.random.default_rng(seed)).items()}
    new, old = rules.applied(HUMANOID, {}, draws)["body_inertia"][0, 1:], HUMANOID.body_inertia[1:]
    np.testing.assert_allclose(new / new[:, :1], old / old[:, :1])


def test_rules_go_on_top_of_a_goal_and_of_the_familys_own_physics():
    env = make_env("HopperRandParamsEnv", randomize=[MASS | {"together": True}])
    (task,) = env.sample_tasks(1)
    own = task["goal"] | {"body_mass": task["goal"]["body_mass"] * task["body_mass"]}
    np.testing.assert_array_equal(played(env, [task]), played(envs.HopperRandParamsEnv(), [own]))

    env, rewards = make_env("HalfCheetahRandDirecEnv", randomize=[MASS]), []
    for goal in (1.0, -1.0):
        env.set_task({"goal": goal, "body_mass": np.full(7, 1.5)})
        env.reset(seed=0)
        rewards.append(env.step(np.zeros(6))[1])
    assert rewards[0] == -rewards[1] != 0


class HeavyHopper(HopperEnv):
    """Its own task is a mass, and its constructor edits the model."""

    def __init__(self):
        super().__init__()
        self.model.opt.gravity[2] = -5

    def sample_tasks(self, n):
        return np.random.uniform(3, 5, n).tolist()

    def set_task(self, task):
        self.model.body_mass[1] = task


@pytest.mark.parametrize("carry", [lambda e: e, lambda e: pickle.loads(pickle.dumps(Packed(e)))])
def test_tasks_never_compound(carry):
    env = make_env(HeavyHopper, randomize=[MASS, {"field": "opt.gravity", "scale": [1, 3]}])
    nominal = env.unwrapped.model.body_mass.copy()
    a, b = env.sample_tasks(2)
    for task in (a, b, a, a):
        env.set_task(task)
        copier(env)
        env = carry(env)
        model = env.unwrapped.model
        expected = np.r_[task["goal"], nominal[2:]] * task["body_mass"]
        np.testing.assert_allclose(model.body_mass[1:], expected)
        assert model.body_subtreemass[0] == pytest.approx(expected.sum())
        np.testing.assert_allclose(model.opt.gravity, [0, 0, -5 * task["opt.gravity"][0]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Hopper-v5", "Ant-v5", "AntRandLegEnv", "ThrowEnv"])
def test_it_passes_the_checker_and_a_seed_decides_an_unset_task(name):
    check_env(make_env(name, randomize=[MASS]), steps=2)
    env, tasks = make_env(name, randomize=[MASS]), []
    for seed in (1, None, 2, 1):
        env.reset(seed=seed)
        tasks.append(env.get_task())
    assert [same(task, tasks[0]) for task in tasks] == [True, True, False, True]


def test_held_out_goals_stay_held_out():
    source = build(env="AntRandLegEnv", randomize=[MASS]).sampler.source
    assert {task["goal"].argmin() for task in source.batch("train", 0, 30)} == {0, 1, 2}
    tests = source.first("test", 40)
    assert {task["goal"].argmin() for task in tests} == {3}
    assert len({task["body_mass"][0] for task in tests}) == 40


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Ant-v5", "HalfCheetahRandDirecEnv"])
def test_a_run_resumes_exactly_and_tests_under_other_rules(name, tmp_path):
    keys = TINY | {"env": name, "randomize": [MASS], "meta_batch_size": 2, "critic_sizes": [4]}
    whole, rows = Run.create("promp", keys | {"update_pieces": 1}, tmp_path / "whole"), []
    whole.train(rows.append)
    Run.create("promp", keys | {"n_itr": 1, "update_pieces": 1}, tmp_path / "part").train()
    part = Run.resume(tmp_path / "part", {"n_itr": 2, "threads": 2})
    part.train(rows.append)
    assert timeless(rows[2]) == timeless(rows[1])
    np.testing.assert_array_equal(part.trainer.policy.params, whole.trainer.policy.params)

    rules = "randomize=[{field: opt.gravity, scale: [2, 3e0]}]"
    assert command("test", part.folder, "--tasks", 3, rules) == 0
    tasks = json.loads((part.folder / "test/tasks.json").read_text())
    assert [2 <= task["opt.gravity"][0] <= 3 for task in tasks] == [True] * 3


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (MASS | {"field": "body_mas"}, "did you mean 'body_mass'"),
        (MASS | {"field": "gravity"}, "opt.gravity"),
        (MASS | {"field": "damping"}, "dof_damping"),
        (MASS | {"names": ["torso", "foott"]}, "matches no body; did you mean 'foot'"),
        (MASS | {"names": "*wing*"}, "matches no body; choose from foot, leg, thigh, torso"),
        (MASS | {"scale": [2, 0.5]}, r"\[LOW, HIGH\]"),
        (MASS | {"scale": [-1, 2]}, "greater than 0"),
        (MASS | {"scale": 2}, "scale"),
        (MASS | {"add": [0, 1]}, "exactly one of"),
        (MASS | {"name": "torso"}, "did you mean 'names'"),
        (MASS | {"columns": [1]}, "has 1 columns"),
        (MASS | {"field": ["body_mass", "dof_damping"]}, "one kind of element"),
        (MASS | {"field": "dof_frictionloss"}, "nothing but zeros"),
        (MASS | {"field": "dof_damping", "names": "root*"}, "nothing but zeros"),
        (MASS | {"field": "tendon_stiffness"}, "has no tendon"),
        (MASS | {"field": "opt.gravity", "names": "z"}, "takes no names"),
        (MASS | {"field": "opt.timestep"}, "cannot be changed safely"),
        (MASS | {"field": "body_quat"}, "length 1"),
        (MASS | {"field": "geom_type"}, "structure"),
        (MASS | {"field": "nbody"}, "structure"),
        (MASS | {"field": "body_subtreemass"}, "derives it"),
        ({"field": "body_mass", "add": [-3, 3]}, "of the body 'leg' could become -0.2.*positive"),
        ({"field": "body_mass", "choose": [1, 0]}, "must stay positive"),
        ({"field": "dof_damping", "choose": [1, -1]}, "must not be negative"),
        ({"field": "jnt_range", "choose": [-1]}, "stay in order"),
        ({"field": "body_inertia", "columns": 0, "scale": [1, 9]}, "other two together"),
        ({"field": "opt.wind", "add": [1, 5]}, "does nothing without air"),
        ({"field": "opt.o_margin", "add": [0, 1]}, "flag `override`"),
        ({"field": "actuator_forcerange", "add": [1, 5]}, "actuator_forcelimited is off"),
        ({"scale": [1, 2]}, "names no field"),
        ("body_mass", "a rule is like"),
    ],
)
def test_a_bad_rule_is_refused_before_anything_is_written(rule, message, tmp_path):
    with pytest.raises(UserError, match=message):
        Run.create("promp", {"env": "Hopper-v5", "randomize": [rule]}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_env_without_a_model_and_a_free_bodys_place_are_refused():
    with pytest.raises(UserError, match="needs a MuJoCo model"):
        make_env("Pendulum-v1", randomize=[MASS])
    with pytest.raises(UserError, match="its joint is free"):
        make_env("Ant-v5", randomize=[MASS | {"field": "body_pos"}])


def test_a_rule_is_checked_at_both_ends_and_on_top_of_the_familys_own_physics(tmp_path):
    with pytest.raises(UserError, match="must stay positive"):
        make_env("HopperRandParamsEnv", randomize=[{"field": "body_mass", "add": [-2, 0]}])
    (tmp_path / "ball.xml").write_text(
        "<mujoco><worldbody><body><freejoint/><geom size='1'/></body></worldbody></mujoco>"
    )
    for shift in ([-0.1, 0], [0, 0.1]):  # MuJoCo has compiled it as a body with no such offset
        with pytest.raises(UserError, match="MuJoCo refuses a change of body_ipos"):
            rule = {"field": "body_ipos", "add": shift}
            make_env(Kicker, {"file": tmp_path / "ball.xml"}, randomize=[rule])


@pytest.mark.slow
def test_trainings_draws_are_never_read_under_rules_that_mean_something_else():
    torso = {"field": "body_mass", "names": "torso", "choose": [1, 2]}
    keys = TINY | {"env": "Hopper-v5", "randomize": [torso], "outer_critic": True}
    Run.create("point", keys, "run").train()
    Run.create("point", keys | {"observe_task": True}, "oracle").train()

    def seen(folder, rule, **plan):
        Run.open(folder, {"randomize": [rule]}).test(tasks=4, **plan)
        return json.loads(Path(folder, "test/settings.json").read_text())["tasks_in_training"]

    assert seen("oracle", torso | {"choose": [2]}) == 4
    assert seen("run", torso | {"names": "foot"}) == 0
    assert seen("run", {"field": "opt.gravity", "scale": [2, 2]}) == 0
    with pytest.raises(UserError, match="mean nothing under these rules"):
        seen("run", torso | {"names": "foot"}, split="train")
    with pytest.raises(UserError, match="oracle was shown other draws"):
        seen("oracle", torso | {"names": "foot"})

    edited = json.loads(Path("run/params.json").read_text()) | {"randomize": [MASS]}
    Path("run/params.json").write_text(json.dumps(edited))
    run = Run.resume("run", {"n_itr": 3})
    run.train()
    assert run.trainer.processor.critic.tasks.count == 4  # those of the last iteration alone


def test_every_field_that_mujoco_derives_is_refused_and_every_other_has_names():
    for field in MODEL_FIELDS:
        try:
            fields.check_field(HUMANOID, field)
        except UserError:
            continue
        assert field not in {*mujoco.MjModel._setconst_outputs} - {*mujoco.MjModel._setconst_inputs}
        if read_field(HUMANOID, field).size:
            assert fields.described(HUMANOID, field, 0).startswith(field)


def test_a_task_that_does_not_suit_the_rules_is_refused():
    env = make_env("Hopper-v5", randomize=[MASS])
    for task in (1.0, {"body_mass": [1, 1]}, {"body_mass": [1, 1, 1, np.nan]}, {"mass": [1] * 4}):
        with pytest.raises(UserError, match="this many numbers"):
            env.set_task(task)
    with pytest.raises(UserError, match="must stay positive"):
        build(env="Hopper-v5", randomize=[MASS], task={"body_mass": [1, 1, 1, -1]})


def test_a_reset_that_undoes_a_rule_is_refused():
    class Forgetful(HopperEnv):
        def reset_model(self):
            self.model.body_mass[1] = 3
            return super().reset_model()

    Randomized(Forgetful(), [MASS | {"names": "foot"}]).reset(seed=0)
    with pytest.raises(UserError, match="sets body_mass itself in reset"):
        Randomized(Forgetful(), [MASS]).reset(seed=0)


def test_friction_that_the_floor_would_hide_gets_a_notice():
    rule = {"field": "geom_friction", "scale": [0.1, 1]}
    (notice,) = make_env("Hopper-v5", randomize=[rule | {"names": "foot*"}]).notices()
    assert "'floor' can hide" in notice
    assert not make_env("Hopper-v5", randomize=[rule | {"together": True}]).notices()

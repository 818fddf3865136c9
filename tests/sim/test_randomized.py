"""`randomize`: its draws, its tasks and its refusals. `test_every_field` has the physics."""

import functools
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

from meta_rl import Randomized, Run, UserError, check_env, envs, make_env
from meta_rl.sim.batches import batched_family, make_batch
from meta_rl.sim.looped.comparing import same
from meta_rl.sim.looped.copies import Packed, copier
from meta_rl.sim.mujoco import fields
from meta_rl.sim.mujoco.models import read_field
from meta_rl.sim.randomize.rules import Rules

MASS = {"field": "body_mass", "scale": [0.5, 2]}
GRAVITY = {"field": "opt.gravity", "scale": [1, 3]}
ACTIONS = np.sin(np.arange(30) / 2)[:, None]


def played(env, tasks):
    """[tasks, time, state]"""
    batch, ids = make_batch(env, len(tasks), 2, False), np.arange(len(tasks))
    batch.set_tasks(tasks[::-1])  # which must leave no trace
    batch.set_tasks(tasks)
    rng = np.random.default_rng(0)
    batch.reset(ids, batch.draw_starts(rng, len(ids)))
    noise = batch.draw_noise(rng, len(ids))
    shape = len(ids), *env.action_space.shape
    steps = [batch.step(ids, np.full(shape, action), noise) for action in ACTIONS]
    return np.stack([step.observations for step in steps], 1)


@pytest.mark.parametrize("wrappers", [None, ["OrderEnforcing"]])
def test_each_copy_has_its_own_task_batched_and_looped(wrappers):
    env = make_env("Walker2DRandDirecEnv", None, wrappers, [GRAVITY])
    assert bool(batched_family(env)) == (wrappers is None)
    batch, ids = make_batch(env, 3, 2, False), np.arange(3)
    batch.set_tasks([{"goal": 1.0, "opt.gravity": [factor]} for factor in (1, 2, 3)])
    batch.reset(ids, batch.draw_starts(np.random.default_rng(0), 1).repeat(3, 0))
    rising = batch.step(ids, np.zeros((3, 6)), np.zeros((3, 1), int)).observations[:, 9]
    np.testing.assert_allclose(np.diff(rising), -9.81 * env.unwrapped.dt, rtol=0.02)  # in the air


def values_under(rules, task, field, env="Hopper-v5"):
    """The field's values in the simulation, and in the nominal model."""
    env = make_env(env, randomize=rules)
    env.set_task(task)
    return read_field(env.unwrapped.simulation()[0], field), read_field(env.unwrapped.model, field)


@pytest.mark.parametrize(
    ("rules", "task", "factors"),
    [
        ([{}], {}, [2, 2, 2, 2]),
        ([{"scale": None, "choose": [1, 2]}], {}, [2, 2, 2, 2]),
        ([{"scale": None, "add": [0, 2]}], {}, [1, 1, 1, 1]),
        ([{}, {"field": "body_inertia", "scale": None, "keep": True}], {}, [1, 1, 1, 1]),
        ([{}, {"field": "body_inertia", "names": "leg"}], {"body_inertia": [0.5]}, [2, 2, 0.5, 2]),
    ],
)
def test_inertia_follows_a_scaled_mass_unless_it_has_a_rule(rules, task, factors):
    rules, task = [MASS | {"together": True} | rule for rule in rules], {"body_mass": [2]} | task
    new, old = values_under(rules, task, "body_inertia")
    np.testing.assert_allclose(new[1:], old[1:] * np.array(factors)[:, None])


def test_an_amount_goes_to_the_largest_component_or_to_the_named_columns():
    rule = {"field": "opt.gravity", "add": [-2, 2]}
    for more, wanted in ({}, [0, 0, -7.81]), ({"columns": [0]}, [2, 0, -9.81]):
        gravity = values_under([rule | more], {"opt.gravity": [2]}, "opt.gravity")[0]
        np.testing.assert_allclose(gravity, wanted)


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
    own = task["goal"] | {
        f: task["goal"][f] * task["body_mass"] for f in ("body_mass", "body_inertia")
    }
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
    source = build(env="AntRandLegEnv", env_args={"test_legs": 3}, randomize=[MASS]).sampler.source
    assert {task["goal"].argmin() for task in source.batch("train", 0, 30)} == {0, 1, 2}
    tests = source.first("test", 40)
    assert {task["goal"].argmin() for task in tests} == {3}
    assert len({task["body_mass"][0] for task in tests}) == 40


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Ant-v5", "HalfCheetahRandDirecEnv"])
def test_a_run_resumes_exactly_and_tests_under_other_rules(name, tmp_path):
    keys = TINY | {"env": name, "randomize": [MASS], "meta_batch_size": 2, "critic_sizes": [4]}
    whole, rows = Run.create("promp", keys | {"num_shards": 1}, tmp_path / "whole"), []
    whole.train(rows.append)
    Run.create("promp", keys | {"n_itr": 1, "num_shards": 1}, tmp_path / "part").train()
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
        ({"field": "opt.wind", "add": [1, 5]}, "does nothing.*Wind needs air"),
        ({"field": "opt.o_margin", "add": [0, 1]}, "flag `override`"),
        ({"field": "actuator_forcerange", "add": [1, 5]}, "actuator_forcelimited is off"),
        (MASS | {"field": "light_range"}, "light_range does nothing"),
        (MASS | {"field": "kp"}, "has no servo with a kp"),
        ({"field": "body_inertia", "keep": True}, "needs a rule with scale"),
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


def test_a_rule_is_checked_at_both_ends_and_on_top_of_the_familys_own_physics():
    with pytest.raises(UserError, match="must stay positive"):
        make_env("HopperRandParamsEnv", randomize=[{"field": "body_mass", "add": [-2, 0]}])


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
        Randomized(Forgetful(), [MASS])


def test_gymnasium_can_check_it_and_make_it_again_from_its_spec():
    env = Randomized(gymnasium.make("Hopper-v5"), [MASS])
    twin = gymnasium.make(env.spec)
    np.testing.assert_array_equal(env.reset(seed=1)[0], twin.reset(seed=1)[0])
    assert same(env.get_task(), twin.get_task())


def test_tasks_are_drawn_where_a_c_long_has_32_bits(monkeypatch):
    env = make_env("Hopper-v5", randomize=[MASS])
    np.random.seed(0)
    tasks = env.sample_tasks(2)
    monkeypatch.setattr(np.random, "randint", functools.partial(np.random.randint, dtype=np.int32))
    np.random.seed(0)
    assert same(env.sample_tasks(2), tasks)

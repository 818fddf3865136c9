"""The families that need adapting to, by hand."""

import pickle

import numpy as np
import pytest

from meta_rl import envs


def play(env, task, actions):
    env.set_task(task)
    env.reset(seed=0)
    return [env.step(action) for action in actions]


def test_a_reversed_motor_acts_like_a_reversed_action():
    signs, actions = np.array([1, -1, -1, 1, 1, -1.0]), np.random.default_rng(0).random((9, 6))
    faulty = play(envs.HalfCheetahRandMotorsEnv(), signs, actions)[-1]
    sound = play(envs.HalfCheetahRandDirecEnv(), 1.0, signs * actions)[-1]
    np.testing.assert_allclose(faulty[0], sound[0], atol=1e-9)
    assert faulty[1] == pytest.approx(sound[1])
    assert (np.array(envs.HalfCheetahRandMotorsEnv(chance=1).sample_tasks(3)) == -1).all()


@pytest.mark.parametrize("leg", range(4))
def test_a_dead_leg_is_its_hip_and_its_ankle(leg):
    env = envs.AntRandLegEnv(test_legs=leg)
    (task,) = env.task_set("test")
    gears = env.model_fields(task[None])["actuator_gear"][0, :, 0]
    dead = {env.model.joint(k).name for k in env.model.actuator_trnid[gears == 0, 0]}
    assert dead == {f"hip_{leg + 1}", f"ankle_{leg + 1}"}


def test_any_leg_may_have_up_to_half_of_its_power():
    env = pickle.loads(pickle.dumps(envs.AntRandLegEnv()))
    tasks = np.array(env.sample_tasks(2000))
    assert env.task_set("test") is None and ((tasks == 1).sum(1) == 3).all()
    np.testing.assert_allclose((tasks < 1).mean(0), 0.25, atol=0.03)
    np.testing.assert_allclose(np.quantile(tasks.min(1), [0, 0.5, 1]), [0, 0.25, 0.5], atol=0.02)


def test_the_hard_split_holds_the_fourth_leg_out():
    env = envs.AntRandLegEnv(test_legs=3)
    assert [task.argmin() for task in env.task_set("test")] == [3]
    trained = [*env.task_set("train"), *env.task_set("validation"), *env.sample_tasks(50)]
    assert {task.argmin() for task in trained} == {0, 1, 2}


@pytest.mark.parametrize("friction", [0.2, 0.3, 0.6])
def test_the_puck_slides_as_far_as_coulomb_says(friction):
    steps = play(envs.ThrowEnv(), friction, np.full((40, 1), -0.2))
    speed, place = max(step[0][3] for step in steps), steps[-1][0][1]
    assert place == pytest.approx(0.5 + speed**2 / (2 * friction * 9.81), rel=0.02)
    assert steps[-1][1] == pytest.approx(-abs(place - 1.5))


def test_nothing_shows_the_friction_until_the_puck_is_out_of_reach():
    for actions in np.random.default_rng(0).uniform(-1, 1, (10, 40, 1)):
        smooth, rough = (
            np.array([step[0] for step in play(envs.ThrowEnv(), friction, actions)])
            for friction in (0.15, 0.6)
        )
        first = (smooth != rough).any(1).argmax()
        assert smooth[first, 1] > 0.5 > smooth[:, 0].max() + 0.1


def test_the_reacher_is_paid_by_its_fingertip_and_cannot_see_its_goal():
    actions, goal = np.full((30, 2), 0.0), np.array([0.1, -0.1])
    seen, reward, *_ = play(envs.ReacherRandGoalEnv(), goal, actions)[-1]
    shoulder, elbow = np.arctan2(seen[2:4], seen[:2])
    tip = 0.1 * np.exp(1j * shoulder) + 0.11 * np.exp(1j * (shoulder + elbow))
    assert reward == pytest.approx(-abs(tip - complex(*goal)))
    np.testing.assert_array_equal(play(envs.ReacherRandGoalEnv(), -goal, actions)[-1][0], seen)

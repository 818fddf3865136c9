"""Delays, noise, pushes, timed changes and a family's hooks, against a mass on a rail."""

import numpy as np
import pytest
from helpers import ONE, build
from sliding import DELAY, HEAVIER, NOISE, PUSH, REVERSED, Mass

import meta_rl
from meta_rl import UserError, make_env
from meta_rl.sim.batches import batched_family, make_batch

FORCES = np.array([1, -0.5, 0.25, 1, 0.5, -1, 0.75, 0.5])
WAYS = pytest.mark.parametrize("way", ["batch", "alone", "theirs"])


def played(way, rules, task=None, episodes=1, body="Mass"):
    """Observations [episodes, 9, obs] and rewards [episodes, 8] under `FORCES`."""
    env = make_env("sliding:PlainMass" if way == "theirs" else f"sliding:{body}", randomize=rules)
    assert bool(batched_family(env)) == (way != "theirs")
    if way == "batch":
        batch, ids = make_batch(env, episodes, 1, False), np.arange(episodes)
        batch.set_tasks([task])
        seen = [batch.reset(ids, batch.draw_starts(rng := np.random.default_rng(0), episodes))]
        steps = [
            batch.step(ids, np.full((episodes, 1), force), batch.draw_noise(rng, episodes))
            for force in FORCES
        ]
        seen += [step.observations for step in steps]
        return np.stack(seen, 1), np.stack([step.rewards for step in steps], 1)
    if task is not None:
        env.set_task(task)
    seen, rewards = [], []
    for seed in range(episodes):
        first, steps = env.reset(seed=seed)[0], [env.step(np.array([force])) for force in FORCES]
        seen.append([first, *(step[0] for step in steps)])
        rewards.append([step[1] for step in steps])
    return np.array(seen), np.array(rewards)


@WAYS
@pytest.mark.parametrize("late", [0, 2])
def test_a_delayed_action_arrives_late_and_none_is_left_from_the_last_episode(way, late):
    _, speeds = played(way, [DELAY], {"action_delay": [late]}, episodes=2)
    arrived = np.append(np.zeros(late), FORCES)[:8]
    np.testing.assert_allclose(speeds, [0.05 * arrived.cumsum()] * 2, atol=1e-12)


@WAYS
def test_noise_reaches_its_columns_of_the_observation_and_never_the_reward(way):
    rules, task = [NOISE | {"columns": [1]}], {"observation_bias": [0.3]}
    seen, rewards = played(way, rules, task, episodes=100)
    speeds = np.append(0, 0.05 * FORCES.cumsum())
    np.testing.assert_allclose(rewards, [speeds[1:]] * 100, atol=1e-12)
    np.testing.assert_allclose(seen[..., 0], [0.1 * speeds.cumsum()] * 100, atol=1e-12)
    noise = (seen[..., 1] - speeds - 0.3) / 0.1
    assert abs(noise.mean()) < 0.1 and abs(noise.std() - 1) < 0.1 and noise[:, 0].std() > 0.8
    assert abs((noise[:, 1:] * noise[:, :-1]).mean()) < 0.1


@WAYS
def test_a_push_adds_to_the_speed_as_often_as_it_says(way):
    seen, _ = played(way, [PUSH], episodes=100)
    kicks = np.diff(seen[..., 1]) - 0.05 * FORCES
    hit = np.abs(kicks) > 1e-9
    assert abs(hit.mean() - 0.3) < 0.05 and 0.48 < np.abs(kicks).max() <= 0.5
    assert abs(kicks[hit].mean()) < 0.05 and abs(kicks[hit].std() - 0.5 / 3**0.5) < 0.03
    np.testing.assert_allclose(np.diff(seen[..., 0]), 0.1 * seen[:, 1:, 1], atol=1e-12)


@WAYS
def test_the_model_is_nominal_until_its_step_in_every_episode(way):
    task = {"body_mass": [4], "actuator_gear": [-1], "actuator_gear@step": [2]}
    _, speeds = played(way, [HEAVIER | {"at_step": 5}, REVERSED], task, episodes=2)
    gains = 0.05 * np.array([1, 1, -1, -1, -1, -0.25, -0.25, -0.25])
    np.testing.assert_allclose(speeds, [(gains * FORCES).cumsum()] * 2, atol=1e-12)


@WAYS
def test_a_nuisance_holds_for_one_episode_and_is_no_part_of_the_task(way):
    rules = [HEAVIER | {"redraw": "episode"}, DELAY]
    _, speeds = played(way, rules, {"action_delay": [0]}, episodes=20)
    factors = 0.05 * FORCES.cumsum() / speeds
    np.testing.assert_allclose(factors, factors[:, :1].repeat(8, 1))
    assert 1 <= factors.min() < 1.5 and 3 < factors.max() <= 4


def test_one_element_is_picked_as_often_as_the_rule_says():
    rule = {"field": "actuator_gear", "choose": [0], "pick_one": 0.75}
    tasks = make_env("Hopper-v5", randomize=[rule]).sample_tasks(800)
    dead = np.array([task["actuator_gear"] == 0 for task in tasks])
    assert dead.sum(1).max() == 1 and np.abs(dead.mean(0) - 0.25).max() < 0.05


def test_a_delay_and_noise_need_no_mujoco():
    env = make_env("helpers:LineEnv", randomize=[DELAY, NOISE | {"std": 0}])
    env.set_task({"goal": 0.0, "action_delay": [1], "observation_bias": [0.25]})
    places = [env.reset(seed=0)[0], *(env.step(np.array([a]))[0] for a in (0.01, 0.02))]
    np.testing.assert_allclose(np.ravel(places) - env.unwrapped.x, [0.24, 0.24, 0.25])


@pytest.mark.parametrize("way", ["batch", "alone"])
def test_controls_and_the_last_action_by_hand(way):
    (seen,), (rewards,) = played(way, [DELAY], {"action_delay": [1]}, body="Servo")
    arrived, speed, speeds = np.append(0, FORCES[:-1]), 0, []
    for target in arrived:
        speeds.append(speed := speed + 0.05 * np.clip(target - speed, -1, 1))
    np.testing.assert_allclose(seen[1:, 0], 0.1 * np.cumsum(speeds), atol=1e-12)
    assert seen[:, 1].tolist() == [0, *FORCES]  # a robot knows what it sent, not what has arrived
    assert rewards.tolist() == np.diff(arrived, prepend=0).tolist()


def test_only_the_critic_sees_what_is_privileged():
    keys = ONE | {"env": "sliding:Servo", "randomize": [HEAVIER]}
    (trainer := build(**keys)).train()
    episodes, critic = trainer.sampler.obtain_samples(), trainer.processor.baseline
    speeds, masses = episodes.privileged["state"].T
    moved = episodes.shifted(speeds, episodes.last_privileged["state"][:, 0])
    np.testing.assert_allclose(episodes.changes[:, 0], 0.1 * moved, atol=1e-6)
    assert len(set(masses)) >= 4 and trainer.policy.obs_dim == 2
    assert critic.network.shapes["hidden_0/kernel"][0] == 2 + 2
    assert not trainer.sampler.for_purpose("test").obtain_samples().privileged
    with pytest.raises(UserError, match="privileged_size=3, but the env gives 2"):
        meta_rl.Run.create("ppo", keys | {"privileged_size": 3})


@pytest.mark.parametrize(
    ("env", "entry", "message"),
    [
        ("sliding:Mass", DELAY | {"steps": [-1, 2]}, "entry 1: steps"),
        ("sliding:Mass", DELAY | {"steps": [0, 6]}, "up to 6 steps, but .*max_path_length=6"),
        ("sliding:Mass", NOISE | {"columns": [2]}, "columns names 2, but Mass observes 2"),
        ("sliding:Mass", HEAVIER | {"at_step": [2, 6]}, "at_step of 6, but .*max_path_length=6"),
        ("sliding:Mass", {"effect": "pushes"}, "did you mean 'push'"),
        ("Reacher-v5", PUSH, "a free joint or a horizontal slide"),
        ("FreePointEnv", PUSH, "a push needs a MuJoCo body"),
        ("FrozenLake-v1", NOISE, "noise needs real numbers"),
    ],
)
def test_a_bad_entry_is_refused_with_its_cause(env, entry, message):
    with pytest.raises(UserError, match=message):
        build(**ONE | {"env": env, "randomize": [entry]})


def test_under_a_wrapper_the_observation_still_has_the_action_that_was_sent():
    wrappers = [{"RescaleAction": {"min_action": np.float32(-1), "max_action": np.float32(1)}}]
    env = make_env("sliding:Servo", None, wrappers, [DELAY | {"steps": 2}])
    env.reset(seed=0)
    assert [env.step(np.float32([a]))[0][1] for a in (0.25, 0.5, 1)] == [0.75, 1.5, 3]


def test_controls_cannot_read_what_a_checkpoint_would_lose():
    class Derived(Mass):
        def controls(self, sim, action):
            return action + sim.xpos[:, 1, :1]

    (env := Derived()).reset(seed=0)
    with pytest.raises(UserError, match="but not xpos"):
        env.step(np.zeros(1))

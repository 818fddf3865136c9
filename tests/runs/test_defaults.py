"""The general presets suit a family that they were not tuned on."""

import numpy as np
import pytest
import torch
from helpers import TINY, LineEnv
from hypothesis import given
from hypothesis import strategies as st

import meta_rl
from meta_rl import Run
from meta_rl.envs import MetaPointGoalEnv
from meta_rl.experiments import presets
from meta_rl.nets.normalizer import Normalizer
from meta_rl.runs import config
from meta_rl.runs.experiment import Experiment
from meta_rl.util.stats import Moments


def settings(preset, **keys):
    return Experiment(config.load(preset, keys)).settings


@pytest.mark.parametrize("preset", ["cavia", "blind", "rl2", "pearl"])
def test_the_rate_falls_alike_however_long_the_run(preset):
    keys = TINY | {"learning_rate": 0.01, "meta_batch_size": 2}
    keys |= {"warmup_steps": 10**6} if preset == "pearl" else {}
    for length in 2, 10:
        run = Run.create(preset, keys | {"n_itr": length})
        left = run.experiment.settings["final_rate_share"] ** (np.arange(length) / length)
        np.testing.assert_allclose([row["LearningRate"] for row in run.iterations()], 0.01 * left)
        assert left[-1] < 0.8


def test_a_run_that_is_extended_takes_up_the_longer_runs_rates():
    keys = TINY | {"learning_rate": 0.01, "final_rate_share": 1e-4}
    Run.create("point", keys, "run").train()
    rates = [row["LearningRate"] for row in Run.resume("run", {"n_itr": 4}).iterations()]
    np.testing.assert_allclose(rates, [1e-4, 1e-5])


def test_no_preset_counts_its_rate_by_iterations_and_yours_replaces_its_share():
    assert not [name for name, values in presets().items() if "learning_rate_decay" in values]
    for preset in "point", "ppo":
        assert settings(preset, learning_rate_decay=0.9)["final_rate_share"] == 1


class Late(MetaPointGoalEnv):
    """It pays only once the point has come far."""

    def transition(self, state, action, task, noise):
        moved, _, ended = super().transition(state, action, task, noise)
        return moved, (moved[:, 0] > 0.5) - np.square(action).sum(1), ended


class Falls(MetaPointGoalEnv):
    def transition(self, state, action, task, noise):
        moved, reward, _ = super().transition(state, action, task, noise)
        return moved, reward, moved[:, 0] < -0.2


@pytest.mark.parametrize(
    ("preset", "keys", "wanted"),
    [
        ("blind", {"env": "MetaPointGoalEnv"}, (0.8, 0.9)),
        ("rl2", {"env": "Navigation2DEnv"}, (0.8, 0.9)),
        ("blind", {"env": "HalfCheetahRandDirecEnv"}, (0.98, 0.9)),  # of the point's horizon
        ("cavia", {"env": "HalfCheetahRandDirecEnv"}, (0.95, 0.92)),
        ("oracle", {"env": "HopperRandParamsEnv"}, (0.99, 0.95)),
        ("oracle", {"env": "ThrowEnv"}, (0.98, 0.95)),
        ("blind", {"env": Late}, (0.98, 0.9)),
        ("blind", {"env": Falls}, (0.98, 0.9)),
        ("ppo", {"env": "FreePointEnv"}, (0.98, 0.95)),
        ("ppo", {"env": "CartPole-v1"}, (0.99, 0.95)),
        ("blind", {"env": "MetaPointGoalEnv", "discount": 0.5, "gae_lambda": 1}, (0.5, 1)),
        ("paper/cheetah-dir", {"env": "MetaPointGoalEnv"}, (0.99, 1)),
    ],
)
def test_the_discount_suits_the_family(preset, keys, wanted):
    found = settings(preset, **keys)
    assert (found["discount"], found["gae_lambda"]) == wanted


def test_what_is_decoded_and_encoded_follows_what_the_task_changes():
    for env, decode, motion in ("ThrowEnv", "both", True), ("MetaPointGoalEnv", "rewards", False):
        assert settings("varibad", env=env)["decode"] == decode
        assert settings("pearl", env=env)["encode_motion"] is motion


def test_the_blind_baseline_of_a_legged_robot_is_the_ppo_that_walks():
    blind, walking = settings("blind", env="Go1Env"), settings("ppo", env="Go1Env")
    other = {key for key in blind if blind[key] != walking[key]}
    assert other == {"max_steps", "test_episodes", "inner_lr"}


def test_ppo_keeps_its_critic_on_a_family():
    assert settings("ppo", env="MetaPointGoalEnv")["baseline"] == "MLPBaseline"


@pytest.mark.parametrize(("numbers", "spread"), [(1, 1), (6, 1), (24, 0.125)])
def test_many_task_numbers_do_not_drown_an_oracles_state(numbers, spread):
    keys = TINY | {"env": Coded, "env_args": {"numbers": numbers}, "meta_batch_size": 200}
    (run := Run.create("oracle", keys | {"n_itr": 1, "rollouts_per_meta_task": 1})).train()
    seen = torch.tensor(run.trainer.sampler.obtain_samples().observations)
    wanted = [1] + [spread] * numbers
    np.testing.assert_allclose(run.trainer.policy.normalized(seen).std(0), wanted, rtol=0.25)


class Coded(LineEnv):
    def __init__(self, numbers):
        self.numbers = numbers

    def task_code(self, task):
        return task * np.arange(1, self.numbers + 1)


class Long(LineEnv):
    horizon = 50


@pytest.mark.parametrize(
    ("keys", "length"),
    [
        ({}, 30),
        ({"env": "MetaPointGoalEnv"}, 30),
        ({"env": Long}, 50),
        ({"env": Long, "max_path_length": 9}, 9),
        ({"env": LineEnv}, 30),  # which has no limit of its own
    ],
)
def test_a_presets_time_limit_is_for_its_own_env(keys, length):
    assert settings("point", **keys)["max_path_length"] == length


def test_pearls_published_test_scores_the_third_episode():
    assert settings("paper/pearl-cheetah-vel")["adaptation_episodes"] == 2


def standardized(values):
    normalizer = Normalizer(alpha=0.1)
    normalizer.update(Moments.of(values))
    return normalizer


@given(st.integers(0, 1000), st.lists(st.floats(-5, 5), min_size=3, max_size=3))
def test_the_unit_of_an_observation_does_not_matter(seed, powers):
    values = np.random.default_rng(seed).normal([0, 1, -3], 1, (50, 3))
    scaled, times = values * 10 ** np.array(powers), np.arange(50)
    wanted = (values - values.mean(0)) / values.std(0)
    np.testing.assert_allclose(standardized(scaled)(torch.tensor(scaled)), wanted, atol=1e-9)
    returns = values[:, 0] - values[:, 2] ** 2
    fitted = meta_rl.LinearScaledBaseline().fit_values(scaled, times, returns)
    np.testing.assert_allclose(fitted, returns, atol=1e-3)


def test_a_feature_that_has_only_been_rounded_is_not_blown_up():
    jitter = np.array([1, -1, 1, -1])
    seen = np.column_stack([jitter, 1e-17 * jitter, 5 + 1e-7 * jitter, 0 * jitter])
    later = standardized(seen)(torch.tensor([2.0, 2, 10, 2], dtype=torch.float64))
    np.testing.assert_allclose(later, [2, 2, 1, 2])

"""VPG, NPG, TRPO and PPO: stretches, the critic, the step rules, resuming and loading."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from helpers import ONE, SINGLE_TASK, CountingEnv, build, make_path, stopped, timeless, trained
from hypothesis import given
from hypothesis import strategies as st

import meta_rl
from meta_rl import Run, UserError
from meta_rl.cli.commands import main
from meta_rl.data.episodes import Ending
from meta_rl.learn.stage import Stage
from meta_rl.rollout.workers.pool import Workers
from meta_rl.util.formats import read_csv
from meta_rl.util.stats import Moments


def counting_sampler(steps, fall_at, limit):
    env, policy = CountingEnv(fall_at), meta_rl.GaussianMLPPolicy(1, 1)
    return meta_rl.MAMLSampler(env, policy, 1, 2, limit, steps_per_env=steps)


@given(st.integers(1, 9), st.integers(1, 7), st.integers(1, 7))
def test_stretches_follow_each_other_and_never_cross_a_reset(steps, fall_at, limit):
    sampler, length = counting_sampler(steps, fall_at, limit), min(fall_at, limit)
    for batch in range(3):
        episodes = sampler.obtain_samples()
        clock = np.tile(np.arange(batch * steps, (batch + 1) * steps) % length, 2)
        assert episodes.observations[:, 0].tolist() == episodes.times.tolist() == clock.tolist()
        after = episodes.shifted(episodes.observations, episodes.last_observations)
        assert after[:, 0].tolist() == (clock + 1).tolist()
        end = Ending.TERMINATED if fall_at <= limit else Ending.TIME_LIMIT
        ended = episodes.last_observations[:, 0] == length
        assert episodes.endings.tolist() == np.where(ended, end, Ending.CUT).tolist()
        returns = sampler.figures["{}Return"]
        assert returns.count == (2 if (batch + 1) * steps >= length else 0)
        assert returns.total == returns.count * length


class Known(meta_rl.MLPBaseline):
    """A critic whose value is the observation."""

    def values(self, observations, times):
        return observations[:, 0]


@pytest.mark.parametrize(
    ("ending", "last_delta"),
    [(Ending.TERMINATED, -27), (Ending.DIVERGED, -27), (Ending.TIME_LIMIT, -7), (Ending.CUT, -7)],
)
def test_gae_by_hand_with_a_critic(ending, last_delta):
    states = np.array([[10.0], [20.0], [30.0]])
    path = make_path([1, 2, 3], states, ending=ending, last_observation=[40.0])
    critic = Known(meta_rl.GaussianMLPPolicy(1, 1))
    samples = meta_rl.SampleProcessor(critic, 0.5, 0.5, bootstrap=True).process_samples([path] * 2)
    # δ = 1 + 20/2 − 10, 2 + 30/2 − 20, and 3 − 30 plus 40/2 if the episode goes on.
    expected = [1 - 3 / 4 + last_delta / 16, -3 + last_delta / 4, last_delta] * 2
    np.testing.assert_allclose(samples["advantages"], expected)
    np.testing.assert_allclose(samples["lambda_returns"], np.add(expected, [10, 20, 30] * 2))


@pytest.mark.slow
def test_the_critic_finds_the_value_of_a_reward_that_never_ends():
    """Every episode meets a time limit after 5 steps, yet V is 1 / (1 − γ)."""
    sampler = counting_sampler(20, 99, 5)
    critic = meta_rl.MLPBaseline(sampler.policy, (8,), 0.05, 10, 1)
    processor = meta_rl.SampleProcessor(critic, 0.5, 0.9, bootstrap=True)
    for _ in range(80):
        processor.process_samples(sampler.obtain_samples())
    np.testing.assert_allclose(critic.predict(make_path([0] * 5, np.c_[:5.0])), 2, atol=0.05)


def test_the_critic_fits_paths_keeps_its_values_when_rescaled_and_pickles():
    critic = meta_rl.MLPBaseline(meta_rl.GaussianMLPPolicy(1, 1), (16,), 0.02)
    states = np.linspace(-1, 1, 20)[:, None]
    path = make_path([0] * 20, states, returns=500 + 100 * states[:, 0])
    assert not critic.predict(path).any()
    for _ in range(20):
        critic.fit([path])
    values = critic.predict(path)
    np.testing.assert_allclose(values, path["returns"], atol=8)
    critic._rescale(Moments.of(np.array([-900.0, 40.0] * 30)))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(critic)).predict(path), values, rtol=1e-5)


@pytest.mark.parametrize("env", ["FreePointEnv", "CartPole-v1"])
def test_the_natural_step_equals_a_dense_solve(env, float64):
    trainer = build(**ONE | {"env": env, "algo": "npg", "cg_iters": 200, "hidden_sizes": [3]})
    samples = trainer.processor.process_samples(trainer.sampler.obtain_samples())
    policy, start = trainer.policy, trainer.policy.params

    def stage(params):
        return Stage.of(policy, params[None], samples, np.arange(samples.num_items))

    count = samples.num_items
    fisher = torch.autograd.functional.hessian(lambda p: stage(p).kl.sum() / count, start)
    gradient = torch.autograd.functional.jacobian(
        lambda p: meta_rl.losses.log_likelihood(stage(p)).sum() / count, start
    )
    damped = fisher + 0.1 * torch.eye(len(start))
    x = torch.linalg.solve(damped, gradient)
    trainer.algo.update(Workers.holding(samples), progress=0)
    expected = start - x * (2 * 0.01 / (x @ damped @ x)).sqrt()
    torch.testing.assert_close(policy.params, expected, atol=1e-4, rtol=0)


def test_trpo_keeps_the_bound_that_npg_oversteps():
    keys = ONE | {"step_size": 2.0, "cg_damping": 1e-3, "n_itr": 4}
    kls = {a: [row["MeanKL"] for row in trained(**keys | {"algo": a})[1]] for a in ("npg", "trpo")}
    assert 0 < min(kls["trpo"]) <= max(kls["trpo"]) <= 2 < max(kls["npg"])


@pytest.mark.parametrize(
    ("meta", "single"),
    [
        ({"algo": "maml-vpg"}, {"algo": "vpg", "learning_rate": 1e-3}),
        (
            {"algo": "promp", "clip_eps": 0.002, "learning_rate": 1e-3, "final_rate_share": 0.1},
            {"algo": "ppo", "clip_eps": 0.002, "max_epochs": 5, "num_minibatches": 1},
        ),
        ({"algo": "maml-trpo", "cg_damping": 0.1}, {"algo": "trpo"}),
    ],
)
def test_no_inner_step_gives_the_single_task_twins_update(meta, single, float64):
    shared = {"meta_batch_size": 1, "normalize_obs": True, "normalization_scale": 10}
    shared |= {"init_std": 1, "output_gain": 1, "baseline": "LinearFeatureBaseline"}
    shared |= {"discount": 0.99, "gae_lambda": 1, "hidden_nonlinearity": "tanh"}
    expected = trained(**meta, **shared, num_inner_grad_steps=0)[0]
    np.testing.assert_allclose(trained(**single, **shared)[0], expected, atol=1e-7)
    assert not np.allclose(expected, build(**single, **shared).policy.params, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("algo", SINGLE_TASK)
@pytest.mark.parametrize("env", ["Hopper-v5", "FreePointEnv"])
def test_two_and_two_iterations_equal_four(algo, env):
    keys = ONE | {"algo": algo, "env": env, "max_path_length": 13}
    whole = Run.create("ppo", keys | {"n_itr": 4})
    whole.train()
    rest = Run.resume(stopped(Run.create("ppo", keys | {"n_itr": 4}), 2))
    rest.train()
    np.testing.assert_equal(*(timeless(run.trainer.state_dict()) for run in (whole, rest)))
    logs = [list(map(timeless, read_csv(run.folder / "progress.csv"))) for run in (whole, rest)]
    assert logs[0] == logs[1]


def test_saving_the_open_episodes_does_not_disturb_them():
    """The trainer restores the envs before each batch; a bare sampler just leaves them running."""
    keys = ONE | {"env": "Hopper-v5", "n_itr": 3, "final_rate_share": 1}
    trainer, bare = build(**keys), build(**keys)
    trainer.train()
    for _ in range(3):
        bare.sampler.update_tasks()
        bare.algo.optimize_policy(bare.processor.process_samples(bare.sampler.obtain_samples()))
        del bare.sampler.carry["envs"]
    assert torch.equal(trainer.policy.params, bare.policy.params)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Hopper-v5", "CartPole-v1"])
def test_shards_share_out_the_slots(env, float64):
    keys = ONE | {"env": env, "n_itr": 3}
    (one, log), (many, same_log) = trained(**keys), trained(**keys, num_shards=3)
    np.testing.assert_allclose(many, one, atol=1e-7)
    assert same_log[-1] == pytest.approx(log[-1], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Reacher-v5"])
def test_any_gymnasium_id_trains_resumes_and_drives_a_plain_env(env):
    run = Run.create("ppo", ONE | {"env": env})
    run.train()
    Run.resume(run.folder, {"n_itr": 3}).train()
    assert len(read_csv(run.folder / "progress.csv")) == 3
    policy, plain = meta_rl.load_policy(run.folder, deterministic=False), gymnasium.make(env)
    observation, _ = plain.reset(seed=0)
    actions = [policy(observation) for _ in range(30)]
    assert all(action in plain.action_space for action in actions)
    assert len(np.unique(actions, axis=0)) > 1


def test_a_loaded_policy_repeats_what_the_sampler_recorded():
    run = Run.create("ppo", ONE | {"env": "Pendulum-v1", "output_gain": 3})
    run.train()
    data, policy = run.collect(2, deterministic=True), meta_rl.load_policy(run.folder)
    np.testing.assert_allclose([policy(o) for o in data.observations], data.actions, atol=1e-5)
    assert 1 < np.abs(data.actions).max() <= 2


def test_deterministic_tests_take_mean_actions_and_still_adapt(capsys):
    run = Run.create("point", {"algo": "ppo", "n_itr": 1, "max_path_length": 5, "threads": 1})
    run.train()
    tester = run.tester(1, deterministic=True)
    returns, policy = tester.train(), meta_rl.load_policy(run.folder)
    env = copy.deepcopy(run.trainer.env.unwrapped)
    env.set_task(tester.tasks[0])
    observation, total = env.reset()[0], 0
    for _ in range(5):
        observation, reward, *_ = env.step(policy(observation))
        total += reward
    assert returns[0, 0] == pytest.approx(total)
    assert returns[:, 1].mean() > returns[:, 0].mean()
    with pytest.raises(SystemExit):
        main(["test", str(run.folder), "--tasks", "3", "--steps", "1"])
    assert len(read_csv(run.folder / "test" / "adaptation.csv")) == 6


def test_a_linear_baseline_gets_whole_episodes():
    trainer = build(algo="vpg", env="FreePointEnv", baseline="LinearFeatureBaseline")
    assert not trainer.sampler.steps_per_env and not trainer.processor.bootstrap


def test_a_repeated_first_iteration_starts_its_episodes_afresh():
    trainer = build(**ONE)
    workers, before = trainer.make_workers(), copy.deepcopy(trainer.state_dict())
    trainer.iterate(workers)
    trainer.load_state_dict(before)
    trainer.iterate(workers)
    np.testing.assert_array_equal(trainer.policy.params, trained(**ONE | {"n_itr": 1})[0])


def test_the_entropy_bonus_widens_the_policy_by_hand():
    """A Gaussian's entropy has slope 1 in each log σ, and none in the weights."""
    slopes = []
    for bonus in (0, 0.25):
        trainer = build(**ONE, entropy_bonus=bonus)
        samples = trainer.processor.process_samples(trainer.sampler.obtain_samples())
        slopes.append(trainer.algo.meta_gradient(samples)["log_std"])
    np.testing.assert_allclose(slopes[1] - slopes[0], -0.25, atol=1e-5)


@pytest.mark.slow
def test_ppo_learns_to_balance():
    keys = {"meta_batch_size": 8, "steps_per_env": 128, "num_minibatches": 4, "n_itr": 8}
    keys |= {"learning_rate": 3e-3, "critic_minibatches": 4, "max_path_length": 200}
    log = trained(
        algo="ppo", env="CartPole-v1", rollouts_per_meta_task=1, hidden_sizes=[32], **keys
    )[1]
    assert log[-1]["Step_0-AverageReturn"] > 3 * log[0]["Step_0-AverageReturn"]


def test_a_script_in_promps_style_for_plain_ppo():
    env = meta_rl.normalize(meta_rl.envs.HalfCheetahRandDirecEnv())
    policy = meta_rl.GaussianMLPPolicy(
        name="policy", obs_dim=17, action_dim=6, meta_batch_size=2, hidden_sizes=(8,)
    )
    sampler = meta_rl.MAMLSampler(
        env=env, policy=policy, rollouts_per_meta_task=2, meta_batch_size=2, max_path_length=5
    )
    processor = meta_rl.SingleSampleProcessor(meta_rl.LinearFeatureBaseline(), normalize_adv=True)
    algo, rows = meta_rl.PPO(policy=policy, learning_rate=1e-3, clip_eps=0.2, max_epochs=5), []
    meta_rl.Trainer(
        algo=algo, policy=policy, env=env, sampler=sampler, sample_processor=processor, n_itr=2
    ).train(rows.append)
    assert [row["n_timesteps"] for row in rows] == [20, 40]
    assert all(row["LossAfter"] < row["LossBefore"] for row in rows)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"baseline": "MLPBaseline"}, "cannot serve an inner step"),
        ({"steps_per_env": 5}, "steps_per_env does not apply"),
        ({"algo": "ppo", "num_inner_grad_steps": 1}, "num_inner_grad_steps does not apply"),
        ({"algo": "npg", "max_backtracks": 1}, "max_backtracks does not apply"),
        ({"algo": "gail"}, "method=gail"),
        ({"method": "valor"}, "needs algo="),
        ({"method": "valor", "algo": "ppo"}, "tasks of its own"),
        (
            {"algo": "ppo", "env": "FreePointEnv", "steps_per_env": 5, "baseline": "ZeroBaseline"},
            "only a critic can value the rest",
        ),
        (ONE | {"task": 3}, "takes no task"),
        (ONE | {"method": "gail"}, "needs expert=PATH"),
        (ONE | {"expert": "a.npz"}, "expert does not apply"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        build(**keys)

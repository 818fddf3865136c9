"""RL² and VariBAD: trials, the unroll and the losses against plain loops, and whole runs."""

import copy
import itertools
import tracemalloc
from pathlib import Path

import gymnasium
import helpers
import numpy as np
import pytest
import torch
from gymnasium.spaces import MultiDiscrete
from helpers import RL2, TINY, VARIBAD, LineEnv, build, command, stopped, trained

import meta_rl
from meta_rl import Episodes, Run, UserError, load_policy
from meta_rl.rollout.workers.pool import Workers
from meta_rl.sim import batches
from meta_rl.util.formats import read_csv

RAGGED = {"env": "helpers:LineEnv"}  # its episodes often end early
LSTM = RL2 | {"memory": "networks:LSTM"}
BOTH = pytest.mark.parametrize("keys", [RL2, VARIBAD], ids=["rl2", "varibad"])


class TwoDials(LineEnv):
    action_space = MultiDiscrete([2, 3])

    def step(self, action):
        return super().step(np.array([action[0] - 0.4 * action[1]]))


def sampled(**keys):
    """After some training, so that the normalisers and the output layers count."""
    trainer = build(**{"output_gain": 1, "learning_rate": 0.03} | keys)
    trainer.train()
    samples = trainer.processor.process_samples(trainer.sampler.obtain_samples())
    trainer.algo.objective(Workers.holding(samples))
    return trainer, samples


def whole_stage(policy, samples, params=None, items=None):
    method = (meta_rl.VariBAD if isinstance(policy, meta_rl.BeliefPolicy) else meta_rl.RL2)(policy)
    params = policy.params if params is None else params
    items = np.arange(samples.num_items) if items is None else items
    return method.unroll(params, [samples], items, exact=True)[0]


def trials_of(episodes):
    paths, n = episodes.paths(), episodes.trial_episodes
    return [paths[first : first + n] for first in range(0, len(paths), n)]


# Trials


def test_an_early_end_is_followed_at_once_by_an_episode_that_sees_its_own_start():
    trainer = build(**RL2, env="helpers:CountingEnv", env_args={"fall_at": 2})
    seen, act = [], trainer.policy.act
    trainer.policy.act = lambda state, step, noise: (
        seen.append((step.observations[0, 0, 0], step.endings[0, 0] > 0)),
        act(state, step, noise),
    )[1]
    episodes = trainer.sampler.obtain_samples()
    assert seen == [(0, False), (1, False), (0, True), (1, False), (0, True), (1, False)]
    assert episodes.lengths.tolist() == [2] * 36 and (episodes.last_observations == 2).all()
    assert episodes.trials().lengths.tolist() == [6] * 12


@pytest.mark.parametrize(
    "keys",
    [RL2, VARIBAD, LSTM, RL2 | {"env": "GridworldEnv"}, RL2 | {"env": TwoDials}],
    ids=["rl2", "varibad", "lstm", "discrete", "several choices"],
)
def test_the_unroll_equals_a_plain_loop_and_the_first_ratio_is_one(keys):
    trainer, samples = sampled(**RAGGED | keys)
    policy, expected = trainer.policy, []
    assert keys.get("env") == "GridworldEnv" or len(set(samples.trials.lengths)) > 2
    for trial in trials_of(samples.episodes):
        state, feedback = (
            torch.zeros(1, policy.memory.state_size),
            torch.zeros(policy.feedback_size),
        )
        for path in trial:
            for t, observation in enumerate(path["observations"]):
                inputs = policy.normalized(torch.tensor(observation))
                seen = inputs[None, None], feedback[None, None]
                output, state = policy.unroll(policy.params, *seen, state)
                expected.append(output[0, 0])
                step = path["actions"][[t]], [path["env_rewards"][[t]]], [path["dones"][[t]]]
                feedback = policy.feedback(inputs[None], *map(policy.tensor, step))[0]
    stage = whole_stage(policy, samples)
    torch.testing.assert_close(stage.memory[0], torch.stack(expected))
    torch.testing.assert_close(stage.ratio, torch.ones_like(stage.ratio))
    some = np.array([1, 2, 7])
    steps = samples.locate(some)[0][0]
    part = whole_stage(policy, samples, items=some)
    torch.testing.assert_close(part.memory[0], stage.memory[0, steps])


def test_feedback_by_hand():
    policy = build(**RL2, env=TwoDials).policy
    steps = map(policy.tensor, ([[7], [8]], [[1, 0], [0, 2]], [[0.5], [-2]], [[0], [1]]))
    expected = [[7, 0, 1, 1, 0, 0, 0.5, 0], [8, 1, 0, 0, 0, 1, -2, 1]]
    assert policy.feedback(*steps).tolist() == expected
    policy = build(**RL2, normalization_scale=2).policy
    step = map(policy.tensor, ([[7, 8]], [[3, -1]], [[0]], [[0]]))
    assert policy.feedback(*step).tolist() == [[7, 8, 2, -1, 0, 0]]


@BOTH
def test_a_reward_reaches_the_rest_of_its_trial_and_no_other(keys):
    trainer, samples = sampled(**RAGGED | keys)
    before, episodes = whole_stage(trainer.policy, samples).memory[0], samples.episodes
    first, end = samples.trials.row_bounds[4:6]
    episodes.env_rewards[[first, end - 1]] += 1  # the last one is shown to nobody
    samples.targets |= trainer.processor.process_samples(episodes).targets
    after = whole_stage(trainer.policy, samples).memory[0]
    assert np.flatnonzero((before != after).any(1)).tolist() == list(range(first + 1, end))


def test_advantages_run_on_through_a_trial():
    trainer, _ = sampled(**RAGGED | RL2, discount=0.9, gae_lambda=0.7)
    policy, scale = trainer.policy, copy.copy(trainer.processor.scale)
    samples = trainer.processor.process_samples(trainer.sampler.obtain_samples())
    values = scale.mean + scale.std * whole_stage(policy, samples).values[0].numpy()
    expected = np.zeros(len(values))
    for first, end in itertools.pairwise(samples.trials.row_bounds):
        following = advantage = 0
        for t in reversed(range(first, end)):
            advantage = samples.episodes.rewards[t] + 0.9 * following - values[t] + 0.63 * advantage
            expected[t], following = advantage, values[t]
    standard = (expected - expected.mean()) / expected.std()
    np.testing.assert_allclose(samples.targets["advantages"], standard, atol=1e-4)
    scale = trainer.processor.scale
    returns = scale.mean + scale.std * samples.targets["values"]
    np.testing.assert_allclose(returns, expected + values, atol=1e-4)


def test_the_critic_is_told_how_much_of_the_episode_and_of_the_trial_is_past():
    _, samples = sampled(**RL2 | {"trial_episodes": 2, "max_path_length": 2})
    expected = [[0, 0], [0.5, 0.25], [0, 0.5], [0.5, 0.75]]
    assert ((samples.targets["told"] + 2) / 4).tolist() == expected * 12


def test_paths_that_a_user_has_looked_at_are_still_trials():
    episodes = build(**RL2).sampler.obtain_samples()
    assert Episodes.of(dict(episodes)).trials().lengths.tolist() == [18] * 12


# Losses


@BOTH
def test_the_gradient_matches_finite_differences(keys, float64):
    trainer, samples = sampled(**RAGGED | keys, hidden_nonlinearity="tanh", entropy_bonus=0.1)
    objective, params = trainer.algo.objective(Workers.holding(samples)), trainer.policy.params
    gradient = objective.gradient(params)
    for place in trainer.policy.places.values():
        direction = torch.zeros_like(params)
        direction[place] = torch.randn(len(params), generator=torch.manual_seed(0))[place]
        up, down = (objective.evaluate(params + h * direction)[0] for h in (1e-7, -1e-7))
        assert float(gradient @ direction) == pytest.approx((up - down) / 2e-7, rel=1e-4)


def test_every_step_counts_equally_however_long_its_trial():
    trainer, samples = sampled(**RAGGED | RL2, value_weight=0.3)
    stage = whole_stage(trainer.policy, samples)
    errors = stage.values[0].numpy() - samples.targets["values"]
    loss, _ = trainer.algo.objective(Workers.holding(samples)).evaluate(trainer.policy.params)
    assert loss == pytest.approx(0.3 * np.mean(errors**2), abs=1e-5)  # advantages average zero


@pytest.mark.parametrize("decode", ["rewards", "states", "goals"])
def test_varibads_loss_equals_a_double_loop(decode):
    # Trials have 2 to 4 steps, so 12 evenly spaced ones hold each step equally often.
    keys = {"trial_episodes": 2, "max_path_length": 2, "decoded_steps": 12, "decode": decode}
    trainer, samples = sampled(**RAGGED | VARIBAD | keys, belief_kl_weight=0.7)
    policy, episodes, normal = trainer.policy, samples.episodes, torch.distributions.Normal
    stage, total = whole_stage(policy, samples), 0
    states, actions = policy.normalized(stage.batch.observations[0]), stage.batch.actions[0]
    following = [[*path["observations"][1:], path["last_observation"]] for path in episodes.paths()]
    following = policy.normalized(torch.tensor(np.concatenate(following)))
    rewards = policy.reward_normalizer(policy.tensor(episodes.env_rewards))
    weights = policy.params[policy.places["decoder"]]
    for first, end in itertools.pairwise(samples.trials.row_bounds):
        earlier = normal(torch.zeros(2), torch.ones(2))
        for t in range(first, end):
            belief = normal(stage.memory[0, t, :2], stage.memory[0, t, 2:].exp())
            total += 0.7 * torch.distributions.kl_divergence(belief, earlier).sum()
            z, earlier = (
                belief.loc + belief.scale * torch.tensor(samples.targets["noise"][t]),
                belief,
            )
            for j in range(first, end):
                given = [z] if decode == "goals" else [z, states[j], actions[j].clamp(-1, 1)]
                given += [] if decode == "states" else [following[j]]
                wanted = following[j] - states[j] if decode == "states" else rewards[j]
                total += (policy.decoder(weights, torch.cat(given)[None]) - wanted).square().sum()
    assert len(set(samples.trials.lengths)) > 1
    expected = total / samples.trials.lengths.mean() ** 2
    torch.testing.assert_close(trainer.algo.belief_loss(stage)[0], expected.float())


def test_ppo_trains_the_memory_of_rl2_and_not_that_of_varibad():
    def reached(keys, loss):
        trainer, samples = sampled(**keys)
        policy, params = trainer.policy, trainer.policy.params.clone().requires_grad_()
        loss(trainer.algo, whole_stage(policy, samples, params)).backward()
        return {name for name, place in policy.places.items() if params.grad[place].any()}

    def ppo(algo, stage):
        return meta_rl.RL2.outer_loss(algo, [stage])

    assert reached(RL2, ppo) == {"actor", "critic", "memory"}
    assert reached(VARIBAD, ppo) == {"actor", "critic"}
    assert reached(VARIBAD, meta_rl.VariBAD.belief_loss) == {"memory", "belief", "decoder"}


@pytest.mark.slow
@BOTH
def test_an_update_keeps_ten_times_as_much_for_trials_ten_times_as_long(keys):
    def kept(length):
        sizes, few = [], {"meta_batch_size": 2, "rollouts_per_meta_task": 1, "n_itr": 0}
        trainer, samples = sampled(**keys | few, env="SparsePointEnv", max_path_length=length)
        params = trainer.policy.params.clone().requires_grad_()
        tracemalloc.start()  # sees NumPy's arrays, and the hook torch's
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes), lambda _: None
        ):
            trainer.algo.loss([whole_stage(trainer.policy, samples, params)])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return sum(sizes) + peak

    assert 5 < kept(300) / kept(30) < 11


# Whole runs


@pytest.mark.slow
@BOTH
def test_nothing_about_where_it_runs_changes_the_result(keys, monkeypatch):
    monkeypatch.setattr("meta_rl.data.samples.chunk_steps", lambda: 40)
    keys = RAGGED | keys
    params, rows = trained(**keys)
    for change in ({"threads": 2}, {"envs_per_task": 2}):
        other = trained(**keys | change)
        assert np.array_equal(other[0], params) and other[1] == rows
    np.testing.assert_allclose(trained(**keys, num_shards=3)[0], params, atol=2e-4)
    monkeypatch.setattr(batches, "COPIES_BYTES", 1)  # all slots take turns on one copy
    assert np.array_equal(trained(**keys)[0], params)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [RL2, VARIBAD, LSTM], ids=["rl2", "varibad", "lstm"])
def test_it_resumes_exactly(keys):
    (resumed := Run.resume(stopped(Run.create("point", TINY | keys | {"n_itr": 4}), 2))).train()
    (whole := Run.create("point", TINY | keys | {"n_itr": 4})).train()
    assert torch.equal(resumed.trainer.policy.params, whole.trainer.policy.params)


def test_without_tasks_it_is_a_recurrent_ppo():
    run = Run.create("rl2", {"env": "CartPole-v1", "n_itr": 1, "meta_batch_size": 3, "threads": 1})
    run.train()
    (row,) = read_csv(run.folder / "progress.csv")
    assert float(row["AverageTrialReturn"]) == float(row["Step_0-AverageReturn"])
    assert float(row["n_timesteps"]) == pytest.approx(3 * float(row["AverageTrialReturn"]))
    assert run.test(tasks=3).shape == (3, 1)


@pytest.fixture(scope="module")
def bandit(tmp_path_factory):
    keys = {"env_args": {"k": 2}, "trial_episodes": 4, "n_itr": 40, "threads": 1}
    run = Run.create("rl2-bandit", keys, tmp_path_factory.mktemp("bandit") / "run")
    run.train()
    return run


@pytest.mark.slow
def test_it_learns_to_use_its_memory(bandit):
    """Of two arms that pay 1 and 0, one pull shows which is which."""
    tasks = [{"mean": [1.0, 0.0]}, {"mean": [0.0, 1.0]}] * 3
    returns = bandit.test(steps=7, deterministic=True, tasks=tasks)  # twice its trained length
    assert returns[:, 0].mean() == 0.5 and (returns[:, 1:] == 1).all()
    rows = read_csv(bandit.folder / "test" / "adaptation.csv")
    assert {float(row["wrong_task_return"]) for row in rows if row["step"] != "0"} == {0}


def test_the_log_has_the_first_and_the_last_episode():
    episodes = (trainer := build(**RL2, n_itr=1)).sampler.obtain_samples()
    returns = episodes.row_sums(episodes.env_rewards).reshape(-1, 3)
    trainer.train((rows := []).append)
    logged = [rows[0][k] for k in ("Step_0-AverageReturn", "Step_2-AverageReturn")]
    assert logged == pytest.approx(returns.mean(0)[[0, 2]])
    assert rows[0]["AverageTrialReturn"] == pytest.approx(returns.sum(1).mean())


def test_validation_scores_the_whole_trial():
    (run := Run.create("point", TINY | RL2 | {"eval_every": 2, "eval_tasks": 3})).train()
    (row,) = read_csv(run.folder / "validation.csv")
    expected = run.test(tasks=3, split="validation").sum(1).mean()
    assert float(row["trial_return"]) == pytest.approx(expected)


def test_fast_weights_keep_a_belief_in_bounds_over_a_long_trial():
    keys = {"algo": "varibad", "memory": "fast-weights", "max_path_length": 300, "n_itr": 1}
    assert trained(**keys, env="SparsePointEnv")[1][0]["LossBefore"] < 10


def play(agent, env, episodes, horizon):
    """A plain Gymnasium loop over one trial."""
    agent.reset()
    reward, done, played = None, False, []
    for _ in range(episodes):
        played.append(episode := {"observations": [], "actions": [], "rewards": []})
        observation, _ = env.reset()
        for t in range(horizon):
            episode["observations"].append(observation)
            episode["actions"].append(action := agent(observation, reward=reward, done=done))
            observation, reward, terminated, truncated, _ = env.step(action)
            episode["rewards"].append(reward)
            if done := terminated or truncated or t + 1 == horizon:
                break
    return played


@pytest.mark.slow
@pytest.mark.parametrize("keys", [RL2, VARIBAD, LSTM], ids=["rl2", "varibad", "lstm"])
def test_training_a_test_and_an_agent_play_the_same_trial(keys):
    run = Run.create("point", TINY | keys | {"output_gain": 3, "normalization_scale": 0.3}, "run")
    run.train()
    goal, sampler = np.array([1.0, -0.5]), run.trainer.sampler
    sampler.set_tasks([goal] * 4)
    sampler.deterministic = True
    episodes = sampler.obtain_samples()
    expected = episodes.row_sums(episodes.env_rewards)[:3]
    assert np.abs(np.diff(expected)).min() > 1e-4
    np.testing.assert_allclose(run.test(deterministic=True, tasks=[goal])[0], expected, atol=1e-5)

    env, agent = gymnasium.make("meta_rl/MetaPointGoalEnv-v0"), load_policy("run")
    env.unwrapped.set_task(goal)
    for _ in range(2):  # reset leaves nothing of the first trial
        played = play(agent, env, 3, 6)
        np.testing.assert_allclose([sum(each["rewards"]) for each in played], expected, atol=1e-5)
    (third,) = play(agent.adapt(played[:2]), env, 1, 6)
    assert sum(third["rewards"]) == pytest.approx(expected[2], abs=1e-5)


@pytest.mark.slow
def test_it_stands_beside_promp_in_every_report(capsys):
    Run.create("point", TINY, "runs/promp").train()
    (run := Run.create("point", TINY | RL2, "runs/rl2")).train()
    assert command("report", "runs", "--tasks", 3, "--out", "table.csv") == 0
    trials = sorted(row["trial"] for row in read_csv(Path("table.csv")))
    assert trials[0] == "" and float(trials[1]) == pytest.approx(run.test(tasks=3).sum(1).mean())
    assert command("report", "runs/rl2", "--tasks", 3, "--steps", 4, "--out", "longer.csv") == 0
    assert read_csv(Path("longer.csv"))[0]["trial"] == trials[1]
    assert command("plot", "runs", "--adaptation") == 0
    assert command("video", "runs/rl2", "--size", 64, "--out", "trial.gif") == 0
    capsys.readouterr()
    assert command("test", "runs/rl2", "--steps", 4, "--tasks", 2) == 0
    assert "All 5 together earn" in capsys.readouterr().out


# Bad input


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *(
            (RL2 | {key: value}, f"{key} does not apply to algo=rl2")
            for key, value in {
                "inner_lr": 0.1,
                "num_inner_grad_steps": 2,
                "adapt_params": ["*"],
                "first_order": True,
                "outer_critic": True,
                "baseline": "ZeroBaseline",
                "network": "networks:Skip",
                "belief_size": 2,
                "scale_reward": 2,
            }.items()
        ),
        ({"trial_episodes": 2}, "trial_episodes does not apply to algo=promp"),
        (RL2 | {"env": "GridworldEnv", "init_std": 0.3}, "init_std does not apply"),
        (RL2 | {"trial_episodes": 2000}, "trial_episodes=2,000 × .* the limit is 10,000"),
        (RL2 | {"method": "gail"}, "needs algo=vpg"),
    ],
)
def test_a_key_that_cannot_work_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        build(**keys)


def test_a_test_takes_no_keys_of_the_inner_step(bandit, capsys):
    assert command("test", bandit.folder, "--inner-lr", 0.1) == 2
    assert "has no inner_lr" in capsys.readouterr().err
    assert command("test", bandit.folder, "discount=0.5") == 2
    assert "discount could have no effect" in capsys.readouterr().err


def test_an_agent_with_memory_needs_the_reward(bandit):
    agent, observation = load_policy(bandit.folder), np.zeros(1)
    agent(observation)
    with pytest.raises(UserError, match="what its last action earned"):
        agent(observation)
    with pytest.raises(UserError, match="reward=nan"):
        agent(observation, reward=np.nan)
    with pytest.raises(UserError, match="reads the reward"):
        (module := agent.to_torch())(
            torch.zeros(1, 1), torch.zeros(1, module.state_size), torch.zeros(1)
        )
    with pytest.raises(UserError, match="memory"):
        agent.policy.get_action(observation)


def test_parts_that_are_put_together_wrongly_are_refused():
    plain, recurrent = helpers.build(), helpers.build(**RL2)
    with pytest.raises(UserError, match="RL2 needs a RecurrentPolicy"):
        meta_rl.RL2(plain.policy)
    with pytest.raises(UserError, match="VariBAD needs a BeliefPolicy"):
        meta_rl.VariBAD(recurrent.policy)
    with pytest.raises(UserError, match="trial_episodes needs a policy with memory"):
        meta_rl.MAMLSampler(plain.env, plain.policy, 1, trial_episodes=2)
    parts = recurrent.algo, recurrent.env, recurrent.sampler, plain.processor, recurrent.policy
    with pytest.raises(UserError, match="needs a TrialProcessor"):
        meta_rl.Trainer(*parts, n_itr=1)
    parts = recurrent.env, recurrent.sampler, recurrent.processor, recurrent.policy
    for face in (meta_rl.Trainer, meta_rl.Tester):
        with pytest.raises(UserError, match="PPO is for policies without memory"):
            face(meta_rl.PPO(recurrent.policy), *parts, n_itr=1)
    unscaled = meta_rl.RecurrentPolicy(2, plain.env.unwrapped.action_space)
    with pytest.raises(UserError, match="made for the actions"):
        meta_rl.MAMLSampler(plain.env, unscaled, 1)

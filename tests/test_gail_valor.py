"""The two methods that learn from something other than the env's reward."""

import shutil
from pathlib import Path

import gymnasium
import joblib
import numpy as np
import pytest
import torch
from helpers import GAIL, ONE, VALOR, CountingEnv, build, command, timeless, trained

import meta_rl
from meta_rl import Dataset, Run, save_dataset
from meta_rl.core.episodes import Episodes
from meta_rl.core.formats import read_csv
from meta_rl.core.optim import value_and_gradient
from meta_rl.valor import Decoder


class Scrambled(meta_rl.envs.FreePointEnv):
    def transition(self, state, action, task, noise):
        moved, _, over = super().transition(state, action, task, noise)
        return moved, 100 * np.sin(1e4 * moved[:, 1]), over


@pytest.mark.parametrize(
    ("keys", "same"),
    [(GAIL, True), (GAIL | {"algo": "trpo"}, True), (VALOR, True), (VALOR | {"k": 1}, False)],
)
def test_scrambling_the_envs_reward(keys, same):
    (params, log), (other, other_log) = (
        trained(**keys | {"env": env}) for env in ("FreePointEnv", "test_gail_valor:Scrambled")
    )
    assert np.array_equal(params, other) == same
    assert log[-1]["Step_0-AverageReturn"] != other_log[-1]["Step_0-AverageReturn"]


@pytest.mark.parametrize("keys", [GAIL, VALOR | {"k": 1, "baseline": "MLPBaseline"}], ids=str)
def test_every_network_trains_and_resumes_exactly(keys):
    whole, half = (Run.create("ppo", keys | {"n_itr": n}) for n in (4, 2))
    processor = half.trainer.processor
    networks = half.trainer.policy, processor.weights, processor.baseline.weights
    before = [network.params for network in networks]
    whole.train(), half.train()
    assert not any(map(torch.equal, before, (network.params for network in networks)))
    rest = Run.resume(half.folder, {"n_itr": 4})
    rest.train()
    np.testing.assert_equal(*(timeless(run.trainer.state_dict()) for run in (whole, rest)))
    snapshot = joblib.load(rest.folder / "params.pkl")
    assert torch.equal(snapshot["policy"].params, whole.trainer.policy.params)


@pytest.mark.parametrize("keys", [GAIL, VALOR], ids=str)
def test_shards_give_one_shards_update(keys, float64):
    np.testing.assert_allclose(trained(**keys, num_shards=3)[0], trained(**keys)[0], atol=1e-7)


def test_an_expert_may_be_a_run_folder_that_is_later_removed():
    expert = Run.create("ppo", ONE | {"seed": 7})
    expert.train()
    run = Run.create("gail", GAIL | {"expert": expert.folder})
    np.testing.assert_array_equal(run.experiment.expert.actions, expert.collect(10).actions)
    assert torch.equal(run.trainer.policy.params, build(**GAIL).policy.params)  # its own seed
    shutil.rmtree(expert.folder)
    run.train()
    resumed = Run.resume(run.folder, {"n_itr": 3})
    assert torch.equal(resumed.trainer.processor.expert, run.trainer.processor.expert)


def counting_gail(expert_length, **options):
    times = np.arange(48.0) % expert_length
    steps = {"observations": times, "next_observations": times + 1, "actions": 0 * times}
    dataset = Dataset.of(steps | {"rewards": times, "terminals": times == expert_length - 1})
    inner = meta_rl.SampleProcessor(meta_rl.ZeroBaseline(), discount=0.5)
    env = CountingEnv(fall_at=4)
    sampler = meta_rl.MAMLSampler(env, meta_rl.GaussianMLPPolicy(1, 1), 12, 1, 9)
    return meta_rl.GAILProcessor(inner, env, dataset, **options), sampler


@pytest.mark.parametrize(
    ("reward", "formula"),
    [
        ("positive", lambda d: -np.log(1 - d)),
        ("negative", np.log),
        ("logit", lambda d: np.log(d / (1 - d))),
    ],
)
def test_rewards_by_hand_and_a_fall_is_worth_the_ratio_of_falls(reward, formula):
    gail, sampler = counting_gail(2, imitation_reward=reward, state_only=True)
    samples = gail.process_samples(sampler.obtain_samples())
    inputs = gail.discriminator.normalizer(torch.tensor([[1.0], [2], [3], [4]]))
    expert = gail.discriminator.network(gail.weights.params, inputs)[:, 0].sigmoid().numpy()
    # The expert falls twice as often, so there P(expert) = 2/3; and Σ γʲ = 1 from j = 1.
    expected = formula(expert) + np.array([0, 0, 0, formula(2 / 3)])
    np.testing.assert_allclose(samples["rewards"][:4], expected, atol=1e-5)
    assert (samples.episodes.env_rewards == 1).all()


def test_the_discriminator_finds_the_ratio_of_densities():
    options = {"gradient_penalty": 0, "discriminator_learning_rate": 3e-3, "absorbing": False}
    gail, sampler = counting_gail(2, state_only=True, imitation_reward="logit", **options)
    paths = sampler.obtain_samples()
    rewards = np.array([gail.process_samples(paths)["rewards"][:4] for _ in range(60)])
    np.testing.assert_allclose(rewards[30:, :2].mean(0), np.log(2), atol=0.2)
    assert (rewards[-1, 2:] < -3).all()


def test_the_penalised_loss_has_the_gradient_of_its_finite_differences(float64):
    gail, _ = counting_gail(3)
    params, direction = gail.weights.params, torch.randn_like(gail.weights.params)

    def at(params):
        return value_and_gradient(gail.discriminator.loss, params, gail.expert.clone(), 1)

    slope = (at(params + 1e-6 * direction)[0] - at(params - 1e-6 * direction)[0]) / 2e-6
    assert at(params)[1] @ direction.numpy() == pytest.approx(slope, rel=1e-5)


def test_imitating_a_bad_expert_gives_bad_returns():
    """The expert acts at random, so every reward for lasting longer would come from the sign."""
    random = Run.create("ppo", ONE | {"env": "CartPole-v1", "n_itr": 1, "max_path_length": 200})
    random.train()
    save_dataset(random.collect(100), "bad.npz")
    keys = GAIL | {"env": "CartPole-v1", "expert": "bad.npz", "max_path_length": 200, "n_itr": 8}
    keys |= {"meta_batch_size": 16, "steps_per_env": 64, "learning_rate": 0.01, "max_epochs": 5}
    returns = {}
    for absorbing in (True, False):
        log = trained(**keys | {"absorbing": absorbing, "hidden_sizes": [16]})[1]
        returns[absorbing] = np.mean([row["Step_0-AverageReturn"] for row in log[-3:]])
    assert returns[True] < 30 < 40 < returns[False]


def test_the_decoder_is_torchs_bidirectional_lstm_on_state_differences():
    decoder = Decoder(1, 3, 4)
    states = np.column_stack([np.arange(21.0) ** 2 / 100, np.tile([0, 0, 1, 0], (21, 1))])
    path = {"observations": states[:-1], "last_observation": states[-1]}
    episodes = Episodes.of([path | {"actions": np.zeros((20, 1)), "rewards": np.zeros(20)}])
    differences, contexts = decoder.read(episodes)
    np.testing.assert_allclose(differences[0, :, 0], np.diff(states[::2, 0]))
    assert contexts.tolist() == [2]
    lstm = torch.nn.LSTM(1, 3, bidirectional=True, batch_first=True)
    kernel, bias = torch.randn(6, 4), torch.randn(4)
    params = torch.cat([part.flatten() for part in (*lstm.parameters(), kernel, bias)])
    logits = (lstm(torch.tensor(differences).float())[0] @ kernel + bias).mean(1)
    torch.testing.assert_close(decoder(params, differences, 3), logits[:, :3].log_softmax(-1))


def test_each_step_gets_its_episodes_standardised_true_log_probability():
    trainer = build(**VALOR | {"k": 0.5, "env": "CartPole-v1", "max_path_length": 30})
    valor, episodes = trainer.processor, trainer.sampler.obtain_samples()
    differences, contexts = valor.decoder.read(episodes)
    assert contexts.tolist() == trainer.sampler.tasks and len(set(episodes.lengths)) > 1
    log_probs = valor.decoder(valor.weights.params, differences, 2).numpy()
    scores = np.repeat(
        [row[c] for row, c in zip(log_probs, contexts, strict=True)], episodes.lengths
    )
    own = valor.processor.process_samples(episodes)["advantages"]
    expected = (scores - scores.mean()) / scores.std() + 0.5 * own
    np.testing.assert_allclose(valor.process_samples(episodes)["advantages"], expected, atol=1e-4)


def test_the_curriculum_grows_by_half_up_to_the_limit():
    keys = VALOR | {"max_contexts": 12, "n_itr": 6}
    counts = {
        threshold: [
            row["NumContexts"] for row in trained(**keys | {"curriculum_threshold": threshold})[1]
        ]
        for threshold in (0, 1)
    }
    assert counts == {0: [2, 4, 7, 11, 12, 12], 1: [2] * 6}


def test_contexts_look_the_same_one_env_at_a_time():
    env = meta_rl.WithContexts(gymnasium.make("CartPole-v1"), 3)
    env.set_task(2)
    assert env.reset()[0][4:].tolist() == env.step(0)[0][4:].tolist() == [0, 0, 1]
    with pytest.raises(meta_rl.UserError, match="from 0 to 2"):
        env.set_task(3)


def test_valor_learns_and_its_test_draws_the_contexts(capsys):
    keys = {"max_contexts": 4, "n_itr": 25, "meta_batch_size": 48, "max_path_length": 10}
    run = Run.create("valor-point", keys | {"threads": 1, "learning_rate": 3e-3})
    run.train()
    assert float(read_csv(run.folder / "progress.csv")[-1]["DecoderAccuracy"]) > 0.8
    assert command("test", run.folder) == 0
    rows = read_csv(run.folder / "test" / "contexts.csv")
    assert len(rows) == 64 and np.mean([row["context"] == row["guess"] for row in rows]) > 0.8
    assert Path(run.folder, "test", "contexts.png").stat().st_size > 10_000

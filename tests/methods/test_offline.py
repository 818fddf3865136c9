"""The ensemble, the offline actors, the planner, the search, and the run that joins them."""

import itertools
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import GAIL, OFFLINE, command
from hypothesis import given
from hypothesis import strategies as st

import meta_rl
from meta_rl import ARCPlanner, Dataset, Ensemble, OfflineRun, UserError, save_dataset
from meta_rl.experiments.offline import make_datasets
from meta_rl.learn.critic import Transitions
from meta_rl.methods.loop import search
from meta_rl.methods.loop.bodies import fall_rule, normalized_score
from meta_rl.methods.loop.endings import Endings
from meta_rl.methods.loop.evaluation import play, workers_for_episodes
from meta_rl.util.formats import read_csv
from meta_rl.util.seeding import stream

SPACE = Box(-2.0, 2.0, (1,))


class Linear:
    """s′ = s + gain · a + spread · noise, and r = −s² − a². Each member has its own gain."""

    def __init__(self, gains=(1.0, 1.0), spread=0.0):
        self.gains, self.members, self.spread = torch.tensor(gains), len(gains), spread

    def step(self, states, actions, noise):
        gains = self.gains.view(-1, *[1] * (noise.ndim - 1))
        moved = states + gains * actions + self.spread * noise[..., 1:]
        return -(states**2 + actions**2)[..., 0].expand(moved.shape[:-1]), moved


class Regulator:
    """A poor actor, with the optimal Q of that system: V(s) = −φ s², φ the golden ratio."""

    discount, phi = 1.0, (1 + 5**0.5) / 2

    def act(self, states):
        return -0.2 * states

    def value(self, states, actions):
        return -(states**2 + actions**2 + self.phi * (states + actions) ** 2)[:, 0]


def planner(model=None, actor=None, fallen=None, **keys):
    return ARCPlanner(model or Linear(), actor or Regulator(), SPACE, fallen, **keys)


@pytest.mark.parametrize(
    "keys", [{"horizon": 1}, {"horizon": 2}, {"horizon": 2, "prior_type": "random"}]
)
def test_the_planner_approaches_the_optimal_action(keys):
    action = planner(candidates=8000, sigma=0.5, kappa=50, **keys)(np.ones(1))
    assert action == pytest.approx(-1 / Regulator.phi, abs=0.03)


@given(st.floats(-5, 5), st.integers(1, 5))
def test_without_noise_the_planner_is_the_actor(state, horizon):
    action = planner(Linear(spread=1), sigma=1e-7, horizon=horizon)(np.array([state]))
    assert action == pytest.approx(-0.2 * state, abs=1e-5)


def small_models():
    ensemble = Ensemble(2, 1, ensemble_size=4, num_elites=3, model_sizes=[8], model_epochs=1)
    actor = meta_rl.CRR(2, SPACE, q_sizes=[8], actor_sizes=[8], actor_steps=3, discount=0.9)
    for model in (ensemble, actor):
        list(model.train(noisy_system(10)))
    return ensemble, actor


def test_batched_scores_equal_a_plain_loop(float64):
    (ensemble, actor), state = small_models(), torch.tensor([0.1, -0.2])
    arc = planner(
        ensemble, actor, lambda s: s[..., 0] > 0.3, horizon=4, particles=2, beta_pessimism=0.7
    )
    plans, noise = torch.randn(5, 4, 1), torch.randn(3, 3, 2, 3)
    expected, falls = torch.zeros(3, 2, 5), 0
    for member, particle, candidate in itertools.product(range(3), range(2), range(5)):
        now, total = state, 0
        for h, action in enumerate(plans[candidate]):
            if h == 3:
                total += 0.9**h * actor.value(now[None], action[None])[0]
                break
            mean, log_var = ensemble.gaussian(
                ensemble.elites[member], torch.cat([now, action])[None]
            )
            drawn = (mean + log_var.exp().sqrt() * noise[h, member, particle])[0].numpy()
            reward, *change = drawn * ensemble.targets.std + ensemble.targets.mean
            now, total = now + torch.tensor(change), total + 0.9**h * reward
            if now[0] > 0.3:
                falls += 1
                break
        expected[member, particle, candidate] = total
    returns = arc.returns(state, plans, noise)
    torch.testing.assert_close(returns, expected)
    assert 0 < falls < 30
    means = expected.numpy().mean(1)
    np.testing.assert_allclose(arc.score(returns), means.mean(0) - 0.7 * means.std(0))


def test_pessimism_grows_with_disagreement_and_ignores_noise():
    def penalty(model):
        noise = torch.tensor([1.0, -1.0]).view(1, 1, 2, 1).expand(1, 2, 2, 2)
        arc = planner(model, horizon=2, particles=2)
        returns = arc.returns(torch.ones(1), torch.ones(1, 2, 1), noise)
        return float(returns.mean() - arc.score(returns))

    agreed, apart, far = (penalty(Linear((1 - gap, 1 + gap))) for gap in (0.0, 0.1, 0.3))
    assert agreed == 0 < apart < far
    assert penalty(Linear(spread=0.5)) == pytest.approx(0, abs=1e-5)


def test_nothing_accrues_after_a_predicted_fall():
    plans = torch.tensor([[1.0, 0.5, -2, 1], [1.0, 0.5, np.nan, np.nan], [0, 0, 0, 0]])[..., None]
    arc = planner(fallen=lambda states: states[..., 0] > 2.2, horizon=4)
    returns = arc.returns(torch.ones(1), plans, torch.zeros(3, 2, 1, 2))[0, 0]
    # The step that falls is paid; and climbing back does not undo it.
    assert returns.tolist() == pytest.approx([-2 - 4.25, -2 - 4.25, -4 - Regulator.phi])


def test_smoothing_follows_the_last_plan_by_one_step_until_reset():
    arc, state = planner(beta=0.5, sigma=0, horizon=3), np.ones(1)
    first = arc(state)
    assert arc.plan[:, 0].tolist() == pytest.approx([-0.2, -0.16, -0.128])
    arc(0 * state)
    assert arc.plan[:, 0].tolist() == pytest.approx([-0.08, -0.064, -0.064])
    arc.reset()
    assert arc(state) == first


def test_each_action_is_clipped_to_its_own_bounds():
    space = Box(np.float32([-1, 0]), np.float32([1, 0.1]))
    arc = ARCPlanner(Linear(), Regulator(), space, horizon=1, sigma=0)
    assert arc(np.array([-3.0, -3.0])).tolist() == pytest.approx([0.6, 0.1])


@pytest.mark.parametrize("env_id", ["Hopper-v5", "Walker2d-v5", "Ant-v5"])
def test_fall_rules_agree_with_gymnasium(env_id):
    env, seen = gymnasium.make(env_id), []
    env.action_space.seed(0), env.reset(seed=0)
    for _ in range(400):
        observation, _, terminated, *_ = env.step(env.action_space.sample())
        seen.append(terminated)
        assert bool(fall_rule(env_id)(torch.tensor(observation))) == terminated
        if terminated:
            env.reset()
    assert any(seen) and fall_rule(env_id)(torch.full((30,), np.nan))


def test_scores_are_on_d4rls_scale():
    assert normalized_score("Hopper-v5", 3234.3) == pytest.approx(100)
    assert normalized_score("HalfCheetah-v4", -280.178953) == 0
    assert normalized_score("Swimmer-v5", 1) is None


def noisy_system(episodes):
    """s′ = 0.9 s + [0.3, −0.1] a + [0.02, 0.1] ε and r = s₀ − a, in episodes of 20 steps."""
    rng, n = stream(0), 20 * episodes
    states, actions = rng.normal(size=(n, 2)), rng.uniform(-2, 2, (n, 1))
    after = 0.9 * states + [0.3, -0.1] * actions + [0.02, 0.1] * rng.normal(size=(n, 2))
    steps = {"observations": states, "actions": actions, "next_observations": after}
    ends = {"terminals": np.zeros(n), "timeouts": np.arange(n) % 20 == 19}
    return Dataset.of(steps | ends | {"rewards": states[:, 0] - actions[:, 0]})


def test_the_ensemble_recovers_a_known_system_and_its_noise():
    keys = {"model_sizes": [16], "model_learning_rate": 0.02, "model_epochs": 100, "patience": 100}
    ensemble = Ensemble(2, 1, ensemble_size=3, num_elites=2, **keys)
    list(ensemble.train(noisy_system(250)))
    state, action = torch.tensor([1.0, -0.5]).expand(2, 1, 2), torch.ones(2, 1, 1)
    rewards, states = ensemble.step(state, action, torch.randn(2, 4000, 3))
    np.testing.assert_allclose(rewards.mean(1), 0, atol=0.05)
    np.testing.assert_allclose(states.mean(1), [[1.2, -0.55]] * 2, atol=0.02)
    np.testing.assert_allclose(states.std(1), [[0.02, 0.1]] * 2, rtol=0.2)


def test_early_stopping_keeps_each_members_best_weights_and_holds_out_whole_episodes():
    keys = {"model_sizes": [32], "model_learning_rate": 0.1, "model_epochs": 300, "patience": 3}
    ensemble, data = Ensemble(2, 1, ensemble_size=3, num_elites=2, **keys), noisy_system(5)
    history = [row["holdout error"] for row in ensemble.train(data)]
    training, held = ensemble.split(data)
    assert len(held) == 20 and not set(training // 20) & set(held // 20)
    errors = ensemble.squared_errors(ensemble.params, data, held)
    assert len(history) < 300 and errors.mean() <= min(history) < history[-1]
    assert torch.equal(ensemble.elites, ensemble.params[errors.argsort()[:2]])


def test_a_fall_with_no_known_successor_teaches_the_critic_but_not_the_model():
    times = np.arange(40.0) % 2
    steps = {"observations": times, "actions": 0 * times, "rewards": 1 + times, "terminals": times}
    data = Dataset.of(steps | {"timeouts": np.zeros(40)})
    assert sorted(np.concatenate(Ensemble(1, 1).split(data))) == list(range(0, 40, 2))
    keys = {"q_sizes": [16], "actor_sizes": [8], "q_learning_rate": 0.01, "target_rate": 0.2}
    crr = meta_rl.CRR(
        1, SPACE, discount=0.5, actor_steps=400, actor_learning_rate=0.03, batch_size=32, **keys
    )
    list(crr.train(data))
    values = crr.value(torch.tensor([[0.0], [1.0]]), torch.zeros(2, 1))
    np.testing.assert_allclose(values, [1 + 0.5 * 2, 2], atol=0.05)


FREE = {"actor_steps": 300, "vae_steps": 500, "vae_kl_weight": 0.05, "vae_sizes": [16]}


@pytest.mark.parametrize(
    ("kind", "keys", "low", "high"),
    [
        ("BehaviourCloning", {"cloning_steps": 300}, -0.15, 0.15),
        ("CRR", {"actor_steps": 400, "temperature": 0.3}, 0.5, 1),
        ("CRR", {"actor_steps": 400, "crr_weights": "binary"}, 0.4, 1),
        (
            "PLAS",
            FREE | {"latent_penalty": 0},
            0.6,
            1.3,
        ),
        ("PLAS", FREE | {"latent_penalty": 30}, -0.2, 0.2),
    ],
)
@pytest.mark.slow
def test_actors_prefer_the_better_of_the_actions_seen(kind, keys, low, high):
    """The reward is the action. The data has them in ±1, though the env would take ±2."""
    actions, zeros = stream(0).uniform(-1, 1, 500), np.zeros(500)
    steps = {"observations": zeros, "actions": actions, "rewards": actions, "terminals": zeros + 1}
    keys = keys | ({} if kind == "BehaviourCloning" else {"q_sizes": [16], "discount": 0.5})
    actor = getattr(meta_rl, kind)(
        1, SPACE, actor_sizes=[8], actor_learning_rate=0.01, batch_size=64, **keys
    )
    list(actor.train(Dataset.of(steps | {"timeouts": zeros})))
    assert low < float(actor.act(torch.zeros(1, 1))) < high


def test_crrs_weights_by_hand():
    crr = meta_rl.CRR(1, SPACE, temperature=0.25)
    crr.q = lambda params, states, actions: (states * actions)[:, 0]
    states = torch.tensor([[1.0], [-1], [9]])
    batch = Transitions(states, torch.full((3, 1), 0.5), None, None, None)
    policy = meta_rl.Gaussian(torch.zeros(3, 1), torch.tensor([-30.0]))
    np.testing.assert_allclose(crr.preference(batch, policy), [np.e**2, np.e**-2, 20], rtol=1e-5)


@pytest.mark.parametrize(("kind", "expected"), [("CRR", 2), ("PLAS", 0.75 * 2 + 0.25 * 10)])
def test_the_twin_critics_target_by_hand(kind, expected):
    actor = getattr(meta_rl, kind)(1, SPACE)
    twins = torch.tensor([[10.0], [2.0]])
    actor.q = lambda params, states, actions: twins + 0 * (params.sum() + actions.sum(-1))
    actor.preference = lambda batch, policy: 1
    seen = []
    actor.update_critics = lambda batch, next_values: seen.append(next_values.item())
    actor.update(Transitions(*torch.zeros(5, 1, 1)))
    assert seen == [expected]


@given(st.lists(st.integers(), min_size=1, max_size=48, unique=True), st.integers(1, 3))
def test_successive_halving_finds_the_best_at_the_cost_it_states(settings, first):
    played = set()

    def returns(setting, count):
        played.update((setting, episode) for episode in range(count))
        return [settings.index(setting) % 7 + settings.index(setting) / 100] * count

    best = max(settings, key=lambda s: (settings.index(s) % 7, settings.index(s)))
    assert search.best(settings, returns, first) == best
    assert len(played) == search.episodes_needed(len(settings), first)


DATA = Path(GAIL["expert"])
PLAS = {"offline_algo": "PLAS", "vae_steps": 5, "vae_sizes": [4]}
WORDS = [f"{key}={value}" for key, value in OFFLINE.items()]


def outcome(**keys):
    results = OfflineRun.create(DATA, OFFLINE | keys).train()
    return [results[f"{name}_returns"] for name in ("cloning", "actor", "planner")]


def test_the_number_of_threads_changes_no_result():
    assert outcome(threads=2) == outcome()


def test_the_command_searches_then_scores_on_fresh_episodes(capsys):
    grid = ["sigma=0,0.05", "prior_type=actor,random", "search_episodes=2"]
    assert command("offline", DATA, *WORDS, *grid, "--out", "run") == 0
    shown = capsys.readouterr()
    assert shown.out.startswith("4 planner settings: 14 episodes") and "chosen online" in shown.out
    results, rows = (
        json.loads(Path("run/results.json").read_text()),
        read_csv(Path("run/progress.csv")),
    )
    assert results["dataset_return"] == pytest.approx(np.load(DATA)["rewards"].sum() / 8)
    assert results["planner_return"] == np.mean(results["planner_returns"])
    assert sorted(int(row["Episodes"]) for row in rows) == [2, 2, 2, 4]
    (fresh,) = (row for row in rows if row["EpisodeSet"] == "fresh")
    assert float(fresh["AverageMPCEvaluation"]) == pytest.approx(results["planner_return"])
    assert float(fresh["MaxActorEvaluation"]) == max(results["actor_returns"])
    assert float(fresh["Sigma"]) == results["planner_settings"]["sigma"]
    assert list(fresh)[:5] == ["Horizon", "Kappa", "Sigma", "Beta", "BetaPessimism"]


@pytest.mark.slow
def test_planner_and_actor_meet_the_same_episodes_of_our_own_datasets():
    make_datasets("Pendulum-v1", Path("data"), rows=1000, ppo_steps=5, threads=1)
    keys = OFFLINE | {"env": "Pendulum-v1", "sigma": 0, "eval_episodes": 3}
    results = OfflineRun.create("data/pendulum-medium.npz", keys).train()
    assert results["planner_returns"] == pytest.approx(results["actor_returns"])
    assert len(set(results["actor_returns"])) == 3
    assert len(meta_rl.load_dataset("data/pendulum-mixed.npz").returns) == 50


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["actor", "cloning", "search", "evaluation"])
def test_an_interrupted_run_ends_like_an_unbroken_one(stop):
    keys = OFFLINE | {"kappa": [1, 9, 90]}
    whole = OfflineRun.create(DATA, keys, "whole").train()

    def interrupt(stage, figures):
        if stage == stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        OfflineRun.create(DATA, keys, "broken").train(interrupt)
    assert "dynamics" not in OfflineRun.resume("broken").untrained
    assert command("resume", "broken") == 0
    assert json.loads(Path("broken/results.json").read_text()) == json.loads(json.dumps(whole))
    assert Path("broken/progress.csv").read_text() == Path("whole/progress.csv").read_text()


def test_new_planner_settings_reuse_the_models_and_other_data_never_does(monkeypatch, capsys):
    expected = outcome(horizon=2)[2]
    assert command("offline", DATA, *WORDS, "--out", "run") == 0
    for kind in (Ensemble, meta_rl.CRR, meta_rl.BehaviourCloning):
        monkeypatch.setattr(kind, "train", None)
    assert command("resume", "run", "sigma=0.01") == 0
    assert command("offline", DATA, *WORDS, "horizon=2", "--out", "run") == 0
    assert json.loads(Path("run/results.json").read_text())["planner_returns"] == expected
    assert len(read_csv(Path("run/progress.csv"))) == 3
    assert outcome(horizon=2, models="run")[2] == expected
    other, before = DATA.with_name("point-novice.npz"), Path("run/params.json").read_text()
    for words, message in [
        (["offline", other, *WORDS, "--out", "run"], "another dataset"),
        (["offline", other, *WORDS, "models=run"], "another dataset"),
        (["resume", "run", f"dataset={other}"], "another dataset"),
        (["offline", DATA, "env=MetaPointEnv", *WORDS[1:], "models=run"], "another env"),
        (["offline", DATA, *WORDS, "discount=0.5", "--out", "run"], "another discount"),
        (["resume", "run", "seed=2"], "cannot change"),
        (["test", "run"], "an offline run"),
        (["train", "paper/loop"], "meta-rl offline"),
    ]:
        assert command(*words) == 2
        assert message in capsys.readouterr().err
    assert Path("run/params.json").read_text() == before


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": "Hopper-v5"}, "observations have size 2, but those of HopperV5 have size 11"),
        ({"env": "CartPole-v1"}, "continuous actions with finite bounds"),
        ({"sigma": [0.1, -1]}, "sigma=-1"),
        ({"sigma": list(range(200)), "kappa": list(range(200))}, "40,000 planner settings"),
        ({"candidates": 8000, "particles": 8000}, "above the limit"),
        ({"num_elites": 8}, "more than ensemble_size"),
        ({"vae_steps": 1}, "does not apply"),
        ({"sigmaa": 1}, "did you mean 'sigma'"),
        ({"models": "nowhere"}, "no trained offline models"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(keys, message):
    with pytest.raises(UserError, match=message):
        OfflineRun.create(DATA, OFFLINE | keys, "run")
    assert not Path("run").exists()


def test_retrained_models_are_scored_afresh():
    other = DATA.with_name("point-novice.npz")
    OfflineRun.create(DATA, OFFLINE, "run").train()
    for stage in Path("run").glob("*.pt"):
        stage.unlink()
    again = OfflineRun.create(other, OFFLINE, "run").train()
    assert again == OfflineRun.create(other, OFFLINE).train()


def test_one_episode_is_too_small_to_split():
    save_dataset(Dataset.of({key: value[:6] for key, value in np.load(DATA).items()}), "one.npz")
    with pytest.raises(UserError, match="too small to split"):
        OfflineRun.create("one.npz", OFFLINE)


@pytest.mark.parametrize(("base", "size"), [("loop", 1), ("loop-plas", 1), ("loop-grid", 864)])
def test_the_published_settings_build(base, size):
    run = OfflineRun.create(DATA, {"base": f"paper/{base}", "env": "FreePointEnv"})
    assert len(run.experiment.grid) == size and run.settings["model_sizes"] == (200,) * 4


def cliff(ends, with_next=True, episodes=150):
    """s′ = s + a, for up to 10 steps or until `ends(s′, a, rng)`."""
    rng, rows = stream(0), []
    for _ in range(episodes):
        state = rng.uniform(-1, 1, 2)
        for t in range(10):
            action = rng.uniform(-0.1, 0.1, 2)
            fell = ends(state + action, action, rng)
            rows.append((state, action, 1.0, state + action, fell, t == 9 and not fell))
            state = state + action
            if fell:
                break
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    arrays = dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))
    return Dataset.of({k: v for k, v in arrays.items() if with_next or k != "next_observations"})


def beyond_the_edge(state, action, rng):
    return state[0] > 0.8


@pytest.mark.parametrize(
    ("ends", "with_next", "chances"),
    [
        (beyond_the_edge, True, [0, 0, 1]),
        (beyond_the_edge, False, [0, 0, 1]),
        (lambda state, action, rng: action[1] > 0.06, True, [0, 1, 0]),
        (lambda state, action, rng: rng.random() < 0.1, True, [0.1] * 3),
    ],
)
def test_endings_are_learned_from_the_data(ends, with_next, chances):
    model = Endings(2, 2, steps=100)
    list(model.train(cliff(ends, with_next, 150 if 1 in chances else 400)))
    states = torch.tensor([[0.5, 0], [0, 0], [0.9, 0]])
    actions = torch.tensor([[0, 0], [0, 0.09], [0.05, 0]])
    found = model.chances(states, actions, states + actions)
    assert found == pytest.approx(chances, abs=0.05, rel=0.2)


def test_each_imagined_reward_counts_by_the_chance_of_getting_there():
    coin = Endings(1, 1, steps=1)
    coin.params = 0 * coin.params
    returns = planner(fallen=coin, horizon=3).returns(
        torch.ones(1), torch.zeros(1, 3, 1), torch.zeros(2, 2, 1, 2)
    )
    assert returns[0, 0].item() == pytest.approx(-1 - 1 / 2 - (1 + Regulator.phi) / 4)


@pytest.mark.slow
def test_a_run_on_an_env_without_a_rule_plans_with_the_endings_that_it_learned():
    save_dataset(cliff(beyond_the_edge), "cliff.npz")
    OfflineRun.create("cliff.npz", OFFLINE | {"ending_steps": 200}, "run").train()
    run, states = OfflineRun.resume("run"), torch.tensor([[0.0, 0], [1, 0]])
    assert not run.untrained and not run.experiment.notices
    chances = run.controller({}).fallen.chances(states, 0 * states, states)
    assert chances == pytest.approx([0, 1], abs=0.05, rel=0.2)
    blind = OfflineRun.create("cliff.npz", OFFLINE | {"ending_steps": 0, "models": "run"})
    assert blind.experiment.fallen is None and "no endings" in blind.experiment.notices[0]


@pytest.mark.slow
def test_models_that_took_time_limits_for_falls_still_open_and_say_so():
    data, keys = dict(np.load(DATA)), OFFLINE | {"max_path_length": 6, "ending_steps": 0}
    data["terminals"] = data.pop("timeouts")
    np.savez("data.npz", **data, timeouts=0 * data["terminals"])
    before = OfflineRun.create("data.npz", keys, "run").train()
    np.savez("data.npz", **data)
    run = OfflineRun.resume("run")
    assert "time limits read as falls" in run.experiment.notices[-1]
    assert not run.untrained and run.train() == before


class Lottery(gymnasium.Env):
    """It pays what it drew at the start, whatever is done."""

    observation_space = action_space = Box(-9.0, 9.0, (2,))

    def __init__(self, prizes=None):
        self.prizes = prizes or {1: 1.0}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize = self.prizes[1] * self.np_random.random()
        return np.zeros(2), {}

    def step(self, action):
        return np.zeros(2), self.prize, False, False, {}


@pytest.mark.slow
def test_every_seed_is_scored_on_the_episodes_of_test_seed():
    first, second = (outcome(env=Lottery, seed=seed) for seed in (1, 2))
    assert first == second != outcome(env=Lottery, test_seed=2)


@pytest.mark.slow
def test_env_args_that_json_lacks_find_their_models_again():
    keys = OFFLINE | {"env": Lottery, "env_args": {"prizes": {1: 2.0, "others": (0, 0)}}}
    results = OfflineRun.create(DATA, keys, "run").train()
    for run in OfflineRun.resume("run"), OfflineRun.create(DATA, keys, "run"):
        assert not run.untrained and run.train() == results


class Fragile(gymnasium.Wrapper):
    """Every step costs 1, and a full push blows it up."""

    def step(self, action):
        self.unwrapped.data.qfrc_applied[0] = 1e15 * (action[0] == 3)
        return self.env.step(action)[0], -1.0, False, False, {}


def test_blowing_up_earns_no_more_than_playing_on():
    env = meta_rl.make_env("InvertedPendulum-v5", wrappers=[Fragile])
    assert play(
        workers_for_episodes(), env, lambda rng: lambda state: np.array([3.0]), (0, "fresh"), [0], 5
    ) == [-5]

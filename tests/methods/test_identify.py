"""`identify`: its estimators by hand, what its policy can see, and what a test says of it."""

import json
from pathlib import Path

import gymnasium
import joblib
import numpy as np
import pytest
import scipy.linalg
import torch
from gymnasium.spaces import Box
from helpers import IDENTIFY, PEARL, RL2, TINY, VARIBAD, build, command, stopped, timeless, trained
from hypothesis import given
from hypothesis import strategies as st

import meta_rl
from meta_rl import Run, UserError, load_policy
from meta_rl.data.estimates import Estimates
from meta_rl.data.tasks import number_names, task_numbers
from meta_rl.learn.optim import Weights, value_and_gradient
from meta_rl.methods.identify import windows
from meta_rl.methods.identify.estimators import FromDynamics, FromTask, Steps
from meta_rl.methods.identify.policy import raw_steps
from meta_rl.methods.identify.windows import WINDOW, draw_windows
from meta_rl.sim.shown import TaskReader, entry_names
from meta_rl.util.formats import read_csv


class Slider(meta_rl.TaskFamily):
    """Go right with a motor of hidden sign. The other entries do nothing, and one never varies."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = Box(-1.0, 1.0, (1,), np.float64)
    horizon = 10

    def sample_tasks(self, n):
        signs, idle = np.random.choice([-1e-3, 1e-3], n), np.random.uniform(0, 1e3, n)
        return [{"gear": s, "=idle": i, "fixed": 7.0} for s, i in zip(signs, idle, strict=True)]

    def start(self, rng, n):
        return rng.uniform(-1, 1, (n, 1))

    def transition(self, state, action, task, noise):
        move = 1e3 * task["gear"][:, None] * action
        return state + move, move[:, 0], np.zeros(len(state), bool)


class Mislabelled(Slider):
    def task_code(self, task):
        return task | {"gear": np.sin(task["=idle"]), "=idle": -task["=idle"]}


class Unpaid(Slider):
    def transition(self, state, action, task, noise):
        moved, _, over = super().transition(state, action, task, noise)
        return moved, np.sin(1e3 * moved[:, 0]), over


class Unlabelled(Slider):
    def task_code(self, task):
        return "no numbers"


class Cued(gymnasium.Env):
    """Only the first observation shows the sign that is paid."""

    observation_space = action_space = Slider.action_space
    task = 1.0

    def sample_tasks(self, n):
        return list(np.random.choice([-1.0, 1.0], n))

    def set_task(self, task):
        self.task = task

    def reset(self, seed=None, options=None):
        return np.array([self.task]), {}

    def step(self, action):
        return np.zeros(1), self.task * action[0], False, False, {}


class Coded(meta_rl.envs.HalfCheetahRandVelEnv):
    def task_code(self, task):
        return np.array([[task, 2 * task]])


SLIDER = IDENTIFY | {"env": "test_identify:Slider"}
DYNAMICS = SLIDER | {"identify_from": "dynamics", "belief_size": 2}
GEARS = [1e-3, -1e-3] * 3
LEARNS = {"env": "test_identify:Slider", "sees_reward": False, "n_itr": 15, "threads": 1}
LEARNS |= {"hidden_sizes": [16], "estimator_sizes": [32], "critic_sizes": [8], "critic_epochs": 1}
LEARNS |= {"learning_rate": 0.01, "estimator_learning_rate": 0.01, "num_minibatches": 2}


def random_steps(*shape):
    seen = (torch.rand(*shape, 4) > 0.3).double()
    return Steps(torch.randn(*shape, 5), seen * torch.randn(*shape, 4), seen)


@pytest.mark.parametrize("kept", [1, 0.7])
def test_the_estimate_of_the_task_and_its_loss_by_hand(kept, float64):
    estimator = FromTask(5, 4, [6], 3, 1 - kept)
    params = estimator.network.initial(np.random.default_rng(0))
    steps, labels = random_steps(2, 2, 3), torch.randn(2, 2, 3, 3)
    for trial in range(2):
        precision, weighted, errors = 0.0, 0.0, []
        parts = (part[trial].flatten(0, 1) for part in (*steps, labels))
        for cause, outcome, seen, label in zip(*parts, strict=True):
            out = estimator.network(params, torch.cat([cause, outcome, seen[:1]])[None])[0]
            p = torch.log(1 + torch.exp(out[3:] - 1)) + 0.02
            precision, weighted = kept * precision + p, kept * weighted + p * out[:3]
            errors.append((weighted / (1 + precision) - label).square().mean())
        found = estimator.errors(params, steps, labels)[trial]
        torch.testing.assert_close(found, torch.stack(errors).mean())


def test_the_estimate_from_dynamics_is_a_ridge_regression_that_predicts_other_steps(float64):
    estimator = FromDynamics(5, 4, [6], 3)
    params, steps = estimator.network.initial(np.random.default_rng(0)), random_steps(1, 2, 3)
    terms = estimator.network(params, steps.causes[0]).view(2, 3, 4, 4).numpy()
    seen, errors = steps.seen[0].numpy() > 0, []
    features, wanted = terms[:, :, 1:].swapaxes(2, 3), steps.outcomes[0].numpy() - terms[:, :, 0]
    for own, t in np.ndindex(2, 3):
        rows, known = (part[own, : t + 1][seen[own, : t + 1]] for part in (features, wanted))
        z = np.linalg.lstsq(np.vstack([rows, np.eye(3)]), [*known, 0, 0, 0])[0]
        sums = estimator.evidence(params, Steps(*(part[0, own, : t + 1] for part in steps))).sum(0)
        np.testing.assert_allclose(estimator.estimate(sums), z, atol=1e-3)
        errors.append(seen[1 - own, t] * (features[1 - own, t] @ z - wanted[1 - own, t]) ** 2)
    assert estimator.errors(params, steps, None).item() == pytest.approx(np.mean(errors), rel=1e-3)


@given(st.integers(1, 500), st.integers(0, 99))
def test_one_window_runs_on_and_the_other_covers_its_trial(length, seed):
    close, spread = draw_windows(np.random.default_rng(seed), length, 5).swapaxes(0, 1)
    assert (np.diff(close) % length == 1 % length).all() and close.max() < length
    assert (np.abs(np.sort(spread) - np.arange(WINDOW) * length / WINDOW) <= length / 8 + 1).all()
    assert spread.max() < length and (length < WINDOW or (np.diff(close) == 1).all())


@pytest.mark.parametrize(
    "keys", [SLIDER, DYNAMICS, IDENTIFY | {"env": "GridworldEnv"}, IDENTIFY], ids=str
)
def test_learning_sees_the_estimates_and_the_policy_that_acted(keys, float64):
    (trainer := build(**keys)).train()
    policy, episodes = trainer.policy, trainer.sampler.obtain_samples()
    params = policy.params[policy.places["estimator"]]
    evidence = policy.estimator.evidence(
        params, policy.steps(*map(policy.tensor, raw_steps(episodes).values()))
    )
    for trial in np.split(np.arange(len(evidence)), episodes.trials().row_bounds[1:-1]):
        z = policy.estimator.estimate(evidence[trial].cumsum(0) - evidence[trial])
        np.testing.assert_allclose(episodes.agent_infos["estimate"][trial], z, atol=1e-7)
    assert np.ptp(episodes.agent_infos["estimate"]) > 0.01
    samples = trainer.processor.samples_type(episodes)
    trainer.algo.processor.process(meta_rl.Workers([meta_rl.Shard(trainer.sampler, [samples])]))
    (stage,) = trainer.algo.unroll(trainer.algo.meta_params, [samples], np.arange(50), True)
    np.testing.assert_allclose(stage.ratio, 1, atol=1e-7)


def test_earlier_windows_are_a_fair_sample_and_keep_their_own_labels():
    keys = {"n_itr": 4, "meta_batch_size": 20, "estimator_minibatches": 20}
    trainer, batches = build(**SLIDER | keys), []
    for _ in trainer.iterations():
        batches.append([task["=idle"] for task in trainer.sampler.tasks])
    kept = trainer.algo.earlier
    idle, gear = np.moveaxis(kept["labels"], -1, 0)
    assert [np.isin(idle, b).mean() for b in batches] == pytest.approx([0.25] * 4, abs=0.07)
    moves = 1e3 * gear * kept["actions"][..., 0].clip(-1, 1)
    np.testing.assert_allclose((kept["following"] - kept["observations"])[..., 0], moves, atol=1e-5)


def test_noise_of_its_spread_reaches_the_causes_that_are_learned_from_and_nothing_else():
    (trainer := build(**SLIDER)).train()
    worker = meta_rl.Shard(trainer.sampler)
    worker.sample(trainer.processor.samples_type)
    found = []
    for estimator_noise in 0, 0.4:
        windows.prepare(worker, {}, trainer.policy, windows.Plan(1, 1, 20, 1, estimator_noise))
        found.append(worker.kept(windows.Windows).steps)
    clean, noisy = found
    assert (noisy.causes - clean.causes).std().item() == pytest.approx(0.4, rel=0.05)
    assert torch.equal(noisy.outcomes, clean.outcomes)


def test_learning_in_the_whitening_basis_equals_learning_on_whitened_inputs():
    rng, estimator = np.random.default_rng(0), FromTask(1, 1, (4,), 1)
    x = torch.tensor(rng.normal(size=(50, 1)) + 0.1 * rng.normal(size=(50, 3)))
    products = x.T @ x / len(x)
    matrix = torch.tensor(np.linalg.inv(scipy.linalg.sqrtm(products.numpy() + 0.01 * np.eye(3))))
    basis, start = estimator.whitening(products), estimator.network.initial(rng).double()

    def fitted(inputs, params, *basis):
        def loss(params):
            return (estimator.network(params, inputs) - x[:, :1] + x[:, 1:2]).square().sum()

        weights = Weights(params, 0.01)
        weights.fit(range(5), lambda params, _: (1, *value_and_gradient(loss, params)), *basis)
        return estimator.network(weights.params, inputs)

    torch.testing.assert_close(fitted(x, basis(start), basis), fitted(x @ matrix, start))


def test_a_run_resumes_with_other_sizes():
    Run.create("identify", TINY | SLIDER, "run").train()
    settings = Path("run/params.json")
    edits = {"estimator_minibatches": 5, "meta_batch_size": 7, "n_itr": 4}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | edits))
    (run := Run.resume("run")).train()
    assert run.trainer.algo.earlier["labels"].shape == (
        7 * TINY["rollouts_per_meta_task"],
        5,
        2,
        WINDOW,
        2,
    )


def actions_on(env, trainer):
    env = meta_rl.normalize(env, normalization_scale=trainer.env.normalization_scale)
    sampler = meta_rl.MAMLSampler(env, trainer.policy, 1, 4, trial_episodes=3)
    sampler.seed = 0
    return sampler.obtain_samples().actions


def test_scrambled_labels_change_training_and_no_action_of_a_test():
    (run := Run.create("identify", TINY | SLIDER)).train()
    other = {"env": "test_identify:Mislabelled"}
    np.testing.assert_array_equal(run.test(tasks=5), Run.open(run.folder, other).test(tasks=5))
    np.testing.assert_array_equal(*(actions_on(e, run.trainer) for e in (Slider(), Mislabelled())))
    assert not np.array_equal(trained(**SLIDER)[0], trained(**SLIDER | other)[0])
    np.testing.assert_equal(trained(**DYNAMICS), trained(**DYNAMICS | other))


@pytest.mark.parametrize("sees_reward", [True, False])
@pytest.mark.parametrize("keys", [SLIDER, DYNAMICS, RL2, VARIBAD, PEARL], ids=str)
def test_the_reward_reaches_the_actions_only_if_the_policy_sees_it(keys, sees_reward):
    (trainer := build(**keys | {"env": SLIDER["env"], "sees_reward": sees_reward})).train()
    paid, unpaid = (actions_on(env, trainer) for env in (Slider(), Unpaid()))
    assert np.array_equal(paid, unpaid) != sees_reward
    agent = meta_rl.Agent(trainer.policy, trainer.env, trainer=trainer)
    agent([0.0])
    if sees_reward:
        with pytest.raises(UserError, match="must be told what its last action earned"):
            agent([1.0])
    else:
        assert agent([1.0]).shape == (1,)
        agent.adapt([{"observations": np.eye(6, 1), "actions": np.ones((6, 1))}])


@pytest.mark.slow
@pytest.mark.parametrize("keys", [SLIDER | {"estimator_noise": 0.3}, DYNAMICS], ids=str)
def test_it_resumes_exactly_and_shards_change_only_rounding(keys, float64):
    whole, half = (Run.create("identify", TINY | keys | {"n_itr": 4}) for _ in range(2))
    whole.train()
    (rest := Run.resume(stopped(half, 2))).train()
    np.testing.assert_equal(*(timeless(run.trainer.state_dict()) for run in (whole, rest)))
    snapshot = joblib.load(rest.folder / "params.pkl")["policy"]
    np.testing.assert_equal(snapshot.get_param_values(), whole.trainer.policy.get_param_values())
    (shared := Run.create("identify", TINY | keys | {"n_itr": 4, "num_shards": 3})).train()
    np.testing.assert_allclose(shared.trainer.policy.params, whole.trainer.policy.params, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("identify_from", ["task", "dynamics"])
def test_it_finds_the_motor_in_its_first_episode_and_the_control_never_does(identify_from):
    (run := Run.create("identify", LEARNS | {"identify_from": identify_from})).train()
    run.test(deterministic=True, tasks=[Slider().example_task() | {"gear": g} for g in GEARS])
    table = read_csv(run.folder / "test/adaptation.csv")
    first, second = (np.array([float(row["return"]) for row in table[k::2]]) for k in (0, 1))
    assert first.min() > 6 and second.min() > 9  # of 10. A blind policy earns 0
    assert max(float(row["wrong_task_return"]) for row in table[1::2]) < -9
    assert (run.folder / "test/estimates.csv").exists() == (identify_from == "task")


@pytest.mark.slow
def test_a_test_and_an_agent_give_each_entry_in_its_own_units(capsys):
    entries = {"identify_entries": ["gear", "=idle", "fixed"]}
    Run.create("identify", LEARNS | entries, "run").train()
    assert command("test", "run") == 0
    said = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert said["gear"].split()[4:] == ["identified"] and "not identified" in said["=idle"]
    assert "the same in all tasks" in said["fixed"] and Path("run/test/estimates.png").exists()
    rows = read_csv(Path("run/test/estimates.csv"))
    assert len(rows) == 40 * 2 * 10 * 3 and rows[1]["entry"] == "'=idle"
    last = [row for row in rows if (row["step"], row["time"], row["entry"]) == ("1", "9", "gear")]
    found, truth = (np.array([float(row[key]) for row in last]) for key in ("estimate", "truth"))
    np.testing.assert_allclose(found, truth, atol=3e-4)

    env, agent = Slider(), load_policy("run", deterministic=False)
    env.set_task({"gear": -1e-3, "=idle": 0.0, "fixed": 7.0})
    prior = {"gear": pytest.approx(0, abs=2e-4), "=idle": pytest.approx(500, abs=50), "fixed": 7}
    assert agent.estimate == prior
    observation, _ = env.reset(seed=0)
    for _ in range(10):
        observation, *_ = env.step(agent(observation))
    assert agent.estimate["gear"] == pytest.approx(-1e-3, abs=3e-4)
    agent.reset()
    assert agent.estimate == prior


def test_errors_and_verdicts_by_hand():
    truth = np.array([[1.0, 1, 1, 5], [-1, -1, -1, 5]])[:, None].repeat(3, 1)
    values = np.zeros((2, 3, 4))
    values[0, 2], values[1, 1], values[1, 2] = [0.9, 0.3, 0, 5], [-0.9, -0.3, 0.5, 5], np.nan
    few = Estimates(list("abcd"), truth, np.arange(3), {0: values})
    assert set(few.verdicts()) == {"too few tasks to tell"}
    estimates = Estimates(few.names, truth.repeat(3, 0), few.times, {0: values.repeat(3, 0)})
    np.testing.assert_allclose(estimates.errors()[:, 0], [1, 0.1, 0.1])
    assert estimates.verdicts()[:3] == ["identified", "partly identified", "not identified"]
    assert len(list(few.rows())) == 5 * 4


def test_the_entries_that_vary_are_found_and_stay_with_the_run():
    settings = Run.create("identify", TINY | SLIDER).experiment.settings
    assert (settings["identify_from"], settings["identify_entries"]) == ("task", ("=idle", "gear"))
    plain = Run.create("identify", TINY | SLIDER | {"env": "test_identify:Unlabelled"})
    assert plain.experiment.settings["identify_from"] == "dynamics"
    rule = {"field": "body_mass", "names": ["torso", "foot"], "scale": [0.5, 2]}
    keys = TINY | IDENTIFY | {"env": "Hopper-v5", "randomize": [rule]}
    (run := Run.create("identify", keys)).train()
    assert list(load_policy(run.folder).estimate) == ["body_mass[torso]", "body_mass[foot]"]
    Run.open(run.folder, {"randomize": [{"field": "dof_damping", "scale": [1, 9]}]}).test(tasks=2)
    assert not (run.folder / "test/estimates.csv").exists()


TASKS = st.recursive(
    st.floats(-9, 9) | st.builds(np.ones, st.tuples(st.integers(1, 3), st.integers(1, 2))),
    lambda parts: st.lists(parts, min_size=1) | st.dictionaries(st.text("ab", min_size=1), parts),
    max_leaves=6,
)


@given(TASKS)
def test_every_number_of_a_task_has_a_name_of_its_own(task):
    assert len(set(number_names(task))) == len(task_numbers(task))


def test_names_and_numbers_of_a_randomized_family_agree():
    rules = [{"field": "jnt_stiffness", "names": ["ffoot", "bshin"], "scale": [1, 2]}]
    rules += [{"field": "body_mass", "together": True, "scale": [1, 2]}]
    env = meta_rl.make_env("HalfCheetahRandVelEnv", randomize=rules)
    names = ["body_mass", "goal", "jnt_stiffness[bshin]", "jnt_stiffness[ffoot]"]
    task = {"jnt_stiffness": [1.1, 1.2], "goal": 2.5, "body_mass": [1.5]}
    assert entry_names(env) == names
    assert TaskReader(env, names[::-1]).timelines([task])[:, 0].tolist() == [[1.2, 1.1, 2.5, 1.5]]
    coded = meta_rl.make_env("test_identify:Coded", randomize=rules)
    found = TaskReader(coded, ["goal[0][1]", "body_mass"]).timelines([task])
    assert found.tolist() == [[[5, 1.5], [5, 1.5], [0, 0]]]


def test_a_cue_needs_no_reward_and_a_sparse_reward_gets_a_notice():
    blindfolded = {"sees_reward": False, "max_path_length": 5}
    for keys in {"env": "test_identify:Cued"}, {"env": "MetaPointGoalEnv", "observe_task": True}:
        assert not Run.create("rl2", blindfolded | keys).experiment.notices
    sparse = Run.create("identify", blindfolded | {"env": "SparsePointEnv"})
    assert "this run cannot adapt" in sparse.experiment.notices[0]


def test_a_test_names_the_leg_that_training_never_lost(capsys):
    keys = {"env": "AntRandLegEnv", "env_args": {"test_legs": 3}, "n_itr": 1}
    Run.create("identify", TINY | IDENTIFY | keys, "run").train()
    assert command("test", "run") == 0
    assert "were left out: leg 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": "test_identify:Unlabelled", "identify_from": "task"}, "Unlabelled has none"),
        ({"env": "FreePointEnv", "identify_from": "task"}, "FreePointEnv has none"),
        ({"identify_entries": ["gears"]}, "did you mean 'gear'"),
        ({"belief_size": 3}, "belief_size does not apply"),
        ({"env": "MetaPointGoalEnv", "sees_reward": False}, "only the reward tells the tasks"),
        ({"env": "BernoulliBanditEnv", "sees_reward": False, "algo": "rl2"}, "only the reward"),
        ({"env": "HalfCheetahRandVelEnv", "algo": "cavia-dynamics"}, "cavia-dynamics adapts"),
    ],
)
def test_bad_input_is_refused_before_training(keys, message):
    with pytest.raises(UserError, match=message):
        Run.create("identify", {"env": SLIDER["env"], "max_path_length": 5} | keys, "run")
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("env", ["BernoulliBanditEnv", "TabularMDPEnv", "CartPole-v1", "ThrowEnv"])
def test_any_family_trains_and_is_tested(env):
    keys = {"env": env} | ({} if "Bandit" in env else {"sees_reward": False})
    (run := Run.create("identify", TINY | IDENTIFY | keys)).train()
    assert run.test(tasks=3).shape == (3, 2)
    plain = gymnasium.make(env) if "-" in env else meta_rl.make_env(env)
    assert plain.action_space.contains(load_policy(run.folder)(plain.reset(seed=0)[0]))

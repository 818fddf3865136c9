"""What earlier releases stored still opens."""

import json
import pickle
import shutil
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from helpers import DATA, GAIL, command, one_by_one

import meta_rl
from meta_rl import OfflineRun, Run, UserError, envs, load_policy
from meta_rl.data import checkpoint
from meta_rl.methods.maml.meta import MAMLAlgo
from meta_rl.reports.logs import find_logs, grouped
from meta_rl.runs import launchers
from meta_rl.runs.migrations import migrated
from meta_rl.runs.results import Results
from meta_rl.runs.testing import Plan
from meta_rl.util.formats import read_csv


def assert_whole(trainer, saved):
    """Until format 4, methods with no inner step stored two numbers of one, and never read them."""
    if not isinstance(trainer.algo, MAMLAlgo):
        saved["algo"].pop("step_sizes", None), saved["algo"].pop("inner_kl_coeff", None)
    np.testing.assert_equal(trainer.state_dict(), saved)


@pytest.mark.parametrize("kind", ["ppo", "gail", "valor"])
def test_a_single_task_run_of_format_1_opens_whole(kind):
    shutil.copytree(DATA / f"{kind}-format-1", "old")
    trainer, saved = Run.open("old").trainer, checkpoint.load(Path("old/checkpoint.pt"))
    assert_whole(trainer, saved)
    assert torch.equal(joblib.load("old/params.pkl")["policy"].params, trainer.policy.params)
    seen = np.ones(trainer.policy.obs_dim)
    mean = joblib.load("old/params.pkl")["policy"].get_action(seen)[1]["mean"]
    np.testing.assert_allclose(load_policy("old")(seen), trainer.env.env_actions(mean), atol=1e-6)
    assert command("resume", "old", "n_itr=3") == 0
    assert [row["Itr"] for row in read_csv(Path("old/progress.csv"))] == ["0", "1", "2"]


@pytest.mark.parametrize("kind", ["crr", "plas"])
def test_an_offline_run_of_format_1_opens_whole(kind):
    shutil.copytree(DATA / f"{kind}-format-1", "old")
    then = json.loads(Path("old/results.json").read_text())
    Path("old/episodes.json").unlink()  # so that they are played again
    run = OfflineRun.resume("old", {"dataset": GAIL["expert"]})
    assert not run.untrained
    now = run.train()
    for key in ("cloning_returns", "actor_returns", "planner_returns"):
        assert now[key] == pytest.approx(then[key], abs=1e-4)


@pytest.mark.slow
def test_a_run_of_format_2_opens_whole():
    shutil.copytree(DATA / "run-format-2", "old")
    for which, name in {"last": "checkpoint.pt", "best": "best.pt"}.items():
        trainer = Run.open("old", checkpoint=which).trainer
        np.testing.assert_equal(trainer.state_dict(), checkpoint.load(Path("old", name)))
    snapshot, then = joblib.load("old/params.pkl"), Results.read(Path("old/test"), with_tasks=True)
    assert snapshot["env"].unwrapped.model.body_mass[1] == 30
    assert torch.equal(snapshot["policy"].params, Run.open("old").trainer.policy.params)
    now = Run.open("old").results(Plan(tasks=2))
    np.testing.assert_allclose(now.returns[:, 0], then.returns[:, 0], atol=1e-3)
    assert command("resume", "old", "n_itr=3") == command("plot", "old", "--validation") == 0
    assert [row["iteration"] for row in read_csv(Path("old/validation.csv"))] == ["1", "2", "3"]


@pytest.mark.parametrize("kind", ["ppo", "valor"])
def test_a_new_seed_of_an_old_run_joins_its_group(kind):
    shutil.copytree(DATA / f"{kind}-format-1", "study/old")
    Run.create("study/old/params.json", {"seed": 77}, "study/new").train()
    assert [len(logs) for logs in grouped(find_logs([Path("study")])).values()] == [2]


def test_a_run_of_format_3_resumes_from_its_replay():
    shutil.copytree(DATA / "pearl-format-3", "old")
    saved = checkpoint.load(Path("old/checkpoint.pt"))
    np.testing.assert_equal(Run.open("old").trainer.state_dict(), saved)
    snapshot = joblib.load("old/params.pkl")
    assert torch.equal(snapshot["policy"].params, Run.open("old").trainer.policy.params)
    assert command("resume", "old", "n_itr=3") == 0
    assert [row["ReplaySteps"] for row in read_csv(Path("old/progress.csv"))] == [
        "72",
        "144",
        "216",
    ]


THIRD_ITERATION = dict(np.load(DATA / "third-iteration.npz"))


@pytest.mark.slow
@pytest.mark.parametrize("name", THIRD_ITERATION)
def test_a_stored_run_goes_on_as_its_release_would_have(name):
    shutil.copytree(DATA / name, "old")
    (run := Run.resume("old", {"n_itr": 3})).train()
    np.testing.assert_allclose(run.trainer.policy.params, THIRD_ITERATION[name], atol=2e-5)
    assert "may change" not in str(run.experiment.notices)
    again = Run.open("old")  # now in today's format
    assert again.experiment.to_json() == run.experiment.to_json() and not again.experiment.notices


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rl2", "varibad", "sac", "oracle", "randomize", "params"])
def test_a_run_of_format_3_opens_whole_and_scores_as_it_did(kind):
    shutil.copytree(DATA / f"{kind}-format-3", "old")
    run, then = Run.open("old"), Results.read(Path("old/test"))
    assert_whole(run.trainer, checkpoint.load(Path("old/checkpoint.pt")))
    assert torch.equal(joblib.load("old/params.pkl")["policy"].params, run.trainer.policy.params)
    np.testing.assert_allclose(run.test(tasks=3)[:, 0], then.returns[:, 0], atol=1e-3)


@pytest.mark.parametrize("name", ["run-format-4", "identify-format-5", "shards-format-6"])
def test_a_run_of_format_4_or_later_opens_whole_and_scores_as_it_did(name):
    shutil.copytree(DATA / name, "old")
    run, then = Run.open("old"), Results.read(Path("old/test"))
    assert_whole(run.trainer, checkpoint.load(Path("old/checkpoint.pt")))
    assert torch.equal(joblib.load("old/params.pkl")["policy"].params, run.trainer.policy.params)
    np.testing.assert_allclose(run.test(tasks=3), then.returns, atol=1e-3)


@pytest.mark.parametrize(
    ("stored", "shards"),
    [({}, 1), ({"update_pieces": 8}, None), ({"num_shards": 3}, 3), ({"ray_workers": 5}, 5)],
)
def test_the_ways_to_share_a_run_of_format_5_become_shards(stored, shards):
    values = migrated({"format": 5, "num_shards": 1, "update_pieces": 1} | stored)[0]
    assert values["num_shards"] == shards and "update_pieces" not in values


@pytest.mark.parametrize("given", [None, {"train_legs": [0, 1]}])
def test_an_ant_of_format_4_keeps_its_hard_split(given):
    stored = {"format": 4, "env": "AntRandLegEnv", "env_args": given}
    env = envs.AntRandLegEnv(**migrated(stored)[0]["env_args"])
    np.testing.assert_equal(env.task_set("test"), [[1, 1, 1, 0]])
    assert len(env.task_set("train")) == (2 if given else 3)
    assert migrated(stored | {"format": 5})[0]["env_args"] == given


def test_a_pickled_body_keeps_its_kind_of_inertia():
    assert joblib.load(DATA / "params-format-3" / "params.pkl")["env"].unwrapped.published_inertia
    assert not pickle.loads(pickle.dumps(envs.HopperRandParamsEnv())).published_inertia


def test_a_pickle_of_a_users_policy_acts_as_it_did():
    policy = joblib.load(DATA / "subclass-format-3" / "params.pkl")["policy"]
    mean = policy.get_action(np.array([0.3, -0.2]))[1]["mean"]
    np.testing.assert_allclose(mean, [-0.3512824, -0.947646], atol=1e-6)


@pytest.mark.slow
def test_a_stored_sweep_takes_a_new_seed_with_the_settings_that_it_began_with(monkeypatch):
    monkeypatch.setattr(launchers, "on_this_machine", one_by_one)
    shutil.copytree(DATA / "sweep-format-3", "old")
    keys = "env=MetaPointGoalEnv n_itr=2 meta_batch_size=4 max_path_length=6 hidden_sizes=[4] "
    keys += "critic_sizes=[4] threads=1 seed=1,2,3"
    assert command("sweep", "cavia,blind", *keys.split(), "--out", "old") == 0
    assert [len(logs) for logs in grouped(find_logs([Path("old")])).values()] == [3, 3]
    new = json.loads(Path("old/preset=blind,seed=3/params.json").read_text())
    assert (new["discount"], new["learning_rate_decay"]) == (0.99, 0.996)


@pytest.mark.slow
def test_a_search_of_format_7_goes_on_and_its_warm_run_opens(monkeypatch):
    monkeypatch.setattr(launchers, "on_this_machine", one_by_one)
    shutil.copytree(DATA / "search-format-7", ".", dirs_exist_ok=True)
    then = read_csv(Path("search/trials.csv"))
    words = "tune", "small.yaml", "inner_lr=0.01:1:log", "seed=1", "--trials", 2, "--out", "search"
    assert command(*words) == 0
    assert (now := read_csv(Path("search/trials.csv")))[:1] == then and len(now) == 2
    assert_whole(Run.open("warm").trainer, checkpoint.load(Path("warm/checkpoint.pt")))
    (axes,) = meta_rl.plot("warm", vary="task").axes
    assert list(axes.lines[0].get_xdata()) == [0, 3]
    assert meta_rl.report("warm", tasks=2)["earlier_steps"][0] == 16


def test_a_run_of_a_later_format_is_refused():
    shutil.copytree(DATA / "rl2-format-3", "new")
    Path("new/params.json").write_text(json.dumps({"format": checkpoint.FORMAT + 1}))
    with pytest.raises(UserError, match="upgrade it"):
        Run.open("new")

"""Sweeps on one machine."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from helpers import DATA, command, eventually, one_by_one, start, timeless, trained
from hypothesis import given
from hypothesis import strategies as st

from meta_rl import Run, Sweep, UserError
from meta_rl.experiments import point
from meta_rl.runs import config, launchers
from meta_rl.runs.sweeps import folder_name
from meta_rl.util.formats import read_csv

pytestmark = pytest.mark.usefixtures("tiny")


def test_commas_separate_choices_and_lists_take_brackets():
    words = ["a=1,1e-3", "b=[8,8],[4]", "c=my:Env,../x y", "d={k: 1, l: 2}"]
    assert config.parse_overrides(words, "[{}]") == {
        "a": [1, 1e-3],
        "b": [[8, 8], [4]],
        "c": ["my:Env", "../x y"],
        "d": [{"k": 1, "l": 2}],
    }


@pytest.mark.slow
@given(st.lists(st.text() | st.sampled_from(["../..", "a/b", "$HOME", "é" * 300]), unique=True))
def test_any_value_makes_one_safe_folder_name(values):
    names = {folder_name({"key": value}, {"key": values}).lower() for value in values}
    assert len(names) == len(values)
    assert all(name.startswith("key=") and len(name.encode()) < 255 for name in names)
    assert not set("/\\$ \n") & set("".join(names))


def test_folders_have_readable_names_and_those_of_earlier_sweeps_stay(monkeypatch):
    monkeypatch.setattr(launchers, "on_this_machine", one_by_one)
    choices = {"env": ["helpers:LineEnv", "MetaPointGoalEnv"], "hidden_sizes": [[3, 2], [4]]}
    assert next(iter(Sweep("tiny.json", choices, "out").runs)) == (
        "env=helpers-LineEnv,hidden_sizes=3+2,seed=1"
    )
    Sweep("tiny.json", choices, "out").run()
    former = "env=helpers%3ALineEnv,hidden_sizes=4,seed=1"
    Path("out/env=helpers-LineEnv,hidden_sizes=4,seed=1").rename(f"out/{former}")
    assert former in (sweep := Sweep("tiny.json", choices, "out")).runs and not sweep.unfinished


@pytest.mark.parametrize(
    ("words", "shares"), [([], (8, 1)), (["--jobs", 2], (2, 4)), (["threads=3"], (2, 3))]
)
def test_the_cores_are_shared_among_the_jobs(words, shares, monkeypatch):
    monkeypatch.setattr(launchers.joblib, "cpu_count", lambda: 8)
    monkeypatch.setattr(
        launchers, "on_this_machine", launch := mock.Mock(return_value=one_by_one([]))
    )
    command("sweep", "point", "seed=1,2,3,4,5,6,7,8,9", *words, "--out", "out")
    assert launch.call_args.args[1:] == shares


def test_a_key_goes_to_the_runs_that_use_it():
    choices = {"algo": ["promp", "maml-trpo"], "learning_rate": [0.1, 0.2]}
    assert list(Sweep("tiny.json", choices, "out").runs) == [
        "algo=promp,learning_rate=0.1,seed=1",
        "algo=promp,learning_rate=0.2,seed=1",
        "algo=maml-trpo,seed=1",
    ]


@pytest.mark.parametrize(
    ("presets", "choices", "runs"),
    [
        ("promp,blind", {"inner_lr": [1, 2]}, ["promp,inner_lr=1", "promp,inner_lr=2", "blind"]),
        (
            "blind,oracle",
            {"observe_task": [True, False]},
            ["blind,observe_task=True", "blind,observe_task=False", "oracle,observe_task=True"],
        ),
    ],
)
def test_choices_that_come_to_the_same_run_train_it_once(presets, choices, runs):
    sweep = Sweep(presets.split(","), choices | {"env": "MetaPointGoalEnv"}, "out")
    assert list(sweep.unfinished) == [f"preset={name},seed=1" for name in runs]


@pytest.mark.parametrize(
    ("presets", "message"),
    [("point,", "name is empty"), ("point,pint", "unknown preset"), ("point,blind", "with env=")],
)
def test_a_list_of_presets_is_checked(presets, message, capsys):
    assert command("sweep", presets, "--out", "out") == 2
    assert message in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["seed=1,2", "inner_lr=0.1,-1"], "seed=1 inner_lr=-1: inner_lr=-1"),
        (["step_size=0.1,0.2"], "step_size applies to none"),
        (["hidden_sizes=64,64"], "a list takes brackets"),
        (["test_seed=1,2"], "give the key to `meta-rl test`"),
        (["snapshot_gap=1,2"], "snapshot_gap applies to none"),
        (["ray_workers=2"], "use --ray"),
        ([f"{key}={','.join(map(str, range(1, 102)))}" for key in ("seed", "n_itr")], "10,201"),
    ],
)
def test_a_sweep_is_checked_before_any_run_starts(words, message, capsys):
    assert command("sweep", "tiny.json", *words, "--out", "out") == 2
    assert message in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.slow
def test_a_crash_stops_no_other_run(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("crash.py").write_text(
        "import os, meta_rl\nclass Crash(meta_rl.ProMP):\n    def iterate(*_): os._exit(3)\n"
    )
    assert command("sweep", "tiny.json", "algo=crash:Crash,promp", "--out", "out") == 1
    crashed, finished = read_csv(Path("out/sweep.csv"))
    assert (crashed["status"], finished["status"]) == ("failed", "finished")
    assert float(finished["return 1"]) == trained()[1][-1]["Step_1-AverageReturn"]
    assert command("sweep", "tiny.json", "algo=dice,promp", "inner_lr=0.5", "--out", "out") == 2
    assert "another inner_lr" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_killed_halfway_ends_like_an_unbroken_one(capsys):
    words = ["sweep", "tiny.json", "seed=1,2", "n_itr=60", "--out", "out"]
    process, log = start(*words), Path("out/seed=1/progress.csv")
    eventually(lambda: log.exists() and len(read_csv(log)) > 3)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill(), process.wait()
    eventually(lambda: not any(c.is_running() and c.status() != "zombie" for c in children))
    assert len(read_csv(log)) < 60
    assert command(*words) == 0
    for seed in (1, 2):
        params, rows = trained(seed=seed, n_itr=60)
        np.testing.assert_array_equal(Run.open(f"out/seed={seed}").trainer.policy.params, params)
        logged = read_csv(Path(f"out/seed={seed}/progress.csv"))
        assert [{k: float(v) for k, v in timeless(row).items()} for row in logged] == rows
    capsys.readouterr()
    assert command(*words) == 0
    assert "0 still to train" in capsys.readouterr().out


def test_one_value_is_one_choice():
    choices = {"algo": "dice", "seed": range(2), "inner_lr": 0.3, "env_args": {}}
    assert list(Sweep("tiny.json", choices, "out").runs) == ["seed=0", "seed=1"]


SCRIPT = """
import meta_rl

class Mine(meta_rl.envs.MetaPointGoalEnv):
    max_move = 0.1

if __name__ == "__main__":
    meta_rl.Sweep("tiny.json", {"env": ["__main__:Mine"]}, "out").run()
"""


@pytest.mark.slow
def test_a_scripts_own_class_reaches_the_workers():
    Path("script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], check=True)
    (row,) = read_csv(Path("out/sweep.csv"))
    assert float(row["return 1"]) == trained()[1][-1]["Step_1-AverageReturn"]


@pytest.mark.slow
def test_a_sweep_of_the_first_release_finishes_with_the_settings_that_it_began_with(monkeypatch):
    """One run is half done and the others have no folder, when the preset changes."""
    monkeypatch.setattr(launchers, "on_this_machine", one_by_one)
    shutil.copytree(DATA / "sweep-format-1", "out")
    then = json.loads(Path("out/algo=promp,seed=1/params.json").read_text())
    changed = {"n_itr": 9, "inner_lr": 0.5, "hidden_sizes": [3], "adapt_params": ["*bias"]}
    monkeypatch.setitem(point.PRESETS, "point", point.PRESETS["point"] | changed)
    choices = {"algo": ["promp", "lvc-vpg"], "seed": [1, 2], "max_path_length": [3], "n_itr": [3]}
    for _ in range(2):
        sweep = Sweep("point", choices, "out")
        assert "keeping the adapt_params, hidden_sizes, inner_lr that" in sweep.notices[0]
        assert [row["status"] for row in sweep.run()] == ["finished"] * 4
    for name in sweep.runs:
        settings = json.loads(Path("out", name, "params.json").read_text())
        assert settings["adapt_params"] is None
        assert all(settings[key] == then[key] for key in changed if key in then)
    with pytest.raises(UserError, match="holds a run with another"):
        Sweep("point", choices | {"learning_rate": [0.5]}, "out")
    with pytest.raises(UserError, match="holds a run with another"):
        Sweep("paper/point-corner", choices, "out")

"""Studies on one machine: `sweep`, `plot` and `video`."""

import ctypes.util
import json
import os
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import psutil
import pytest
from helpers import TINY, command, eventually, start, timeless, trained
from hypothesis import given
from hypothesis import strategies as st

from meta_rl import Run, Sweep
from meta_rl.app import config
from meta_rl.app.curves import plot_runs
from meta_rl.app.sweeps import folder_name
from meta_rl.app.videos import film
from meta_rl.core.formats import read_csv, write_csv


@pytest.fixture(autouse=True)
def tiny(clean_process):
    Path("tiny.json").write_text(json.dumps(TINY))


def test_commas_separate_choices_and_lists_take_brackets():
    words = ["a=1,1e-3", "b=[8,8],[4]", "c=my:Env,../x y", "d={k: 1, l: 2}"]
    assert config.parse_overrides(words, "[{}]") == {
        "a": [1, 1e-3],
        "b": [[8, 8], [4]],
        "c": ["my:Env", "../x y"],
        "d": [{"k": 1, "l": 2}],
    }


@given(st.lists(st.text() | st.sampled_from(["../..", "a/b", "$HOME", "é" * 300]), unique=True))
def test_any_value_makes_one_safe_folder_name(values):
    names = {folder_name({"key": value}) for value in values}
    assert len(names) == len(values)
    assert all(name.startswith("key=") and len(name) < 255 for name in names)
    assert not set("/\\$ \n") & set("".join(names))


def test_a_key_goes_to_the_runs_that_use_it():
    choices = {"algo": ["promp", "maml-trpo"], "learning_rate": [0.1, 0.2]}
    assert list(Sweep("tiny.json", choices, "out").runs) == [
        "algo=promp,learning_rate=0.1,seed=1",
        "algo=promp,learning_rate=0.2,seed=1",
        "algo=maml-trpo,seed=1",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["seed=1,2", "inner_lr=0.1,-1"], "seed=1 inner_lr=-1: inner_lr=-1"),
        (["step_size=0.1,0.2"], "step_size applies to none"),
        (["hidden_sizes=64,64"], "a list takes brackets"),
        (["ray_workers=2"], "use --ray"),
        ([f"{key}={','.join(map(str, range(1, 102)))}" for key in ("seed", "n_itr")], "10,201"),
    ],
)
def test_a_sweep_is_checked_before_any_run_starts(words, message, capsys):
    assert command("sweep", "tiny.json", *words, "--out", "out") == 2
    assert message in capsys.readouterr().err and not Path("out").exists()


def test_a_crash_stops_no_other_run(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("crash.py").write_text(
        "import os, meta_rl\nclass Crash(meta_rl.ProMP):\n    def step(*_): os._exit(3)\n"
    )
    assert command("sweep", "tiny.json", "algo=crash:Crash,promp", "--out", "out") == 1
    crashed, finished = read_csv(Path("out/sweep.csv"))
    assert (crashed["status"], finished["status"]) == ("failed", "finished")
    assert float(finished["return 1"]) == trained()[1][-1]["Step_1-AverageReturn"]
    assert command("sweep", "tiny.json", "algo=dice,promp", "inner_lr=0.5", "--out", "out") == 2
    assert "another inner_lr" in capsys.readouterr().err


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


def fake_run(name, returns, **settings):
    Path(name).mkdir(parents=True)
    Path(name, "params.json").write_text(json.dumps({"env": "E", "algo": "promp"} | settings))
    rows = [
        {"n_timesteps": 10 * i, "Time": i, "Step_0-AverageReturn": -r, "Step_1-AverageReturn": r}
        for i, r in enumerate(returns)
    ]
    write_csv(Path(name, "progress.csv"), rows)


def test_curves_are_means_over_seeds_grouped_by_what_differs():
    fake_run("runs/a", [0, 2, 4], seed=1, clip_eps=0.3, threads=1)
    fake_run("runs/b", [2, 4, 6, 8], seed=2, clip_eps=0.3, threads=2)
    fake_run("runs/c", [5, 5], seed=1, algo="$x^$ /..", step_size=0.1)
    with Path("runs/a/progress.csv").open("a") as file:
        file.write("30,3,-9")  # a run in progress, caught in the middle of a row
    (axes,) = plot_runs([Path("runs")], Path("a.svg")).axes
    after, before, other, _ = (line.get_xydata().tolist() for line in axes.lines)
    assert after == [[0, 1], [10, 3], [20, 5]] and before == [[0, -1], [10, -3], [20, -5]]
    assert other == [[0, 5], [10, 5]]
    band = axes.collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 10, 1]) == {2, 4}
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels == ["promp (2 seeds)", "$x^$ /..", "before adaptation"]
    assert ">$x^$ /..<" in Path("a.svg").read_text()


def test_runs_that_share_a_seed_are_not_averaged_as_two(capsys):
    fake_run("runs/a", [0, 2], seed=1, n_itr=2)
    fake_run("runs/b", [0, 2, 4], seed=1, n_itr=3)
    (axes,) = plot_runs([Path("runs")], Path("a.png")).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()][:2] == ["n_itr=2", "n_itr=3"]
    assert command("plot", "runs", "a.png") == 2
    assert "follows --out" in capsys.readouterr().err


def test_promps_own_log_is_read():
    Path("old").mkdir()
    Path("old/params.json").write_text('{"env": {"$class": "maml_zoo.envs.Cheetah"}, "seed": 1}')
    text = (
        "Step_1-AverageReturn,Itr,Note,n_timesteps,Step_0-AverageReturn\n7,0,a,16,1\n9,1,,32,nan\n"
    )
    Path("old/progress.csv").write_text(text, "utf-8-sig", newline="\r\n")
    (axes,) = plot_runs([Path("old")], Path("a.png")).axes
    assert axes.get_title() == "Cheetah" and axes.lines[0].get_ydata().tolist() == [7, 9]


def test_the_plot_command(capsys):
    run = Run.create("tiny.json", out=Path("run"))
    run.train()
    assert command("plot", "run", "--adaptation") == 2
    returns = run.test(2)
    figure = plot_runs([Path("run")], Path("a.png"), "time", ["KLOuter"], adaptation=True)
    np.testing.assert_allclose(figure.axes[1].lines[0].get_ydata(), returns.mean(0))
    assert command("plot", "run", "--out", "figures/a.pdf") == 0
    assert Path("figures/a.pdf").read_bytes().startswith(b"%PDF")
    for words, message in [
        (["run", "--column", "KLOutr"], "did you mean 'KLOuter'"),
        (["run", "--out", "a.bmp"], ".png, .svg or .pdf"),
        (["nowhere"], "no progress.csv"),
    ]:
        assert command("plot", *words) == 2
        assert message in capsys.readouterr().err


def test_a_points_video_shows_the_testers_task_before_and_after():
    run = Run.create("tiny.json", {"inner_lr": 1, "rollouts_per_meta_task": 30})
    run.train()
    returns = film(run, Path("a.gif"), steps=2, size=96, deterministic=True)
    assert returns[0] == pytest.approx(run.tester(0, deterministic=True).train()[-1, 0])
    assert returns[1] > returns[0]
    frames = imageio.imread("a.gif")
    assert frames.shape[:3] == (7, 96, 192) and (frames[0] != frames[-1]).any()


def test_what_cannot_be_filmed_says_why(capsys, monkeypatch):
    Run.create("tiny.json", {"env": "BernoulliBanditEnv"}, Path("run")).train()
    assert command("video", "run") == command("video", "run", "--out", "a.avi") == 2
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert command("video", "run") == 2
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("cannot be filmed", ".mp4 or .gif", '".[video]"'))


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs libosmesa6")
def test_a_body_is_filmed_without_a_screen_or_says_what_to_install():
    Run.create("tiny.json", {"env": "HalfCheetahRandDirecEnv"}, Path("run")).train()
    words = [sys.executable, "-m", "meta_rl", "video", "run", "--size", "96"]
    bare = {key: value for key, value in os.environ.items() if key not in ("MUJOCO_GL", "DISPLAY")}
    subprocess.run(words, env=bare, check=True)
    frames = imageio.imread("run/video.mp4")
    assert frames.shape == (7, 96, 192, 3) and frames[:, 40:70].std() > 10
    failed = subprocess.run(words, env=bare | {"MUJOCO_GL": "glfw"}, capture_output=True, text=True)
    assert failed.returncode == 2 and "apt install libosmesa6" in failed.stderr

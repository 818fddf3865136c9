"""`meta-rl plot`"""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import command

from meta_rl import Run
from meta_rl.reports import plots
from meta_rl.reports.curves import plot
from meta_rl.runs.results import Results
from meta_rl.util.figures import new_axes
from meta_rl.util.formats import read_csv, write_csv

pytestmark = pytest.mark.usefixtures("tiny")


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
    (axes,) = plot([Path("runs")], Path("a.svg")).axes
    after, before, other, _ = (line.get_xydata().tolist() for line in axes.lines)
    assert after == [[0, 1], [10, 3], [20, 5]] and before == [[0, -1], [10, -3], [20, -5]]
    assert other == [[0, 5], [10, 5]]
    band = axes.collections[0].get_paths()[0].vertices
    assert sorted(set(band[band[:, 0] == 10, 1])) == pytest.approx([-9.706, 15.706], abs=1e-3)
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels == ["promp (2 seeds)", "$x^$ /..", "before adaptation", "95% interval"]
    assert ">$x^$ /..<" in Path("a.svg").read_text()


def test_each_x_axis_gets_a_panel():
    fake_run("runs/a", [0, 2, 4], seed=1)
    steps, minutes = plot([Path("runs")], Path("a.png"), "steps,minutes", log_x=True).axes
    assert steps.lines[0].get_xydata().tolist() == [[0, 0], [10, 2], [20, 4]]
    np.testing.assert_allclose(minutes.lines[0].get_xydata(), [[0, 0], [1 / 60, 2], [2 / 60, 4]])
    assert steps.get_xscale() == minutes.get_xscale() == "log"


def test_runs_that_share_a_seed_are_not_averaged_as_two(capsys):
    fake_run("runs/a", [0, 2], seed=1, n_itr=2)
    fake_run("runs/b", [0, 2, 4], seed=1, n_itr=3)
    (axes,) = plot([Path("runs")], Path("a.png")).axes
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
    (axes,) = plot([Path("old")], Path("a.png")).axes
    assert axes.get_title() == "Cheetah" and axes.lines[0].get_ydata().tolist() == [7, 9]


@pytest.mark.slow
def test_the_plot_command(capsys):
    run = Run.create("tiny.json", out=Path("run"))
    run.train()
    assert command("plot", "run", "--adaptation") == 2
    returns = run.test(2)
    figure = plot([Path("run")], Path("a.png"), "time", ["KLOuter"], adaptation=True)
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


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_a_label_does_not_hide_another_problem():
    fake_run("runs/a", [0, 2], seed=1, label="ours", max_path_length=5)
    fake_run("runs/b", [0, 2], seed=1, label="theirs", max_path_length=9)
    (axes,) = plot([Path("runs")], Path("a.png")).axes
    assert legend(axes)[:2] == ["ours, max_path_length=5", "theirs, max_path_length=9"]


def test_many_groups_have_their_own_colours_and_a_legend_that_hides_nothing():
    for index in range(12):
        fake_run(f"runs/{index}", [index, 0], seed=1, inner_lr=index)
    figure = plot([Path("runs")], Path("a.png"))
    (axes,), _ = figure.axes, figure.draw_without_rendering()
    assert len({line.get_color() for line in axes.lines}) == 12
    assert len({line.get_marker() for line in axes.lines} - {"None"}) == 10  # for print in grey
    box = axes.get_legend().get_window_extent()
    assert 0 <= box.y0 < box.y1 <= axes.xaxis.label.get_window_extent().y0


def test_texts_and_smoothing_are_the_users():
    fake_run("runs/a", [0, 2, 4, 12], seed=1)
    texts = {"title": "$a$", "xlabel": "x", "ylabel": "y", "labels": ["_$1 & co"]}
    (axes,) = plot([Path("runs")], Path("a.svg"), smooth=2, **texts).axes
    assert axes.lines[0].get_ydata().tolist() == [0, 1, 3, 8]
    assert (axes.get_title(), axes.get_xlabel(), axes.get_ylabel()) == ("$a$", "x", "y")
    assert legend(axes)[0] == "_$1 & co" and ">$a$<" in Path("a.svg").read_text()


def test_what_cannot_be_drawn_is_named(capsys):
    fake_run("runs/a", [1, 2], seed=1)
    fake_run("runs/b", [], seed=1, algo="ppo")
    rows = [{"n_timesteps": 1, "Step_0-AverageReturn": 5, "Mood": "fine", "Loss": 1}]
    write_csv(Path("runs/b/progress.csv"), rows)
    (axes,) = plot([Path("runs")], Path("a.png")).axes
    assert [line.get_ydata()[0] for line in axes.lines] == [1, -1, 5]
    with pytest.warns(UserWarning, match="runs/a has no numbers for Loss"):
        assert legend(plot([Path("runs")], Path("a.png"), columns=["Loss"]).axes[0]) == ["ppo"]
    assert command("plot", "runs", "--column", "Mood") == 2
    assert "a number for both" in capsys.readouterr().err


def test_the_axes_of_tasks_have_their_entries_names():
    tasks = [{"mass": 2, "$gear": -1}, {"mass": 3, "$gear": 1}]
    results, (_, axes) = Results({"return": np.ones((2, 1))}, {}, tasks), new_axes("E", "", "")
    plots.draw_tasks(axes, plots.task_places(results), results)
    assert axes.collections[0].get_offsets().tolist() == [[-1, 2], [1, 3]]
    assert (axes.get_title(), axes.get_xlabel(), axes.get_ylabel()) == ("E", "$gear", "mass")


def test_a_long_curve_is_averaged_down():
    fake_run("runs/a", range(5000), seed=1)
    (axes,) = plot([Path("runs")], Path("a.png")).axes
    assert axes.lines[0].get_ydata().tolist() == list(range(2, 5000, 5))


@pytest.mark.slow
def test_validation_and_tasks_are_drawn_and_a_stale_test_is_not():
    run = Run.create(
        "tiny.json", {"env": "helpers:LineEnv", "eval_every": 1, "eval_tasks": 2}, "run"
    )
    run.train()
    returns, tasks = run.test(1), json.loads(Path("run/test/tasks.json").read_text())
    _, checks, dots = plot([Path("run")], Path("a.png"), validation=True, by_task=True).axes
    rows = read_csv(Path("run/validation.csv"))
    wanted = [[float(row["n_timesteps"]), float(row["return"])] for row in rows]
    assert checks.lines[0].get_xydata().tolist() == wanted
    np.testing.assert_array_equal(dots.collections[1].get_offsets(), np.c_[tasks, returns[:, 1]])
    assert (dots.get_xlabel(), dots.get_ylabel()) == ("task", "Return")
    assert command("resume", "run", "n_itr=3") == 0
    assert command("plot", "run", "--adaptation") == 2

"""`--vary`"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import BODY, RL2, TINY, command
from hypothesis import given
from hypothesis import strategies as st

import meta_rl
from meta_rl import Run
from meta_rl.data.tasks import number_names, task_numbers
from meta_rl.runs.results import Results
from meta_rl.runs.varying import Entry

HEAVY = BODY | {"randomize": [{"field": "body_mass", "names": ["torso"], "add": [1, 5]}]}


def run_of(keys, folder="run"):
    (run := Run.create("point", TINY | keys, folder)).train()
    return run


@given(st.integers(0, 6), st.floats(-9, 9))
def test_one_number_changes_and_no_other(place, value):
    task = {"b": np.arange(4.0).reshape(2, 2), "a": {"x": 1.5, "y": (2.0, 3.0)}}
    wanted = task_numbers(task)
    wanted[place] = value
    held = Entry(number_names(task)[place], task).held(task, value)
    assert list(task_numbers(held)) == list(wanted) and type(held["a"]["y"]) is tuple
    assert Entry("b", task).held(task, value)["b"].tolist() == [[value] * 2] * 2


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, RL2 | {"trial_episodes": 2}])
def test_only_the_entry_differs_between_values(keys, capsys):
    run = run_of(HEAVY | keys | {"n_itr": 6})
    assert command("test", "run", "--vary", "body_mass=2,1e1,2", "--tasks", 3) == 0
    table = pd.read_csv("run/test/adaptation.csv").drop(columns="task")
    first, second, third = (table[k : k + 6].reset_index(drop=True) for k in (0, 6, 12))
    pd.testing.assert_frame_equal(first, third)
    assert set(second["varied"]) == {10} and set(first["varied"]) == {2}
    assert "In training, body_mass was from 1." in capsys.readouterr().out
    varied = Results.read(Path("run/test"), with_tasks=True)
    run.test(tasks=3)
    tasks = [t | {"body_mass": [10]} for t in json.loads(Path("run/test/tasks.json").read_text())]
    assert varied.tasks[3:6] == tasks
    np.testing.assert_array_equal(varied.returns[3:6], run.test(tasks=tasks))
    assert not np.array_equal(varied.returns[3:6], varied.returns[:3])


@pytest.mark.parametrize(
    ("keys", "word", "message"),
    [
        (HEAVY, "body_mas=1,2", "did you mean 'body_mass'"),
        (HEAVY, "body_mass=heavy", "vary"),
        (HEAVY, "body_mass=.nan", "vary"),
        (HEAVY, "body_mass", "KEY=VALUE"),
        (HEAVY, "body_mass=1,-100", "mass"),
        ({"env": "FreePointEnv", "algo": "ppo"}, "task=1", "no tasks to vary"),
    ],
)
def test_a_bad_entry_or_value_is_refused_before_any_episode(keys, word, message, capsys):
    Run.create("blind" if "algo" in keys else "point", TINY | keys, "run").train()
    assert command("test", "run", "--vary", word) == 2
    assert message in capsys.readouterr().err and not Path("run/test").exists()


@pytest.mark.slow
def test_report_and_plot_overlay_runs():
    for seed in (1, 2):
        run_of({"seed": seed, "label": "$a"}, f"study/{seed}")
    other = run_of({"inner_lr": 1, "label": "_b"}, "study/3")
    table = meta_rl.report("study", vary={"task[0]": [3, -1]}, tasks=4)
    assert table[["group", "varied", "seeds"]].values.tolist() == [
        ["$a", 3, 2], ["$a", -1, 2], ["_b", 3, 1], ["_b", -1, 1]
    ]  # fmt: skip
    returns = other.test(tasks=4, vary={"task[0]": np.array([3, -1])})
    assert list(table["after"][2:]) == pytest.approx([returns[:4, 1].mean(), returns[4:, 1].mean()])
    assert command("plot", "study", "--adaptation", "--by-task") == 0
    other.test(tasks=2)  # which moves the varied test aside
    (axes,) = meta_rl.plot("study", vary="task[0]").axes
    after, before, *_ = axes.lines
    np.testing.assert_allclose(after.get_xydata(), table[["varied", "after"]][1::-1])
    np.testing.assert_allclose(before.get_xydata(), table[["varied", "before"]][1::-1])
    (span,) = axes.patches
    assert -2 < span.get_x() < -0.5 and 0.5 < span.get_x() + span.get_width() < 2
    names = [text.get_text() for text in axes.get_legend().get_texts()]
    assert names == ["$a (2 seeds)", "_b", "before adaptation", "95% interval", "trained range"]
    assert command("plot", "study", "--vary", "task[1]") == 2


def test_a_factor_and_an_amount_share_no_axis():
    for kind in ("add", "scale"):
        rules = [{"field": "body_mass", "names": ["torso"], kind: [1, 2]}]
        run_of(BODY | {"randomize": rules}, f"study/{kind}").test(tasks=1, vary={"body_mass": [1]})
    with pytest.raises(meta_rl.UserError, match="differ in units"):
        meta_rl.plot("study", vary="body_mass")

"""`meta-rl report`"""

import shutil
from pathlib import Path

import helpers
import numpy as np
import pandas as pd
import pytest
from helpers import DATA, TINY, command

import meta_rl
from meta_rl import Run
from meta_rl.reports import tables
from meta_rl.runs import launchers
from meta_rl.runs.results import Results
from meta_rl.util.formats import read_csv
from meta_rl.util.stats import interquartile_mean, t_interval

SMALL = "env=MetaPointGoalEnv", "n_itr=1", "max_path_length=4", "meta_batch_size=2", "threads=1"


@pytest.mark.parametrize(("n", "t"), [(2, 12.706), (3, 4.303), (10, 2.262), (121, 1.980)])
def test_students_interval_has_the_tabulated_width(n, t):
    values = np.random.default_rng(0).normal(size=n)
    low, high = t_interval(values)
    assert (high - low) / 2 / (values.std(ddof=1) / n**0.5) == pytest.approx(t, abs=1e-3)


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean(np.array([100, 1, 2, 3, 4, 5, 60, -100])) == 3.5


@pytest.mark.slow
def test_a_sweep_of_presets_becomes_a_table(monkeypatch, capsys):
    monkeypatch.setattr(launchers, "on_this_machine", helpers.one_by_one)
    sweep = "sweep", "promp,blind,oracle", *SMALL, "seed=1,2", "--out", "study"
    assert command(*sweep) == 0
    assert command("report", "study", "--tasks", 3, "--out", "a.csv") == 0
    rows = {row["group"]: row for row in read_csv(Path("a.csv"))}
    assert list(rows) == ["blind", "oracle", "promp"]
    tests = [Results.read(Path(f"study/preset=promp,seed={seed}/test")) for seed in (1, 2)]
    for column, (key, step) in {
        "before": ("return", 0),
        "after": ("return", 1),
        "wrong_task": ("wrong_task_return", 1),
    }.items():
        a, b = (test.table[key][:, step].mean() for test in tests)
        found = [float(rows["promp"][column + end]) for end in ("", "_high")]
        assert found == pytest.approx([(a + b) / 2, (a + b) / 2 + 6.353 * abs(a - b)], abs=1e-3)
    assert (rows["blind"]["steps"], rows["blind"]["seeds"]) == ("8.0", "2")
    assert rows["blind"]["after"] == rows["blind"]["before"] and not rows["blind"]["wrong_task"]
    assert [row["rounds"] for row in rows.values()] == ["0", "0", "1"]
    assert not {"env", "tasks", "task_set", "trained"} & rows["promp"].keys()

    capsys.readouterr()
    assert command("test", "study/preset=blind,seed=1", "--split", "train", "--tasks", 2) == 0
    assert command("report", "study", "--format", "csv", "--out", "b.csv") == 0
    assert "testing" not in capsys.readouterr().err  # the earlier test was found where it is kept
    assert read_csv(Path("b.csv")) == read_csv(Path("a.csv"))
    assert command(*sweep) == 0 and "0 still to train" in capsys.readouterr().out

    assert command("resume", "study/preset=oracle,seed=2", "n_itr=2") == 0
    assert command("report", "study", "--tasks", 3) == 0
    shown = capsys.readouterr()
    assert shown.err.count("testing") == 1 and "from one seed has no interval" in shown.out
    assert "| oracle, n_itr=2 | 1 | 16 |" in shown.out and "| promp | 2 |" in shown.out


def test_a_run_without_a_checkpoint_is_named(capsys):
    Run.create("point", TINY, "study/a").train(), Run.create("point", TINY | {"seed": 2}, "study/b")
    assert command("report", "study", "--tasks", 2, "--label", "Ours") == 0
    shown = capsys.readouterr()
    assert "| Ours | 1 |" in shown.out and "study/b has no checkpoint" in shown.err
    assert command("report", "study", "--format", "word") == 2


@pytest.mark.slow
def test_every_condition_that_differs_is_a_column():
    Run.create("point", TINY | {"label": "a"}, "study/a").train()
    keys = {"label": "b", "env": "MetaPointEnvCorner", "env_args": {"corner": 3}, "n_itr": 4}
    keys |= {"max_path_length": 5, "adaptation_episodes": 2}
    Run.create("point", TINY | keys, "study/b").train()
    next(rows := Run.create("point", TINY | keys | {"seed": 2}, "study/c").iterations())
    rows.close()
    assert command("report", "study", "--tasks", 3, "--out", "a.csv") == 0
    names = "group", "env", "env_args", "max_path_length", "adaptation_episodes", "trained"
    assert [[row[name] for name in (*names, "task_set")] for row in read_csv(Path("a.csv"))] == [
        ["a", "MetaPointGoalEnv", "", "6", "3", "100%", "1"],
        ["b", "MetaPointEnvCorner", '{"corner": 3}', "5", "2", "100%", "2"],
        ["b", "MetaPointEnvCorner", '{"corner": 3}', "5", "2", "25%", "2"],
    ]


@pytest.mark.slow
def test_stored_runs_are_tested_anew_on_one_set_of_tasks(capsys):
    shutil.copytree(DATA / "sweep-format-3", "old")
    assert command("plot", "old", "--adaptation") == 0
    assert command("test", "old/preset=cavia,seed=1", "--tasks", 3) == 0
    assert command("plot", "old", "--adaptation") == 2
    assert "the release that made them" in capsys.readouterr().err
    assert command("report", "old", "--tasks", 3) == command("plot", "old", "--adaptation") == 0
    assert len({path.read_text() for path in Path("old").glob("*/test/tasks.json")}) == 1


def test_a_users_label_stays_text():
    Run.create("point", TINY, "a").train()
    table = meta_rl.report("a", labels=[r"=a_b|50% & $x^2$ \{"], tasks=2, steps=0)
    table["before"] = -1.5
    varied = table.assign(env_args="=a-b & c")
    assert r"env\_args \\" in tables.latex(varied) and r"& =a-b \& c \\" in tables.latex(varied)
    assert tables.csv(varied).splitlines()[1].endswith(",'=a-b & c")
    assert r"| =a_b\|50% \& \$x^2\$ \\{ | 1 | 288 | 0.0 | -1.50 |" in tables.markdown(table)
    wanted = r"=a\_b\textbar{}50\% \& \$x\textasciicircum{}2\$ \textbackslash{}\{ & 1 & 288 &"
    assert wanted in tables.latex(table) and "& $-$1.50 &" in tables.latex(table)
    assert tables.csv(table).splitlines()[1].startswith("'=a_b")
    table.attrs["caption"] = tables.caption(table, "<b>", False, {"label": "a\nb"})
    assert "The score is \\<b\\>." in tables.markdown(table) and "\n" not in table.attrs["caption"]
    assert "rank" not in table.attrs["caption"]
    two = pd.concat([table, table.assign(group="other")]).assign(wrong_task=1.0)
    assert "does not rank methods" in tables.caption(two, "return", False, {})


@pytest.mark.slow
def test_a_metric_takes_the_place_of_the_return(capsys):
    keys = TINY | {"env": "HalfCheetahRandDirecEnv", "inner_lr": 5}
    for seed in (1, 2):
        Run.create("point", keys | {"seed": seed}, f"study/{seed}").train()
    table = meta_rl.report("study", "Distance", tasks=4)
    tests = [Results.read(Path(f"study/{seed}/test")).table for seed in (1, 2)]
    cells = {"before": ("Distance", 0), "after": ("Distance", 1)}
    for cell, (key, step) in (cells | {"wrong_task": ("wrong_task_Distance", 1)}).items():
        assert table[cell][0] == pytest.approx(np.mean([test[key][:, step] for test in tests]))
    assert command("report", "study", "--column", "Distance", "--out", "a.csv") == 0
    pd.testing.assert_frame_equal(pd.read_csv("a.csv"), table)
    (axes,) = meta_rl.plot("study", columns="length", adaptation=True).axes  # which is not logged
    assert axes.get_ylabel() == "length" and list(axes.lines[0].get_ydata()) == [6, 6]
    capsys.readouterr()
    assert command("report", "study", "--column", "distance") == 2
    assert command("plot", "study", "--column", "distance") == 2
    assert capsys.readouterr().err.count("did you mean 'Distance'") == 2
    assert command("test", "study/1", "--tasks", 4) == 0
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Distance"))
    assert float(row.split()[1]) == pytest.approx(tests[0]["Distance"][:, 0].mean(), rel=0.05)


@pytest.mark.slow
def test_seeds_that_were_tested_differently_are_not_averaged(capsys):
    for seed in (1, 2):
        (run := Run.create("point", TINY | {"seed": seed}, f"study/{seed}")).train()
        run.test(tasks=seed)
    assert command("report", "study") == 0
    assert [len(Results.read(Path(f"study/{seed}/test")).returns) for seed in (1, 2)] == [40, 40]
    run.test(tasks=2, split="validation")
    assert command("plot", "study", "--adaptation") == 2
    assert "differ in split" in capsys.readouterr().err
    assert command("report", "study", "--out", "study/1/progress.csv") == 2


def test_a_key_can_be_for_one_label_and_the_caption_says_so(monkeypatch, capsys):
    monkeypatch.setattr(launchers, "on_this_machine", helpers.one_by_one)
    assert command("sweep", "promp,blind", *SMALL, "seed=1", "--out", "study") == 0
    report = "report", "study", "--tasks", 3
    assert command(*report, "--out", "plain.csv") == 0
    assert command(*report, "--with", "blind:inner_lr=0.5", "--out", "tuned.csv") == 0
    assert "The tests had blind:inner_lr=0.5." in capsys.readouterr().err
    (blind, promp), (tuned, same) = read_csv(Path("plain.csv")), read_csv(Path("tuned.csv"))
    alone = Run.open("study/preset=blind,seed=1", {"inner_lr": 0.5}).test(tasks=3)
    assert float(tuned["after"]) == alone[:, 1].mean() != float(blind["after"])
    assert (tuned["group"], tuned["test_keys"]) == ("blind, fine-tuned", '{"inner_lr": 0.5}')
    assert same["after"] == promp["after"]
    assert command(*report, "--steps", 2, "--with", "inner_lr=0.5") == 0
    assert "| blind | 1 |" in capsys.readouterr().out
    assert (
        command(*report, "--fine-tune") == 0 and "| blind, fine-tuned |" in capsys.readouterr().out
    )
    assert command(*report, "--with", "blnd:inner_lr=0.5") == 2
    assert "has the label 'blnd'" in capsys.readouterr().err

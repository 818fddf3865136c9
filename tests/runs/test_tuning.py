"""`meta-rl tune`"""

from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import RL2, command, eventually, one_by_one, start, trained

from meta_rl import Run
from meta_rl.runs import launchers, validation
from meta_rl.runs.search_space import Space

pytestmark = pytest.mark.usefixtures("tiny")
SEARCH = "tune", "tiny.json", "inner_lr=1e-3:10:log", "--out", "out"


def trials():
    return pd.read_csv("out/trials.csv")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["inner_lr=1:0.1"], "from the lower end to the higher"),
        (["inner_lr=0:1:log"], "has to lie above zero"),
        (["inner_lr=0.1:1:lin"], "LOW:HIGH or LOW:HIGH:log"),
        (["inner_lr=-1:1"], "inner_lr=-1"),
        (["iner_lr=0.1:1"], "did you mean 'inner_lr'"),
        (["step_size=0.1:1"], "does not apply"),
        (["inner_lr=0.1"], "give a range"),
        (["max_path_length=3:9"], "changes what is scored"),
        (["threads=1,2"], "no effect on this training"),
        (["algo=ppo", "inner_lr=0.1:1"], "no effect on this training"),
        (["hidden_sizes=3:9"], "list its choices"),
        (["hidden_sizes=4,4"], "a list takes brackets"),
        (["inner_lr=0.1:1", "seed=1:9"], "lists the fresh seeds"),
    ],
)
def test_a_search_is_checked_before_any_work(words, message, capsys):
    assert command("tune", "tiny.json", *words, "--out", "out") == 2
    assert message in capsys.readouterr().err and not Path("out").exists()


def test_a_draw_keeps_three_digits_of_its_range():
    space = Space("tiny.json", ["discount=0.999:0.9999", "inner_lr=1e-5:1:log"])
    draws = {"discount": 0.99912345, "inner_lr": 1.23456e-4}
    assert space.rounded(draws) == {"discount": 0.999123, "inner_lr": 1.23e-4}


def test_a_memory_is_scored_on_every_episode_of_its_trial():
    (run := Run.create("tiny.json", RL2, "run")).train()
    returns = run.test(split="validation", tasks=20)
    assert validation.score(run.experiment) == pytest.approx(returns.mean())


@pytest.mark.slow
def test_a_search_finds_a_known_peak_and_prunes_the_rest(monkeypatch, capsys):
    def score(experiment):
        return -abs(np.log10(experiment.settings["inner_lr"] / 0.02))

    monkeypatch.setattr(launchers, "on_this_machine", one_by_one)
    monkeypatch.setattr(validation, "score", score)
    assert command(*SEARCH, "n_itr=3", "num_ppo_steps=1:2", "seed=7", "--trials", 14) == 0
    table, best = trials(), Run.open(next(Path("out").glob("fresh-*/seed=7")))
    assert list(table["trial"]) == list(range(14)) and set(table["num_ppo_steps"]) == {1, 2}
    assert 0.01 < best.experiment.settings["inner_lr"] < 0.04
    assert f"earns {table['score'].max():.3g}"[:11] in capsys.readouterr().out
    pruned = table[table["status"] == "pruned"]
    assert len(pruned) and pruned["score"].max() < table["score"].max()
    assert {Run.open(f"out/{name}").trainer.itr for name in pruned["run"]} == {1}
    again = Run.create("out/best.yaml", {"seed": 7}, "again")
    assert again.experiment.to_json() == best.experiment.to_json()


@pytest.mark.slow
def test_a_trial_that_diverges_or_cannot_start_is_recorded(monkeypatch):
    monkeypatch.setattr(launchers, "on_this_machine", one_by_one)
    words = "learning_rate=1e-3,1e30", "learn_std=true,false", "state_dependent_std=false,true"
    words += ("seed=1",)
    assert command("tune", "tiny.json", *words, "label='=x'", "--trials", 8, "--out", "out") == 0
    table = trials()
    impossible = table["state_dependent_std"] & ~table["learn_std"]
    assert set(table["status"][impossible]) == {"failed"}
    assert set(table["status"][~impossible & (table["learning_rate"] > 1)]) == {"diverged"}
    assert "learning_rate: 0.001\n" in Path("out/best.yaml").read_text()


@pytest.mark.slow
def test_a_killed_search_loses_no_trial_and_repeats_none(monkeypatch, capsys):
    words = *SEARCH, "n_itr=40", "seed=3", "--jobs", 1
    process, log = start(*words, "--trials", 3), Path("out/trial-001/progress.csv")
    eventually(lambda: log.exists() and log.read_text().count("\n") > 3)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill(), process.wait()
    eventually(lambda: not any(c.is_running() and c.status() != "zombie" for c in children))
    before, written = trials(), Path("out/trial-000/checkpoint.pt").stat().st_mtime_ns
    assert list(before["status"]) == ["finished", "running"]
    monkeypatch.setattr(launchers, "on_this_machine", one_by_one)
    assert command(*words, "--trials", 3) == 0
    table = trials()
    assert list(table["inner_lr"][:2]) == list(before["inner_lr"])
    assert table["inner_lr"].nunique() == 3 and set(table["status"]) == {"finished"}
    assert Path("out/trial-000/checkpoint.pt").stat().st_mtime_ns == written
    resumed = Run.open("out/trial-001")
    params, _ = trained(seed=10_001, n_itr=40, inner_lr=table["inner_lr"][1])
    np.testing.assert_array_equal(resumed.trainer.policy.params, params)
    assert table["score"][1] == pytest.approx(
        resumed.test(split="validation", tasks=20)[:, 1].mean()
    )
    assert command(*SEARCH, "n_itr=41") == 2 and "other keys" in capsys.readouterr().err

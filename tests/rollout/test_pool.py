"""The pool of workers on this machine."""

import contextlib
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import EVERY_KIND, LineEnv, build, eventually, start, timeless, trained
from hypothesis import given
from hypothesis import strategies as st

from meta_rl import Baseline, Run, Shard, UserError, Workers, logger
from meta_rl.data import checkpoint
from meta_rl.envs import MetaPointGoalEnv
from meta_rl.rollout.workers.pool import in_shares
from meta_rl.rollout.workers.shards import default_shards
from meta_rl.util.formats import read_csv
from meta_rl.util.runtime import Runtime

TWO = {"num_shards": 2, "threads": 2}


@given(st.integers(0, 50), st.integers(1, 20))
def test_shares_hold_everything_once_and_differ_by_one_at_most(count, parts):
    shares = in_shares(count, parts)
    assert [item for share in shares for item in share] == list(range(count))
    assert len(shares[0]) == count // parts >= max(map(len, shares)) - 1


@pytest.mark.slow
def test_a_worker_that_the_command_started_early_finds_the_users_module():
    Path("mine.py").write_text("import meta_rl\nclass Mine(meta_rl.envs.MetaPointGoalEnv): ...")
    keys = {"n_itr": 1, "meta_batch_size": 2, "max_path_length": 3, "num_shards": 2}
    words = [f"{key}={value}" for key, value in keys.items()]
    command = [Path(sys.executable).with_name("meta-rl"), "train", "point", "env=mine:Mine"]
    subprocess.run([*command, *words, "threads=2", "--out", "run"], check=True)
    (alone := Run.create("point", keys | {"threads": 1}, "alone")).train()
    saved = [checkpoint.load(Path(folder, "checkpoint.pt")) for folder in ("run", alone.folder)]
    np.testing.assert_equal(*(each["policy"] for each in saved))


def test_the_default_shards_follow_the_batch_and_not_the_machine():
    sizes = [1, 4499, 4500, 17_999, 18_000, 72_000, 300_000]
    assert [default_shards(steps, 1000) for steps in sizes] == [1, 1, 2, 2, 4, 8, 16]
    assert [default_shards(300_000, copies) for copies in (5, 127, 128, 256)] == [2, 2, 4, 8]
    large = {"meta_batch_size": 40, "rollouts_per_meta_task": 20, "max_path_length": 100}
    assert [build(**large, threads=n).shard_count for n in (1, 64)] == [8, 8]
    assert build(**large | {"meta_batch_size": 3, "rollouts_per_meta_task": 999}).shard_count == 3
    # A hook's figures could only be averaged, and a user's baseline may learn as it goes.
    assert build(**large, env="helpers:Talkative").shard_count == 1
    assert build(**large, baseline=f"{__name__}:Creeping").shard_count == 1


class Creeping(Baseline):
    """A baseline that keeps a state."""

    def __init__(self):
        self.fits = []

    def fit(self, paths, target_key="returns"):
        self.fits.append(1)

    def predict(self, path):
        return len(self.fits) * np.arange(len(path["observations"]))


class Chatty(LineEnv):
    def set_task(self, task):
        super().set_task(task)
        logger.logkv("LastGoal", task)


class Lucky(LineEnv):
    """It tells of a success only when there is one, which is in its first task."""

    def sample_tasks(self, n):
        return list(range(n))

    def step(self, action):
        return self.x, 0, False, False, {} if self.goal else {"success": True, "reward_won": 1}


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_a_shard_without_a_success_counts_its_failures(shards):
    row = trained(env=f"{__name__}:Lucky", num_shards=shards)[1][0]
    assert (row["Step_0-success"], row["Step_0-reward_won_sum"]) == (1 / 4, 6 / 4)


BONUS = 0


class Levels(MetaPointGoalEnv):
    level = base = 0

    def transition(self, *arrays):
        moved, reward, ended = super().transition(*arrays)
        return moved, 0 * reward + self.level + self.base + BONUS, ended


@pytest.mark.slow
def test_a_scripts_edits_reach_every_shard(monkeypatch):
    trainer = build(**TWO, env=f"{__name__}:Levels", n_itr=5)
    edits = [(trainer.env.unwrapped, "level", 10), (Levels, "base", 100)]
    edits += [(sys.modules[__name__], "BONUS", 1000), (trainer.sampler, "stated_path_length", 2)]
    monkeypatch.setitem(globals(), "BONUS", 1)
    returns = []
    for row in trainer.iterations():
        returns.append(row["Step_0-MinReturn"])
        if edits:
            monkeypatch.setattr(*edits.pop(0))
    assert returns == [6, 66, 666, 6660, 2220]


SCRIPT = """
import meta_rl
from meta_rl.data import checkpoint
from meta_rl.envs import MetaPointGoalEnv

LEVEL = 1

class Own(MetaPointGoalEnv):
    def transition(self, *arrays):
        moved, reward, ended = super().transition(*arrays)
        return moved, 0 * reward + LEVEL, ended

keys = {"env": "__main__:Own", "num_shards": 2, "threads": 2}
for row in meta_rl.Run.create("tiny.json", keys).iterations():
    print(row["Step_0-MinReturn"])
    LEVEL = 10
"""


@pytest.mark.slow
def test_a_global_of_the_script_itself_reaches_every_shard(tiny):
    Path("script.py").write_text(SCRIPT)
    assert subprocess.check_output([sys.executable, "script.py"]).split() == [b"6.0", b"60.0"]


def test_shards_leave_the_baseline_fitted_to_the_last_task_and_the_programs_generators_alone():
    (one := build(n_itr=1)).train()
    (two := build(n_itr=1, num_shards=2)).runtime = Runtime(1)  # as if it were made by hand
    before = random.getstate(), torch.get_rng_state().tolist()
    two.train()
    assert before == (random.getstate(), torch.get_rng_state().tolist())
    weights = [trainer.processor.baseline.weights for trainer in (one, two)]
    np.testing.assert_allclose(*weights, rtol=1e-2, atol=1e-2)


def test_a_process_that_may_start_no_others_does_all_shards_itself(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    np.testing.assert_equal(trained(**TWO), trained(num_shards=2))


def workers_of(process):
    return [child for child in process.children() if "LokyProcess" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_every_method_gives_the_same_bits_on_any_number_of_workers(monkeypatch):
    own = [{"baseline": f"{__name__}:Creeping"}, {"env": f"{__name__}:Chatty"}]
    with contextlib.closing(build(num_shards=3, threads=3).make_workers()) as team:
        processes = team.new_workers()  # starting them takes seconds, so all cases share them
    for process in processes:
        monkeypatch.setattr(process, "close", lambda: None)
    monkeypatch.setattr(Workers, "new_workers", lambda self: processes[: len(self.shares)])
    for k, keys in enumerate(EVERY_KIND + own):
        found = []
        for threads in 1, 2 + k % 2:
            trainer, rows = build(**keys | {"num_shards": 3, "threads": threads}), []
            trainer.train(rows.append)
            (state := timeless(trainer.state_dict()))["policy"].pop("fixed", None)
            found.append((state, list(map(timeless, rows))))
        np.testing.assert_equal(found[1], found[0], str(keys))
    for process in processes:
        type(process).close(process)


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_changes_nothing():
    trainer, before = build(**TWO), psutil.Process().children()
    with contextlib.closing(trainer.iterations()) as rows:
        next(rows)
        (worker,) = set(workers_of(psutil.Process())) - set(before)
        worker.kill()
        next(rows)
    np.testing.assert_array_equal(trainer.algo.meta_params, trained(num_shards=2)[0])
    assert not set(workers_of(psutil.Process())) - set(before)


@pytest.mark.slow
@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGTERM])
def test_no_worker_outlives_a_stopped_run(sign):
    keys = "threads=2", "num_shards=2", "max_path_length=2", "max_steps=1e9"
    process = start("train", "cavia", *keys, "--out", "run")
    eventually(Path("run/checkpoint.pt").exists)
    (worker,) = workers_of(psutil.Process(process.pid))
    process.send_signal(sign)
    process.wait()
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert "Traceback" not in process.stderr.read()
    if sign == signal.SIGTERM:
        assert Run.open("run").trainer.itr == len(read_csv(Path("run/progress.csv")))


@pytest.mark.slow
def test_spare_cores_chance_errors_and_prose_across_processes(capsys):
    def inverse(shard, zero):
        return 6 // (shard.rank + 1 - zero)

    def drawn(team):
        team.seeds = np.random.default_rng(0)
        return team.map(lambda shard: np.random.rand()), np.random.rand()

    shards = [Shard(None, rank=rank) for rank in range(2)]
    with contextlib.closing(Workers(shards, Runtime(threads=5))) as team:
        (here, threads), (there, same) = team.map(lambda shard: (os.getpid(), Runtime().threads))
        assert here == os.getpid() != there and threads == same == 2
        assert drawn(team) == drawn(Workers(shards))
        logger.configure(format_strs="stdout")
        team.map(lambda shard: logger.log("shard", shard.rank))
        assert capsys.readouterr().out == "shard 0\nshard 1\n"
        for zero in (2, 1):  # in the other process, and then in this one
            with pytest.raises(ZeroDivisionError):
                team.map(inverse, zero)
        assert team.map(inverse, 0) == [6, 3]
        with pytest.raises(UserError, match="set num_shards=1"):
            team.map(inverse, threading.Lock())

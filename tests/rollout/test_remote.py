"""Ray workers and sweeps on a cluster of two real nodes, which stays on 127.0.0.1."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import networks  # noqa: F401  (before any worker starts, since only imported files are sent)
import numpy as np
import pytest
import torch
from helpers import EVERY_KIND, ONE, build, command, start, timeless, trained, write_manuals_files

from meta_rl import Run, Sweep, UserError
from meta_rl.rollout.workers import connection
from meta_rl.rollout.workers import remote as workers
from meta_rl.rollout.workers.users_files import UsersFiles
from meta_rl.util.formats import read_csv

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tiny")]

OWN_ENV = """
from meta_rl import MujocoFamily

class Own(MujocoFamily):
    horizon = 6

    def __init__(self, file="robot.xml"):
        self.model_file = file
        super().__init__()

    def sample_tasks(self, n):
        return list(range(n))

    def reward_terms(self, sim, velocity, action, task):
        return {"speed": task * sim.subtree_linvel[:, 1, 0]}  # for which it is compiled again
"""
ROBOT = """<mujoco>
  <compiler meshdir="{meshes}"/>
  <asset><mesh name="wedge" file="wedge.obj"/></asset>
  <worldbody>
    <body><joint name="x" type="slide" axis="1 0 0"/><geom type="mesh" mesh="wedge"/></body>
  </worldbody>
  <include file="parts/motor.xml"/>
</mujoco>"""
MOTOR = '<mujoco><actuator><motor joint="x" gear="99" ctrlrange="-1 1"/></actuator></mujoco>'
WEDGE = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
CASUALTIES = """
import os, pathlib, meta_rl
from meta_rl.envs import FreePointEnv, MetaPointGoalEnv

def die_once(name):
    marker = pathlib.Path({folder!r}, name)
    if os.getpid() != {driver} and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), 9)

class Dying:
    steps = 0

    def transition(self, *arrays):
        self.steps += 1
        if self.steps == 15:
            die_once("sampling")
        return super().transition(*arrays)

class Goal(Dying, MetaPointGoalEnv): pass

class Free(Dying, FreePointEnv): pass

class Algo(meta_rl.ProMP):
    def descend(self, objective, params):
        params = super().descend(objective, params)
        objective.workers.map(lambda shard: shard.rank and die_once("update"))
        return params
"""


TWO = {"num_shards": 2, "ray_workers": 2}
NODE = {"num_cpus": 2, "object_store_memory": 2**27}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with connection.confined(tmp_path_factory.mktemp("home")):
        from ray.cluster_utils import Cluster

        cluster = Cluster(True, head_node_args=NODE | {"include_dashboard": False})
        try:
            cluster.add_node(**NODE)
            assert cluster.address.startswith("127.0.0.1:")
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def address(cluster):
    return cluster.address


@pytest.fixture
def robot(module, monkeypatch):
    """A user's robot. Once its files have been read for the cluster, they are gone from disk."""
    Path("parts/meshes").mkdir(parents=True)
    Path("parts/meshes/wedge.obj").write_text(WEDGE)
    Path("parts/motor.xml").write_text(MOTOR)
    Path("robot.xml").write_text(ROBOT.format(meshes=Path("parts/meshes").absolute()))
    module(OWN_ENV)
    shutil.copytree(".", "copy")
    read = UsersFiles.read

    def vanishing(models):
        files = read(models)
        shutil.rmtree("parts"), Path("robot.xml").unlink(), Path("mine.py").unlink()
        return files

    monkeypatch.setattr(UsersFiles, "read", vanishing)
    return lambda: shutil.copytree("copy", ".", dirs_exist_ok=True)


def test_ray_gives_a_local_runs_bits(address, monkeypatch):
    with connection.connected(address, 2):
        team = build(num_shards=3, ray_workers=2, ray_address=address).make_workers()
        actors = list(team.others)  # starting them takes seconds, so all cases share them
        with monkeypatch.context() as patch:
            patch.setattr(
                workers.RayWorkers, "new_workers", lambda self: actors[: len(self.shares)]
            )
            patch.setattr(workers.RayWorker, "close", lambda self: None)
            for k, keys in enumerate(EVERY_KIND[::3]):
                on_ray = {"ray_workers": 1 + k % 2, "ray_address": address}
                expected = trained(**keys, num_shards=3)
                np.testing.assert_equal(
                    trained(**keys, **on_ray, num_shards=3), expected, str(keys)
                )
        team.close()


def test_the_manuals_method_and_effect_train_on_ray(address, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_manuals_files()
    keys = {"algo": "correlate:Correlate", "wrappers": "sticky:Sticky", "passes": 2}
    keys |= {"num_shards": 2}
    local, spread = build(**keys), build(**keys, ray_workers=2, ray_address=address)
    local.train(), spread.train()
    sys.modules.pop("correlate"), sys.modules.pop("sticky")
    np.testing.assert_array_equal(spread.policy.params, local.policy.params)


def test_traffic_does_not_grow_with_the_episodes_and_errors_keep_their_kind(address):
    keys = {"env": "HalfCheetahRandDirecEnv", "hidden_sizes": [64, 64], "num_shards": 1}
    trainer, traffic = build(**keys, ray_workers=1, ray_address=address), []
    with contextlib.closing(trainer.make_workers()) as team:
        trainer.iterate(team)
        for steps in (3, 300):
            team.map(lambda shard, n: setattr(shard.sampler, "stated_path_length", n), steps)
            team.traffic = 0
            trainer.iterate(team)
            traffic.append(team.traffic)
            assert team.env_steps == 2 * 4 * 3 * steps
        with pytest.raises(UserError, match="expected 4 tasks"):
            team.map(lambda shard: shard.sampler.set_tasks([]))
    assert traffic[1] == pytest.approx(traffic[0], abs=100) and traffic[0] < 10**6


@pytest.mark.parametrize(
    ("keys", "losses"),
    [
        ({"env": "mine:Goal", "algo": "mine:Algo"}, 2),
        (ONE | {"env": "mine:Free", "max_epochs": 1}, 1),
    ],
)
def test_a_killed_worker_is_replaced_and_changes_nothing(keys, losses, address, module):
    module(CASUALTIES.format(folder=str(Path.cwd()), driver=os.getpid()))
    expected, log = trained(**keys, num_shards=2)
    run = Run.create("tiny.json", keys | TWO | {"ray_address": address})
    rows = []
    run.train(rows.append)
    assert (run.folder / "log.txt").read_text().count("repeating iteration") >= losses
    np.testing.assert_array_equal(run.trainer.policy.params, expected)
    assert list(map(timeless, rows)) == log


def test_a_users_robot_reaches_both_nodes_and_the_run_resumes_without_ray(address, robot):
    keys = {"env": "mine:Own", "env_args": {"file": str(Path("robot.xml").absolute())}}
    expected = trained(**keys, num_shards=2, n_itr=3)[0]
    keys |= TWO | {"worker_threads": 2, "ray_address": address}  # so one is on each node
    (run := Run.create("tiny.json", keys)).train()
    robot()
    rest = Run.resume(run.folder, {"ray_workers": 0, "n_itr": 3})
    rest.train()
    np.testing.assert_array_equal(rest.trainer.policy.params, expected)


def test_a_sweep_comes_back_from_the_cluster(address, robot):
    choices = {"env": ["mine:Own"], "inner_lr": [0.1, 1e38], "threads": [2]}
    expected = trained(env="mine:Own")[0]
    sweep = Sweep("tiny.json", choices, "out")
    for name in sweep.runs:  # the driver needs the files to begin each run's folder
        sweep._job(name)
    good, bad = sweep.run(ray=address)
    robot()
    assert (good["status"], bad["status"]) == ("finished", "failed")
    np.testing.assert_array_equal(Run.open(f"out/{good['run']}").trainer.policy.params, expected)
    assert len(read_csv(Path("out", good["run"], "progress.csv"))) == 2
    assert "not finite" in Path("out", bad["run"], "log.txt").read_text()


def test_a_run_outlives_a_node_of_a_full_cluster(cluster):
    expected, extra = trained(num_shards=3)[0], [cluster.add_node(**NODE)]
    keys = {"num_shards": 3, "ray_workers": 3, "worker_threads": 2, "ray_address": cluster.address}
    run = Run.create("tiny.json", keys)
    run.train(lambda row: extra and cluster.remove_node(extra.pop()))
    assert "workers share its cores" in (run.folder / "log.txt").read_text()
    np.testing.assert_array_equal(run.trainer.policy.params, expected)


def test_a_sweep_sends_a_lost_run_again(address, module):
    module(CASUALTIES.format(folder=str(Path.cwd()), driver=os.getpid()))
    (row,) = Sweep("tiny.json", {"env": ["mine:Goal"]}, "out").run(ray=address)
    assert row["status"] == "finished" and Path("sampling").exists()
    found = Run.open(f"out/{row['run']}").trainer.policy.params
    np.testing.assert_array_equal(found, trained(env="mine:Goal")[0])


def test_a_search_starts_a_private_instance_twice():
    """Once for its trials, and once for the fresh seeds."""
    words = "tune", "tiny.json", "inner_lr=0.1:1", "seed=1", "--trials", 1, "--out", "out"
    process = start(*words, "--ray", "local")
    assert process.wait() == 0, process.stderr.read()
    (row,), run = read_csv(Path("out/trials.csv")), Run.open("out/trial-000")
    assert float(row["score"]) == run.test(split="validation", tasks=20)[:, 1].mean()


def test_what_ray_starts_imports_no_torch():
    code = "import sys, meta_rl.rollout.workers.nodes; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["meta-rl", "mujoco"])
def test_a_node_with_another_version_is_refused(name, address, monkeypatch):
    (info := Path(f"ours/{name.replace('-', '_')}-0.0.1.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 0.0.1")
    monkeypatch.setattr(connection, "_checked", set())
    with connection.connected(address, 1):
        monkeypatch.syspath_prepend("ours")  # after joining, so that the nodes do not get it
        with pytest.raises(UserError, match=f"has {name} .*, and this machine has 0.0.1"):
            trained(ray_workers=1, ray_address=address)


def test_a_cluster_without_room_says_so(address, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE", 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(UserError, match="0 workers of 1 cores and a GPU"):
        Sweep("tiny.json", {"device": ["cuda"]}, "out").run(ray=address)
    monkeypatch.setattr(connection, "PATIENCE", 5)
    with pytest.raises(UserError, match="can place 2 workers of 2 cores each, not 3"):
        trained(num_shards=3, ray_workers=3, worker_threads=2, ray_address=address)
    monkeypatch.setattr(workers, "PATIENCE", 1)
    with connection.connected(address, 1) as ray:
        ray.get(ray.util.placement_group([{"CPU": 2}] * 2).ready())
        with pytest.raises(UserError, match="did not place 1 workers"):
            trained(ray_workers=1, ray_address=address)


def test_bad_addresses_and_a_missing_extra(capsys, monkeypatch):
    with socket.socket() as closed:  # bound by us, but not listening
        closed.bind(("127.0.0.1", 0))
        dead = f"127.0.0.1:{closed.getsockname()[1]}"
        for words, message in [
            (["ray_workers=1", f"ray_address={dead}"], "cannot reach a Ray cluster"),
            (["ray_workers=1", "ray_address=auto"], "HOST:PORT"),
            (["ray_workers=4", "worker_threads=8000"], "cannot place"),
            ([f"ray_address={dead}"], "does not apply"),
        ]:
            assert command("train", "tiny.json", *words) == 2
            assert message in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ray", None)
    assert command("train", "tiny.json", "ray_workers=1") == 2
    assert 'pip install ".[ray]"' in capsys.readouterr().err

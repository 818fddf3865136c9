"""A user's robot on a head and two nodes that cannot see the user's files. It needs Linux.

    python benchmarks/cluster.py

The cluster stays on 127.0.0.1. It runs in a mount namespace of its own, in which an empty folder
covers the user's. Each line that is printed is a check, and the exit code says whether all held.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from meta_rl.rollout.workers.connection import LOOPBACK, SILENT, confined

FILES = {
    "robot.py": """
from pathlib import Path
from meta_rl import MujocoFamily

class Robot(MujocoFamily):
    model_file, horizon = Path(__file__).with_name("model") / "robot.xml", 50

    def sample_tasks(self, n):
        return [(-1) ** k for k in range(n)]

    def reward_terms(self, sim, velocity, action, task):
        return {"speed": task * sim.subtree_linvel[:, 1, 0]}
""",
    "model/robot.xml": """<mujoco>
  <compiler meshdir="../meshes"/>
  <asset><mesh name="wedge" file="wedge.obj"/></asset>
  <worldbody>
    <body><joint name="x" type="slide" axis="1 0 0"/><geom type="mesh" mesh="wedge"/></body>
  </worldbody>
  <include file="motor.xml"/>
</mujoco>""",
    "model/motor.xml": '<mujoco><actuator><motor joint="x" gear="99"/></actuator></mujoco>',
    "meshes/wedge.obj": "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n",
}
KEYS = ["env=robot:Robot", "num_shards=4", "n_itr=20"]


def serve(users, home):
    """The cluster. A line on stdin kills a node, and the end of stdin stops it."""
    subprocess.run(["mount", "-t", "tmpfs", "none", users], check=True)
    assert not list(Path(users).iterdir())
    with confined(home):
        from ray.cluster_utils import Cluster

        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        try:
            nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
            print(cluster.address, flush=True)
            for _ in sys.stdin:
                cluster.remove_node(nodes.pop(), allow_graceful=False)
        finally:
            cluster.shutdown()


def start(*words):
    command = [sys.executable, "-m", "meta_rl", *words]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def after_two_iterations(process, folder):
    log = Path(folder, "progress.csv")
    while process.poll() is None and (not log.exists() or log.read_text().count("\n") < 3):
        time.sleep(0.01)
    return process


def same_as_local(folder):
    from meta_rl import Run

    ours, local = (Run.open(name, {"ray_workers": 0}).trainer for name in (folder, "local"))
    return ours.itr == local.itr and np.array_equal(ours.policy.params, local.policy.params)


def actors(cluster):
    found = []
    for process in psutil.Process(cluster.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * ("RayActor" in " ".join(process.cmdline()))
    return found


def traffic(address):
    from meta_rl import Run

    keys = {"env": "robot:Robot", "num_shards": 4, "ray_workers": 2, "ray_address": address}
    for steps in 10, 1000:
        trainer = Run.create("cavia", keys | {"max_path_length": steps}, f"{steps}").trainer
        with contextlib.closing(trainer.make_workers()) as workers:
            trainer.iterate(workers)
            workers.traffic = 0
            trainer.iterate(workers)
            yield workers.traffic


def checks(cluster, address):
    on_ray = [*KEYS, "ray_workers=2", f"ray_address={address}"]
    start("train", "cavia", *KEYS, "--out", "local").wait()
    start("train", "cavia", *on_ray, "--out", "spread").wait()
    yield "a spread run has the local run's bits", same_as_local("spread")
    start("sweep", "cavia", *KEYS, "seed=1,2", "--out", "sweep", "--ray", address).wait()
    yield "so has a sweep's run", same_as_local("sweep/seed=1")

    short, long = traffic(address)
    said = f"an iteration sends {short:,} bytes with episodes of 10 steps, and {long:,} with 1,000"
    yield said, long < 1.001 * short

    run = after_two_iterations(start("train", "cavia", *on_ray, "--out", "cut"), "cut")
    busy = actors(cluster)
    run.kill()
    yield "no worker outlives kill -9", len(busy) == 2 and not psutil.wait_procs(busy, 30)[1]

    run = after_two_iterations(start("train", "cavia", *on_ray, "--out", "lost"), "lost")
    print(file=cluster.stdin, flush=True)
    run.wait()
    repeated = "repeating iteration" in Path("lost/log.txt").read_text()
    yield "a node that is killed changes nothing", repeated and same_as_local("lost")


def main():
    with tempfile.TemporaryDirectory() as users, tempfile.TemporaryDirectory() as home:
        for name, text in FILES.items():
            Path(users, name).parent.mkdir(exist_ok=True)
            Path(users, name).write_text(text)
        apart = ["unshare", "--mount", "--map-root-user", sys.executable, __file__, users, home]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(apart, **pipes) as cluster, contextlib.chdir(users):
            address = cluster.stdout.readline().strip()
            token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": f"{home}/.ray/auth_token"}
            os.environ |= SILENT | token | {LOOPBACK: "0"}
            held = []
            for claim, holds in checks(cluster, address):
                print("yes" if holds else "NO ", claim, flush=True)
                held.append(holds)
    sys.exit(not all(held))


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main()

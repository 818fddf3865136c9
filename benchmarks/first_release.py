"""This code beside the first release, on this machine. It needs a git clone.

python benchmarks/first_release.py same    # parameters, tests and stored folders
python benchmarks/first_release.py speed   # an iteration of cheetah-dir
python benchmarks/first_release.py demo    # all of `train cavia`, against its `train cheetah-dir`
python benchmarks/first_release.py memory  # the steps a second of `rl2`, against its `cheetah-dir`
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import typer
from torch.utils._pytree import tree_leaves

RELEASE = "73e46bb"
ROOT = Path(__file__).resolve().parents[1]
EXPERT = str(ROOT / "tests" / "data" / "point-expert.npz")
SMALL = {"meta_batch_size": 4, "rollouts_per_meta_task": 10, "max_path_length": 60}
CONFIGS = {
    "promp": ("cheetah-dir", {}),
    "maml-vpg": ("paper/hopper-params", SMALL | {"algo": "maml-vpg", "num_inner_grad_steps": 2}),
    "maml-trpo": ("paper/cheetah-dir", SMALL | {"algo": "maml-trpo"}),
    "emaml-trpo": ("tabular-mdp", {"algo": "emaml-trpo"}),
    "dice": ("point", {"algo": "dice"}),
    "ppo": ("ppo-hopper", {}),
    "npg": ("npg", {}),
    "trpo": ("trpo", {"env": "Pendulum-v1"}),
    "gail": ("gail", {"env": "FreePointEnv", "expert": EXPERT}),
    "valor": ("valor-point", {}),
}
OFFLINE = {"env": "FreePointEnv", "max_path_length": 6, "eval_episodes": 2, "model_epochs": 3}
OFFLINE |= {"actor_steps": 30, "cloning_steps": 30}

TRAIN = """
import json, sys
from pathlib import Path
from meta_rl import OfflineRun, Run

configs, offline, data = json.loads(sys.argv[1])
for name, (preset, keys) in configs.items():
    run = Run.create(preset, keys | {"n_itr": 3}, Path(name))
    run.train()
    run.test(steps=1)
for name, keys in {"crr": {}, "plas": {"vae_steps": 30}}.items():
    OfflineRun.create(data, offline | keys | {"offline_algo": name}, name).train()
"""
GO_ON = """
import json, sys
from meta_rl import Run

for name in json.loads(sys.argv[1])[0]:
    Run.resume(name, {"n_itr": 4}).train()
    Run.open(name).test(steps=2)
"""
TIME = """
import sys
from meta_rl import Run

rows = Run.create(sys.argv[1], {"n_itr": 1000}).iterations()
for _ in sys.stdin:
    row = next(rows)
    print(row["ItrTime"] / (row["n_timesteps"] / (row["Itr"] + 1)), flush=True)
"""
app = typer.Typer()


def versions(work):
    """The environment and the folder in which each version runs."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(work / "source", filter="data")
    for name, source in {"then": work / "source", "now": ROOT}.items():
        (work / name).mkdir()
        yield {"cwd": work / name, "env": os.environ | {"PYTHONPATH": str(source)}}


def contents(folder):
    """The bytes of every stored array, and every score."""
    states = [torch.load(path) for path in sorted(folder.glob("*.pt"))]
    found = [leaf.numpy().tobytes() for leaf in tree_leaves(states) if torch.is_tensor(leaf)]
    if (folder / "episodes.json").exists():
        return found, (folder / "episodes.json").read_text()
    header, *rows = (folder / "test" / "adaptation.csv").read_text().splitlines()
    released = header.split(",").index("length") + 1  # later releases may add columns
    return found, [row.split(",")[:released] for row in rows]


def compare(title, a, b):
    names = sorted(path.name for path in a.iterdir())
    different = [name for name in names if contents(a / name) != contents(b / name)]
    print(f"{title}: {len(names) - len(different)} of {len(names)} equal bit for bit", *different)
    return not different


@app.command()
def same():
    with tempfile.TemporaryDirectory() as folder:
        (then, now), order = versions(Path(folder)), json.dumps([CONFIGS, OFFLINE, EXPERT])
        for where in (then, now):
            subprocess.run([sys.executable, "-c", TRAIN, order], check=True, **where)
        good = compare("Three iterations and a test", then["cwd"], now["cwd"])
        shutil.rmtree(now["cwd"])
        shutil.copytree(then["cwd"], now["cwd"])
        for where in (then, now):
            subprocess.run([sys.executable, "-c", GO_ON, order], check=True, **where)
        good &= compare("The release's folders, resumed and tested", then["cwd"], now["cwd"])
    raise typer.Exit(0 if good else 1)


def seconds_a_step(preset, rounds):
    """[rounds] for the release's `cheetah-dir`, and for our `preset`.

    They take turns, an iteration each, so that both meet the same machine.
    """
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        runs = [
            subprocess.Popen([sys.executable, "-c", TIME, name], **pipes, **where)
            for name, where in zip(("cheetah-dir", preset), versions(Path(folder)), strict=True)
        ]
        seconds = np.zeros((rounds + 1, 2))
        for i, row in enumerate(seconds):
            for j in (0, 1) if i % 2 else (1, 0):
                runs[j].stdin.write("\n")
                row[j] = float(runs[j].stdout.readline())
        for run in runs:
            run.communicate()
    return seconds[1:].T  # the first iteration makes the envs


@app.command()
def speed(rounds: int = 40):
    then, now = seconds_a_step("cheetah-dir", rounds)
    print(f"An iteration takes {np.median(now / then):.3f} times as long: the median of {rounds}")


@app.command()
def memory(rounds: int = 20):
    then, now = 1 / seconds_a_step("rl2", rounds)
    print(
        f"{np.median(now):,.0f} steps/s against {np.median(then):,.0f}: {np.median(now / then):.2f}"
    )


@app.command()
def demo():
    """Whole commands. Ours runs before and after the release's, in case the machine drifts."""

    def seconds(preset, where):
        began, words = time.perf_counter(), [sys.executable, "-m", "meta_rl", "train", preset]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL, **where)
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        then, now = versions(Path(folder))
        first, old, last = (
            seconds("cavia", now),
            seconds("cheetah-dir", then),
            seconds("cavia", now),
        )
    print(f"{first:.1f} s and {last:.1f} s against {old:.1f} s: {(first + last) / 2 / old:.2f}")


if __name__ == "__main__":
    app()

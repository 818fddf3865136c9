"""What offline LOOP costs.

python benchmarks/offline.py decision    # the planner's time, and its bare matrix products'
python benchmarks/offline.py load        # the memory that a file of 2M rows takes to load
"""

import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import typer

from meta_rl import load_dataset
from meta_rl.envs import BATCHED_IDS
from meta_rl.nets import kernels
from meta_rl.runs import config
from meta_rl.runs.offline_experiment import OfflineExperiment
from meta_rl.util.runtime import serial_kernels

app = typer.Typer(add_completion=False)


def made_up(folder, rows):
    """A file with the cheetah's sizes, in D4RL's layout."""
    rng, path = np.random.default_rng(0), Path(folder, "data.npz")
    widths = {"observations": 17, "next_observations": 17, "actions": 6, "rewards": 1}
    arrays = {key: rng.random((rows, width), np.float32) for key, width in widths.items()}
    np.savez(path, **arrays, terminals=np.zeros(rows, bool), timeouts=np.arange(rows) % 1000 == 999)
    return path


def milliseconds(function, repeats=40):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        times.append(1000 * (time.perf_counter() - began))
    return np.median(times)


@serial_kernels()
def time_decision(name, given):
    experiment = OfflineExperiment(given)
    for _ in experiment.stages["dynamics"].train(experiment.dataset):  # sets its normalisers
        break
    planner, state = experiment.planner(experiment.grid[0]), experiment.dataset.observations[0]
    with mock.patch.object(kernels, "_product", wraps=kernels._product) as spy:
        planner(state)
    pairs = [[part.numpy().copy() for part in call.args] for call in spy.call_args_list]
    whole = milliseconds(lambda: planner(state))
    bare = milliseconds(lambda: all((a @ b).size for a, b in pairs))
    print(f"{name}: {whole:.1f} ms; its matrix products {bare:.1f} ms; ratio {whole / bare:.2f}")


@app.command()
def decision():
    with tempfile.TemporaryDirectory() as folder:
        keys = {"env": "HalfCheetah-v5", "dataset": str(made_up(folder, 2000))}
        time_decision("default", config.Config(keys))
        time_decision("published", config.load("paper/loop", keys))


@app.command()
def load():
    with tempfile.TemporaryDirectory() as folder:
        path, env = made_up(folder, 2_000_000), BATCHED_IDS["HalfCheetah-v5"]()
        tracemalloc.start()
        load_dataset(path, env)
        peak, size = tracemalloc.get_traced_memory()[1], path.stat().st_size
    print(f"a file of {size / 1e6:.0f} MB peaks at {peak / 1e6:.0f} MB: {peak / size:.2f} ×")


if __name__ == "__main__":
    app()

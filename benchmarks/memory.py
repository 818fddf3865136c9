"""Peak memory of two large jobs: `python benchmarks/memory.py`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ENV = """
import numpy as np
from gymnasium.spaces import Box
from meta_rl.envs import PointPixelsEnv

class Colour(PointPixelsEnv):
    def __init__(self):
        super().__init__(size=84)
        self.observation_space = Box(0, 255, (84, 84, 3), np.uint8)

    def observe(self, state):
        return super().observe(state).repeat(3, -1)
"""


def measure(name, words, folder):
    began = time.perf_counter()
    command = [sys.executable, "-m", "meta_rl", *words.split()]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"{name}: {usage.ru_maxrss / 1000:,.0f} MB, {time.perf_counter() - began:.0f} s")


def write_log(folder, seed, rows=100_000, columns=50):
    folder.mkdir(parents=True)
    (folder / "params.json").write_text(f'{{"env": "E", "seed": {seed}}}')
    names = ["n_timesteps", "Step_0-AverageReturn", "Step_1-AverageReturn"]
    names += [f"Other{i}" for i in range(columns - len(names))]
    table = np.random.default_rng(seed).normal(size=(rows, columns))
    table[:, 0] = 1000 * np.arange(rows)
    np.savetxt(folder / "progress.csv", table, "%.15g", ",", header=",".join(names), comments="")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "colour.py").write_text(ENV)
        sizes = "meta_batch_size=4 rollouts_per_meta_task=10 max_path_length=50 n_itr=1"
        measure("An iteration on pictures", f"train point-pixels env=colour:Colour {sizes}", folder)
        for seed in (1, 2):
            write_log(Path(folder, "long", str(seed)), seed)
        measure("A plot of two long logs", "plot long", folder)

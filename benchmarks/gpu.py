"""An iteration with device=cuda against one on the same machine's CPU, taken in turn.

python benchmarks/gpu.py ["PRESET KEY=VALUE ..." ...] [--repeats 3] [--threads N]
"""

import time
from typing import Annotated

import numpy as np
import typer

from meta_rl import logger
from meta_rl.runs import config
from meta_rl.runs.experiment import Experiment

RUNS = [
    "cavia",
    "paper/cheetah-dir",
    "paper/cheetah-dir hidden_sizes=[512,512]",
    "point-pixels",
    "rl2",
    "ppo-cheetah",
    "sac env=HalfCheetah-v5",
    "pearl-cheetah-vel",
    "paper/pearl-cheetah-vel warmup_steps=0 updates_per_step=0.02",
]


def seconds(trainer):
    """Of each iteration, and of its update."""
    began = time.perf_counter()
    for row in trainer.iterations():
        yield time.perf_counter() - began, row["Time-OuterStep"]
        began = time.perf_counter()


def main(
    runs: Annotated[list[str] | None, typer.Argument()] = None,
    repeats: int = 3,
    threads: int | None = None,
):
    logger.configure(format_strs=())
    print("iteration: cpu, cuda, ratio; update: cpu, cuda, ratio")
    for run in runs or RUNS:
        preset, *words = run.split()
        keys = config.parse_overrides(words) | {"n_itr": repeats + 1, "threads": threads}
        timers = [
            seconds(Experiment(config.load(preset, keys | {"device": device})).trainer)
            for device in ("cpu", "cuda")
        ]
        rounds = list(zip(*timers, strict=True))[1:]  # the first starts the processes and the GPU
        pairs = np.median(rounds, 0).T
        print(*(f"{cpu:7.2f} {gpu:7.2f} {cpu / gpu:5.1f};" for cpu, gpu in pairs), run, flush=True)


if __name__ == "__main__":
    typer.run(main)

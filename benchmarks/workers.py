"""How the pool of workers scales. Each figure is a median of iterations that are taken in turn.

python benchmarks/workers.py cores [PRESET ...]   # one core against two, and the serial share
python benchmarks/workers.py split [PRESET ...]   # where an iteration's time goes
python benchmarks/workers.py ray                  # two Ray workers against two local ones
"""

import collections
import contextlib
import tempfile
import time
from pathlib import Path
from typing import Annotated
from unittest import mock

import numpy as np
import typer
from mujoco.batch import Batch

from meta_rl import Run
from meta_rl.rollout.workers import pool
from meta_rl.runs import config
from meta_rl.util.processes import Process

Presets = Annotated[list[str] | None, typer.Argument(help="Each as 'PRESET KEY=VALUE ...'")]
PRESETS = ["cavia", "rl2", "identify", "go1-faults"]
app = typer.Typer(add_completion=False)
seconds = collections.Counter()


def timed(owner, name, key):
    """Adds the time that this process spends in a function to `seconds[key]`."""
    plain = getattr(owner, name)

    def counted(*args, **keys):
        began = time.perf_counter()
        try:
            return plain(*args, **keys)
        finally:
            seconds[key] += time.perf_counter() - began

    return mock.patch.object(owner, name, counted)


def in_turn(preset, variants, repeats):
    """For each variant's keys, a dict of arrays [repeats]. `all` includes the checkpoint."""
    name, *words = preset.split()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for patch in (pool, "_on_each", "shards"), (Process, "receive", "waiting"):
            stack.enter_context(timed(*patch))
        stack.enter_context(timed(Batch, "step", "physics"))
        loops, rows = [], [[] for _ in variants]
        for k, keys in enumerate(variants):
            keys = config.parse_overrides(words) | keys
            run = Run.create(name, keys, Path(folder, str(k)))
            loops.append(stack.enter_context(contextlib.closing(run.iterations())))
        for _ in range(repeats + 2):
            for loop, own in zip(loops, rows, strict=True):
                seconds.clear()
                began, row = time.perf_counter(), next(loop)
                own.append(row | seconds | {"all": time.perf_counter() - began})
    # The first starts the processes, and the second is the first with statistics.
    return [{key: np.array([row[key] for row in own[2:]]) for key in own[-1]} for own in rows]


@app.command()
def cores(presets: Presets = None, repeats: int = 20):
    """The serial share is the driver's time outside its shards and its waiting, over one core's."""
    print("one core, two, ratio, serial share, one core with one shard, two cores over physics")
    for preset in presets or PRESETS:
        variants = [{"threads": 1}, {"threads": 2}, {"threads": 1, "num_shards": 1}]
        one, two, whole = in_turn(preset, variants, repeats)
        serial = (two["all"] - two["shards"] - two["waiting"]) / one["all"]
        columns = one["all"], two["all"], one["all"] / two["all"], serial, whole["all"]
        columns += (two["all"] / (one["physics"] / 2),)
        print(f"{preset:12}", *(f"{np.median(each):6.3f}" for each in columns), flush=True)


@app.command()
def split(presets: Presets = None, repeats: int = 20):
    """The driver's milliseconds on two cores. Its waiting is also counted in the phases."""
    for preset in presets or PRESETS:
        (two,) = in_turn(preset, [{"threads": 2}], repeats)
        acting = sum(values for key, values in two.items() if key.endswith("PolicyExecTime"))
        update = two.get("Time-OuterStep", two.get("Time-Optimization"))
        parts = {"physics": two["physics"], "acting": acting}
        parts["rest of sampling"] = two["Time-Sampling"] - two["physics"] - acting
        parts["advantages and critic"] = two["Time-SampleProc"]
        parts["policy"] = update + two.get("Time-InnerStep", 0)
        parts["estimator"] = two.get("Time-Estimator", 0)
        parts |= {"rest": two["all"] - sum(parts.values()), "all": two["all"]}
        print(preset, *(f"{key} {1000 * np.median(each):.0f}," for key, each in parts.items()))


@app.command()
def ray(preset: str = "paper/cheetah-dir", repeats: int = 3):
    local, spread = in_turn(preset, [{"threads": 2}, {"ray_workers": 2}], repeats)
    columns = local["all"], spread["all"], spread["all"] / local["all"]
    print("local, Ray, ratio", *(f"{np.median(each):6.2f}" for each in columns))


if __name__ == "__main__":
    app()

"""How ProMP's cost changes with the number of tasks, the run's length, and `randomize`.

python benchmarks/scale.py tasks | memory | randomize
"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import psutil
import typer

from meta_rl import Run, logger
from meta_rl.runs import config
from meta_rl.runs.experiment import Experiment

app = typer.Typer(add_completion=False)


@contextlib.contextmanager
def started(preset, **keys):
    trainer = Experiment(config.load(preset, keys)).trainer
    logger.configure(format_strs=())
    with contextlib.closing(trainer.make_workers()) as workers:

        def iterate():
            trainer.iterate(workers)
            return logger.dumpkvs()["ItrTime"]

        yield iterate


def show(header, pairs):
    print(header)
    rows = [(first, second, second / first) for first, second in pairs]
    for row in [*rows, np.median(rows, 0)] if rows[1:] else rows:
        print(*(f"{value:8.2f}" for value in row))


def resident():
    """The MB of this process and its workers."""
    processes = psutil.Process(), *psutil.Process().children(recursive=True)
    return sum(process.memory_info().rss for process in processes) / 1e6


@app.command()
def tasks(preset: str = "paper/cheetah-dir", count: int = 40):
    """One iteration of ten times the tasks, against the mean of two before it and two after."""
    with started(preset, meta_batch_size=count) as few:
        times, small = [few(), few(), few()][1:], resident()
    with started(preset, meta_batch_size=10 * count) as many:
        large, memory = [many(), many()][1], resident()
    with started(preset, meta_batch_size=count) as few:
        times += [few(), few(), few()][1:]
    show("seconds: few tasks, many, ratio", [(np.mean(times), large)])
    show("MB of all processes: few tasks, many, ratio", [(small, memory)])


@app.command()
def memory(preset: str = "cheetah-dir", tasks: int = 2):
    """Resident memory along 300 iterations, with logs and checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        run = Run.create(
            preset, {"n_itr": 300, "meta_batch_size": tasks, "threads": 1}, Path(folder)
        )
        sizes = [resident() for _ in run.iterations()]
    print(*(f"{itr}: {sizes[itr - 1]:.0f} MB" for itr in (1, 10, 50, 100, 200, 300)), sep=", ")


@app.command()
def randomize(repeats: int = 20):
    """What drawing and applying four rules costs, as a share of an iteration of `cavia`.

    Their factors are so near to 1 that the physics itself takes no longer.
    """
    fields = "body_mass", "geom_friction", "dof_damping", "opt.gravity"
    rules = [{"field": field, "scale": [0.999, 1.001]} for field in fields]
    with started("cavia") as plain, started("cavia", randomize=rules) as varied:
        plain(), varied()
        show("plain, randomized, ratio", [(plain(), varied()) for _ in range(repeats)])


if __name__ == "__main__":
    app()

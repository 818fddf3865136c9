"""About how many minutes of one core each preset takes, for experiments/guide.py.

python benchmarks/durations.py [PRESET ...]

It times one iteration, and scales that to the preset's length. The published presets are timed on
four of their tasks, and counted as if no episode ended early.
"""

import time
from typing import Annotated

import typer

from meta_rl import logger
from meta_rl.experiments import presets
from meta_rl.runs import config
from meta_rl.runs.experiment import Experiment


def minutes(name):
    whole = Experiment(config.load(name)).trainer
    sampler, batches = whole.sampler, whole.num_inner_grad_steps + 1
    batch = sampler.num_tasks * sampler.rollouts_per_meta_task * sampler.schedule.steps
    keys = {"n_itr": 1, "threads": 1} | ({"meta_batch_size": 4} if name[:6] == "paper/" else {})
    trainer = Experiment(config.load(name, keys)).trainer
    trainer.algo.warmup_steps = 0  # so that a method with a replay is timed with its updates
    began = time.process_time()
    trainer.train()
    each = (time.process_time() - began) / trainer.n_timesteps
    return each * (whole.max_steps or whole.n_itr * batches * batch) / 60


def main(names: Annotated[list[str] | None, typer.Argument()] = None):
    logger.configure(format_strs=())
    for name in names or presets():
        if not config.load(name).values.keys() & {"offline_algo"} and name != "gail":
            print(f"{name} {minutes(name):.2g}", flush=True)


if __name__ == "__main__":
    typer.run(main)

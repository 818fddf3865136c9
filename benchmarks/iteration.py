"""An iteration's time against its bare physics, with each phase and the peak memory.

    python benchmarks/iteration.py paper/cheetah-dir [KEY=VALUE ...] [--repeats 5]

The bare physics replays each iteration's own tasks, start states and actions through
`mujoco.batch` and nothing else, on the same threads, straight after that iteration.
"""

import resource
import sys
import time
from typing import Annotated

import numpy as np
import typer
from mujoco.batch import Batch

from meta_rl import logger, set_threads
from meta_rl.runs import config
from meta_rl.runs.experiment import Experiment
from meta_rl.util.runtime import get_threads
from meta_rl.util.seeding import stream

PHASES = ("Time-Sampling", "Time-SampleProc", "Time-InnerStep", "Time-OuterStep")


def bare_seconds(sampler, episodes, stage):
    """The time that `Batch.step` takes over the steps of one batch of episodes."""
    family, size = sampler.env.unwrapped, len(episodes.lengths)
    sims = Batch(family.model, size, get_threads())
    tasks = family.batch(size, 1)
    tasks.set_tasks(sampler.tasks)
    for field, values in family.model_fields(tasks.tasks).items():
        sims.expand(field)[:] = values
        sims.set_const()
    starts, rollouts = [], sampler.rollouts_per_meta_task
    for task in range(sampler.num_tasks):
        rng = stream(sampler.seed, sampler.purpose, sampler.itr, stage, task)
        shape = (rollouts, sampler.max_path_length, sampler.policy.action_dim)
        sampler.policy.family.draw_noise(rng, shape)  # the starts follow the noise in the stream
        starts.append(family.start(rng, rollouts))
    sims.qpos[:], sims.qvel[:] = np.hsplit(np.vstack(starts), [family.model.nq])
    sims.forward()
    actions = sampler.env.env_actions(episodes.actions.astype(float))
    seconds = 0.0
    for t in range(episodes.lengths.max()):
        live = np.flatnonzero(episodes.lengths > t)
        sims.ctrl[live] = actions[episodes.row_bounds[live] + t]
        began = time.perf_counter()
        sims.step(live, family.frame_skip)
        seconds += time.perf_counter() - began
    return seconds


def main(
    preset: str, overrides: Annotated[list[str] | None, typer.Argument()] = None, repeats: int = 5
):
    trainer = Experiment(config.load(preset, config.parse_overrides(overrides or []))).trainer
    set_threads(trainer.runtime.threads)  # for the bare physics
    logger.configure(format_strs=())
    workers, rows = trainer.make_workers(), []
    print("iteration", "physics", "ratio", *PHASES, sep="  ")
    for _ in range(repeats):
        trainer.iterate(workers)
        row = logger.dumpkvs()
        stages = enumerate(workers.shards[0].samples)
        bare = sum(bare_seconds(trainer.sampler, stage.episodes, k) for k, stage in stages)
        rows.append([row["ItrTime"], bare, row["ItrTime"] / bare, *(row[key] for key in PHASES)])
        print(*(f"{value:8.2f}" for value in rows[-1]), flush=True)
    print(*(f"{value:8.2f}" for value in np.median(rows, 0)), " median")
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    print(f"{get_threads()} threads, peak memory {peak:.0f} MB")


if __name__ == "__main__":
    typer.run(main)

"""What the estimator learns from: a few steps of every trial, and as many of earlier batches.

Once the policy acts on a good estimate, its gait gives the task away. An estimator that saw only
such steps would learn to confirm its own estimate, right or wrong.
"""

import itertools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from meta_rl.data.episodes import Arrays, Episodes
from meta_rl.data.samples import chunk_steps, in_chunks
from meta_rl.learn.optim import Sums, value_and_gradient
from meta_rl.methods.identify.estimators import FromDynamics, FromTask, Steps
from meta_rl.methods.identify.policy import EstimatingPolicy, raw_steps
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util.seeding import stream
from meta_rl.util.stats import add_up

WINDOW = 8  # steps
TRIALS = 64  # beyond this many, groups of them take turns
FROM_START = 0.25  # the share of windows that begin with their trial, where an estimate gains most
RENEWED = 0.01  # the least share of the earlier windows that an iteration replaces


def draw_windows(rng: np.random.Generator, length: int, count: int) -> np.ndarray:
    """[count, 2, WINDOW]: steps of a trial. One window's follow each other, as when acting.

    The other's are spread over the trial, since the task may show in few of them.
    """
    first, offset, chance = rng.random((3, count, 1))
    first = (chance > FROM_START) * (first * max(length - WINDOW + 1, 1)).astype(int)
    spread = ((offset + np.arange(WINDOW)) * length / WINDOW).astype(int)
    return np.stack([(first + np.arange(WINDOW)) % length, rng.permuted(spread, axis=1)], 1)


class Windows(NamedTuple):
    """A shard's data for one iteration. Its rows are the fresh trials, and then earlier ones."""

    estimator: FromTask | FromDynamics
    steps: Steps  # [rows, windows, 2, WINDOW, ...]
    labels: Tensor  # [rows, windows, 2, WINDOW, entries]
    groups: np.ndarray  # [rows, count of groups] of bool


class Plan(NamedTuple):
    """How an iteration's windows are drawn."""

    seed: int
    itr: int
    windows: int  # of each trial
    groups: int
    noise: float


def prepare(shard: Shard, earlier: Arrays, policy: EstimatingPolicy, plan: Plan) -> Arrays:
    """Returns its share of what `earlier` is next time: a fair sample of all windows so far.

    Those are [trials, windows, ...], and not standardised, since the statistics drift.
    """
    sampler, trials = shard.sampler, shard.latest.episodes.trials()
    (seed, itr, count, *_), places, chances = plan, [], []
    for task, rows in enumerate(trials.task_rows, sampler.first_task):
        rng = stream(seed, "windows", itr, task)  # so that nothing depends on the workers
        for first, length in _stretches(trials, rows, sampler.steps_per_env):
            drawn = draw_windows(rng, length, count)
            if policy.forgetting:  # then the order of the steps counts
                drawn = np.sort(drawn.reshape(count, -1)).reshape(drawn.shape)
            places.append(first + drawn)
            chances.append(rng.random(count))
    steps = raw_steps(shard.latest.episodes) | {"labels": trials.labels}
    fresh = {name: values[np.array(places)] for name, values in steps.items()}
    first = shard.slots.start
    kept = {name: values.copy() for name, values in earlier.items()} or fresh
    groups = np.eye(plan.groups, dtype=bool)[
        np.tile(first + np.arange(len(places)), 2) % plan.groups
    ]
    data = _as_read(policy, {k: np.concatenate([fresh[k], kept[k]]) for k in fresh}, groups)
    if plan.noise:
        for k, causes in enumerate(data.steps.causes.unflatten(0, (2, -1)).unbind(1), first):
            causes += policy.tensor(
                stream(seed, "blur", itr, k).normal(0, plan.noise, causes.shape)
            )
    shard.keep(data)
    renewed = np.array(chances) < max(1 / max(itr, 1), RENEWED)
    for name in fresh:
        kept[name][renewed] = fresh[name][renewed]
    return kept


def _stretches(trials: Episodes, rows: slice, steps_per_env: int | None) -> list[tuple[int, int]]:
    """The first step and the length of each slot's trial, or of the longest part of one it has."""
    found = list(zip(trials.row_bounds[rows], trials.lengths[rows], strict=True))
    if not steps_per_env:
        return found
    slots = itertools.groupby(found, lambda stretch: stretch[0] // steps_per_env)
    return [max(stretches, key=lambda stretch: stretch[1]) for _, stretches in slots]


def _as_read(policy: EstimatingPolicy, raw: Arrays, groups: np.ndarray) -> Windows:
    labels, grid = raw.pop("labels"), raw["rewards"].shape[:4]
    steps = policy.steps(**{k: policy.tensor(values).flatten(0, 3) for k, values in raw.items()})
    labels = policy.z_normalizer.of_array(labels) if policy.identify_entries else labels
    return Windows(
        policy.estimator,
        Steps(*(part.unflatten(0, grid) for part in steps)),
        policy.tensor(labels),
        groups,
    )


def input_products(shard: Shard) -> tuple[int, np.ndarray]:
    """A count of steps, and over them the summed product of each two of the estimator's inputs."""
    # Every third step is enough, since neighbours are much alike.
    inputs = FromTask.inputs(shard.kept(Windows).steps)[..., ::3, :].flatten(0, 3).double()
    return len(inputs), (inputs.T @ inputs).cpu().numpy()


def gradient(shard: Shard, params: Tensor, update: int) -> Sums:
    data = shard.kept(Windows)
    window, group = divmod(update, data.groups.shape[1])
    chunks = in_chunks(np.flatnonzero(data.groups[:, group]), chunk_steps() // (2 * WINDOW))
    return add_up(_piece(data, rows, params, window) for rows in chunks)


def _piece(data: Windows, rows: np.ndarray, params: Tensor, window: int) -> Sums:
    windows = Steps(*(part[rows, window] for part in data.steps))

    def loss(params: Tensor) -> Tensor:
        return data.estimator.errors(params, windows, data.labels[rows, window]).sum()

    return len(rows), *value_and_gradient(loss, params)

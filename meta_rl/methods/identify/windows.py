"""What the estimator learns from: a few steps of every trial, drawn anew for each update."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from meta_rl.data.samples import chunk_steps, in_chunks
from meta_rl.learn.optim import Sums, value_and_gradient
from meta_rl.methods.identify.critic import entries
from meta_rl.methods.identify.estimators import FromDynamics, FromTask, Steps
from meta_rl.methods.identify.policy import EstimatingPolicy
from meta_rl.rollout.workers.local import Worker
from meta_rl.util.seeding import stream

WINDOW = 8  # steps
FROM_START = 0.25  # the share of windows that begin with their trial, where an estimate gains most


def draw_windows(rng: np.random.Generator, length: int, count: int) -> np.ndarray:
    """[count, 2, WINDOW]: steps of a trial. One window's follow each other, as when acting.

    The other's are spread over the trial, since the task may show in few of them.
    """
    first, offset, chance = rng.random((3, count, 1))
    first = (chance > FROM_START) * (first * max(length - WINDOW + 1, 1)).astype(int)
    spread = ((offset + np.arange(WINDOW)) * length / WINDOW).astype(int)
    return np.stack([(first + np.arange(WINDOW)) % length, rng.permuted(spread, axis=1)], 1)


class Windows(NamedTuple):
    """A worker's data for one iteration."""

    estimator: FromTask | FromDynamics
    steps: Steps  # [steps, ...]
    places: np.ndarray  # among them, [updates, trials, 2, WINDOW]
    labels: Tensor  # [trials, entries]


def prepare(worker: Worker, policy: EstimatingPolicy, key: tuple[Any, ...], updates: int) -> None:
    """Each task has a random stream of its own, so that nothing depends on the workers."""
    episodes = worker.latest.episodes
    trials, places = episodes.trials(), []
    for task, rows in enumerate(trials.task_rows, worker.sampler.first_task):
        rng = stream(*key, task)
        for first, length in zip(trials.row_bounds[rows], trials.lengths[rows], strict=True):
            places.append(first + draw_windows(rng, length, updates))
    labels = entries(worker).repeat(trials.rows_per_task, 0)
    labels = policy.z_normalizer.of_array(labels) if policy.identify_entries else labels
    data = policy.steps_of(episodes), np.stack(places, 1), policy.tensor(labels)
    worker.keep(Windows(policy.estimator, *data))


def gradient(worker: Worker, params: Tensor, update: int) -> Sums:
    trials = np.arange(len(worker.kept(Windows).labels))
    chunks = in_chunks(trials, chunk_steps() // (2 * WINDOW), worker.pieces)
    return worker.sum_pieces(_piece, Windows, chunks, params, update)


def _piece(data: Windows, trials: np.ndarray, params: Tensor, update: int) -> Sums:
    windows = Steps(*(part[data.places[update, trials]] for part in data.steps))

    def loss(params: Tensor) -> Tensor:
        return data.estimator.errors(params, windows, data.labels[trials]).sum()

    return len(trials), *value_and_gradient(loss, params)

"""The one evaluation: adapt on these tasks, score after each round, and return a table."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from meta_rl.algos.protocols import Learner
from meta_rl.data.episodes import Arrays, Episodes
from meta_rl.sampling.sampler import MAMLSampler
from meta_rl.sim.family import Family
from meta_rl.support.logger import Figures, beside
from meta_rl.support.threads import serial_kernels


class Score(NamedTuple):
    """How an actor did after some rounds of adaptation."""

    by_task: Arrays  # each task's means, [tasks]
    figures: Figures  # over all tasks, for a log


@serial_kernels()
def evaluate(
    learner: Learner,
    sampler: MAMLSampler,
    tasks: Sequence[Any],
    steps: int,
    rates: Sequence[float] | None = None,
    deterministic: bool = False,
) -> list[Score]:
    """The scores of the sampler's policy after 0, 1, … `steps` rounds.

    `rates` has one for each round, the last repeating. With `deterministic`, mean actions are
    scored, and each round adapts on a noisy batch of its own. The sampler is left closed, with
    the adapted policy.
    """
    scores = []
    with contextlib.closing(sampler):
        sampler.set_tasks(tasks, itr=0)
        for k in range(steps + 1):
            sampler.deterministic = deterministic
            episodes = sampler.obtain_samples()
            scores.append(Score(_by_task(sampler, episodes), sampler.figures))
            if k < steps:
                sampler.deterministic = False
                episodes = sampler.obtain_samples() if deterministic else episodes
                rate = rates[min(k, len(rates) - 1)] if rates else None
                sampler.policy = learner.adapt(sampler.policy, episodes, rate)
    return scores


def _by_task(sampler: MAMLSampler, episodes: Episodes) -> Arrays:
    figures = {"return": episodes.row_sums(episodes.env_rewards), "length": episodes.lengths}
    if isinstance(family := sampler.env.unwrapped, Family):
        figures = beside(figures, family.measure(episodes), ("task", "step"))
    return {key: value.reshape(len(episodes), -1).mean(1) for key, value in figures.items()}

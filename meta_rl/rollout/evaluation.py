"""The one evaluation: adapt on these tasks, score after each round, and return a table."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from meta_rl.data.episodes import Arrays, Ending, Episodes
from meta_rl.nets.actor import Actor
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.sim.batches import metrics
from meta_rl.util.logger import Figures, with_users_figures
from meta_rl.util.runtime import serial_kernels


class Adapter(Protocol):
    """What an evaluation needs of a method."""

    @property
    def remembers(self) -> bool: ...

    def adapted(self, actor: Any, episodes: Episodes, rate: float | None = None) -> Actor: ...

    def as_control(self, actor: Actor) -> Actor: ...


class Score(NamedTuple):
    """How an actor did after some rounds of adaptation."""

    actor: Actor
    by_task: Arrays  # each task's means, [tasks]
    figures: Figures  # over all tasks, for a log
    episodes: Episodes | None  # those that were scored, for the first and the last round


WRONG = "wrong_task_"  # begins the name of each figure of the control
OURS = "return", "length", "diverged"


@serial_kernels()
def evaluate(
    method: Adapter,
    sampler: MAMLSampler,
    tasks: Sequence[Any],
    steps: int,
    rates: Sequence[float] | None = None,
    deterministic: bool = False,
    wrong_tasks: Sequence[Any] | None = None,
    adaptation_episodes: int | None = None,
) -> list[Score]:
    """The scores of the sampler's policy after 0, 1, … `steps` rounds.

    Every score has the same start states and noise, so a policy that does not change gains exactly
    0. Each round adapts on a batch of its own, since fitting the scored noise would flatter it.

    Args:
        method: What knows how to adapt.
        sampler: It is left closed.
        tasks: One for each of the sampler's places.
        steps: The rounds of adaptation.
        rates: One for each round, the last repeating. None keeps the trained one.
        deterministic: Whether to score mean actions. A gradient step still adapts on noisy ones.
        wrong_tasks: The control. A second copy adapts on these, and is scored on `tasks`. It has
            the first one's start states and noise throughout, so only the task differs.
        adaptation_episodes: The episodes of each task that a round adapts on. A memory plays them
            in turn. None takes as many as are scored.
    """
    own, misled, scores = sampler.policy, sampler.policy, list[Score]()
    explores = bool(adaptation_episodes) or not method.remembers
    scored = sampler.rollouts_per_meta_task, sampler.trial_episodes
    practised = batch_shape(method, adaptation_episodes) if adaptation_episodes else scored

    def play(actor: Actor, on: Sequence[Any], k: int, scoring: bool) -> Episodes:
        sampler.set_tasks(on, itr=0)
        sampler.batches = 0 if scoring else k + 1  # which keys its start states and noise
        sampler.deterministic = deterministic and (scoring or not explores)
        sampler.rollouts_per_meta_task, sampler.trial_episodes = scored if scoring else practised
        return sampler.sample(actor)

    with contextlib.closing(sampler):
        for k in range(steps + 1):
            episodes = play(own, tasks, k, scoring=True)
            kept = episodes if k in (0, steps) else None
            scores.append(score := Score(own, _by_task(sampler, episodes), sampler.figures, kept))
            if wrong_tasks and k:
                control = _by_task(sampler, play(method.as_control(misled), tasks, k, scoring=True))
                score.by_task.update({WRONG + key: values for key, values in control.items()})
            if k < steps:
                rate = rates[min(k, len(rates) - 1)] if rates else None
                own = method.adapted(own, play(own, tasks, k, scoring=False), rate)
                if wrong_tasks:
                    episodes = play(misled, wrong_tasks, k, scoring=False)
                    misled = method.adapted(misled, episodes, rate)
    return scores


def batch_shape(method: Adapter, episodes: int) -> tuple[int, int]:
    """A task's trials, and the episodes in each, for one round of adaptation on so many."""
    return (1, episodes) if method.remembers else (episodes, 1)


def _by_task(sampler: MAMLSampler, episodes: Episodes) -> Arrays:
    ours = {"return": episodes.row_sums(episodes.env_rewards), "length": episodes.lengths}
    ours["diverged"] = episodes.endings == Ending.DIVERGED
    theirs = metrics(sampler.env, episodes)
    taken = "task", "step", "varied", *(name for name in theirs if name.startswith(WRONG))
    figures = with_users_figures(ours, theirs, taken)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a task may have none
        return {k: np.nanmean(v.reshape(len(episodes), -1), 1) for k, v in figures.items()}

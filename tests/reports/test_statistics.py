"""Intervals cover what they say, and the sentence under a test claims no more than it may."""

import re

import numpy as np
import pytest
from matplotlib.figure import Figure

from meta_rl.reports import adaptation, curves, plots, study
from meta_rl.rollout.tasks import others
from meta_rl.runs.results import Results
from meta_rl.util.digits import shown

TRUTH = 7.0


def band(samples):
    """Each point of a curve is one simulated study."""
    ends = []
    for part in np.array_split(samples, samples.shape[1] // curves.MAX_POINTS, 1):
        axes, x = Figure().subplots(), np.arange(part.shape[1])
        curves._band(axes, [(x, seed) for seed in part], color="C0")
        corners = axes.collections[0].get_paths()[0].vertices
        ends += [np.sort(corners[corners[:, 0] == k, 1])[[0, -1]] for k in x]
    return np.transpose(ends)


def error_bars(samples):
    plots._means(axes := Figure().subplots(), samples, "C0")
    return np.array(axes.collections[0].get_segments())[:, :, 1].T


def printed(samples):
    cells = map(adaptation.interval, samples.T)
    return np.array([re.search(r"\[(.+), (.+)\]", cell).groups() for cell in cells], float).T


def table(samples):
    return study._estimate(samples, iqm=False)[1:]


def iqm_table(samples):
    return study._estimate(samples, iqm=True)[1:]


@pytest.mark.parametrize("n", [3, 5, 20])
@pytest.mark.parametrize(
    ("intervals", "studies"),
    [(band, 2000), (error_bars, 2000), (printed, 2000), (table, 50_000), (iqm_table, 50_000)],
)
def test_an_interval_covers_the_truth_95_times_in_100(intervals, studies, n):
    low, high = intervals(np.random.default_rng(n).normal(TRUTH, 3, (n, studies)))
    assert 0.93 <= np.mean((low <= TRUTH) & (high >= TRUTH)) <= 0.97


def said(after, wrong, before=-1000.0, tasks=None):
    """By default every step helps a lot, so that only the control can withhold the claim."""
    first = np.full(len(after), before)
    columns = {"return": np.c_[first, after], "wrong_task_return": np.c_[first * np.nan, wrong]}
    return adaptation.verdict(Results(columns, {}, tasks))


def share_of_claims(chances, n, noise, match=0.0):
    """A return is the task's level, plus a gain that belongs to the task adapted on, plus noise."""
    rng, claims = np.random.default_rng(n), []
    for _ in range(500):
        level, gain = rng.normal(0, [[10], [rng.choice([0, 5])]], (2, len(chances)))
        tasks = rng.choice(len(chances), n, p=chances)
        wrong = np.array(others(list(tasks), range(len(chances))))
        after = level[tasks] + gain[tasks] + noise(rng, n) + match
        control = level[tasks] + gain[wrong] + noise(rng, n) + match * (wrong == tasks)
        claims.append("really adapts" in said(after, control, tasks=list(tasks)))
    return np.mean(claims)


NOISES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "skewed": lambda rng, n: rng.lognormal(size=n),
    "all or nothing": lambda rng, n: rng.integers(2, size=n),
}
MIXES = {"distinct": np.full(100, 0.01), "two": [0.5, 0.5], "uneven": [0.8, 0.15, 0.05]}


@pytest.mark.slow
@pytest.mark.parametrize("n", [5, 40])
@pytest.mark.parametrize(
    ("mix", "noise"), [*((mix, "normal") for mix in MIXES), *(("two", n) for n in list(NOISES)[1:])]
)
def test_a_policy_that_does_not_adapt_is_seldom_said_to(mix, noise, n):
    assert share_of_claims(MIXES[mix], n, NOISES[noise]) <= 0.05


def test_a_policy_that_adapts_is_said_to():
    assert share_of_claims(MIXES["distinct"], 20, NOISES["normal"], match=10) > 0.95


def test_the_sentence_for_each_outcome():
    lead, zeros = np.array([8.0, 9, 10, 11, 12]), np.zeros(5)
    assert said(lead, zeros).endswith(
        "10.0 more than adapting to another, so the policy really adapts."
    )
    assert "10.0 less than" in said(zeros, lead)
    assert "exactly as much" in said(lead, lead)
    assert "is 1.00 [-0.96, 2.96], which may be chance" in said(lead - 9, zeros)
    assert "not clearly more than taking no step" in said(lead, zeros, before=10)
    assert "a test of one task cannot tell" in said(lead, zeros, tasks=[3] * 5)
    assert "at least 5 tasks" in said(lead[:4], zeros[:4])


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((-123.456, 1), "-123.5"),
        ((-1.234e-4, 2), "-0.000123"),
        ((1.234e-9, 2), "1.23e-09"),
        ((0.0, 1), "0.0"),
        ((-1e-4, 1, (-20, 20)), "0.0 [-20.0, 20.0]"),
        ((50, 1, (49.998, 50.002)), "50.000 [49.998, 50.002]"),
    ],
)
def test_a_number_keeps_its_significant_digits(arguments, text):
    assert shown(*arguments) == text

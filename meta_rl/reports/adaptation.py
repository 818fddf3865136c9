"""What `meta-rl test` measures, says and draws."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from meta_rl.data.env_facts import has_tasks
from meta_rl.reports import plots
from meta_rl.runs.run import Run
from meta_rl.sim.batches import inner_env
from meta_rl.support.checks import Rates
from meta_rl.support.stats import bootstrap_interval


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]


def interval(values: np.ndarray) -> str:
    low, high = bootstrap_interval(values)
    return f"{values.mean():.2f} [{low:.2f}, {high:.2f}]"


def report(
    run: Run, steps: int | None, rates: Rates | None, deterministic: bool
) -> Iterator[str | Table]:
    """The return after each inner step, and then whatever the run's method measures."""
    trainer, family = run.trainer, has_tasks(inner_env(run.trainer.env))
    steps = run.default_steps if steps is None else steps
    returns = run.test(steps, rates, deterministic)
    plot = run.test_folder / "adaptation.png"
    plots.plot_adaptation(returns, plots.env_title(run.experiment.settings), plot)
    each = trainer.sampler.rollouts_per_meta_task
    unit = "unseen tasks" if family else "episodes" if each == 1 else f"sets of {each} episodes"
    fast = ", with physics=fast" * (run.experiment.settings.get("physics") == "fast")
    yield f"Mean and 95% interval over {len(returns)} {unit}{fast}"
    yield Table(
        ["step", "return", "gain over step 0" if steps else ""],
        [
            [step, interval(after), interval(after - returns[:, 0]) if step else ""]
            for step, after in enumerate(returns.T)
        ],
    )
    yield f"Wrote {plot.with_suffix('.csv')} and {plot}"
    parts = trainer.sampler, trainer.processor, run.experiment.settings["env"], plot.parent
    with trainer.runtime.active("assess"):
        yield from run.experiment.method.assess(*parts, deterministic)

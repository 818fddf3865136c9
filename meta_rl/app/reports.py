"""What `meta-rl test` measures, prints and draws."""

import numpy as np

from meta_rl.app import display, plots
from meta_rl.app.runs import Run
from meta_rl.core.checks import Rates
from meta_rl.core.episodes import Episodes
from meta_rl.core.formats import write_csv
from meta_rl.core.stats import bootstrap_interval
from meta_rl.datasets.recording import fresh_episodes
from meta_rl.sim.protocol import has_tasks
from meta_rl.valor import VALORProcessor

EPISODES_PER_CONTEXT = 16


def interval(values: np.ndarray) -> str:
    low, high = bootstrap_interval(values)
    return f"{values.mean():.2f} [{low:.2f}, {high:.2f}]"


def adaptation(run: Run, steps: int | None, rates: Rates | None, deterministic: bool) -> None:
    """The return after each inner step."""
    trainer, family = run.trainer, has_tasks(run.trainer.env.unwrapped)
    steps = run.default_steps if steps is None else steps
    returns = run.test(steps, rates, deterministic)
    plot = run.test_folder / "adaptation.png"
    plots.plot_adaptation(returns, plots.env_title(run.experiment.settings), plot)
    each = trainer.sampler.rollouts_per_meta_task
    unit = "unseen tasks" if family else "episodes" if each == 1 else f"sets of {each} episodes"
    fast = ", with physics=fast" * (run.experiment.settings.get("physics") == "fast")
    display.out.print(f"Mean and 95% interval over {len(returns)} {unit}{fast}")
    display.table(
        ["step", "return", "gain over step 0" if steps else ""],
        [
            [step, interval(after), interval(after - returns[:, 0]) if step else ""]
            for step, after in enumerate(returns.T)
        ],
    )
    display.out.print(f"Wrote {plot.with_suffix('.csv')} and {plot}")


def contexts(run: Run, deterministic: bool) -> None:
    """How often VALOR's decoder is right on fresh episodes, and where each context leads."""
    valor, sampler = run.trainer.processor, run.trainer.sampler
    assert isinstance(valor, VALORProcessor)
    count = valor.env.num_contexts
    rows, tracks = [], []
    for batch in fresh_episodes(sampler, EPISODES_PER_CONTEXT * count, "contexts", deterministic):
        guesses, truths = valor.decode(batch)
        rows += [{"context": int(c), "guess": int(g)} for c, g in zip(truths, guesses, strict=True)]
        labels, found = _tracks(batch, getattr(sampler.env.unwrapped, "dt", 1.0))
        tracks += found
    plot = run.test_folder / "contexts.png"
    write_csv(plot.with_suffix(".csv"), rows)
    title = f"{run.experiment.settings['env']}, {count} contexts"
    plots.plot_contexts(tracks, [row["context"] for row in rows], title, labels, plot)
    right = np.mean([row["context"] == row["guess"] for row in rows])
    display.out.print(f"The decoder is right on {right:.1%} of {len(rows)} fresh episodes")
    display.out.print(f"Wrote {plot.with_suffix('.csv')} and {plot}")


def _tracks(episodes: Episodes, dt: float) -> tuple[tuple[str, str], list[np.ndarray]]:
    """The axes' names, and each episode's [steps, 2]: a body's progress, or two observations."""
    paths = episodes.paths()
    if "forward_vel" not in episodes.env_infos:
        return ("Observation 0", "Observation 1"), [path["observations"][:, :2] for path in paths]
    speeds = (path["env_infos"]["forward_vel"] for path in paths)
    tracks = [dt * np.column_stack([np.ones_like(speed), speed]).cumsum(0) for speed in speeds]
    return ("Time (s)", "Position (m)"), tracks

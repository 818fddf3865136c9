"""`method=valor`: its parts from a config, and what its test shows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from meta_rl.data.env_facts import Env, is_discrete
from meta_rl.data.episodes import Episodes
from meta_rl.methods.method import LearnedReward, Parts
from meta_rl.methods.valor.contexts import (
    CategoricalContextPolicy,
    GaussianContextPolicy,
    WithContexts,
)
from meta_rl.methods.valor.processor import VALORProcessor
from meta_rl.rollout.recording import fresh_episodes
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.util.formats import write_csv
from meta_rl.util.keys import Values

EPISODES_PER_CONTEXT = 16


class VALOR(LearnedReward):
    wrapper = WithContexts
    other_classes = VALORProcessor, WithContexts, GaussianContextPolicy

    @classmethod
    def parts(cls, env: Env, values: Values, parts: Parts) -> Parts:
        idle = ["baseline", "discount", "gae_lambda", "normalize_adv", "scale_reward"]
        return parts._replace(
            policy=CategoricalContextPolicy if is_discrete(env) else GaussianContextPolicy,
            others=[*parts.others, ("processor", VALORProcessor)],
            unused=[*parts.unused, "train_tasks", "steps_per_env", "context_size", "conditioning"],
            idle={} if values.get("k") else dict.fromkeys(idle, "on VALOR with k=0"),
        )

    @staticmethod
    def assess(
        sampler: MAMLSampler, processor: Any, title: str, folder: Path, deterministic: bool
    ) -> Iterator[str]:
        """How often the decoder is right on fresh episodes, and where each context leads."""
        count, rows, tracks = processor.env.num_contexts, [], []
        episodes = EPISODES_PER_CONTEXT * count
        for batch in fresh_episodes(sampler, episodes, "contexts", deterministic):
            pairs = zip(*processor.decode(batch), strict=True)
            rows += [{"context": int(truth), "guess": int(guess)} for guess, truth in pairs]
            labels, found = _tracks(batch, getattr(sampler.env.unwrapped, "dt", 1.0))
            tracks += found
        plot, contexts = folder / "contexts.png", [row["context"] for row in rows]
        write_csv(plot.with_suffix(".csv"), rows)
        _plot(tracks, contexts, f"{title}, {count} contexts", labels, plot)
        right = np.mean([row["context"] == row["guess"] for row in rows])
        yield f"The decoder is right on {right:.1%} of {len(rows)} fresh episodes"
        yield f"Wrote {plot.with_suffix('.csv')} and {plot}"


def _tracks(episodes: Episodes, dt: float) -> tuple[tuple[str, str], list[np.ndarray]]:
    """The axes' names, and each episode's [steps, 2]: a body's progress, or two observations."""
    paths = episodes.paths()
    if "forward_vel" not in episodes.env_infos:
        return ("Observation 0", "Observation 1"), [path["observations"][:, :2] for path in paths]
    speeds = (path["env_infos"]["forward_vel"] for path in paths)
    tracks = [dt * np.column_stack([np.ones_like(speed), speed]).cumsum(0) for speed in speeds]
    return ("Time (s)", "Position (m)"), tracks


def _plot(
    tracks: list[np.ndarray], contexts: list[int], title: str, labels: tuple[str, str], path: Path
) -> None:
    """Each episode's track [steps, 2], in the colour of its context."""
    from matplotlib import colormaps  # here, so that training never waits for it to load

    from meta_rl.util.figures import new_axes, save

    figure, axes = new_axes(title, *labels)
    count = max(contexts) + 1
    colours = colormaps["tab10"] if count <= 10 else colormaps["turbo"].resampled(count)
    for track, context in zip(tracks, contexts, strict=True):
        axes.plot(*track.T, color=colours(context), alpha=0.5, linewidth=0.6)
    save(figure, path)

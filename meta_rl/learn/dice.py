"""From episodes to DiCE's adjusted rewards."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from meta_rl.data.episodes import Episodes
from meta_rl.learn.baselines import Baseline, on_arrays
from meta_rl.learn.processors import MAMLSampleProcessor, Processor
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util import logger
from meta_rl.util.checks import Count, Fraction, checked
from meta_rl.util.errors import UserError
from meta_rl.util.keys import documented
from meta_rl.util.stats import Moments


@documented
class DiceMAMLSampleProcessor(MAMLSampleProcessor):
    """r̃ₜ = γᵗ rₜ − bₜ for each task, and GAE advantages too if there is a `return_baseline`.

    Args:
        max_path_length: If given, longer paths are refused. Nothing is padded.
        return_baseline: A baseline for the advantages of an outer loss that is not DiCE's.
    """

    @checked
    def __init__(
        self,
        baseline: Any,
        max_path_length: Count | None = None,
        discount: Fraction = 0.99,
        gae_lambda: Fraction = 1.0,
        normalize_adv: bool = True,
        positive_adv: bool = False,
        return_baseline: Any = None,
    ) -> None:
        super().__init__(baseline, discount, gae_lambda, normalize_adv, positive_adv)
        if return_baseline:
            MAMLSampleProcessor(return_baseline)  # refuses what cannot be refitted for each task
        self.max_path_length, self.return_baseline = max_path_length, return_baseline

    @property
    def provides(self) -> set[str]:
        return {"adjusted_rewards", "advantages"} if self.return_baseline else {"adjusted_rewards"}

    def per_task(self) -> Processor:
        """Without the limit, since a test's episodes may be longer than training's."""
        other = copy.copy(self)
        other.max_path_length = None
        return other

    def _process(self, shard: Shard, baseline: Baseline) -> logger.Figures:
        figures, samples = self._add_returns(shard), shard.latest
        longest = samples.episodes.lengths.max()
        if self.max_path_length and longest > self.max_path_length:
            raise UserError(
                f"a path has {longest} steps; max_path_length is {self.max_path_length}"
            )
        samples.targets["adjusted_rewards"] = np.concatenate(
            [
                self._adjusted(samples.episodes, rows, baseline)
                for rows in samples.episodes.task_rows
            ]
        )
        if self.return_baseline:
            samples.targets["advantages"] = self._advantages(
                samples, on_arrays(shard.own(self.return_baseline))
            )
        return figures

    def _adjusted(self, episodes: Episodes, rows: slice, baseline: Baseline) -> np.ndarray:
        """One task's r̃, [steps].

        Taking bₜ from live steps alone would also take away the value of staying alive. So a fallen
        episode goes on earning zero until the task's longest one ends, and the action that ended
        it is charged with all of that stretch's r̃.
        """
        lengths, firsts = episodes.lengths[rows, None], episodes.row_bounds[:-1][rows, None]
        times = np.broadcast_to(np.arange(lengths.max()), (len(lengths), lengths.max()))
        index, live = (firsts + np.minimum(times, lengths - 1)).ravel(), (times < lengths).ravel()
        earned = episodes.rewards[index] * live * self.discount ** times.ravel()
        baseline = copy.copy(baseline)
        earned -= baseline.fit_values(episodes.observations[index], times.ravel(), earned)
        if self.normalize_adv:
            earned -= earned.mean()
        adjusted = np.bincount(index - index[0], earned)
        return self._shaped(adjusted, Moments.of(adjusted))


@documented
class DiceSampleProcessor(DiceMAMLSampleProcessor):
    """The same for one task's list of paths, giving that task's flat dict."""

    def process_samples(self, paths: Any, log: bool | str = False, log_prefix: str = "") -> Any:
        samples = super().process_samples(paths, log, log_prefix)
        return samples if isinstance(paths, Mapping) else samples[0]

"""From episodes to the advantages that losses are weighted by."""

import copy
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from meta_rl.data.episodes import Ending, Episodes, PathDict
from meta_rl.data.samples import PooledSamples, Processed, TaskSamples
from meta_rl.learn.baselines import Baseline, on_arrays
from meta_rl.learn.linear_baselines import LinearFeatureBaseline, LinearSketchBaseline
from meta_rl.learn.returns import gae, to_go
from meta_rl.rollout.sampler import episode_figures
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.util import logger
from meta_rl.util.checks import Fraction, checked
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Role, documented
from meta_rl.util.stats import Moments, add_up


class Processor:
    """Fills in the `targets` of each shard's latest samples.

    Args:
        baseline: An object that estimates values, with ProMP's `fit` and `predict`.
        discount: γ, the factor by which each step's delay lowers a reward's worth.
        gae_lambda: λ of generalised advantage estimation.
        normalize_adv: Whether to standardise advantages, within each task or over a pooled batch.
        positive_adv: Whether to shift them above zero after that.
        bootstrap: Whether to value the state at a time limit, or else to end the episode there.
    """

    samples_type: type[Processed] = TaskSamples
    columns: tuple[str, ...] = ()  # figures that are logged without the batch's `Step_k-`

    @checked
    def __init__(
        self,
        baseline: Any,
        discount: Annotated[Fraction, Role.ADAPT] = 0.99,
        gae_lambda: Annotated[Fraction, Role.ADAPT] = 1.0,
        normalize_adv: Annotated[bool, Role.ADAPT] = False,
        positive_adv: Annotated[bool, Role.ADAPT] = False,
        *,
        bootstrap: Annotated[bool, Role.ADAPT] = False,
    ) -> None:
        self.baseline, self.discount, self.gae_lambda = baseline, discount, gae_lambda
        self._baseline = on_arrays(baseline)
        if self._baseline.is_critic and self.samples_type is TaskSamples:
            raise UserError(
                "a critic learns one task for good, so it cannot serve an inner step: "
                "use LinearFeatureBaseline, or a single-task algorithm"
            )
        self.normalize_adv, self.positive_adv = normalize_adv, positive_adv
        self.bootstrap = bootstrap

    @property
    def provides(self) -> set[str]:
        return {"advantages"}

    def process(self, workers: Workers) -> logger.Figures:
        raise NotImplementedError

    def process_last(self, workers: Workers) -> logger.Figures:
        """For the batch after the last inner step, which only the outer step learns from."""
        return self.process(workers)

    def process_samples(
        self,
        paths: Mapping[int, Sequence[PathDict]] | Sequence[PathDict],
        log: bool | str = False,
        log_prefix: str = "",
    ) -> Any:
        """Adds returns and advantages to a batch, which an algorithm can then learn from.

        Args:
            paths: What the sampler's `obtain_samples` gave, `{task: [path dict]}`, or one task's
                list of path dicts.
            log: Whether to log the returns and other figures.
            log_prefix: What to put before the names of those columns.
        """
        episodes = Episodes.of(paths)
        samples = self.samples_type(episodes)
        figures = self.process(Workers.holding(samples))
        if episodes is not paths:  # the user holds path dicts, and ProMP annotates those
            tasks = paths.values() if isinstance(paths, Mapping) else [paths]
            for row, path in enumerate(path for task in tasks for path in task):
                steps = slice(*episodes.row_bounds[row : row + 2])
                path.update({name: values[steps] for name, values in samples.targets.items()})
        if log:
            logger.log_figures(episode_figures(episodes) | figures, log_prefix)
        return samples

    def per_task(self) -> "Processor":
        """The processor to adapt with."""
        return self

    def of_batch(self, k: int, figures: logger.Figures) -> logger.Figures:
        """Its figures under their names in the log, for the iteration's batch number k."""
        return {n if n in self.columns else f"Step_{k}-{n}": v for n, v in figures.items()}

    def start_from(self, other: "Processor") -> bool:
        """Takes the critic of an earlier run's processor. Returns whether it fits."""
        return self._baseline.start_from(other.baseline)

    def state_dict(self) -> dict[str, Any]:
        return {"baseline": self._baseline.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._baseline.load_state_dict(state["baseline"])

    def _add_returns(self, shard: Shard) -> logger.Figures:
        episodes = shard.latest.episodes
        returns = shard.latest.targets["returns"] = to_go(episodes, episodes.rewards, self.discount)
        firsts = episodes.row_bounds[:-1][episodes.whole]
        return {"AverageDiscountedReturn": Moments.of(returns[firsts])}

    def _goes_on(self, endings: np.ndarray) -> np.ndarray:
        return (endings == Ending.CUT) | (self.bootstrap & (endings == Ending.TIME_LIMIT))

    def _last_values(self, baseline: Baseline, episodes: Episodes, rows: slice) -> np.ndarray:
        """What is still to come after each row: nothing after a fall, V(s) after a cut."""
        goes_on = self._goes_on(episodes.endings[rows])
        if not goes_on.any():
            return np.zeros(len(goes_on))
        times = episodes.times[episodes.last_steps[rows]] + 1
        return goes_on * baseline.values(episodes.last_observations[rows], times)

    def _says_nothing(self, returns: Moments) -> bool:
        """Where all returns are equal, a refitted baseline leaves only its ridge's error."""
        return self.normalize_adv and returns.constant and not self.bootstrap

    def _shaped(self, values: np.ndarray, moments: Moments) -> np.ndarray:
        if self.positive_adv:
            return (values - moments.min) / (moments.std + 1e-8 if self.normalize_adv else 1) + 1e-8
        return moments.standardize(values) if self.normalize_adv else values


@documented
class MAMLSampleProcessor(Processor):
    """For each task on its own: fit the baseline to the returns, then GAE, then standardise."""

    def process(self, workers: Workers) -> logger.Figures:
        figures, fits = zip(*workers.map(self._on_own_baseline), strict=True)
        if len(fits) > 1:  # it is left fitted to the last task, as in ProMP
            self._baseline.load_state_dict(fits[-1])
        return add_up(figures)

    def _on_own_baseline(self, shard: Shard) -> tuple[logger.Figures, dict[str, Any]]:
        baseline = shard.own(self._baseline)
        return self._process(shard, baseline), baseline.state_dict()

    def _process(self, shard: Shard, baseline: Baseline) -> logger.Figures:
        figures = self._add_returns(shard)
        shard.latest.targets["advantages"] = self._advantages(shard.latest, baseline)
        return figures

    def _advantages(self, samples: Processed, baseline: Baseline) -> np.ndarray:
        episodes, returns = samples.episodes, samples.targets["returns"]

        # The last task gets the object itself, which is left fitted to it, as in ProMP.
        baselines = [copy.copy(baseline) for _ in range(len(episodes) - 1)] + [baseline]

        def fit(task: tuple[Baseline, slice, slice]) -> tuple[np.ndarray, np.ndarray]:
            own, steps, rows = task
            inputs = episodes.observations[steps], episodes.times[steps]
            return own.fit_values(*inputs, returns[steps]), self._last_values(own, episodes, rows)

        fits = map(fit, zip(baselines, episodes.task_slices, episodes.task_rows, strict=True))
        values, last_values = map(np.concatenate, zip(*fits, strict=True))
        advantages = gae(episodes, values, last_values, self.discount, self.gae_lambda)
        for steps in episodes.task_slices:
            if self._says_nothing(Moments.of(returns[steps])):
                advantages[steps] = 0
            advantages[steps] = self._shaped(advantages[steps], Moments.of(advantages[steps]))
        return advantages


@documented
class SampleProcessor(Processor):
    """All tasks and workers as one batch: one baseline and one standardisation."""

    samples_type = PooledSamples

    def process(self, workers: Workers) -> logger.Figures:
        figures = workers.sum(self._add_returns)
        if not self._baseline.is_critic:
            self._baseline.fit_workers(workers)
        advantages, returns = workers.sum(self._add_advantages)
        if not self._baseline.is_critic and self._says_nothing(workers.sum(_return_moments)):
            advantages = workers.sum(_clear_advantages)
        workers.map(self._standardize, advantages)
        if self._baseline.is_critic:
            self._baseline.fit_workers(workers)
        return figures | explained_variance(advantages, returns)

    def _add_advantages(self, shard: Shard) -> tuple[Moments, Moments]:
        episodes, targets = shard.latest.episodes, shard.latest.targets
        values, last_values = self._values(shard)
        targets["advantages"] = gae(episodes, values, last_values, self.discount, self.gae_lambda)
        targets["lambda_returns"] = targets["advantages"] + values
        return Moments.of(targets["advantages"]), Moments.of(targets["lambda_returns"])

    def _values(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        """Those of the latest batch's steps [steps], and of what follows each row [rows]."""
        episodes = shard.latest.episodes
        if getattr(self.baseline, "privileged_size", 0) or getattr(
            self.baseline, "extra_inputs", 0
        ):
            values, last_values = self.baseline.latest_values(shard)
            return values, self._goes_on(episodes.endings) * last_values
        values = self._baseline.values(episodes.observations, episodes.times)
        return values, self._last_values(self._baseline, episodes, slice(None))

    def _standardize(self, shard: Shard, moments: Moments) -> None:
        targets = shard.latest.targets
        targets["advantages"] = self._shaped(targets["advantages"], moments)

    def per_task(self) -> Processor:
        settings = self.discount, self.gae_lambda, self.normalize_adv, self.positive_adv
        if self._baseline.is_critic:  # it does not know the task, so refit as meta-learners do
            pictures = getattr(getattr(self.baseline, "policy", None), "picture", None)
            linear = LinearSketchBaseline() if pictures else LinearFeatureBaseline()
            return MAMLSampleProcessor(linear, *settings)
        return MAMLSampleProcessor(self.baseline, *settings, bootstrap=self.bootstrap)


def explained_variance(errors: Moments, returns: Moments) -> logger.Figures:
    return {"ExplainedVariance": 0.0 if returns.constant else 1 - (errors.std / returns.std) ** 2}


def _return_moments(shard: Shard) -> Moments:
    return Moments.of(shard.latest.targets["returns"])


def _clear_advantages(shard: Shard) -> Moments:
    shard.latest.targets["advantages"][:] = 0
    return Moments.of(shard.latest.targets["advantages"])


class Relabeler(Processor):
    """A SampleProcessor with a learned model beside it, which rewrites rewards or advantages.

    Args:
        processor: The processor that estimates advantages from rewards.
    """

    samples_type = PooledSamples

    def __init__(self, processor: SampleProcessor) -> None:
        self.processor, self.baseline = processor, processor.baseline

    def per_task(self) -> Processor:
        return self.processor.per_task()

    def state_dict(self) -> dict[str, Any]:
        return self.processor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.processor.load_state_dict(state)

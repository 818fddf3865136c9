"""Meta-testing: adapt a copy of a policy to tasks that training never drew."""

import contextlib
from typing import Any

import numpy as np

from meta_rl.algos.base import MAMLAlgo
from meta_rl.core import logger
from meta_rl.core.checks import Count, Natural, Rates, checked
from meta_rl.core.episodes import Arrays, Episodes
from meta_rl.core.errors import UserError
from meta_rl.core.inner import InnerRule
from meta_rl.core.threads import serial_kernels
from meta_rl.policies import Policy
from meta_rl.processing import Processor
from meta_rl.sampling import MAMLSampler
from meta_rl.sim.family import Family


class Tester:
    """Samples `n_itr` times, with an inner step after each but the last.

    `task` goes to every slot; None draws an unseen task for each. `inner_lr` gives one rate for
    each step, the last repeating. `deterministic` scores mean actions; the inner steps then draw
    noisy batches of their own. `sess` is not used.
    """

    __test__ = False  # not a pytest class

    @checked
    def __init__(
        self,
        algo: MAMLAlgo,
        env: Any,
        sampler: MAMLSampler,
        sample_processor: Processor,
        policy: Policy,
        n_itr: Count,
        start_itr: Natural = 0,
        task: Any = None,
        sess: Any = None,
        *,
        inner_lr: Rates | None = None,
        deterministic: bool = False,
    ) -> None:
        self.sampler, self.policy, self.deterministic = sampler, policy, deterministic
        self.processor, self.task, self.rates = sample_processor.per_task(), task, inner_lr
        self.steps = range(start_itr, n_itr)
        if not self.steps:
            raise UserError(f"start_itr={start_itr} leaves nothing of n_itr={n_itr}")
        sampler.join(env, algo, sample_processor)
        self.rule = policy.inner_rule or algo.rule
        if self.rule.loss == "dice" and "adjusted_rewards" not in self.processor.provides:
            raise UserError("this policy adapts by DiCE: use DiceMAMLSampleProcessor")
        self.tasks: list[Any] = []
        self.adapted: Any = None  # the parameters after the last step, [tasks, params]
        self.diagnostics: list[Arrays] = []  # for each step, each task's means: [tasks]

    def train(self) -> np.ndarray:
        """Each task's mean return after 0, 1, … inner steps: [tasks, n_itr]."""
        sampler = self.sampler.apart("test", policy=self.policy)
        self.tasks = sampler.draw_tasks(0, self.task)
        self.diagnostics = []
        with contextlib.closing(sampler), serial_kernels():
            sampler.policy.switch_to_pre_update()
            sampler.set_tasks(self.tasks, itr=0)
            for k, itr in enumerate(self.steps):
                sampler.deterministic = self.deterministic
                episodes = sampler.obtain_samples()
                self.diagnostics.append(self._per_task(episodes))
                logger.logkv("Itr", itr)
                logger.log_figures(sampler.figures, "Meta-test-")
                logger.dumpkvs()
                if itr != self.steps[-1]:
                    sampler.deterministic = False
                    episodes = sampler.obtain_samples() if self.deterministic else episodes
                    sampler.policy.adapt(self.processor.process_samples(episodes), self._rule(k))
        self.adapted = sampler.policy.adapted
        return np.column_stack([figures["return"] for figures in self.diagnostics])

    def _rule(self, k: int) -> InnerRule:
        return self.rule.at(self.rates[min(k, len(self.rates) - 1)]) if self.rates else self.rule

    def _per_task(self, episodes: Episodes) -> Arrays:
        figures = {"return": episodes.row_sums(episodes.env_rewards), "length": episodes.lengths}
        if isinstance(family := self.sampler.env.unwrapped, Family):
            figures |= family.measure(episodes)
        return {key: value.reshape(len(episodes), -1).mean(1) for key, value in figures.items()}

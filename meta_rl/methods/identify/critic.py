"""Advantages from a critic that sees the estimate, and the true task if there are labels."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meta_rl.learn.critic import MLPBaseline
from meta_rl.learn.processors import SampleProcessor
from meta_rl.methods.identify.policy import EstimatingPolicy
from meta_rl.rollout.workers.local import Worker, Workers
from meta_rl.sim.shown import task_entries, task_gain
from meta_rl.util.errors import UserError
from meta_rl.util.keys import configurable, documented
from meta_rl.util.logger import Figures
from meta_rl.util.stats import Moments


def entries(worker: Worker) -> np.ndarray:
    """[tasks, entries]: the truth, in its own units. Learning from the dynamics reads none."""
    sampler = worker.sampler
    return task_entries(sampler.env, sampler.tasks, sampler.policy.identify_entries or ())


@configurable
class EstimateCritic(MLPBaseline):
    """V(s, z, task). It serves only in training.

    Args:
        policy: An `EstimatingPolicy`.
    """

    policy: Any
    _: KW_ONLY

    def __post_init__(self) -> None:
        if not isinstance(self.policy, EstimatingPolicy):
            raise UserError("EstimateCritic needs an EstimatingPolicy")
        self.extra_inputs = self.policy.z_size + len(self.policy.identify_entries or ())
        super().__post_init__()

    def _told(self, worker: Worker) -> Tensor:
        """[steps, extra_inputs] of the latest batch."""
        policy, samples = self.policy, worker.latest
        told = [samples.targets["estimates"]]
        if policy.identify_entries:
            labels = policy.z_normalizer.of_array(entries(worker))
            told.append(labels.repeat(np.diff(samples.episodes.task_bounds), 0))
        return task_gain(policy.z_size) * policy.tensor(np.hstack(told))

    def _inputs(self, worker: Worker) -> Tensor:
        return torch.cat([super()._inputs(worker), self._told(worker)], 1)

    def latest_values(self, worker: Worker) -> tuple[np.ndarray, np.ndarray]:
        """V of the latest batch's steps [steps], and of what follows each row [rows]."""
        episodes, inputs = worker.latest.episodes, self._inputs(worker)
        last = inputs[episodes.last_steps]
        last[:, : self.policy.obs_dim] = self._seen(episodes.last_observations)
        return self._values(inputs), self._values(last)


@documented
class EstimateProcessor(SampleProcessor):
    """GAE within each episode, as for PPO. It keeps beside each step the z that was acted on.

    Args:
        baseline: An `EstimateCritic`.
    """

    def process(self, workers: Workers) -> Figures:
        policy = self.baseline.policy
        workers.map(_add_estimates, policy)
        # The first batch's labels must be standardised too, and no action has depended on this.
        if policy.identify_entries:
            policy.z_normalizer.update(workers.sum(_entry_moments))
        return super().process(workers)

    def _values(self, worker: Worker) -> tuple[np.ndarray, np.ndarray]:
        values, last_values = self.baseline.latest_values(worker)
        return values, self._goes_on(worker.latest.episodes.endings) * last_values


def _add_estimates(worker: Worker, policy: EstimatingPolicy) -> None:
    z = policy.tensor(worker.latest.episodes.agent_infos["estimate"])
    worker.latest.targets["estimates"] = policy.shown(z).numpy()


def _entry_moments(worker: Worker) -> Moments:
    return Moments.of(entries(worker))

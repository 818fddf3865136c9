"""PPO on the estimate that the policy acted on, and supervised learning for the estimator."""

import functools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch

from meta_rl.data.env_facts import Env, env_name
from meta_rl.data.episodes import Arrays, Episodes
from meta_rl.data.estimates import Estimates
from meta_rl.methods.estimating import EstimateCritic, EstimateProcessor, Estimating
from meta_rl.methods.identify import windows
from meta_rl.methods.identify.policy import EstimatingPolicy
from meta_rl.methods.method import Parts
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Shard
from meta_rl.sim.shown import MAX_TASK_NUMBERS, TaskReader, entry_names, varying_entries
from meta_rl.util.checks import NonNegative
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Keys, Role, Values, configurable, keys_of, taken
from meta_rl.util.runtime import serial_kernels
from meta_rl.util.stats import Moments


@configurable
class SourceKey(Keys):
    """What the estimator learns from.

    Args:
        identify_from: With `task`, the estimator learns from the task's numbers, in training only.
            With `dynamics` it needs none. The default is `task` if tasks have numbers that vary.
    """

    identify_from: Annotated[Literal["task", "dynamics"] | None, Role.START] = None


@configurable
class Identify(Estimating):
    """Each of the estimator's updates takes 16 steps of up to 64 trials, and as many older ones.

    Args:
        policy: An `EstimatingPolicy`.
        estimator_noise: The spread of the noise on the normalised observations and actions that the
            estimator learns from. Use it if it could tell a few tasks apart by their starts.
    """

    policy_class = EstimatingPolicy
    other_classes = SourceKey, EstimateCritic, EstimateProcessor
    with_changes = {"forgetting": 0.15}
    long_episodes = Estimating.long_episodes | {"estimator_sizes": (192, 96)}

    _: KW_ONLY
    estimator_noise: NonNegative = 0.0

    def __post_init__(self) -> None:
        self.earlier: Arrays = {}  # windows of steps
        super().__post_init__()

    @classmethod
    def parts(cls, env: Env, values: Values) -> Parts:
        source = taken(keys_of(SourceKey), values)["identify_from"]
        names = None if source == "dynamics" else values.get("identify_entries")
        if source != "dynamics" and not (names := names or varying_entries(env)) and source:
            raise UserError(
                f"identify_from=task needs tasks of at most {MAX_TASK_NUMBERS:,} numbers, of which "
                f"some vary, and {env_name(env)} has none: give it a method task_code(task), or "
                "use identify_from=dynamics"
            )
        chosen: Values = {"identify_from": "task" if names else "dynamics"}
        chosen |= {"identify_entries": names} if names else {}
        unused = *cls.unused_keys, "belief_size" if names else "identify_entries"
        others = [("baseline", EstimateCritic), ("processor", EstimateProcessor)]
        return Parts(EstimatingPolicy, others, chosen, unused)

    def join(self, sampler: MAMLSampler, processor: Any, inner_steps: int) -> None:
        super().join(sampler, processor, inner_steps)
        self.trials = sampler.num_tasks * sampler.rollouts_per_meta_task

    def fit_estimator(self, workers: Workers) -> float:
        policy, updates = self.policy, self.estimator_minibatches
        if not policy.identify_entries and self.itr > 1:  # the first batch gave no evidence
            policy.z_normalizer.update(workers.sum(_estimate_moments))
        groups = min(math.ceil(self.trials / windows.TRIALS), updates)
        each = math.ceil(updates / groups)
        grid = self.trials, each, 2, windows.WINDOW
        if self.earlier and self.earlier["labels"].shape[:-1] != grid:
            self.earlier = {}  # a resumed run has been given other sizes
        plan = windows.Plan(self.seed, self.itr, each, groups, self.estimator_noise)
        shares = workers.scatter(windows.prepare, workers.split(self.earlier), policy, plan)
        self.earlier = {key: np.concatenate([share[key] for share in shares]) for key in shares[0]}
        sums = functools.partial(workers.sum, windows.gradient)
        if not (policy.forgetting and policy.identify_entries):
            return self.estimator.fit(range(updates), sums)
        with serial_kernels():  # a change has to be told from a few steps, which is worth the cost
            count, products = workers.sum(windows.input_products)
            basis = policy.estimator.whitening(torch.as_tensor(products / count))
            return self.estimator.fit(range(updates), sums, basis)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"earlier": self.earlier}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.earlier = state["earlier"]

    def estimates(
        self, env: Env, tasks: Sequence[Any], rounds: dict[int, Episodes]
    ) -> Estimates | None:
        names = self.policy.identify_entries
        if not names or not set(names) <= set(known := entry_names(env)):
            return None
        values = {k: self.policy.in_own_units(e.agent_infos["estimate"]) for k, e in rounds.items()}
        found = Estimates.of(names, TaskReader(env, names).timelines(tasks), rounds, values)
        return replace(found, left_out=[name for name in known if name not in names])


def _estimate_moments(shard: Shard) -> Moments:
    return Moments.of(shard.latest.episodes.agent_infos["estimate"])

"""PPO on the estimate that the policy acted on, and supervised learning for the estimator."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor

from meta_rl.data.env_facts import Env, env_name
from meta_rl.data.episodes import Arrays, Episodes
from meta_rl.data.estimates import Estimates
from meta_rl.data.samples import PooledSamples, Processed
from meta_rl.learn.optim import Weights
from meta_rl.learn.stage import Batch, Stage
from meta_rl.learn.step_rules import StepRule
from meta_rl.methods.gradient import WithClipping
from meta_rl.methods.identify import windows
from meta_rl.methods.identify.critic import EstimateCritic, EstimateProcessor
from meta_rl.methods.identify.policy import EstimatingPolicy
from meta_rl.methods.method import Parts, Stopwatch
from meta_rl.nets.actor import Acted, Actor, Remembering, TimeStep
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.workers.local import Worker, Workers
from meta_rl.sim.shown import MAX_TASK_NUMBERS, entry_names, task_entries, varying_entries
from meta_rl.util.checks import Count, NonNegative, Width
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Keys, Role, Values, configurable, keys_of, taken
from meta_rl.util.logger import Figures
from meta_rl.util.runtime import on_device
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
class Identify(WithClipping):
    """Each step is stored with its estimate, so nothing is differentiated through time.

    Args:
        policy: An `EstimatingPolicy`.
        max_epochs: PPO's passes over the batch, unless `target_kl` stops them.
        estimator_learning_rate: The rate of the estimator's Adam. It falls as the policy's does.
        estimator_minibatches: Its Adam steps in an iteration. Each takes 16 steps of every trial,
            and as many from earlier iterations.
        estimator_noise: The spread of the noise on the normalised observations and actions that it
            learns from. Use it if it could tell a few training tasks apart by their starts.
    """

    adapts_by = "memory"
    policy_class = EstimatingPolicy
    other_classes = SourceKey, EstimateCritic, EstimateProcessor
    unused_keys = "steps_per_env", "normalize_reward", "reward_alpha"
    defaults = {
        "max_steps": 2_000_000,
        "meta_batch_size": 32,
        "rollouts_per_meta_task": 1,
        "trial_episodes": 2,
        "normalize_obs": True,
        "normalization_scale": 1,
        "hidden_sizes": (96, 96),
        "hidden_nonlinearity": "relu",
        "init_std": 0.5,
        "output_gain": 0.01,
        "lookahead": 0.25,
        "bootstrap": True,
        "normalize_adv": True,
        "learning_rate": 1.5e-3,
        "final_rate_share": 0.2,
        "num_minibatches": 8,
        "critic_learning_rate": 2e-3,
        "critic_epochs": 3,
        "critic_minibatches": 16,
    }
    one_task = {"trial_episodes": 1}
    # Here the critic soon knows what a state is worth. With hidden goals it first learns the goals.
    hidden_physics = {"lookahead": 0.5, "gae_lambda": 0.85}

    policy: Any
    _: KW_ONLY
    max_epochs: Count = 4
    estimator_learning_rate: NonNegative = 4e-3
    estimator_minibatches: Width = 12
    estimator_noise: NonNegative = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.policy, EstimatingPolicy):
            raise UserError("Identify needs an EstimatingPolicy")
        self.estimator = Weights(self._weights("estimator"), self.estimator_learning_rate)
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
        critic = getattr(processor, "baseline", None)
        if not (isinstance(processor, EstimateProcessor) and isinstance(critic, EstimateCritic)):
            raise UserError("Identify needs an EstimateProcessor with an EstimateCritic")
        self.rounds = max(self.rounds, 1)  # the control needs an episode of another task
        self.trials = sampler.num_tasks * sampler.rollouts_per_meta_task

    def check_env(self, env: Env) -> None:
        task_entries(env, [], self.policy.identify_entries or ())

    # Learning

    def iterate(self, workers: Workers, progress: float) -> Figures:
        timed = Stopwatch()
        with timed("Time-Sampling"):
            figures = workers.sample(PooledSamples)
        with timed("Time-SampleProc"):
            figures |= self.processor.process(workers)
        with timed("Time-Optimization"):
            figures |= self.update(workers, progress)
        with timed("Time-Estimator"):  # last, so that it learns on the normalisers' new statistics
            figures["EstimatorLoss"] = self.fit_estimator(workers, progress)
        return figures | timed.seconds

    def _weights(self, part: str) -> Tensor:
        return self.policy.params[self.policy.places[part]]

    @property
    def meta_params(self) -> Tensor:
        """PPO moves the actor alone."""
        return self._weights("actor")

    def move_to(self, meta_params: Tensor) -> None:
        self.policy.params = torch.cat([meta_params, self._weights("estimator")])

    def unroll(
        self, params: Tensor, samples: Sequence[Processed], items: np.ndarray, exact: bool
    ) -> list[Stage]:
        policy, params = self.policy, on_device(params)
        batch = Batch.of(samples[0], items, policy.family, params.dtype)
        seen = policy.normalized(batch.observations), batch.targets["estimates"]
        return [Stage(params[None], policy.choose(params, *seen), batch, None, policy.actor.shapes)]

    def outer_loss(self, stages: list[Stage]) -> Tensor:
        return self.surrogate(stages[-1])

    @property
    def step_rule(self) -> StepRule:
        return self.passes(self.max_epochs)

    def fit_estimator(self, workers: Workers, progress: float) -> float:
        """Returns its mean squared error, on standardised numbers."""
        policy, weights, updates = self.policy, self.estimator, self.estimator_minibatches
        if not policy.identify_entries and self.itr > 1:  # the first batch gave no evidence
            policy.z_normalizer.update(workers.sum(_estimate_moments))
        if self.earlier and self.earlier["labels"].shape[:2] != (self.trials, updates):
            self.earlier = {}  # a resumed run has been given other sizes
        plan = windows.Plan(self.seed, self.itr, updates, self.estimator_noise)
        shares = workers.map(windows.prepare, policy, self.earlier, plan)
        self.earlier = {key: np.concatenate([share[key] for share in shares]) for key in shares[0]}
        weights.params = self._weights("estimator")
        weights.adam.learning_rate = self.estimator_learning_rate * self.share(progress, self.itr)
        loss = weights.fit(range(updates), functools.partial(workers.sum, windows.gradient))
        policy.params = torch.cat([self._weights("actor"), weights.params])
        return loss

    def state_dict(self) -> dict[str, Any]:
        own = {"estimator_adam": self.estimator.adam.state_dict(), "earlier": self.earlier}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.estimator.adam.load_state_dict(state["estimator_adam"])
        self.earlier = state["earlier"]

    # Testing

    def as_control(self, actor: Actor) -> Actor:
        assert isinstance(actor, Remembering)
        return Unconvinced.of(actor)

    def estimates(
        self, env: Env, tasks: Sequence[Any], rounds: dict[int, Episodes]
    ) -> Estimates | None:
        names = self.policy.identify_entries
        if not names or not set(names) <= set(known := entry_names(env)):
            return None
        values = {k: self.policy.in_own_units(e.agent_infos["estimate"]) for k, e in rounds.items()}
        found = Estimates.of(names, task_entries(env, tasks, names), rounds, values)
        return replace(found, left_out=[name for name in known if name not in names])


class Unconvinced(Remembering):
    """Acts on the episodes that it was shown, and takes no evidence from those that it plays.

    One that went on estimating would recover from another task's episodes within a few steps.
    """

    @classmethod
    def of(cls, shown: Remembering) -> "Unconvinced":
        self = cls.__new__(cls)
        vars(self).update(vars(shown))
        return self

    def act(self, state: np.ndarray, step: TimeStep, noise: np.ndarray) -> Acted:
        if step.actions is None:  # the last step that it was shown has yet to be read
            return super().act(state, step, noise)
        return self.actor.act(state, step._replace(actions=None), noise)


def _estimate_moments(worker: Worker) -> Moments:
    return Moments.of(worker.latest.episodes.agent_infos["estimate"])

"""RMA (Kumar et al., 2021): a teacher that is shown the task, and a student of its code."""

import functools
import math
from dataclasses import KW_ONLY
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from meta_rl.data.env_facts import Env, env_name
from meta_rl.data.episodes import Episodes
from meta_rl.data.samples import in_chunks
from meta_rl.learn.objective import Objective
from meta_rl.learn.optim import Sums, value_and_gradient
from meta_rl.learn.stage import Batch
from meta_rl.learn.step_rules import StepRule
from meta_rl.methods.estimating import EstimateCritic, EstimateProcessor, Estimating, WithEstimate
from meta_rl.methods.method import Parts
from meta_rl.nets.informed import PrivilegedKey
from meta_rl.nets.network import MLP
from meta_rl.nets.normalizer import Normalizer
from meta_rl.nets.stateful import Advanced, Seen, as_inputs
from meta_rl.rollout.workers.pool import Workers
from meta_rl.rollout.workers.shards import Minibatch, Shard
from meta_rl.sim.shown import varying_entries
from meta_rl.util.checks import Fraction
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Values, configurable
from meta_rl.util.logger import Figures
from meta_rl.util.stats import add_up

WINDOW = 25  # the steps that the student reads
CHANNELS, KERNEL, STRIDE = 32, 5, 2


class Student:
    """A layer on each step of the window, two convolutions over time, and a linear layer."""

    def __init__(self, features: int, outputs: int) -> None:
        places = ((WINDOW - KERNEL) // STRIDE + 1 - KERNEL) // STRIDE + 1
        convolution = KERNEL * CHANNELS, CHANNELS
        sizes = (features, CHANNELS), convolution, convolution, (places * CHANNELS, outputs)
        self.layers = [MLP(each) for each in sizes]
        self.shapes = {
            name.replace("output", f"layer_{k}"): shape
            for k, layer in enumerate(self.layers)
            for name, shape in layer.shapes.items()
        }
        self.size = sum(layer.size for layer in self.layers)

    def initial(self, rng: np.random.Generator, output_gain: float = 1.0) -> Tensor:
        *hidden, last = self.layers
        return torch.cat([*(each.initial(rng) for each in hidden), last.initial(rng, output_gain)])

    def __call__(self, params: Tensor, x: Tensor) -> Tensor:
        """params [size], windows [n, WINDOW, features] -> [n, outputs]"""
        *weights, last = params.split([layer.size for layer in self.layers])
        for k, own in enumerate(weights):
            x = x.unfold(1, KERNEL, STRIDE).flatten(2) if k else x
            x = self.layers[k](own, x.flatten(0, 1)).relu().unflatten(0, (-1, x.shape[1]))
        return self.layers[-1](last, x.flatten(1))


@configurable
class StudentPolicy(PrivilegedKey, WithEstimate):
    """The actor reads a code z. The teacher makes it from the task, the student from 25 steps."""

    normalizer_names = (*WithEstimate.normalizer_names, "task_normalizer", "privileged_normalizer")
    teaching = False  # whether the actor gets the teacher's code, which only training can give

    def __post_init__(self) -> None:
        if not (known := len(self.identify_entries or ()) + self.privileged_size):
            raise UserError("the teacher needs identify_entries or a privileged_size")
        self.set_up(self.z_size)
        self.features = self.obs_dim + self.action_dim + 2
        self.state_size = WINDOW * self.features
        self.teacher = MLP((known, *self.estimator_sizes, self.z_size), "relu", "tanh")
        self.student = Student(self.features, self.z_size)
        self.add_part("teacher", self.teacher)
        self.add_part("estimator", self.student, output_gain=0.1)
        self.task_normalizer, self.privileged_normalizer = Normalizer(1e-3), Normalizer(1e-3)

    @property
    def label_normalizer(self) -> Normalizer:
        return self.task_normalizer

    def normalizers(self) -> dict[str, Normalizer]:
        own = {"privileged_states": self.privileged_normalizer} if self.privileged_size else {}
        return super().normalizers() | own

    def known(self, privileged: dict[str, Tensor]) -> Tensor:
        """What the teacher reads, [n, size]. It is zero until its scale is known."""
        kinds = {"task": self.task_normalizer} if self.identify_entries else {}
        kinds |= {"state": self.privileged_normalizer} if self.privileged_size else {}
        return torch.cat([n(privileged[kind]) * bool(n.count) for kind, n in kinds.items()], -1)

    def taught(self, params: Tensor, known: Tensor) -> Tensor:
        """The teacher's code, [n, z_size]."""
        return self.teacher(params[self.places["teacher"]], known)

    def advance(self, params: Tensor, state: Tensor, seen: Seen) -> Advanced:
        assert self.reward_normalizer
        inputs, taken = (
            self.normalized(seen.observations),
            as_inputs(self.action_space, seen.actions),
        )
        earned = self.reward_normalizer(seen.rewards) * self.sees_reward
        moved = torch.cat([state[:, self.features :], taken, earned, seen.ended, inputs], 1)
        state = torch.where(seen.taken > 0, moved, state)
        if self.teaching:
            z = self.taught(params, self.known(seen.privileged))
        else:
            z = self.student(params[self.places["estimator"]], state.unflatten(1, (WINDOW, -1)))
        infos = {"estimate": z, "newest": state[:, -self.features :]}
        return self.choose(params, inputs[None], z[None]), infos, state


@configurable
class RMA(Estimating):
    """PPO trains the actor with the teacher. The student then learns the code on its own rollouts.

    On the teacher's, it would learn to read the code from the actions. For the last half of the
    student's time PPO goes on, so that the actor gets used to the student's errors.

    Args:
        policy: A `StudentPolicy`.
        teacher_share: The share of the run in which the teacher acts and learns.
    """

    policy_class = StudentPolicy
    other_classes = EstimateCritic, EstimateProcessor
    defaults = {"estimator_learning_rate": 2e-3}

    _: KW_ONLY
    teacher_share: Annotated[Fraction, Field(lt=1)] = 0.5

    @classmethod
    def parts(cls, env: Env, values: Values) -> Parts:
        names = values.get("identify_entries") or varying_entries(env)
        if not (names or values.get("privileged_size")):
            raise UserError(
                f"the teacher of rma needs tasks with numbers that vary, and {env_name(env)} has "
                "none: give it a method task_code(task), or use algo=identify"
            )
        others = [("baseline", EstimateCritic), ("processor", EstimateProcessor)]
        return Parts(StudentPolicy, others, {"identify_entries": names or None}, cls.unused_keys)

    def iterate(self, workers: Workers, progress: float) -> Figures:
        self.teaching = progress < self.teacher_share
        self.resting = not self.teaching and progress < (1 + self.teacher_share) / 2
        workers.map(_choose_actor, self.teaching)
        return super().iterate(workers, progress)

    @property
    def step_rule(self) -> StepRule:
        return self.passes(0 if self.resting else self.max_epochs)

    def objective(self, workers: Workers) -> Objective:
        workers.map(_add_known, self.policy)
        return super().objective(workers)

    def acted_on(self, params: Tensor, batch: Batch) -> Tensor:
        if not self.teaching:
            return super().acted_on(params, batch)
        return self.policy.taught(params, batch.targets["known"][0])[None]

    def fit_estimator(self, workers: Workers) -> float:
        if self.teaching:
            return math.nan
        workers.map(_prepare, self.policy)
        batches = workers.epochs((self.seed, self.itr, "student"), 1, self.estimator_minibatches)
        return self.estimator.fit(batches, functools.partial(workers.sum, _gradient))


def _choose_actor(shard: Shard, teaching: bool) -> None:
    shard.actor = shard.sampler.policy.copy(teaching=teaching)


def _add_known(shard: Shard, policy: StudentPolicy) -> None:
    told = {kind: policy.tensor(each) for kind, each in shard.latest.episodes.privileged.items()}
    shard.latest.targets["known"] = policy.known(told).numpy()


def windows_of(episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """A table [rows, features], and the rows of it that each step's window was, [steps, WINDOW]."""
    newest, trials = episodes.agent_infos["newest"], episodes.trials()
    before = np.zeros((len(trials.lengths), WINDOW, newest.shape[1]), newest.dtype)
    if "states" in episodes.before:
        resumes = episodes.before["resumes"][episodes.trial_rows]
        before[resumes] = episodes.before["states"].reshape(-1, *before.shape[1:])
    pairs = zip(before, np.split(newest, trials.row_bounds[1:-1]), strict=True)
    firsts = np.arange(len(newest)) + WINDOW * np.arange(len(before)).repeat(trials.lengths) + 1
    return np.vstack([part for pair in pairs for part in pair]), firsts[:, None] + np.arange(WINDOW)


class _Lessons(NamedTuple):
    student: Student
    table: Tensor
    windows: np.ndarray
    codes: Tensor


@torch.no_grad()
def _prepare(shard: Shard, policy: StudentPolicy) -> None:
    table, windows = windows_of(shard.latest.episodes)
    codes = policy.taught(policy.params, policy.tensor(shard.latest.targets["known"]))
    shard.keep(_Lessons(policy.student, policy.tensor(table), windows, codes))


def _gradient(shard: Shard, params: Tensor, minibatch: Minibatch) -> Sums:
    chunks = in_chunks(minibatch.items(shard.rank), 256)
    return add_up(_piece(shard.kept(_Lessons), steps, params) for steps in chunks)


def _piece(data: _Lessons, steps: np.ndarray, params: Tensor) -> Sums:
    def loss(params: Tensor) -> Tensor:
        errors = data.student(params, data.table[data.windows[steps]]) - data.codes[steps]
        return errors.square().mean(1).sum()

    return len(steps), *value_and_gradient(loss, params)

"""Testing a run: which tasks, which control, and what the result depended on."""

import copy
import hashlib
import itertools
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import cloudpickle
import numpy as np
from pydantic import BeforeValidator

from meta_rl.data.changes import Change
from meta_rl.data.env_facts import env_name, has_tasks
from meta_rl.data.episodes import Arrays, concatenate
from meta_rl.data.estimates import Estimates
from meta_rl.data.tasks import as_json, shaped_like, task_key
from meta_rl.nets.actor import Actor
from meta_rl.rollout.divergence import lowest_reward
from meta_rl.rollout.evaluation import WRONG, batch_shape, evaluate
from meta_rl.rollout.sampler import MAX_EPISODES, MAMLSampler
from meta_rl.rollout.tasks import BLOCK, IGNORES_SEED, SPLITS, others
from meta_rl.runs import catalog, edits, folders
from meta_rl.runs.config import read_data
from meta_rl.runs.experiment import Experiment
from meta_rl.runs.results import MAX_TASK_BYTES, Results
from meta_rl.runs.varying import Entry
from meta_rl.scripting.trainer import Trainer
from meta_rl.sim.batches import changes_in_episodes, check_task, inner_env
from meta_rl.sim.protocol import draw_tasks
from meta_rl.sim.randomize.randomized import meaning_of_draws
from meta_rl.sim.shown import TaskReader, entry_names
from meta_rl.util import logger
from meta_rl.util.checks import Count, Natural, Rates, Real
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.keys import Role, Values, configurable
from meta_rl.util.runtime import Runtime
from meta_rl.util.seeding import first_seed, stream

# Tests of different protocols do not compare. Before 2, each score had noise of its own.
PROTOCOL = 2
BLOCK_STEPS = 250_000  # in a batch that a test adapts on
RANGE_TASKS = 2000


def idle_in_a_test(keys: Sequence[str], adapts: bool = True) -> list[str]:
    """Those that could not change a test. The keys of a user's own classes might."""
    useful = catalog.having(Role.ENV, Role.PLAY, Role.TEST, *[Role.ADAPT] * adapts)
    return sorted(set(keys) & catalog.all_keys().keys() - set(useful))


def _as_list(values: Any) -> Any:
    return list(values) if isinstance(values, np.ndarray | range) else values


@configurable
class Plan:
    """What to test.

    Args:
        steps: The rounds of adaptation. None takes the run's default.
        inner_lr: A rate for each step, the last repeating. None keeps the trained one.
        deterministic: Whether to score mean actions.
        tasks: How many tasks. None takes all of a finite set or a file, or else `usual_tasks`.
        split: `train`, `validation` or `test`.
        given: Tasks of the user's, or a file of them, in place of a split.
        usual_tasks: The number to draw from a stream.
        vary: One entry of the task, and the values at which to hold it.
    """

    steps: Natural | None = None
    inner_lr: Rates | None = None
    deterministic: bool = False
    tasks: Count | None = None
    split: str = "test"
    given: Path | list[Any] | None = None
    usual_tasks: Count = 40
    vary: Mapping[str, Annotated[Sequence[Real], BeforeValidator(_as_list)]] | None = None

    def __post_init__(self) -> None:
        if self.split not in SPLITS:
            raise unknown("split", self.split, SPLITS)
        if self.given is not None and self.split != "test":
            raise UserError("a split and a list of tasks both choose the tasks: give only one")
        if self.vary is not None and (len(self.vary) != 1 or not all(self.vary.values())):
            raise UserError("vary one entry at a time, as in body_mass=0,5,10")

    def rounds(self, experiment: Experiment, keys: Collection[str]) -> int:
        """The steps to take. A rate, given here or in the test's `keys`, asks for fine-tuning."""
        if self.steps is not None:
            return self.steps
        tunes = experiment.trainer.algo.adapts_by == "fine-tuning"
        return 1 if tunes and (self.inner_lr or "inner_lr" in keys) else default_steps(experiment)


def steps_are_episodes(experiment: Experiment) -> bool:
    """Whether a test's steps are the episodes of one trial."""
    return experiment.trainer.algo.remembers and not experiment.settings["adaptation_episodes"]


def default_steps(experiment: Experiment) -> int:
    """As in training, unless one step of a memory is to take in `adaptation_episodes`."""
    method = experiment.trainer.algo
    return 1 if method.remembers and not steps_are_episodes(experiment) else method.rounds


def seeded_for_tests(experiment: Experiment) -> tuple[MAMLSampler, Runtime]:
    """The trainer's sampler and runtime, with `test_seed` in the place of `seed`."""
    seed, sampler = experiment.settings["test_seed"], copy.copy(experiment.trainer.sampler)
    sampler.seed = first_seed(seed, "sampler")
    return sampler, replace(experiment.trainer.runtime, seed=seed)


def training_tasks(trainer: Trainer) -> Iterator[Any]:
    """Every task that training has had, in order. They are drawn again."""
    for itr in range(trainer.itr if trainer.task is None else 1):
        yield from trainer.sampler.draw_tasks(itr, trainer.task)


@dataclass
class Test:
    """A plan for one run.

    Args:
        experiment: The run as it is tested.
        plan: What to test.
        as_trained: Gives the run's trainer without the test's own keys.
        changed: The test's own keys.
    """

    __test__ = False  # not a pytest class

    experiment: Experiment
    plan: Plan
    as_trained: Callable[[], Trainer]
    changed: Values

    def __post_init__(self) -> None:
        self.trainer, plan = self.experiment.trainer, self.plan
        self.sampler, self.runtime = seeded_for_tests(self.experiment)
        self.steps = plan.rounds(self.experiment, self.changed)
        self.estimates: Estimates | None = None  # of the first tasks that have been scored
        self.change: Change | None = None  # likewise
        self.has_tasks = has_tasks(inner_env(self.trainer.env))
        if not has_tasks(self.trainer.env) and (plan.given is not None or plan.split == "train"):
            raise UserError(f"{env_name(self.trainer.env)} has no tasks to choose from")
        if self.changed.get("task") is not None and (plan.given or plan.split != "test"):
            raise UserError("task= chooses the task, so leave out the split or the list of tasks")
        if plan.inner_lr and "inner_lr" in self.changed:
            warnings.warn("the rates given for each step replace the key inner_lr", stacklevel=1)
        if plan.inner_lr and not self.steps:
            warnings.warn("inner_lr has no effect without inner steps", stacklevel=1)
        if "env_args" in self.changed and (plan.given or plan.split == "train"):
            warnings.warn(
                "these tasks are given, so no range in env_args changes them", stacklevel=1
            )
        if self.experiment.settings["observe_task"] and not self._reads_training_tasks:
            raise UserError("this oracle was shown other draws: change only the rules' ranges")
        if plan.split == "train" and not self._reads_training_tasks:
            raise UserError("training's tasks mean nothing under these rules: choose another split")
        with self.runtime.active("test", "tasks"):
            self.tasks = self._tasks()
            self.varied = self._varied()

    @cached_property
    def _reads_training_tasks(self) -> bool:
        """Other rules of `randomize` could take a payload for a factor, say."""
        now = meaning_of_draws(inner_env(self.trainer.env))
        if not now and "randomize" not in self.changed:
            return True
        return now == meaning_of_draws(inner_env(self.as_trained().env))

    def _spare_tasks(self) -> Iterator[Any]:
        """For the control, if the test's own tasks are all equal."""
        if self._reads_training_tasks:
            yield from training_tasks(self.as_trained())
        else:
            yield from self.trainer.sampler.source.batch("train", 0, BLOCK)

    def _tasks(self) -> list[Any]:
        plan, source = self.plan, self.sampler.source
        finite: list[Any] | None
        if plan.given is not None:
            finite = _given_tasks(plan.given, self.trainer)
        elif self.changed.get("task") is not None:
            finite = _given_tasks([self.changed["task"]], self.trainer) * plan.usual_tasks
        else:
            owner = self.as_trained().sampler.source if plan.split == "train" else source
            finite = owner.finite(plan.split)
        count = plan.tasks or len(finite or ()) or plan.usual_tasks
        self._check_size(count)
        if not finite and plan.split == "train":
            finite = list(itertools.islice(training_tasks(self.as_trained()), count))
        if finite:
            return [finite[k % len(finite)] for k in range(count)]
        return source.first(plan.split, count)

    def _varied(self) -> list[tuple[float, list[Any]]]:
        """With `vary`, each value and the tasks that have it."""
        found = []
        for name, values in (self.plan.vary or {}).items():
            if not has_tasks(self.trainer.env):
                raise UserError(f"{env_name(self.trainer.env)} has no tasks to vary")
            if (count := len(values) * len(self.tasks)) > MAX_EPISODES:
                raise UserError(f"{count:,} tasks are too many: the limit is {MAX_EPISODES:,}")
            entry = Entry(name, self.tasks[0])
            found += [(v, [entry.held(task, v) for task in self.tasks]) for v in values]
        for _, tasks in found:
            for task in tasks:
                check_task(self.trainer.env, task)
        return found

    def _units(self) -> str | None:
        """Equal for two runs if a value of the varied entry does the same in both."""
        name = next(iter(self.plan.vary or ())).partition("[")[0]
        draws = meaning_of_draws(inner_env(self.trainer.env))
        return next((str(meaning) for sizes, meaning in draws if name in sizes), None)

    def _trained_range(self) -> list[float] | None:
        """That of the varied entry, among training's first tasks."""
        if not self._reads_training_tasks:
            return None
        tasks = list(itertools.islice(training_tasks(self.as_trained()), RANGE_TASKS))
        return Entry(next(iter(self.plan.vary or ())), tasks[0]).range(tasks)

    @property
    def path_length(self) -> int:
        """A `max_path_length` that is given for this test counts before the run's own limits."""
        replaced = "max_path_length" in self.changed and "test_path_length" not in self.changed
        own = None if replaced else self.experiment.settings["test_path_length"]
        return own or self.trainer.sampler.max_path_length

    @property
    def _adaptation_episodes(self) -> int | None:
        return self.experiment.settings["adaptation_episodes"]

    def _block(self, count: int) -> int:
        """How many of these tasks are played at once. A benchmark's sets are too large for one."""
        if not self._adaptation_episodes:
            return count
        return min(count, max(BLOCK_STEPS // (self._adaptation_episodes * self.path_length), 1))

    def _check_size(self, count: int) -> None:
        if count > MAX_EPISODES:
            raise UserError(
                f"a test of {count:,} tasks is too large: the limit is {MAX_EPISODES:,}"
            )
        (sampler := self._sampler(self._block(count))).check_size()
        if self._adaptation_episodes:
            shape = batch_shape(self.trainer.algo, self._adaptation_episodes)
            sampler.rollouts_per_meta_task, sampler.trial_episodes = shape
            sampler.check_size()

    def _sampler(self, count: int) -> MAMLSampler:
        purpose = "validation" if self.plan.split == "validation" else "test"
        sampler = self.sampler.for_purpose(purpose, count)
        settings = self.experiment.settings
        sampler.stated_path_length = self.path_length
        sampler.shared_lowest_reward = lambda: self._lowest_reward
        if episodes := settings["test_episodes"]:
            sampler.rollouts_per_meta_task = episodes
            sampler.envs_per_task = min(settings["envs_per_task"] or episodes, episodes)
        return sampler

    @cached_property
    def _lowest_reward(self) -> float:
        """Training's env counts too, since this test's physics may leave nothing to go by."""
        envs = {id(each.env): each.env for each in (self.trainer, self.as_trained())}.values()
        return min(lowest_reward(env, self.path_length, self.sampler.parallel) for env in envs)

    def scores(
        self, wrong_tasks: list[Any] | None = None, start: int = 0
    ) -> tuple[list[Arrays], Actor]:
        """Each step's figures for the tasks from `start` on, and the last ones' adapted actor."""
        method, plan, blocks = self.trainer.algo, self.plan, []
        for first in range(start, len(self.tasks), size := self._block(len(self.tasks))):
            tasks = self.tasks[first : first + size]
            sampler, wrong = self._sampler(len(tasks)), wrong_tasks and wrong_tasks[first:][:size]
            sampler.policy, sampler.first_task = method.actor(self.trainer.policy), first
            how = self.steps, plan.inner_lr, plan.deterministic, wrong, self._adaptation_episodes
            with self.runtime.active("test"), logger.silenced():
                scores = evaluate(method, sampler, tasks, *how)
                rounds = {k: s.episodes for k, s in enumerate(scores) if s.episodes is not None}
                if not first and self._reads_training_tasks:
                    self.estimates = method.estimates(self.trainer.env, tasks, rounds)
                if not first and changes_in_episodes(env := self.trainer.env):
                    timelines = TaskReader(env, names := entry_names(env)).timelines(tasks)
                    self.change = Change.of(names, timelines, rounds, self.estimates)
            blocks.append([score.by_task for score in scores])
        sizes = [len(block[0]["return"]) for block in blocks]
        return [concatenate(step, sizes) for step in zip(*blocks, strict=True)], scores[-1].actor

    def run(self, settings: Values) -> Results:
        """With the wrong-task control, wherever there is a step and another task."""
        wrong, seen = None, None
        with self.trainer.runtime.active("test", "tasks"):
            if self.has_tasks:
                seen = None if self.varied else self._count_seen()
                wrong = others(self.tasks, self._spare_tasks()) if self.steps else None
        settings = settings | {"tasks_in_training": seen, "task_set": _tasks_checksum(self.tasks)}
        if self.varied:
            return self._run_varied(settings, wrong)
        table, known = self._table(wrong), self.tasks if has_tasks(self.trainer.env) else None
        return Results(table, settings, known, self.estimates, self.change)

    def _run_varied(self, settings: Values, wrong: list[Any] | None) -> Results:
        """Each value's tasks take the same places, and so have the same starts and noise."""
        tables, test = [], copy.copy(self)
        for value, tasks in self.varied:
            test.tasks = tasks
            table = test._table(wrong)
            tables.append({"varied": np.full(table["return"].shape, value)} | table)
        names = [name for name in tables[0] if all(name in table for table in tables)]
        with self.trainer.runtime.active("test", "tasks"):
            settings = settings | {"trained_range": self._trained_range(), "units": self._units()}
        tasks = [task for _, some in self.varied for task in some]
        whole = {name: np.vstack([table[name] for table in tables]) for name in names}
        return Results(whole, settings, tasks)

    def _table(self, wrong: list[Any] | None) -> Arrays:
        scores, _ = self.scores(wrong)
        names = list({name: None for score in scores for name in score})
        if self.steps and self.has_tasks and not wrong:
            names += [WRONG + name for name in names]
        empty = np.full(len(self.tasks), np.nan)
        table = {k: np.column_stack([s.get(k, empty) for s in scores]) for k in names}
        at_once = (table["diverged"] > 0) & (table["length"] < 2)
        if at_once.any() and np.isinf(self._lowest_reward):
            raise UserError(
                f"{env_name(self.trainer.env)} diverges before it pays any reward, so it has no "
                "score: narrow the ranges of its physics, or shorten its timestep"
            )
        return table

    def _count_seen(self) -> int | None:
        """None if training's tasks cannot be drawn again."""
        if not self._reads_training_tasks:
            return 0
        source = self.as_trained().sampler.source
        if not source.pool and self.as_trained().task is None and not source.repeats():
            warnings.warn(f"it is unknown which tasks training had: {IGNORES_SEED}", stacklevel=1)
            return None
        keys = [task_key(task) for task in self.tasks]
        unseen = set(keys)
        for task in training_tasks(self.as_trained()):
            unseen.discard(task_key(task))
            if not unseen:
                break
        return sum(key not in unseen for key in keys)

    def settings(self, checkpoint: str, trained_iterations: int) -> Values:
        """All that the result depends on, as JSON gives it back."""
        plan, noted = self.plan, json.loads(edits.record(self.experiment))
        config = {k: v for k, v in noted["settings"].items() if k not in edits.RESUME_KEYS}
        settings = {
            "protocol": PROTOCOL,
            "test_seed": config.pop("test_seed"),
            "checkpoint": checkpoint,
            "iteration": self.trainer.itr,
            "trained_iterations": trained_iterations,
            "weights": _checksum(self.trainer.policy.params.numpy().tobytes()),
            "split": plan.split if plan.given is None else None,
            "task_file": str(plan.given) if isinstance(plan.given, Path) else None,
            "given_tasks": None if plan.given is None else _tasks_checksum(self.tasks),
            "tasks": len(self.tasks),
            "vary": plan.vary,
            "episodes": self._sampler(1).rollouts_per_meta_task,
            "path_length": self.path_length,
            "steps": self.steps,
            "inner_lr": plan.inner_lr,
            "deterministic": plan.deterministic,
            "changed": {key: config[key] for key in sorted(self.changed) if key in config},
            "config": config,
            "files": noted["files"],
            "versions": folders.versions(),
        }
        return json.loads(json.dumps(settings))


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _tasks_checksum(tasks: list[Any]) -> str:
    try:
        return _checksum(json.dumps(as_json(tasks)).encode())
    except TypeError:
        return _checksum(cloudpickle.dumps(tasks))


def _given_tasks(given: Path | list[Any], trainer: Trainer) -> list[Any]:
    """Checked against one of the env's own, and in its types."""
    values = read_data(given, MAX_TASK_BYTES, "a task file") if isinstance(given, Path) else given
    source = given if isinstance(given, Path) else "the tasks"
    if not isinstance(values, list) or not values:
        raise UserError(f"{source} must be a list of one task or more")
    examples, tasks = draw_tasks(trainer.env, 1, stream(0)), []
    for k, value in enumerate(values):
        try:
            tasks.append(shaped_like(examples[0], value))
        except (ValueError, TypeError) as error:
            raise UserError(
                f"{source}: task {k} has the wrong shape for {env_name(trainer.env)}: {error}"
            ) from None
    return tasks

"""`randomize`: tasks that change the model of any MuJoCo env."""

import copy
import functools
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from meta_rl.data.env_facts import Env, env_name, has_method, has_tasks
from meta_rl.data.episodes import Arrays
from meta_rl.sim.family import Family, FamilyBatch
from meta_rl.sim.mujoco.engine import MujocoBatch
from meta_rl.sim.mujoco.models import outgrown_bodies, read_field, write_fields
from meta_rl.sim.mujoco.physics import MujocoFamily
from meta_rl.sim.protocol import BatchAround, EnvBatch, draw_tasks
from meta_rl.sim.randomize.effects import Simulation, Trial, check_effects
from meta_rl.sim.randomize.recompiling import make_general
from meta_rl.sim.randomize.rules import CORNERS, Rules
from meta_rl.sim.shown import entry_names, task_code
from meta_rl.util.errors import UserError
from meta_rl.util.portable import Portable
from meta_rl.util.seeding import stream

GOAL = "goal"  # the key of the env's own task
SET_SIZE = 40  # each goal of a finite set is repeated, with other physics, until there are as many


class Randomized(Portable, gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Gives a MuJoCo env tasks that change its model, on top of any tasks of its own.

    A task is a dict. It has each rule's draws under the name of its field, and the env's own task
    under `goal`. Until one is set, `reset` draws it: at first, and whenever it is given a seed.

    Args:
        env: One of our bodies, or any env whose `model` is MuJoCo's.
        rules: A list of dicts, such as `{"field": "body_mass", "scale": [0.5, 2]}`.
        nominal: The values of the rules' fields before any task. None takes the model's.
        check: Whether to play the env, and refuse a rule that does nothing. A copy need not.
    """

    def __init__(
        self, env: Any, rules: Sequence[Any], nominal: Arrays | None = None, check: bool = True
    ) -> None:
        super().__init__(env)
        RecordConstructorArgs.__init__(self, rules=rules, check=False)
        if not isinstance(getattr(env.unwrapped, "model", None), mujoco.MjModel):
            raise UserError(f"randomize needs a MuJoCo model, and {env_name(env)} has none")
        if isinstance(rules, Mapping | str) or not rules:
            raise UserError(f"randomize needs a list of rules, not {rules!r}")
        # A family's model stays nominal, since its batches take the tasks. Others' are written to.
        self._family = env.unwrapped if isinstance(env.unwrapped, MujocoFamily) else None
        if nominal:
            write_fields(self._model, nominal)
        self.has_goals = has_tasks(env)
        self.rules = Rules(rules, self._model, self._own_fields())
        if not self._family and (bodies := outgrown_bodies(self._model, self.rules.extremes)):
            make_general(env, bodies)
        self._nominal = {} if self._family else self._now()
        self._arguments = (env, copy.deepcopy(rules), self._nominal), {}
        self._task: Any = None
        self._task_is_given = False
        self._written: Arrays = {}
        if check and nominal is None:  # a pickled copy comes with its nominal values
            self._try_out()

    def _try_out(self) -> None:
        """Leaves the model nominal, and the env's generator as it was."""
        inner = self.env.unwrapped
        generator = copy.deepcopy(inner._np_random), inner._np_random_seed
        try:
            check_effects(self.rules, self._model, Trial(self, self._set_draws, self._simulation))
        finally:
            inner._np_random, inner._np_random_seed = generator
            self._task, self._task_is_given, self._written = None, False, {}
            if self._family:
                self._family.vary(None)
            else:
                write_fields(self._model, self._nominal)

    def _set_draws(self, draws: Arrays, seed: int) -> None:
        goal = {GOAL: draw_tasks(self.env, 1, stream(seed))[0]} if self.has_goals else {}
        self.set_task(goal | draws)

    def _simulation(self) -> Simulation | None:
        if self._family:
            return self._family.simulation()
        data = getattr(self.env.unwrapped, "data", None)
        return (
            (copy.copy(self._model), copy.copy(data)) if isinstance(data, mujoco.MjData) else None
        )

    @property
    def _model(self) -> mujoco.MjModel:
        return self.env.unwrapped.model  # type: ignore[attr-defined]

    def _own_fields(self) -> Arrays:
        """What some of a family's own tasks set in its model, each [CORNERS, ...]."""
        if not (isinstance(self.env, MujocoFamily) and self.has_goals):
            return {}
        some, rng = FamilyBatch(self.env, CORNERS), stream(0)
        some.set_tasks([draw_tasks(self.env, 1, rng)[0] for _ in range(CORNERS)])
        return self.env.model_fields(some.tasks)

    def _now(self) -> Arrays:
        return {field: read_field(self._model, field).copy() for field in self.rules.fields}

    def _with_physics(self, goals: Sequence[Any], rng: np.random.Generator) -> list[Any]:
        own = [{GOAL: goal} if self.has_goals else {} for goal in goals]
        return [task | self.rules.draw(rng) for task in own]

    def sample_tasks(self, n: int) -> list[Any]:
        """n tasks, drawn from `np.random`."""
        seeds = np.random.randint(2**32, size=4, dtype=np.int64)
        goals, physics = np.random.default_rng(seeds).spawn(2)
        return self._with_physics(draw_tasks(self.env, n, goals), physics)

    def task_set(self, split: str) -> list[Any] | None:
        """The env's own held-out goals, if it has any, with physics that no seed changes."""
        if split == "train" or not has_method(self.env, "task_set"):
            return None
        if (found := self.env.get_wrapper_attr("task_set")(split)) is None:
            return None
        goals = list(found)
        repeats = -(-SET_SIZE // max(len(goals), 1))
        return self._with_physics(goals * repeats, stream(0, split))

    def task_code(self, task: Any) -> Any:
        """The task, with whatever stands for its goal in place of that."""
        return task | {GOAL: task_code(self.env, task[GOAL])} if self.has_goals else task

    def task_names(self) -> list[str]:
        """A name for each number of a task, such as `body_mass[torso]`."""
        names = self.rules.draw_names(self._model)
        names |= {GOAL: entry_names(self.env, GOAL)} if self.has_goals else {}
        return [name for key in sorted(names) for name in names[key]]

    def check_task(self, task: Any) -> None:
        """Refuses a task that does not suit the rules, or that makes an impossible body."""
        self.rules.applied(self._model, self._base(), self.draws_of([task]))
        if self.has_goals and isinstance(self.env, Family):
            self.env.check_task(task[GOAL])

    def _base(self) -> Arrays:
        return {field: values[None] for field, values in self._nominal.items()}

    def draws_of(self, tasks: Sequence[Any]) -> Arrays:
        """For each rule, [tasks, size]."""
        sizes = {name: placed.size for name, placed in self.rules.placed.items()}
        keys = {*sizes, GOAL} if self.has_goals else set(sizes)
        for task in tasks:
            fits = isinstance(task, Mapping) and task.keys() == keys
            if not (fits and all(_are_numbers(task[name], n) for name, n in sizes.items())):
                raise UserError(
                    f"with these rules a task has {'a goal and ' if self.has_goals else ''}this "
                    f"many numbers for each: {sizes}. It cannot be {reprlib.repr(task)}"
                )
        return {name: np.array([np.ravel(task[name]) for task in tasks], float) for name in sizes}

    def set_task(self, task: Any) -> None:
        """Changes the model, always from its nominal values."""
        self.check_task(task)
        draws = self.draws_of([task])
        if not self._family:
            write_fields(self._model, self._nominal)
        if self.has_goals:
            self.env.get_wrapper_attr("set_task")(task[GOAL])
        if self._family:
            self._family.vary(functools.partial(self.rules.applied, draws=draws))
        else:
            changed = self.rules.applied(self._model, {}, draws)
            write_fields(self._model, {field: values[0] for field, values in changed.items()})
            self._written = self._now()
        self._task, self._task_is_given = copy.deepcopy(task), True

    def get_task(self) -> Any:
        """The task that is in force. If there is none yet, one is drawn."""
        if self._task is None:
            self.set_task(self.sample_tasks(1)[0])
        return copy.deepcopy(self._task)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """The env's own, with the task kept."""
        if self._task is None or not (self._task_is_given or seed is None):
            self.set_task(draw_tasks(self, 1, np.random.default_rng(seed))[0])
            self._task_is_given = False
        first = self.env.reset(seed=seed, options=options)
        for field, values in self._written.items():
            rows = self.rules.rows(field)
            if not np.array_equal(read_field(self._model, field)[rows], values[rows]):
                raise UserError(
                    f"{env_name(self.env)} sets {field} itself in reset, which undoes randomize: "
                    "leave those elements out with `names`"
                )
        return first

    def batch(self, size: int, threads: int) -> EnvBatch:
        """The same wrapper around `size` copies of a family."""
        return _RandomizedBatch(self, MujocoBatch(self._family, size, threads))

    def state_dict(self) -> dict[str, Any]:
        """The task."""
        return {"task": self._task, "given": self._task_is_given}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` gave."""
        if state["task"] is not None:
            self.set_task(state["task"])
        self._task_is_given = state["given"]


def meaning_of_draws(env: Env) -> list[Any]:
    """Equal for two envs if the physics of a task is the same in both."""
    return env.rules.meaning if isinstance(env, Randomized) else []


def _are_numbers(values: Any, count: int) -> bool:
    try:
        return np.size(values) == count and bool(np.isfinite(values).all())
    except (TypeError, ValueError):
        return False


class _RandomizedBatch(BatchAround):
    batch: MujocoBatch

    def __init__(self, env: Randomized, batch: MujocoBatch) -> None:
        super().__init__(batch)
        self.env = env

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        copies = self.batch.size // len(tasks)
        draws = {name: rows.repeat(copies, 0) for name, rows in self.env.draws_of(tasks).items()}
        self.batch.variation = functools.partial(self.env.rules.applied, draws=draws)
        self.batch.set_tasks([task.get(GOAL) for task in tasks])

"""`randomize`: tasks that change an env's MuJoCo model, and delays, noise and pushes."""

import copy
import functools
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import gymnasium
import mujoco
import numpy as np
from gymnasium import ActionWrapper
from gymnasium.spaces import Box, unflatten
from gymnasium.utils import RecordConstructorArgs

from meta_rl.data.env_facts import Env, env_name, has_method, has_tasks, mujoco_data
from meta_rl.data.episodes import Arrays
from meta_rl.data.spaces import flat_actions, flatten, own_actions
from meta_rl.data.tasks import task_numbers
from meta_rl.sim.family import Family, FamilyBatch
from meta_rl.sim.mujoco.models import outgrown_bodies, read_field, write_fields
from meta_rl.sim.mujoco.physics import MujocoFamily
from meta_rl.sim.protocol import EnvBatch, draw_tasks
from meta_rl.sim.randomize.batch import DisturbedBatch, RandomizedBatch
from meta_rl.sim.randomize.conditions import Conditions
from meta_rl.sim.randomize.draws import AT_STEP, drawn_by
from meta_rl.sim.randomize.entries import Entries
from meta_rl.sim.randomize.recompiling import make_general
from meta_rl.sim.randomize.rules import CORNERS, Rules
from meta_rl.sim.randomize.trying import Simulation, Trial, check_effects
from meta_rl.sim.shown import entry_names, task_code
from meta_rl.util.errors import UserError
from meta_rl.util.portable import Portable
from meta_rl.util.seeding import stream

GOAL = "goal"  # the key of the env's own task
SET_SIZE = 40  # each goal of a finite set is repeated, with other physics, until there are as many
_ONLY = np.zeros(1, int)


class Randomized(Portable, gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Gives an env tasks that change its MuJoCo model, on top of any tasks of its own, and effects.

    A task is a dict. It has each rule's draws under the name of its field, and the env's own task
    under `goal`. Until one is set, `reset` draws it: at first, and whenever it is given a seed.

    Args:
        env: Any env. A rule needs one of our bodies, or an env whose `model` is MuJoCo's.
        rules: A list of dicts, such as `{"field": "body_mass", "scale": [0.5, 2]}` or
            `{"effect": "action_delay", "steps": [0, 2]}`.
        nominal: The values of the rules' fields before any task. None takes the model's.
        check: Whether to play the env, and refuse a rule that does nothing. A copy need not.
    """

    def __init__(
        self, env: Any, rules: Sequence[Any], nominal: Arrays | None = None, check: bool = True
    ) -> None:
        super().__init__(env)
        RecordConstructorArgs.__init__(self, rules=rules, check=False)
        if isinstance(rules, Mapping | str) or not rules:
            raise UserError(f"randomize needs a list of rules, not {rules!r}")
        # A family's model stays nominal, since its batches take the tasks. Others' are written to.
        self._family = env.unwrapped if isinstance(env.unwrapped, MujocoFamily) else None
        if nominal:
            write_fields(self._model, nominal)
        self.has_goals = has_tasks(env)
        self.entries = entries = Entries(rules, env, self._own_fields())
        self.rules = cast(Rules, entries.rules)  # or None, with effects alone
        self._writes = bool(self.rules) and not self._family
        if self._writes and (bodies := outgrown_bodies(self._model, self.rules.extremes)):
            make_general(env, bodies)
        self._nominal = self._now() if self._writes else {}
        self._arguments = (env, copy.deepcopy(rules), self._nominal), {}
        self._task: Any = None
        self._task_is_given = False
        self._base: Arrays = {}
        self._written: Arrays = {}
        self._disturbs = False  # until the rules have been tried
        if self.rules and check and nominal is None:  # a pickled copy comes with its nominal values
            self._try_out()
        self._disturbs = entries.has_effects or bool(entries.nuisances or entries.timed)
        self._conditions, self._rng = Conditions(entries, 1, self), np.random.default_rng()
        if entries.noises and isinstance(space := env.observation_space, Box):
            self.observation_space = Box(-np.inf, np.inf, space.shape, space.dtype.type)
        if not (self.has_goals or entries.of_task):
            vars(self).update(sample_tasks=None, set_task=None, task_set=None)

    def _try_out(self) -> None:
        """Leaves the model nominal, and the env's generator as it was."""
        inner = self.env.unwrapped
        generator = copy.deepcopy(inner._np_random), inner._np_random_seed
        try:
            check_effects(self.rules, self._model, Trial(self, self._set_draws, self._simulation))
        finally:
            inner._np_random, inner._np_random_seed = generator
            self._task, self._task_is_given, self._base, self._written = None, False, {}, {}
            if self._family:
                self._family.vary(None)
            else:
                write_fields(self._model, self._nominal)

    def _set_draws(self, draws: Arrays, seed: int) -> None:
        self._set_goal(draw_tasks(self.env, 1, stream(seed))[0])
        self.vary(_ONLY, {name: values[None] for name, values in draws.items()})
        self._task, self._task_is_given = draws, True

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

    # Tasks

    def _with_physics(self, goals: Sequence[Any], rng: np.random.Generator) -> list[Any]:
        of_task = self.entries.of_task
        draws = drawn_by(of_task, rng.uniform(size=(len(goals), sum(d.width for d in of_task))))
        return [
            ({GOAL: goal} if self.has_goals else {}) | {name: draws[name][k] for name in draws}
            for k, goal in enumerate(goals)
        ]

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
        """The task, with whatever stands for its goal in place of that, and without its steps."""
        code = {key: value for key, value in task.items() if not key.endswith(AT_STEP)}
        return code | {GOAL: task_code(self.env, task[GOAL])} if self.has_goals else code

    def task_names(self) -> list[str]:
        """A name for each number of a task, such as `body_mass[torso]`."""
        names = {each.name: each.labels for each in self.entries.of_task}
        names |= {GOAL: entry_names(self.env, GOAL)} if self.has_goals else {}
        return [name for key in sorted(names) for name in names[key]]

    def task_changes(self, task: Any) -> np.ndarray | None:
        """[2, numbers]: what each of a task's is at first, and the step at which it takes its draw.

        None if they all hold from the start.
        """
        if not (timed := [each for each in self.entries.timed if each in self.entries.of_task]):
            return None
        first = {key: task_numbers(value) for key, value in self.task_code(task).items()}
        steps = {key: np.zeros(np.size(value)) for key, value in first.items()}  # type: ignore[arg-type]
        for each in timed:
            steps[each.name] += each.steps({k: np.reshape(task[k], (1, -1)) for k in each.sizes})[0]
            first[each.name] = np.full(len(each.labels), each.entry.neutral)
        return np.array([task_numbers(first), task_numbers(steps)])

    def check_task(self, task: Any) -> None:
        """Refuses a task that does not suit the rules, or that makes an impossible body."""
        _, draws = self._parted([task])
        if self.rules:
            rest = {
                d.name: np.full((1, len(d.labels)), d.entry.neutral) for d in self.entries.drawn
            }
            nominal = {field: values[None] for field, values in self._nominal.items()}
            self.rules.applied(self._model, nominal, rest | draws)
        if self.has_goals and isinstance(self.env, Family):
            self.env.check_task(task[GOAL])

    def _parted(self, tasks: Sequence[Any]) -> tuple[list[Any], Arrays]:
        """Their goals, and for each entry their draws [tasks, size]."""
        if not (sizes := self.entries.task_sizes) and not self.has_goals:
            return [None] * len(tasks), {}
        keys = {*sizes, GOAL} if self.has_goals else set(sizes)
        for task in tasks:
            fits = isinstance(task, Mapping) and task.keys() == keys
            if not (fits and all(_are_numbers(task[name], n) for name, n in sizes.items())):
                raise UserError(
                    f"with these rules a task has {'a goal and ' if self.has_goals else ''}this "
                    f"many numbers for each: {sizes}. It cannot be {reprlib.repr(task)}"
                )
        draws = {name: np.array([np.ravel(task[name]) for task in tasks], float) for name in sizes}
        self.entries.check_draws(draws)
        return [task.get(GOAL) for task in tasks], draws

    def set_task(self, task: Any) -> None:
        """Changes the model, always from its nominal values."""
        self.check_task(task)
        (goal,), draws = self._parted([task])
        self._set_goal(goal)
        self._conditions.set_draws(_ONLY, draws)
        if self.rules:
            self.vary(_ONLY, self._conditions.in_force(_ONLY))
        self._task, self._task_is_given = copy.deepcopy(task), True

    def _set_goal(self, goal: Any) -> None:
        if self._writes:
            write_fields(self._model, self._nominal)
        if self.has_goals:
            self.env.get_wrapper_attr("set_task")(goal)
        self._base = self._now() if self._writes else {}  # which the goal may have changed

    def get_task(self) -> Any:
        """The task that is in force. If there is none yet, one is drawn."""
        if self._task is None and has_tasks(self):
            self.set_task(self.sample_tasks(1)[0])
        return copy.deepcopy(self._task)

    # The `Bodies` of one env

    def vary(self, ids: np.ndarray, draws: Arrays) -> None:
        if self._family:
            self._family.vary(functools.partial(self.rules.applied, draws=draws))
            return
        base = {field: values[None] for field, values in (self._base or self._nominal).items()}
        changed = self.rules.applied(self._model, base, draws)
        write_fields(self._model, {field: values[0] for field, values in changed.items()})
        self._written = self._now()

    def push(self, ids: np.ndarray, dofs: list[int], kicks: np.ndarray) -> None:
        if self._family:
            self._family.single.push(ids, dofs, kicks)
        else:
            mujoco_data(self.env).qvel[dofs] += kicks[0]

    def tell(self, ids: np.ndarray, actions: np.ndarray) -> None:
        if self._family:  # as the wrappers in between would pass them on
            layer, (action,) = self.env, own_actions(self.action_space, actions)
            while isinstance(layer, gymnasium.Wrapper):
                action = layer.action(action) if isinstance(layer, ActionWrapper) else action
                layer = layer.env
            if np.shape(action) == layer.action_space.shape:
                self._family.single.sent = np.array([action], float)

    # Playing

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """The env's own, with the task kept."""
        if has_tasks(self) and (self._task is None or not (self._task_is_given or seed is None)):
            self.set_task(draw_tasks(self, 1, np.random.default_rng(seed))[0])
            self._task_is_given = False
        if self._disturbs:
            self._rng = self._rng if seed is None else stream(seed, "randomize")
            uniform = self._rng.random((1, self._conditions.start_width))
            self._conditions.begin(_ONLY, uniform)
        observation, info = self.env.reset(seed=seed, options=options)
        for field, values in self._written.items():
            rows = self.rules.rows(field)
            if not np.array_equal(read_field(self._model, field)[rows], values[rows]):
                raise UserError(
                    f"{env_name(self.env)} sets {field} itself in reset, which undoes randomize: "
                    "leave those elements out with `names`"
                )
        return self._observed(observation, uniform) if self._disturbs else observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """The env's own, under the effects."""
        if not self._disturbs:
            return self.env.step(action)
        space, uniform = self.action_space, self._rng.random((1, self._conditions.step_width))
        arriving = self._conditions.before_step(_ONLY, flat_actions(space, [action]), uniform)
        action = own_actions(space, arriving)[0] if self.entries.delay else action
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._conditions.after_step(_ONLY)
        return self._observed(observation, uniform), reward, terminated, truncated, info

    def _observed(self, observation: Any, uniform: np.ndarray) -> Any:
        if not self.entries.noises:
            return observation
        true = flatten(self.env.observation_space, observation)[None]
        return unflatten(self.observation_space, self._conditions.observed(_ONLY, true, uniform)[0])

    def batch(self, size: int, threads: int) -> EnvBatch:
        """The same wrapper around `size` copies of a family."""
        kind, family = DisturbedBatch if self._disturbs else RandomizedBatch, self.env
        assert isinstance(family, Family)
        return kind(family.batch(size, threads), self.entries, self._parted)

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
    return env.entries.meaning if isinstance(env, Randomized) else []


def _are_numbers(values: Any, count: int) -> bool:
    try:
        return np.size(values) == count and bool(np.isfinite(values).all())
    except (TypeError, ValueError):
        return False

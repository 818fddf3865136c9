"""Copies of an env that behave like it.

`deepcopy` and pickle cannot be trusted. They rebuild Gymnasium's `EzPickle` envs from stored
arguments, and they part a view from the array that it looked into. So each way of copying is tried
against the env itself, and the first one that behaves alike is kept.
"""

import contextlib
import copy
import io
import pickle
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, Literal

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from meta_rl.data.env_facts import Env, env_name, has_method, has_tasks
from meta_rl.sim.looped.comparing import OldGym, played_briefly, same, settings
from meta_rl.sim.looped.recipes import Recipe
from meta_rl.sim.mujoco.models import quiet_mujoco
from meta_rl.sim.protocol import draw_tasks
from meta_rl.util.errors import UserError
from meta_rl.util.seeding import preserved_globals, seed_globals, stream

Way = Literal["recipe", "attributes", "deepcopy"]
UNKNOWN_WEIGHT = 16 * 10**6  # what cannot be pickled usually holds a simulator
OLD_GYM = (
    "follows old Gym's interface. Change two lines:\n"
    "  def reset(self, *, seed=None, options=None): super().reset(seed=seed); return obs, {}\n"
    "  def step(self, action): return obs, reward, terminated, truncated, info"
)
REMEDY = (
    "Give a recipe, so that each copy is built afresh: env=module:Class or env=module:function "
    "with env_args, or in a script meta_rl.make_env(function)"
)


@dataclass
class _Record:
    recipe: Recipe | None = None
    way: Way | None = None
    settings: Any = None  # the env's, when its recipe was followed or its way was chosen
    edits: list[str] = field(default_factory=list)  # since its recipe was followed
    independent: bool = False  # whether copies were tried side by side
    drawn: str | None = None  # a setting that its recipe does not repeat, and that counts
    counts_resets: bool | None = None  # once that has been tried


_records: dict[int, _Record] = {}  # by id, since an env need not be hashable


def _record(env: Env) -> _Record:
    if id(env) not in _records:
        _records[id(env)] = _Record()
        weakref.finalize(env, _records.pop, id(env))
    return _records[id(env)]


def remember_recipe(env: Env, recipe: Recipe) -> Env:
    """Notes that `env` has just been made from this recipe."""
    record = _record(env)
    record.recipe, record.settings = recipe, settings(env)
    return env


def rebuilt(recipe: Recipe) -> Env:
    """Snapshots refer to this by name."""
    return remember_recipe(recipe(), recipe)


def copier(env: Env, together: bool = True) -> Callable[[], Env]:
    """Makes copies of `env` as it is now, or refuses it. `together`: several will run at once."""
    record = _record(env)
    known = record.way and (record.independent or not together)
    if not (known and (record.way == "attributes" or record.settings == settings(env))):
        try:
            with preserved_globals(), quiet_mujoco():
                record.way = _choose(env, record, together)
        except OldGym:
            raise UserError(f"{env_name(env)} {OLD_GYM}") from None
        record.settings, record.independent, record.counts_resets = settings(env), together, None
    assert record.way
    return _maker(env, record.way)


def unrepeatable(env: Env) -> str | None:
    """Why not, if the env's recipe cannot give this env again. Ask after `copier`."""
    if not (drawn := _record(env).drawn):
        return None
    return (
        f"the constructor of {env_name(env)} gives another {drawn} each time, so resume and test "
        "would not have this env: draw it from np.random, or from a seed in env_args"
    )


def same_first_episodes(env: Env) -> str | None:
    """Why, if every copy would play the same episodes whatever its seeds."""
    record = _record(env)
    if record.counts_resets is None:
        make = copier(env, together=False)
        with preserved_globals(), quiet_mujoco():
            record.counts_resets = _counts_resets(make, _two_tasks(env)[0])
    if not record.counts_resets:
        return None
    return (
        f"an episode of {env_name(env)} depends on how often the env was reset before it, as when "
        "it takes its contexts in turn or keeps a generator of its own. Every copy would begin "
        "with the same one. In reset, call super().reset(seed=seed) and draw from self.np_random, "
        "or make the contexts tasks, with sample_tasks and set_task"
    )


def _counts_resets(make: Callable[[], Env], task: Any) -> bool:
    """Fresh copies agree, but not with one that was reset before. A context may last a few."""
    fresh = _after_resets(make, task, 0)
    moved = any(not _close(fresh, _after_resets(make, task, resets)) for resets in (1, 12))
    return moved and same(fresh, _after_resets(make, task, 0))


def _after_resets(make: Callable[[], Env], task: Any, resets: int) -> list[Any]:
    with contextlib.closing(make()) as env:
        with contextlib.suppress(Exception, SystemExit):  # training reports that in full
            for _ in range(resets):
                seed_globals(0)
                if has_tasks(env):
                    env.get_wrapper_attr("set_task")(copy.deepcopy(task))
                env.reset(seed=0)
        return list(played_briefly(env, task))


def _close(a: list[Any], b: list[Any]) -> bool:
    """Two plays, but for the rounding that a simulator may carry over a reset."""
    if len(a) != len(b) or any(isinstance(step, str) for step in (*a, *b)):
        return same(a, b)
    first, second = _numbers(a), _numbers(b)
    return len(first) == len(second) and np.allclose(first, second, 1e-3, 1e-7, equal_nan=True)


def _numbers(played: Any) -> np.ndarray:
    nested = isinstance(played, list | tuple)
    return np.hstack([_numbers(part) for part in played]) if nested else np.ravel(played)


def weight(env: Env) -> int:
    """About how many bytes one copy takes."""
    with contextlib.suppress(Exception):
        return len(_Frozen(env).data)
    return UNKNOWN_WEIGHT


def _maker(env: Env, way: Way) -> Callable[[], Env]:
    if way == "recipe" and (recipe := _record(env).recipe):
        return recipe
    return _Frozen(env).thaw if way == "attributes" else lambda: copy.deepcopy(env)


def _choose(env: Env, record: _Record, together: bool) -> Way:
    if record.recipe:  # once it has been edited, it stays so
        record.edits = record.edits or _differences(settings(env), record.settings)
    edits = record.edits
    tasks = _two_tasks(env)
    if record.recipe and not edits and _repeats(env, record.recipe, tasks, together):
        return "recipe"
    ways: list[Way] = ["attributes", "deepcopy"]
    tried, failure = {}, ""
    for way in [*ways, "recipe"] if record.recipe else ways:
        try:
            _dumps(env, way)  # snapshots and workers need that
            tried[way] = _tried(_maker(env, way), tasks, together)
        except OldGym:
            raise
        except Exception as error:
            failure = failure or str(error)
    if not tried:
        raise UserError(f"{env_name(env)} must be picklable, to be copied: {failure}. {REMEDY}")
    with _task_kept(env):
        way = _like_the_env(env, tried, tasks[0], bool(edits))
        lost = _lost_edits(env, way, tasks[0]) & {*edits} if way == "recipe" and edits else ()
    if lost:
        raise UserError(
            f"{env_name(env)} can only be built afresh, so its copies would lack the change to "
            f"{min(lost)}: make that change in its constructor"
        )
    return way


def _repeats(env: Env, recipe: Recipe, tasks: list[Any], together: bool) -> bool:
    """Whether the recipe gives this env each time. The env itself is left alone."""
    with contextlib.closing(recipe()) as fresh:
        drawn = _differences(settings(fresh, but=str), settings(env, but=str))  # text may be a path
        played = list(played_briefly(fresh, tasks[0]))
        alike = same(played, _tried(recipe, tasks, together))
        if drawn and not alike and same(played, list(played_briefly(fresh, tasks[0]))):
            _record(env).drawn = drawn[0]
    return alike and not drawn


def _like_the_env(env: Env, tried: dict[Way, list[Any]], task: Any, edited: bool) -> Way:
    """The first way whose copy plays as the env does."""
    own = list(played_briefly(env, task))
    for way, played in tried.items():
        if not same(played, own):
            continue
        if way != "deepcopy" or not _lost_edits(env, way, task, but=int):  # ints may be counters
            return way
    if not same(own, list(played_briefly(env, task))):  # it ignores seeds, so nothing can be told
        return next(iter(tried)) if edited or "recipe" not in tried else "recipe"
    remedy = "Keep each copy's state in its own attributes" if "recipe" in tried else REMEDY
    raise UserError(
        f"a copy of {env_name(env)} does not behave like it under the same seeds and actions. It "
        "may hold a view of an array, a function bound to itself or state that copies share. "
        + remedy
    )


def _lost_edits(env: Env, way: Way, task: Any, but: type | None = None) -> set[str]:
    """For an env that has just played briefly. An edit may count only later in an episode."""
    with contextlib.closing(_maker(env, way)()) as other:
        list(played_briefly(other, task))
        ours, theirs = settings(env, but), settings(other, but)
    names = ours.keys() if way == "recipe" else ours.keys() & theirs.keys()
    return {name for name in names if ours[name] != theirs.get(name)}


def _differences(a: dict[str, int], b: dict[str, int]) -> list[str]:
    return [name for name in a | b if a.get(name) != b.get(name)]


def _two_tasks(env: Env) -> list[Any]:
    """Drawn from a copy where there can be one, in case drawing changes the env."""
    source = env
    if has_tasks(env):
        with contextlib.suppress(Exception):
            source = _Frozen(env).thaw()
    with contextlib.suppress(Exception, SystemExit):  # training reports that in full
        return draw_tasks(source, 2, stream(0))
    return [None, None]


def _tried(make: Callable[[], Env], tasks: list[Any], together: bool) -> list[Any]:
    """One copy's play, while another plays other seeds in between its steps."""
    with contextlib.ExitStack() as stack:
        copies = [stack.enter_context(contextlib.closing(make())) for _ in range(1 + together)]
        other = played_briefly(copies[1], tasks[1], seed=7) if together else iter(())
        played = []
        for step in played_briefly(copies[0], tasks[0]):
            played.append(step)
            next(other, None)
        return played


@contextlib.contextmanager
def _task_kept(env: Env) -> Iterator[None]:
    """Gives a user's env back with the task and the generator that it had."""
    inner, task = env.unwrapped, None
    generator = inner._np_random, inner._np_random_seed
    inner._np_random = copy.deepcopy(inner._np_random)
    if has_tasks(env) and has_method(env, "get_task"):
        with contextlib.suppress(Exception):  # it may have none yet
            task = copy.deepcopy(env.get_wrapper_attr("get_task")())
    yield
    if task is not None:
        with contextlib.suppress(Exception):
            env.get_wrapper_attr("set_task")(task)
    inner._np_random, inner._np_random_seed = generator


def set_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    """Snapshots refer to this by name."""
    vars(thing).update(attributes)


def _by_attributes(thing: Any) -> Any:
    return object.__new__, (type(thing),), vars(thing), None, None, set_attributes


class _Frozen(pickle.Pickler):
    """An env's attributes as bytes. Like `deepcopy`, it shares classes and functions."""

    def __init__(self, env: Env) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL - 1)
        self.code: list[Any] = []
        self.dump(env)
        self.data = file.getvalue()

    def persistent_id(self, thing: Any) -> int | None:
        if not isinstance(thing, type | FunctionType | ModuleType):
            return None
        self.code.append(thing)
        return len(self.code) - 1

    def reducer_override(self, thing: Any) -> Any:
        return _by_attributes(thing) if isinstance(thing, EzPickle) else NotImplemented

    def thaw(self) -> Env:
        return _Thawing(self.data, self.code).load()


class _Thawing(pickle.Unpickler):
    def __init__(self, data: bytes, code: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.code = code

    def persistent_load(self, index: int) -> Any:
        return self.code[index]


class EnvPickler(cloudpickle.Pickler):
    """Pickles each env in the way that was found to be faithful for it."""

    def __init__(self, file: io.BytesIO, env: Any = None, way: Way | None = None) -> None:
        super().__init__(file)
        self.env, self.way = env, way

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, gymnasium.Env) and (record := _records.get(id(thing))):
            way = self.way if thing is self.env and self.way else record.way
            if way == "recipe":
                return rebuilt, (record.recipe,)
            if way == "deepcopy":
                return pickle.loads, (cloudpickle.dumps(thing),)
        if isinstance(thing, EzPickle):
            return _by_attributes(thing)
        return super().reducer_override(thing)


def _dumps(thing: Any, way: Way | None = None) -> bytes:
    EnvPickler(file := io.BytesIO(), thing, way).dump(thing)
    return file.getvalue()


@dataclass(frozen=True)
class Packed:
    """Pickles as `thing` itself does, except that the envs in it arrive as they are."""

    thing: Any

    def __reduce__(self) -> Any:
        return pickle.loads, (_dumps(self.thing),)

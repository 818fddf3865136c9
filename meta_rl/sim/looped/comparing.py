"""Short episodes under fixed seeds and actions, by which two envs can be compared."""

import copy
import pickle
import sys
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from cloudpickle import dumps
from gymnasium.spaces import Box

from meta_rl.data.env_facts import Env, has_tasks
from meta_rl.data.spaces import Space, bounds, flatten
from meta_rl.util.seeding import seed_globals

EPISODES, STEPS = 2, 20
MAX_OBJECTS = 10_000
_CACHES = "_np_random_seed", "_cached_spec", "_task_shapes", "_single", "_variation"
_OLD_GYM_SIGNS = "keyword argument 'seed'", "(expected 5, got 4)"


class OldGym(Exception):
    """The env follows the interface from before Gymnasium."""


def seeded_actions(space: Space, seed: int) -> Space:
    """A copy of an action space to sample from, in which huge bounds are none."""
    space = copy.deepcopy(space)
    if isinstance(space, Box) and space.dtype.kind == "f":
        low, high = (np.reshape(each, space.shape).astype(space.dtype) for each in bounds(space))
        space = Box(low, high, dtype=space.dtype.type)
    space.seed(seed)
    return space


def played_briefly(env: Env, task: Any, seed: int = 0) -> Iterator[Any]:
    """What the env gives, step by step. It seeds the global generators.

    A failure ends it, and is noted by its type. Training reports it in full, with its task.
    """
    space = seeded_actions(env.action_space, seed)
    try:
        seed_globals(seed)
        if has_tasks(env):
            env.get_wrapper_attr("set_task")(copy.deepcopy(task))
        for episode in range(seed, seed + EPISODES):
            seed_globals(episode)
            if not isinstance(first := env.reset(seed=episode), tuple):
                raise OldGym
            yield flatten(env.observation_space, first[0])
            for t in range(STEPS):
                seed_globals(1000 * episode + t)
                observation, reward, terminated, truncated, _ = env.step(space.sample())
                yield flatten(env.observation_space, observation), np.array(reward)
                if terminated or truncated:
                    break
    except (Exception, SystemExit) as error:
        if isinstance(error, OldGym) or any(sign in str(error) for sign in _OLD_GYM_SIGNS):
            raise OldGym from None
        yield type(error).__name__


def settings(env: Env, but: type | None = None) -> dict[str, int]:
    """Checksums of what a user may edit, in the env and the objects that it holds.

    Those are numbers, text, arrays and MuJoCo's models, each by the way to it.
    """
    found, seen = {}, set[int]()
    waiting: deque[tuple[str, Any]] = deque([("env", env)])
    while waiting and len(seen) < MAX_OBJECTS:
        path, value = waiting.popleft()
        if is_data(value) or type(value).__name__ == "MjModel":
            if type(value) is not but:
                found[path] = zlib.crc32(pickle.dumps(value))
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += [(f"{path}.{name}", part) for name, part in _parts(value)]
    return found


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple | dict):
        return list(value.items() if isinstance(value, dict) else enumerate(value))
    machinery = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if isinstance(value, type) or (
        machinery and not isinstance(value, Namespace | SimpleNamespace)
    ):
        return []
    return [item for item in getattr(value, "__dict__", {}).items() if item[0] not in _CACHES]


def is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(is_data, value.values() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return type(value) in (bool, int, float, str)


def same(a: Any, b: Any) -> bool:
    """Equality through containers, arrays and plain objects. NaN equals NaN."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if any(isinstance(x, list | tuple) for x in (a, b)) and not (_is_even(a) and _is_even(b)):
        return False
    if type(a) is type(b) and hasattr(a, "__dict__") and not hasattr(a, "__array__"):
        return a is b or dumps(a) == dumps(b) or same(vars(a), vars(b))
    floats = all(np.asarray(x).dtype.kind == "f" for x in (a, b))
    return bool(np.array_equal(a, b, equal_nan=floats))


def _is_even(values: Any) -> bool:
    try:
        return np.ndim(values) >= 0
    except ValueError:
        return False

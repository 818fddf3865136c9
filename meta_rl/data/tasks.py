"""A task's value: as numbers, as JSON, and as something to compare."""

import zlib
from collections.abc import Hashable, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import cloudpickle
import numpy as np


def _array(task: Any) -> np.ndarray | None:
    try:
        values = np.asarray(task)
    except (ValueError, TypeError):
        return None
    return values if values.dtype.kind in "biuf" else None


def task_numbers(task: Any) -> np.ndarray | None:
    """[size], with a dict's values by its sorted keys. None if it holds other things."""
    if isinstance(task, Mapping):
        task = [task[key] for key in sorted(task, key=str)]
    elif (values := _array(task)) is not None:
        return values.astype(float).ravel()
    if not isinstance(task, list | tuple):
        return None
    parts: list[Any] = [task_numbers(part) for part in task]
    return None if any(part is None for part in parts) else np.concatenate([[], *parts])


def number_names(task: Any, name: str = "") -> list[str]:
    """For each of `task_numbers`, its place in the task, such as `goal[1]`."""
    if isinstance(task, Mapping):
        parts = [
            (f"{name}.{key}" if name else str(key), task[key]) for key in sorted(task, key=str)
        ]
    elif (values := _array(task)) is not None:
        places = ("".join(f"[{k}]" for k in place) for place in np.ndindex(values.shape))
        return [(name or "task") + (place if values.size > 1 else "") for place in places]
    else:
        parts = [(f"{name or 'task'}[{k}]", part) for k, part in enumerate(task)]
    return [each for place, part in parts for each in number_names(part, place)]


def task_name(task: Any) -> str | None:
    """The text that a dict holds as `name`. Tasks of one name are also scored together."""
    name = task.get("name") if isinstance(task, Mapping) else None
    return name if isinstance(name, str) else None


def task_key(task: Any) -> Hashable:
    """Equal for tasks of equal value, whether they are lists, arrays or plain objects."""
    if isinstance(task, Mapping):
        return frozenset((key, task_key(value)) for key, value in task.items())
    if (values := _array(task)) is not None:
        return values.shape, (values.astype(float) + 0.0).tobytes()  # −0 becomes 0
    if isinstance(task, list | tuple):
        return tuple(map(task_key, task))
    if task is None or isinstance(task, str | bytes | Enum):
        return task
    if hasattr(task, "__dict__") and not callable(task):
        return type(task).__name__, task_key(vars(task))
    return cloudpickle.dumps(task)


def task_checksum(task: Any) -> int:
    """Of its value, and the same in every process. A function in it counts by its name."""
    if isinstance(task, Mapping):
        task = [part for key in sorted(task, key=str) for part in (str(key), task[key])]
    if (values := _array(task)) is not None:
        return zlib.crc32(values.astype(float).tobytes())
    if isinstance(task, list | tuple | np.ndarray):
        return zlib.crc32(str([task_checksum(part) for part in task]).encode())
    if task is None or isinstance(task, str | bytes | Enum | PurePath):
        return zlib.crc32(task if isinstance(task, bytes) else str(task).encode())
    plain = hasattr(task, "__dict__") and not callable(task)
    return task_checksum(vars(task) if plain else getattr(task, "__name__", type(task).__name__))


def as_json(task: Any) -> Any:
    """With lists for arrays. A TypeError says that it holds something that JSON cannot."""
    if isinstance(task, np.ndarray | np.generic):
        task = task.tolist()
    if isinstance(task, Mapping) and all(isinstance(key, str) for key in task):
        return {key: as_json(value) for key, value in task.items()}
    if isinstance(task, list | tuple):
        return [as_json(part) for part in task]
    if task is None or isinstance(task, str | int | float):
        return task
    raise TypeError(f"JSON cannot hold a {type(task).__name__}")


def shaped_like(example: Any, value: Any) -> Any:
    """A task from a file, in the types of the env's own `example`. A ValueError says why not."""
    if isinstance(example, Mapping):
        if not isinstance(value, Mapping) or value.keys() != example.keys():
            raise ValueError(f"it needs the keys {list(example)}")
        return {key: shaped_like(part, value[key]) for key, part in example.items()}
    if (wanted := _array(example)) is None:
        if isinstance(example, list | tuple) and isinstance(value, list | tuple):
            parts = map(shaped_like, example, value) if len(value) == len(example) else value
            return type(example)(*parts) if hasattr(example, "_fields") else type(example)(parts)
        if isinstance(example, str) and not isinstance(value, str):
            raise ValueError("it needs to be text")
        return value
    found = _array(value)
    if found is None or found.shape != wanted.shape or not np.isfinite(found).all():
        what = f"numbers in the shape {wanted.shape}" if wanted.shape else "one number"
        raise ValueError(f"it needs {what}")
    if wanted.dtype.kind != "f" and not np.array_equal(found.astype(wanted.dtype), found):
        raise ValueError(f"it needs whole numbers of the type {wanted.dtype}")
    found = found.astype(wanted.dtype)
    if isinstance(example, np.ndarray | np.generic):
        return found[()]
    return tuple(found.tolist()) if isinstance(example, tuple) else found.tolist()


def in_force(timelines: np.ndarray, times: np.ndarray) -> np.ndarray:
    """[n, entries]: the numbers of n tasks, after `times` [n] steps of an episode.

    A timeline [3, entries] has them in the end, at first, and the step at which each changes.
    """
    return np.where(times[:, None] < timelines[:, 2], timelines[:, 1], timelines[:, 0])

"""`--vary`: the same tasks again, with one of their entries held at each of some values."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from meta_rl.data.tasks import as_json, shaped_like, task_numbers
from meta_rl.util.errors import UserError, unknown

Path = tuple[Any, ...]  # the keys and indices that lead into a task


def _entries(part: Any, name: str = "", path: Path = ()) -> Iterator[tuple[str, Path]]:
    """Each number and each array of them, as `tasks.json` has it: `goal`, `goal[1]`, `a.b`."""
    if isinstance(part, Mapping):
        for key, value in part.items():
            yield from _entries(value, f"{name}.{key}" if name else key, (*path, key))
        return
    if _is_array(part):
        yield name or "task", path
    for k, item in enumerate(part if isinstance(part, list) else ()):
        yield from _entries(item, f"{name or 'task'}[{k}]", (*path, k))


def _is_array(part: Any) -> bool:
    return all(map(_is_array, part)) if isinstance(part, list) else isinstance(part, int | float)


def _filled(part: Any, path: Path, value: float) -> Any:
    if not path:
        return [_filled(item, (), value) for item in part] if isinstance(part, list) else value
    changed = copy.copy(part)
    changed[path[0]] = _filled(part[path[0]], path[1:], value)
    return changed


class Entry:
    """The entry of that `name`, in tasks like `example`. All of an array is held at one value."""

    def __init__(self, name: str, example: Any) -> None:
        try:
            paths = dict(_entries(as_json(example)))
        except TypeError:
            paths = {}
        if not paths:
            raise UserError("--vary needs tasks that are numbers, or dicts of them")
        if name not in paths:
            raise unknown("entry of the task", name, paths, 3)
        self.name, self.path = name, paths[name]

    def held(self, task: Any, value: float) -> Any:
        try:
            return shaped_like(task, _filled(as_json(task), self.path, value))
        except (ValueError, LookupError) as error:
            raise UserError(f"{self.name} cannot be {value:g}: {error}") from None

    def range(self, tasks: Iterable[Any]) -> list[float]:
        """The least and the most that it is among these tasks."""
        parts = [as_json(task) for task in tasks]
        for key in self.path:
            parts = [part[key] for part in parts]
        numbers = task_numbers(parts)
        assert numbers is not None
        return [float(np.min(numbers)), float(np.max(numbers))]

"""Pickling by public name, arguments and arrays, so that old snapshots outlive refactoring."""

import importlib
from typing import Any, Self, cast

from meta_rl.util.seeding import no_seed_spent


class Portable:
    """Rebuilt through its constructor; `state_dict` holds whatever has changed since."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._arguments = (args, kwargs)
        return self

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` gave."""

    def by_attributes(self) -> Any:
        """A quicker `__reduce__`, for a copy that is never stored. Its arguments stay behind."""
        make, args, state, *rest = cast(tuple[Any, ...], object.__reduce_ex__(self, 4))
        return make, args, state | {"_arguments": ()} if isinstance(state, dict) else state, *rest

    def __reduce_ex__(self, protocol: Any) -> Any:
        cls = type(self)
        package = "meta_rl.envs" if cls.__module__.startswith("meta_rl.envs") else "meta_rl"
        public = getattr(importlib.import_module(package), cls.__name__, None) is cls
        if not (public and self._arguments):
            return super().__reduce_ex__(protocol)  # a subclass may hold anything
        return restore, (package, cls.__name__, *self._arguments, self.state_dict())


def restore(
    package: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], state: dict[str, Any]
) -> Any:
    """Rebuilds a pickled object. Snapshots refer to this as `meta_rl.restore`.

    Args:
        package: `meta_rl` or `meta_rl.envs`.
        name: The public name of the object's class.
        args: Its constructor's positional arguments.
        kwargs: Its constructor's keyword arguments.
        state: What its `state_dict` gave.
    """
    with no_seed_spent():
        thing = getattr(importlib.import_module(package), name)(*args, **kwargs)
    thing.load_state_dict(state)
    return thing


restore.__module__ = "meta_rl"

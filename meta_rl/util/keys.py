"""A config key is an argument of the part that reads it, and is declared there alone.

The annotation gives its type, its range and its roles. `Args:` in the docstring gives its meaning.
"""

import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar, dataclass_transform

from meta_rl.util.checks import REQUIRED, checked, convert
from meta_rl.util.errors import UserError

Values = dict[str, Any]
Parameters = dict[str, inspect.Parameter]
C = TypeVar("C", bound=type)

# Arguments that connect the parts, and so are not keys of theirs.
WIRING = {"name", "sess", "start_itr", "obs_dim", "action_dim", "processor", "dataset"}
WIRING |= {"env", "algo", "policy", "sampler", "sample_processor", "baseline", "return_baseline"}
WIRING |= {"model", "actor", "action_space", "fallen", "observation_shape", "choices", "critic"}
WIRING |= {"task_size"}
# A break inside a word or a link would come back as a space.
_WRAPPER = textwrap.TextWrapper(
    96, " " * 4, " " * 8, break_long_words=False, break_on_hyphens=False
)


class Role(Enum):
    """What a key can change. One without a role changes training, from whenever it is edited."""

    START = "It sets a first state, which a checkpoint replaces."
    RESUME = "It says how long or where a run trains, so `resume` takes it."
    OUTPUT = "It changes only what a run writes."
    ENV = "It makes the env."
    PLAY = "It can change any test."
    ADAPT = "It can change a test that takes gradient steps."
    TEST = "It is for tests and validation alone."
    CODE = "It may name code, which has to be trusted."
    DATASET = "It names a dataset, of which the run keeps a copy."


@dataclass(frozen=True)
class Only:
    """The key exists only where `holds(the run's keys, its env)`."""

    holds: Callable[[Values, Any], object]


@dataclass(frozen=True)
class Idle:
    """The key has no effect where `holds(the run's settings)`, for this reason."""

    reason: str
    holds: Callable[[Mapping[str, Any]], object]


def without(key: str) -> Idle:
    return Idle(f"without {key}", lambda settings: not settings[key])


def roles(key: inspect.Parameter) -> tuple[Any, ...]:
    return getattr(key.annotation, "__metadata__", ())


@functools.cache
def arguments_of(part: type) -> Parameters:
    """A constructor's arguments, with those that its **kwargs pass on to base classes."""
    found: Parameters = {}
    for owner in (cls for cls in part.__mro__[:-1] if "__init__" in vars(cls)):
        _, *parameters = inspect.signature(vars(owner)["__init__"]).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        found = {p.name: p for p in named} | found
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return found


@functools.cache
def keys_of(part: type) -> Parameters:
    wiring = set() if issubclass(part, Keys) else WIRING
    return {name: key for name, key in arguments_of(part).items() if name not in wiring}


def keys_with(parts: Iterable[type], *wanted: Role) -> list[str]:
    """The keys of these parts that have any of those roles."""
    keys = (pair for part in parts for pair in keys_of(part).items())
    return list({name: None for name, key in keys if any(role in roles(key) for role in wanted)})


class Keys:
    """A group of keys that is no part, such as those by which parts are chosen."""


def taken(keys: Parameters, given: Mapping[str, Any]) -> Values:
    """The checked values that are given for these keys, or else their defaults."""
    values = {}
    for name, key in keys.items():
        if (value := given.get(name, key.default)) is key.empty:
            raise UserError(f"the config needs a value for {name}")
        values[name] = convert(name, key.annotation, value)
    return values


@dataclass_transform(eq_default=False)
def configurable(cls: C) -> C:
    """A dataclass whose fields are checked arguments. A subclass's signature lists them all.

    If the class has an attribute `positional`, the arguments that it names come first.
    """
    kind: Any = dataclasses.dataclass(eq=False, repr=False)(cls)
    init = checked(kind.__init__)
    kind.__init__ = _reordered(init, kind.positional) if hasattr(kind, "positional") else init
    return documented(kind)


def _reordered(init: Callable[..., None], names: Sequence[str]) -> Callable[..., None]:
    others = dict(inspect.signature(init).parameters)
    first = [others.pop("self")]
    for key in map(others.pop, names):
        late = key.default is key.empty and first[-1].default is not key.empty
        default = REQUIRED if late else key.default
        first.append(key.replace(kind=key.POSITIONAL_OR_KEYWORD, default=default))
    signature = inspect.Signature(first + [p.replace(kind=p.KEYWORD_ONLY) for p in others.values()])

    @functools.wraps(init)
    def reordered(*args: Any, **kwargs: Any) -> None:
        init(**signature.bind(*args, **kwargs).arguments)

    vars(reordered)["__signature__"] = signature
    return reordered


def meanings(thing: Any, title: str = "Args") -> dict[str, str]:
    """What the docstring of a class or function says of each argument, or attribute."""
    docstring = inspect.getdoc(thing) or ""
    section = docstring.partition(f"\n{title}:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def documented(cls: C) -> C:
    """Completes a class's `Args:` from its base classes, so that `help` explains them all."""
    known = {name: text for base in cls.__mro__[::-1] for name, text in meanings(base).items()}
    entries = [
        _WRAPPER.fill(f"{name}: {known[name]}")
        for name in inspect.signature(cls.__init__).parameters  # type: ignore[misc]
        if name in known
    ]
    prose = inspect.cleandoc(cls.__doc__ or "").partition("\n\nArgs:\n")[0]
    cls.__doc__ = "\n".join([prose, "", "Args:", *entries]) if entries else prose
    return cls

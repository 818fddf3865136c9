"""Types with their ranges, by which arguments and config keys are checked."""

import functools
import inspect
import reprlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

from meta_rl.util.errors import UserError

P = ParamSpec("P")
R = TypeVar("R")


class _Required:
    def __repr__(self) -> str:
        return "<required>"


# The default of an argument that must be given, where ProMP puts it after an optional one.
REQUIRED: Any = _Required()


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def listed(value: Any) -> Any:
    """Lets `64,64`, `(64, 64)` and `64` stand for lists."""
    if isinstance(value, str):
        return [item.strip() for item in value.strip("()").split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


_number = BeforeValidator(_no_bool)
Count = Annotated[int, Field(gt=0), _number]
Natural = Annotated[int, Field(ge=0), _number]
Real = Annotated[float, Field(allow_inf_nan=False), _number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _number]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _number]
Fraction = Annotated[float, Field(ge=0, le=1), _number]
Decay = Annotated[float, Field(gt=0, le=1), _number]
Label = Annotated[str, Field(coerce_numbers_to_str=True)]
InnerSteps = Annotated[int, Field(ge=0, le=1000), _number]
Width = Annotated[int, Field(gt=0, le=8192), _number]
if TYPE_CHECKING:  # callers may give lists, which become tuples
    Sizes = Sequence[int]
    Rates = Sequence[float]
    Names = Sequence[str]
else:
    Sizes = Annotated[tuple[Width, ...], Field(max_length=16), BeforeValidator(listed)]
    Rates = Annotated[tuple[NonNegative, ...], Field(min_length=1), BeforeValidator(listed)]
    Names = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(listed)]


def _several(value: Any) -> Any:
    return [value] if isinstance(value, dict) else listed(value)


def _pair(value: Any) -> Any:
    """One number is a range with equal ends."""
    return (
        [*values, *values]
        if isinstance(values := listed(value), list) and len(values) == 1
        else values
    )


def _ordered(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("expected [LOW, HIGH]")
    return pair


Range = Annotated[tuple[Real, Real], BeforeValidator(listed), AfterValidator(_ordered)]
PositiveRange = Annotated[
    tuple[Positive, Positive], BeforeValidator(listed), AfterValidator(_ordered)
]
StepRange = Annotated[tuple[Natural, Natural], BeforeValidator(_pair), AfterValidator(_ordered)]
Entries = Annotated[list[Any], Field(max_length=1000), BeforeValidator(_several)]
Wrappers = Annotated[list[str | dict[str, Any]], BeforeValidator(_several)]


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))


def convert(name: str, annotation: Any, value: Any) -> Any:
    """`value` as the annotated type, or a UserError that names the argument."""
    if annotation is inspect.Parameter.empty:
        return value
    try:
        return _adapter(annotation).validate_python((value,))[0]
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        reason = reason[0].lower() + reason[1:]
        raise UserError(f"{name}={reprlib.repr(value)}: {reason}") from None


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Converts and range-checks a function's arguments by their annotations."""
    signature = inspect.signature(function)
    required = [name for name, p in signature.parameters.items() if p.default is REQUIRED]

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        if missing := [name for name in required if name not in bound.arguments]:
            raise TypeError(f"missing a required argument: {missing[0]!r}")
        for name, value in bound.arguments.items():
            bound.arguments[name] = convert(name, signature.parameters[name].annotation, value)
        return function(*bound.args, **bound.kwargs)

    return wrapper


def agreed(name: str, **counts: int | None) -> int | None:
    """The one value that several objects were given for `name`, or None if none was."""
    stated = {owner: count for owner, count in counts.items() if count is not None}
    if len(set(stated.values())) > 1:
        claims = ", ".join(f"the {owner} has {count}" for owner, count in stated.items())
        raise UserError(f"{name} disagrees: {claims}")
    return next(iter(stated.values()), None)

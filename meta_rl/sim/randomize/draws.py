"""What rules and effects share: numbers that are drawn, for whom, and from which step they hold."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field

from meta_rl.data.episodes import Arrays
from meta_rl.util.checks import Natural, StepRange, listed
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.keys import configurable

Columns = Annotated[tuple[Natural, ...], Field(min_length=1), BeforeValidator(listed)]
AT_STEP = "@step"  # ends the name of a drawn step
T = TypeVar("T")


def read(kind: type[T], entry: Mapping[str, Any]) -> T:
    """A dict of `randomize` as an object of that class."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    if strangers := [key for key in entry if key not in (known := [f.name for f in fields])]:
        raise unknown("key", strangers[0], known)
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in entry:
            raise UserError(f"it names no {field.name}")
    return kind(**entry)


@configurable
class Varying:
    """An entry of `randomize` that draws numbers.

    Args:
        at_step: For how many steps of each episode nothing is changed yet, or a range of them.
        redraw: With `episode` the draw is a nuisance: new each episode, and no part of the task.
    """

    spare = 0  # the random numbers that it needs beyond one for each draw

    _: KW_ONLY
    at_step: StepRange | None = None
    redraw: Literal["task", "episode"] = "task"

    @property
    def neutral(self) -> float:
        """The draw that changes nothing."""
        return 0.0

    def draws(self, uniform: np.ndarray) -> np.ndarray:
        """[n, size], from numbers in [0, 1), [n, size + spare]."""
        raise NotImplementedError


def whole_numbers(ends: Sequence[int], uniform: np.ndarray) -> np.ndarray:
    """Each of those from one end to the other is equally likely."""
    return np.floor(ends[0] + (ends[1] - ends[0] + 1) * uniform)


class Drawn(NamedTuple):
    """An entry's draws, under the `name` that a task has for them."""

    name: str
    entry: Varying
    labels: list[str]  # one for each draw

    @property
    def sizes(self) -> dict[str, int]:
        """A step is drawn only if it is given as a range."""
        low, high = self.entry.at_step or (0, 0)
        return {self.name: len(self.labels)} | ({self.name + AT_STEP: 1} if low < high else {})

    @property
    def width(self) -> int:
        """How many random numbers it needs."""
        return sum(self.sizes.values()) + self.entry.spare

    def of(self, uniform: np.ndarray) -> Arrays:
        """[n, width] -> [n, size] for each of `sizes`."""
        own, rest = np.hsplit(uniform, [len(self.labels) + self.entry.spare])
        step = {self.name + AT_STEP: whole_numbers(self.entry.at_step or (0, 0), rest)}
        return {self.name: self.entry.draws(own)} | (step if rest.shape[1] else {})

    def steps(self, draws: Arrays) -> np.ndarray:
        """[n, 1]: the step from which each of these draws holds."""
        fixed = np.full((len(draws[self.name]), 1), (self.entry.at_step or [0])[0])
        return draws.get(self.name + AT_STEP, fixed)

    def in_force(self, draws: Arrays, times: np.ndarray) -> np.ndarray:
        """[n, size], after `times` [n] steps of an episode."""
        if not self.entry.at_step:
            return draws[self.name]
        return np.where(times[:, None] < self.steps(draws), self.entry.neutral, draws[self.name])


def drawn_by(all_drawn: Sequence[Drawn], uniform: np.ndarray) -> Arrays:
    """The draws of them all, from [n, the sum of their widths]."""
    shares = np.hsplit(uniform, np.cumsum([each.width for each in all_drawn], dtype=int))
    pairs = zip(all_drawn, shares, strict=False)
    return {name: values for each, share in pairs for name, values in each.of(share).items()}

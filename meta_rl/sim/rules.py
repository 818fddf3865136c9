"""The rules of `randomize`: what each draws, and what it does to a model's fields."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

import mujoco
import numpy as np
from pydantic import BeforeValidator, Field

from meta_rl.data.episodes import Arrays
from meta_rl.sim import fields
from meta_rl.sim.models import read_field, write_fields
from meta_rl.support.checks import Names, Natural, PositiveRange, Range, Real, configurable, listed
from meta_rl.support.errors import UserError, unknown

Factors = Annotated[tuple[Real, ...], Field(min_length=1), BeforeValidator(listed)]
Columns = Annotated[tuple[Natural, ...], Field(min_length=1), BeforeValidator(listed)]
CORNERS = 128  # how many combinations of the rules' extremes are checked beforehand


@configurable
class Rule:
    """One entry of `randomize`.

    Args:
        field: A field of MuJoCo's model, or an option as `opt.NAME`. Several share their draws.
        names: Shell patterns for the elements' names. None takes every element.
        scale: The range of a factor, which is drawn log-uniformly.
        add: The range of an amount to add, which is drawn uniformly.
        choose: Factors, of which one is drawn.
        columns: The components of a vector that change. None changes it along its own direction.
        together: Whether all the elements share one draw.
    """

    field: Names
    names: Names | None = None
    scale: PositiveRange | None = None
    add: Range | None = None
    choose: Factors | None = None
    columns: Columns | None = None
    together: bool = False

    def __post_init__(self) -> None:
        if [self.scale, self.add, self.choose].count(None) != 2:
            raise UserError("give exactly one of scale, add and choose")

    @classmethod
    def read(cls, entry: Any) -> "Rule":
        if not isinstance(entry, Mapping) or not entry:
            raise UserError(f"a rule is like {{field: body_mass, scale: [0.5, 2]}}, not {entry!r}")
        keys = [key.name for key in dataclasses.fields(cls)]
        if strangers := [key for key in entry if key not in keys]:
            raise unknown("key", strangers[0], keys)
        if "field" not in entry:
            raise UserError("it names no field")
        return cls(**entry)

    @property
    def extremes(self) -> Sequence[float]:
        return self.scale or self.add or self.choose or ()

    def draws(self, uniform: np.ndarray) -> np.ndarray:
        """From numbers in [0, 1)."""
        if self.choose:
            return np.array(self.choose)[(uniform * len(self.choose)).astype(int)]
        low, high = self.extremes
        return low * (high / low) ** uniform if self.scale else low + (high - low) * uniform

    def changed(self, values: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """[n, rows, columns], from those values and from draws [n, rows, 1]."""
        if self.columns:
            chosen = np.isin(np.arange(values.shape[2]), self.columns)
            return np.where(chosen, values + draws if self.add else values * draws, values)
        if not self.add:
            return values * draws
        # The largest component gets the amount, and the others keep their proportions to it.
        largest = np.take_along_axis(values, np.abs(values).argmax(2, keepdims=True), 2)
        shares = np.divide(values, largest, out=np.ones_like(values), where=largest != 0)
        return values + draws * shares


@dataclasses.dataclass
class _Placed:
    """A rule, with the rows that it has in one model."""

    rule: Rule
    size: int  # of its draws
    rows: Arrays  # for each field, [chosen]
    draw_of: Arrays  # for each field, the draw that each chosen row gets

    @classmethod
    def of(cls, rule: Rule, model: mujoco.MjModel) -> "_Placed":
        for field in rule.field:
            fields.check_field(model, field)
        if len({fields.owner(field) for field in rule.field}) > 1:
            raise UserError("fields that share draws must belong to one kind of element")
        chosen = _chosen(rule, model)
        placed = cls(rule, 1 if rule.together else len(chosen), {}, {})
        for field in rule.field:
            owners, width = fields.elements(model, field), _table(model, field).shape[2]
            rows = placed.rows[field] = np.flatnonzero(np.isin(owners, chosen))
            placed.draw_of[field] = np.searchsorted(chosen, owners[rows]) % placed.size
            fields.check_rows(model, field, rows)
            if max(rule.columns or [0]) >= width:
                raise UserError(f"{field} has {width} columns, which count from 0")
        return placed


def _chosen(rule: Rule, model: mujoco.MjModel) -> np.ndarray:
    """The numbers of the elements that the rule names, in order."""
    kind, numbers = fields.owner(rule.field[0]), np.unique(fields.elements(model, rule.field[0]))
    numbers = numbers[1:] if kind == "body" else numbers  # the first is the world
    if not numbers.size:
        raise UserError(f"the model has no {kind}")
    if not rule.names:
        return numbers
    if kind == "option":
        raise UserError("an option has no elements, so it takes no names")
    names = {int(number): fields.element_name(model, kind, number) for number in numbers}
    chosen: set[int] = set()
    for pattern in rule.names:
        found = {k for k, name in names.items() if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            if not (known := set(names.values()) - {""}):
                raise UserError(f"{pattern!r} matches nothing: no {kind} of the model has a name")
            error = unknown(kind, pattern, known, nearest=3)
            raise UserError(f"{pattern!r} matches no {kind};{str(error).partition(';')[2]}")
        chosen |= found
    return np.array(sorted(chosen))


def _table(model: mujoco.MjModel, field: str, values: np.ndarray | None = None) -> np.ndarray:
    """A field's values [n, ...], by default the model's own, as [n, rows, columns]."""
    values = read_field(model, field)[None] if values is None else values
    rows = len(fields.elements(model, field))
    return values.reshape(len(values), rows, values[0].size // rows)


class Rules:
    """A list of rules, checked against a model. A draw is a dict, with an array for each rule.

    Args:
        entries: The rules, as dicts.
        model: The nominal model.
        given: Examples [CORNERS, ...] of the fields that the env's own tasks set.
    """

    def __init__(
        self, entries: Sequence[Any], model: mujoco.MjModel, given: Arrays | None = None
    ) -> None:
        self.placed: dict[str, _Placed] = {}
        for number, entry in enumerate(entries, 1):
            try:
                placed = _Placed.of(Rule.read(entry), model)
                self._check_effect(placed, model)
            except UserError as error:
                raise UserError(f"randomize, rule {number}: {error}") from None
            name = "+".join(placed.rule.field)
            self.placed[f"{name}#{number}" if name in self.placed else name] = placed
        try:
            for field in self.fields:
                fields.check_counts(model, field, self.rows(field), self.fields)
            self._check_extremes(model, given or {})
        except UserError as error:
            raise UserError(f"randomize: {error}") from None

    @property
    def meaning(self) -> list[Any]:
        """Equal for two lists of rules if a draw does the same under both."""
        return [
            (name, bool(p.rule.add), p.rule.columns, p.size, [r.tolist() for r in p.rows.values()])
            for name, p in self.placed.items()
        ]

    @property
    def fields(self) -> list[str]:
        return list({field: None for placed in self.placed.values() for field in placed.rows})

    def rows(self, field: str) -> Any:
        """An index of the field's array, for the rows that have a rule."""
        if fields.owner(field) == "option":
            return ()
        chosen = [placed.rows[field] for placed in self.placed.values() if field in placed.rows]
        return np.unique(np.concatenate(chosen))

    def _check_effect(self, placed: _Placed, model: mujoco.MjModel) -> None:
        rule = placed.rule
        added = {field for old in self.placed.values() if old.rule.add for field in old.rows}
        for field, rows in placed.rows.items():
            values = _table(model, field)[0, rows][:, rule.columns or slice(None)]
            if not (rule.add or field in added or values.any()):
                raise UserError(f"it scales nothing but zeros in {field}: use add")

    def _check_extremes(self, model: mujoco.MjModel, given: Arrays) -> None:
        rng, draws = np.random.default_rng(0), {}
        for name, placed in self.placed.items():
            draws[name] = rng.choice(extremes := placed.rule.extremes, (CORNERS, placed.size))
            draws[name][0], draws[name][1] = min(extremes), max(extremes)
        values, trial = self.applied(model, given, draws), copy.copy(model)
        try:
            for corner in range(2):
                write_fields(trial, {field: values[field][corner] for field in self.fields})
        except mujoco.FatalError as error:
            raise UserError(
                f"MuJoCo refuses a change of {', '.join(self.fields)}: {error}"
            ) from None

    def draw(self, rng: np.random.Generator) -> Arrays:
        return {name: p.rule.draws(rng.uniform(size=p.size)) for name, p in self.placed.items()}

    def applied(self, model: mujoco.MjModel, given: Arrays, draws: Arrays) -> Arrays:
        """The values [n, ...] of each field that is `given` or has a rule.

        Args:
            model: The nominal model.
            given: Values [n, ...] that replace the model's, before any rule.
            draws: For each rule, [n, size].
        """
        result = dict(given)
        for field in self.fields:
            nominal = read_field(model, field)
            start = given.get(field, nominal[None])
            count = max(len(start), *map(len, draws.values()))
            old = _table(model, field, np.broadcast_to(start, (count, *nominal.shape)))
            new = old.astype(float)
            for name, placed in self.placed.items():
                if (rows := placed.rows.get(field)) is not None:
                    amounts = draws[name][:, placed.draw_of[field], None]
                    new[:, rows] = placed.rule.changed(new[:, rows], amounts)
            fields.check_values(model, field, old, new)
            result[field] = new.reshape(count, *nominal.shape)
        return result

    def notices(self, model: mujoco.MjModel) -> Iterator[str]:
        """A contact takes the larger friction of its two geoms, so the ground's can hide a rule."""
        if "geom_friction" not in self.fields:
            return
        varied = self.rows("geom_friction")
        lows = {k: np.full((1, p.size), min(p.rule.extremes)) for k, p in self.placed.items()}
        least = self.applied(model, {}, lows)["geom_friction"][0, :, 0]
        static = model.body_weldid[model.geom_bodyid] == 0
        for geom in varied:
            others = np.setdiff1d(np.flatnonzero(static != static[geom]), varied)
            touches = model.geom_contype[geom] & model.geom_conaffinity[others]
            touches |= model.geom_conaffinity[geom] & model.geom_contype[others]
            rank = model.geom_priority[others] - model.geom_priority[geom]
            hides = (touches != 0) & ((rank > 0) | ((rank == 0) & (least[others] > least[geom])))
            if hides.any():
                ours, theirs = (
                    fields.described(model, "geom_friction", k) for k in (geom, others[hides][0])
                )
                yield (
                    f"{theirs} can hide {ours}, since a contact takes the higher priority's "
                    "friction, or else the larger: name both, with together: true"
                )
                return

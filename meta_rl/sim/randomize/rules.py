"""The rules of `randomize`: what each draws, and what it does to a model's fields."""

import dataclasses
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

import mujoco
import numpy as np
from pydantic import BeforeValidator, Field

from meta_rl.data.episodes import Arrays
from meta_rl.sim.mujoco import fields
from meta_rl.sim.mujoco.models import read_field
from meta_rl.sim.mujoco.servos import BIAS, COLUMNS, GAIN, Servos
from meta_rl.sim.randomize.draws import Columns, Varying, read
from meta_rl.util.checks import Decay, Names, PositiveRange, Range, Real, listed
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.keys import configurable

Factors = Annotated[tuple[Real, ...], Field(min_length=1), BeforeValidator(listed)]
CORNERS = 128  # how many combinations of the rules' extremes are checked beforehand


@configurable
class Rule(Varying):
    """An entry of `randomize` that changes the model.

    Args:
        field: A field of MuJoCo's model, or an option as `opt.NAME`. Several share their draws.
        names: Shell patterns for the elements' names. None takes every element.
        scale: The range of a factor, which is drawn log-uniformly.
        add: The range of an amount to add, which is drawn uniformly.
        choose: Factors, of which one is drawn.
        columns: The components of a vector that change. None changes it along its own direction.
        together: Whether all the elements share one draw.
        pick_one: The chance that one element, chosen at random, takes its draw. No other does.
        keep: Whether the field is only kept from following another, as inertia follows mass.
        check: Whether the rule is tried out, and refused if it does not give a hidden task.
    """

    field: Names
    names: Names | None = None
    scale: PositiveRange | None = None
    add: Range | None = None
    choose: Factors | None = None
    columns: Columns | None = None
    together: bool = False
    pick_one: Decay | None = None
    keep: bool = False
    check: bool = True

    def __post_init__(self) -> None:
        if sum(map(bool, (self.scale, self.add, self.choose, self.keep))) != 1:
            raise UserError("give exactly one of scale, add, choose and keep")
        if self.pick_one and self.together:
            raise UserError("pick_one changes one element and together all: give only one")
        self.spare = 2 if self.pick_one else 0

    @classmethod
    def read(cls, entry: Any) -> "Rule":
        if not isinstance(entry, Mapping) or not entry:
            raise UserError(f"a rule is like {{field: body_mass, scale: [0.5, 2]}}, not {entry!r}")
        return read(cls, entry)

    @property
    def extremes(self) -> Sequence[float]:
        return self.scale or self.add or self.choose or ()

    @property
    def neutral(self) -> float:
        return 0.0 if self.add else 1.0

    def draws(self, uniform: np.ndarray) -> np.ndarray:
        if not self.pick_one:
            return self.each(uniform)
        own, chance, place = np.hsplit(uniform, [-2, -1])
        picked = np.arange(own.shape[1]) == (place * own.shape[1]).astype(int)
        return np.where(picked & (chance < self.pick_one), self.each(own), self.neutral)

    def each(self, uniform: np.ndarray) -> np.ndarray:
        """A draw for each of these numbers in [0, 1)."""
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
class Placed:
    """A rule, with the rows that it has in one model."""

    rule: Rule
    number: int  # in the list, from 1
    size: int  # of its draws
    rows: Arrays  # for each field, [chosen]
    draw_of: Arrays  # for each field, the draw that each chosen row gets

    @classmethod
    def of(cls, rule: Rule, number: int, model: mujoco.MjModel) -> "Placed":
        for field in rule.field:
            fields.check_field(model, field)
        if len({fields.owner(field) for field in rule.field}) > 1:
            raise UserError("fields that share draws must belong to one kind of element")
        chosen = _chosen(rule, model)
        placed = cls(rule, number, 1 if rule.together else len(chosen), {}, {})
        for field in rule.field:
            owners, width = fields.elements(model, field), _table(model, field).shape[2]
            rows = placed.rows[field] = np.flatnonzero(np.isin(owners, chosen))
            placed.draw_of[field] = np.searchsorted(chosen, owners[rows]) % placed.size
            fields.check_rows(model, field, rows)
            if max(rule.columns or [0]) >= width:
                raise UserError(f"{field} has {width} columns, which count from 0")
        return placed


def is_effect(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "effect" in entry


def _rows_of(field: str, rules: Sequence[Placed]) -> list[int]:
    return [row for placed in rules for row in placed.rows.get(field, ())]


def _chosen(rule: Rule, model: mujoco.MjModel) -> np.ndarray:
    """The numbers of the elements that the rule names, in order."""
    kind, numbers = fields.owner(rule.field[0]), np.unique(fields.elements(model, rule.field[0]))
    numbers = numbers[1:] if kind == "body" else numbers  # the first is the world
    for field in COLUMNS.keys() & set(rule.field):
        kind, numbers = f"servo with a {field}", numbers[Servos(model).having[field][numbers]]
    if not numbers.size:
        raise UserError(f"the model has no {kind}")
    if not rule.names:
        return numbers
    if kind == "option":
        raise UserError("an option has no elements, so it takes no names")
    names = {int(k): fields.element_name(model, fields.owner(rule.field[0]), k) for k in numbers}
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
    values = fields.values_of(model, field)[None] if values is None else values
    rows = len(fields.elements(model, field))
    return values.reshape(len(values), rows, values[0].size // rows)


class Rules:
    """A list of rules, checked against a model. A draw is a dict, with an array for each rule.

    Args:
        entries: The rules, as dicts. Effects among them are passed over.
        model: The nominal model.
        given: Examples [CORNERS, ...] of the fields that the env's own tasks set.
    """

    def __init__(
        self, entries: Sequence[Any], model: mujoco.MjModel, given: Arrays | None = None
    ) -> None:
        self.placed: dict[str, Placed] = {}  # those that draw
        self._kept: list[Placed] = []
        self._servos = Servos(model)
        for number, entry in enumerate(entries, 1):
            if is_effect(entry):
                continue
            try:
                placed = Placed.of(Rule.read(entry), number, model)
                self._check_zeros(placed, model)
            except UserError as error:
                raise UserError(f"randomize, rule {number}: {error}") from None
            name = "+".join(placed.rule.field)
            if placed.rule.keep:
                self._kept.append(placed)
            else:
                self.placed[f"{name}#{number}" if name in self.placed else name] = placed
        if not self.placed:
            raise UserError("randomize needs a rule with scale, add or choose")
        self._followers = {name: self._following(placed) for name, placed in self.placed.items()}
        try:
            self.extremes = self.applied(model, given or {}, self._corners())
        except UserError as error:
            raise UserError(f"randomize: {error}") from None

    @property
    def meaning(self) -> list[Any]:
        """Equal for two lists of rules if a draw does the same under both."""
        return [
            (name, bool(p.rule.add), p.rule.columns, p.size, [r.tolist() for r in p.rows.values()])
            for name, p in self.placed.items()
        ]

    def _written(self) -> list[tuple[str, np.ndarray]]:
        """Each field of the model that a rule changes, with its rows."""
        tables = [*(placed.rows for placed in self.placed.values()), *self._followers.values()]
        return [(BIAS if f in COLUMNS else f, rows) for each in tables for f, rows in each.items()]

    @property
    def fields(self) -> list[str]:
        """The fields of the model that the rules change, with those that follow."""
        return list(dict(self._written()))

    def rows(self, field: str) -> Any:
        """An index of the field's array, for the rows that the rules change."""
        if fields.owner(field) == "option":
            return ()
        found = [rows for name, rows in self._written() if name == field]
        return np.unique(np.concatenate([np.zeros(0, int), *found]))

    def _following(self, placed: Placed) -> Arrays:
        """The rows of other fields that change with this rule's own."""
        rows, found = placed.rows, {}
        if "body_mass" in rows and not placed.rule.add:  # a denser body; an amount is a payload
            own = _rows_of("body_inertia", [*self.placed.values(), *self._kept])
            found["body_inertia"] = np.setdiff1d(rows["body_mass"], own)
        if gains := COLUMNS.keys() & rows.keys():
            found[GAIN] = rows[gains.pop()]
        elif GAIN in rows or BIAS in rows:
            leader, follower = (GAIN, BIAS) if GAIN in rows else (BIAS, GAIN)
            servos = rows[leader][self._servos.ratio[rows[leader]] == -1]
            found[follower] = np.setdiff1d(servos, _rows_of(follower, self._kept))
        return {field: chosen for field, chosen in found.items() if chosen.size}

    def _check_zeros(self, placed: Placed, model: mujoco.MjModel) -> None:
        rule = placed.rule
        added = {field for old in self.placed.values() if old.rule.add for field in old.rows}
        for field, rows in placed.rows.items():
            values = _table(model, field)[0, rows][:, rule.columns or slice(None)]
            if not (rule.add or rule.keep or field in added or values.any()):
                raise UserError(f"it scales nothing but zeros in {field}: use add")

    def _corners(self) -> Arrays:
        """For each rule, [CORNERS, size] draws at the ends of its range."""
        rng, draws = np.random.default_rng(0), {}
        for name, placed in self.placed.items():
            draws[name] = rng.choice(extremes := placed.rule.extremes, (CORNERS, placed.size))
            draws[name][0], draws[name][1] = min(extremes), max(extremes)
        return draws

    def draw_names(self, model: mujoco.MjModel) -> dict[str, list[str]]:
        """For each rule, a name for each draw. An element without a name goes by its number."""
        names = {}
        for name, placed in self.placed.items():
            kind, chosen = fields.owner(placed.rule.field[0]), _chosen(placed.rule, model)
            each = (f"{name}[{fields.element_name(model, kind, k) or k}]" for k in chosen)
            names[name] = list(each) if placed.size > 1 else [name]
        return names

    def draw(self, rng: np.random.Generator) -> Arrays:
        return {
            name: p.rule.draws(rng.uniform(size=(1, p.size + p.rule.spare)))[0]
            for name, p in self.placed.items()
        }

    def applied(self, model: mujoco.MjModel, given: Arrays, draws: Arrays) -> Arrays:
        """The values [n, ...] of each field that is `given` or that the rules change.

        Args:
            model: The nominal model.
            given: Values [n, ...] that replace the model's, before any rule.
            draws: For each rule, [n, size].
        """
        starts = {field: given.get(field, read_field(model, field)[None]) for field in self.fields}
        count = max(map(len, (*starts.values(), *draws.values())))
        shapes = {field: (count, *read_field(model, field).shape) for field in starts}
        old = {f: _table(model, f, np.broadcast_to(starts[f], shapes[f])) for f in starts}
        new = {field: values.astype(float) for field, values in old.items()}
        for name in self.placed:
            self._apply(name, new, draws[name])
        for field in new:
            fields.check_values(model, field, old[field], new[field])
        if any(GAIN in rows or BIAS in rows for rows in self._followers.values()):
            for field, column in COLUMNS.items():
                before, after = (-each[BIAS][..., column, None] for each in (old, new))
                fields.check_values(model, field, before, after)
        return given | {field: values.reshape(shapes[field]) for field, values in new.items()}

    def _apply(self, name: str, tables: Arrays, draws: np.ndarray) -> None:
        """Changes fields [n, rows, columns] in place, by one rule's draws [n, size]."""
        placed, followers = self.placed[name], self._followers[name]
        for field, rows in placed.rows.items():
            amounts, values = draws[:, placed.draw_of[field], None], tables.get(field)
            if placed.rule.add and field == BIAS:  # it holds minus the gain that gets the amount
                amounts = np.where(np.isin(rows, followers.get(BIAS, []))[:, None], -1, 1) * amounts
            if values is None:  # kp or kv
                values = tables[BIAS][..., COLUMNS[field], None]
                values[:, rows] = -placed.rule.changed(-values[:, rows], amounts)
            else:
                values[:, rows] = placed.rule.changed(values[:, rows], amounts)
            if field == "body_mass" and (denser := followers.get("body_inertia")) is not None:
                tables["body_inertia"][:, denser] *= amounts[:, np.isin(rows, denser)]
        for follower in followers.keys() & {GAIN, BIAS}:
            self._servos.tie(tables, followers[follower], follower)

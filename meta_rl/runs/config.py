"""Reading a config: a preset or a file, its `base`, then KEY=VALUE overrides."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from meta_rl.experiments import presets
from meta_rl.support.errors import UserError, unknown
from meta_rl.support.imports import name_of

MAX_BYTES = 2**18
MAX_DEPTH = 20
LENGTH_KEYS = {"n_itr", "max_steps"}
Values = dict[str, Any]


@dataclass
class Config:
    values: Values
    typed: set[str] = field(default_factory=set)  # given by hand, so never dropped in silence
    notices: list[str] = field(default_factory=list)
    from_presets: set[str] = field(default_factory=set)  # which a later release may change
    homes: dict[str, Path] = field(default_factory=dict)  # the folder of each key's file

    def __post_init__(self) -> None:
        self.values = {key: _storable(key, value) for key, value in self.values.items()}


def _storable(key: str, value: Any) -> Any:
    """Paths and classes from a Python caller, as the text that a file would hold."""
    if isinstance(value, type) or (key in ("env", "wrappers") and inspect.isfunction(value)):
        return name_of(value)
    if key in ("wrappers", "format_strs") and isinstance(value, list | tuple):
        return [_storable(key, entry) for entry in value]
    if key == "wrappers" and isinstance(value, dict):
        return {_storable(key, name): arguments for name, arguments in value.items()}
    if key == "env" and not isinstance(value, str | None):
        raise UserError(
            "a run makes its env again from its config, so env is a name, a class, or a function "
            "that returns the env. A sampler that you make by hand takes an object"
        )
    is_module = hasattr(value, "forward")  # a user's own class may have another use for `memory`
    if (key == "network" and not isinstance(value, str | None)) or (key == "memory" and is_module):
        raise UserError(
            f"a run makes its {key} again from its config, so {key} is a class or "
            f"module:Class, with {key}_args. A policy that you make by hand takes an object"
        )
    return str(value) if isinstance(value, Path) else value


def _unique(pairs: Iterable[tuple[Any, Any]]) -> Values:
    values: Values = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise UserError(f"the key {key!r} is not text")
        if key in values:
            raise UserError(f"the key {key!r} is given twice")
        values[key] = value
    return values


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` and `None` as Python does. Refuses repeated keys, aliases and deep nesting."""

    depth = 0

    def fetch_alias(self) -> None:  # a few lines of them can expand to gigabytes
        raise UserError(
            "YAML aliases (*name) are not supported: quote a pattern, as in "
            "\"adapt_params=['*bias']\", or use `base` to share settings"
        )

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise RecursionError
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _unique(self.construct_pairs(node, deep=True))


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), None
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), None)
# YAML 1.1 would read 010 as 8, and 1:30 as 90.
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def _parse(text: bytes | str, source: str, is_json: bool = False) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique) if is_json else yaml.load(text, _Loader)
    except RecursionError:
        raise UserError(f"{source}: nested too deeply") from None
    except json.JSONDecodeError as error:
        found = error.doc[error.pos :][:20].partition("\n")[0]
        raise UserError(
            f"{source}: {error}, at {found!r}. For comments or trailing commas, use a .yaml file"
        ) from None
    except (ValueError, yaml.YAMLError) as error:
        reason = re.sub(r'\s*in "<\w+ string>"|:\n.*\n *\^', "", str(error))
        raise UserError(f"{source}: {' '.join(reason.split())}") from None


def read_data(path: Path, limit: int, kind: str) -> Any:
    """What a YAML or JSON file of at most `limit` bytes holds."""
    with path.open("rb") as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise UserError(f"{path} is larger than the {limit // 1024:,} kB that {kind} may be")
    return _parse(text, str(path), is_json=path.suffix.lower() == ".json")


def read_file(path: Path) -> Values:
    values = read_data(path, MAX_BYTES, "a config")
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` pairs")
    return values


def parse_overrides(words: Sequence[str], form: str = "{}") -> Values:
    """KEY=VALUE words. With `form="[{}]"` each value is a list of comma-separated choices."""
    for word in words:
        if not re.match(r"[^=]+=.", word, re.DOTALL):
            raise UserError(f"expected KEY=VALUE, not {word!r}")
    pairs = (word.split("=", 1) for word in words)
    return _unique((key, _parse(form.format(text), f"{key}={text}")) for key, text in pairs)


def layered(below: Mapping[str, Any], above: Mapping[str, Any]) -> Values:
    """A layer that sets a run's length replaces the old one; a new env drops the old arguments."""
    stale = set(LENGTH_KEYS) if LENGTH_KEYS & set(above) else set()
    if above.get("env", below.get("env")) != below.get("env"):
        stale |= {"env_args", "wrappers"}
    return {key: value for key, value in below.items() if key not in stale} | dict(above)


def plain(value: Any) -> Any:
    """The name of a class or function that ProMP's `ClassEncoder` wrote; anything else as it is."""
    if isinstance(value, dict) and set(value) in ({"$class"}, {"function"}):
        return str(*value.values()).rpartition(".")[2]
    return value


def _from_promp(values: Values, notices: list[str]) -> Values:
    """Translates what ProMP's own scripts write. Names are looked up, never imported."""
    epochs = {"num_promp_steps", "max_epochs"} if "clip_outer" in values else {"num_promp_steps"}
    values = _unique(
        ("num_ppo_steps" if key in epochs else key, value)
        for key, value in values.items()
        if key != "scope"  # a TensorFlow name
    )
    values = {key: plain(value) for key, value in values.items()}
    label = values.get("algo")
    if isinstance(label, str) and label != label.lower() and ":" not in label:
        notices.append(f"ignoring the label algo={values.pop('algo')}, as ProMP does; use algo=")
    return values


def _resolve(name: str, folder: Path, into: Config, depth: int = 0) -> None:
    """Lays a preset or a file, after its bases, over what `into` holds."""
    path = folder / name
    if depth > MAX_DEPTH:
        raise UserError(f"the base {name!r} leads back to itself")
    if name in presets():
        values = dict(presets()[name])
    elif path.is_file():
        values, folder = read_file(path), path.parent
        values = _from_promp(values, into.notices) if path.suffix.lower() == ".json" else values
    elif path.suffix:
        raise UserError(f"there is no config file {path}")
    else:
        raise unknown("preset", name, presets(), listed_by="meta-rl list presets")
    if "base" in values:
        if not (base := values.pop("base")):
            raise UserError(f"{path}: base is empty; name a preset or a file, or leave it out")
        _resolve(str(base), folder, into, depth + 1)
    into.values = layered(into.values, values)
    into.homes |= dict.fromkeys(values, folder)
    into.from_presets = set(into.values) if name in presets() else into.from_presets - set(values)


def load(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """`source` is a preset's name, or a YAML or JSON file."""
    below, typed = Config({}), set(overrides or ())
    _resolve(str(source), Path(), below)
    values = layered(below.values, overrides or {})
    homes = {key: folder for key, folder in below.homes.items() if key not in typed}
    return Config(values, typed, below.notices, below.from_presets - typed, homes)


def short_name(source: str | Path) -> str:
    """A preset's name, or a file's without its folder and suffix."""
    return Path(source).stem if Path(source).suffix else str(source)

"""From a config to the value of every key that applies to it. Nothing is built or written here."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from meta_rl.data.checkpoint import FORMAT
from meta_rl.data.env_facts import Env, env_name
from meta_rl.data.spaces import picture_shape
from meta_rl.learn.choosing import find_baseline
from meta_rl.methods.method import LearnedReward
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.runs import catalog, trust
from meta_rl.runs.config import FREE_KEYS, Config, encoded
from meta_rl.runs.defaults import with_defaults
from meta_rl.scripting.trainer import Trainer
from meta_rl.sim.batches import batched_family
from meta_rl.sim.family import Family
from meta_rl.sim.history import History
from meta_rl.sim.shown import WithTask
from meta_rl.sim.wrappers import NormalizedEnv
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.keys import (
    Idle,
    Only,
    Role,
    Values,
    arguments_of,
    keys_of,
    keys_with,
    roles,
    taken,
)
from meta_rl.utils import ClassEncoder

Settings = Mapping[str, Any]


class Resolved(NamedTuple):
    """All that a run is built from."""

    settings: Settings
    env: Env  # as the policy will see it, but for `normalize`
    parts: list[tuple[str, type, Values]]  # in order: each one's name, its class and its keys
    idle: dict[str, str]  # the keys that other values switch off, each with the reason
    notices: list[str]


def check_keys(values: Values, classes: Iterable[type]) -> None:
    known = {name for part in classes for name in keys_of(part)}
    if strangers := [key for key in values if key not in known]:
        raise unknown("key", strangers[0], known, 3, "meta-rl list keys")


def run_keys(config: Config) -> catalog.RunKeys:
    """Those that make the env, and the others of no part. It refuses a key that nothing knows."""
    trust.check_config(config)
    method, _ = catalog.find_algorithm(str(config.values.get("algo", "promp")))
    if "offline_algo" in config.values:
        raise UserError("this config is for `meta-rl offline DATASET base=CONFIG`")
    named = (str(config.values.get(key)) for key in ("baseline", "return_baseline"))
    own = [find_baseline(name) for name in named if ":" in name]
    classes = [*catalog.all_classes(), *catalog.classes_of(method), *own]
    check_keys(config.values | method.defaults, classes)
    keys = catalog.RunKeys(**taken(keys_of(catalog.RunKeys), config.values))
    if catalog.find_reward(keys.method) is not LearnedReward and method.adapts_by != "fine-tuning":
        raise UserError(f"method={keys.method} needs algo=vpg, npg, trpo or ppo")
    return keys


def resolve(config: Config, keys: catalog.RunKeys, env: Env) -> Resolved:
    """The given values, then the defaults of the method and the env, then those of each class."""
    (method, _), reward = catalog.find_algorithm(keys.algo), catalog.find_reward(keys.method)
    values = with_defaults(keys, config, env)
    settings = (
        vars(keys) | _of_benchmark(config, keys, env) | {"lookahead": values.get("lookahead")}
    )
    if keys.physics == "fast" and not getattr(env.unwrapped, "fast_physics", False):
        del settings["physics"]
    settings["init_from"] = located(config, "init_from", keys.init_from)
    env = History(env, keys.history) if keys.history else env
    env = WithTask(env) if keys.observe_task else env
    if reward.wrapper:
        settings |= (own := taken(keys_of(reward.wrapper), values))
        env = reward.wrapper(env, **own)

    chosen = reward.parts(env, values, method.parts(env, values))
    classes = [("env", NormalizedEnv), ("policy", chosen.policy), ("sampler", MAMLSampler)]
    classes += [("algo", method), *chosen.others, ("trainer", Trainer)]
    values = {k: v for k, v in values.items() if any(k in keys_of(part) for _, part in classes)}
    values |= {key: value for key, value in chosen.chosen.items() if key in keys_of(chosen.policy)}
    values |= _for_pictures(keys, values, env, chosen.policy)
    parts = []
    for name, part in classes:
        declared = {
            key: declaration
            for key, declaration in keys_of(part).items()
            if key not in chosen.unused
            and all(role.holds(values, env) for role in roles(declaration) if type(role) is Only)
        }
        settings |= (own := taken(declared, values))
        parts.append((name, part, own))
    settings = chosen.chosen | settings
    for key in keys_with(dict(classes).values(), Role.DATASET):
        settings[key] = located(config, key, settings[key])

    declaring = [catalog.RunKeys, *(part for _, part in classes), *method.other_classes]
    idle = idle_keys(declaring, settings) | chosen.idle
    if {"discount", "gae_lambda"} & settings.keys() <= config.values.keys():
        idle["lookahead"] = "once discount and gae_lambda are given"
    where = f"algo={keys.algo} on {keys.env}"
    where += f" with network={settings['network']}" if settings.get("network") else ""
    said = about_keys(config, settings, idle, where)
    said += [*_misnomers(settings), *_about_env(env, settings, config.typed)]
    return Resolved(MappingProxyType(settings), env, parts, idle, said)


def _of_benchmark(config: Config, keys: catalog.RunKeys, env: Env) -> Values:
    """A benchmark's way of testing replaces a preset's, but not the user's own."""
    if not isinstance(family := env.unwrapped, Family):
        return {}
    own = config.values.keys() - config.from_presets
    found = {key: value for key, value in family.test_keys.items() if key not in own}
    family.check_horizon(found.get("test_path_length", keys.test_path_length) or 1)
    recorded = {name: getattr(family, name) for name in family.recorded_args}
    return found | ({"env_args": (keys.env_args or {}) | recorded} if recorded else {})


def _for_pictures(keys: catalog.RunKeys, values: Values, env: Env, policy: type) -> Values:
    if not (values.get("network") and picture_shape(env.observation_space)):
        return {}
    if "observation_shape" not in arguments_of(policy):
        raise UserError(f"algo={keys.algo} cannot give pictures to a network")
    if values["network"] != "cnn" or env.observation_space.dtype == np.uint8:
        return {}
    return {"network_args": {"white": 1} | (values.get("network_args") or {})}


def located(config: Config, key: str, path: str | None) -> str | None:
    """A key's path: from the current folder, or else from that of the file that gave it."""
    if not path or Path(path).expanduser().exists():
        return path
    nearby = config.homes.get(key, Path()) / path
    return str(nearby) if nearby.exists() else path


def idle_keys(classes: Iterable[type], settings: Settings) -> dict[str, str]:
    return {
        name: role.reason
        for part in classes
        for name, key in keys_of(part).items()
        for role in roles(key)
        if name in settings and type(role) is Idle and role.holds(settings)
    }


def about_keys(config: Config, settings: Settings, idle: dict[str, str], where: str) -> list[str]:
    """The notices. A key that does not apply is an error if it was typed."""
    unused, said = [key for key in config.values if key not in settings], list(config.notices)
    if typed := [key for key in unused if key in config.typed]:
        raise UserError(f"{', '.join(typed)} does not apply to {where}")
    if unused:
        said.append(f"ignoring {', '.join(unused)} from the config: not used by {where}")
    said += [] if config.origin else trust.notices(settings)
    return said + [
        f"{k} has no effect {idle[k]}" for k in settings if k in idle.keys() & config.typed
    ]


def to_json(settings: Settings) -> str:
    try:
        stored = {k: encoded(v) if k in FREE_KEYS else v for k, v in settings.items()}
        ordered = dict(sorted((stored | {"format": FORMAT}).items()))  # but not a user's dicts
        return json.dumps(ordered, indent=2, cls=ClassEncoder) + "\n"
    except TypeError as error:
        raise UserError(f"a config holds only numbers, text, lists and dicts: {error}") from None


def _misnomers(settings: Mapping[str, Any]) -> Iterator[str]:
    """A file's own keys can turn one name of a class into another."""
    method, own = catalog.find_algorithm(name := settings["algo"])
    telling = (key for kind, keys in catalog.ALGORITHMS.values() if kind is method for key in keys)
    for key in dict.fromkeys(telling) if name in catalog.ALGORITHMS else ():
        if settings[key] != own.get(key, keys_of(method)[key].default):
            yield f"with {key}={settings[key]} this is not {name}"


def _about_env(env: Env, settings: Values, typed: set[str]) -> Iterator[str]:
    """Where the env and the config ask for different things."""
    limit = (env.spec and env.spec.max_episode_steps) or getattr(env.unwrapped, "time_limit", None)
    if isinstance(limit, int) and (length := settings["max_path_length"]) > limit:
        name = env_name(env)
        yield f"{name} ends its episodes after {limit} steps, before max_path_length={length}"
    if "wrappers" in typed and batched_family(env.unwrapped) and not batched_family(env):
        yield (
            f"under a Gymnasium wrapper, the copies of {env_name(env)} step one by one, which is "
            "far slower: a meta_rl.Transform keeps them in one batch"
        )

"""All that stored data of earlier formats needs: its settings, and the paths in its pickles."""

import hashlib
import importlib
import json
import pkgutil
import re
from collections.abc import Iterator, Mapping
from importlib.abc import Loader
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote

import numpy as np
from gymnasium.spaces import Box

import meta_rl
from meta_rl.data import checkpoint
from meta_rl.data.checkpoint import FORMAT
from meta_rl.data.dataset import Dataset, digest
from meta_rl.data.env_facts import Env, env_name, played_space
from meta_rl.data.spaces import bounds
from meta_rl.sim.batches import inner_env
from meta_rl.sim.looped.task_styles import DrawnTasks, NumberedTasks
from meta_rl.sim.mujoco.physics import MujocoFamily, RandomPhysics
from meta_rl.sim.mujoco.servos import BIAS, GAIN
from meta_rl.sim.randomize.trying import INERTIAL
from meta_rl.util.checks import listed
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Values
from meta_rl.util.seeding import first_seed

# Pickles and configs name classes by their module, and these modules have moved since.
FORMER = re.compile(
    r"meta_rl\.(algos|aliases|app|baselines|core|critic|datasets|gail|offline|policies|processing"
    r"|sampling|shards|sim\.\w+|support|valor)(\.[\w.]+)?"
)
RANDOM_BODIES = re.compile(
    r"(meta_rl/|meta_rl\.envs[\w.]*:)?(HalfCheetah|Hopper|Walker2D|Ant)RandParamsEnv(-v0)?"
)
FAULTY_ANT = re.compile(r"(meta_rl/|meta_rl\.envs[\w.]*:)?AntRandLegEnv(-v0)?")
# Keys that older runs lack, each with the value that means what those runs did.
AS_BEFORE = {
    "context_size": 0,
    "fisher_share": 1,
    "forgetting": 0,
    "conditioning": "concatenate",
    "sees_reward": True,
}
# Fields whose rules could give other physics than they asked for, and what they give now.
CORRECTED = {
    "jnt_range": "episodes start within their task's joint limits",
    "body_pos": "a mocap body moves also under a keyframe",
    "qpos_spring": "a plastic spring's rest moves also under a keyframe",
    "tendon_lengthspring": "a plastic spring's rest moves also under a keyframe",
}


def migrated(stored: Values) -> tuple[Values, list[str]]:
    """A run's stored settings as today's keys, and what to tell its reader."""
    values = dict(stored)
    version = values.pop("format", 3)  # the first three formats have no such entry
    if not isinstance(version, int) or version > FORMAT:
        raise UserError(
            f"this run has format {version}, and this meta-rl reads {FORMAT}: upgrade it"
        )
    if version >= 6:
        return values, []
    if "num_shards" in values:  # each of Ray's workers was a shard, and pieces gave many cores work
        pieces, alone = values.pop("update_pieces", 1), values["num_shards"] == 1
        values["num_shards"] = values.get("ray_workers") or (
            None if alone and pieces != 1 else values["num_shards"]
        )
    if version == 5:
        return values, []
    if FAULTY_ANT.fullmatch(str(values.get("env"))):  # which always held a leg out
        values["env_args"] = {"test_legs": [3]} | (values.get("env_args") or {})
    if "num_inner_grad_steps" in values and values.get("steps_per_env", 1) is None:
        del values["steps_per_env"]
    if version == 4:
        return values, []
    for key, value in values.items():
        if isinstance(value, str) and FORMER.fullmatch((parts := value.partition(":"))[0]):
            values[key] = f"meta_rl:{parts[2]}" if hasattr(meta_rl, parts[2]) else value
    values.setdefault("test_seed", values.get("seed", 1))
    if "offline_algo" in values:
        return {"ending_steps": 0} | values, []
    if "learning_rate_decay" in values:
        values.setdefault("final_rate_share", 1.0)
    values.setdefault("lookahead", None)
    return physics_of_format_3(values)


def folder_of_format_6(keys: Values) -> str:
    """The name that a sweep gave to the run with these keys."""

    def text(value: Any) -> str:
        return "+".join(map(text, value)) if isinstance(value, list) else str(value)

    name = quote(",".join(f"{key}={text(value)}" for key, value in keys.items()), safe="=,+")
    digest = hashlib.sha256(name.encode()).hexdigest()[:10]
    return name if len(name) < 200 else f"{name[:180]}-{digest}"


def physics_of_format_3(settings: Values) -> tuple[Values, list[str]]:
    """Today's settings for a stored `params.json`, and notices of physics that has been corrected.

    A task keeps its numbers, and the order in which they are drawn.
    """
    settings = dict(settings)
    if RANDOM_BODIES.fullmatch(str(settings.get("env"))):
        settings["env_args"] = {"published_inertia": True} | (settings.get("env_args") or {})
    rules = settings.get("randomize")
    if not (rules and isinstance(rules, list) and all(isinstance(rule, dict) for rule in rules)):
        return settings, []
    scaled, added = set[str](), set[str]()
    for rule in rules:
        (added if rule.get("add") else scaled).update(listed(rule.get("field", [])))
    kept = ["body_inertia"] if "body_mass" in scaled else []
    corrected = [what for field, what in CORRECTED.items() if field in scaled | added]
    if {GAIN, BIAS} & added:
        corrected.append("a servo stays a servo when its gains are added to")
    elif {GAIN, BIAS} & scaled:
        kept += [GAIN, BIAS]
    # These rules were never tried out, and the run must open even if one does nothing.
    settings["randomize"] = [rule | {"check": False} for rule in rules]
    settings["randomize"] += [{"field": field, "keep": True} for field in kept]
    notices = [
        f"this run goes on with corrected physics, so its numbers may change: {what}"
        for what in dict.fromkeys(corrected)
    ]
    sees_inertia = (settings.get("env_args") or {}).get("include_cinert_in_observation", True)
    if "Humanoid" in str(settings.get("env")) and sees_inertia and INERTIAL & (scaled | added):
        notices.append("this run's policy observes the masses that its tasks draw: train anew")
    return settings, notices


def since_format_3(env: Env) -> Iterator[str]:
    """Corrections that reach a stored run, and that its settings do not show."""
    body, space, corrected = env.unwrapped, played_space(env), []
    own = not type(body).__module__.startswith("meta_rl.")
    if own and isinstance(body, MujocoFamily) and not body.published_starts:
        corrected.append("starts from its rest pose, within its joints' limits and on the floor")
    if own and isinstance(body, RandomPhysics) and not body.published_inertia:
        corrected.append("has only inertias that a body could have")
    if isinstance(inner_env(env), NumberedTasks | DrawnTasks):
        corrected.append("is given its tasks through reset_task, where it had a single one")
    if isinstance(space, Box) and not np.array_equal(
        bounds(space), [space.low.ravel(), space.high.ravel()]
    ):
        corrected.append("counts as having no bounds on its actions, which were scaled to them")
    for what in corrected:
        yield f"this run's numbers may change, since {env_name(env)} now {what}"


def settings_of_format_1(now: Mapping[str, Any], saved: dict[str, Any]) -> Values:
    """Format 1 does not note its settings, but its state gives some of them away."""
    found: Values = {}
    for kind in ("obs", "reward"):
        normalizer = saved["policy"][f"{kind}_normalizer"]
        found[f"normalize_{kind}"] = bool(normalizer)
        found |= {f"{kind}_alpha": normalizer["alpha"]} if normalizer else {}
    if not now.get("trainable_inner_step_size"):
        rate = saved["algo"]["step_sizes"][0]
        if rate != rate.dtype.type(
            now.get("learning_rate") if now["inner_lr"] is None else now["inner_lr"]
        ):
            found["inner_lr"] = float(np.format_float_positional(rate))
    if saved["seed"] != first_seed(now["seed"], "sampler"):
        seeds = (seed for seed in range(10_000) if first_seed(seed, "sampler") == saved["seed"])
        found["seed"] = next(seeds, None)
    return found


def follow_earlier_reading(source: Values, dataset: Dataset, folder: Path) -> Iterator[str]:
    """Offline models that took this dataset's time limits for falls still open, and say so."""
    path, arrays = folder / "dynamics.pt", dataset.arrays()
    then = path.exists() and json.loads(checkpoint.load(path).get("recipe", "{}")).get("dataset")
    if then and then != source["dataset"]:
        ends = arrays["terminals"] | arrays["timeouts"]
        if then == digest(arrays | {"terminals": ends, "timeouts": np.zeros_like(ends)}):
            source["dataset"] = then
            yield (
                "these models were trained with the dataset's time limits read as falls, which a "
                "new run tells apart"
            )


class FormerModule(Loader):
    """Makes a module that has moved. It finds each name wherever that is defined today."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _found_today


def _found_today(name: str) -> Any:
    rooms = [] if name.startswith("__") else ["nets", "sim", "learn", "util", "data", "methods"]
    for room in (importlib.import_module(f"meta_rl.{each}") for each in rooms):
        for found in pkgutil.walk_packages(room.__path__, f"{room.__name__}."):
            thing = vars(importlib.import_module(found.name)).get(name)
            if getattr(thing, "__module__", None) in (found.name, "meta_rl"):
                return thing
    raise AttributeError(name)

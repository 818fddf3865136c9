"""What the names in a config stand for."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

import gymnasium

import meta_rl
from meta_rl.algos.base import MAMLAlgo
from meta_rl.app.config import Values
from meta_rl.baselines import Baseline
from meta_rl.core.errors import UserError, unknown
from meta_rl.sim.protocol import Env

# The settings that all of the ProMP paper's experiments share.
META: Values = {
    "n_itr": 1001,
    "meta_batch_size": 40,
    "rollouts_per_meta_task": 20,
    "num_inner_grad_steps": 1,
    "hidden_sizes": (64, 64),
    "normalize_adv": True,
}
_MAML = {"inner_type": "log_likelihood"}
_EMAML = _MAML | {"exploration": True}
_PROMP = {"clip_eps": 0.3, "init_inner_kl_penalty": 5e-4, "adaptive_inner_kl_penalty": False}

# name: (class, what the name means beyond the class's own defaults)
ALGORITHMS: dict[str, tuple[str, Values]] = {
    "promp": ("PPOMAML", _PROMP),
    "maml-trpo": ("TRPOMAML", _MAML),
    "emaml-trpo": ("TRPOMAML", _EMAML),
    "lvc-trpo": ("TRPOMAML", {}),
    "maml-vpg": ("VPGMAML", _MAML),
    "emaml-vpg": ("VPGMAML", _EMAML),
    "lvc-vpg": ("VPGMAML", {}),
    "dice": ("DICEMAML", {"rollouts_per_meta_task": 80}),
    "vpg-dice": ("VPG_DICEMAML", {}),
    "trpo-dice": ("TRPO_DICEMAML", {}),
}
BASELINES = ("LinearFeatureBaseline", "LinearTimeBaseline", "ZeroBaseline")


def import_class(name: str, base: type) -> Any:
    """`module:Class`, looked for in the current folder too."""
    module_name, _, class_name = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        module = importlib.import_module(module_name.removesuffix(".py"))
    except (ImportError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(f"cannot import {name} from {Path.cwd()}: {error}") from None
    classes = {k: v for k, v in vars(module).items() if inspect.isclass(v) and issubclass(v, base)}
    if class_name in classes:
        return classes[class_name]
    if hasattr(module, class_name) or not classes:
        raise UserError(f"{name} must be a subclass of {base.__module__}.{base.__name__}")
    raise unknown(f"class in {module_name}", class_name, classes)


def find_algorithm(name: str) -> tuple[type[MAMLAlgo], Values]:
    """The class, and the settings that come with the name."""
    if ":" in name:
        return import_class(name, MAMLAlgo), META
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    class_name, settings = ALGORITHMS[name]
    return getattr(meta_rl, class_name), META | settings


def find_baseline(name: str) -> type[Baseline]:
    if ":" in name:
        return import_class(name, Baseline)
    if name not in BASELINES:
        raise unknown("baseline", name, BASELINES)
    return getattr(meta_rl, name)


def make_env(name: str, arguments: Values) -> Env:
    """One of our families, a Gymnasium id, or `module:Class`."""
    families = meta_rl.envs.FAMILIES
    ours = families | {f"meta_rl/{key}-v0": family for key, family in families.items()}
    ours |= {} if arguments else meta_rl.envs.TWINS
    if name not in ours and name not in gymnasium.registry and ":" not in name:
        raise unknown("env", name, [*families, *gymnasium.registry])
    try:
        if name in ours or ":" in name:
            return (ours.get(name) or import_class(name, gymnasium.Env))(**arguments)
        return gymnasium.make(name, disable_env_checker=True, **arguments)
    except (TypeError, ImportError, gymnasium.error.Error) as error:
        raise UserError(f"cannot make {name} with env_args={arguments}: {error}") from None

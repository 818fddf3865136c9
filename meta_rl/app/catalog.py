"""What the names in a config stand for."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

import gymnasium

import meta_rl
from meta_rl.algos.base import MAMLAlgo
from meta_rl.app.config import Values, layered
from meta_rl.baselines import Baseline
from meta_rl.core.errors import UserError, unknown
from meta_rl.sim.physics import MujocoFamily
from meta_rl.sim.protocol import Env, has_tasks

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
    "vpg": ("VPG", {"inner_lr": 0.1}),
    "npg": ("NPG", {}),
    "trpo": ("TRPO", {}),
    "ppo": ("PPO", {"inner_lr": 0.1}),
}
BASELINES = ("LinearFeatureBaseline", "LinearTimeBaseline", "ZeroBaseline", "MLPBaseline")

# On a task family the single-task algorithms keep META, to be a fair baseline. Where there is one
# task only, they have these settings on top.
ONE_TASK: Values = {
    "max_steps": 1_000_000,
    "meta_batch_size": 16,
    "rollouts_per_meta_task": 1,
    "steps_per_env": 256,
    "normalization_scale": 1,
    "normalize_obs": True,
    "init_std": 0.6,
    "output_gain": 0.01,
    "baseline": "MLPBaseline",
    "gae_lambda": 0.95,
    "bootstrap": True,
}
ONE_TASK_BY_ALGORITHM: dict[str, Values] = {
    "vpg": {"learning_rate": 0.01},
    "ppo": {
        "learning_rate": 5e-4,
        "learning_rate_decay": 0.993,
        "max_epochs": 10,
        "num_minibatches": 16,
    },
}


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


def find_algorithm(name: str) -> type[MAMLAlgo]:
    if ":" in name:
        return import_class(name, MAMLAlgo)
    if name in ("gail", "valor"):
        raise UserError(f"{name} works with any single-task algo: write method={name} algo=ppo")
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    return getattr(meta_rl, ALGORITHMS[name][0])


def algorithm_settings(name: str, env: Env, baseline: str | None = None) -> Values:
    """The settings that come with the name. A user's class gets those of the one it extends."""
    algorithm = find_algorithm(name)
    if not algorithm.single_task:
        return META | ALGORITHMS.get(name, (name, {}))[1]
    names = (cls.__name__.lower() for cls in algorithm.__mro__)
    name = next((name for name in names if name in ALGORITHMS), "")
    settings = META | ALGORITHMS.get(name, (name, {}))[1]
    if has_tasks(env):
        return settings
    settings = layered(settings, ONE_TASK | ONE_TASK_BY_ALGORITHM.get(name, {}))
    if baseline and not find_baseline(baseline).is_critic:  # it cannot value an unfinished episode
        del settings["steps_per_env"], settings["bootstrap"]
    return settings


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
    ours |= {"FreePointEnv": meta_rl.envs.FreePointEnv}
    ours |= {} if arguments else meta_rl.envs.TWINS
    if name not in ours and name not in gymnasium.registry and ":" not in name:
        raise unknown("env", name, [*ours, *gymnasium.registry])
    try:
        if name in ours or ":" in name:
            return (ours.get(name) or import_class(name, gymnasium.Env))(**arguments)
        return gymnasium.make(name, disable_env_checker=True, **arguments)
    except UserError:
        raise
    except Exception as error:  # a constructor may refuse its arguments in any way
        reason = f"{type(error).__name__}: {error}"
        raise UserError(f"cannot make {name} with env_args={arguments}: {reason}") from error


def speed_up(env: Env) -> bool:
    """Gives the env `physics=fast`, and says whether it has any."""
    return isinstance(env, MujocoFamily) and env.use_fast_physics().fast_physics

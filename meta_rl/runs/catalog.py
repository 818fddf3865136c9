"""What the names in a config stand for."""

import inspect

import meta_rl
from meta_rl.algos import dice, maml, promp, rl2, single, varibad
from meta_rl.algos.base import MAMLAlgo
from meta_rl.algos.gail import GAIL
from meta_rl.algos.method import Method
from meta_rl.algos.off_policy import pearl, sac
from meta_rl.algos.protocols import Named, Rule
from meta_rl.algos.valor.method import VALOR
from meta_rl.baselines.base import Baseline
from meta_rl.baselines.critic import MLPBaseline
from meta_rl.baselines.linear import (
    LARGE_OBSERVATION,
    LinearFeatureBaseline,
    LinearSketchBaseline,
    LinearTimeBaseline,
    ZeroBaseline,
)
from meta_rl.data.env_facts import Env, has_tasks, space_sizes
from meta_rl.data.spaces import picture_shape
from meta_rl.runs.config import Values, layered
from meta_rl.sim.protocol import task_set
from meta_rl.support.errors import UserError, unknown
from meta_rl.support.imports import import_class

ALGORITHMS: dict[str, Named] = promp.NAMES | maml.NAMES | dice.NAMES | single.NAMES
ALGORITHMS |= rl2.NAMES | varibad.NAMES | sac.NAMES | pearl.NAMES
METHODS: dict[str, type[Method]] = {"gail": GAIL, "valor": VALOR}
BASELINES: dict[str, type[Baseline]] = {
    kind.__name__: kind
    for kind in (
        LinearFeatureBaseline,
        LinearSketchBaseline,
        LinearTimeBaseline,
        ZeroBaseline,
        MLPBaseline,
    )
}

# The settings that all of the ProMP paper's experiments share.
META: Values = {
    "n_itr": 1001,
    "meta_batch_size": 40,
    "rollouts_per_meta_task": 20,
    "num_inner_grad_steps": 1,
    "hidden_sizes": (64, 64),
    "normalize_adv": True,
}


def find_algorithm(name: str) -> type[Rule]:
    if ":" in name:
        return import_class(name, MAMLAlgo, sac.SAC)
    if name in METHODS:
        raise UserError(f"{name} works with any single-task algo: write method={name} algo=ppo")
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name].algorithm


def find_method(name: str | None) -> type[Method]:
    if name is not None and name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name] if name else Method


def _extended(algorithm: type[Rule]) -> Named:
    """What a user's class inherits: the settings that all names for its nearest base agree on."""
    for base in algorithm.__mro__:
        owner = promp.PPOMAML if base is promp.ProMP else base  # both are `promp`
        if named := [each for each in ALGORITHMS.values() if each.algorithm is owner]:
            return min(named, key=lambda each: len(each.settings))
    return Named(algorithm)


def algorithm_settings(name: str, env: Env, baseline: str | None = None) -> Values:
    """The settings that come with the name. A user's class gets those of the one it extends."""
    algorithm = find_algorithm(name)
    named = ALGORITHMS.get(name) or _extended(algorithm)
    settings = layered(META, named.settings)
    if "train_tasks" in settings and task_set(env, "train"):  # which is a pool already
        del settings["train_tasks"]
    if not algorithm.single_task:
        users = [cls for cls in algorithm.__mro__ if not cls.__module__.startswith("meta_rl.")]
        inits = [vars(cls)["__init__"] for cls in users if "__init__" in vars(cls)]
        own = {key for init in inits for key in inspect.signature(init).parameters}
        # The defaults of a user's own constructor win.
        return {k: v for k, v in settings.items() if k in META or k not in own}
    if has_tasks(env):
        return settings
    if not issubclass(algorithm, MAMLAlgo):
        return layered(settings, named.one_task)
    settings = layered(settings, single.ONE_TASK | dict(named.one_task))
    if baseline and not find_baseline(baseline).is_critic:  # it cannot value an unfinished episode
        del settings["steps_per_env"], settings["bootstrap"]
    return settings


def find_baseline(name: str) -> type[Baseline]:
    if ":" in name:
        return import_class(name, Baseline)
    if name not in BASELINES:
        raise unknown("baseline", name, BASELINES)
    return BASELINES[name]


def default_baseline(env: Env) -> str:
    """LinearFeatureBaseline's cost grows with the square of the observation's size."""
    large = space_sizes(env)[0] > LARGE_OBSERVATION
    ours = type(env.unwrapped) in meta_rl.envs.FAMILIES.values()
    plain = ours and not picture_shape(env.observation_space)
    return "LinearSketchBaseline" if large and not plain else "LinearFeatureBaseline"

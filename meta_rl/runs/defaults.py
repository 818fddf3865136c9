"""The defaults that come with a method, and those that follow from the env."""

import inspect

import numpy as np

from meta_rl.data.env_facts import Env, default_horizon, has_tasks, own_horizon
from meta_rl.learn.choosing import find_baseline
from meta_rl.runs import catalog
from meta_rl.runs.config import Config, layered
from meta_rl.sim.batches import batched_family, changes_in_episodes, privileged_size
from meta_rl.sim.mujoco.physics import MujocoFamily
from meta_rl.sim.probes import Probe
from meta_rl.sim.protocol import task_set
from meta_rl.util.checks import Count, Positive, convert
from meta_rl.util.keys import Values

SHORT_VIEW, LONG_VIEWS = 5, (50, 100)  # in steps: 1 / (1 − γ)
LONG_EPISODE = 300  # steps
KEPT = "meta_batch_size", "num_inner_grad_steps"  # which a constructor leaves open with None


def with_defaults(keys: catalog.RunKeys, config: Config, env: Env) -> Values:
    """The env is probed only for what is not given, so never for a stored run."""
    given = config.values
    horizon = convert("max_path_length", Count | None, given.get("max_path_length"))
    borrowed = "max_path_length" in config.from_presets and keys.env != config.presets_env
    horizon = (borrowed and own_horizon(env)) or horizon or default_horizon(env)
    probe = Probe(env, horizon, given.get("parallel") is True) if has_tasks(env) else None
    own = _of_method(keys.algo, given, env, probe, _cuts_episodes(given, env, horizon))
    own |= {"privileged_size": size} if (size := privileged_size(env)) else {}
    values = layered(own, given) | {"max_path_length": horizon}
    if share := convert("lookahead", Positive | None, values.get("lookahead")):
        least = min(LONG_VIEWS[0], share * LONG_VIEWS[1])
        view = max(float(min(np.clip(share * horizon, least, LONG_VIEWS[1]), 2 * horizon)), 1)
        if "discount" not in values and probe and probe.rewards_come_soon:
            view = SHORT_VIEW
        values.setdefault("discount", round(1 - 1 / view, 4))
        whole = view >= max(horizon, LONG_VIEWS[0])  # its last reward may be the only one
        values.setdefault("gae_lambda", 0.95 if whole else round(max(1 - 5 / view, 0.9), 4))
    return values


def _cuts_episodes(given: Values, env: Env, horizon: int) -> bool:
    """A batch size that is given alone was chosen for whole episodes."""
    sized = given.keys() & {"meta_batch_size", "rollouts_per_meta_task", "envs_per_task"}
    is_body = isinstance(env.unwrapped, MujocoFamily) and batched_family(env)
    return bool(is_body and horizon >= LONG_EPISODE and given.get("steps_per_env", not sized))


def _of_method(algo: str, given: Values, env: Env, probe: Probe | None, cuts: bool) -> Values:
    method, named = catalog.find_algorithm(algo)
    settings: Values = {}
    for kind in reversed(method.__mro__):
        if "__init__" in vars(kind) and not kind.__module__.startswith("meta_rl."):
            own = inspect.signature(vars(kind)["__init__"]).parameters  # whose defaults win
            settings = {k: v for k, v in settings.items() if k not in own or k in KEPT}
        settings = layered(settings, vars(kind).get("defaults", {}))
    settings |= named
    settings = layered(settings, method.with_tasks if probe else method.one_task)
    if probe and method.hidden_physics.keys() - given.keys() and probe.tasks_change_motion:
        settings = layered(settings, method.hidden_physics)
    if probe and method.quick_rewards.keys() - given.keys() and probe.rewards_come_soon:
        settings = layered(settings, method.quick_rewards)
    if probe and method.with_changes and changes_in_episodes(env):
        settings = layered(settings, method.with_changes)
    critic = not given.get("baseline") or find_baseline(str(given["baseline"])).is_critic
    if probe and cuts and critic and not given.get("method"):
        settings = layered(settings, method.long_episodes)

    if "train_tasks" in settings and task_set(env, "train"):  # which is a pool already
        del settings["train_tasks"]
    if not critic:
        unfit = "steps_per_env", "bootstrap"  # it cannot value an unfinished episode
        settings = {key: value for key, value in settings.items() if key not in unfit}
    return settings

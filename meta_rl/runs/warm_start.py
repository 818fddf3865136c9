"""`init_from`: a new run takes the policy of an earlier one, and its critic if that fits."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from meta_rl.data.spaces import choices
from meta_rl.nets.policy import Policy
from meta_rl.runs.config import read_file
from meta_rl.runs.experiment import Experiment
from meta_rl.sim.batches import inner_env
from meta_rl.sim.randomize.randomized import meaning_of_draws
from meta_rl.sim.shown import entry_names
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Values, keys_of

ORIGIN = "init_from.json"
# Beside the policy's own keys, these decide what its weights mean.
AROUND = "normalize_obs", "normalization_scale", "history", "observe_task"
FREE = {"init_std", "min_std", "learn_std", "output_gain", "privileged_size", "forgetting"}
FREE |= {"meta_batch_size", "prior_episodes"}
CRITIC = "critic/"  # begins the names of a critic that lies among the policy's parameters


def start_from(new: Experiment, old: Experiment, folder: Path) -> Values:
    """Gives `new` the weights of `old`, the run in `folder`. Returns what `ORIGIN` holds."""
    ours, theirs = new.trainer, old.trainer
    if _spaces(new) != _spaces(old):
        raise UserError(f"init_from: {folder} has {_spaces(old)}, but this run has {_spaces(new)}")
    now, then = (json.loads(each.to_json()) for each in (new, old))
    kind: Any = type(theirs.policy)
    fits = _is_plain(theirs.policy) and type(ours.policy).bounded is kind.bounded
    if not (fits or type(ours.policy) is kind):
        raise UserError(
            f"init_from: {folder} has the policy of algo={then['algo']}, which does not fit "
            f"algo={now['algo']}"
        )
    usual = {name: key.default for name, key in keys_of(kind).items()}
    keys = [key for key in (*usual, *AROUND) if key in then and key not in FREE]
    keys = [key for key in keys if key != "context_size" or not fits]
    if other := [key for key in keys if now.get(key, usual.get(key)) != then[key]]:
        wanted = " ".join(f"{k}={json.dumps(then[k], separators=(',', ': '))}" for k in other)
        raise UserError(f"init_from: the policy in {folder} needs {wanted}")
    if now["observe_task"] and _task_inputs(new) != _task_inputs(old):
        raise UserError(f"init_from: the policy in {folder} was shown other entries of its task")
    _take_weights(ours.policy, theirs.policy, folder)
    return {
        "folder": str(folder),
        "iteration": theirs.itr,
        "n_timesteps": theirs.n_timesteps + earlier_steps(folder),
        "critic": ours.algo.start_from(theirs.algo),
        "params": then,
    }


def earlier_steps(folder: Path) -> int:
    """The env steps behind a run's first weights, through every run that they came from."""
    return read_file(folder / ORIGIN)["n_timesteps"] if (folder / ORIGIN).exists() else 0


def _spaces(experiment: Experiment) -> str:
    policy, space = experiment.trainer.policy, experiment.trainer.env.action_space
    actions = f"size {policy.action_dim}" if isinstance(space, Box) else f"choices {choices(space)}"
    return f"observations of size {policy.obs_dim} and actions of {actions}"


def _task_inputs(experiment: Experiment) -> tuple[list[str], list[Any]]:
    env = inner_env(experiment.trainer.env)
    return entry_names(env), meaning_of_draws(env)


def _is_plain(policy: Policy) -> bool:
    """An MLP that reads only its observation also fits into one that reads more after that."""
    more = policy.state_size or policy.context_size or getattr(policy, "task_size", 0)
    return not (more or policy.user_module)


def _take_weights(policy: Policy, source: Policy, folder: Path) -> None:
    state, given = policy.state_dict(), source.state_dict()
    params = {name: np.array(values) for name, values in state["params"].items()}
    critics = [
        {k: v for k, v in p.shapes.items() if k.startswith(CRITIC)} for p in (policy, source)
    ]
    for name, shape in source.shapes.items():
        if name.startswith(CRITIC) and critics[0] != critics[1]:
            continue
        own = policy.shapes.get(name)
        if own != shape and not (_is_plain(source) and own and np.less_equal(shape, own).all()):
            raise UserError(f"init_from: {name} of the policy in {folder} does not fit this run's")
        # Further inputs have no say at first. A context starts at zero, so it needs its weights.
        params[name] *= bool(policy.context_size)
        params[name][tuple(map(slice, shape))] = given["params"][name]
    kept = [key for key in (*policy.normalizer_names, "fixed") if state.get(key) and given.get(key)]
    policy.load_state_dict(state | {"params": params} | {key: given[key] for key in kept})

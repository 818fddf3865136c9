"""The page of config keys.

The meanings are the `Args:` of the parts' docstrings, and the defaults come from real experiments.
"""

import json
import tempfile
import typing

import numpy as np

import meta_rl as rl
from docs.tools.markdown import table
from meta_rl.learn.choosing import BASELINES
from meta_rl.methods.identify.method import SourceKey
from meta_rl.methods.maml.meta import AdvantageKeys, MAMLAlgo
from meta_rl.methods.maml.variants import Variant
from meta_rl.runs import catalog, experiment, offline_experiment
from meta_rl.runs.config import LENGTH_KEYS, Config
from meta_rl.runs.edits import RESUME_KEYS
from meta_rl.util.keys import Role, meanings

# Each key stands under the first title that has a part with that argument.
TRAINING = {
    "The run": [catalog.RunKeys, rl.Trainer],
    "Sampling": [rl.MAMLSampler, rl.NormalizedEnv],
    "Policy": [rl.GaussianMLPPolicy],
    "Advantages": [
        AdvantageKeys,
        rl.MAMLSampleProcessor,
        *BASELINES.values(),
        rl.TaskCritic,
        rl.WithOuterCritic,
    ],
    "Inner step": [MAMLAlgo, Variant],
    "Outer step": [rl.PPOMAML, rl.PPO, rl.TrustRegionMAML],
    "Memory": [rl.BeliefPolicy, rl.VariBAD],
    "Identify and RMA": [SourceKey, rl.EstimatingPolicy, rl.Identify, rl.RMA],
    "CAVIA on the dynamics": [rl.DynamicsCAVIA],
    "SAC and PEARL": [rl.ReplayProcessor, rl.PosteriorPolicy, rl.PEARL],
    **{name.upper(): [kind, *kind.other_classes] for name, kind in catalog.REWARDS.items()},
}
ELSEWHERE = dict.fromkeys(RESUME_KEYS - LENGTH_KEYS, "Where it runs")
ELSEWHERE |= {"num_inner_grad_steps": "Inner step", "entropy_bonus": "Outer step"}
ELSEWHERE |= {"trial_episodes": "Memory"}
OFFLINE = {
    "Offline: the run": [offline_experiment.OfflineKeys],
    "Offline: dynamics": [rl.Ensemble],
    "Offline: actor and critics": [rl.BehaviourCloning, rl.CRR, rl.PLAS],
    "Offline: planner (each may be a list to search)": [rl.ARCPlanner],
}
INTRODUCTION = """# Config keys

<!-- Written by docs/tools/keys.py. -->

Give a key on the command line as `KEY=VALUE`, or in a [config file](reference/configs.md). The
column "Default" has its value with `algo=promp`, or else with the first algorithm that has the key.
"One task" has its value for a single-task algorithm on an env without tasks, where that differs. A
preset replaces many of these, and the file `params.json` of a run has the values that it used.
"""
WITH_PROMP = {"steps_per_env": None, "inner_type": "likelihood_ratio"}  # fixed there, not keys
NO_DEFAULT = {"env": "", "expert": "", "dataset": "", "max_path_length": "the env's"}
NO_DEFAULT |= {"identify_from": "by the env", "identify_entries": "all that vary"}
NO_DEFAULT |= {"privileged_size": "the env's"}


def defaults(kind, *configs):
    """Each key's value in the first experiment that has it without being told."""
    found = {}
    for keys in configs:
        found = {k: v for k, v in kind(Config(keys)).settings.items() if k not in keys} | found
    return found


def shown(value):
    text = json.dumps(value).strip('"[]').replace('"', "").replace(" ", "")
    return "none" if value is None else f"`{text}`"


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    nested = () if typing.get_origin(annotation) is tuple else typing.get_args(annotation)
    return [choice for part in nested for choice in choices(part)]


def grouped(parts, keys, elsewhere):
    """Each title's keys, with their meanings."""
    groups, left = {title: {} for title in [*parts, *elsewhere.values()]}, set(keys)
    for title, classes in parts.items():
        for key, meaning in (pair for cls in classes for pair in meanings(cls).items()):
            if key in left:
                left.remove(key)
                groups[elsewhere.get(key, title)][key] = meaning
    if left:
        raise ValueError(f"no docstring explains {sorted(left)}")
    return groups


def notes(key, parameters):
    """What the key's roles say about a run that has begun."""
    if key in catalog.having(Role.START) and "offline_algo" not in parameters:
        yield "It counts only when a run begins."


def tables(parts, parameters, elsewhere, *columns):
    groups = grouped(parts, parameters, elsewhere)
    for title, group in groups.items():
        rows = []
        for key, meaning in group.items():
            values = [column[key] for column in columns if key in column]
            values = values or [parameters[key].default]
            cells = [NO_DEFAULT[key]] if key in NO_DEFAULT else list(map(shown, values))
            first, last = cells[0], cells[-1]
            names = catalog.REWARDS if key == "method" else choices(parameters[key].annotation)
            text = f"{meaning} One of {', '.join(map(shown, names))}." if names else meaning
            text += "".join(f" {note}" for note in notes(key, parameters))
            rows.append([f"`{key}`", first, "" if last == first else last, text])
        yield f"\n## {title}\n\n" + table(["Key", "Default", "One task", "Meaning"], rows)


def page():
    with tempfile.TemporaryDirectory() as folder:
        data, zeros = f"{folder}/data.npz", np.zeros((4, 2))
        flags = {"rewards": np.zeros(4), "terminals": np.ones(4), "timeouts": np.zeros(4)}
        np.savez(data, observations=zeros, next_observations=zeros, actions=zeros, **flags)
        family, one = {"env": "MetaPointGoalEnv"}, {"env": "FreePointEnv", "algo": "ppo"}
        others = [family | {"algo": name} for name in ("maml-trpo", "vpg-dice")]
        others.append(family | {"outer_critic": True})
        others += [family | {"algo": name} for name in ("varibad", "pearl", "identify")]
        others.append(family | {"algo": "cavia-dynamics"})
        meta = defaults(experiment.Experiment, family, *others)
        single = defaults(
            experiment.Experiment, *(one | {"algo": a} for a in ("ppo", "trpo", "sac"))
        )
        source = {"env": "FreePointEnv", "dataset": data}
        offline = defaults(offline_experiment.OfflineExperiment, source)
    training = tables(TRAINING, catalog.all_keys(), ELSEWHERE, meta | WITH_PROMP, single)
    return "".join(
        [INTRODUCTION, *training, *tables(OFFLINE, offline_experiment.all_keys(), {}, offline)]
    )

"""What the names in a config stand for, and which keys there are."""

import functools
from typing import Annotated, Any, Literal

from meta_rl.methods import ppo
from meta_rl.methods.gail import GAIL
from meta_rl.methods.identify.method import Identify
from meta_rl.methods.maml import variants
from meta_rl.methods.maml.dynamics import DynamicsCAVIA
from meta_rl.methods.maml.promp import PPOMAML
from meta_rl.methods.method import Adapting, LearnedReward, Method
from meta_rl.methods.pearl import PEARL
from meta_rl.methods.rl2 import RL2
from meta_rl.methods.rma import RMA
from meta_rl.methods.sac.method import SAC
from meta_rl.methods.valor.method import VALOR
from meta_rl.methods.varibad import VariBAD
from meta_rl.nets.heads import GaussianMLPPolicy
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.scripting.trainer import Trainer
from meta_rl.sim.wrappers import NormalizedEnv
from meta_rl.util.checks import Count, Entries, Label, Natural, Positive, Width, Wrappers, convert
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.imports import import_class
from meta_rl.util.keys import (
    Idle,
    Keys,
    Parameters,
    Role,
    Values,
    configurable,
    keys_of,
    keys_with,
    without,
)
from meta_rl.util.logger import FormatNames, SnapshotMode
from meta_rl.util.runtime import Device

_MAML: Values = {"inner_type": "log_likelihood"}
_EMAML = _MAML | {"exploration": True}
# Each name's class, and the settings that tell it from the other names of that class.
ALGORITHMS: dict[str, tuple[type[Method], Values]] = {
    "promp": (PPOMAML, {}),
    "maml-trpo": (variants.TRPOMAML, _MAML),
    "emaml-trpo": (variants.TRPOMAML, _EMAML),
    "lvc-trpo": (variants.TRPOMAML, {}),
    "maml-vpg": (variants.VPGMAML, _MAML),
    "emaml-vpg": (variants.VPGMAML, _EMAML),
    "lvc-vpg": (variants.VPGMAML, {}),
    "dice": (variants.DICEMAML, {}),
    "vpg-dice": (variants.VPG_DICEMAML, {}),
    "trpo-dice": (variants.TRPO_DICEMAML, {}),
    "cavia-dynamics": (DynamicsCAVIA, {}),
    "vpg": (ppo.VPG, {}),
    "npg": (ppo.NPG, {}),
    "trpo": (ppo.TRPO, {}),
    "ppo": (ppo.PPO, {}),
    "rl2": (RL2, {}),
    "varibad": (VariBAD, {}),
    "identify": (Identify, {}),
    "rma": (RMA, {}),
    "sac": (SAC, {}),
    "pearl": (PEARL, {}),
}
REWARDS: dict[str, type[LearnedReward]] = {"gail": GAIL, "valor": VALOR}


@configurable
class RunKeys(Keys):
    """The keys that belong to no part.

    Args:
        env: One of our families, a Gymnasium id, `package:Name-v0`, `module:Class` or
            `module:function`.
        env_args: The arguments of its constructor.
        wrappers: [Wrappers](reference/envs.md#wrappers) to put around it.
        randomize: [Rules](reference/randomize.md) for tasks that change its MuJoCo model.
        physics: [`fast`](reference/performance.md#fast-physics) changes the integrator of RK4
            bodies.
        observe_task: Whether the policy is [shown its task](how-to/compare.md#the-baselines).
        history: The policy sees its [last N](methods/rma.md#a-history) observations and actions.
        algo: The method: a [name](which-method.md) or `module:Class`.
        method: What a single-task `algo` [learns from](methods/gail.md), in place of the env's
            reward.
        lookahead: The share of an episode that the discount looks ahead. It sets `discount` and
            `gae_lambda` [to suit the env](reference/configs.md#defaults-that-follow-the-env),
            unless they are given.
        init_from: A run folder [to start from](reference/run-folders.md#starting-from-another-run):
            its policy, with its normalisers, and its critic if that fits.
        seed: The seed of every random stream in training.
        test_seed: The seed of the tasks, start states and noise in a test and in validation. Runs
            that share it are scored on the same tasks.
        threads: How many cores to use. None is all of them. It does not change the result.
        device: Where [the policy and its update](how-to/gpu.md) are computed.
        label: The run's name in tables and plots.
        test_episodes: The episodes of each task in a batch of a test. None takes
            `rollouts_per_meta_task`.
        adaptation_episodes: The episodes of each task that a round of a test adapts on, apart from
            those that it scores. A policy with memory plays them in turn. None takes as many as
            are scored.
        test_path_length: The time limit in a test. None takes `max_path_length`.
        eval_every: Every this many iterations, [validation
            tasks](how-to/held-out.md#validate-during-training) are scored. It does not change the
            training.
        eval_tasks: How many validation tasks. None takes 20, or all of the env's own set.
        format_strs: Which logs to keep, of `stdout`, `log`, `csv`, `json`, `tensorboard` and
            [your own](how-to/logger.md) as `module:Class`.
        snapshot_mode: When to pickle a snapshot.
        snapshot_gap: The iterations between snapshots, in the `gap` modes.
    """

    env: Annotated[str, Role.ENV, Role.CODE]
    env_args: Annotated[dict[str, Any] | None, Role.ENV] = None
    wrappers: Annotated[Wrappers | None, Role.ENV, Role.CODE] = None
    randomize: Annotated[Entries | None, Role.ENV] = None
    physics: Annotated[Literal["published", "fast"], Role.ENV] = "published"
    observe_task: bool = False
    history: Annotated[Count | None, Role.START] = None
    algo: Annotated[str, Role.CODE] = "promp"
    method: str | None = None
    lookahead: Positive | None = None
    init_from: Annotated[str | None, Role.START] = None
    seed: Annotated[Natural, Role.START] = 1
    test_seed: Annotated[Natural, Role.TEST, Role.OUTPUT] = 1
    threads: Annotated[Width | None, Role.RESUME, Role.PLAY] = None
    device: Annotated[Device, Role.RESUME, Role.PLAY] = "cpu"
    label: Label | None = None
    test_episodes: Annotated[Count | None, Role.TEST] = None
    adaptation_episodes: Annotated[Count | None, Role.TEST] = None
    test_path_length: Annotated[Count | None, Role.TEST] = None
    eval_every: Annotated[Count | None, Role.OUTPUT] = None
    eval_tasks: Annotated[Count | None, Role.OUTPUT, without("eval_every")] = None
    format_strs: Annotated[FormatNames, Role.OUTPUT, Role.CODE] = ("log", "csv")
    snapshot_mode: Annotated[SnapshotMode, Role.OUTPUT] = "last"
    snapshot_gap: Annotated[
        Count, Role.OUTPUT, Idle("in this snapshot_mode", lambda s: "gap" not in s["snapshot_mode"])
    ] = 1


def find_algorithm(name: str) -> tuple[type[Method], Values]:
    if name in REWARDS:
        raise UserError(f"{name} works with any single-task algo: write method={name} algo=ppo")
    if ":" not in name and name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    kind, settings = ALGORITHMS.get(name) or (import_class(name, Method), {})
    if missing := sorted(kind.__abstractmethods__):
        raise UserError(f"{name} lacks {' and '.join(missing)}")
    convert(f"{name}.adapts_by", Adapting, kind.adapts_by)
    if kind.adapts_by in ("steps", "fine-tuning") and kind.adapted is Method.adapted:
        raise UserError(f"{name} adapts by {kind.adapts_by}, so it needs a method `adapted`")
    return kind, settings


def find_reward(name: str | None) -> type[LearnedReward]:
    if name is not None and name not in REWARDS:
        raise unknown("method", name, REWARDS)
    return REWARDS[name] if name else LearnedReward


def classes_of(method: type[Method]) -> list[type]:
    """The method and all that it may build."""
    parts = method.policy_class, method.processor_class, *method.other_classes
    return [method, *filter(None, parts)]


def all_classes() -> list[type]:
    """The built-in ones whose arguments are keys."""
    found = [RunKeys, Trainer, MAMLSampler, NormalizedEnv, GaussianMLPPolicy]
    found += [part for method, _ in ALGORITHMS.values() for part in classes_of(method)]
    found += [part for reward in REWARDS.values() for part in (reward, *reward.other_classes)]
    return list(dict.fromkeys(found))


def all_keys() -> Parameters:
    return {name: key for part in all_classes()[::-1] for name, key in keys_of(part).items()}


@functools.cache
def having(*wanted: Role) -> tuple[str, ...]:
    """The built-in keys that have any of these roles."""
    return tuple(keys_with(all_classes(), *wanted))

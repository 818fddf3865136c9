"""Writes docs/keys.md: `python docs/make_keys.py`. Only the meanings are written by hand.

The keys and their defaults come from building real experiments, and a test keeps the page current.
"""

import json
import tempfile
import typing
from pathlib import Path

import numpy as np

from meta_rl.app import experiment, offline_experiment
from meta_rl.app.config import Config

TRAINING = {
    "The run": {
        "env": "A family, a Gymnasium id or `module:Class`",
        "env_args": "Its constructor's arguments",
        "physics": "[`fast`](performance.md#fast-physics) changes the integrator of RK4 bodies",
        "algo": "A [name](algorithms.md) or `module:Class`",
        "method": "What a single-task `algo` learns from, in place of the env's reward",
        "seed": "Of every random stream",
        "n_itr": "Stop after this many iterations",
        "max_steps": "Stop after the iteration that reaches this many env steps",
        "task": "Train on this one task",
        "format_strs": "Logs, from `stdout`, `log`, `csv`, `json` and `tensorboard`",
        "snapshot_mode": "When to pickle a snapshot",
        "snapshot_gap": "Iterations between snapshots, in the `gap` modes",
    },
    "Where it runs": {
        "threads": "None is every core. Does not change the result",
        "parallel": "Worker processes for an env that is not batched. Does not change the result",
        "envs_per_task": "Episodes of a task that run at once. Does not change the result",
        "device": "For [the policy and its update](performance.md#gpu)",
        "num_shards": "Splits the tasks within this process. Changes only rounding",
        "ray_workers": "Splits them among [Ray actors](scaling.md). Changes only rounding",
        "ray_address": "A cluster's `HOST:PORT`, or `local` for a private instance",
        "worker_threads": "Each actor's cores",
    },
    "Sampling": {
        "meta_batch_size": "Tasks an iteration; with one task, copies of the env",
        "rollouts_per_meta_task": "Episodes of each task",
        "steps_per_env": "Steps that each copy takes an iteration. None takes whole episodes",
        "max_path_length": "The time limit",
        "normalization_scale": "The policy output that means full action. None only clips",
        "normalize_obs": "Standardise observations",
        "obs_alpha": "The share of their old statistics that each iteration forgets",
        "normalize_reward": "Divide rewards by their running std",
        "reward_alpha": "As `obs_alpha`",
        "scale_reward": "Multiplies rewards. Logged returns are always the env's own",
    },
    "Policy": {
        "hidden_sizes": "Layer widths",
        "hidden_nonlinearity": "After each hidden layer",
        "output_nonlinearity": "After the last, for Gaussian policies",
        "output_gain": "Scales the output layer's first weights",
        "init_std": "σ at the start",
        "min_std": "Its floor",
        "learn_std": "Whether σ is trained and adapted",
    },
    "Advantages": {
        "baseline": "Also `LinearTimeBaseline` (DiCE's), `ZeroBaseline` or `module:Class`",
        "return_baseline": "For the outer loss of `vpg-dice` and `trpo-dice`",
        "reg_coeff": "The linear baselines' ridge",
        "critic_sizes": "`MLPBaseline`'s layer widths",
        "critic_learning_rate": "For its Adam",
        "critic_epochs": "Its passes over each batch",
        "critic_minibatches": "Its Adam steps in each pass",
        "discount": "γ",
        "gae_lambda": "λ",
        "bootstrap": "Value the state at a time limit",
        "normalize_adv": "Standardise within each task, or over a pooled batch",
        "positive_adv": "Then shift above zero",
    },
    "Inner step": {
        "inner_lr": "α. A single-task algorithm uses it only to fine-tune in `meta-rl test`",
        "num_inner_grad_steps": "Each on fresh episodes",
        "inner_type": "The inner loss, which the `maml-` and `lvc-` names set",
        "exploration": "The E-MAML term, which the `emaml-` names set",
        "first_order": "Treat the inner gradient as a constant",
        "adapt_layers": "`last` is ANIL",
        "trainable_inner_step_size": "Meta-SGD",
    },
    "Outer step": {
        "entropy_bonus": "The weight of the last policy's entropy",
        "learning_rate": "For Adam",
        "learning_rate_decay": "Its factor each iteration",
        "max_grad_norm": "Clips the gradient before Adam",
        "num_ppo_steps": "ProMP's passes over the batch",
        "max_epochs": "PPO's",
        "num_minibatches": "Adam steps in each pass: over tasks for ProMP, over steps for PPO",
        "clip_eps": "ε",
        "anneal_factor": "Its factor each iteration",
        "target_kl": "Stop after a pass that leaves the outer KL above 1.5 × this",
        "init_inner_kl_penalty": "ProMP's η",
        "adaptive_inner_kl_penalty": "Halve or double η to keep that KL within 1.5 × of its target",
        "target_inner_step": "That target",
        "clip_outer": "If false, a penalty on the outer KL replaces ProMP's clip",
        "init_outer_kl_penalty": "As for η",
        "adaptive_outer_kl_penalty": "As for η",
        "target_outer_step": "As for η",
        "step_size": "The trust region's KL bound",
        "cg_iters": "Conjugate-gradient iterations",
        "cg_damping": "Added to the Hessian's diagonal",
        "backtrack_ratio": "The line search's factor",
        "max_backtracks": "Its trials",
    },
    "GAIL": {
        "expert": "A dataset or a run folder",
        "state_only": "Judge states, without their actions",
        "imitation_reward": "−log(1 − D), log D − log(1 − D), or log D",
        "absorbing": "Reward the state after a fall, so that surviving is not paid for",
        "gradient_penalty": "The weight of ‖∇ₓ logit‖²",
        "discriminator_sizes": "Layer widths",
        "discriminator_learning_rate": "For its Adam",
        "discriminator_minibatches": "Its Adam steps on each batch",
    },
    "VALOR": {
        "max_contexts": "Where the curriculum ends",
        "initial_contexts": "Where it starts",
        "curriculum_threshold": "The true context's mean probability at which it grows",
        "embedding_size": "Of a context's learned vector",
        "k": "The weight of the env's advantage",
        "decoder_size": "LSTM cells each way",
        "decoder_learning_rate": "For its Adam",
        "decoder_steps": "Its Adam steps on each batch",
    },
}
OFFLINE = {
    "Offline: the run": {
        "dataset": "The command's first argument. `resume` takes it if the file has moved",
        **{key: TRAINING["The run"][key] for key in ("env", "env_args", "seed")},
        "threads": "None is every core. Does not change the result",
        "max_path_length": "The time limit",
        "offline_algo": "The actor and critics",
        "models": "Another run's folder, whose stages are reused if they were trained alike",
        "eval_episodes": "Fresh episodes for each final score",
        "search_episodes": "Episodes for each setting in the search's first round",
    },
    "Offline: dynamics": {
        "ensemble_size": "Members",
        "num_elites": "Those with the least holdout error, which the planner uses",
        "model_sizes": "Layer widths",
        "model_learning_rate": "For Adam",
        "model_batch_size": "Rows for each member",
        "model_epochs": "At most",
        "patience": "Stop after this many epochs in which no member gains 1%",
        "holdout": "The share of episodes held out",
    },
    "Offline: actor and critics": {
        "actor_sizes": "Layer widths, for behaviour cloning too",
        "actor_learning_rate": "For Adam",
        "actor_steps": "Updates of actor and critics",
        "cloning_steps": "Updates of behaviour cloning",
        "batch_size": "Rows an update",
        "q_sizes": "The critics' layer widths",
        "q_learning_rate": "For their Adam",
        "target_rate": "How far the targets follow each update",
        "discount": "γ, for the planner too",
        "crr_weights": "min(exp(Â / T), 20), or 1 where Â > 0",
        "temperature": "T, in units of return",
        "advantage_samples": "Actions that CRR draws to estimate V",
        "vae_sizes": "Layer widths of PLAS's VAE",
        "vae_learning_rate": "For its Adam",
        "vae_steps": "Its updates",
        "vae_kl_weight": "In its loss",
        "max_latent": "The bound on PLAS's latent action",
        "latent_penalty": "The weight of its ‖z‖² / 2, in units of return",
    },
    "Offline: planner (each may be a list to search)": {
        "horizon": "Actions in a plan. The last is valued by Q",
        "kappa": "Plans are weighted by exp(κ · score)",
        "sigma": "The noise added to proposals, in the env's units",
        "beta": "The weight of the previous plan",
        "beta_pessimism": "The weight of the members' disagreement",
        "prior_type": "What proposes plans",
        "candidates": "Plans at each decision",
        "particles": "Rollouts of each plan in each member",
    },
}
INTRODUCTION = """# Config keys

<!-- Written by make_keys.py. -->

"Default" is the value with `algo=promp`, or else with the first algorithm that has the key. "One
task" is the value on an env without tasks, where it differs: with `algo=ppo`, or else with `trpo`.
[Configs](config.md) explains presets, files and limits.
"""
WITH_PROMP = {"steps_per_env": None, "inner_type": "likelihood_ratio"}  # fixed there, not keys
NO_DEFAULT = {"env": "", "expert": "", "dataset": "", "max_path_length": "the env's"}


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


def tables(groups, parameters, *columns):
    if differing := {key for group in groups.values() for key in group} ^ set(parameters):
        raise ValueError(f"the meanings and the code differ in {sorted(differing)}")
    for title, group in groups.items():
        rows = []
        for key, meaning in group.items():
            values = [column[key] for column in columns if key in column]
            values = values or [parameters[key].default]
            cells = [NO_DEFAULT[key]] if key in NO_DEFAULT else list(map(shown, values))
            first, last = cells[0], cells[-1]
            options = ", ".join(map(shown, choices(parameters[key].annotation)))
            text = meaning + f". One of {options}" * bool(options)
            rows.append([f"`{key}`", first, last * (last != first), text])
        rows = [["Key", "Default", "One task", "Meaning"], ["---"] * 4, *rows]
        if not any(row[2] for row in rows[2:]):
            rows = [[*row[:2], row[3]] for row in rows]
        yield f"\n## {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page():
    with tempfile.TemporaryDirectory() as folder:
        data, zeros = f"{folder}/data.npz", np.zeros((4, 2))
        flags = {"rewards": np.zeros(4), "terminals": np.ones(4)}
        np.savez(data, observations=zeros, next_observations=zeros, actions=zeros, **flags)
        family, one = {"env": "MetaPointGoalEnv"}, {"env": "FreePointEnv", "algo": "ppo"}
        others = [family | {"algo": name} for name in ("maml-trpo", "vpg-dice")]
        meta = defaults(experiment.Experiment, family, *others)
        single = defaults(experiment.Experiment, one, one | {"algo": "trpo"})
        source = {"env": "FreePointEnv", "dataset": data}
        offline = defaults(offline_experiment.OfflineExperiment, source)
    training = tables(TRAINING, experiment.all_keys(), meta | WITH_PROMP, single)
    return "".join(
        [INTRODUCTION, *training, *tables(OFFLINE, offline_experiment.all_keys(), offline)]
    )


if __name__ == "__main__":
    Path(__file__).with_name("keys.md").write_text(page(), "utf-8")

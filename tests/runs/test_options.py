"""Every config key counts."""

import functools
import json

import numpy as np
import pytest
from helpers import GAIL, ONE, PEARL, RL2, SAC, VALOR, VARIBAD, trained

from meta_rl.runs.experiment import all_keys

NORMALIZED = {"normalize_obs": True, "normalize_reward": True, "normalize_adv": False}
PENALTY = {"clip_outer": False}
ADAPTIVE = {"adaptive_inner_kl_penalty": True}
TRPO = {"algo": "maml-trpo"}
BACKTRACKING = TRPO | {"step_size": 50.0}

# key: (another value, the settings under which it must matter)
OPTIONS = {
    "adapt_layers": ("last", {}),
    "adapt_params": (["*bias"], {}),
    "network": ("networks:Skip", {}),
    "network_args": ({"width": 3}, {"network": "networks:Skip"}),
    "state_dependent_std": (True, {}),
    "adaptive_inner_kl_penalty": (True, {}),
    "adaptive_outer_kl_penalty": (False, PENALTY),
    "algo": ("dice", {}),
    "anneal_factor": (0.01, {}),
    "backtrack_ratio": (0.3, BACKTRACKING),
    "baseline": ("ZeroBaseline", {}),
    "bootstrap": (True, {}),
    "cg_damping": (1.0, TRPO),
    "cg_iters": (1, TRPO),
    "clip_eps": (1e-3, {}),
    "clip_outer": (False, {}),
    "discount": (0.5, {}),
    "entropy_bonus": (0.1, {}),
    "env": ("MetaPointEnv", {}),
    "env_args": ({"reward_type": "dense"}, {"env": "MetaPointEnvCorner"}),
    "wrappers": ([{"TimeLimit": {"max_episode_steps": 2}}], {}),
    "observe_task": (True, {}),
    "train_tasks": (3, {}),
    "exploration": (True, TRPO),
    "first_order": (True, {}),
    "gae_lambda": (0.5, {}),
    "hidden_nonlinearity": ("relu", {}),
    "hidden_sizes": ([3, 3], {}),
    "init_inner_kl_penalty": (5.0, {}),
    "init_outer_kl_penalty": (5.0, PENALTY),
    "init_std": (0.5, {}),
    "inner_lr": (0.3, {}),
    "inner_type": ("likelihood_ratio", TRPO),
    "learn_std": (False, {}),
    "learning_rate": (0.1, {}),
    "learning_rate_decay": (0.5, {}),
    "max_backtracks": (1, BACKTRACKING),
    "max_grad_norm": (1e-4, {}),
    "max_path_length": (4, {}),
    "max_steps": (1, {}),
    "meta_batch_size": (2, {}),
    "min_std": (2.0, {}),
    "n_itr": (1, {}),
    "normalization_scale": (1, {}),
    "normalize_adv": (False, {}),
    "normalize_obs": (True, {}),
    "normalize_reward": (True, {"normalize_adv": False}),
    "num_inner_grad_steps": (2, {}),
    "num_minibatches": (2, {}),
    "num_ppo_steps": (1, {}),
    "obs_alpha": (0.9, NORMALIZED | {"n_itr": 3}),
    "output_gain": (0.1, {}),
    "output_nonlinearity": ("tanh", {}),
    "physics": ("fast", {"env": "HopperRandParamsEnv"}),
    "positive_adv": (True, {}),
    "reg_coeff": (10.0, {}),
    "return_baseline": ("ZeroBaseline", {"algo": "vpg-dice"}),
    "reward_alpha": (0.9, NORMALIZED | {"n_itr": 3}),
    "rollouts_per_meta_task": (2, {}),
    "scale_reward": (3.0, {"normalize_adv": False}),
    "seed": (2, {}),
    "step_size": (0.1, TRPO),
    "target_inner_step": (1e-9, ADAPTIVE),
    "target_kl": (1e-9, {}),
    "target_outer_step": (1e-9, PENALTY),
    "task": ([1.0, 1.0], {}),
    "trainable_inner_step_size": (True, {}),
    "fisher_share": (0.5, TRPO),
    "context_size": (2, {}),
    "normalize_inner_gradient": (True, {}),
    "outer_critic": (True, {}),
    "outer_discount": (0.5, {"outer_critic": True}),
    "outer_gae_lambda": (0.5, {"outer_critic": True}),
    "randomize": ([{"field": "body_mass", "scale": [0.5, 2]}], {"env": "ReacherRandGoalEnv"}),
    "critic_sees_task": (False, {"outer_critic": True}),
    "steps_per_env": (4, ONE),
    "max_epochs": (1, ONE),
    "critic_sizes": ([3], ONE),
    "critic_learning_rate": (0.1, ONE),
    "critic_epochs": (2, ONE),
    "critic_minibatches": (1, ONE),
    "method": ("valor", {"algo": "ppo", "env": "FreePointEnv"}),
    "expert": (GAIL["expert"].replace("expert.npz", "novice.npz"), GAIL),
    "state_only": (True, GAIL),
    "imitation_reward": ("logit", GAIL),
    "absorbing": (False, GAIL | {"env": "helpers:FallingPoint"}),
    "discriminator_sizes": ([3], GAIL),
    "discriminator_learning_rate": (0.1, GAIL),
    "discriminator_minibatches": (1, GAIL),
    "gradient_penalty": (0, GAIL),
    "max_contexts": (3, VALOR),
    "embedding_size": (3, VALOR),
    "k": (1, VALOR),
    "initial_contexts": (3, VALOR),
    "curriculum_threshold": (0, VALOR),
    "decoder_size": (3, VALOR),
    "decoder_learning_rate": (0.1, VALOR),
    "decoder_steps": (1, VALOR),
    "trial_episodes": (2, RL2),
    "memory": ("networks:LSTM", RL2),
    "memory_args": ({"layers": 2}, RL2 | {"memory": "networks:LSTM"}),
    "memory_size": (3, RL2),
    "value_weight": (2, RL2),
    "belief_size": (3, VARIBAD),
    "belief_kl_weight": (5, VARIBAD),
    "decode": ("states", VARIBAD),
    "decoder_sizes": ([3], VARIBAD),
    "decoded_steps": (1, VARIBAD),
    "batch_size": (2, SAC),
    "q_sizes": ([3], SAC),
    "target_rate": (0.5, SAC),
    "updates_per_step": (0.1, SAC),
    "warmup_steps": (50, SAC),
    "init_temperature": (1, SAC),
    "learn_temperature": (False, SAC),
    "target_entropy": (5, SAC),
    "replay_size": (80, SAC),
    "encoder_sizes": ([3], PEARL),
    "encode_motion": (False, PEARL),
    "prior_episodes": (2, PEARL),
    "tasks_per_update": (2, PEARL),
    "context_steps": (2, PEARL),
    "context_episodes": (1, PEARL),
}
# These say how to run or what to write, and have tests of their own.
NOT_LEARNING = {"threads", "parallel", "envs_per_task", "num_shards", "update_pieces"}
NOT_LEARNING |= {"ray_workers", "ray_address", "worker_threads", "device"}
NOT_LEARNING |= {"label", "test_episodes", "eval_every", "eval_tasks"}
NOT_LEARNING |= {"adaptation_episodes", "test_path_length"}
NOT_LEARNING |= {"format_strs", "snapshot_mode", "snapshot_gap"}


@functools.cache
def parameters(keys):
    return trained(**json.loads(keys))[0]


def test_the_table_of_options_is_complete():
    assert set(all_keys()) == set(OPTIONS) | NOT_LEARNING


@pytest.mark.parametrize("key", OPTIONS)
def test_every_option_changes_the_result(key):
    value, context = OPTIONS[key]
    before, after = (parameters(json.dumps(keys)) for keys in (context, context | {key: value}))
    assert not np.array_equal(before, after[: len(before)])

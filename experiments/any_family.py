"""Presets that suit any family, given as `env=`: two gradient methods and two baselines."""

from meta_rl.experiments import Presets

PRESETS: Presets = {
    "promp": {
        "env": "HalfCheetahRandDirecEnv",
        "max_steps": 2_496_000,  # on the cheetah, the last whole iteration within 2.5M
        "meta_batch_size": 8,
        "rollouts_per_meta_task": 10,
        "hidden_nonlinearity": "relu",
        "trainable_inner_step_size": True,
        "outer_critic": True,
        "normalize_obs": True,
        "normalization_scale": 2.5,
        "init_std": 0.8,
        "output_gain": 0.03,
        # With a shorter view, many cheetahs settle for a lunge that leaves them on their backs.
        "lookahead": 1,
        "gae_lambda": 0.96,
        "critic_minibatches": 4,
        "num_ppo_steps": 6,
        "learning_rate": 2e-3,
        "final_rate_share": 0.33,
        "max_grad_norm": 1,
    },
    "cavia": {
        "base": "promp",
        "max_steps": 390_000,
        "rollouts_per_meta_task": 3,
        "test_episodes": 8,
        "context_size": 4,
        "conditioning": "multiply",
        "adapt_params": ["context"],
        "normalize_inner_gradient": True,
        "inner_lr": 1.1,
        "init_std": 0.75,
        "lookahead": 0.2,
        "gae_lambda": 0.92,
        "clip_eps": 0.19,
        "critic_epochs": 2,
        "critic_minibatches": 4,
        "critic_learning_rate": 4e-3,
        "learning_rate": 3.5e-3,
        "final_rate_share": 0.5,
    },
    # One policy for all tasks. Each episode has a task of its own.
    "blind": {
        "env": "HalfCheetahRandDirecEnv",
        "algo": "ppo",
        "max_steps": 4_000_000,
        # If a test is asked to fine-tune it, that is on as many episodes as ProMP adapts on.
        "test_episodes": 20,
        "inner_lr": 0.02,
    },
    "oracle": {"base": "blind", "observe_task": True, "conditioning": "multiply"},
}

# CAVIA with more samples and more computing for each step, for the harder bodies.
LARGER = {
    "base": "promp",
    "max_steps": 1_200_000,
    "rollouts_per_meta_task": 8,
    "context_size": 4,
    "adapt_params": ["context"],
    "normalize_inner_gradient": True,
    "inner_lr": 2,
    "hidden_sizes": [96, 96],
    "num_ppo_steps": 5,
    "critic_epochs": 4,
    "learning_rate": 3e-3,
    "final_rate_share": 0.57,
}
# The next few rewards tell the inner step which task this is, and the outer step looks far ahead.
TWO_VIEWS = LARGER | {
    "discount": 0.7,
    "gae_lambda": 1,
    "outer_discount": 0.97,
    "outer_gae_lambda": 0.9,
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

"""The hopper, with random mass, inertia, damping and friction."""

from meta_rl.experiments import Presets

PRESETS: Presets = {
    "hopper-params": {
        "env": "HopperRandParamsEnv",
        "max_steps": 1_500_000,
        "meta_batch_size": 8,
        "rollouts_per_meta_task": 20,
        "normalize_obs": True,
        "normalization_scale": 5,
        "num_minibatches": 2,
        "inner_lr": 0.05,
        "discount": 0.995,
        "gae_lambda": 0.97,
        "output_gain": 0.1,
        "trainable_inner_step_size": True,
        "final_rate_share": 0.46,
    },
    "hopper-params-best": {
        "base": "promp",
        "env": "HopperRandParamsEnv",
        "max_steps": 4_000_000,
        "hidden_nonlinearity": "tanh",
        "normalization_scale": 2,
        "inner_lr": 0.02,
        "final_rate_share": 0.25,
    },
    "paper/hopper-params": {
        "env": "HopperRandParamsEnv",
        "env_args": {"published_inertia": True},
        "inner_lr": 0.05,
        "num_ppo_steps": 3,
        "init_inner_kl_penalty": 1e-3,
        "adaptive_inner_kl_penalty": True,
    },
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

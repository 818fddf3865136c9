"""A point in the plane: seconds to train."""

from meta_rl.experiments import Presets

PRESETS: Presets = {
    "point": {
        "env": "MetaPointGoalEnv",
        "n_itr": 60,
        "meta_batch_size": 20,
        "rollouts_per_meta_task": 20,
        "max_path_length": 30,
        "hidden_sizes": [32, 32],
        "normalization_scale": 2,
        "inner_lr": 0.2,
        "learning_rate": 3e-3,
    },
    "point-pixels": {
        "env": "PointPixelsEnv",
        "network": "cnn",
        "n_itr": 60,
        "meta_batch_size": 10,
        "rollouts_per_meta_task": 20,
        "max_path_length": 30,
        "normalization_scale": 2,
        "inner_lr": 0.2,
        "learning_rate": 1e-3,
    },
    "navigation": {
        "env": "Navigation2DEnv",
        "n_itr": 96,
        "meta_batch_size": 10,
        "rollouts_per_meta_task": 20,
        "hidden_sizes": [32],
        "normalization_scale": 1,
        "normalize_obs": True,
        "output_gain": 0.3,
        # A learned spread shrinks until the first batch no longer shows how far away the goal is.
        "learn_std": False,
        "init_std": 0.6,
        "discount": 0.3,
        "inner_lr": 0.6,  # test with --inner-lr 0.6,0.1,0.04
        "num_ppo_steps": 3,
        "learning_rate": 0.01,
        "learning_rate_decay": 0.98,
    },
    "paper/point-corner": {"env": "MetaPointEnvCorner"},
    "paper/point-momentum": {
        "env": "MetaPointEnvMomentum",
        "max_path_length": 200,
        "num_inner_grad_steps": 3,
        "hidden_sizes": [128, 128],
    },
    # Finn et al. (2017)
    "paper/navigation": {
        "env": "Navigation2DEnv",
        "algo": "maml-trpo",
        "n_itr": 500,
        "meta_batch_size": 20,
        "hidden_sizes": [100, 100],
        "hidden_nonlinearity": "relu",
        "normalization_scale": 1,
        "inner_lr": 0.5,
    },
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

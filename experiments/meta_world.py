"""Meta-World. These need the extra `metaworld`.

They train on shorter episodes than the 500 steps that a test plays: the arm needs under 100.
"""

from meta_rl.experiments import Presets

MEMORY = {"algo": "rl2", "env": "MetaWorld", "num_minibatches": 5, "max_epochs": 3}
MEMORY |= {"discount": 0.98, "gae_lambda": 0.9}

PRESETS: Presets = {
    "ml1-reach": {
        "base": "cheetah-dir",
        "env": "MetaWorld",
        "env_args": {"benchmark": "ML1", "name": "reach-v3"},
        "max_steps": 2_000_000,
        "max_path_length": 250,  # a step that was learned on 100 misses on a test's 500
        "meta_batch_size": 10,
        "rollouts_per_meta_task": 4,
        "normalization_scale": 1,
        "learn_std": False,
        "final_rate_share": 0.37,
    },
    "ml1-push": {
        "algo": "identify",
        "env": "MetaWorld",
        "env_args": {"benchmark": "ML1", "name": "push-v3"},
        "max_steps": 1_000_000,
        "max_path_length": 200,
        "estimator_noise": 0.4,  # or it knows training's 50 goals by where the puck starts
    },
    "ml1-pick-place": {
        **MEMORY,
        "env_args": {"benchmark": "ML1", "name": "pick-place-v3"},
        "max_steps": 2_500_000,
        # With shorter trials or less noise, it does well on training's 50 goals alone.
        "max_path_length": 200,
        "min_std": 0.55,
        "meta_batch_size": 25,
        "final_rate_share": 0.29,
    },
    "ml10": {
        **MEMORY,
        "env_args": {"benchmark": "ML10"},
        "max_steps": 6_000_000,
        "max_path_length": 150,
        "meta_batch_size": 50,
        "hidden_sizes": [128, 128],
        "entropy_bonus": 0.005,
        "learning_rate": 1.5e-3,
        "final_rate_share": 0.3,
    },
    "ml45": {
        "base": "ml10",
        "env_args": {"benchmark": "ML45"},
        "max_steps": 20_000_000,
        "meta_batch_size": 90,
        "final_rate_share": 0.23,
    },
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

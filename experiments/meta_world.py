"""Meta-World. These need the extra `metaworld`."""

from meta_rl.experiments import Presets
from meta_rl.experiments.any_family import TWO_VIEWS

PRESETS: Presets = {
    "ml1-reach": {
        **TWO_VIEWS,
        "env": "MetaWorld",
        "env_args": {"benchmark": "ML1", "name": "reach-v3"},
        "max_steps": 1_000_000,
        "max_path_length": 100,
        "meta_batch_size": 10,
        "rollouts_per_meta_task": 10,
        "hidden_sizes": [64, 64],
        "normalization_scale": 1,
        "num_minibatches": 2,
        "discount": 0.97,
        "gae_lambda": 0.96,
        "learning_rate_decay": 0.97,
    },
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

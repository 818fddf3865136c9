"""Arms: learn how far to throw, or where to reach."""

from meta_rl.experiments import Presets
from meta_rl.experiments.any_family import HARDER

PRESETS: Presets = {
    "reacher-goal": {
        **HARDER,
        "env": "ReacherRandGoalEnv",
        "max_steps": 1_500_000,
        "meta_batch_size": 16,
        "rollouts_per_meta_task": 10,
        "num_minibatches": 2,
        "hidden_sizes": [64, 64],
        "normalization_scale": 5,
        "discount": 0.8,
        "gae_lambda": 0.96,
        "outer_discount": 0.95,
        "learning_rate_decay": 0.985,
    },
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

"""Bandits, with the settings of pytorch-maml-rl, and the same settings on random MDPs."""

from meta_rl.experiments import Presets

PRESETS: Presets = {
    "paper/bandit": {
        "env": "BernoulliBanditEnv",
        "algo": "maml-trpo",
        "n_itr": 500,
        "meta_batch_size": 20,
        "rollouts_per_meta_task": 10,
        "hidden_sizes": [32, 32],
        "hidden_nonlinearity": "relu",
        "discount": 0.95,
        "inner_lr": 0.5,
    },
    "tabular-mdp": {"base": "paper/bandit", "env": "TabularMDPEnv"},
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

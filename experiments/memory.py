"""Policies with memory. The first four suit any family, given as `env=`."""

from meta_rl.experiments import Presets

GRID = {
    "env": "GridworldEnv",
    "max_steps": 2_000_000,
    "trial_episodes": 4,
    "memory_size": 48,
    "discount": 0.95,
    "gae_lambda": 0.8,
    "entropy_bonus": 0.03,
    "learning_rate": 4e-3,
}

PRESETS: Presets = {
    # Their recipe comes with the name of the algorithm.
    "rl2": {"env": "HalfCheetahRandDirecEnv", "algo": "rl2"},
    "varibad": {"env": "HalfCheetahRandDirecEnv", "algo": "varibad"},
    "identify": {"env": "HalfCheetahRandMotorsEnv", "algo": "identify"},
    "rma": {"env": "HalfCheetahRandMotorsEnv", "algo": "rma"},
    "rl2-cheetah-vel": {
        "env": "HalfCheetahRandVelEnv",
        "algo": "rl2",
        "max_path_length": 200,
        "max_steps": 12_000_000,
        "meta_batch_size": 48,
        "discount": 0.97,
        "gae_lambda": 0.9,
        "value_weight": 4,
        "entropy_bonus": 0.003,
        "final_rate_share": 0.21,
    },
    "rl2-bandit": {
        "env": "BernoulliBanditEnv",
        "algo": "rl2",
        "max_steps": 1_500_000,
        "trial_episodes": 10,
        "meta_batch_size": 256,
        "memory_size": 32,
        "hidden_sizes": [32],
        "normalize_obs": False,
        "discount": 1,
        "gae_lambda": 0.5,
        "entropy_bonus": 0.01,
        "learning_rate": 6e-3,
        "final_rate_share": 0.1,
    },
    "rl2-bandit-100": {
        "base": "rl2-bandit",
        "max_steps": 12_000_000,
        "trial_episodes": 100,
        "meta_batch_size": 128,
        "memory_size": 40,
        "hidden_sizes": [48],
        "discount": 0.99,
        "value_weight": 5,  # it is the critic's error that teaches the memory to count
        "entropy_bonus": 0.03,
        "max_epochs": 1,
        "num_minibatches": 3,
        "learning_rate": 8e-3,
        "final_rate_share": 0.15,
    },
    "rl2-tabular": {
        "env": "TabularMDPEnv",
        "algo": "rl2",
        "trial_episodes": 10,
        "meta_batch_size": 128,
        "memory": "fast-weights",
        "memory_size": 16,
        "hidden_sizes": [32],
        "discount": 0,  # a hundred steps show something of the rewards, and little of the moves
        "value_weight": 0.2,
        "entropy_bonus": 0.01,
        "max_epochs": 1,
        "learning_rate": 0.01,
    },
    "rl2-grid": {
        **GRID,
        "algo": "rl2",
        "hidden_sizes": [48],
        "num_minibatches": 2,
        "final_rate_share": 0.21,
    },
    "varibad-grid": {
        **GRID,
        "algo": "varibad",
        "decode": "goals",  # or the action of staying would give the reward away
        "belief_size": 8,
        "belief_kl_weight": 0.03,
        "final_rate_share": 0.27,
    },
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

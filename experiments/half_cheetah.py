"""The cheetah: learn a direction, a speed, or a body."""

from meta_rl.experiments import Presets

PRESETS: Presets = {
    "cheetah-dir": {
        "env": "HalfCheetahRandDirecEnv",
        "max_steps": 4_000_000,
        "meta_batch_size": 8,
        "rollouts_per_meta_task": 20,
        "normalize_obs": True,
        "normalization_scale": 5,
        "num_minibatches": 2,
        "discount": 0.95,
        "gae_lambda": 0.9,
        "output_gain": 0.3,
        "trainable_inner_step_size": True,
        "final_rate_share": 0.42,
    },
    "cheetah-dir-best": {
        "base": "cheetah-dir",
        "max_steps": 5_984_000,  # the last whole iteration within 6M
        "final_rate_share": 0.39,
    },
    "cheetah-motors": {"env": "HalfCheetahRandMotorsEnv", "algo": "cavia-dynamics"},
    "cheetah-params": {"base": "hopper-params", "env": "HalfCheetahRandParamsEnv"},
    "paper/cheetah-dir": {"env": "HalfCheetahRandDirecEnv"},
    "paper/cheetah-vel": {"env": "HalfCheetahRandVelEnv", "max_path_length": 200, "n_itr": 501},
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

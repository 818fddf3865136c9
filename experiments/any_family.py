"""Presets that suit any family, given as `env=`: ProMP, and the two baselines to set beside it."""

from meta_rl.experiments import Presets

PRESETS: Presets = {
    "promp": {"base": "cheetah-dir"},
    # One policy for all tasks. Each episode has a task of its own.
    "blind": {
        "env": "HalfCheetahRandDirecEnv",
        "algo": "ppo",
        "max_steps": 4_000_000,
        "meta_batch_size": 64,
        "rollouts_per_meta_task": 1,
        "baseline": "MLPBaseline",
        "normalize_obs": True,
        "normalization_scale": 1,
        "init_std": 0.5,
        "output_gain": 0.01,
        "gae_lambda": 0.95,
        "bootstrap": True,
        "num_minibatches": 8,
        "critic_minibatches": 8,
        "learning_rate_decay": 0.996,
        # A test fine-tunes it on as many episodes as ProMP adapts on.
        "test_episodes": 20,
        "inner_lr": 0.02,
    },
    "oracle": {"base": "blind", "observe_task": True},
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

"""Methods that learn from a replay. `sac` suits any env, and `pearl` any family."""

from meta_rl.experiments import Presets

PRESETS: Presets = {
    # Their recipe comes with the name of the algorithm.
    "sac": {"env": "Pendulum-v1", "algo": "sac"},
    "pearl": {"env": "HalfCheetahRandVelEnv", "algo": "pearl"},
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

"""The swimmer: learn a speed."""

from meta_rl.experiments import Presets

PRESETS: Presets = {"swimmer-vel": {"base": "cheetah-dir", "env": "SwimmerRandVelEnv"}}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

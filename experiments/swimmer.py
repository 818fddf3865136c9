"""The swimmer: learn a speed. No paper has settings for it, so these are the common ones."""

from meta_rl.experiments import Presets

PRESETS: Presets = {"swimmer-vel": {"env": "SwimmerRandVelEnv"}}

if __name__ == "__main__":
    from meta_rl.app.cli import run_script

    run_script(PRESETS)

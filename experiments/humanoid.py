"""The humanoid: learn a direction."""

from meta_rl.experiments import Presets

PRESETS: Presets = {
    "paper/humanoid-dir": {"env": "HumanoidRandDirecEnv", "hidden_sizes": [128, 128]},
    "paper/humanoid-dir-2d": {"base": "paper/humanoid-dir", "env": "HumanoidRandDirec2DEnv"},
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

"""Unitree's Go1: walking with an unknown payload, and on through a motor failure."""

from typing import Any

from meta_rl.experiments import Presets

WALK: list[dict[str, Any]] = [
    {"field": "body_mass", "names": ["trunk"], "add": [0, 5]},
    {
        "field": "geom_friction",
        "names": ["*_foot"],
        "columns": [0],
        "scale": [0.5, 1.5],
        "together": True,
    },
    {"effect": "action_delay", "steps": [0, 1]},
    {"effect": "push", "speed": 0.5, "chance": 0.005},
    # Gravity's direction, the gyroscope, the joints' angles and their speeds.
    {"effect": "observation_noise", "std": 0.029, "columns": [0, 1, 2]},
    {"effect": "observation_noise", "std": 0.115, "columns": [3, 4, 5]},
    {"effect": "observation_noise", "std": 0.006, "columns": list(range(9, 21))},
    {"effect": "observation_noise", "std": 0.577, "columns": list(range(21, 33))},
]
FAULT = {"field": "actuator_gear", "choose": [0], "pick_one": 0.75, "at_step": [50, 300]}

PRESETS: Presets = {
    "go1-walk": {"env": "Go1Env", "randomize": WALK, "algo": "ppo", "max_steps": 3_000_000},
    "go1-faults": {
        "env": "Go1Env",
        "randomize": [*WALK, FAULT],
        "algo": "rl2",
        "sees_reward": False,
        "max_steps": 10_000_000,
    },
}

if __name__ == "__main__":
    from meta_rl.cli.commands import run_script

    run_script(PRESETS)

"""What one change to a run costs. The run takes turns with the usual one, an iteration each.

python benchmarks/costs.py network [PRESET]   # a user's module that equals the built-in MLP
python benchmarks/costs.py effect [PRESET]    # the sticking actions of the manual
python benchmarks/costs.py effects [PRESET]   # a delay, noise and pushes together
python benchmarks/costs.py identify           # against the oracle, on reversed motors
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import typer
from torch import nn

from meta_rl import Run
from meta_rl.runs import config

ROUNDS = 15
app = typer.Typer(add_completion=False)


class Same(nn.Sequential):
    def __init__(self, shape, outputs, sizes):
        widths, layers = (shape[0], *sizes), []
        for inputs, width in zip(widths, sizes, strict=False):
            layers += [nn.Linear(inputs, width), nn.Tanh()]
        super().__init__(*layers, nn.Linear(widths[-1], outputs))


def compare(title, preset, keys, other_preset=None, **shared):
    shared |= {"n_itr": ROUNDS + 1, "num_shards": 1}
    with tempfile.TemporaryDirectory() as folder:
        usual = Run.create(preset, shared, f"{folder}/usual").iterations()
        other = Run.create(other_preset or preset, shared | keys, f"{folder}/other").iterations()
        pairs = [(a["ItrTime"], b["ItrTime"]) for a, b in zip(usual, other, strict=True)]
    before, after = np.array(pairs[1:]).T
    print(f"{title}: {np.median(after / before):.2f} times the usual {np.median(before):.3f} s")


@app.command()
def network(preset: str = typer.Argument("cheetah-dir")):
    sizes = config.load(preset).values.get("hidden_sizes", [64, 64])
    compare("A module", preset, {"network": Same, "network_args": {"sizes": sizes}})


@app.command()
def effect(preset: str = typer.Argument("cavia")):
    page = (Path(__file__).parents[1] / "docs/how-to/effect.md").read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sticky.py").write_text(re.search("```python\n(.*?)```", page, re.S)[1])
        sys.path.append(folder)
        compare("Sticking actions", preset, {"wrappers": "sticky:Sticky"})


@app.command()
def effects(preset: str = typer.Argument("cavia")):
    entries = [
        {"effect": "action_delay", "steps": [0, 2]},
        {"effect": "observation_noise", "std": 0.05, "bias": 0.02},
        {"effect": "push", "speed": 0.5, "chance": 0.01},
    ]
    compare("A delay, noise and pushes", preset, {"randomize": entries}, threads=1)


@app.command()
def identify():
    """Both take 6,400 steps in an iteration."""
    for source in "task", "dynamics":
        keys = {"identify_from": source}
        compare(
            f"From the {source}",
            "oracle",
            keys,
            "identify",
            env="HalfCheetahRandMotorsEnv",
            threads=1,
        )


if __name__ == "__main__":
    app()

"""What a user's module costs against the built-in MLP: `python benchmarks/networks.py [PRESET]`.

The module is the same network, and the two runs take turns, an iteration each.
"""

import tempfile

import numpy as np
import typer
from torch import nn

from meta_rl import Run


class Same(nn.Sequential):
    def __init__(self, shape, outputs, sizes):
        widths, layers = (shape[0], *sizes), []
        for inputs, width in zip(widths, sizes, strict=False):
            layers += [nn.Linear(inputs, width), nn.Tanh()]
        super().__init__(*layers, nn.Linear(widths[-1], outputs))


def main(preset: str = typer.Argument("cheetah-dir"), rounds: int = 15):
    with tempfile.TemporaryDirectory() as folder:
        ours = Run.create(preset, {"n_itr": rounds + 1}, f"{folder}/mlp")
        sizes = {"sizes": ours.experiment.settings["hidden_sizes"]}
        keys = {"n_itr": rounds + 1, "network": Same, "network_args": sizes}
        theirs = Run.create(preset, keys, f"{folder}/module")
        pairs = list(zip(ours.iterations(), theirs.iterations(), strict=True))[1:]
    for key in ("ItrTime", "Time-Sampling", "Time-OuterStep"):
        mlp, module = np.array([[row[key] for row in pair] for pair in pairs]).T
        print(
            f"{key:<15} MLP {np.median(mlp):.3f} s  module {np.median(module):.3f} s  "
            f"ratio {np.median(module / mlp):.2f}"
        )


if __name__ == "__main__":
    typer.run(main)

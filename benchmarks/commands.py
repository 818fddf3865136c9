"""The wall time of whole commands, start-up included. Those that are compared take turns.

python benchmarks/commands.py jobs                # four one-core runs, one or two at a time
python benchmarks/commands.py demo CHECKOUT OUT   # `train cavia` here, and in another checkout
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

from meta_rl import Run

ROOT = Path(__file__).parents[1]
app = typer.Typer(add_completion=False)


def seconds(*words, code=ROOT):
    began = time.perf_counter()
    command = [sys.executable, "-m", "meta_rl", *map(str, words)]
    subprocess.run(command, cwd=code, check=True, capture_output=True)
    return time.perf_counter() - began


@app.command()
def jobs(preset: str = "point", repeats: int = 3):
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as out:
            sweep = "sweep", preset, "seed=1,2,3,4", "threads=1", "--jobs"
            one, two = (seconds(*sweep, n, "--out", Path(out, str(n))) for n in (1, 2))
            weights = [
                [Run.open(run).trainer.policy.params.tolist() for run in sorted(folder.glob("*/"))]
                for folder in Path(out).iterdir()
            ]
        print(f"{one:.1f} s, {two:.1f} s: {one / two:.2f}. The same: {weights[0] == weights[1]}")


@app.command()
def demo(checkout: Path, out: Path, seeds: str = "13,14,15,16,17,18"):
    """The runs of this checkout are kept in `out`, to be tested."""
    for seed in seeds.split(","):
        with tempfile.TemporaryDirectory() as other:
            then = seconds("train", "cavia", f"seed={seed}", "--out", other, code=checkout)
        now = seconds("train", "cavia", f"seed={seed}", "--out", out.resolve() / f"seed={seed}")
        print(f"seed {seed}: {now:.1f} s here, {then:.1f} s there: {now / then:.2f}", flush=True)


if __name__ == "__main__":
    app()

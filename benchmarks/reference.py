"""The curves behind docs/results.md, and the runs behind the recipe in docs/performance.md.

python benchmarks/reference.py store RUN NAME   # a tested run -> data/reference/NAME/
python benchmarks/reference.py report           # the table's figures, and docs/curves.png
"""

import json
from pathlib import Path

import numpy as np
import typer
from matplotlib.figure import Figure

from meta_rl.support import figures
from meta_rl.support.formats import read_csv, write_csv
from meta_rl.support.stats import bootstrap_interval

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "data" / "reference"
CURVE = ("Itr", "n_timesteps", "Step_0-AverageReturn", "Step_1-AverageReturn")
TEST = ("task", "step", "return", "length", "wrong_task_return", "Distance", "ForwardProgress")
# Return after adaptation at 10M steps, read off Figure 2 of Rothfuss et al. (2018).
PAPER = {
    "paper-cheetah-dir": 190,
    "paper-cheetah-dir-maml-trpo": 147,
    "paper-ant-dir": 129,
    "paper-hopper-params": 209,
    "paper-walker-dir": 184,
    "paper-walker-params": 195,
    "paper-humanoid-dir": 442,
}
app = typer.Typer(add_completion=False)


@app.command()
def store(run: Path, name: str, test: str = "test"):
    seed = json.loads((run / "params.json").read_text())["seed"]
    (REFERENCE / name).mkdir(parents=True, exist_ok=True)
    sources = {
        "curve": (run / "progress.csv", CURVE),
        "test": (run / test / "adaptation.csv", TEST),
    }
    for kind, (source, keys) in sources.items():
        rows = [
            {key: round(json.loads(row[key]), 3) for key in keys if row.get(key)}
            for row in read_csv(source)
        ]
        write_csv(REFERENCE / name / f"{kind}-{seed}.csv", rows)


def columns(path):
    rows = read_csv(path)
    return {key: np.array([float(row[key] or "nan") for row in rows]) for key in rows[0]}


def describe(curve, test):
    tasks = int(test["task"].max()) + 1
    table = {key: values.reshape(tasks, -1) for key, values in test.items()}  # [tasks, steps]
    gain = table["return"][:, 1] - table["return"][:, 0]
    cells = [
        f"{curve['n_timesteps'][-1] / 1e6:.1f}M, {len(curve['Itr'])}",
        " → ".join(f"{value:.1f}" for value in table["return"].mean(0)),
        "{:.1f} [{:.1f}, {:.1f}]".format(gain.mean(), *bootstrap_interval(gain)),
    ]
    if "wrong_task_return" in table:
        lead = table["return"][:, 1] - table["wrong_task_return"][:, 1]
        cells += [
            "own - wrong {:.1f} [{:.1f}, {:.1f}]".format(lead.mean(), *bootstrap_interval(lead))
        ]
    return cells + [f"{key} {table[key][:, 1].mean():.2f}" for key in TEST[3:] if key in table]


@app.command()
def report():
    folders = sorted(path for path in REFERENCE.iterdir() if path.is_dir())
    figure = Figure(figsize=(11, 2.4 * -(-len(folders) // 4)), layout="constrained")
    for index, folder in enumerate(folders):
        axes = figure.add_subplot(-(-len(folders) // 4), 4, index + 1)
        axes.set_title(folder.name, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        for path in sorted(folder.rglob("curve-*.csv")):
            curve, test = columns(path), columns(path.with_name(path.name.replace("curve", "test")))
            print(path.relative_to(REFERENCE), *describe(curve, test), sep=" | ")
            if path.parent != folder:  # a variant of the preset
                continue
            steps = curve["n_timesteps"] / 1e6
            (before,) = axes.plot(steps, curve[CURVE[2]], color="0.7", linewidth=0.8)
            (after,) = axes.plot(steps, curve[CURVE[3]], color="C0", linewidth=1)
        if folder.name in PAPER:
            (paper,) = axes.plot(10, PAPER[folder.name], "D", color="C3")
    labels = ["before adaptation", "after one step", "the ProMP paper, after one step"]
    figure.legend(
        [before, after, paper], labels, loc="outside upper center", ncols=3, frameon=False
    )
    figure.supxlabel("Million env steps")
    figure.supylabel("Return on the training batch")
    figures.save(figure, ROOT / "docs" / "curves.png")


if __name__ == "__main__":
    app()

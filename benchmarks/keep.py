"""Keeps what `meta-rl plot` reads of a tested run, small enough for the repository.

python benchmarks/keep.py RUN FOLDER [--label TEXT]
"""

import json
import shutil
from pathlib import Path

import numpy as np
import typer

from meta_rl.util.formats import number, read_csv, write_csv

POINTS = 100
TEST = ("task", "step", "varied", "return", "success", "final_success", "speed_error", "fell")


def rounded(value):
    return "" if np.isnan(value) else float(f"{value:.7g}")


def mean(values):
    """Of the iterations in which an episode ended."""
    return np.nanmean(values) if np.isfinite(values).any() else np.nan


def keep(run: Path, folder: Path, label: str = ""):
    """Each row of the curve is the mean of some iterations, at the counts of their last."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = json.loads((run / "params.json").read_text()) | ({"label": label} if label else {})
    (folder / "params.json").write_text(json.dumps(settings, indent=2) + "\n")
    rows = read_csv(run / "progress.csv")
    scores = [key for key in rows[-1] if key.endswith(("-AverageReturn", "-success"))]
    curve = [
        {key: rounded(number(part[-1][key])) for key in ("Itr", "n_timesteps", "Time")}
        | {key: rounded(mean([number(row[key]) for row in part])) for key in scores}
        for part in np.array_split(rows, min(POINTS, len(rows)))
    ]
    write_csv(folder / "progress.csv", curve)
    for test in (path.parent for path in run.glob("test*/adaptation.csv")):
        (folder / test.name).mkdir(exist_ok=True)
        table = [
            {k: rounded(number(v)) for k, v in row.items() if k.removeprefix("wrong_task_") in TEST}
            | {key: int(row[key]) for key in TEST[:2]}
            for row in read_csv(test / "adaptation.csv")
        ]
        write_csv(folder / test.name / "adaptation.csv", table)
        noted = json.loads((test / "settings.json").read_text())
        noted = {key: value for key, value in noted.items() if key not in ("config", "files")}
        (folder / test.name / "settings.json").write_text(json.dumps(noted) + "\n")
        if (test / "by_name.csv").exists():
            shutil.copy(test / "by_name.csv", folder / test.name)


def keep_offline(run: Path, folder: Path):
    """The episodes that each player of an offline run has played."""
    folder.mkdir(parents=True)
    results = json.loads((run / "results.json").read_text())
    kept = ["dataset_return", "cloning_returns", "actor_returns", "planner_returns"]
    (folder / "results.json").write_text(json.dumps({key: results[key] for key in kept}) + "\n")


if __name__ == "__main__":
    typer.run(keep)

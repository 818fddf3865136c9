"""The tables of results, from the runs that `benchmarks/results.py` has stored in `data`."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from docs.tools.markdown import table
from meta_rl.util.formats import number, read_csv
from meta_rl.util.stats import t_interval

DATA = Path(__file__).parents[2] / "data"
SEEDS = 3  # a cell with fewer is left empty
FAMILIES = {
    "direction": "Direction",
    "speed": "Speed",
    "motors": "Motors",
    "throw": "Throw",
    "go1": "Go1",
}
METHODS = {
    "blind": "Blind",
    "promp": "ProMP",
    "cavia": "CAVIA",
    "rl2": "RL²",
    "varibad": "VariBAD",
    "pearl": "PEARL",
    "identify": "`identify`",
    "oracle": "Oracle",
}


class Stored(NamedTuple):
    settings: dict
    steps: float
    minutes: float
    test: dict  # each column of adaptation.csv as its means over tasks, [rounds + 1]

    @classmethod
    def read(cls, folder):
        last, rows = read_csv(folder / "progress.csv")[-1], read_csv(folder / "test/adaptation.csv")
        shape = len({row["task"] for row in rows}), -1
        test = {k: np.reshape([number(row[k]) for row in rows], shape).mean(0) for k in rows[0]}
        settings = json.loads((folder / "params.json").read_text())
        return cls(settings, number(last["n_timesteps"]), number(last["Time"]) / 60, test)

    def score(self, column="return"):
        """After adapting. A memory that lasts one episode is scored in that one."""
        return self.test[column][0 if self.settings.get("trial_episodes") == 1 else -1]

    def wrong(self):
        return self.test.get("wrong_task_return", [np.nan])[-1]


@functools.cache
def stored(name):
    """The runs in the folders `name-SEED`."""
    runs = [Stored.read(folder) for folder in sorted(DATA.glob(f"results/{name}-[0-9]*"))]
    return runs if len(runs) >= SEEDS else []


def shown(value, digits=0):
    return "" if np.isnan(value) else f"{round(value, digits) + 0:,.{digits}f}".replace("-", "−")


def millions(runs):
    return f"{np.mean([run.steps for run in runs]) / 1e6:.1f}M"


def minutes(runs):
    return shown(np.mean([run.minutes for run in runs]), 1)


def digits_for(scores):
    return int(np.abs(scores).max() < 80)


def with_interval(scores, bold=False):
    digits = digits_for(scores)
    mean, (low, high) = shown(np.mean(scores), digits), t_interval(np.array(scores))
    return f"{f'**{mean}**' if bold else mean} [{shown(low, digits)}, {shown(high, digits)}]"


def each(scores):
    return "; ".join(shown(score, digits_for(scores)) for score in scores)


def grid(cell):
    """A row for each method, and a column for each family."""
    cells = [
        [cell(family, method) if stored(f"{family}/{method}") else "" for family in FAMILIES]
        for method in METHODS
    ]
    rows = [[label, *row] for label, row in zip(METHODS.values(), cells, strict=True) if any(row)]
    return table(["Method", *FAMILIES.values()], rows)


def scores_of(family, method):
    return [run.score() for run in stored(f"{family}/{method}")]


def benchmark_cell(family, method):
    runs, scores = stored(f"{family}/{method}"), scores_of(family, method)
    rivals = [scores_of(family, other) for other in METHODS if other != "oracle"]
    lines = [with_interval(scores, bold=scores == max(filter(None, rivals), key=np.mean))]
    if wrong := shown(np.mean([run.wrong() for run in runs]), digits_for(scores)):
        lines.append(f"wrong: {wrong}")
    fewer = f", {millions(runs)} steps" if method == "pearl" else ""
    return "<br>".join([*lines, f"{minutes(runs)} min{fewer}"])


PRESETS = [  # a label, the name of its runs and a published figure
    ("identify conditioning=concatenate", "motors/concatenate", ""),
    ("rma", "motors/rma", ""),
    ("cheetah-motors", "motors/dynamics-step", ""),
    ("cavia", "presets/cavia", "ProMP's paper: 312 at 120M steps"),
    ("navigation", "presets/navigation", "MAML's paper: −11.7"),
    ("point", "presets/point", ""),
]


def other_presets():
    lines = []
    for label, name, published in PRESETS:
        if not (runs := stored(name)):
            continue
        scores, wrong = np.transpose([(run.score(), run.wrong()) for run in runs])
        cells = with_interval(scores), shown(wrong.mean(), digits_for(scores)), each(scores)
        lines.append([f"`{label}`", millions(runs), minutes(runs), *cells, published])
    return table(["Run", "Steps", "Minutes", "Return", "Wrong task", "Seeds", "Published"], lines)


def go1():
    rows = []
    for method, label in METHODS.items():
        if runs := stored(f"go1/{method}"):
            falls = [100 * run.score("fell") for run in runs]
            error = np.mean([run.score("speed_error") for run in runs])
            rows.append([label, each(falls), shown(error, 2)])
    return table(["Method", "Falls, %", "Speed error, m/s"], rows)


def offline():
    rows = []
    for dataset in "halfcheetah-medium", "halfcheetah-mixed", "hopper-medium", "hopper-mixed":
        files = sorted(DATA.glob(f"results/loop/{dataset}-*/results.json"))
        runs = [json.loads(file.read_text()) for file in files]
        players = "cloning_returns", "actor_returns", "planner_returns"
        cells = [each([np.mean(run[player]) for run in runs]) for player in players]
        rows.append([dataset, shown(runs[0]["dataset_return"]), *cells])
    return table(["Dataset", "Its return", "Cloning", "CRR", "Planner"], rows)


TABLES = {
    "benchmark": functools.partial(grid, benchmark_cell),
    "seeds": functools.partial(grid, lambda *cell: each(scores_of(*cell))),
    "other-presets": other_presets,
    "go1": go1,
    "offline": offline,
}

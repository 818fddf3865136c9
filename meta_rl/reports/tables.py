"""The table of `meta-rl report`, as Markdown, LaTeX or CSV."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from meta_rl.util.digits import shown
from meta_rl.util.errors import unknown
from meta_rl.util.formats import as_text

HEADINGS = {
    "steps": "Steps",
    "earlier_steps": "Earlier steps",
    "minutes": "Minutes",
    "before": "Before",
    "after": "After",
    "wrong_task": "Wrong task",
    "own_minus_wrong": "Own - wrong",
    "success": "Success",
    "trial": "Whole trial",
    "success_before": "Success before",
    "wrong_task_success": "Success, wrong task",
    "final_success": "Success at the end",
    "diverged": "Diverged",
}
COSTS = "steps", "earlier_steps", "minutes", "diverged"  # these get no interval
# A condition that is not here is a config key, and is headed by its name.
CONDITIONS = {
    "env": "Env",
    "physics": "Physics",
    "max_path_length": "Time limit",
    "tasks": "Tasks",
    "task_set": "Set of tasks",
    "test_episodes": "Episodes scored",
    "rounds": "Rounds",
    "adaptation_episodes": "Episodes a round",
    "test_keys": "Test's keys",
    "trained": "Trained",
}


def caption(table: pd.DataFrame, column: str, iqm: bool, keys: Mapping[str, Any]) -> str:
    """One line, so that it stays a comment in LaTeX. `keys` are those that the tests had."""
    sentences = [] if column == "return" else [f"The score is {column}."]
    if (table["seeds"] > 1).any():
        middle, kind = ("interquartile mean", "Yuen's t") if iqm else ("mean", "Student's t")
        sentences.append(f"Each cell is the {middle} over seeds, with its 95% {kind} interval.")
    if (table["seeds"] == 1).any():
        sentences.append("A row from one seed has no interval.")
    if "rounds" in table and (table["rounds"] == "0").any():
        sentences.append("A row with no rounds of adaptation has one score, Before and After.")
    if table.loc[table["wrong_task"].notna(), "group"].nunique() > 1:
        sentences.append("A lead over the wrong task shows adaptation, but does not rank methods.")
    if (table["diverged"] > 0).any():
        sentences.append(
            "Diverged is the share of the scored episodes whose physics blew up. They lose their "
            "gains, and are charged for the steps that they miss."
        )
    if keys:
        sentences.append(f"The tests had {', '.join(f'{k}={v}' for k, v in keys.items())}.")
    return " ".join(" ".join(sentences).split())


def _shown(row: Mapping[Any, Any], key: str) -> str:
    if math.isnan(value := row[key]):
        return ""
    if key in ("steps", "earlier_steps"):
        return f"{value / 1e6:.1f}M" if value >= 1e6 else f"{value:,.0f}"
    if key == "minutes":
        return f"{value:.1f}"
    if key == "diverged":
        return f"{100 * value:.3g}%"
    ends = row[f"{key}_low"], row[f"{key}_high"]
    return shown(value, 1, None if math.isnan(ends[0]) else ends)


def _lines(table: pd.DataFrame, escaped: Callable[[str], str], minus: str = "-") -> list[list[str]]:
    """The heading and the rows as text, without the columns that no row has."""
    keys = [key for key in HEADINGS if table[key].notna().any()]
    keys = [key for key in keys if key not in COSTS or (table[key] > 0).any()]
    conditions = list(table.columns[list(table.columns).index("diverged") + 1 :])
    varied = [escaped(table.attrs["varied"])] if "varied" in table else []
    headings = [HEADINGS[key].replace("-", minus) for key in keys]
    headings += [escaped(CONDITIONS.get(key, key)) for key in conditions]
    lines = [["Group", *varied, "Seeds", *headings]]
    for row in table.to_dict("records"):
        name, *texts = (escaped(" ".join(row[key].split())) for key in ("group", *conditions))
        figures = [*(f"{row['varied']:g}" for _ in varied), str(row["seeds"])]
        figures += [_shown(row, key).replace("%", escaped("%")) for key in keys]
        lines.append([name, *(figure.replace("-", minus) for figure in figures), *texts])
    return lines


def markdown(table: pd.DataFrame) -> str:
    # An underscore within a word means nothing to Markdown, and keys are full of them.
    special = r"[\\`*|<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_])"
    escaped = functools.partial(re.sub, special, r"\\\g<0>")
    heading, *body = _lines(table, escaped)
    lines = [heading, ["---"] * len(heading), *body]
    note = escaped(table.attrs["caption"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{note}\n"


_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[*"}  # after a line break, these would be its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def latex(table: pd.DataFrame) -> str:
    """A `tabular` that needs no package."""
    heading, *body = (
        " & ".join(line) + r" \\"
        for line in _lines(table, lambda text: text.translate(_LATEX), minus="$-$")
    )
    begin = rf"\begin{{tabular}}{{l{'r' * heading.count(' & ')}}}"
    note = table.attrs["caption"]
    lines = [f"% {note}", begin, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def csv(table: pd.DataFrame) -> str:
    """In full precision, with each interval as the columns `…_low` and `…_high`."""
    return table.map(as_text).to_csv(index=False, lineterminator="\n")


FORMATS: Mapping[str, Callable[[pd.DataFrame], str]] = {
    "markdown": markdown,
    "latex": latex,
    "csv": csv,
}
SUFFIXES = {".tex": "latex", ".csv": "csv"}


def chosen_format(name: str | None, out: Path | None) -> str:
    name = name or SUFFIXES.get(out.suffix.lower() if out else "", "markdown")
    if name not in FORMATS:
        raise unknown("format", name, FORMATS)
    return name

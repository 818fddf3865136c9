"""Finding runs, reading their logs, and grouping those that differ only in their seed."""

import json
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from meta_rl.runs import catalog, config, edits
from meta_rl.runs.config import LENGTH_KEYS
from meta_rl.runs.migrations import AS_BEFORE, migrated
from meta_rl.runs.results import Results, stored_settings
from meta_rl.util.errors import UserError
from meta_rl.util.formats import csv_rows, number
from meta_rl.util.keys import Role, Values

# What says how a run was carried out, not what it learns.
IGNORED = {*catalog.having(Role.RESUME, Role.OUTPUT)} - LENGTH_KEYS
IGNORED |= {"folder", "init_folder", "exp_name"}
# What makes the problem, whatever the method. Returns do not compare if one of these differs.
PROBLEM_KEYS = *catalog.having(Role.ENV), "task", "max_path_length"
MINUTES = "Time, in minutes"  # a column that is worked out when a log is read
Curve = tuple[np.ndarray, np.ndarray]
Folders = str | Path | Iterable[str | Path]


def as_paths(folders: Folders) -> list[Path]:
    if not (paths := [folders] if isinstance(folders, str | Path) else list(folders)):
        raise UserError("name at least one folder")
    return [Path(path) for path in paths]


def read_columns(path: Path, names: Collection[str]) -> dict[str, np.ndarray]:
    """Only those columns, so that a long log takes little memory. NaN stands for no number."""
    columns = {name: array("d") for name in names}
    for row in csv_rows(path):
        if None not in row.values():  # a run in progress may be in the middle of a row
            for name, values in columns.items():
                values.append(number(row.get(name)))
    return {name: np.array(values) for name, values in columns.items()}


@dataclass
class RunLog:
    """A run's settings, and those columns of its log that have been asked for."""

    path: Path
    settings: Values
    names: list[str]
    columns: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "RunLog":
        folder, params = path.parent, path.with_name("params.json")
        values = config.read_file(params) if params.is_file() else {"path": str(folder)}
        if params.is_file() and (folder / "versions.json").is_file():  # and not a script's
            values = migrated(values)[0]
        if noted := edits.read_record(folder):  # an edit counts once training has followed it
            values = noted["settings"] | {"label": values.get("label")}
        settings = {key: config.plain(value) for key, value in values.items()}
        settings |= {key: None for key, value in AS_BEFORE.items() if settings.get(key) == value}
        if settings.get("init_from"):  # seeds may each start from their own seed of a sweep
            settings["init_folder"] = settings["init_from"]
            settings["init_from"] = re.sub(r"\bseed=\d+", "seed=*", settings["init_from"])
        settings.setdefault("seed", str(path))
        try:
            first = next(csv_rows(path), {}) if path.is_file() else {}
        except UserError:
            raise UserError(
                f"{path} is not a CSV file; the plot's own name follows --out"
            ) from None
        names = [name for name in first if name] + ([MINUTES] if "Time" in first else [])
        return cls(path, settings | {"folder": str(path.parent)}, names)

    @property
    def folder(self) -> Path:
        return self.path.parent

    def column_names(self, name: str) -> list[str]:
        """That column, or else its columns from before adaptation to after it."""
        pattern = re.compile(r"(Step_\d+-|train-)" + re.escape(name))
        found = [name] if name in self.names else filter(pattern.fullmatch, self.names)
        return sorted(found, key=lambda key: (len(key), key))

    def load(self, names: Collection[str]) -> None:
        self.columns = read_columns(self.path, {*names, "Itr", "Time"} & set(self.names))
        if "Time" in self.columns:
            self.columns[MINUTES] = self.columns["Time"] / 60

    def curve(self, x: str, y: str) -> Curve | None:
        return finite_curve(self.columns.get(x), self.columns.get(y))

    def varied(self) -> set[str]:
        """The entries that any of its tests has varied."""
        kept = map(stored_settings, self.folder.glob("test*/"))
        return {name for settings in kept for name in settings.get("vary") or ()}

    def test(self, vary: str = "") -> Results | None:
        """The latest test, or the latest that varied that entry, unless it has trained since."""
        kept = sorted(self.folder.glob("test-[0-9]*"), key=lambda path: -number(path.name[5:]))
        folders = [self.folder / "test", *(kept if vary else ())]
        folders = [f for f in folders if not vary or vary in (stored_settings(f).get("vary") or ())]
        if not (folders and (folders[0] / "adaptation.csv").is_file()):
            return None
        results = Results.read(folders[0], with_tasks=True)
        if not results.settings:  # of the first release, which wrote no trained.json either
            return None if (self.folder / "trained.json").exists() else results
        done = np.nanmax(self.columns.get("Itr", [0]), initial=0) + 1
        return results if done <= results.settings["trained_iterations"] else None


def finite_curve(x: np.ndarray | None, y: np.ndarray | None) -> Curve | None:
    if x is None or y is None or not (known := np.isfinite(x) & np.isfinite(y)).any():
        return None
    return x[known], y[known]


def find_logs(places: Sequence[Path], marker: str = "progress.csv") -> list[RunLog]:
    """One for each folder under `places` that holds the file `marker`, except offline runs."""
    paths: dict[Path, Path] = {}
    for place in places:
        if not (found := [place] if place.is_file() else sorted(place.rglob(marker))):
            raise UserError(f"there is no {marker} in {place}")
        found = found if place.is_file() else [path.with_name("progress.csv") for path in found]
        paths |= {path.resolve(): path for path in found}
    return [log for log in map(RunLog.read, paths.values()) if "offline_algo" not in log.settings]


def grouped(
    logs: Sequence[RunLog],
    ignored: Collection[str] = IGNORED | LENGTH_KEYS,
    shown: Collection[str] = (),
) -> dict[str, list[RunLog]]:
    """By a name with the fewest keys that tell the groups apart, and any of `shown` that differ."""
    first = ["label", "algo", "method", "env"]
    keys = sorted({key for log in logs for key in log.settings} - {"seed", *first})
    keys = first + sorted(keys, key=lambda key: (key in ignored, key == "folder"))

    def groups(by: list[str]) -> dict[str, list[RunLog]]:
        found = defaultdict(list)
        for log in logs:  # a key that is off equals one that an older run lacks
            values = [None if (v := log.settings.get(key)) is False else v for key in by]
            found[json.dumps(values)].append(log)
        return found

    chosen = ["label"] if any(log.settings.get("label") for log in logs) else []
    for key in keys:
        seed = ["seed"] if key in ignored else []  # these only part runs that share their seed
        if len(groups([*chosen, *seed, key])) > len(groups([*chosen, *seed])):
            chosen.append(key)
    named: dict[str, list[RunLog]] = {}
    for members in groups(chosen).values():
        settings = members[0].settings
        # A label needs only the keys that differ among the runs that share it.
        alike = [log.settings for log in logs if log.settings.get("label") == settings.get("label")]
        needed = [
            k for k in chosen if k == "label" or any(s.get(k) != settings.get(k) for s in alike)
        ]
        needed += [key for key in shown if key not in needed and len(groups([key])) > 1]
        words = [
            str(value) if key in ("label", "algo", "path") else f"{key}={value}"
            for key in needed
            if (value := settings.get(key)) is not None
        ]
        name = ", ".join(words) or str(settings.get("algo", "run"))
        named[f"{name} ({members[0].folder})" if name in named else name] = members
    return named


def renamed(names: Collection[str], labels: Sequence[str]) -> dict[str, str]:
    """The user's text for each group's name: in order, or each as `NAME=TEXT`."""
    labels = [labels] if isinstance(labels, str) else labels
    texts, longest_first = {}, sorted(names, key=len, reverse=True)
    for label in labels:
        if name := next((name for name in longest_first if label.startswith(f"{name}=")), None):
            texts[name] = label.removeprefix(f"{name}=")
    if len(texts) == len(labels):
        return {name: texts.get(name, name) for name in names}
    if len(labels) != len(names):
        raise UserError(
            f"give a --label for each group in order, or as NAME=TEXT. They are: {'; '.join(names)}"
        )
    return dict(zip(names, labels, strict=True))

"""A grid of runs, a folder each."""

import contextlib
import hashlib
import itertools
import json
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from meta_rl.app import config, folders, launchers
from meta_rl.app.config import LENGTH_KEYS, Values
from meta_rl.app.experiment import Experiment
from meta_rl.app.runs import RESUME_KEYS, Run, find_expert
from meta_rl.cluster.files import users_files
from meta_rl.core import checkpoint
from meta_rl.core.errors import UserError
from meta_rl.core.formats import Row, read_log, write_csv

MAX_RUNS = 10_000


def folder_name(keys: Values) -> str:
    """Safe as one part of a path, whatever the values hold."""
    name = ",".join(f"{key}={_text(value)}" for key, value in keys.items())
    name = quote(name, safe="=,+")
    digest = hashlib.sha256(name.encode()).hexdigest()[:10]
    return name if len(name) < 200 else f"{name[:180]}-{digest}"


def _text(value: Any) -> str:
    return "+".join(map(_text, value)) if isinstance(value, list) else str(value)


class Sweep:
    """Checks every run before any starts. A key goes only to the runs that have a use for it."""

    def __init__(
        self, source: str | Path, choices: Mapping[str, Sequence[Any]], out: str | Path
    ) -> None:
        if not 0 < (count := math.prod(map(len, choices.values()))) <= MAX_RUNS:
            raise UserError(f"a sweep has from 1 to {MAX_RUNS:,} runs, not {count:,}")
        for key, values in choices.items():
            if len(set(map(repr, values))) < len(values):
                raise UserError(f"{key} has a choice twice; a list takes brackets, as in [64,64]")
        self.source, self.choices, self.out = source, choices, Path(out)
        self.runs: dict[str, Values] = {}  # each folder's name, and its keys
        self.unfinished: dict[str, Values] = {}  # and the keys to resume it with
        self.notices: list[str] = []
        self.models: set[Any] = set()
        self.threads: int | None = None
        for values in itertools.product(*choices.values()):
            keys = dict(zip(choices, values, strict=True))
            try:
                self._add(keys)
            except UserError as error:
                varied = " ".join(f"{k}={v}" for k, v in keys.items() if len(choices[k]) > 1)
                raise UserError(f"{varied}: {error}" if varied else str(error)) from None
        if idle := [key for key in choices if not any(key in keys for keys in self.runs.values())]:
            raise UserError(f"{', '.join(idle)} applies to none of these runs")

    def _experiment(self, keys: Values) -> Experiment:
        given = config.load(self.source, keys)
        given.typed.clear()
        return Experiment(given, find_expert)

    def _add(self, keys: Values) -> None:
        experiment = self._experiment(keys)
        experiment.check_extras()
        settings = json.loads(experiment.to_json())
        if settings["ray_workers"]:
            raise UserError("a sweep spreads whole runs: leave ray_workers out, and use --ray")
        keys = {key: value for key, value in keys.items() if key in settings}
        varied = {key: value for key, value in keys.items() if len(self.choices[key]) > 1}
        name = folder_name(
            {k: v for k, v in varied.items() if k != "seed"} | {"seed": settings["seed"]}
        )
        self.runs[name] = keys
        self.notices += [notice for notice in experiment.notices if notice not in self.notices]
        self.models.add(getattr(experiment.trainer.env.unwrapped, "model_file", None))
        self.threads = max(self.threads or 0, settings["threads"] or 0) or None
        folder, trainer = self.out / name, experiment.trainer
        if folder.exists():
            stored = folders.stored_config(folder).values
            fixed = (stored.keys() | settings.keys()) - RESUME_KEYS
            if changed := sorted(key for key in fixed if stored.get(key) != settings.get(key)):
                raise UserError(
                    f"{folder} holds a run with another {changed[0]}: use another --out"
                )
            if (folder / checkpoint.NAME).exists():
                with contextlib.suppress(UserError):  # it will be that run's failure
                    checkpoint.restore(folder / checkpoint.NAME, trainer)
        if trainer.progress < 1 or not folder.exists():
            self.unfinished[name] = {k: settings[k] for k in LENGTH_KEYS | {"parallel"}}

    def _prepare(self, name: str) -> tuple[Path, Values]:
        folder, partial = self.out / name, self.out / ".partial"
        if not folder.exists():  # it appears whole or not at all, so a killed sweep leaves no stub
            shutil.rmtree(partial, ignore_errors=True)
            Run.start(self._experiment(self.runs[name]), partial).folder.rename(folder)
        return folder, self.unfinished[name]

    def run(
        self, ray: str | None = None, report: Callable[[str, str | None], None] = lambda *_: None
    ) -> list[Row]:
        """Trains what is unfinished. Returns a row for each run, also written to `sweep.csv`."""
        self.out.mkdir(parents=True, exist_ok=True)
        work, failed = (list(self.unfinished), self._prepare, self.threads), set()
        if ray and self.unfinished:
            outcomes = launchers.on_cluster(*work, ray, users_files(self.models))
        else:
            outcomes = launchers.on_this_machine(*work)
        with folders.locked(self.out), contextlib.closing(outcomes):
            for name, error in outcomes:
                if error:
                    failed.add(name)
                    with (self.out / name / "log.txt").open("a", encoding="utf-8") as log:
                        log.write(f"Failed: {error}\n")
                report(name, error and f"failed: {error.strip().splitlines()[-1]}")
            rows = [self._row(name, name in failed) for name in self.runs]
            write_csv(self.out / "sweep.csv", rows)
        return rows

    def _row(self, name: str, failed: bool) -> Row:
        path = self.out / name / "progress.csv"
        last = (read_log(path) if path.exists() else [])[-1:]
        row: Row = {"run": name, "status": "failed" if failed else "finished"}
        for figures in last:
            row["steps"] = int(figures["n_timesteps"])
            for key, value in figures.items():
                if key.endswith("-AverageReturn") and value:
                    row[key.removesuffix("-AverageReturn").replace("Step_", "return ")] = float(
                        value
                    )
        return row

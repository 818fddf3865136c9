"""A grid of runs, a folder each."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from meta_rl.data import checkpoint
from meta_rl.runs import catalog, config, folders
from meta_rl.runs.config import LENGTH_KEYS
from meta_rl.runs.edits import RESUME_KEYS
from meta_rl.runs.experiment import Experiment
from meta_rl.runs.launchers import Job, Launcher
from meta_rl.runs.migrations import folder_of_format_6
from meta_rl.runs.run import Run, check_new, find_dataset, stored_experiment, warm_started
from meta_rl.sim.mujoco.models import model_files
from meta_rl.util.bars import Bars
from meta_rl.util.checks import Count, convert
from meta_rl.util.errors import UserError
from meta_rl.util.files import locked, write_text
from meta_rl.util.formats import Row, read_log, write_csv
from meta_rl.util.keys import Role, Values

MAX_RUNS = 10_000
RECORD = "sweep.json"
PRESET = "preset"  # stands among the keys of a sweep over several
IDENTITY = {"env", "algo", "method"}  # if one of these differs, it is another study
TEST_KEYS = set(catalog.having(Role.TEST))


def folder_name(keys: Values, choices: Mapping[str, Any]) -> str:
    """Safe as one part of a path. A checksum tells apart the `choices` that read alike."""
    parts = []
    for key, value in keys.items():
        word = _word(value)
        alike = [other for other in choices.get(key, ()) if _word(other).lower() == word.lower()]
        parts.append(f"{key}={word}" + f"~{_digest(repr(value))}" * (len(alike) > 1))
    name = ",".join(parts)
    return name if len(name.encode()) < 200 else f"{name[:48]}~{_digest(name)}"


def _word(value: Any) -> str:
    value = getattr(value, "__name__", value)  # of a class or a function
    text = "+".join(map(_word, value)) if isinstance(value, list) else str(value)
    word = re.sub(r"[^\w.+-]+", "-", text)
    return (word if word == text else word.strip("-"))[:60].rstrip(".")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _as_choices(values: Any) -> Any:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        return [values]
    return values if isinstance(values, Sized) else list(values)


def check_distinct(choices: Mapping[str, Any]) -> None:
    for key, values in choices.items():
        if len(set(map(repr, values))) < len(values):
            raise UserError(f"{key} has a choice twice; a list takes brackets, as in [64,64]")


def _likeness(a: Values, b: Values) -> int:
    return sum(repr(a[key]) == repr(b.get(key)) for key in a)


def _settings(experiment: Experiment) -> Values:
    return json.loads(experiment.to_json())


def _stored_settings(folder: Path) -> Values:
    """With the defaults of the keys that have been added since it was stored."""
    return _settings(stored_experiment(folders.stored_config(folder, {"device": "cpu"}), folder))


def idle_in_training(experiment: Experiment) -> set[str]:
    """The keys that this run takes, but whose values leave its training as it is."""
    idle = experiment.idle.keys() & experiment.settings.keys() - {"lookahead"}
    idle |= set() if experiment.trainer.algo.learns_to_adapt else {"inner_lr"}
    return idle | (set() if experiment.settings["eval_every"] else TEST_KEYS)


def made(folder: Path, given: config.Config) -> Path:
    """A run folder that appears whole or not at all, so that a killed command leaves no stub."""
    if not folder.exists():
        shutil.rmtree(partial := folder.with_name(".partial"), ignore_errors=True)
        Run.start(Experiment(given, find_dataset), partial).folder.rename(folder)
    return folder


class Sweep:
    """Checks every run before any starts. A key goes only to the runs that have a use for it.

    Choices that come to the same run train it once. A sweep that has begun keeps the settings that
    it began with, whatever its preset says now.

    Args:
        source: A preset's name or a YAML or JSON file, or a list of them to compare.
        choices: For each key, a list of the values to try, or one value.
        out: The folder that gets a folder for each run.
    """

    def __init__(
        self, source: str | Path | Sequence[str | Path], choices: Mapping[str, Any], out: str | Path
    ) -> None:
        choices = {key: _as_choices(values) for key, values in choices.items()}
        sources = [source] if isinstance(source, str | Path) else list(source)
        if not all(str(each).strip() for each in sources):
            raise UserError("a preset's name is empty: write them as A,B,C with no other comma")
        self.sources = {config.short_name(each): each for each in sources}
        if len(self.sources) < len(sources) or PRESET in choices:
            raise UserError("name each preset or file once, in the first argument")
        choices = choices if len(sources) == 1 else {PRESET: list(self.sources)} | choices
        if not 0 < (count := math.prod(map(len, choices.values()))) <= MAX_RUNS:
            raise UserError(f"a sweep has from 1 to {MAX_RUNS:,} runs, not {count:,}")
        check_distinct(choices)
        self.source, self.choices, self.out = source, choices, Path(out)
        self.runs: dict[str, Values] = {}  # each folder's name, and its keys
        self.unfinished: dict[str, Values] = {}  # and the keys to resume it with
        self._configs: dict[str, config.Config] = {}
        self._trains: dict[str, str] = {}  # the run that has each set of settings
        self.notices: list[str] = []
        self.models: set[Path] = set()
        self.threads: int | None = None
        grid = [
            dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())
        ]
        self._begun: list[tuple[Values, Values]] = []  # a run's keys, and what has changed since
        grid = self._for_each(self._useful, grid)
        if self._is_ours():
            self._for_each(self._note_changes, grid)
        self._for_each(self._add, grid)
        if idle := [key for key in choices if not any(key in keys for keys in self.runs.values())]:
            hint = ": to vary a test, give the key to `meta-rl test`"
            hint *= any(key in TEST_KEYS or key == "inner_lr" for key in idle)
            raise UserError(f"{', '.join(idle)} applies to none of these runs{hint}")
        self._check_one_env()

    def _for_each(self, check: Callable[[Values], Any], grid: list[Values]) -> list[Any]:
        """A refusal names the choices that caused it."""
        results = []
        for keys in grid:
            try:
                results.append(check(keys))
            except UserError as error:
                varied = " ".join(f"{k}={v}" for k, v in keys.items() if len(self.choices[k]) > 1)
                raise UserError(f"{varied}: {error}" if varied else str(error)) from None
        return results

    def _useful(self, keys: Values) -> Values:
        """Without the varied keys that this run would ignore, unless it has begun with them."""
        if not (varied := {key for key in keys if len(self.choices[key]) > 1} - {"seed", PRESET}):
            return keys
        experiment = self._experiment(keys, {})
        if (self.out / self._name(keys, _settings(experiment))).exists():
            return keys
        idle = varied & idle_in_training(experiment)
        return {key: value for key, value in keys.items() if key not in idle}

    def _check_one_env(self) -> None:
        """Presets are compared on one env, unless the sweep names several or has already begun."""
        envs = {keys.get(PRESET): self._configs[n].values["env"] for n, keys in self.runs.items()}
        if len(set(envs.values())) > 1 and "env" not in self.choices and not self._begun:
            found = ", ".join(f"{preset} has {env}" for preset, env in envs.items())
            raise UserError(f"these presets have different envs ({found}): give them one with env=")

    @property
    def _command(self) -> Values:
        fixed = sorted(self.choices.keys() - RESUME_KEYS - {"seed"})
        source = ",".join(Path(each).name for each in self.sources.values())
        return {"source": source, "keys": fixed}

    def _is_ours(self) -> bool:
        """Whether `out` holds runs of this command. The first release did not record it."""
        record = self.out / RECORD
        return config.read_file(record) == self._command if record.exists() else self.out.exists()

    def _config(self, keys: Values) -> config.Config:
        own = {key: value for key, value in keys.items() if key != PRESET}
        given = config.load(self.sources[keys.get(PRESET) or next(iter(self.sources))], own)
        if PRESET in keys:
            given.values.setdefault("label", keys[PRESET])
        return given

    def _experiment(self, keys: Values, kept: Values) -> Experiment:
        given = self._config(keys)
        return Experiment(
            dataclasses.replace(given, values=given.values | kept, typed=set()), find_dataset
        )

    def _name(self, keys: Values, settings: Values) -> str:
        varied = {
            k: v for k, v in keys.items() if k in (*settings, PRESET) and len(self.choices[k]) > 1
        }
        varied.pop("seed", None)
        seed = {"seed": settings["seed"]}
        former = folder_of_format_6(config.Config(varied).values | seed)
        return former if (self.out / former).exists() else folder_name(varied | seed, self.choices)

    def _note_changes(self, keys: Values) -> None:
        """Finds where a run that has begun differs from what its preset gives today."""
        today = _settings(self._experiment(keys, {}))
        if not (folder := self.out / self._name(keys, today)).exists():
            return
        given, stored = self._config(keys), _stored_settings(folder)
        asked = given.values.keys() - given.from_presets
        asked |= IDENTITY | (LENGTH_KEYS if asked & LENGTH_KEYS else set())
        free = stored.keys() - asked - (RESUME_KEYS - LENGTH_KEYS)
        self._begun.append((keys, {k: stored[k] for k in free if stored[k] != today.get(k)}))

    def _kept(self, keys: Values) -> Values:
        """The earlier values that a run needs: its own, or else those of the runs most like it."""
        kept: Values = {}
        for other, changes in sorted(self._begun, key=lambda run: _likeness(run[0], keys)):
            if other.get(PRESET) == keys.get(PRESET):
                kept = changes if repr(other) == repr(keys) else kept | changes
        return kept

    def _add(self, keys: Values) -> None:
        experiment = self._experiment(keys, kept := self._kept(keys))
        settings, notices = _settings(experiment), experiment.notices
        if settings["ray_workers"]:
            raise UserError("a sweep spreads whole runs: leave ray_workers out, and use --ray")
        name = self._name(keys, settings)
        if (self.out / name).exists():
            experiment.check_extras()
        else:
            check_new(experiment)
            warm_started(experiment)
        if self._is_repeat(name, keys, settings):
            return
        self.runs[name] = {key: value for key, value in keys.items() if key in (*settings, PRESET)}
        self._configs[name] = config.Config(settings)
        if kept:
            notices.append(f"keeping the {', '.join(sorted(kept))} that this sweep began with")
        self.notices += [notice for notice in notices if notice not in self.notices]
        self.models.update(model_files(experiment.trainer.env))
        self.threads = max(self.threads or 0, settings["threads"] or 0) or None
        folder, trainer = self.out / name, experiment.trainer
        if folder.exists():
            stored = _stored_settings(folder)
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

    def _is_repeat(self, name: str, keys: Values, settings: Values) -> bool:
        """Of two runs with equal settings, the one stays whose preset has them by itself."""
        own = settings if "label" in self.choices else settings | {"label": None}
        other = self._trains.setdefault(same := json.dumps(own, sort_keys=True), name)
        if other == name:
            return False
        begun = (self.out / name).exists()
        if not begun and (
            (self.out / other).exists() or self._fit(keys) <= self._fit(self.runs[other])
        ):
            self.notices.append(f"{name} is the same run as {other}, and is trained once")
            return True
        if not (self.out / other).exists():
            self.notices.append(f"{other} is the same run as {name}, and is trained once")
            del self.runs[other], self._configs[other], self.unfinished[other]
        self._trains[same] = name
        return False

    def _fit(self, keys: Values) -> int:
        """How many of these keys the run's preset agrees with, less those that it contradicts."""
        values = self._config({key: keys[key] for key in keys.keys() & {PRESET}}).values
        return sum(1 if values[key] == keys[key] else -1 for key in keys.keys() & values.keys())

    def _job(self, name: str) -> Job:
        return Job(made(self.out / name, self._configs[name]), self.unfinished[name])

    def run(
        self,
        ray: str | None = None,
        report: Callable[[str, str | None], None] = lambda *_: None,
        jobs: int | None = None,
        bar: bool | None = None,
    ) -> list[Row]:
        """Trains what is unfinished. Returns a row for each run, also written to `sweep.csv`.

        Args:
            ray: A Ray cluster's `HOST:PORT`, or `local`. None trains on this machine without Ray.
            report: A function that is called as each run ends, with its name and its error or None.
            jobs: The most runs at once, which share the cores. None has as many as the cores allow.
            bar: Whether to show the progress. None shows it in a notebook alone.
        """
        gpus = any(self._configs[name].values["device"] == "cuda" for name in self.unfinished)
        at_once, failed = convert("jobs", Count | None, jobs), set()
        launcher = Launcher(at_once, self.threads, ray, self.models, int(gpus))
        self.out.mkdir(parents=True, exist_ok=True)
        with locked(self.out), Bars(bar) as bars:
            write_text(self.out / RECORD, json.dumps(self._command) + "\n")
            heard = launcher.train(map(self._job, self.unfinished), len(self.unfinished), bars)
            with contextlib.closing(heard):
                for job in (job for job in heard if job.ended):
                    name, error = job.folder.name, job.error and f"failed: {job.error}"
                    failed |= {name} if error else set()
                    bars.say(f"{name}: {error or 'finished'}")
                    report(name, error or None)
            rows = [self._row(name, name in failed) for name in self.runs]
            write_csv(self.out / "sweep.csv", rows)
        return rows

    def _row(self, name: str, failed: bool) -> Row:
        path = self.out / name / "progress.csv"
        last = (read_log(path) if path.exists() else [])[-1:]
        row: Row = {"run": name, "status": "failed" if failed else "finished"}
        for figures in last:
            row["steps"] = int(float(figures["n_timesteps"]))
            for key, value in figures.items():
                if key.endswith("-AverageReturn") and value:
                    heading = key.removesuffix("-AverageReturn").replace("Step_", "return ")
                    row[heading] = float(value)
        return row

"""`meta-rl tune`: Optuna proposes and prunes, and each trial is a run that validation scores."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import optuna
from optuna.trial import TrialState, create_trial

from meta_rl.data.checkpoint import FORMAT
from meta_rl.runs import config
from meta_rl.runs.launchers import Job, Launcher
from meta_rl.runs.search_space import FIRST_SEED, Space
from meta_rl.runs.sweeps import made
from meta_rl.sim.mujoco.models import model_files
from meta_rl.util.bars import Bars
from meta_rl.util.digits import shown
from meta_rl.util.errors import UserError
from meta_rl.util.files import LOCK, locked, write_text
from meta_rl.util.formats import write_csv
from meta_rl.util.keys import Values

RECORD, MAX_RECORD_BYTES = "tune.json", 2**24
CHECKS = 3  # the validations of a trial, evenly spaced. It can be pruned at all but the last
RANDOM_TRIALS, UNPRUNED_TRIALS = 6, 4  # before proposals learn, and before any trial is pruned
STATES = {"running": TrialState.RUNNING, "finished": TrialState.COMPLETE}
STATES |= {"failed": TrialState.FAIL}  # pruned and diverged trials both count as poor


@dataclass
class Trial:
    """One run of a search, as `RECORD` keeps it."""

    number: int
    draws: Values  # as Optuna has them, with a choice as its index
    keys: Values
    status: str = "running"
    scores: list[float | None] = field(default_factory=lambda: [None] * CHECKS)
    error: str = ""

    @property
    def name(self) -> str:
        return f"trial-{self.number:03d}"

    @property
    def settings(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.keys.items())

    @property
    def score(self) -> float:
        """The latest."""
        return next((each for each in self.scores[::-1] if each is not None), math.nan)


class Search:
    """The trials of one space.

    Args:
        space: What is searched.
        out: The folder of the search, which may have begun.
    """

    def __init__(self, space: Space, out: Path) -> None:
        self.space, self.out = space, out
        self.trials: list[Trial] = []

    # The record

    def _load(self) -> None:
        stored = config.read_data(self.out / RECORD, MAX_RECORD_BYTES, "a search")
        if stored["format"] > FORMAT:
            raise UserError(f"{self.out} has format {stored['format']}: upgrade meta-rl")
        if stored["space"] != self.space.identity:
            raise UserError(f"{self.out} holds a search with other keys: use another --out")
        self.trials = [Trial(**each) for each in stored["trials"]]

    def _save(self) -> None:
        trials = [dataclasses.asdict(trial) for trial in self.trials]
        record = {"format": FORMAT, "space": self.space.identity, "trials": trials}
        write_text(self.out / RECORD, json.dumps(record, indent=1) + "\n")
        rows = [
            {"trial": each.number, "run": each.name, "status": each.status}
            | {"score": "" if math.isnan(each.score) or each.error else each.score}
            | each.keys
            | {"error": each.error}
            for each in self.trials
        ]
        write_csv(self.out / "trials.csv", rows)

    # Optuna

    def _study(self, seed: int) -> optuna.Study:
        """Made anew from the record, which is then the only thing that has to outlast a kill."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
        pruner = optuna.pruners.MedianPruner(UNPRUNED_TRIALS)
        study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        for trial in self.trials:
            known = {k: each for k, each in enumerate(trial.scores) if each is not None}
            frozen = create_trial(
                state=STATES.get(trial.status, TrialState.PRUNED),
                value=trial.score if trial.status == "finished" else None,
                params=trial.draws,
                distributions=self.space.distributions,
                intermediate_values={} if trial.error else known,
            )
            study.add_trial(frozen)
        return study

    def _proposed(self) -> Trial:
        asked = self._study(number := len(self.trials)).ask(self.space.distributions)
        return Trial(number, draws := self.space.rounded(asked.params), self.space.keys(draws))

    def _is_poor(self, trial: Trial) -> bool:
        study = self._study(0)
        return study.pruner.prune(study, study.trials[trial.number])

    # Running

    def run(
        self, count: int, at_once: int | None, ray: str | None, bars: Bars
    ) -> tuple[Trial, dict[int, float]]:
        """Goes on until there are `count` trials. Gives the best, and its fresh seeds' scores."""
        names = {path.name for path in self.out.glob("*")} - {LOCK, f".{RECORD}.partial"}
        if names and RECORD not in names:
            raise UserError(f"{self.out} is not empty: choose another --out")
        self.out.mkdir(parents=True, exist_ok=True)
        settings, models = self.space.example.settings, model_files(self.space.example.trainer.env)
        launcher = Launcher(at_once, settings["threads"], ray, models, settings["device"] == "cuda")
        with locked(self.out):
            if (self.out / RECORD).exists():
                self._load()
            left = max(count, len(self.trials)) - sum(t.status != "running" for t in self.trials)
            with contextlib.closing(launcher.train(self._jobs(count, bars), left, bars)) as heard:
                for job in heard:
                    self._hear(job, bars)
            self._save()
            if not (finished := [trial for trial in self.trials if trial.status == "finished"]):
                raise UserError(f"no trial finished: {self.out / 'trials.csv'} says why")
            best = max(finished, key=lambda trial: trial.score)
            write_text(self.out / "best.yaml", self.space.as_yaml(best.keys, self.out))
            return best, self._fresh_scores(best, launcher, bars)

    def _jobs(self, count: int, bars: Bars) -> Iterator[Job]:
        """A trial is on record before it has a folder, so a kill can neither lose nor repeat it."""
        for number in range(max(count, len(self.trials))):
            if number == len(self.trials):
                self.trials.append(self._proposed())
                self._save()
            if (trial := self.trials[number]).status != "running":
                continue
            try:
                # Its label keeps a report from pooling the winner with its fresh seeds.
                own = {"seed": FIRST_SEED + number, "label": trial.name}
                folder = made(self.out / trial.name, self.space.given(trial.keys | own))
            except UserError as error:  # each value is possible, but not this combination
                self._end(trial, "failed", bars, str(error))
            else:
                yield Job(folder, checks=CHECKS)

    def _hear(self, job: Job, bars: Bars) -> None:
        trial = next(trial for trial in self.trials if trial.name == job.folder.name)
        new = {k: score for k, score in job.scores.items() if trial.scores[k - 1] is None}
        if not all(map(math.isfinite, new.values())):
            job.ended, job.diverged, job.error, new = True, True, "its score is not finite", {}
        for k, score in new.items():
            trial.scores[k - 1] = score
        if job.error:
            self._end(trial, "diverged" if job.diverged else "failed", bars, job.error)
        elif job.ended:
            self._end(trial, "finished", bars)
        elif new and self._is_poor(trial):
            job.ended = True
            self._end(trial, "pruned", bars)
        elif new:
            self._save()

    def _end(self, trial: Trial, status: str, bars: Bars, error: str = "") -> None:
        trial.status, trial.error = status, error
        self._save()
        bars.say(f"{trial.name}, {trial.settings}: {status}, {error or shown(trial.score, 1)}")

    def fresh_folder(self, trial: Trial) -> Path:
        return self.out / f"fresh-{trial.name}"

    def _fresh_scores(self, best: Trial, launcher: Launcher, bars: Bars) -> dict[int, float]:
        """Its own score is the highest of many noisy ones, and so is biased upward."""
        seeds = {self.fresh_folder(best) / f"seed={seed}": seed for seed in self.space.seeds}
        bars.say(f"Training {best.settings} again, on fresh seeds")
        jobs = (
            Job(made(folder, self.space.given(best.keys | {"seed": seed})), checks=1)
            for folder, seed in seeds.items()
        )
        with contextlib.closing(launcher.train(jobs, len(seeds), bars)) as heard:
            ended = {seeds[job.folder]: job for job in heard if job.ended}
        if failed := [job for job in ended.values() if job.error]:
            raise UserError(f"{best.settings} fails in {failed[0].folder}: {failed[0].error}")
        return {seed: ended[seed].scores[1] for seed in seeds.values()}

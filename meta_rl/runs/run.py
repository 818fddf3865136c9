"""Run folders: starting, resuming and testing a run."""

import contextlib
import functools
import json
import time
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from meta_rl.data import checkpoint
from meta_rl.data.dataset import Dataset
from meta_rl.data.env_facts import Env
from meta_rl.data.files import read_dataset, save_dataset
from meta_rl.rollout.recording import record
from meta_rl.runs import config, edits, folders, testing, validation, warm_start
from meta_rl.runs.edits import RESUME_KEYS
from meta_rl.runs.experiment import Experiment
from meta_rl.runs.results import Results, stored_settings
from meta_rl.scripting.agent import Agent
from meta_rl.scripting.tester import Tester
from meta_rl.scripting.trainer import Trainer
from meta_rl.sim.batches import unfit_for_a_run
from meta_rl.util import logger
from meta_rl.util.bars import Bars
from meta_rl.util.checks import Rates
from meta_rl.util.digits import shown
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.files import locked, write_text
from meta_rl.util.formats import Row, as_frame, number, read_csv, read_log
from meta_rl.util.keys import Values

if TYPE_CHECKING:
    import pandas

RECORDED_EPISODES = 10  # when a run folder is given in place of a dataset
CHECKPOINTS = {"last": checkpoint.NAME, "best": validation.BEST}


class Run:
    """An experiment and the folder that it writes to. Make one with `create`, `open` or `resume`.

    It has its own log, seed, threads and device, and changes none of the program's.

    Args:
        experiment: The parts that a config describes.
        folder: The run folder.
    """

    def __init__(self, experiment: Experiment, folder: Path) -> None:
        self.experiment, self.folder, self.trainer = experiment, folder, experiment.trainer
        self._record = edits.record(experiment)  # of the files as they were when imported
        self.checkpoint: Any = "last"
        self._changed: dict[str, Any] = {}  # the keys that it was opened with

    @classmethod
    def create(
        cls,
        source: str | Path,
        overrides: Mapping[str, Any] | None = None,
        out: str | Path | None = None,
    ) -> "Run":
        """A new run of a preset or config file. Nothing is written until all of it is valid.

        Args:
            source: A preset's name, or a YAML or JSON file.
            overrides: Config keys that replace the source's.
            out: An empty or new folder. None makes one in `data/runs`.
        """
        experiment = Experiment(config.load(source, overrides), find_dataset)
        return cls.start(experiment, out, config.short_name(source))

    @classmethod
    def start(cls, experiment: Experiment, out: str | Path | None, name: str = "run") -> "Run":
        check_new(experiment)
        origin = warm_started(experiment)
        with folders.claimed(out, name, experiment.to_json()) as folder:
            for key, dataset in experiment.datasets.items():  # so that the run outlives its source
                (folder / f"{key}.npz").unlink(missing_ok=True)
                save_dataset(dataset, folder / f"{key}.npz")
            if origin:
                write_text(folder / warm_start.ORIGIN, json.dumps(origin, indent=2) + "\n")
                checkpoint.save(folder / checkpoint.NAME, experiment.trainer.state_dict())
        return cls(experiment, folder)

    @classmethod
    def open(
        cls,
        folder: str | Path,
        overrides: Mapping[str, Any] | None = None,
        checkpoint: Literal["last", "best"] = "last",
    ) -> "Run":
        """A run as a checkpoint left it.

        Args:
            folder: The run folder.
            overrides: Config keys that replace the run's. The device is the CPU unless given.
            checkpoint: The last one, or the one that scored best in validation.
        """
        run = cls._load(Path(folder), {"device": "cpu", **(overrides or {})}, checkpoint)
        said = " ".join(run.experiment.notices)
        idle = [
            k for k in testing.idle_in_a_test(list(overrides or ())) if f"ignoring {k}=" not in said
        ]
        if idle:
            run.experiment.notices.append(f"{', '.join(idle)} has no effect on a test")
        return run

    @classmethod
    def _load(cls, folder: Path, overrides: Mapping[str, Any] | None, which: str = "last") -> "Run":
        given = folders.stored_config(folder, overrides)
        if folders.is_offline(folder):
            raise UserError(f"{folder} is an offline run: its scores are in results.json")
        if which not in CHECKPOINTS:
            raise unknown("checkpoint", which, CHECKPOINTS)
        if which == "best" and not (folder / validation.BEST).exists():
            raise UserError(
                f"{folder} has no best checkpoint, since it has had no validation: "
                "train with eval_every=N"
            )
        path = folder / CHECKPOINTS[which]
        run = cls(edits.restored(given, path, lambda c: stored_experiment(c, folder)), folder)
        run.experiment.notices += filter(None, [unfit_for_a_run(run.trainer.env)])
        run.checkpoint = which
        run._changed = {k: v for k, v in (overrides or {}).items() if k not in RESUME_KEYS}
        return run

    @classmethod
    def resume(cls, folder: str | Path, overrides: Mapping[str, Any] | None = None) -> "Run":
        """A run that is ready to go on from its last checkpoint, once you call `train`.

        Args:
            folder: The run folder.
            overrides: New values for `n_itr`, `max_steps`, and the keys that say where it runs.
        """
        folders.check_changes(overrides, RESUME_KEYS)
        run = cls._load(Path(folder), overrides)
        run.experiment.check_extras()
        validation.check(run.experiment)
        run.experiment.notices += folders.version_notices(run.folder)
        return run

    def train(self, callback: Callable[[Row], None] | None = None, bar: bool | None = None) -> None:
        """Trains to the end.

        Args:
            callback: A function that gets each iteration's row of the log, as a dict, once that
                iteration is on disk.
            bar: Whether to show a progress bar. None shows it in a notebook alone.
        """
        trainer, returns = self.trainer, dict[str, float]()
        began, first_step = time.monotonic(), trainer.n_timesteps
        with Bars(bar) as bars, contextlib.closing(self.iterations()) as rows:
            arrow = " → " if bars.console.encoding.startswith("utf") else " -> "
            bars.show("", trainer.progress, "sampling the first batch")
            for row in rows:
                returns |= {key: v for key, v in row.items() if key.endswith("-AverageReturn")}
                speed = (trainer.n_timesteps - first_step) / (time.monotonic() - began)
                text = arrow.join(shown(value, 1) for value in returns.values()) or "…"
                text = f"return {text} · {trainer.n_timesteps:,} steps · {speed:,.0f} steps/s"
                bars.show("", trainer.progress, text)
                if callback:
                    callback(row)

    def progress(self) -> "pandas.DataFrame":
        """`progress.csv` as it is now: a row for each iteration, and NaN for an empty cell."""
        if "csv" not in self.experiment.settings["format_strs"]:
            raise UserError(f"{self.folder} keeps no progress.csv: its format_strs lack csv")
        path = self.folder / "progress.csv"
        return as_frame(read_log(path) if path.exists() else [])

    def iterations(self) -> Generator[Row, None, None]:
        """Trains as `train` does, and yields each row of the log to your own loop."""
        settings = self.experiment.settings
        options = settings["format_strs"], settings["snapshot_mode"], settings["snapshot_gap"]
        with locked(self.folder):
            self._check_current()
            self.trainer.recover(self.folder)
            write_text(self.folder / "params.json", self.experiment.to_json())
            write_text(self.folder / edits.RECORD, self._record)
            # Log rows past the checkpoint are from a lost iteration, and go.
            log = logger.Log(self.folder, *options, keep_rows=self.trainer.itr)
            with (
                contextlib.closing(log),
                contextlib.closing(self.trainer.iterations_into(log)) as rows,
            ):
                scores = validation.Validation(self.experiment, self.folder, self._with_weights)
                scores.begin()
                for row in rows:
                    scores.update()
                    yield row

    def _with_weights(self, path: Path, settings: Values | None = None) -> Experiment:
        """Another copy of the run, from that checkpoint. None keeps the present settings."""
        given = config.Config(settings or json.loads(self.experiment.to_json()))
        return edits.restored(given, path, lambda c: stored_experiment(c, self.folder))

    def _check_current(self) -> None:
        """Training from here must not throw away more than one lost iteration."""
        saved, log = self.folder / checkpoint.NAME, self.folder / "progress.csv"
        rows = read_log(log) if log.exists() else []
        if not all("Itr" in row and (not row["Itr"] or number(row["Itr"]) >= 0) for row in rows):
            raise UserError(f"{log} has rows that are no iterations, or lacks its header: mend it")
        if saved.exists() and checkpoint.load(saved)["itr"] > self.trainer.itr:
            raise UserError(f"{self.folder} has been trained further since it was opened here")
        if not saved.exists() and log.exists() and len(read_csv(log)) > self.trainer.itr + 1:
            raise UserError(
                f"{saved} is missing, and starting again would overwrite this run's log and "
                f"params.pkl: restore it, or train {self.folder / 'params.json'} in a new folder"
            )

    @property
    def trained(self) -> Trainer:
        if not self.trainer.itr:
            raise UserError(f"{self.folder} has no checkpoint yet: run `meta-rl resume` on it")
        return self.trainer

    @property
    def default_steps(self) -> int:
        """Inner steps to test with: as in training, so none for a method that does not adapt."""
        return testing.default_steps(self.experiment)

    @property
    def test_folder(self) -> Path:
        """Scores under other physics than training's are kept apart."""
        both = folders.stored_config(self.folder).values, self.experiment.settings
        then, now = (settings.get("physics", "published") for settings in both)
        return self.folder / ("test" if now == then else f"test-{now}")

    def collect(self, episodes: int, deterministic: bool = False) -> Dataset:
        """A dataset of fresh episodes of the policy, with no adaptation.

        Args:
            episodes: How many episodes to play, each on a task of its own.
            deterministic: Whether to take the most likely actions.
        """
        with self.trainer.runtime.active("collect"):
            return record(self.trained.sampler, episodes, deterministic)

    def tester(
        self, steps: int, inner_lr: Rates | None = None, deterministic: bool = False
    ) -> Tester:
        """A `Tester` of this run's parts, for scripts in ProMP's style. `test` does more.

        Args:
            steps: The number of inner steps.
            inner_lr: A rate for each step, the last repeating. None keeps the trained one.
            deterministic: Whether to score mean actions.
        """
        trainer = self.trained
        sampler, runtime = testing.seeded_for_tests(self.experiment)
        parts = trainer.algo, trainer.env, sampler, trainer.processor, trainer.policy
        tester = Tester(*parts, n_itr=steps + 1, inner_lr=inner_lr, deterministic=deterministic)
        tester.runtime = runtime
        return tester

    def test(
        self,
        steps: int | None = None,
        inner_lr: Rates | None = None,
        deterministic: bool = False,
        *,
        tasks: int | Sequence[Any] | None = None,
        split: str = "test",
        task_file: str | Path | None = None,
        vary: Mapping[str, Sequence[float]] | None = None,
        out: str | Path | None = None,
    ) -> np.ndarray:
        """Each task's mean return after 0, 1, … inner steps: [tasks, steps + 1].

        The whole table, with the wrong-task control, is written to `test/adaptation.csv`.

        Args:
            steps: The inner steps. None takes `default_steps`. A method that does not adapt is
                fine-tuned only if you give `steps` or `inner_lr`.
            inner_lr: A rate for each step, the last repeating. None keeps the trained one.
            deterministic: Whether to score mean actions.
            tasks: How many tasks, or the tasks themselves. None takes all of a finite set or a
                file, or else 40.
            split: Which tasks: `train`, `validation` or `test`.
            task_file: A JSON or YAML list of tasks, in place of a split.
            vary: One entry of the task, with values to hold it at, as in `{"body_mass": [0, 5]}`.
                The result then has all of the tasks for each value in turn.
            out: The folder for the results, in place of `test`.
        """
        count = tasks if isinstance(tasks, int | np.integer | None) else None
        given = Path(task_file) if task_file else None if count is tasks else list(tasks)  # type: ignore[arg-type]
        plan = testing.Plan(steps, inner_lr, deterministic, count, split, given, vary=vary)
        results = self.results(plan)
        try:
            results.write(Path(out or self.test_folder))
        except OSError as error:
            warnings.warn(f"the results were not saved: {error}", stacklevel=2)
        return results.returns

    def planned(self, plan: testing.Plan) -> testing.Test:
        _ = self.trained  # refuses a run without a checkpoint
        return testing.Test(self.experiment, plan, functools.cache(self._as_trained), self._changed)

    def _as_trained(self) -> Trainer:
        """Without the keys that it was opened with, or that were edited since it last trained."""
        stored = folders.stored_config(self.folder).values
        then = edits.read_record(self.folder).get("settings", stored)
        if not self._changed and then == stored:
            return self.trainer
        path = self.folder / CHECKPOINTS[self.checkpoint]
        return self._with_weights(path, then | {"device": "cpu"}).trainer

    def results(self, plan: testing.Plan) -> Results:
        """Carries out a plan, and writes nothing."""
        test = self.planned(plan)
        return test.run(self._test_settings(test))

    def stored_results(self, plan: testing.Plan, any_size: bool) -> Results | None:
        """A test of this plan and these weights. With `any_size`, of any number of tasks."""
        wanted = self._test_settings(self.planned(plan))
        free = {"versions", *(["tasks"] if any_size else ())}
        for folder in sorted(self.folder.glob("test*/")):
            stored = stored_settings(folder)
            if all(key in free or stored.get(key) == value for key, value in wanted.items()):
                return Results.read(folder) if (folder / "adaptation.csv").exists() else None
        return None

    def _test_settings(self, test: testing.Test) -> dict[str, Any]:
        last = self.trainer.itr
        if self.checkpoint == "best":  # which must work without checkpoint.pt
            with contextlib.suppress(OSError, UserError):
                last = max(last, len(read_log(self.folder / "progress.csv")))
        return test.settings(self.checkpoint, last)


def check_new(experiment: Experiment) -> None:
    """Refuses a run that could not be finished, or whose results would mislead."""
    experiment.check_extras()
    if problem := unfit_for_a_run(experiment.trainer.env):
        raise UserError(problem)
    experiment.check_evidence()
    validation.check(experiment)


def warm_started(experiment: Experiment) -> Values:
    """Carries out `init_from`, if it is given. Returns where the weights came from."""
    if not (given := experiment.settings["init_from"]):
        return {}
    if not (source := Run.open(Path(given).expanduser())).trainer.itr:
        raise UserError(f"init_from: {given} has not been trained yet")
    origin = warm_start.start_from(experiment, source.experiment, source.folder)
    said = [f"starting from the policy {'and the critic ' * origin['critic']}of {given}"]
    idle = sorted(experiment.config.typed & {"init_std", "output_gain"})
    said += [f"{key} has no effect with init_from" for key in idle]
    experiment.notices += said
    return origin


def stored_experiment(given: config.Config, folder: Path) -> Experiment:
    """With the folder's own copies of its datasets."""
    return Experiment(given, lambda key, _, *fit: read_dataset(folder / f"{key}.npz", *fit))


def find_dataset(key: str, path: str, env: Env, horizon: int) -> tuple[Dataset, list[str]]:
    """A dataset, or some fresh episodes of a run's policy."""
    folder = Path(path).expanduser()
    if (folder / "params.json").is_file():
        dataset = Run.open(folder).collect(RECORDED_EPISODES)
        return dataset.fitted_to(env), dataset.misfits(env)
    return read_dataset(path, env, horizon)


def load_policy(
    folder: str | Path, deterministic: bool = True, checkpoint: Literal["last", "best"] = "last"
) -> Agent:
    """A run's policy, as a function from a plain env's observation to its action.

    Args:
        folder: The run folder.
        deterministic: Whether to take the most likely action, or else to draw one.
        checkpoint: The last one, or the one that scored best in validation.
    """
    trainer = Run.open(folder, None, checkpoint).trained
    return Agent(trainer.policy, trainer.env, deterministic, trainer)


def opened_for_test(
    folder: Path,
    keys: Mapping[str, Any],
    checkpoint: Any = "last",
    plan: testing.Plan | None = None,
) -> Run:
    """As the commands open a run: a key that could change nothing is refused."""
    if idle := testing.idle_in_a_test(list(keys)):
        raise UserError(f"{', '.join(idle)} could have no effect on a test")
    if "meta_batch_size" in keys:
        raise UserError("meta_batch_size is for training: use --tasks")
    run = Run.open(folder, keys, checkpoint)
    rounds = (plan or testing.Plan()).rounds(run.experiment, keys)
    if idle := testing.idle_in_a_test(list(keys), rounds > 0 and not run.trainer.algo.remembers):
        raise UserError(f"{', '.join(idle)} could have no effect on a test without inner steps")
    if "adaptation_episodes" in keys and not rounds:
        raise UserError("adaptation_episodes could have no effect on a test without steps")
    if "rollouts_per_meta_task" in keys and run.experiment.settings["test_episodes"]:
        raise UserError("this run's tests take test_episodes, and not rollouts_per_meta_task")
    return run

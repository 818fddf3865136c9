"""Run folders: starting, resuming and testing a run."""

import contextlib
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meta_rl.agent import Agent
from meta_rl.data.dataset import Dataset
from meta_rl.data.env_facts import Env, has_tasks
from meta_rl.data.files import read_dataset, save_dataset
from meta_rl.runs import config, edits, folders
from meta_rl.runs.edits import RESUME_KEYS
from meta_rl.runs.experiment import Experiment
from meta_rl.sampling.recording import record
from meta_rl.sim.batches import inner_env
from meta_rl.support import checkpoint, logger
from meta_rl.support.checks import Rates
from meta_rl.support.errors import UserError
from meta_rl.support.files import locked, write_text
from meta_rl.support.formats import Row, read_csv, write_csv
from meta_rl.tester import Tester
from meta_rl.trainer import Trainer

RECORDED_EPISODES = 10  # when a run folder is given in place of a dataset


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
        name = Path(source).stem if Path(source).suffix else str(source)
        return cls.start(Experiment(config.load(source, overrides), find_dataset), out, name)

    @classmethod
    def start(cls, experiment: Experiment, out: str | Path | None, name: str = "run") -> "Run":
        experiment.check_extras()
        with folders.claimed(out, name, experiment.to_json()) as folder:
            for key, dataset in experiment.datasets.items():  # so that the run outlives its source
                (folder / f"{key}.npz").unlink(missing_ok=True)
                save_dataset(dataset, folder / f"{key}.npz")
        return cls(experiment, folder)

    @classmethod
    def open(cls, folder: str | Path, overrides: Mapping[str, Any] | None = None) -> "Run":
        """A run as its last checkpoint left it, on the CPU unless `overrides` name a device."""
        return cls._load(Path(folder), {"device": "cpu", **(overrides or {})})

    @classmethod
    def _load(cls, folder: Path, overrides: Mapping[str, Any] | None) -> "Run":
        given = folders.stored_config(folder, overrides)
        if folders.is_offline(folder):
            raise UserError(f"{folder} is an offline run: its scores are in results.json")
        return cls(edits.restored(given, folder, lambda c: stored_experiment(c, folder)), folder)

    @classmethod
    def resume(cls, folder: str | Path, overrides: Mapping[str, Any] | None = None) -> "Run":
        folders.check_changes(overrides, RESUME_KEYS)
        run = cls._load(Path(folder), overrides)
        run.experiment.check_extras()
        run.experiment.notices += folders.version_notices(run.folder)
        return run

    def train(self, callback: Callable[[Row], None] | None = None) -> None:
        """Trains to the end. `callback` gets each row of the log, once it is on disk."""
        with contextlib.closing(self.iterations()) as rows:
            for row in rows:
                if callback:
                    callback(row)

    def iterations(self) -> Generator[Row, None, None]:
        """The same loop, for a caller who wants to hold it."""
        settings = self.experiment.settings
        options = settings["format_strs"], settings["snapshot_mode"], settings["snapshot_gap"]
        with locked(self.folder):
            self._check_current()
            write_text(self.folder / "params.json", self.experiment.to_json())
            write_text(self.folder / edits.RECORD, self._record)
            # Log rows past the checkpoint are from a lost iteration, and go.
            log = logger.Log(self.folder, *options, keep_rows=self.trainer.itr)
            yield from self.trainer.iterations_into(log)

    def _check_current(self) -> None:
        """Training from here must not throw away more than one lost iteration."""
        saved, log = self.folder / checkpoint.NAME, self.folder / "progress.csv"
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
        """Inner steps to test with: as in training, or one to fine-tune a pooled policy."""
        if self.trainer.algo.single_task:
            return int(has_tasks(inner_env(self.trainer.env)))
        return self.trainer.num_inner_grad_steps

    @property
    def test_folder(self) -> Path:
        """Scores under other physics than training's are kept apart."""
        both = folders.stored_config(self.folder).values, self.experiment.settings
        then, now = (settings.get("physics", "published") for settings in both)
        return self.folder / ("test" if now == then else f"test-{now}")

    def collect(self, episodes: int, deterministic: bool = False) -> Dataset:
        """Fresh episodes of the policy, with no adaptation."""
        with self.trainer.runtime.active("collect"):
            return record(self.trained.sampler, episodes, deterministic)

    def tester(
        self, steps: int, inner_lr: Rates | None = None, deterministic: bool = False
    ) -> Tester:
        trainer = self.trained
        parts = trainer.algo, trainer.env, trainer.sampler, trainer.processor, trainer.policy
        tester = Tester(*parts, n_itr=steps + 1, inner_lr=inner_lr, deterministic=deterministic)
        tester.runtime = trainer.runtime
        return tester

    def test(
        self, steps: int, inner_lr: Rates | None = None, deterministic: bool = False
    ) -> np.ndarray:
        """Returns [tasks, steps + 1] on unseen tasks, also written to `test/adaptation.csv`."""
        tester = self.tester(steps, inner_lr, deterministic)
        with logger.silenced():
            returns = tester.train()
        rows = [
            {"task": task, "step": step} | {key: float(v[task]) for key, v in figures.items()}
            for task in range(len(returns))
            for step, figures in enumerate(tester.diagnostics)
        ]
        self.test_folder.mkdir(exist_ok=True)
        write_csv(self.test_folder / "adaptation.csv", rows)
        return returns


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


def load_policy(folder: str | Path, deterministic: bool = True) -> Agent:
    """A run's policy, as a function from a plain env's observation to its action.

    Args:
        folder: The run folder.
        deterministic: Whether to take the most likely action, or else to draw one.
    """
    trainer = Run.open(folder).trained
    return Agent(trainer.policy, trainer.env, deterministic)

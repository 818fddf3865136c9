"""`eval_every`: a validation curve, and the checkpoint at its best point."""

import contextlib
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from meta_rl.data import checkpoint
from meta_rl.runs.experiment import Experiment
from meta_rl.runs.testing import Plan, Test, default_steps, steps_are_episodes
from meta_rl.util.errors import UserError
from meta_rl.util.formats import Row, number, read_log, write_csv
from meta_rl.util.logger import with_users_figures

BEST, CURVE = "best.pt", "validation.csv"


def check(experiment: Experiment) -> None:
    """Refuses a validation that could not be carried out."""
    if experiment.settings["eval_every"]:
        try:
            planned(experiment)
        except UserError as error:
            raise UserError(
                f"this run cannot be validated, since {error}. Change eval_tasks or "
                "test_episodes, or set eval_every=null"
            ) from None


class Validation:
    """Keeps a folder's curve and best weights in step with a run that is about to train.

    The score to beat comes from playing `best.pt` again, so no lost log or edited key misleads it.

    Args:
        experiment: The run, as its last checkpoint left it.
        folder: The run folder.
        restored: Gives the same experiment with the weights of another checkpoint.
    """

    def __init__(
        self, experiment: Experiment, folder: Path, restored: Callable[[Path], Experiment]
    ) -> None:
        self.experiment, self.restored = experiment, restored
        self.curve, self.best = folder / CURVE, folder / BEST
        self._best_score: float | None = None

    def begin(self) -> None:
        """Drops what is later than the checkpoint, and makes up a validation that was cut short."""
        trainer, rows = self.experiment.trainer, self._rows()
        if not rows:
            self.curve.unlink(missing_ok=True)
        elif len(rows) < len(read_log(self.curve)):
            write_csv(self.curve, rows)
        if self.best.exists() and not self._best_is_ours():
            names = (self.best.with_stem(f"best-abandoned-{n}") for n in itertools.count(1))
            self.best.rename(next(name for name in names if not name.exists()))
        if rows and not self.best.exists():  # the only earlier weights left are the present ones
            checkpoint.save(self.best, trainer.state_dict())
        self.update()

    def update(self) -> None:
        """Scores the present iteration, if it is due and has no row yet.

        The row is written last, so that a run which is killed here does it again when it resumes.
        """
        trainer, every = self.experiment.trainer, self.experiment.settings["eval_every"]
        if not every or not trainer.itr or trainer.itr % every:
            return
        rows = self._rows()
        if any(row["iteration"] == trainer.itr for row in rows):
            return
        if self._best_score is None:
            kept = self.best.exists()
            self._best_score = _scored(self.restored(self.best))[0] if kept else -math.inf
        score, row = _scored(self.experiment)
        if score > self._best_score:
            checkpoint.save(self.best, trainer.state_dict())
            self._best_score = score
        write_csv(self.curve, [*rows, row])

    def _best_is_ours(self) -> bool:
        with contextlib.suppress(UserError, KeyError):  # it is damaged
            return checkpoint.load(self.best)["itr"] <= self.experiment.trainer.itr
        return False

    def _rows(self) -> list[Row]:
        """Those up to the present iteration."""
        rows = [
            {key: _as_read(cell) for key, cell in row.items()}
            for row in (read_log(self.curve) if self.curve.exists() else ())
            if number(row.get("iteration")) <= self.experiment.trainer.itr
        ]
        if default_steps(self.experiment):
            return rows
        # Until format 4, such a run was also scored after fine-tuning.
        return [row | {"return": row.get("return_before", "")} for row in rows]


def score(experiment: Experiment) -> float:
    """The mean return after adapting, or that of each episode in a trial of a memory."""
    episodes = default_steps(experiment) + 1 if steps_are_episodes(experiment) else 1
    return float(_scored(experiment)[0]) / episodes


def planned(experiment: Experiment) -> Test:
    plan = Plan(tasks=experiment.settings["eval_tasks"], split="validation", usual_tasks=20)
    return Test(experiment, plan, lambda: experiment.trainer, {})


def _scored(experiment: Experiment) -> tuple[float, Row]:
    """What chooses the best weights, and a row of the curve."""
    trainer, (scores, _) = experiment.trainer, planned(experiment).scores()
    row = {"iteration": trainer.itr, "n_timesteps": trainer.n_timesteps}
    row |= {"return_before": scores[0]["return"].mean()}
    means = {key: values.mean() for key, values in scores[-1].items()}
    aim = "trial_return" if steps_are_episodes(experiment) else "return"
    if steps_are_episodes(experiment):
        means[aim] = sum(score["return"].mean() for score in scores)
    return means[aim], with_users_figures(row, means)


def _as_read(cell: str) -> Any:
    """As a number again, since text that begins with a minus is written with a quote."""
    return int(cell) if cell.isdigit() else cell and number(cell)

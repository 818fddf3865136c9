"""`eval_every`: a validation curve, and the checkpoint at its best point."""

from pathlib import Path
from typing import Any

from meta_rl.runs.experiment import Experiment
from meta_rl.runs.testing import Plan, Test, steps_are_episodes
from meta_rl.support import checkpoint
from meta_rl.support.formats import number, read_log, write_csv
from meta_rl.support.logger import beside

BEST, CURVE = "best.pt", "validation.csv"


def validate(experiment: Experiment, folder: Path) -> None:
    """Scores the present iteration, if it is due and has no row yet.

    The row is written last, so that a run which is killed here does it again when it resumes.
    """
    trainer, every = experiment.trainer, experiment.settings["eval_every"]
    if not every or not trainer.itr or trainer.itr % every:
        return
    rows = read_log(folder / CURVE) if (folder / CURVE).exists() else []
    if any(number(row["iteration"]) == trainer.itr for row in rows):
        return
    plan = Plan(tasks=experiment.settings["eval_tasks"], split="validation", usual_tasks=20)
    scores, _ = Test(experiment, plan, lambda: trainer, {}).scores()
    row = {"iteration": trainer.itr, "n_timesteps": trainer.n_timesteps}
    row |= {"return_before": scores[0]["return"].mean()}
    means = {key: values.mean() for key, values in scores[-1].items()}
    earlier = [{key: _as_read(cell) for key, cell in each.items()} for each in rows]
    aim = "trial_return" if steps_are_episodes(experiment) else "return"
    if steps_are_episodes(experiment):
        means[aim] = sum(score["return"].mean() for score in scores)
    if all(means[aim] > each[aim] for each in earlier):
        checkpoint.save(folder / BEST, trainer.state_dict())
    write_csv(folder / CURVE, [*earlier, beside(row, means)])


def _as_read(cell: str) -> Any:
    """As a number again, since text that begins with a minus is written with a quote."""
    return int(cell) if cell.isdigit() else cell and number(cell)

"""What has been changed since a checkpoint: the settings, or the user's own files.

Training notes both. So each change takes effect or is turned down, and is named either way.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from meta_rl.data import checkpoint
from meta_rl.rollout.workers.users_files import users_modules
from meta_rl.runs import catalog
from meta_rl.runs.config import Config, read_file
from meta_rl.runs.experiment import Experiment
from meta_rl.runs.migrations import migrated, settings_of_format_1, since_format_3
from meta_rl.sim.mujoco.models import model_path
from meta_rl.util.keys import Role, Values, keys_with

RECORD = "trained.json"
SLOT_KEYS = {"meta_batch_size", "rollouts_per_meta_task", "max_path_length", "task", "train_tasks"}
SLOT_KEYS |= {"steps_per_env", "observe_task", "identify_entries"}
RESUME_KEYS = set(catalog.having(Role.RESUME))


def record(experiment: Experiment) -> str:
    """The text of `trained.json`."""
    noted = {"settings": json.loads(experiment.to_json()), "files": _checksums(experiment)}
    return json.dumps(noted, indent=2) + "\n"


def read_record(folder: Path) -> Values:
    noted = read_file(folder / RECORD) if (folder / RECORD).exists() else {}
    return noted | {"settings": migrated(noted["settings"])[0]} if "settings" in noted else noted


def _checksums(experiment: Experiment) -> dict[str, str]:
    """Of the user's modules, if the config names any, and of the env's model."""
    files = {}
    keys = set(catalog.having(Role.CODE)) - set(catalog.having(Role.OUTPUT))
    if ":" in str(named := [experiment.settings.get(key) for key in keys]):
        files = users_modules(script="__main__:" in str(named))
    if model := model_path(experiment.trainer.env):
        files[model.name] = model
    return {
        name: hashlib.sha256(b"\n".join(path.read_bytes().splitlines())).hexdigest()
        for name, path in files.items()
    }


def edited_files(experiment: Experiment, noted: Values) -> Iterator[str]:
    then, now = noted.get("files", {}), _checksums(experiment)
    if changed := [name for name in now if then.get(name, now[name]) != now[name]]:
        yield (
            f"{', '.join(changed)} has changed since iteration {experiment.trainer.itr}, "
            "so results may not follow on from the earlier ones"
        )


def changed_settings(experiment: Experiment, noted: Values, saved: dict[str, Any]) -> Values:
    """The values that the checkpoint was trained with, where they differ from the experiment's."""
    now = json.loads(experiment.to_json())
    try:
        then = noted.get("settings") or settings_of_format_1(experiment.settings, saved)
    except KeyError:  # it is no checkpoint of a trainer, as restoring it will say
        return {}
    return {k: v for k, v in then.items() if k in now and k not in RESUME_KEYS and now[k] != v}


def restored(given: Config, path: Path, build: Callable[[Config], Experiment]) -> Experiment:
    """The experiment as the checkpoint `path` left it, with a notice for what has changed since."""
    folder = path.parent
    experiment = build(given := dataclasses.replace(given, origin=folder))
    if not path.exists():
        return experiment
    saved = checkpoint.load(path)
    noted = read_record(folder)
    then, now = changed_settings(experiment, noted, saved), experiment.settings
    fixed = then.keys() & {*catalog.having(Role.START), *keys_with(experiment.classes, Role.START)}
    if kept := {key: then[key] for key in fixed if then[key] is not None}:
        experiment = build(dataclasses.replace(given, values=given.values | kept))
    trainer = experiment.trainer
    checkpoint.restore(path, trainer, saved)
    if then.keys() & {*catalog.having(Role.ENV), *SLOT_KEYS}:
        trainer.carry = None  # the open episodes were those of another env, or of other copies
    trainer.algo.follow_edits(then, sorted(then.keys() & catalog.having(Role.ENV)))
    for key, value in sorted(then.items()):
        if key in fixed:
            was = "another" if value is None else f"{key}={value}"
            experiment.notices.append(
                f"ignoring {key}={now[key]}: it counts only at the start, and this run began "
                f"with {was}"
            )
        elif key not in given.typed:
            experiment.notices.append(
                f"params.json now has {key}={now[key]}, which applies from here on; "
                f"the first {trainer.itr} iterations had {value}"
            )
    experiment.notices += edited_files(experiment, noted)
    if "format" not in read_file(folder / "params.json"):
        experiment.notices += since_format_3(trainer.env)
    return experiment

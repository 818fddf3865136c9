"""Offline run folders: train each stage once, then score planner settings with them."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from meta_rl.data import checkpoint
from meta_rl.methods.loop import search
from meta_rl.methods.loop.bodies import normalized_score
from meta_rl.methods.loop.evaluation import Controller, play, workers_for_episodes
from meta_rl.rollout.workers.pool import Workers
from meta_rl.runs import config, folders
from meta_rl.runs.migrations import follow_earlier_reading
from meta_rl.runs.offline_experiment import PLANNER_KEYS, OfflineExperiment
from meta_rl.sim.batches import unfit_copies
from meta_rl.util import logger
from meta_rl.util.errors import UserError
from meta_rl.util.files import locked, write_text
from meta_rl.util.formats import Row, write_csv
from meta_rl.util.keys import Values
from meta_rl.util.runtime import serial_kernels
from meta_rl.util.stats import Moments

RESUME_KEYS = {*PLANNER_KEYS, "eval_episodes", "search_episodes", "threads", "dataset"}
Report = Callable[[str, Row], None]  # a stage's name, and its figures so far


class OfflineRun:
    """An offline experiment and the folder that it writes to. Use `create` or `resume`.

    Args:
        experiment: The dataset, the models and the planner's settings that a config describes.
        folder: The run folder.
    """

    def __init__(self, experiment: OfflineExperiment, folder: Path) -> None:
        self.experiment, self.folder, self.settings = experiment, folder, experiment.settings
        self.played: dict[str, dict[str, list[float]]] = {}  # by set of episodes, then by player
        self.untrained = [name for name in experiment.stages if not self._load(folder, name)]

    @classmethod
    def create(
        cls, dataset: str | Path, overrides: Mapping[str, Any], out: str | Path | None = None
    ) -> "OfflineRun":
        """A new offline run. Nothing is trained until you call `train`.

        Args:
            dataset: A `.npz` or `.hdf5` file, or a Minari folder.
            overrides: Config keys. They must name the `env`, and may name a preset or file as
                `base`.
            out: The run folder. One that holds the same models is used again, and None makes a new
                one in `data/runs`.
        """
        keys = {**overrides, "dataset": str(dataset)}
        base = keys.pop("base", None)
        given = config.load(base, keys) if base else config.Config(keys, set(keys))
        experiment = OfflineExperiment(given)
        if problem := unfit_copies(experiment.env):
            raise UserError(problem)
        params = experiment.to_json()
        if models := experiment.settings["models"]:
            _check_source(experiment, Path(models))
        if out and folders.is_offline(Path(out)):
            stored = config.encoded(folders.stored_config(Path(out)).values)
            wanted = json.loads(params)
            fixed = (stored.keys() | wanted.keys()) - RESUME_KEYS - {"models", "format"}
            fixed -= set() if "endings" in experiment.stages else {"ending_steps"}
            if changed := sorted(key for key in fixed if stored.get(key) != wanted.get(key)):
                raise UserError(
                    f"{out} holds a run with another {changed[0]}: choose another --out"
                )
            return cls(experiment, Path(out))
        with folders.claimed(out, f"offline-{Path(dataset).stem}", params) as folder:
            return cls(experiment, folder)

    @classmethod
    def resume(cls, folder: str | Path, overrides: Mapping[str, Any] | None = None) -> "OfflineRun":
        """The run with its finished stages, and perhaps with new planner settings.

        Args:
            folder: The run folder.
            overrides: New values for the planner's keys, the numbers of episodes, `threads` or
                `dataset`.
        """
        folders.check_changes(overrides, RESUME_KEYS)
        experiment = OfflineExperiment(folders.stored_config(Path(folder), overrides))
        experiment.notices += folders.version_notices(Path(folder))
        experiment.notices += follow_earlier_reading(
            experiment.source, experiment.dataset, Path(folder)
        )
        return cls(experiment, Path(folder))

    def _load(self, folder: Path, name: str) -> bool:
        """Takes a stage's weights from `folder`, if they were trained just as ours would be."""
        if not (path := folder / f"{name}.pt").exists():
            return False
        state = _check_stage(self.experiment, path)
        if same := state["recipe"] == json.dumps(self.experiment.recipe(name), sort_keys=True):
            self.experiment.stages[name].load_state_dict(state["weights"])
        elif folder == self.folder:
            raise UserError(f"{path} was trained with other settings than params.json now has")
        return same

    @serial_kernels()
    def estimate(self) -> str:
        """What the planner's episodes may cost, from the time of a few decisions."""
        grid, settings = self.experiment.grid, self.settings
        times, spread = [], grid[:: math.ceil(len(grid) / 7)]
        for setting in spread * 3:
            planner, began = self.experiment.planner(setting), time.perf_counter()
            planner(self.experiment.dataset.observations[0])
            times.append(time.perf_counter() - began)
        decision = float(np.reshape(times, (3, -1)).min(0).mean())
        episodes = search.episodes_needed(len(grid), settings["search_episodes"])
        episodes += settings["eval_episodes"]
        minutes = episodes * settings["max_path_length"] * decision / 60
        noun = "settings" if len(grid) > 1 else "setting"
        return (
            f"{len(grid):,} planner {noun}: {episodes:,} episodes at "
            f"{1000 * decision:.1f} ms a step, up to {minutes:,.1f} core-minutes beside training"
        )

    def train(self, report: Report = lambda name, figures: None) -> Values:
        """Does whatever is left to do. Returns what `results.json` holds.

        Args:
            report: A function that is called now and then, with a stage's name and a dict of its
                figures.
        """
        with locked(self.folder), serial_kernels():
            write_text(self.folder / "params.json", self.experiment.to_json())
            with self.experiment.runtime.active(), logger.Log(self.folder, ["log"]).receiving():
                for name in list(self.untrained):
                    self._train(name, report)
                    self.untrained.remove(name)
                with contextlib.closing(workers_for_episodes()) as workers:
                    return self._evaluate(workers, report)

    def _train(self, name: str, report: Report) -> None:
        model, source = self.experiment.stages[name], self.settings["models"]
        for scores in ("episodes.json", "results.json", "progress.csv"):  # of the models before
            (self.folder / scores).unlink(missing_ok=True)
        if source and self._load(Path(source), name):
            logger.log(f"{name}: taken from {source}")
            report(f"{name} (reused)", {"progress": 1})
        else:
            began = time.perf_counter()
            report(name, {"progress": 0})
            for figures in model.train(self.experiment.dataset):
                logger.log(f"{name}:", ", ".join(f"{k} {v:.4g}" for k, v in figures.items()))
                report(name, figures)
            logger.log(f"{name}: trained in {time.perf_counter() - began:.0f} s")
            report(name, {"progress": 1})
        recipe = json.dumps(self.experiment.recipe(name), sort_keys=True)
        checkpoint.save(
            self.folder / f"{name}.pt", {"recipe": recipe, "weights": model.state_dict()}
        )

    def controller(
        self, player: str | Values, rng: np.random.Generator | None = None
    ) -> Controller:
        """A function from an observation to its action, for one episode.

        Args:
            player: `"actor"`, `"cloning"`, or a dict of the planner's settings.
            rng: The generator of the planner's noise. None always gives the same noise.
        """
        if isinstance(player, str):
            actor = self.experiment.stages[player]

            def act(observation: np.ndarray) -> np.ndarray:
                state = torch.tensor(np.ravel(observation)[None], dtype=torch.float32)
                if state.shape[1] != actor.obs_dim or not state.isfinite().all():
                    raise UserError(f"expected {actor.obs_dim} finite numbers, got {observation}")
                return actor.act(state)[0].numpy()

            return act
        planner = self.experiment.planner(player)
        planner.reset(rng)
        return planner

    def _returns(
        self, workers: Workers, player: str | Values, episodes: str, count: int
    ) -> list[float]:
        """A player's first `count` episodes of the set "search" or "fresh", each played once."""
        known = self.played.setdefault(episodes, {}).setdefault(json.dumps(player), [])
        while len(known) < count:
            known += play(
                workers,
                self.experiment.env,
                lambda rng: self.controller(player, rng),
                (self.settings["seed" if episodes == "search" else "test_seed"], episodes),
                range(len(known), min(count, len(known) + 2 * self.experiment.runtime.threads)),
                self.settings["max_path_length"],
            )
            write_text(self.folder / "episodes.json", json.dumps(self.played) + "\n")
        return known[:count]

    def _evaluate(self, workers: Workers, report: Report) -> Values:
        if (self.folder / "episodes.json").exists():
            self.played = json.loads((self.folder / "episodes.json").read_bytes())
        grid, first = self.experiment.grid, self.settings["search_episodes"]
        trials, tried = sum(count for count, _ in search.rounds(len(grid), first)), []

        def trial(setting: Values, count: int) -> list[float]:
            tried.append(self._returns(workers, setting, "search", count))
            report("search", {"progress": len(tried) / trials, "return": np.mean(tried[-1])})
            return tried[-1]

        chosen = search.best(grid, trial, first)
        players: dict[str, Any] = {"cloning": "cloning", "actor": "actor", "planner": chosen}
        returns = {"dataset": self.experiment.dataset.returns.tolist()}
        for name, player in players.items():
            report("evaluation", {"progress": (len(returns) - 1) / 3})
            returns[name] = self._returns(workers, player, "fresh", self.settings["eval_episodes"])
        report("evaluation", {"progress": 1})
        means = {name: float(np.mean(values)) for name, values in returns.items()}
        results = {
            **{f"{name}_return": mean for name, mean in means.items()},
            **{f"{name}_score": self._score(mean) for name, mean in means.items()},
            "planner_settings": chosen,
            "chosen_online": len(grid) > 1,
            "settings": json.loads(self.experiment.to_json()),
            **{f"{name}_returns": values for name, values in returns.items()},
        }
        write_csv(self.folder / "progress.csv", self._rows(workers))
        write_text(self.folder / "results.json", json.dumps(results, indent=2) + "\n")
        return results

    def _score(self, value: float) -> float | None:
        return normalized_score(self.settings["env"], value)

    def _rows(self, workers: Workers) -> list[Row]:
        """One for each setting that the folder has seen; from its fresh episodes, if it has any."""
        rows = {}
        for episodes in ("search", "fresh"):
            for name, returns in list(self.played.get(episodes, {}).items()):
                if isinstance(setting := json.loads(name), str) or not returns:
                    continue
                row = {key.title().replace("_", ""): value for key, value in setting.items()}
                row |= {"EpisodeSet": episodes, "Episodes": len(returns)}
                actor = self._returns(workers, "actor", episodes, len(returns))
                with logger.captured() as figures:
                    for who, values in {"MPC": returns, "Actor": actor}.items():
                        scores = [v if (s := self._score(v)) is None else s for v in values]
                        logger.log_figures({f"{{}}{who}Evaluation": Moments.of(np.array(scores))})
                rows[name] = row | figures
        return list(rows.values())


def _check_stage(experiment: OfflineExperiment, path: Path) -> dict[str, Any]:
    """A saved stage, unless it was trained for another dataset or env."""
    state = checkpoint.load(path)
    for key, value in experiment.source.items():
        if json.loads(state.get("recipe", "{}")).get(key) != value:
            raise UserError(f"{path} was trained for another {key}, so it cannot be used here")
    return state


def _check_source(experiment: OfflineExperiment, folder: Path) -> None:
    if not (paths := [p for name in experiment.stages if (p := folder / f"{name}.pt").exists()]):
        raise UserError(f"models={folder} holds no trained offline models")
    for path in paths:
        _check_stage(experiment, path)

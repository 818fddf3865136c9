"""What `meta-rl tune` searches: a config, some fixed keys, and ranges for the others."""

import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from meta_rl.experiments import presets
from meta_rl.runs import catalog, config, validation
from meta_rl.runs.edits import RESUME_KEYS
from meta_rl.runs.experiment import Experiment
from meta_rl.runs.run import check_new, find_dataset, warm_started
from meta_rl.runs.sweeps import check_distinct, idle_in_training
from meta_rl.util.checks import Natural, convert
from meta_rl.util.errors import UserError
from meta_rl.util.keys import Role, Values

FIRST_SEED = 10_000  # trial k has this seed plus k
NUMBER = r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
RANGE = re.compile(rf"([^=]+)={NUMBER}:{NUMBER}(?::(.*))?")
# Scores would not compare if a search could change one of these.
MEASURE = {*catalog.having(Role.ENV, Role.TEST), "max_path_length", "task"}
MEASURE |= {"trial_episodes", "num_inner_grad_steps"}
PLACE_KEYS = RESUME_KEYS - config.LENGTH_KEYS  # which say only where a run trains


class Space:
    """Checks the config, both ends of each range and each choice.

    Args:
        source: A preset's name, or a YAML or JSON file.
        words: Each is `KEY=LOW:HIGH`, `KEY=LOW:HIGH:log`, `KEY=A,B,…` or `KEY=VALUE`.
    """

    def __init__(self, source: str, words: Sequence[str]) -> None:
        ranges = {found[1]: found for word in words if (found := RANGE.fullmatch(word))}
        for found in ranges.values():
            _check_range(found)
        ends = [RANGE.sub(r"\1=\2,\3", word) if RANGE.fullmatch(word) else word for word in words]
        self.source, given = source, config.parse_overrides(ends, "[{}]")
        self.seeds = convert("seed", list[Natural], given.pop("seed", [1, 2, 3]))
        if "seed" in ranges or max(self.seeds) >= FIRST_SEED:
            raise UserError(f"seed lists the fresh seeds, below {FIRST_SEED:,}, as in seed=1,2,3")
        check_distinct(given)
        self.fixed = {key: values[0] for key, values in given.items() if len(values) == 1}
        self.choices = {key: values for key, values in given.items() if len(values) > 1}
        if not self.choices:
            raise UserError("give a range to search, such as learning_rate=1e-4:1e-2:log")
        if barred := sorted(MEASURE & self.choices.keys()):
            raise UserError(f"{barred[0]} changes what is scored, so it cannot be tuned: sweep it")
        self.example = self._checked({})
        self.distributions = {key: self._distribution(key, ranges.get(key)) for key in self.choices}

    def given(self, keys: Values) -> config.Config:
        return config.load(self.source, self.fixed | keys)

    def _checked(self, keys: Values) -> Experiment:
        """With these keys, and the first value of each other that is searched."""
        first = {key: values[0] for key, values in self.choices.items()}
        experiment = Experiment(self.given(first | keys), find_dataset)
        if experiment.settings["ray_workers"]:
            raise UserError("a search spreads whole runs: leave ray_workers out, and use --ray")
        check_new(experiment)
        warm_started(experiment)
        validation.planned(experiment)
        return experiment

    def _distribution(self, key: str, found: re.Match[str] | None) -> BaseDistribution:
        tried = [self._checked({key: value}) for value in self.choices[key]]
        idle = {*catalog.having(Role.OUTPUT), *PLACE_KEYS, "label"}
        if key in idle or all(key in idle_in_training(each) for each in tried):
            raise UserError(f"{key} has no effect on this training, so it cannot be tuned")
        if not found:
            return CategoricalDistribution(range(len(tried)))  # a choice may be a list
        low, high = (each.settings[key] for each in tried)
        if not isinstance(low, int | float) or isinstance(low, bool):
            raise UserError(f"{key} is not a number, so list its choices as {key}=A,B")
        kind: Any = IntDistribution if isinstance(low, int) else FloatDistribution
        return kind(low, high, log=bool(found[4]))

    def rounded(self, draws: Values) -> Values:
        """To three digits, of the value or of a range that is narrower than that."""
        draws = dict(draws)
        for key, each in self.distributions.items():
            if isinstance(each, FloatDistribution) and draws[key]:
                size = min(abs(draws[key]), each.high - each.low)
                value = round(draws[key], 2 - math.floor(math.log10(size)))
                draws[key] = min(max(value, each.low), each.high)
        return draws

    def keys(self, draws: Values) -> Values:
        """From Optuna's values, among which a choice is its index."""
        listed = [k for k, d in self.distributions.items() if type(d) is CategoricalDistribution]
        return draws | {key: self.choices[key][draws[key]] for key in listed}

    @property
    def identity(self) -> Values:
        """All that the trials of one search share, as JSON gives it back."""
        values = {k: v for k, v in self.given({}).values.items() if k not in PLACE_KEYS}
        logs = {key: getattr(each, "log", None) for key, each in self.distributions.items()}
        shared = {"config": config.encoded(values), "values": self.choices, "log": logs}
        return json.loads(json.dumps(shared))

    def as_yaml(self, keys: Values, folder: Path) -> str:
        """A config for that folder. Each value is in JSON, which YAML reads too."""
        base = self.source if self.source in presets() else os.path.relpath(self.source, folder)
        values = {"base": base} | self.fixed | keys
        return "".join(f"{k}: {json.dumps(v, ensure_ascii=False)}\n" for k, v in values.items())


def _check_range(found: re.Match[str]) -> None:
    word, low, high, scale = found[0], float(found[2]), float(found[3]), found[4]
    if scale not in (None, "log"):
        raise UserError(f"{word}: a range is LOW:HIGH or LOW:HIGH:log")
    if low >= high:
        raise UserError(f"{word}: a range goes from the lower end to the higher, as LOW:HIGH")
    if scale and low <= 0:
        raise UserError(f"{word}: a log range has to lie above zero")

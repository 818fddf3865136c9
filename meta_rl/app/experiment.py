"""From flat config keys to a Trainer. The keys are the constructors' own arguments."""

import inspect
import json
from typing import Any

import meta_rl
from meta_rl.app import catalog
from meta_rl.app.config import Config, Values, layered
from meta_rl.core.checks import Count, Natural, Width, convert
from meta_rl.core.errors import UserError, import_extra, unknown
from meta_rl.core.logger import FormatNames, SnapshotMode
from meta_rl.core.seeding import set_seed
from meta_rl.core.threads import set_threads
from meta_rl.policies import CategoricalMLPPolicy, GaussianMLPPolicy
from meta_rl.processing import DiceMAMLSampleProcessor, MAMLSampleProcessor
from meta_rl.sampling import MAMLSampler
from meta_rl.sim.protocol import is_discrete, space_sizes
from meta_rl.sim.wrappers import NormalizedEnv
from meta_rl.trainer import Trainer
from meta_rl.utils import ClassEncoder

Parameters = dict[str, inspect.Parameter]

# Arguments that connect the objects, and so are not keys of theirs.
_WIRING = {"self", "name", "sess", "start_itr", "obs_dim", "action_dim"}
_WIRING |= {"env", "algo", "policy", "sampler", "sample_processor", "baseline", "return_baseline"}
_PARTS = NormalizedEnv, GaussianMLPPolicy, MAMLSampler, MAMLSampleProcessor, Trainer


def run_keys(
    env: str,
    env_args: dict[str, Any] | None = None,
    algo: str = "promp",
    baseline: str | None = None,
    return_baseline: str | None = None,
    seed: Natural = 1,
    threads: Width | None = None,
    format_strs: FormatNames = ("log", "csv"),
    snapshot_mode: SnapshotMode = "last",
    snapshot_gap: Count = 1,
) -> None:
    """Its signature declares the keys that belong to no constructor."""


def keys_of(part: type) -> Parameters:
    """A constructor's arguments, with those that its **kwargs pass on to base classes."""
    found: Parameters = {}
    for owner in (cls for cls in part.__mro__[:-1] if "__init__" in vars(cls)):
        parameters = inspect.signature(vars(owner)["__init__"]).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        found = {p.name: p for p in named if p.name not in _WIRING} | found
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return found


def all_keys() -> Parameters:
    """The keys of every built-in part."""
    names = [name for name, _ in catalog.ALGORITHMS.values()] + list(catalog.BASELINES)
    parts = [*_PARTS, *(getattr(meta_rl, name) for name in names)]
    keys = {name: parameter for part in parts for name, parameter in keys_of(part).items()}
    return keys | dict(inspect.signature(run_keys).parameters)


class Experiment:
    """Checks a config and builds its objects, without writing anything.

    `settings` holds every key that applies, defaults included.
    """

    def __init__(self, config: Config) -> None:
        self.notices, self.settings = list(config.notices), Values()
        algorithm, published = catalog.find_algorithm(str(config.values.get("algo", "promp")))
        known = all_keys() | keys_of(algorithm)
        if strangers := [key for key in config.values if key not in known]:
            raise unknown("key", strangers[0], known)
        self._given = layered(published, config.values)
        run = self._take(dict(inspect.signature(run_keys).parameters))

        if "tensorboard" in run["format_strs"]:
            import_extra("tensorboard", "tensorboard")

        set_seed(run["seed"])
        set_threads(run["threads"])
        env = self._build(NormalizedEnv, env=catalog.make_env(run["env"], run["env_args"] or {}))
        obs_dim, action_dim = space_sizes(env)
        family = CategoricalMLPPolicy if is_discrete(env) else GaussianMLPPolicy
        policy = self._build(family, obs_dim=obs_dim, action_dim=action_dim)
        sampler = self._build(MAMLSampler, env=env, policy=policy)
        self._given["max_path_length"] = self.settings["max_path_length"] = sampler.max_path_length
        algo = self._build(algorithm, policy=policy)
        parts = {"algo": algo, "env": env, "sampler": sampler, "policy": policy}
        self.trainer: Trainer = self._build(
            Trainer, sample_processor=self._processor(algo), **parts
        )
        self._drop_unused(config)
        if run["algo"] in catalog.ALGORITHMS:
            self._note_misnomer(published)

    def _processor(self, algo: Any) -> Any:
        if "adjusted_rewards" not in algo.needs:
            del self.settings["return_baseline"]
            baseline = self._baseline("baseline", "LinearFeatureBaseline")
            return self._build(MAMLSampleProcessor, baseline=baseline)
        baselines = {"baseline": self._baseline("baseline", "LinearTimeBaseline")}
        if "advantages" in algo.needs:
            baselines["return_baseline"] = self._baseline(
                "return_baseline", "LinearFeatureBaseline"
            )
        processor = self._build(DiceMAMLSampleProcessor, **baselines)
        if "advantages" not in algo.needs:
            del self.settings["return_baseline"], self.settings["gae_lambda"]
        return processor

    def _baseline(self, key: str, default: str) -> Any:
        self.settings[key] = self.settings[key] or default
        return self._build(catalog.find_baseline(self.settings[key]))

    def _take(self, parameters: Parameters) -> Values:
        """The checked values that the config gives for these parameters, or their defaults."""
        values = {}
        for name, parameter in parameters.items():
            value = self._given.get(name, parameter.default)
            if value is parameter.empty:
                raise UserError(f"the config needs a value for {name}")
            values[name] = convert(name, parameter.annotation, value)
        self.settings |= values
        return values

    def _build(self, part: type, **wiring: Any) -> Any:
        return part(**wiring, **self._take(keys_of(part)))

    def _drop_unused(self, config: Config) -> None:
        unused = [key for key in config.values if key not in self.settings]
        where = f"algo={self.settings['algo']} on {self.settings['env']}"
        if typed := [key for key in unused if key in config.typed]:
            raise UserError(f"{', '.join(typed)} does not apply to {where}")
        if unused:
            self.notices.append(f"ignoring {', '.join(unused)}: not used by {where}")

    def _note_misnomer(self, published: Values) -> None:
        """A file's own keys can turn `maml-trpo` into LVC, say."""
        for key, default in {"inner_type": "likelihood_ratio", "exploration": False}.items():
            if key in self.settings and self.settings[key] != published.get(key, default):
                name, value = self.settings["algo"], self.settings[key]
                self.notices.append(f"with {key}={value} this is not {name}")

    def to_json(self) -> str:
        try:
            return json.dumps(self.settings, indent=2, sort_keys=True, cls=ClassEncoder) + "\n"
        except TypeError as error:
            raise UserError(
                f"a config holds only numbers, text, lists and dicts: {error}"
            ) from None

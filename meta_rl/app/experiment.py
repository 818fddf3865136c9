"""From flat config keys to a Trainer. The keys are the constructors' own arguments."""

import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import meta_rl
from meta_rl.app import catalog
from meta_rl.app.config import Config, Values, layered
from meta_rl.core.checks import Count, Natural, Width, convert
from meta_rl.core.errors import UserError, import_extra, unknown
from meta_rl.core.logger import FormatNames, SnapshotMode
from meta_rl.core.seeding import set_seed
from meta_rl.core.threads import set_threads
from meta_rl.datasets.dataset import Dataset
from meta_rl.datasets.files import load_dataset
from meta_rl.gail import GAILProcessor
from meta_rl.policies import CategoricalMLPPolicy, GaussianMLPPolicy, Policy
from meta_rl.processing import DiceMAMLSampleProcessor, MAMLSampleProcessor, SampleProcessor
from meta_rl.sampling import MAMLSampler
from meta_rl.sim.contexts import WithContexts
from meta_rl.sim.protocol import Env, has_tasks, is_discrete, space_sizes
from meta_rl.sim.wrappers import NormalizedEnv
from meta_rl.trainer import Trainer
from meta_rl.utils import ClassEncoder
from meta_rl.valor import CategoricalContextPolicy, GaussianContextPolicy, VALORProcessor

Parameters = dict[str, inspect.Parameter]
FindExpert = Callable[[str, Env, int], Dataset]

# Arguments that connect the objects, and so are not keys of theirs.
_WIRING = {"self", "name", "sess", "start_itr", "obs_dim", "action_dim", "processor", "dataset"}
_WIRING |= {"env", "algo", "policy", "sampler", "sample_processor", "baseline", "return_baseline"}
_PARTS = NormalizedEnv, GaussianMLPPolicy, MAMLSampler, MAMLSampleProcessor, Trainer
_METHOD_PARTS = GAILProcessor, VALORProcessor, WithContexts, GaussianContextPolicy
REWARD_KEYS = ("scale_reward", "normalize_reward", "reward_alpha")
# By whether there are contexts, and whether actions are discrete.
POLICIES = {
    (False, False): GaussianMLPPolicy,
    (False, True): CategoricalMLPPolicy,
    (True, False): GaussianContextPolicy,
    (True, True): CategoricalContextPolicy,
}


def run_keys(
    env: str,
    env_args: dict[str, Any] | None = None,
    algo: str = "promp",
    method: Literal["gail", "valor"] | None = None,
    expert: str | None = None,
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
    parts = [*_PARTS, *_METHOD_PARTS, *(getattr(meta_rl, name) for name in names)]
    keys = {name: parameter for part in parts for name, parameter in keys_of(part).items()}
    return keys | dict(inspect.signature(run_keys).parameters)


class Experiment:
    """Checks a config and builds its objects, without writing anything.

    `settings` holds every key that applies, defaults included. `find_expert` turns GAIL's `expert`
    into data.
    """

    def __init__(self, config: Config, find_expert: FindExpert = load_dataset) -> None:
        self.notices, self.settings = list(config.notices), Values()
        self.expert: Dataset | None = None
        algorithm = catalog.find_algorithm(str(config.values.get("algo", "promp")))
        known = all_keys() | keys_of(algorithm)
        if strangers := [key for key in config.values if key not in known]:
            raise unknown("key", strangers[0], known)
        paths = {key: str(v) for key, v in config.values.items() if isinstance(v, Path)}
        config.values |= paths
        self._given, self._find_expert = config.values, find_expert
        run = self._take(dict(inspect.signature(run_keys).parameters))
        method = run["method"]
        if method and not algorithm.single_task:
            raise UserError(f"method={method} needs algo=vpg, npg, trpo or ppo")
        if "tensorboard" in run["format_strs"]:
            import_extra("tensorboard", "tensorboard")

        set_seed(run["seed"])
        set_threads(run["threads"])
        env = catalog.make_env(run["env"], run["env_args"] or {})
        published = catalog.algorithm_settings(run["algo"], env)
        self._given = layered(published, config.values)
        if method == "valor":
            env = self._build(WithContexts, env=env)
        env = self._build(NormalizedEnv, REWARD_KEYS if method == "gail" else (), env=env)
        obs_dim, action_dim = space_sizes(env)
        family = POLICIES[method == "valor", is_discrete(env)]
        policy = self._build(family, obs_dim=obs_dim, action_dim=action_dim)
        unfit = ["steps_per_env"] if has_tasks(env) else []
        sampler = self._build(MAMLSampler, unfit, env=env, policy=policy)
        self._given["max_path_length"] = self.settings["max_path_length"] = sampler.max_path_length
        algo = self._build(algorithm, policy=policy)
        parts = {"algo": algo, "env": env, "sampler": sampler, "policy": policy}
        parts["sample_processor"] = self._relabeled(self._processor(algo), env)
        unfit = ["num_inner_grad_steps"] if algo.single_task else []
        self.trainer: Trainer = self._build(Trainer, unfit, **parts)
        self._drop_unused(config)
        if run["algo"] in catalog.ALGORITHMS and not algo.single_task:
            self._note_misnomer(published)

    def _processor(self, algo: Any) -> Any:
        if "adjusted_rewards" not in algo.needs:
            del self.settings["return_baseline"]
            baseline = self._baseline("baseline", "LinearFeatureBaseline", algo.policy)
            kind = SampleProcessor if algo.single_task else MAMLSampleProcessor
            return self._build(kind, baseline=baseline)
        baselines = {"baseline": self._baseline("baseline", "LinearTimeBaseline", algo.policy)}
        if "advantages" in algo.needs:
            baselines["return_baseline"] = self._baseline(
                "return_baseline", "LinearFeatureBaseline", algo.policy
            )
        processor = self._build(DiceMAMLSampleProcessor, **baselines)
        if "advantages" not in algo.needs:
            del self.settings["return_baseline"], self.settings["gae_lambda"]
        return processor

    def _relabeled(self, processor: Any, env: Env) -> Any:
        """The processor, inside GAIL's or VALOR's if the method asks for it."""
        method, expert = self.settings["method"], self.settings.pop("expert")
        if method == "valor":
            return self._build(VALORProcessor, processor=processor, env=env)
        if method != "gail":
            return processor
        if expert is None:
            raise UserError("GAIL needs expert=PATH: a dataset or a run folder")
        self.settings["expert"] = expert
        self.expert = self._find_expert(expert, env, self.settings["max_path_length"])
        return self._build(GAILProcessor, processor=processor, env=env, dataset=self.expert)

    def _baseline(self, key: str, default: str, policy: Policy) -> Any:
        self.settings[key] = self._given.get(key) or default
        kind = catalog.find_baseline(self.settings[key])
        return self._build(kind, **({"policy": policy} if kind.is_critic else {}))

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

    def _build(self, part: type, unfit: Sequence[str] = (), /, **wiring: Any) -> Any:
        """The part, from its keys but the `unfit` ones, which could have no effect here."""
        keys = {key: value for key, value in keys_of(part).items() if key not in unfit}
        return part(**wiring, **self._take(keys))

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

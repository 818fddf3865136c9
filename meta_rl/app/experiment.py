"""From flat config keys to a Trainer. The keys are the constructors' own arguments."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

import meta_rl
from meta_rl.app import catalog, notices
from meta_rl.app.config import Config, layered
from meta_rl.app.keys import Builder, Parameters, keys_of
from meta_rl.cluster.connection import check_installed
from meta_rl.core.checks import Count, Natural, Width
from meta_rl.core.devices import Device, set_device
from meta_rl.core.errors import UserError, import_extra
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
from meta_rl.valor import CategoricalContextPolicy, GaussianContextPolicy, VALORProcessor

FindExpert = Callable[[str, Env, int], Dataset]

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
    physics: Literal["published", "fast"] = "published",
    algo: str = "promp",
    method: Literal["gail", "valor"] | None = None,
    expert: str | None = None,
    baseline: str | None = None,
    return_baseline: str | None = None,
    seed: Natural = 1,
    threads: Width | None = None,
    device: Device = "cpu",
    format_strs: FormatNames = ("log", "csv"),
    snapshot_mode: SnapshotMode = "last",
    snapshot_gap: Count = 1,
) -> None:
    """Its signature declares the keys that belong to no constructor."""


def all_keys() -> Parameters:
    """The keys of every built-in part."""
    names = [name for name, _ in catalog.ALGORITHMS.values()] + list(catalog.BASELINES)
    parts = [*_PARTS, *_METHOD_PARTS, *(getattr(meta_rl, name) for name in names)]
    keys = {name: parameter for part in parts for name, parameter in keys_of(part).items()}
    return keys | dict(inspect.signature(run_keys).parameters)


class Experiment(Builder):
    """Checks a config and builds its objects, without writing anything.

    `find_expert` turns GAIL's `expert` into data.
    """

    def __init__(self, config: Config, find_expert: FindExpert = load_dataset) -> None:
        self.expert: Dataset | None = None
        algorithm = catalog.find_algorithm(str(config.values.get("algo", "promp")))
        if "offline_algo" in config.values:
            raise UserError("this config is for `meta-rl offline DATASET base=CONFIG`")
        super().__init__(config, all_keys() | keys_of(algorithm))
        self._find_expert = find_expert
        run = self._take(dict(inspect.signature(run_keys).parameters))
        method = run["method"]
        if method and not algorithm.single_task:
            raise UserError(f"method={method} needs algo=vpg, npg, trpo or ppo")

        set_seed(run["seed"])
        set_threads(run["threads"])
        set_device(run["device"])
        env = catalog.make_env(run["env"], run["env_args"] or {})
        if run["physics"] == "fast" and not catalog.speed_up(env):
            del self.settings["physics"]
        published = catalog.algorithm_settings(run["algo"], env, run["baseline"])
        self._given = layered(published, self._given)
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
        if not self.trainer.ray_workers:
            del self.settings["ray_address"], self.settings["worker_threads"]
        self._drop_unused(f"algo={run['algo']} on {run['env']}")
        if run["algo"] in catalog.ALGORITHMS and not algo.single_task:
            self.notices += notices.misnomers(self.settings, published)
        batch = sampler.num_tasks * sampler.rollouts_per_meta_task * sampler.steps_per_slot
        self.notices += notices.early_decay(
            self.settings, batch * (self.trainer.num_inner_grad_steps + 1)
        )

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

    def check_extras(self) -> None:
        """Those that training needs. Reading a run needs none."""
        if "tensorboard" in self.settings["format_strs"]:
            import_extra("tensorboard", "tensorboard")
        if self.trainer.ray_workers:
            check_installed()

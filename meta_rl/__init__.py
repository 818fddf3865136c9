"""MAML-style meta-reinforcement learning on batched MuJoCo.

Names are imported on first use, so that `meta-rl --help` and env workers never load torch.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "algos.base": ["MAMLAlgo"],
    "algos.dice": ["DICEMAML", "TRPO_DICEMAML", "VPG_DICEMAML"],
    "algos.maml": ["TRPOMAML", "VPGMAML"],
    "algos.promp": ["PPOMAML", "ProMP"],
    "algos.single": ["NPG", "PPO", "TRPO", "VPG"],
    "algos.steps": ["AdamMAML", "TrustRegionMAML"],
    "app.offline": ["OfflineRun"],
    "app.runs": ["Run", "load_policy"],
    "app.sweeps": ["Sweep"],
    "baselines": ["Baseline", "LinearFeatureBaseline", "LinearTimeBaseline", "ZeroBaseline"],
    "core.devices": ["set_device"],
    "core.errors": ["EnvError", "TrainingDiverged", "UserError"],
    "core.portable": ["restore"],
    "core.seeding": ["set_seed"],
    "core.threads": ["set_threads"],
    "critic": ["MLPBaseline"],
    "datasets.dataset": ["Dataset"],
    "datasets.files": ["load_dataset", "save_dataset"],
    "gail": ["GAILProcessor"],
    "offline.crr": ["CRR"],
    "offline.dynamics": ["Ensemble"],
    "offline.learners": ["BehaviourCloning"],
    "offline.planner": ["ARCPlanner"],
    "offline.plas": ["PLAS"],
    "policies": [
        "CategoricalMLPPolicy",
        "GaussianMLPPolicy",
        "MetaCategoricalMLPPolicy",
        "MetaGaussianMLPPolicy",
        "Policy",
    ],
    "processing": [
        "DiceMAMLSampleProcessor",
        "DiceMetaSampleProcessor",
        "DiceSampleProcessor",
        "MAMLSampleProcessor",
        "MetaSampleProcessor",
        "SampleProcessor",
        "SingleSampleProcessor",
    ],
    "sampling": ["MAMLSampler", "MetaSampler"],
    "sim.checker": ["check_env"],
    "sim.contexts": ["WithContexts"],
    "sim.family": ["TaskFamily"],
    "sim.physics": ["MujocoFamily", "RandomPhysics"],
    "sim.wrappers": ["NormalizedEnv", "normalize"],
    "tester": ["Tester"],
    "trainer": ["Trainer"],
    "valor": ["CategoricalContextPolicy", "GaussianContextPolicy", "VALORProcessor"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
_MODULES = {"envs": "envs", "logger": "core.logger", "losses": "core.losses", "utils": "utils"}
__all__ = [*_HOME_OF, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"meta_rl.{_MODULES[name]}")
    if name in _HOME_OF:
        return getattr(importlib.import_module(f"meta_rl.{_HOME_OF[name]}"), name)
    raise AttributeError(f"module 'meta_rl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)

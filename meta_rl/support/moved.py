"""Where the modules of the first release went, so that users' imports and pickles still work."""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# A released module, and the modules that hold its names now.
MOVED: dict[str, list[str]] = {
    "app": [],
    "app.catalog": ["runs.catalog", "runs.envs"],
    "app.cli": ["cli.commands"],
    "app.config": ["runs.config"],
    "app.curves": ["reports.curves"],
    "app.experiment": ["runs.experiment"],
    "app.offline": ["runs.offline"],
    "app.runs": ["runs.run"],
    "app.sweeps": ["runs.sweeps"],
    "baselines": ["baselines.base", "baselines.linear"],
    "core": [],
    "core.checkpoint": ["support.checkpoint"],
    "core.checks": ["support.checks"],
    "core.devices": ["support.runtime"],
    "core.distributions": ["policies.distributions"],
    "core.episodes": ["data.episodes"],
    "core.errors": ["support.errors"],
    "core.formats": ["support.formats"],
    "core.inner": ["policies.inner"],
    "core.kernels": ["support.kernels"],
    "core.logger": ["support.logger"],
    "core.losses": ["policies.losses"],
    "core.networks": ["policies.mlp"],
    "core.normalizer": ["policies.normalizer"],
    "core.optim": ["support.optim"],
    "core.portable": ["support.portable"],
    "core.returns": ["processing.returns"],
    "core.samples": ["data.samples", "policies.stage"],
    "core.seeding": ["support.seeding"],
    "core.shards": ["shards.local"],
    "core.stats": ["support.stats"],
    "core.threads": ["support.threads", "support.runtime"],
    "critic": ["baselines.critic"],
    "datasets": [],
    "datasets.dataset": ["data.dataset", "data.layouts"],
    "datasets.files": ["data.files", "data.layouts"],
    "gail": ["algos.gail"],
    "policies": ["policies.policy", "policies.heads", "aliases"],
    "processing": ["processing.processors", "processing.dice", "aliases"],
    "sampling": ["sampling.sampler", "aliases"],
    "sim.contexts": ["algos.valor.contexts"],
    "valor": ["algos.valor.policies", "algos.valor.processor"],
}


def released_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` that finds what `module` once defined."""

    def find(name: str) -> Any:
        old = f"{module}.{name}".removeprefix("meta_rl.")
        if old in MOVED:
            return importlib.import_module(f"meta_rl.{old}")
        # The import system asks for submodules too, which must not set off other imports.
        submodule = name.startswith("__") or _is_submodule(module, name)
        for home in () if submodule else MOVED.get(old.rpartition(".")[0], ()):
            if name in (names := vars(importlib.import_module(f"meta_rl.{home}"))):
                return names[name]
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def _is_submodule(module: str, name: str) -> bool:
    return bool(PathFinder.find_spec(name, sys.modules[module].__path__))


class _Finder(MetaPathFinder, Loader):
    """Comes last among the finders, so it is asked only for modules that have no file."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        known = package == "meta_rl" and module in MOVED
        return ModuleSpec(name, self, is_package=True) if known else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = released_names(module.__name__)


def install() -> None:
    sys.meta_path.append(_Finder())

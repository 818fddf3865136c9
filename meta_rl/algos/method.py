"""What `method=` chooses: where a single-task algorithm's learning signal comes from."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

from meta_rl.data.dataset import Dataset
from meta_rl.data.env_facts import Env, is_discrete
from meta_rl.policies.heads import CategoricalMLPPolicy, GaussianMLPPolicy
from meta_rl.processing.processors import Processor
from meta_rl.sampling.sampler import MAMLSampler


class Workshop(Protocol):
    """Makes a run's parts from its config."""

    def build(self, part: type, /, **wiring: Any) -> Any:
        """The part, with its other arguments taken from the keys of the same names."""

    def dataset(self, key: str, env: Env) -> Dataset:
        """The data that a key names: a file, or fresh episodes of a run's policy."""


class Method:
    """This one learns from the env's reward. A subclass's arguments are config keys."""

    parts: ClassVar[tuple[type, ...]] = ()  # what it builds, whose arguments are keys too
    dataset_keys: ClassVar[tuple[str, ...]] = ()  # a run keeps a copy of what each names
    start_keys: ClassVar[tuple[str, ...]] = ()  # those that count only when a run begins
    unfit_keys: ClassVar[tuple[str, ...]] = ()  # other parts' keys that could have no effect

    def env(self, workshop: Workshop, env: Env) -> Env:
        return env

    def policy_class(self, env: Env) -> type:
        return CategoricalMLPPolicy if is_discrete(env) else GaussianMLPPolicy

    def processor(self, workshop: Workshop, processor: Processor, env: Env) -> Processor:
        return processor

    def idle_keys(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """The keys that these settings switch off, each with the reason."""
        return {}

    def assess(
        self, sampler: MAMLSampler, processor: Any, title: str, folder: Path, deterministic: bool
    ) -> Iterator[str]:
        """Writes its own test figures into `folder`, and yields the lines to show."""
        return iter(())

"""From a config to a trainer."""

from collections.abc import Callable
from typing import Any

from gymnasium.spaces import MultiBinary, MultiDiscrete

from meta_rl.data.dataset import Dataset
from meta_rl.data.env_facts import Env, env_name, has_tasks, space_sizes
from meta_rl.data.files import read_dataset
from meta_rl.data.spaces import choices, picture_shape
from meta_rl.rollout.sampler import MAX_TRIAL_STEPS
from meta_rl.rollout.workers.connection import check_installed
from meta_rl.runs import catalog, trust
from meta_rl.runs.config import Config
from meta_rl.runs.envs import make_env, speed_up
from meta_rl.runs.settings import resolve, run_keys, to_json
from meta_rl.scripting.trainer import Trainer
from meta_rl.sim.batches import inner_env, layers, privileged_size
from meta_rl.sim.probes import Probe
from meta_rl.sim.shown import WithTask
from meta_rl.util import logger
from meta_rl.util.errors import UserError, import_extra
from meta_rl.util.formats import find_format
from meta_rl.util.keys import WIRING, Role, Values, arguments_of, keys_with
from meta_rl.util.runtime import Runtime
from meta_rl.util.seeding import own_seed

# From a key, its value, an env and a time limit, to the data and notices about it.
FindDataset = Callable[[str, str, Env, int], tuple[Dataset, list[str]]]


def _read_dataset(key: str, path: str, env: Env, horizon: int) -> tuple[Dataset, list[str]]:
    return read_dataset(path, env, horizon)


class Experiment:
    """Checks a config and builds its objects, without writing or changing anything else."""

    def __init__(self, config: Config, find_dataset: FindDataset = _read_dataset) -> None:
        self.config, keys = config, run_keys(config)
        self.reward, self.datasets = catalog.find_reward(keys.method), dict[str, Dataset]()
        runtime = Runtime.of(keys.threads, keys.device, keys.seed)
        with runtime.active("build"), own_seed(keys.seed), logger.silenced():
            env = make_env(keys.env, keys.env_args, keys.wrappers, keys.randomize)
            space_sizes(env)
            if keys.physics == "fast":
                speed_up(env)
            self.settings, env, parts, self.idle, self.notices = resolve(config, keys, env)
            self.classes = [catalog.RunKeys, *(part for _, part, _ in parts)]
            self.trainer = self._built(env, parts, find_dataset)
            self._check_tests()
        self.trainer.runtime = runtime
        if (wanted := self.trainer.ray_workers) > (shards := self.trainer.shard_count):
            self.notices.append(
                f"ray_workers={wanted}, but the tasks are in {shards} shards, and a worker needs "
                "one: raise num_shards, up to meta_batch_size"
            )

    def _built(
        self, env: Env, parts: list[tuple[str, type, Values]], find_dataset: FindDataset
    ) -> Trainer:
        """Each part gets its keys, and by their names the parts and the facts that it asks for."""
        made = dict[str, Any](zip(("obs_dim", "action_dim"), space_sizes(env), strict=True))
        made |= {"env": env, "processor": None}
        if isinstance(env.action_space, MultiDiscrete | MultiBinary):
            made["choices"] = choices(env.action_space)
        if self.settings.get("network") and (shape := picture_shape(env.observation_space)):
            made["observation_shape"] = shape
        if isinstance(env, WithTask):
            made["task_size"] = env.task_size
        for name, part, keys in parts:
            made |= {
                "action_space": made["env"].action_space,
                "sample_processor": made["processor"],
            }
            wiring = {key: made[key] for key in arguments_of(part) if key in made.keys() & WIRING}
            made[name] = part(**wiring, **keys)
            for key in keys_with([part], Role.DATASET):
                found = find_dataset(
                    key, self.settings[key], made["env"], self.settings["max_path_length"]
                )
                made["dataset"] = self.datasets[key] = found[0]
                self.notices += found[1]
        shown = next((each for each in layers(env)[0] if isinstance(each, WithTask)), None)
        if shown and (normalizer := made["policy"].obs_normalizer):
            normalizer.gains = shown.gains(made["obs_dim"])
        return made["trainer"]

    def _check_tests(self) -> None:
        settings, trainer = self.settings, self.trainer
        if settings["eval_every"]:
            trainer.sampler.source.finite("validation")  # refuses an env whose sets have none
        episodes = settings["adaptation_episodes"] or 0
        length = settings["test_path_length"] or settings["max_path_length"]
        if trainer.algo.remembers and episodes * length > MAX_TRIAL_STEPS:
            raise UserError(
                f"adaptation_episodes={episodes:,} of test_path_length={length:,} steps are too "
                f"long a trial for a memory: the limit is {MAX_TRIAL_STEPS:,}"
            )

    def to_json(self) -> str:
        return to_json(self.settings)

    def check_extras(self) -> None:
        """Those that training needs, and the memory for it. Reading a run needs none."""
        if "tensorboard" in self.settings["format_strs"]:
            import_extra("tensorboard", "tensorboard")
        for name in self.settings["format_strs"]:
            find_format(name)
        if self.trainer.ray_workers:
            check_installed()
            if self.config.origin and "ray_address" not in self.config.typed:
                trust.check_address(self.trainer.ray_address, self.config.origin)
        wanted, given = self.settings.get("privileged_size"), privileged_size(self.trainer.env)
        if wanted and wanted != given:
            raise UserError(f"privileged_size={wanted}, but the env gives {given} such numbers")
        self.trainer.algo.check_room()
        self.trainer.algo.check_env(self.trainer.env)

    def check_evidence(self) -> None:
        """Refuses a policy that could find nothing out about its task."""
        settings, env = self.settings, inner_env(self.trainer.env)
        if self.trainer.policy.sees_reward or not has_tasks(env) or settings["observe_task"]:
            return
        cause = "sees_reward=false" if "sees_reward" in settings else settings["algo"]
        blindness = f"{cause} adapts without reading the reward"
        with self.trainer.runtime.active("probe"), logger.silenced():
            probe = Probe(env, settings["max_path_length"], settings["parallel"])
            if probe.tasks_show:
                return
        if probe.tasks_change_rewards:
            raise UserError(
                f"only the reward tells the tasks of {env_name(env)} apart, and {blindness}"
            )
        self.notices.append(
            f"random actions showed no difference between the tasks of {env_name(env)}. If they "
            f"differ only in a sparse reward, this run cannot adapt, since {blindness}"
        )

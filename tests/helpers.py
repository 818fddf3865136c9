"""Tiny experiments, and a user's env, for the tests to share."""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import meta_rl
from meta_rl.cli.commands import main
from meta_rl.envs import FreePointEnv
from meta_rl.runs import launchers
from meta_rl.runs.catalog import ALGORITHMS
from meta_rl.runs.config import Config
from meta_rl.runs.experiment import Experiment

DATA = Path(__file__).parent / "data"
TINY = {
    "env": "MetaPointGoalEnv",
    "n_itr": 2,
    "meta_batch_size": 4,
    "rollouts_per_meta_task": 3,
    "max_path_length": 6,
    "hidden_sizes": [5],
    "threads": 1,
}
SINGLE_TASK = ["vpg", "npg", "trpo", "ppo"]
WITH_MEMORY = ["rl2", "varibad"]
OFF_POLICY = ["sac", "pearl"]
OTHERS = [*SINGLE_TASK, *WITH_MEMORY, *OFF_POLICY, "identify", "rma", "cavia-dynamics"]
META_ALGORITHMS = [name for name in ALGORITHMS if name not in OTHERS]
RL2 = {"algo": "rl2", "memory_size": 4, "trial_episodes": 3, "max_epochs": 2, "num_minibatches": 2}
VARIBAD = RL2 | {"algo": "varibad", "belief_size": 2, "decoder_sizes": [5]}
IDENTIFY = {"algo": "identify", "estimator_sizes": [6], "estimator_minibatches": 2, "max_epochs": 2}
IDENTIFY |= {"num_minibatches": 2, "critic_sizes": [4], "critic_epochs": 1, "critic_minibatches": 2}
RMA = IDENTIFY | {"algo": "rma", "belief_size": 2}
ONE = TINY | {"algo": "ppo", "env": "FreePointEnv", "rollouts_per_meta_task": 1}
VALOR = ONE | {"method": "valor", "meta_batch_size": 8, "baseline": "LinearFeatureBaseline"}
VALOR |= {"num_minibatches": 2, "max_epochs": 2, "decoder_steps": 2}
ONE |= {"steps_per_env": 10, "critic_epochs": 1, "critic_minibatches": 2}
GAIL = ONE | {"method": "gail", "expert": str(DATA / "point-expert.npz")}
REPLAY = {"q_sizes": [6], "batch_size": 4, "warmup_steps": 0, "updates_per_step": 0.05}
SAC = REPLAY | {"algo": "sac", "env": "FreePointEnv", "rollouts_per_meta_task": 1}
SAC |= {"steps_per_env": 10}
PEARL = REPLAY | {"algo": "pearl", "rollouts_per_meta_task": 1, "train_tasks": 5, "belief_size": 2}
PEARL |= {"encoder_sizes": [4], "tasks_per_update": 3, "context_steps": 5}
CONTEXT = {"context_size": 3, "adapt_params": ["context"], "normalize_inner_gradient": True}
CAVIA = CONTEXT | {"trainable_inner_step_size": True, "outer_critic": True, "critic_sizes": [4]}
BODY = {"env": "HalfCheetahRandDirecEnv", "max_path_length": 10, "normalize_obs": True}
MOTORS = BODY | {"env": "HalfCheetahRandMotorsEnv"}
CUT = {"env": "Go1Env", "max_path_length": 5, "steps_per_env": 4}
# Every method, and each way in which one keeps its samples.
EVERY_KIND = [BODY | CAVIA | {"num_minibatches": 2}, {"algo": "dice"}, {"algo": "emaml-vpg"}]
EVERY_KIND += [{"algo": "maml-trpo", "fisher_share": 0.5, "network": "networks:Skip"}]
EVERY_KIND += [
    {"env": "helpers:heavy_hopper"},
    MOTORS | {"algo": "cavia-dynamics", "context_size": 2},
]
EVERY_KIND += [RL2 | {"memory": "networks:LSTM"}, VARIBAD, MOTORS | IDENTIFY, RMA | {"n_itr": 4}]
EVERY_KIND += [IDENTIFY | CUT | {"rollouts_per_meta_task": 1}, ONE | {"env": "Hopper-v5"}]
EVERY_KIND += [GAIL | {"env": "helpers:FallingPoint"}, VALOR, SAC, PEARL]
OFFLINE = {"env": "FreePointEnv", "threads": 1, "max_path_length": 4, "eval_episodes": 2}
OFFLINE |= {"model_sizes": [4], "actor_sizes": [4], "q_sizes": [4], "model_epochs": 2}
OFFLINE |= {"actor_steps": 5, "cloning_steps": 5, "batch_size": 8, "candidates": 6}


def build(**keys):
    typed = set(keys) - {"hidden_sizes"}  # which the configs above bring, even to a network
    return Experiment(Config(TINY | keys, typed)).trainer


def command(*words):
    """Runs the command line in this process. Returns its exit code."""
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code


def start(*words):
    """The command line as a process of its own."""
    words = [sys.executable, "-m", "meta_rl", *map(str, words)]
    return subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def trained(**keys):
    """The final parameters, and the log without its time columns."""
    trainer, rows = build(**keys), []
    trainer.train(rows.append)
    return trainer.algo.meta_params.numpy(), [timeless(row) for row in rows]


def timeless(row):
    return {key: value for key, value in row.items() if "Time" not in key and key != "elapsed"}


def sample_stages(trainer):
    """The samples before each inner step and after the last, through the public interface."""
    stages = []
    for k in range(trainer.num_inner_grad_steps + 1):
        stages.append(trainer.processor.process_samples(trainer.sampler.obtain_samples()))
        if k < trainer.num_inner_grad_steps:
            trainer.algo.adapt(stages[-1])
    return stages


def flat(arrays):
    arrays = arrays.values() if isinstance(arrays, dict) else arrays
    return np.concatenate([np.ravel(array) for array in arrays])


def make_path(rewards, observations=None, **extra):
    steps = len(rewards)
    observations = np.zeros((steps, 1)) if observations is None else observations
    path = {"observations": observations, "actions": np.zeros((steps, 1))}
    return path | {"rewards": np.array(rewards, float)} | extra


class LineEnv(gymnasium.Env):
    """Someone else's env: walk along a line to a hidden goal, and stop past ±1."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = Box(-1.0, 1.0, (1,), np.float64)
    goal = 0.0

    def sample_tasks(self, n):
        return list(np.random.uniform(-1, 1, n))

    def set_task(self, task):
        self.goal = task

    def get_task(self):
        return self.goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.9, 0.9, 1)
        return self.x, {}

    def step(self, action):
        self.x = self.x + action
        return self.x, -abs(self.x[0] - self.goal), abs(self.x[0]) > 1, False, {"goal": self.goal}


class CountingEnv(gymnasium.Env):
    """The observation counts the steps, and each earns 1."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = Box(-1.0, 1.0, (1,), np.float64)

    def __init__(self, fall_at=5):
        self.fall_at = fall_at

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1), {}

    def step(self, action):
        self.count += 1
        return np.full(1, self.count, float), 1.0, self.count == self.fall_at, False, {}


class FallingPoint(FreePointEnv):
    def transition(self, state, action, task, noise):
        moved, reward, _ = super().transition(state, action, task, noise)
        return moved, reward, moved[:, 0] < -0.05


def make_tester(trainer, n_itr, **options):
    parts = trainer.algo, trainer.env, trainer.sampler, trainer.processor, trainer.policy
    return meta_rl.Tester(*parts, n_itr, **options)


class Talkative(LineEnv):
    def log_diagnostics(self, paths, prefix=""):
        meta_rl.logger.logkv(
            prefix + "Goal", np.mean([path["env_infos"]["goal"][0] for path in paths])
        )
        meta_rl.logger.logkv(prefix + "Mood", "fine")


def one_by_one(jobs, *_):
    """In place of a process for each run, which takes seconds to start."""
    for job in jobs:
        run = meta_rl.Run.resume(job.folder, job.keys)
        with contextlib.closing(launchers.news_of(run, job.checks)) as news:
            while not job.ended:
                try:
                    job.hear(next(news))
                except meta_rl.TrainingDiverged as error:
                    job.fail(error)
                yield job


def heavy_hopper():
    """Plain pickling would lose its edit."""
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.model.body_mass[1] = 30
    env.sample_tasks, env.set_task = lambda n: list(range(n)), lambda task: None
    return env


def stopped(run, iterations):
    """The run's folder, after so many of its iterations."""
    with contextlib.closing(run.iterations()) as rows:
        for _ in range(iterations):
            next(rows)
    return run.folder


def write_manuals_files():
    """The method and the effect of the how-to pages, which are short and use public names."""
    for page, name, most in ("method", "correlate", 150), ("effect", "sticky", 40):
        text = (DATA.parents[1] / f"docs/how-to/{page}.md").read_text("utf-8")
        code = re.search("```python\n(.*?)```", text, re.S)[1]
        assert code.count("\n") < most and "meta_rl." not in code
        Path(f"{name}.py").write_text(code)

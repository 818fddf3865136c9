"""The checks and the speeds in docs/reference/meta-world.md.

python benchmarks/meta_world.py experts   # all 50 envs, through our sampler and in a plain loop
python benchmarks/meta_world.py speed     # our sampler beside a plain loop over the package's env
python benchmarks/meta_world.py memory ml45
"""

import contextlib
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np
import psutil
import typer
from metaworld.policies import ENV_POLICY_MAP

import meta_rl
from meta_rl.envs import MetaWorld
from meta_rl.envs.meta_world import package

app = typer.Typer(add_completion=False)


class Experts:
    """The package's scripts, one for each task. They act on what `WithTask` shows."""

    def __init__(self, tasks):
        self.scripts = [ENV_POLICY_MAP[task["name"]]() for task in tasks]

    def get_actions(self, observations):
        with warnings.catch_warnings(action="ignore"):  # of actions that will be clipped
            actions = [
                [script.get_action(np.r_[seen[:36], seen[39:]]) for seen in own]
                for script, own in zip(self.scripts, observations, strict=True)
            ]
        return np.array(actions, float), None


def through_our_sampler(tasks, steps):
    """Each task's path."""
    env = meta_rl.WithTask(MetaWorld("ML45"))
    sampler = meta_rl.MAMLSampler(env, Experts(tasks), 1, len(tasks), steps)
    sampler.set_tasks(tasks)
    episodes = sampler.obtain_samples()
    sampler.close()
    return [episodes[k][0] for k in range(len(tasks))]


def in_a_plain_loop(task, steps):
    """The observations without their goals, the rewards and the successes."""
    env, script = package.build(task["name"]), ENV_POLICY_MAP[task["name"]]()
    package.set_task(env, task, goal_shown=True)
    (observation, _), rows = env.reset(), []
    for _ in range(steps):
        with warnings.catch_warnings(action="ignore"):
            action = script.get_action(observation.copy()).astype(float).clip(-1, 1)
        following, reward, _, _, info = env.step(action)
        rows.append((observation[:36], reward, bool(info["success"])))
        observation = following
    return map(np.array, zip(*rows, strict=True))


@app.command()
def experts(goals: int = 3):
    meta_rl.set_threads(1)
    counts = np.zeros(3, int)
    for name in package.catalog().ALL_V3_ENVIRONMENTS:
        tasks = MetaWorld("ML1", name).task_set("test")[:goals]
        solved, gaps = [], []
        for task, path in zip(tasks, through_our_sampler(tasks, 500), strict=True):
            observations, rewards, successes = in_a_plain_loop(task, 500)
            ours = path["env_infos"]["success"].any()
            solved.append([ours, successes.any(), ours == successes.any()])
            seen = np.abs(path["observations"][:, :36] - observations).max()
            gaps.append([seen, np.abs(path["rewards"] - rewards).max()])
        counts += np.sum(solved, 0)
        print(name, np.sum(solved, 0), "gaps {:.0e} {:.0e}".format(*np.max(gaps, 0)), flush=True)
    print("solved by ours {}, in the loop {}; the same outcome in {}".format(*counts))


@app.command()
def speed(threads: int = 2, rounds: int = 3):
    """Both play a new policy's noisy actions. The loop is charged neither a policy nor resets."""
    meta_rl.set_threads(threads)
    for name in "reach-v3", "push-v3", "pick-place-v3", "door-open-v3":
        family = MetaWorld("ML1", name)
        policy = meta_rl.GaussianMLPPolicy(39, 4, hidden_sizes=(64, 64), output_gain=0.01)
        env = meta_rl.normalize(family, normalization_scale=1)
        sampler = meta_rl.MAMLSampler(env, policy, 10, 10, 100)
        sampler.obtain_samples()  # which also makes each goal's start
        plain, speeds = package.build(name), []
        for _ in range(rounds):
            began = time.perf_counter()
            episodes = sampler.obtain_samples()
            ours, seconds = len(episodes.rewards) / (time.perf_counter() - began), 0
            for k, task in enumerate(sampler.tasks):
                package.set_task(plain, task)
                plain.reset()
                actions, began = episodes[k][0]["actions"].clip(-1, 1), time.perf_counter()
                for action in actions:
                    plain.step(action)
                seconds += time.perf_counter() - began
            speeds.append([ours, 1000 / seconds])
        sampler.close()
        ours, loop = np.median(speeds, 0)
        print(f"{name}: {ours:,.0f} steps/s, the loop {loop:,.0f}: {ours / loop:.1f} times")


@app.command()
def memory(preset: str, iterations: int = 3, threads: int = 2, tasks: int = 50, keys: str = ""):
    """The peak over a command and all its workers. Pages that they share count once."""
    with tempfile.TemporaryDirectory() as run:
        for words in (
            f"train {preset} n_itr={iterations} threads={threads} {keys} --out {run}",
            f"resume {run} n_itr={iterations + 1}",
            f"test {run} --tasks {tasks}",
        ):
            command = [sys.executable, "-m", "meta_rl", *words.split()]
            process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):  # one has just ended
                    everyone = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(each.memory_full_info().pss for each in everyone))
                time.sleep(0.5)
            assert process.returncode == 0
            print(f"{words.replace(run, 'RUN')}: {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    app()

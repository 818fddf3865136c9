"""Trains and tests every run of the results page that `data/results` does not hold yet.

python benchmarks/results.py [PATTERN]   # such as 'throw/*', or 'go1/rl2-21'

Each run has one core. It can be stopped at any time, and goes on from its checkpoints.
"""

import fnmatch
import itertools
import json
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import joblib
import typer
from keep import keep, keep_offline

from meta_rl.experiments import presets
from meta_rl.experiments.offline import make_datasets

ROOT = Path(__file__).parents[1]
RUNS, STORE = Path("data/runs/results"), ROOT / "data" / "results"
SEEDS = 21, 22, 23  # which nothing was tuned on
METHODS = "blind", "promp", "cavia", "rl2", "varibad", "pearl", "identify", "oracle"
PEARL_STEPS = 200_000  # since each takes it dozens of times as long
# A gradient step adapts on the episodes that its preset tests with. The others play a trial.
ADAPTS_ON = {"promp": 10, "cavia": 8}
WITH_MEMORY = "rl2", "varibad", "pearl", "identify"


class Family(NamedTuple):
    keys: list[str]
    steps: int
    test: list[str]


GO1_RULES = json.dumps(presets()["go1-faults"]["randomize"])
FAMILIES = {
    "direction": Family(["env=HalfCheetahRandDirecEnv"], 1_000_000, ["--tasks", "200"]),
    "motors": Family(["env=HalfCheetahRandMotorsEnv"], 2_000_000, ["--tasks", "200"]),
    "speed": Family(
        ["env=HalfCheetahRandVelEnv", "max_path_length=200"], 2_000_000, ["--tasks", "200"]
    ),
    "throw": Family(["env=ThrowEnv"], 2_000_000, ["--tasks", "200"]),
    "go1": Family(
        ["env=Go1Env", f"randomize={GO1_RULES}"], 10_000_000, ["--tasks", "200", "--deterministic"]
    ),
}

# The runs beside the benchmark: the words of `train`, and then those of `test`.
MOTORS = "env=HalfCheetahRandMotorsEnv max_steps=2e6"
MANY = "test_episodes=2 --tasks 200"
OTHERS = {
    "motors/dynamics-step": ("cheetah-motors max_steps=2e6", f"{MANY} adaptation_episodes=1"),
    "motors/concatenate": (f"identify conditioning=concatenate {MOTORS}", MANY),
    "motors/rma": (f"rma {MOTORS}", MANY),
    "presets/cavia": ("cavia", ""),
    "presets/point": ("point", ""),
    "presets/navigation": ("navigation", "--tasks 400"),
}
# LOOP's datasets, each with the words that `offline` is given.
HOPPER_PLANS = "env=Hopper-v5 horizon=2 kappa=0.3 sigma=0.05"
OFFLINE = {
    "halfcheetah-medium": "env=HalfCheetah-v5",
    "halfcheetah-mixed": "env=HalfCheetah-v5",
    "hopper-medium": HOPPER_PLANS,
    "hopper-mixed": HOPPER_PLANS,
}
PAYLOADS = "test_episodes=1 --deterministic --vary body_mass=0,2.5,5,7.5,10 --steps 0 --tasks 100"
# A second test, for a figure.
SECOND = {f"go1/{method}": PAYLOADS for method in ("blind", "rl2", "identify", "oracle")}
SECOND["motors/identify"] = "test_episodes=1 test_path_length=30 --steps 0 --tasks 20"
# The manual shows these figures of a test, so their data is stored too.
PICTURES = {"motors/identify-21": "test-1/estimates", "go1/identify-21": "test/change"}


def cell(family, method):
    """The words that train one cell of the benchmark, and those that test it."""
    keys, steps, options = FAMILIES[family]
    keys = [*keys, f"max_steps={PEARL_STEPS if method == 'pearl' else steps}"]
    if family == "go1" and method in WITH_MEMORY:  # a robot has no reward to read
        keys.append("sees_reward=false")
        if method != "pearl":  # their trial is one episode here, and the control needs a second
            options = [*options, "--steps", "1"]
    if method in ADAPTS_ON:
        options = [*options, f"adaptation_episodes={ADAPTS_ON[method]}"]
    return [method, *keys], ["test_episodes=2", *options]


def commands():
    """For the name of each run, the command that trains it and then those that test it."""
    groups = {f"{f}/{method}": cell(f, method) for f in FAMILIES for method in METHODS}
    groups |= {name: (train.split(), test.split()) for name, (train, test) in OTHERS.items()}
    found = {}
    for seed, (group, (train, test)) in itertools.product(SEEDS, groups.items()):
        run = str(RUNS / (name := f"{group}-{seed}"))
        found[name] = [["train", *train, f"seed={seed}", "--out", run], ["test", run, *test]]
        if group in SECOND:
            found[name].append(["test", run, *SECOND[group].split(), "--out", f"{run}/test-1"])
    for seed, (dataset, keys) in itertools.product(SEEDS, OFFLINE.items()):
        run, data = str(RUNS / (name := f"loop/{dataset}-{seed}")), f"{RUNS / dataset}.npz"
        words = [data, "offline_algo=crr", *keys.split(), f"seed={seed}"]
        found[name] = [["offline", *words, "--out", run]]
    return found


def record_datasets():
    for env, last in ("HalfCheetah-v5", "halfcheetah-mixed"), ("Hopper-v5", "hopper-mixed"):
        if not (ROOT / RUNS / f"{last}.npz").exists():
            make_datasets(env, ROOT / RUNS, threads=1)


def origin():
    """The commit and the machine. A run of code that has been edited could not be repeated."""

    def git(*words):
        return subprocess.check_output(["git", *words], cwd=ROOT, text=True).strip()

    if git("status", "--porcelain", "meta_rl", "envs", "experiments", "benchmarks"):
        raise SystemExit("commit your changes first, so that each result has a commit")
    facts = Path("/proc/cpuinfo")
    named = facts.exists() and re.search(r"model name\s*: (.*)", facts.read_text())
    processor = named[1] if named else platform.processor()
    return {"commit": git("rev-parse", "HEAD"), "processor": processor}


def carry_out(name, train, *tests, noted):
    run = ROOT / RUNS / name
    begun = (run / "params.json").exists()
    for words in [["resume", str(RUNS / name)] if begun else train, *tests]:
        command = [sys.executable, "-m", "meta_rl", *words, "threads=1"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            return f"{name} failed: {done.stderr.strip()}"
    shutil.rmtree(STORE / name, ignore_errors=True)
    if train[0] == "offline":
        keep_offline(run, STORE / name)
    else:
        keep(run, STORE / name, label=name.partition("/")[2].rpartition("-")[0])
    if picture := PICTURES.get(name):
        shutil.copy(run / f"{picture}.csv", STORE / name / f"{picture}.csv")
        shutil.copy(run / f"{picture}.png", ROOT / "docs" / "images")
    noted = noted | json.loads((run / "versions.json").read_text())
    noted["commands"] = [shlex.join(["meta-rl", *words]) for words in (train, *tests)]
    (STORE / name / "origin.json").write_text(json.dumps(noted, indent=2) + "\n")
    return f"{name} is stored"


def main(pattern: str = typer.Argument("*")):
    noted = origin()
    left = {
        name: words
        for name, words in commands().items()
        if fnmatch.fnmatch(name, pattern) and not (STORE / name / "origin.json").exists()
    }
    print(f"{len(left)} runs are left", flush=True)
    if any(name.startswith("loop/") for name in left):
        record_datasets()
    jobs = [joblib.delayed(carry_out)(name, *words, noted=noted) for name, words in left.items()]
    lines = []
    for line in joblib.Parallel(-1, "threading", return_as="generator_unordered")(jobs):
        print(line, flush=True)
        lines.append(line)
    raise typer.Exit(not all(line.endswith("is stored") for line in lines))


if __name__ == "__main__":
    typer.run(main)

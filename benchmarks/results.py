"""Trains and tests every run of the benchmark that `data/results` does not hold yet.

python benchmarks/results.py [PATTERN]   # such as 'throw/*', or 'go1/rl2-21'

Each run has one core. It can be stopped at any time, and goes on from its checkpoints.
"""

import fnmatch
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
from keep import keep

from meta_rl.experiments import presets

ROOT = Path(__file__).parents[1]
RUNS, STORE = Path("data/runs/results"), ROOT / "data" / "results"
SEEDS = 21, 22, 23  # which nothing was tuned on
METHODS = "blind", "promp", "cavia", "rl2", "varibad", "pearl", "identify", "oracle"
PEARL_STEPS = 200_000  # since each takes it dozens of times as long
# A gradient step adapts on the episodes that its preset tests with. The others play one.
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
PAYLOADS = ["--vary", "body_mass=0,2.5,5,7.5,10", "--steps", "0", "--tasks", "100"]


def commands(family, method, seed):
    """The one that trains a run, and those that test it."""
    keys, steps, options = FAMILIES[family]
    run = str(RUNS / family / f"{method}-{seed}")
    keys = [*keys, f"max_steps={PEARL_STEPS if method == 'pearl' else steps}", f"seed={seed}"]
    if family == "go1" and method in WITH_MEMORY:  # a robot has no reward to read
        keys, options = [*keys, "sees_reward=false"], [*options, "--steps", "1"]
    if method in ADAPTS_ON:
        options = [*options, f"adaptation_episodes={ADAPTS_ON[method]}"]
    found = [["train", method, *keys, "--out", run], ["test", run, "test_episodes=2", *options]]
    if family == "go1" and method in ("blind", "rl2", "identify", "oracle"):
        found.append(["test", run, "test_episodes=1", "--deterministic", *PAYLOADS])
        found[-1] += ["--out", f"{run}/test-1"]
    return found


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


def carry_out(family, method, seed, noted):
    name = f"{family}/{method}-{seed}"
    run, (train, *tests) = ROOT / RUNS / name, commands(family, method, seed)
    begun = (run / "params.json").exists()
    for words in [["resume", str(RUNS / name)] if begun else train, *tests]:
        command = [sys.executable, "-m", "meta_rl", *words, "threads=1"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            return f"{name} failed: {done.stderr.strip()}"
    shutil.rmtree(STORE / name, ignore_errors=True)
    keep(run, STORE / name, label=method)
    noted = noted | json.loads((run / "versions.json").read_text())
    noted["commands"] = [shlex.join(["meta-rl", *words]) for words in (train, *tests)]
    (STORE / name / "origin.json").write_text(json.dumps(noted, indent=2) + "\n")
    return f"{name} is stored"


def main(pattern: str = typer.Argument("*")):
    noted, left = origin(), []
    for family in FAMILIES:
        for seed in SEEDS:
            for method in METHODS:
                name = f"{family}/{method}-{seed}"
                if fnmatch.fnmatch(name, pattern) and not (STORE / name / "origin.json").exists():
                    left.append(joblib.delayed(carry_out)(family, method, seed, noted))
    print(f"{len(left)} runs are left", flush=True)
    lines = []
    for line in joblib.Parallel(-1, "threading", return_as="generator_unordered")(left):
        print(line, flush=True)
        lines.append(line)
    raise typer.Exit(not all(line.endswith("is stored") for line in lines))


if __name__ == "__main__":
    typer.run(main)

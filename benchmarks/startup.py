"""Seconds from typing a command to its help text, and to training's first sample."""

import subprocess
import sys
import tempfile
import time

# Runs the real command, and leaves as soon as the first env step has been taken.
FIRST_SAMPLE = """
import os, sys
from meta_rl.cli.commands import main
from meta_rl.rollout.collector import Collector
step = Collector.step
Collector.step = lambda *args: (step(*args), os._exit(0))
main()
"""


def seconds(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    print(f"--help        {seconds('-m', 'meta_rl', '--help'):.2f} s")
    with tempfile.TemporaryDirectory() as out:
        taken = seconds("-c", FIRST_SAMPLE, "train", "paper/cheetah-dir", "--out", out)
    print(f"first sample  {taken:.2f} s")

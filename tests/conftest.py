import gc
import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY
from hypothesis import settings
from threadpoolctl import threadpool_limits

import meta_rl
from meta_rl.sim.mujoco.graphics import NO_GRAPHICS, choose_graphics

# Outside a run, their idle threads would spin against the other process of tests.
torch.set_num_threads(1)
threadpool_limits(1)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def clean_process(tmp_path, monkeypatch):
    """Each test starts seeded and quiet, on one thread, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    meta_rl.set_seed(0)
    meta_rl.set_threads(1)
    meta_rl.set_device("cpu")
    meta_rl.logger.configure(format_strs=())
    handler = signal.getsignal(signal.SIGTERM)  # the command line replaces it
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def tiny(clean_process):
    Path("tiny.json").write_text(json.dumps(TINY))


@pytest.fixture
def module(monkeypatch):
    """Writes a user's file in the current folder, and forgets it afterwards."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield Path("mine.py").write_text
    sys.modules.pop("mine", None)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def pytest_configure(config):
    config.addinivalue_line("markers", "draws: MuJoCo draws, which needs EGL, OSMesa or a screen")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all of torch's objects


def pytest_runtest_setup(item):
    # Where MUJOCO_GL asks for one kind, as in CI, a test that cannot draw must fail.
    if item.get_closest_marker("draws") and not (os.environ.get("MUJOCO_GL") or choose_graphics()):
        pytest.skip(NO_GRAPHICS)


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=1, help="times to kill each kind of run")

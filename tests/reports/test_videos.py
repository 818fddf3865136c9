"""`meta-rl video`"""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import pytest
from helpers import command

from meta_rl import Run
from meta_rl.reports.videos import film

pytestmark = pytest.mark.usefixtures("tiny")


def test_a_points_video_shows_the_testers_task_before_and_after():
    run = Run.create("tiny.json", {"inner_lr": 1, "rollouts_per_meta_task": 30})
    run.train()
    returns = film(run, Path("a.gif"), steps=2, size=96, deterministic=True)
    assert returns[0] == pytest.approx(run.tester(0, deterministic=True).train()[-1, 0])
    assert returns[1] > returns[0]
    frames = imageio.imread("a.gif")
    assert frames.shape[:3] == (7, 96, 192) and (frames[0] != frames[-1]).any()


def test_what_cannot_be_filmed_says_why(capsys, monkeypatch):
    Run.create("tiny.json", {"env": "BernoulliBanditEnv"}, Path("run")).train()
    assert command("video", "run") == command("video", "run", "--out", "a.avi") == 2
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert command("video", "run") == 2
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("cannot be filmed", ".mp4 or .gif", '".[video]"'))


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs libosmesa6")
@pytest.mark.slow
def test_a_body_is_filmed_without_a_screen_or_says_what_to_install():
    Run.create("tiny.json", {"env": "HalfCheetahRandDirecEnv"}, Path("run")).train()
    words = [sys.executable, "-m", "meta_rl", "video", "run", "--size", "96"]
    bare = {key: value for key, value in os.environ.items() if key not in ("MUJOCO_GL", "DISPLAY")}
    subprocess.run(words, env=bare, check=True)
    frames = imageio.imread("run/video.mp4")
    assert frames.shape == (7, 96, 192, 3) and frames[:, 40:70].std() > 10
    failed = subprocess.run(words, env=bare | {"MUJOCO_GL": "glfw"}, capture_output=True, text=True)
    assert failed.returncode == 2 and "apt install libosmesa6" in failed.stderr

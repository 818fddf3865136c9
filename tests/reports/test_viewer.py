"""`meta-rl view`, with a stand-in for the window."""

import contextlib
import sys
from types import SimpleNamespace

import mujoco
import numpy as np
from helpers import RL2, TINY, command
from sliding import HEAVIER

from meta_rl import Agent, Run
from meta_rl.reports import viewer

BODY = TINY | RL2 | {"env": "sliding:Mass", "randomize": [HEAVIER]}


class Window(contextlib.nullcontext):
    """Presses Backspace in its 10th frame and Enter in its 12th, and is closed after 21."""

    lock = contextlib.nullcontext

    def __init__(self, model, data, key_callback, **options):
        super().__init__(self)
        self.data, self.press, self.cam, self.places = data, key_callback, mujoco.MjvCamera(), []
        Window.latest = self

    def sync(self):
        self.places.append(self.data.qpos[0])
        self.press({10: viewer.BACKSPACE, 12: viewer.ENTER}.get(len(self.places), 0))

    def is_running(self):
        return len(self.places) < 21


def test_the_keys_wipe_the_memory_and_go_to_the_next_task(monkeypatch):
    (run := Run.create("rl2", BODY)).train()
    monkeypatch.setattr(viewer, "has_screen", lambda: True)
    monkeypatch.setattr(viewer.time, "sleep", lambda seconds: None)
    monkeypatch.setitem(sys.modules, "mujoco.viewer", SimpleNamespace(launch_passive=Window))
    calls, act = [], Agent.__call__

    def noting(agent, observation, reward, done):
        calls.append((agent._state is None, done))
        return act(agent, observation, reward, done)

    monkeypatch.setattr(Agent, "__call__", noting)
    _, *said = viewer.view(run, deterministic=True)
    assert [line.partition(":")[0] for line in said] == [
        "Task 0",
        "Its memory is wiped.",
        "Task 0",
        "Task 1",
    ]
    forgotten, done = np.transpose(calls)
    assert np.flatnonzero(forgotten).tolist() == [0, 8, 10] and np.flatnonzero(done).tolist() == [
        6,
        16,
    ]
    assert np.flatnonzero(np.equal(Window.latest.places, 0)).tolist() == [0, 7, 12, 19]


def test_without_a_display_it_names_video(monkeypatch, capsys):
    (run := Run.create("rl2", BODY)).train()
    monkeypatch.setattr(viewer, "has_screen", lambda: False)
    assert command("view", run.folder) == 2
    assert "no display here: `meta-rl video`" in capsys.readouterr().err

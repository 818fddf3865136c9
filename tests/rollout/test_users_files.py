"""What a node makes of the files that it is sent."""

import os
import sys
from pathlib import Path

import pytest

from meta_rl.rollout.workers.users_files import UsersFiles
from meta_rl.sim.mujoco.models import compile_model
from meta_rl.sim.mujoco.physics import ASSETS
from meta_rl.util.files import MIRROR
from meta_rl.util.imports import import_module_of


@pytest.fixture
def node(monkeypatch, tmp_path_factory):
    monkeypatch.setitem(os.environ, MIRROR, "")  # so that it is gone afterwards
    return tmp_path_factory.mktemp("node")


def test_the_drivers_module_wins_over_an_older_one_at_the_same_path(module, node):
    module("VERSION = 2")
    import_module_of("mine:VERSION")
    files = UsersFiles.read()
    module("VERSION = 1  # what the node has")
    del sys.modules["mine"]
    files.move_in(node)
    assert __import__("mine").VERSION == 2


def test_a_model_finds_what_was_sent_and_what_is_installed_by_absolute_paths(module, node):
    part, model = Path("part.xml").absolute(), Path("robot.xml").absolute()
    part.write_text('<mujoco><option gravity="0 0 -1"/></mujoco>')
    includes = "".join(f'<include file="{path}"/>' for path in (ASSETS / "hopper.xml", part))
    model.write_text(f"<mujoco>{includes}</mujoco>")
    files = UsersFiles.read([model, part, ASSETS / "hopper.xml"])
    part.unlink(), model.unlink()
    files.move_in(node)
    assert (compile_model(model).nu, compile_model(model).opt.gravity[2]) == (3, -1)

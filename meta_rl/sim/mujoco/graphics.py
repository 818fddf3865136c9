"""Finding a kind of OpenGL that MuJoCo can draw with on this machine."""

import functools
import importlib
import os
import subprocess
import sys
from typing import Any

import mujoco

from meta_rl.util.errors import UserError

NO_GRAPHICS = (
    "drawing without a screen needs EGL or OSMesa, and neither works here. On Debian or Ubuntu "
    "run `sudo apt install libegl1 libgl1` for EGL, or `sudo apt install libosmesa6` for OSMesa"
)
_TRIAL = """
import mujoco
graphics = mujoco.GLContext(8, 8)
graphics.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100).free()
graphics.free()
"""


def has_screen() -> bool:
    """Whether MuJoCo can open a window."""
    named = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return sys.platform != "linux" or bool(named and _works("glfw"))


def choose_graphics() -> bool:
    """Says whether MuJoCo can draw. Its choice goes in `MUJOCO_GL`, where Gymnasium looks too."""
    if sys.platform != "linux":  # MuJoCo's own default works there
        return True
    if named := os.environ.get("MUJOCO_GL"):
        return _works(named)
    if has_screen():
        return True
    if found := next(filter(_works, ("egl", "osmesa")), None):
        os.environ["MUJOCO_GL"] = found
    return bool(found)


def require_graphics() -> None:
    """Chooses, or says what to install."""
    if choose_graphics():
        return
    if named := os.environ.get("MUJOCO_GL"):
        raise UserError(
            f"MuJoCo cannot draw here with MUJOCO_GL={named}. Unset that variable, and EGL or "
            "OSMesa is used, whichever works"
        )
    raise UserError(NO_GRAPHICS)


def new_context(size: int) -> Any:
    """An OpenGL context for square pictures of that side."""
    require_graphics()
    named = os.environ.get("MUJOCO_GL")  # MuJoCo itself read it when it was imported
    home = importlib.import_module(f"mujoco.{named}") if named in ("egl", "osmesa") else mujoco
    return home.GLContext(size, size)


@functools.cache
def _works(kind: str) -> bool:
    """Tried in another process, since a failure may end it, and PyOpenGL binds to one kind."""
    words, variables = [sys.executable, "-c", _TRIAL], os.environ | {"MUJOCO_GL": kind}
    return subprocess.run(words, env=variables, capture_output=True).returncode == 0

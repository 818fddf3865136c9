"""MuJoCo's models: keeping the engine quiet, noticing edits, and taking pictures."""

import contextlib
import copy
import importlib
import os
import pickle
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from meta_rl.support.errors import UserError
from meta_rl.support.scopes import Shared

NO_GRAPHICS = (
    "cannot render without a screen ({}). On Debian or Ubuntu run: sudo apt install libosmesa6"
)


@Shared
@contextlib.contextmanager
def quiet_mujoco() -> Iterator[None]:
    """Divergence is counted in our log; MuJoCo would also write a file in the current folder."""
    before, quiet = mujoco.MjLogConfig.get(), mujoco.MjLogConfig.get()
    quiet.logto_console = quiet.logto_file = False
    quiet.set()
    try:
        yield
    finally:
        before.set()


def fingerprint(model: mujoco.MjModel) -> int:
    return zlib.crc32(pickle.dumps(model))


class ModelWatch:
    """Tells whether a model has been edited, cheaply enough to be asked at every step."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self.model, self.options = model, [n for n in dir(model.opt) if not n.startswith("_")]
        names = [name for name in dir(model) if not name.startswith(("_", "tex_", "mesh_", "bvh_"))]
        fields = (getattr(model, name) for name in names)
        self.arrays = [field for field in fields if isinstance(field, np.ndarray) and field.size]
        self.seen = self._look()

    def _look(self) -> bytes:
        options = (np.asarray(getattr(self.model.opt, name), float) for name in self.options)
        return b"".join([*self.arrays, *options])  # type: ignore[list-item]

    def sees_edit(self, model: mujoco.MjModel) -> bool:
        return model is not self.model or self._look() != self.seen


class Camera:
    """Square pictures of a body, which it follows."""

    def __init__(self, model: mujoco.MjModel, size: int) -> None:
        self.model = copy.copy(model)
        self.model.vis.global_.offwidth = self.model.vis.global_.offheight = size
        self.model.vis.quality.offsamples = 0
        self.data, self.view = mujoco.MjData(self.model), mujoco.MjvCamera()
        self.view.distance, self.view.elevation = 4.0, -15.0
        self.size, self.scene = size, mujoco.MjvScene(self.model, maxgeom=10_000)
        for costly in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.scene.flags[costly] = False
        try:
            self.graphics = _graphics().GLContext(size, size)
            self.graphics.make_current()
            self.context = mujoco.MjrContext(self.model, mujoco.mjtFontScale.mjFONTSCALE_100)
        except Exception as error:
            raise UserError(NO_GRAPHICS.format(type(error).__name__)) from None
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.context)

    def __call__(self, qpos: np.ndarray) -> np.ndarray:
        """[size, size, 3] of uint8"""
        self.data.qpos[:] = qpos
        mujoco.mj_forward(self.model, self.data)
        self.view.lookat[:] = *self.data.subtree_com[0, :2], 0.8
        shown = mujoco.MjvOption(), None, self.view, mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self.model, self.data, *shown, self.scene)
        picture = np.empty((self.size, self.size, 3), np.uint8)
        window = mujoco.MjrRect(0, 0, self.size, self.size)
        self.graphics.make_current()
        mujoco.mjr_render(window, self.scene, self.context)
        mujoco.mjr_readPixels(picture, None, window, self.context)
        return picture[::-1].copy()

    def close(self) -> None:
        self.graphics.make_current()
        self.context.free()
        self.graphics.free()


def _graphics() -> Any:
    """MuJoCo's default needs a screen, and without one it may end the whole process."""
    if (named := os.environ.get("MUJOCO_GL")) in ("osmesa", "egl"):  # perhaps after its import
        return importlib.import_module(f"mujoco.{named}")
    chosen = os.environ.keys() & {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"}
    return mujoco if chosen or sys.platform != "linux" else importlib.import_module("mujoco.osmesa")

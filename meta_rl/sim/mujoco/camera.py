"""Pictures of a MuJoCo model, framed to suit its size."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from meta_rl.sim.mujoco.graphics import new_context
from meta_rl.sim.mujoco.poses import robot_root


class Framing(NamedTuple):
    centre: np.ndarray  # [3]
    radius: float  # of a ball that holds all that is to be seen
    elevation: float
    followed: int | None  # the body whose subtree the camera follows over the ground


def _travels(model: mujoco.MjModel, root: int) -> bool:
    kinds, joints = mujoco.mjtJoint, model.jnt_bodyid == root
    on_a_rail = (model.jnt_type == kinds.mjJNT_SLIDE) & ~model.jnt_limited.astype(bool)
    return bool((joints & (on_a_rail | (model.jnt_type == kinds.mjJNT_FREE))).any())


def _corners(model: mujoco.MjModel, data: mujoco.MjData, geoms: np.ndarray) -> np.ndarray:
    """[2 × geoms, 3]: the ends of the box around each."""
    turned = data.geom_xmat[geoms].reshape(-1, 3, 3)
    middle, half = np.hsplit(model.geom_aabb[geoms], 2)
    middle = data.geom_xpos[geoms] + np.einsum("gij,gj->gi", turned, middle)
    half = np.einsum("gij,gj->gi", np.abs(turned), half)
    return np.vstack([middle - half, middle + half])


def framing(
    model: mujoco.MjModel, poses: Sequence[np.ndarray], goal: np.ndarray | None = None
) -> Framing:
    """Follows a body that travels. One that stays, or has a goal, is seen whole in all `poses`."""
    root, data = robot_root(model), mujoco.MjData(model)
    follows = goal is None and _travels(model, root)
    geoms = model.body_rootid[model.geom_bodyid] == root
    if not follows:  # with whatever else can move
        geoms |= model.body_weldid[model.geom_bodyid] > 0
    geoms &= model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE
    parts = [] if goal is None else [goal]
    for pose in poses[:1] if follows else poses:
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        parts += [data.xpos[root].copy(), _corners(model, data, geoms)]
    points = np.vstack(parts)
    if len(poses) == 1 and not _travels(model, root):  # it may swing right round its base
        x, y, _ = (points - data.xpos[root]).T
        reach = np.hypot(x, y).max() * np.array([0.8, 0.8, 0])
        points = np.vstack([points, data.xpos[root] - reach, data.xpos[root] + reach])
    low, high = points.min(0), points.max(0)
    x, y, z = np.maximum(high - low, 1e-3)
    radius = float(np.linalg.norm([x, y, z])) / 2
    if follows:
        return Framing((low + high) / 2, 1.6 * radius, -15.0, root)
    return Framing((low + high) / 2, radius, -60.0 if z < y / 2 else -25.0, None)


class Camera:
    """Square pictures of a body.

    Args:
        model: The model, which is copied.
        size: The side of a picture, in pixels.
        poses: The poses that are to be shown, or the first of them.
        goal: A place [3] to mark.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        size: int,
        poses: Sequence[np.ndarray],
        goal: np.ndarray | None = None,
    ) -> None:
        self.model, self.goal = copy.copy(model), goal
        self.model.vis.global_.offwidth = self.model.vis.global_.offheight = size
        self.model.vis.quality.offsamples = 0
        self.data, self.view = mujoco.MjData(self.model), mujoco.MjvCamera()
        self.framing = framing(self.model, poses, goal)
        self.view.lookat[:], self.view.elevation = self.framing.centre, self.framing.elevation
        self.view.distance = self.framing.radius / np.sin(np.radians(model.vis.global_.fovy / 2))
        self.model.stat.extent = self.view.distance  # the clipping planes are multiples of this
        self.size, self.scene = size, mujoco.MjvScene(self.model, maxgeom=10_000)
        for costly in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.scene.flags[costly] = False
        self.graphics = new_context(size)
        self.graphics.make_current()
        self.context = mujoco.MjrContext(self.model, mujoco.mjtFontScale.mjFONTSCALE_100)
        self._free = weakref.finalize(self, _free, self.graphics, self.context)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.context)

    def __call__(self, qpos: np.ndarray) -> np.ndarray:
        """[size, size, 3] of uint8"""
        self.data.qpos[:] = qpos
        mujoco.mj_forward(self.model, self.data)
        if self.framing.followed is not None:
            self.view.lookat[:2] = self.data.subtree_com[self.framing.followed, :2]
        shown = mujoco.MjvOption(), None, self.view, mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self.model, self.data, *shown, self.scene)
        if self.goal is not None:
            self._mark(self.goal)
        picture = np.empty((self.size, self.size, 3), np.uint8)
        window = mujoco.MjrRect(0, 0, self.size, self.size)
        self.graphics.make_current()
        mujoco.mjr_render(window, self.scene, self.context)
        mujoco.mjr_readPixels(picture, None, window, self.context)
        return picture[::-1].copy()

    def _mark(self, place: np.ndarray) -> None:
        radius, red = np.full(3, 0.05 * self.framing.radius), np.array([1, 0.1, 0.1, 0.7], "f")
        ball, unturned = self.scene.geoms[self.scene.ngeom], np.eye(3).ravel()
        mujoco.mjv_initGeom(ball, mujoco.mjtGeom.mjGEOM_SPHERE, radius, place, unturned, red)
        self.scene.ngeom += 1

    def close(self) -> None:
        self._free()


def _free(graphics: Any, context: mujoco.MjrContext) -> None:
    graphics.make_current()  # or the textures of another camera would go
    context.free()
    graphics.free()

"""Start poses that a model allows: within its joints' limits, and on its floor."""

import mujoco
import numpy as np

FREE, BALL, SLIDE = (int(getattr(mujoco.mjtJoint, f"mjJNT_{k}")) for k in ("FREE", "BALL", "SLIDE"))
SHAPES = {"body_pos", "body_quat", "geom_pos", "geom_quat", "geom_size", "jnt_pos"}
# In metres. A rest pose this near the floor stands on it, and a soft foot may sink as far.
NEAR = 0.02


def within_limits(model: mujoco.MjModel, poses: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """[n, nq] -> the nearest poses with each limited joint within `ranges` [n, joints, 2]."""
    poses = poses.copy()
    for joint in np.flatnonzero(model.jnt_limited):
        at, (low, high) = model.jnt_qposadr[joint], ranges[:, joint].T
        if model.jnt_type[joint] == BALL:
            poses[:, at : at + 4] = _turn(poses[:, at : at + 4], high[:, None])
        else:
            poses[:, at] = poses[:, at].clip(low, high)
    return poses


def with_unit_quaternions(model: mujoco.MjModel, poses: np.ndarray) -> np.ndarray:
    """[n, nq]. Those of limited joints are left to `within_limits`."""
    poses = poses.copy()
    for joint in np.flatnonzero(np.isin(model.jnt_type, (FREE, BALL)) & ~model.jnt_limited):
        at = model.jnt_qposadr[joint] + 3 * (model.jnt_type[joint] == FREE)
        poses[:, at : at + 4] = _turn(poses[:, at : at + 4], np.pi)
    return poses


def _turn(quaternions: np.ndarray, most: np.ndarray | float) -> np.ndarray:
    """[n, 4] of length 1, which turn about the same axes by an angle of at most `most`."""
    w, axes = quaternions[:, :1], quaternions[:, 1:]
    lengths = np.linalg.norm(axes, axis=1, keepdims=True)
    half_angles = np.minimum(np.arctan2(lengths, np.abs(w)), most / 2)
    axes = axes / np.where(lengths > 0, lengths, 1)
    return np.hstack([np.copysign(np.cos(half_angles), w), np.sin(half_angles) * axes])


def robot_root(model: mujoco.MjModel) -> int:
    """The topmost body of the tree that the first motor moves, or else of the first joint's."""
    on_joints = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
    joints = [*model.actuator_trnid[on_joints, 0], 0]
    return int(model.body_rootid[model.jnt_bodyid[joints[0]]])


def horizontal_dofs(model: mujoco.MjModel, body: int) -> list[int]:
    """The places in `qvel` of that body's speeds over the ground."""
    data, dofs = mujoco.MjData(model), []
    mujoco.mj_kinematics(model, data)
    for joint in np.flatnonzero(model.jnt_bodyid == body):
        kind, first = model.jnt_type[joint], int(model.jnt_dofadr[joint])
        if kind == FREE:
            dofs += [first, first + 1]
        elif kind == SLIDE and abs(data.xaxis[joint, 2]) < 0.01:
            dofs.append(first)
    return dofs


def vertical_joints(model: mujoco.MjModel) -> list[int]:
    """For each body that can rise as a whole, its free joint or its unlimited vertical slide."""
    data, found = mujoco.MjData(model), dict[int, int]()
    mujoco.mj_kinematics(model, data)
    for joint, (kind, body) in enumerate(zip(model.jnt_type, model.jnt_bodyid, strict=True)):
        slides = kind == SLIDE and not model.jnt_limited[joint] and abs(data.xaxis[joint, 2]) > 0.99
        if kind == FREE or slides:
            found.setdefault(model.body_treeid[body], joint)
    return list(found.values())


class Floor:
    """Moves bodies up or down, so that they are on what they stand on.

    Args:
        model: The model, as the task has made it.
        data: Room to work in.
        joints: What `vertical_joints` gives.
        rest: The rest pose, [nq]. Whatever stands in it is meant to, and at that depth.
    """

    def __init__(
        self, model: mujoco.MjModel, data: mujoco.MjData, joints: list[int], rest: np.ndarray
    ) -> None:
        self.model, self.data = model, data
        self.is_ground = model.body_weldid[model.geom_bodyid] == 0
        self.rest_depths = {joint: self._sounding(rest, joint, NEAR) for joint in joints}

    def placed(self, pose: np.ndarray, reach: float) -> np.ndarray:
        """The pose [nq], lifted out of the floor. What stands is also lowered, by up to `reach`."""
        pose = pose.copy()
        for joint, rest in self.rest_depths.items():
            depth = self._sounding(pose, joint, reach if rest > -NEAR else 0)
            target = rest if -NEAR < rest < NEAR else 0
            target = target if reach else max(target, 0)
            for _ in range(8):  # only on a plane is the first answer exact
                if depth == -np.inf or abs(depth - target) < 1e-9 or (not reach and depth < target):
                    break
                self._raise(pose, joint, depth - target)
                depth = self._sounding(pose, joint, 0)
        return pose

    def _raise(self, pose: np.ndarray, joint: int, height: float) -> None:
        free = self.model.jnt_type[joint] == FREE
        upwards = 1 if free else np.sign(self.data.xaxis[joint, 2])
        pose[self.model.jnt_qposadr[joint] + 2 * free] += upwards * height

    def _sounding(self, pose: np.ndarray, joint: int, reach: float) -> float:
        """How deep the body is in the floor. It is negative above it, and −inf beyond `reach`."""
        pose, lowered = pose.copy(), 0.0
        while (depth := self._depth(pose, joint)) == -np.inf and lowered < reach:
            self._raise(pose, joint, -NEAR)
            lowered += NEAR
        return depth - lowered

    def _depth(self, pose: np.ndarray, joint: int) -> float:
        model, data = self.model, self.data
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_flex(model, data)
        mujoco.mj_collision(model, data)
        if not data.ncon:
            return -np.inf
        geoms, tree = data.contact.geom, model.body_treeid[model.jnt_bodyid[joint]]
        ours, ground = model.body_treeid[model.geom_bodyid[geoms]] == tree, self.is_ground[geoms]
        # A contact's normal points from its first geom to its second.
        upwards = data.contact.frame[:, 2] * np.where(ground[:, 0], 1, -1)
        under = (geoms >= 0).all(1) & ours.any(1) & ground.any(1) & (upwards > 0.5)
        return float((-data.contact.dist[under] / upwards[under]).max(initial=-np.inf))

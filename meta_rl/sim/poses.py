"""Start poses that a model allows."""

import mujoco
import numpy as np


def possible(model: mujoco.MjModel, poses: np.ndarray) -> np.ndarray:
    """[n, nq] -> the nearest poses with unit quaternions, and with each joint within its limits."""
    poses, kinds = poses.copy(), mujoco.mjtJoint
    joints = zip(model.jnt_type, model.jnt_qposadr, model.jnt_limited, model.jnt_range, strict=True)
    for kind, at, limited, (low, high) in joints:
        if kind == kinds.mjJNT_FREE:
            poses[:, at + 3 : at + 7] = _turn(poses[:, at + 3 : at + 7], np.pi)
        elif kind == kinds.mjJNT_BALL:
            poses[:, at : at + 4] = _turn(poses[:, at : at + 4], high if limited else np.pi)
        elif limited:
            poses[:, at] = poses[:, at].clip(low, high)
    return poses


def _turn(quaternions: np.ndarray, most: float) -> np.ndarray:
    """[n, 4] of length 1, which turn about the same axes by an angle of at most `most`."""
    w, axes = quaternions[:, :1], quaternions[:, 1:]
    lengths = np.linalg.norm(axes, axis=1, keepdims=True)
    half_angles = np.minimum(np.arctan2(lengths, np.abs(w)), most / 2)
    axes = axes / np.where(lengths > 0, lengths, 1)
    return np.hstack([np.copysign(np.cos(half_angles), w), np.sin(half_angles) * axes])

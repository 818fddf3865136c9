"""MuJoCo's models: compiling them, noticing edits, and storing them."""

import contextlib
import functools
import pickle
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from meta_rl.data.episodes import Arrays
from meta_rl.support.errors import UserError
from meta_rl.support.scopes import Shared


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


@quiet_mujoco()
def compile_model(file: Any, contact_forces: bool = False, probes: bool = False) -> mujoco.MjModel:
    """The model of an MJCF file. MuJoCo works some fields out only for a sensor that needs them.

    Args:
        file: The path.
        contact_forces: Whether to add a sensor for `cacc`, `cfrc_int` and `cfrc_ext`.
        probes: Whether to add, after all others, sensors for those and for subtrees' velocities.
    """
    sensor, kind = mujoco.mjtSensor, mujoco.mjtObj
    try:
        spec = mujoco.MjSpec.from_file(str(file))
        if contact_forces:
            site = spec.bodies[1].add_site(name="meta_rl_probe", rgba=[0, 0, 0, 0])
            spec.add_sensor(
                type=sensor.mjSENS_ACCELEROMETER, objtype=kind.mjOBJ_SITE, objname=site.name
            )
        for probe in (sensor.mjSENS_FRAMELINACC, sensor.mjSENS_SUBTREELINVEL) if probes else ():
            spec.add_sensor(type=probe, objtype=kind.mjOBJ_BODY, objname="world")
        with warnings.catch_warnings():  # Gymnasium's cheetah uses a deprecated attribute
            warnings.filterwarnings("ignore", "(?s).*settotalmass")
            return spec.compile()
    except ValueError as error:
        raise UserError(f"cannot load the model {file}: {error}") from None


def read_field(model: mujoco.MjModel, field: str) -> np.ndarray:
    """An array of the model, or an option as `opt.NAME`."""
    return np.asarray(functools.reduce(getattr, field.split("."), model))


def write_field(model: mujoco.MjModel, field: str, values: np.ndarray) -> None:
    owner = model.opt if field.startswith("opt.") else model
    setattr(owner, field.removeprefix("opt."), values if values.ndim else values.item())


@quiet_mujoco()
def write_fields(model: mujoco.MjModel, fields: Arrays) -> None:
    """Also recomputes the constants that follow from them."""
    for field, values in fields.items():
        write_field(model, field, values)
    mujoco.mj_setConst(model, mujoco.MjData(model))


def edits(model: mujoco.MjModel, original: mujoco.MjModel) -> Arrays | None:
    """The fields in which `model` differs. None if it is another model altogether."""
    pairs = {
        field: (read_field(model, field), read_field(original, field)) for field in MODEL_FIELDS
    }
    if any(new.shape != old.shape for new, old in pairs.values()):
        return None
    return {field: new.copy() for field, (new, old) in pairs.items() if (new != old).any()}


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

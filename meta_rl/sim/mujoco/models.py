"""MuJoCo's models: compiling them, noticing edits, and storing them."""

import contextlib
import copy
import functools
import operator
import os
import pickle
import warnings
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from meta_rl.data.env_facts import Env
from meta_rl.data.episodes import Arrays
from meta_rl.util.errors import UserError
from meta_rl.util.files import moved
from meta_rl.util.scopes import Shared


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
def compile_model(
    file: Any, contact_forces: bool = False, probes: bool = False, general: Collection[int] = ()
) -> mujoco.MjModel:
    """The model of an MJCF file. MuJoCo works some fields out only for a sensor that needs them.

    Args:
        file: The path.
        contact_forces: Whether to add a sensor for `cacc`, `cfrc_int` and `cfrc_ext`.
        probes: Whether to add, after all others, sensors for those and for subtrees' velocities.
        general: The bodies to compile without the short cuts of `outgrown_bodies`.
    """
    sensor, kind = mujoco.mjtSensor, mujoco.mjtObj
    try:
        spec = mujoco.MjSpec.from_file(str(moved(file)))
        if contact_forces:
            site = spec.bodies[1].add_site(name="meta_rl_probe", rgba=[0, 0, 0, 0])
            spec.add_sensor(
                type=sensor.mjSENS_ACCELEROMETER, objtype=kind.mjOBJ_SITE, objname=site.name
            )
        for probe in (sensor.mjSENS_FRAMELINACC, sensor.mjSENS_SUBTREELINVEL) if probes else ():
            spec.add_sensor(type=probe, objtype=kind.mjOBJ_BODY, objname="world")
        with warnings.catch_warnings():  # Gymnasium's cheetah uses a deprecated attribute
            warnings.filterwarnings("ignore", "(?s).*settotalmass")
            model = spec.compile()  # which numbers the bodies
            for body in spec.bodies:
                body.simple = body.simple and body.id not in general
            return spec.compile() if general else model
    except ValueError as error:
        raise UserError(f"cannot load the model {file}: {error}") from None


def model_path(env: Env) -> Path | None:
    """The MJCF file of a family, or of one of Gymnasium's MuJoCo envs."""
    named = getattr(env.unwrapped, "model_file", None) or getattr(env.unwrapped, "fullpath", "")
    return path if (path := Path(moved(str(named)))).is_file() else None


def model_files(env: Env) -> list[Path]:
    """That file with its includes, meshes and textures, by absolute paths."""
    if not (path := model_path(env)):
        return []
    with quiet_mujoco():
        names = mujoco.mju_getXMLDependencies(str(path.absolute())) if path.suffix == ".xml" else []
    # Links are not followed, since a node has to find each file under the name that is used.
    paths = (Path(os.path.normpath(Path(name).absolute())) for name in [path, *names])
    return [each for each in paths if each.is_file()]


def read_field(model: mujoco.MjModel, field: str) -> np.ndarray:
    """An array of the model, or an option as `opt.NAME`."""
    return np.asarray(functools.reduce(getattr, field.split("."), model))


def write_field(model: mujoco.MjModel, field: str, values: np.ndarray) -> None:
    owner = model.opt if field.startswith("opt.") else model
    setattr(owner, field.removeprefix("opt."), values if values.ndim else values.item())


@quiet_mujoco()
def write_fields(model: mujoco.MjModel, fields: Arrays) -> None:
    """Also recomputes what follows from them, and keeps the equalities that were edited."""
    edited, equalities = edited_equalities(model), model.eq_data.copy()
    keyframes = in_keyframes(model, {field: values[None] for field, values in fields.items()})
    for field, values in (fields | {key: values[0] for key, values in keyframes.items()}).items():
        write_field(model, field, values)
    mujoco.mj_setConst(model, mujoco.MjData(model))
    model.eq_data[edited] = equalities[edited]


def edited_equalities(model: mujoco.MjModel) -> np.ndarray:
    """[equalities] of bool: those that `mj_setConst` would put back as they were compiled."""
    if not model.neq:
        return np.zeros(0, bool)
    trial = copy.copy(model)
    mujoco.mj_setConst(trial, mujoco.MjData(trial))
    return ~np.isclose(trial.eq_data, model.eq_data, rtol=0, atol=1e-12).all(1)


def in_keyframes(model: mujoco.MjModel, fields: Arrays) -> Arrays:
    """The keyframes [n, keys, ...] that go with these fields [n, ...].

    Where a keyframe leaves out a mocap body's place or a plastic spring's rest, the compiler copies
    the model's own into it.
    """
    copies = []  # the keyframes' field and columns, and the model's field and rows
    for body in np.flatnonzero(model.body_mocapid >= 0):
        copies.append(("key_mpos", 3 * model.body_mocapid[body], "body_pos", body))
        copies.append(("key_mquat", 4 * model.body_mocapid[body], "body_quat", body))
    for joint in np.flatnonzero(model.jnt_plasticadr >= 0):
        at = model.jnt_plasticadr[joint]
        copies.append(("key_plastic", at, "qpos_spring", model.jnt_qposadr[joint]))
    for tendon in np.flatnonzero(model.tendon_plasticadr >= 0):
        at = model.tendon_plasticadr[tendon]
        copies.append(("key_plastic", at, "tendon_lengthspring", tendon))
    result: Arrays = {}
    for target, at, source, row in copies:
        if model.nkey and source in fields and target not in fields:
            keys, old = read_field(model, target), read_field(model, source)[row]
            new, columns = fields[source][:, row], slice(at, at + old.size)
            left_out = (keys[:, columns] == old).all(1)
            values = result.setdefault(target, np.tile(keys, (len(new), 1, 1)))
            values[:, left_out, columns] = new.reshape(len(new), 1, -1)
    return result


def outgrown_bodies(model: mujoco.MjModel, fields: Arrays) -> set[int]:
    """The bodies for which MuJoCo has compiled short cuts that these fields [n, ...] break.

    It leaves out most of the inertia matrix of a lone body that turns about its centre of mass.
    """
    bodies = set[int]()
    for field in fields.keys() & {"body_ipos", "body_iquat", "jnt_pos"}:
        rows = np.flatnonzero((fields[field] != read_field(model, field)).any((0, 2)))
        bodies.update((model.jnt_bodyid[rows] if field == "jnt_pos" else rows).tolist())
    return {body for body in bodies if model.body_simple[body]}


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
        options = {n: getattr(model.opt, n) for n in dir(model.opt) if not n.startswith("_")}
        names = [name for name in dir(model) if not name.startswith(("_", "tex_", "mesh_", "bvh_"))]
        fields = [*(getattr(model, name) for name in names), *options.values()]
        self.arrays = [field for field in fields if isinstance(field, np.ndarray) and field.size]
        self.numbers = operator.attrgetter(*(n for n in options if not np.ndim(options[n])))
        self.model = model
        self.seen = self._look()

    def _look(self) -> tuple[bytes, Any]:
        return b"".join(self.arrays), self.numbers(self.model.opt)  # type: ignore[arg-type]

    def sees_edit(self, model: mujoco.MjModel) -> bool:
        return model is not self.model or self._look() != self.seen

"""Task families on MuJoCo: a model, and a few methods that say what it is paid for."""

import pickle
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, cast

import gymnasium
import mujoco
import numpy as np
from gymnasium.spaces import Box

from meta_rl.data.episodes import SUCCESS_KEYS, SUM, Arrays, Episodes
from meta_rl.sim.family import Family, FamilyBatch
from meta_rl.sim.mujoco.camera import Camera
from meta_rl.sim.mujoco.engine import MEASURED, VELOCITIES, MujocoBatch, Sims, Variation
from meta_rl.sim.mujoco.fields import check_exists
from meta_rl.sim.mujoco.models import compile_model, edits, fingerprint, read_field, write_field
from meta_rl.util.checks import NonNegative, Positive, checked
from meta_rl.util.errors import UserError, unknown
from meta_rl.util.logger import with_users_figures

ASSETS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"


class MujocoFamily(Family):
    """A family of tasks on a MuJoCo model, simulated as a batch. It is also a Gymnasium env.

    A subclass names its `model_file`, and writes `reward_terms` and `sample_tasks(n)`, which
    returns a list of n tasks. The other methods have defaults.

    Attributes:
        model_file: The path of an MJCF file.
        horizon: The default `max_path_length`.
        frame_skip: MuJoCo's steps for each action. The default is 5.
        timestep: The length of one of those in seconds. None keeps the file's.
        integrator: An `mjtIntegrator`. None keeps the file's.
        reset_noise: The size of the uniform noise on each start. The default is 0.1.
        keyframe: The name of the keyframe that episodes start from, or False for the model's
            reference pose. None takes `home`, or else the model's only keyframe.
        published_starts: Whether starts ignore keyframes, the model's joint limits and the floor.
        contact_forces: Whether `sim.cfrc_ext` is computed even if it is never read.
        max_speed: A joint that moves faster than this has diverged.
    """

    model_file: str | Path  # Gymnasium's are in ASSETS
    frame_skip = 5
    timestep: float | None = None
    integrator: mujoco.mjtIntegrator | None = None
    reset_noise = 0.1
    keyframe: str | Literal[False] | None = None
    published_starts = False
    contact_forces = False
    max_speed = 1e4
    time_limit: int | None = None  # the steps after which the env itself truncates
    fast_physics = False  # see `use_fast_physics`
    metadata = {"render_modes": ["rgb_array"]}
    _variation: Variation | None = None

    def __init__(self) -> None:
        low, high = self.model.actuator_ctrlrange.T.astype(np.float32)
        limited = self.model.actuator_ctrllimited.astype(bool)
        if type(self).controls is MujocoFamily.controls or not hasattr(self, "action_space"):
            low, high = np.where(limited, low, -np.inf), np.where(limited, high, np.inf)
            self.action_space = Box(low, high)
        if not self._has_own_start:
            self._check_keyframe()
        one = MujocoBatch(self, 1, 1)
        size, self.privileged_size = one.observations.shape[1], one.hidden.shape[1]
        self.observation_space = Box(-np.inf, np.inf, (size,), np.float64)
        self.metadata = self.metadata | {"render_fps": round(1 / self.dt)}

    @cached_property
    def model(self) -> mujoco.MjModel:
        """The nominal model, which no task ever writes to."""
        model = self._compiled()
        self._as_compiled = fingerprint(model)
        return model

    def _compiled(self, probes: bool = False, general: Collection[int] = ()) -> mujoco.MjModel:
        model = compile_model(self.model_file, self.contact_forces, probes, general)
        model.opt.timestep = self.timestep or model.opt.timestep
        if self.integrator is not None:
            model.opt.integrator = self.integrator
        if self.fast_physics and model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4:
            model.opt.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        # What sleeps is no part of a state, so an episode could not be carried on exactly.
        model.opt.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_SLEEP)
        return model

    def _edits(self) -> Arrays | None:
        """What has been changed in the model. None if it no longer follows from its file."""
        if fingerprint(self.model) == getattr(self, "_as_compiled", None):
            return {}
        try:
            return edits(self.model, self._compiled())
        except (UserError, AttributeError):
            return None

    def recompiled(self, probes: bool, general: Collection[int]) -> mujoco.MjModel:
        """The model with its edits, compiled again with these options of `compile_model`."""
        if (changes := self._edits()) is None:
            need = "reads a field that needs a sensor" if probes else "moves a centre of mass"
            raise UserError(
                f"{type(self).__name__} {need}, so its model must be compiled again: it must be "
                "the one that comes from its model_file"
            )
        model = self._compiled(probes, general)
        for field, values in changes.items():
            if field.startswith("sensor_"):
                read_field(model, field)[: len(values)] = values
            else:
                write_field(model, field, values)
        if probes:
            model.opt.enableflags |= int(mujoco.mjtEnableBit.mjENBL_ENERGY)
            model.opt.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
        return model

    @property
    def uses_rk4(self) -> bool:
        return self.model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4

    def use_fast_physics(self) -> Self:
        """Replaces RK4 by `implicitfast`: a quarter of the work, but other trajectories."""
        if self.uses_rk4:
            unedited = fingerprint(self.model) == self._as_compiled
            self.model.opt.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
            self.fast_physics = True
            if unedited:
                self._as_compiled = fingerprint(self.model)
        return self

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._restore_model()
        if self.fast_physics:
            self.use_fast_physics()

    def state_dict(self) -> dict[str, Any]:
        """Holds the model only if the user has edited it."""
        state = super().state_dict()
        del state["model"]
        return state if self._edits() == {} else state | {"stored_model": self._stored_model()}

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if state.pop("model", None) is not None:
            state["stored_model"] = self._stored_model()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._restore_model()

    def _stored_model(self) -> dict[str, Any]:
        """Only this release of MuJoCo reads its bytes. Another needs the file and the edits."""
        data = pickle.dumps(self.model)
        return {"mujoco": mujoco.__version__, "bytes": data, "edits": self._edits()}

    def _restore_model(self) -> None:
        if not (stored := vars(self).pop("stored_model", None)):
            return
        if stored["mujoco"] == mujoco.__version__:
            self.model = pickle.loads(stored["bytes"])
        elif stored["edits"] is None:
            raise UserError(
                f"the model of this {type(self).__name__} does not come from a file, so only "
                f"MuJoCo {stored['mujoco']} can read it"
            )
        else:
            vars(self).pop("model", None)
            for field, values in stored["edits"].items():
                write_field(self.model, field, values)

    @property
    def dt(self) -> float:
        return self.model.opt.timestep * self.frame_skip

    @property
    def qpos(self) -> np.ndarray:
        """The pose of the env as `reset` and `step` have left it."""
        return self._single.sims.qpos[0].copy()  # type: ignore[attr-defined]

    def _current(self) -> FamilyBatch:
        """A batch simulates a copy of the model, so an edit needs a new batch."""
        if (old := vars(self).get("_single")) and old.watch.sees_edit(self.model):
            del self._single
            self._drop_camera()
            self._single.reset(np.zeros(1, int), self.start(np.random.default_rng(0), 1))
            self._single.set_state(old.get_state())
        return self._single

    @property
    def single(self) -> MujocoBatch:
        """The batch of one that `reset` and `step` play."""
        return cast(MujocoBatch, self._current())

    def simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        """Copies of the model, as the task has made it, and of the state that `step` has left."""
        sims = self.single.sims
        return sims.get_model(0), sims.get_data(0)

    @property
    def variation(self) -> Variation | None:
        """What `randomize` does to the model, on top of the task."""
        return self._variation

    def vary(self, variation: Variation | None) -> None:
        """Sets `variation`, for the env as `reset` and `step` play it."""
        self._variation = variation
        if "_single" in vars(self):
            self._single.variation = variation  # type: ignore[attr-defined]
            self._single.set_tasks([self.get_task()])

    def camera(self, size: int, poses: list[np.ndarray]) -> Camera:
        """For pictures of the current task, `size` pixels wide, that frame these poses."""
        model, task = self.simulation()[0], self.get_task()
        self.paint(model, task)
        goal = self.goal_place(task)
        return Camera(model, size, poses, None if goal is None else np.asarray(goal, float))

    def render(self) -> Any:
        if not self.render_mode:
            return None
        shown = self._single.model_values  # type: ignore[attr-defined]
        if "_camera" not in vars(self) or self._camera[0] is not shown:  # new with every task
            self._drop_camera()
            self._camera: tuple[Arrays, Camera] = shown, self.camera(320, [self.qpos])
        return self._camera[1](self.qpos)

    def _drop_camera(self) -> None:
        if "_camera" in vars(self):
            vars(self).pop("_camera")[1].close()

    def close(self) -> None:
        self._drop_camera()

    @property
    def start_key(self) -> int:
        """The number of the keyframe that episodes start from, or −1."""
        names = self._keyframes
        if self.keyframe and self.keyframe not in names:
            raise unknown("keyframe", self.keyframe, names or ["None"])
        if self.keyframe is False or (self.published_starts and not self.keyframe):
            return -1
        if (name := self.keyframe or "home") in names:
            return names.index(name)
        return 0 if len(names) == 1 else -1

    @property
    def _keyframes(self) -> list[str]:
        return [self.model.key(k).name for k in range(self.model.nkey)]

    def _check_keyframe(self) -> None:
        undecided = self.keyframe is None and not self.published_starts and self.start_key < 0
        if undecided and (self.model.key_qpos != self.model.qpos0).any():
            raise UserError(
                f"the model of {type(self).__name__} has the keyframes {self._keyframes}, and none "
                'is called home. Give the class keyframe = "NAME" to say which is its rest pose, '
                "or keyframe = False for the model's reference pose"
            )

    @property
    def rest_pose(self) -> np.ndarray:
        """The `qpos` of a start without noise, [nq]."""
        return self.model.qpos0 if (key := self.start_key) < 0 else self.model.key_qpos[key]

    @property
    def _has_own_start(self) -> bool:
        return type(self).start is not MujocoFamily.start

    @property
    def settling(self) -> float:
        """How far a standing body is lowered onto the floor: as far as our noise may lift it."""
        return 0.0 if self._has_own_start else 4 * self.reset_noise

    def start(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """The `qpos` and `qvel` with which n episodes start, [n, nq + nv].

        Each pose is afterwards moved within its task's joint limits, and out of the floor.

        Args:
            rng: The NumPy generator to draw from.
            n: How many to draw.
        """
        self._check_keyframe()
        model, key = self.model, self.start_key
        poses = rng.uniform(-self.reset_noise, self.reset_noise, (n, model.nq)) + self.rest_pose
        speeds = self.start_velocity(rng, n) + (0 if key < 0 else model.key_qvel[key])
        return np.hstack([poses, speeds])

    def start_velocity(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return rng.uniform(-self.reset_noise, self.reset_noise, (n, self.model.nv))

    def observe(self, sim: Sims) -> np.ndarray:
        """What the policy sees, [n, obs]. By default `qpos` and `qvel`.

        Args:
            sim: The n simulations, as in `reward_terms`.
        """
        return np.hstack([sim.qpos, sim.qvel])

    def privileged(self, sim: Sims) -> np.ndarray:
        """What only the critic and a teacher see, [n, size]. By default nothing.

        Args:
            sim: The n simulations, as in `reward_terms`.
        """
        return sim.qpos[:, :0]

    def controls(self, sim: Sims, action: np.ndarray) -> np.ndarray:
        """MuJoCo's `ctrl` for the next step, [n, actuators]. By default the action itself.

        A class that writes this may have an `action_space` of its own.

        Args:
            sim: The n simulations before the step. Read only their state, such as `qpos`.
            action: [n, action].
        """
        return action

    def position(self, sim: Sims) -> np.ndarray:
        """Where the body is on the ground, [n, 1] or [n, 2]. By default its first coordinate.

        Args:
            sim: The n simulations, as in `reward_terms`.
        """
        return sim.qpos[:, :1]

    def reward_terms(
        self, sim: Sims, velocity: np.ndarray, action: np.ndarray, task: Any
    ) -> Arrays:
        """A dict of arrays [n]. The reward is their sum, and each is logged as `NAME_sum`.

        Args:
            sim: The n simulations. Each field of MuJoCo's `MjData` is an attribute [n, ...], such
                as `sim.qpos`. `sim.task` is their tasks, and `sim.last_action` the action before
                this one. They cannot be written to.
            velocity: The change of `position` over this step, divided by its duration.
            action: The one that was carried out, [n, action].
            task: Each copy's task: an array [n, ...], or a dict of such arrays.
        """
        raise NotImplementedError

    def terminated(self, sim: Sims) -> Any:
        """Whose episodes have ended, [n] of bool. By default False, for none.

        Args:
            sim: The n simulations, as in `reward_terms`.
        """
        return False

    def succeeded(self, sim: Sims, task: Any) -> np.ndarray | None:
        """[n] of bool: whether these bodies solve their tasks. None if there is no such thing.

        Args:
            sim: The n simulations, as in `reward_terms`.
            task: Each copy's task: an array [n, ...], or a dict of such arrays.
        """
        return None

    def model_fields(self, task: Any) -> Arrays:
        """The fields of `MjModel` that the tasks set: a dict of arrays [n, ...].

        Args:
            task: Each copy's task: an array [n, ...], or a dict of such arrays.
        """
        return {}

    def measures(self, sim: Sims, task: Any) -> Arrays:
        """Named [n] arrays, such as the distance to a goal. Each episode's last value is logged.

        Args:
            sim: The n simulations, as in `reward_terms`.
            task: Each copy's task: an array [n, ...], or a dict of such arrays.
        """
        return {}

    def goal_place(self, task: Any) -> np.ndarray | None:
        """Where videos mark the goal, [3]. None marks nothing.

        Args:
            task: One task.
        """
        return None

    def paint(self, model: mujoco.MjModel, task: Any) -> None:
        """Changes how the body looks in videos.

        Args:
            model: A copy of the `MjModel`, to be edited in place.
            task: One task.
        """

    def measure(self, episodes: Episodes) -> Arrays:
        # An override of `step`, or a wrapper, may have dropped the infos.
        return self.diagnostics(episodes) if "forward_vel" in episodes.env_infos else {}

    def diagnostics(self, episodes: Episodes) -> Arrays:
        sums, lasts = {}, {}
        for key, values in episodes.env_infos.items():
            if key.startswith(MEASURED):
                lasts[key.removeprefix(MEASURED)] = values[episodes.last_steps]
            elif key not in SUCCESS_KEYS:
                sums[key + SUM] = episodes.row_sums(values)
        x, y = (sums.pop(key + SUM, 0) * self.dt for key in VELOCITIES)
        ours = {"Distance": np.hypot(x, y), "ForwardProgress": x} if self._has_a_place else {}
        return with_users_figures(with_users_figures(ours, lasts), sums)

    @property
    def _has_a_place(self) -> bool:
        """The default `position` of an arm is an angle, which is no distance."""
        turns = int(self.model.jnt_type[0]) in (
            mujoco.mjtJoint.mjJNT_HINGE,
            mujoco.mjtJoint.mjJNT_BALL,
        )
        return not turns or type(self).position is not MujocoFamily.position

    def batch(self, size: int, threads: int) -> FamilyBatch:
        return MujocoBatch(self, size, threads)


class RandomPhysics(MujocoFamily):
    """Tasks that scale every element of some model fields by bᵘ, u ~ U(±log_scale_limit).

    Args:
        log_scale_limit: Each factor is its field's base to a power between minus and plus this.
        bases: A dict from each field to vary to its base. None takes the class's `randomized`.
        published_inertia: Whether each of a body's three moments of inertia has a draw of its own,
            and none follows the mass, as in the published benchmarks. Few such bodies could be
            built. None takes the class's, which is false.
    """

    randomized = {"body_mass": 1.5, "body_inertia": 1.5, "dof_damping": 1.3, "geom_friction": 1.5}
    published_inertia = False
    is_published = False  # if so, a pickle that does not say had the published inertias

    @checked
    def __init__(
        self,
        log_scale_limit: NonNegative = 3.0,
        bases: dict[str, Positive] | None = None,
        published_inertia: bool | None = None,
    ) -> None:
        super().__init__()
        own = self.published_inertia
        self.published_inertia = own if published_inertia is None else published_inertia
        if bases:
            self.randomized = bases
        for field in self.randomized:
            check_exists(self.model, field)
            if not (field.startswith("opt.") or np.ndim(getattr(self.model, field))):
                raise UserError(f"bases: {field} is not an array of MuJoCo's model")
        self.log_scale_limit = log_scale_limit

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.published_inertia |= self.is_published
        super().load_state_dict(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.published_inertia |= self.is_published
        super().__setstate__(state)

    def sample_tasks(self, n: int) -> list[Arrays]:
        def draw(field: str, base: float) -> np.ndarray:
            nominal, limit = read_field(self.model, field), self.log_scale_limit
            exponents = np.random.uniform(-limit, limit, nominal.shape)
            if field == "body_inertia" and not self.published_inertia:
                exponents = exponents[:, :1]
            return nominal * base**exponents

        return [{f: draw(f, base) for f, base in self.randomized.items()} for _ in range(n)]

    def model_fields(self, task: Arrays) -> Arrays:
        fields, mass = {field: task[field] for field in self.randomized}, self.model.body_mass
        if "body_mass" in fields and "body_inertia" not in fields and not self.published_inertia:
            denser = fields["body_mass"] / np.where(mass > 0, mass, 1)
            fields["body_inertia"] = self.model.body_inertia * denser[..., None]
        return fields

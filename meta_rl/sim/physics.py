"""Task families on `mujoco.batch`: one call advances every live simulation."""

import contextlib
import functools
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import gymnasium
import mujoco
import numpy as np
from gymnasium.spaces import Box
from mujoco.batch import Batch, SimulationError

from meta_rl.data.episodes import Arrays, Ending, Episodes
from meta_rl.data.metrics import SUCCESS_KEYS
from meta_rl.sim.family import Family, FamilyBatch, success_info
from meta_rl.sim.models import Camera, ModelWatch, fingerprint, quiet_mujoco
from meta_rl.sim.protocol import Step, endings_of
from meta_rl.support.checks import NonNegative, Positive, checked
from meta_rl.support.errors import UserError
from meta_rl.support.logger import beside

ASSETS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"
VELOCITIES = "forward_vel", "lateral_vel"  # our own infos


class Sims:
    """Some simulations of a batch. `sim.qpos` is that MjData field as first read, [n, ...]."""

    def __init__(self, batch: "Batch | _Views", ids: np.ndarray) -> None:
        self._batch, self._ids = batch, ids

    def __getattr__(self, field: str) -> np.ndarray:
        values = vars(self)[field] = self._batch.bind(field)[self._ids]
        return values


class _Views:
    """A batch's live arrays, each looked up only once."""

    def __init__(self, batch: Batch) -> None:
        self.bind = functools.cache(batch.bind)


class MujocoFamily(Family):
    """Name a model, then write `reward_terms`, and whichever other methods differ."""

    model_file: str | Path  # an MJCF file; Gymnasium's are in ASSETS
    frame_skip = 5
    timestep: float | None = None  # None keeps the file's
    reset_noise = 0.1
    contact_forces = False  # whether `sim.cfrc_ext` is computed
    max_speed = 1e4  # a joint faster than this has diverged
    fast_physics = False  # see `use_fast_physics`
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self) -> None:
        low, high = self.model.actuator_ctrlrange.T.astype(np.float32)
        limited = self.model.actuator_ctrllimited.astype(bool)
        self.action_space = Box(np.where(limited, low, -np.inf), np.where(limited, high, np.inf))
        size = self.observe(Sims(Batch(self.model, 1, 1), np.zeros(1, int))).shape[1]
        self.observation_space = Box(-np.inf, np.inf, (size,), np.float64)
        self.metadata = self.metadata | {"render_fps": round(1 / self.dt)}

    @cached_property
    @quiet_mujoco()
    def model(self) -> mujoco.MjModel:
        """The nominal model, which no task ever writes to."""
        try:
            spec = mujoco.MjSpec.from_file(str(self.model_file))
            total_mass, spec.compiler.settotalmass = spec.compiler.settotalmass, -1  # deprecated
            if self.contact_forces:  # MuJoCo works them out only for a sensor that needs them
                site = spec.bodies[1].add_site(name="meta_rl_probe", rgba=[0, 0, 0, 0])
                spec.add_sensor(
                    type=mujoco.mjtSensor.mjSENS_ACCELEROMETER,
                    objtype=mujoco.mjtObj.mjOBJ_SITE,
                    objname=site.name,
                )
            model = spec.compile()
        except ValueError as error:
            raise UserError(f"cannot load the model {self.model_file}: {error}") from None
        model.opt.timestep = self.timestep or model.opt.timestep
        if total_mass > 0:
            mujoco.mj_setTotalmass(model, total_mass)
            mujoco.mj_setConst(model, mujoco.MjData(model))
        self._as_compiled = fingerprint(model)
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
        if self.fast_physics:
            self.use_fast_physics()

    def state_dict(self) -> dict[str, Any]:
        """Holds the model only if the user has edited it, since its format is MuJoCo's."""
        state = super().state_dict()
        if fingerprint(self.model) == self._as_compiled:
            del state["model"]
        return state

    @property
    def dt(self) -> float:
        return self.model.opt.timestep * self.frame_skip

    @property
    def qpos(self) -> np.ndarray:
        """The pose of the env as `reset` and `step` have left it."""
        return self._single.sims.qpos[0].copy()  # type: ignore[attr-defined]

    @cached_property
    def _watch(self) -> ModelWatch:
        return ModelWatch(self.model)

    def _current(self) -> FamilyBatch:
        """A batch simulates a copy of the model, so an edit needs a new batch."""
        if "_single" in vars(self) and self._watch.sees_edit(self.model):
            state, only = vars(self).pop("_single").get_state(), np.zeros(1, int)
            del self._watch
            self._single.reset(only, self.start(np.random.default_rng(0), 1))
            self._single.set_state(state)
        _ = self._watch
        return self._single

    @cached_property
    def _camera(self) -> Camera:
        return Camera(self.model, 320)

    def render(self) -> Any:
        return self._camera(self.qpos) if self.render_mode else None

    def close(self) -> None:
        if "_camera" in vars(self):
            vars(self).pop("_camera").close()

    def start(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """[n, nq + nv]"""
        noise = rng.uniform(-self.reset_noise, self.reset_noise, (n, self.model.nq))
        return np.hstack([self.model.qpos0 + noise, self.start_velocity(rng, n)])

    def start_velocity(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return rng.uniform(-self.reset_noise, self.reset_noise, (n, self.model.nv))

    def observe(self, sim: Sims) -> np.ndarray:
        """[n, obs]"""
        return np.hstack([sim.qpos, sim.qvel])

    def position(self, sim: Sims) -> np.ndarray:
        """[n, 1] or [n, 2]: where the body is on the ground. Its velocity is measured on this."""
        return sim.qpos[:, :1]

    def reward_terms(
        self, sim: Sims, velocity: np.ndarray, action: np.ndarray, task: Any
    ) -> Arrays:
        """Named [n] arrays. The reward is their sum, and each is logged."""
        raise NotImplementedError

    def terminated(self, sim: Sims) -> Any:
        """[n] or False"""
        return False

    def succeeded(self, sim: Sims, task: Any) -> np.ndarray | None:
        """[n] of bool: whether these bodies solve their tasks. None if there is no such thing."""
        return None

    def model_fields(self, task: Any) -> Arrays:
        """The MjModel fields that the tasks set, each [n, ...]."""
        return {}

    def measure(self, episodes: Episodes) -> Arrays:
        # An override of `step`, or a wrapper, may have dropped the infos.
        return self.diagnostics(episodes) if "forward_vel" in episodes.env_infos else {}

    def diagnostics(self, episodes: Episodes) -> Arrays:
        sums = {
            key: episodes.row_sums(value)
            for key, value in episodes.env_infos.items()
            if key not in SUCCESS_KEYS
        }
        x, y = sums.pop("forward_vel") * self.dt, sums.pop("lateral_vel", 0) * self.dt
        return beside({"Distance": np.hypot(x, y), "ForwardProgress": x}, sums)

    def batch(self, size: int, threads: int) -> FamilyBatch:
        return _MujocoBatch(self, size, threads)


class RandomPhysics(MujocoFamily):
    """Tasks that scale every element of some model fields by bᵘ, u ~ U(±log_scale_limit).

    Args:
        log_scale_limit: The largest size of the exponent u.
        bases: For each field to vary, its b. None takes the class's `randomized`.
    """

    randomized = {"body_mass": 1.5, "body_inertia": 1.5, "dof_damping": 1.3, "geom_friction": 1.5}

    @checked
    def __init__(
        self, log_scale_limit: NonNegative = 3.0, bases: dict[str, Positive] | None = None
    ) -> None:
        super().__init__()
        if bases:
            if unfit := [f for f in bases if not isinstance(getattr(self.model, f, 0), np.ndarray)]:
                raise UserError(f"bases: {unfit[0]} is not an array of MuJoCo's model")
            self.randomized = bases
        self.log_scale_limit = log_scale_limit

    def sample_tasks(self, n: int) -> list[Arrays]:
        def draw(field: str, base: float) -> np.ndarray:
            nominal, limit = getattr(self.model, field), self.log_scale_limit
            return nominal * base ** np.random.uniform(-limit, limit, nominal.shape)

        return [{f: draw(f, base) for f, base in self.randomized.items()} for _ in range(n)]

    def model_fields(self, task: Arrays) -> Arrays:
        return {field: task[field] for field in self.randomized}


class _MujocoBatch(FamilyBatch):
    family: MujocoFamily

    def __init__(self, family: MujocoFamily, size: int, threads: int) -> None:
        super().__init__(family, size)
        self.sims = Batch(family.model, size, min(threads, size))
        self.views = _Views(self.sims)
        # A derived field is filled only by calls made after it was first read, so read them now.
        self.positions = family.position(Sims(self.sims, np.arange(size))).copy()
        self.observations = family.observe(Sims(self.sims, np.arange(size)))

    @quiet_mujoco()
    def set_tasks(self, tasks: Sequence[Any]) -> None:
        super().set_tasks(tasks)
        fields = self.family.model_fields(self.tasks)
        for field, values in fields.items():
            self.sims.expand(field)[:] = values
        if fields:
            self.sims.set_const()

    @quiet_mujoco()
    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        self.sims.reset(ids, stage=0)  # also clears the solver's warm start and the warnings
        self.sims.qpos[ids], self.sims.qvel[ids] = np.hsplit(starts, [self.family.model.nq])
        self.sims.forward(ids)
        sim = Sims(self.sims, ids)
        self.positions[ids] = self.family.position(sim)
        self.observations[ids] = self.family.observe(sim)
        with np.errstate(all="ignore"):  # a first read of these fields too; the values are not used
            still = 0 * self.positions[ids]
            self.family.reward_terms(sim, still, self.sims.ctrl[ids], self.tasks_of(ids))
            self.family.terminated(sim)
            self.family.succeeded(sim, self.tasks_of(ids))
        return self.observations[ids]

    @quiet_mujoco()
    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        family, sim = self.family, Sims(self.views, ids)
        self.views.bind("ctrl")[ids] = actions
        with contextlib.suppress(SimulationError):  # `status` says which ones failed
            self.sims.step(ids, family.frame_skip)
        positions, observations = family.position(sim), family.observe(sim)
        velocity = (positions - self.positions[ids]) / family.dt
        terms = family.reward_terms(sim, velocity, actions, self.tasks_of(ids))
        terms = {key: np.full(len(ids), value) for key, value in terms.items()}
        rewards = sum(terms.values(), np.zeros(len(ids)))
        ours = dict(zip(VELOCITIES, velocity.T, strict=False))
        ours |= success_info(family.succeeded(sim, self.tasks_of(ids)), len(ids))
        infos = beside(ours, terms, (*VELOCITIES, *SUCCESS_KEYS))
        endings = endings_of(family.terminated(sim), len(ids))

        # MuJoCo puts a diverged body back at its default pose. That jump must earn nothing.
        sane = (np.abs(sim.qvel) < family.max_speed).all(1) & (np.abs(sim.qpos) < 1e10).all(1)
        diverged = ~sane | self.sims.warning[:, :, 1].any(1)[ids] | (self.sims.status[ids] != 0)
        if diverged.any():
            endings[diverged], rewards[diverged] = Ending.DIVERGED, 0
            observations[diverged] = self.observations[ids[diverged]]
            infos = {key: np.where(diverged, 0.0, value) for key, value in infos.items()}

        self.positions[ids], self.observations[ids] = positions, observations
        return Step(observations, rewards, endings, infos)

    def get_state(self) -> np.ndarray:
        return np.hstack([self.positions, self.observations, self.sims.state])

    def set_state(self, state: np.ndarray) -> None:
        cuts = np.cumsum([self.positions.shape[1], self.observations.shape[1]])
        self.positions[:], self.observations[:], self.sims.state[:] = np.hsplit(state, cuts)

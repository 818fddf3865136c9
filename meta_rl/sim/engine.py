"""A family's simulations on `mujoco.batch`: one call advances all that are live."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from meta_rl.data.episodes import Arrays, Ending
from meta_rl.data.metrics import SUCCESS_KEYS
from meta_rl.sim.family import FamilyBatch, success_info
from meta_rl.sim.models import quiet_mujoco
from meta_rl.sim.protocol import Step, endings_of
from meta_rl.support.errors import UserError
from meta_rl.support.logger import beside

# From the nominal model and the fields that the family's tasks set, to all that are to be set.
Variation = Callable[[mujoco.MjModel, Arrays], Arrays]
VELOCITIES = "forward_vel", "lateral_vel"  # our own infos
MEASURED = "measured_"  # begins the info of each of a family's `measures`
# MuJoCo leaves these at zero unless it is asked for them.
CONTACT_FIELDS = {"cacc", "cfrc_int", "cfrc_ext"}
ON_DEMAND = CONTACT_FIELDS | {"subtree_linvel", "subtree_angmom", "energy"}


class Sims:
    """Some simulations of a batch. `sim.qpos` is that MjData field as first read, [n, ...].

    `sim.task` is their tasks, as `reward_terms` gets them.
    """

    def __init__(self, batch: "Batch | MujocoBatch", ids: np.ndarray) -> None:
        self._batch, self._ids = batch, ids

    def __getattr__(self, field: str) -> Any:
        batch, ids = self._batch, self._ids
        values = batch.tasks_of(ids) if field == "task" else batch.bind(field)[ids]
        vars(self)[field] = values
        return values


class MujocoBatch(FamilyBatch):
    """`size` simulations of a `MujocoFamily`, on at most `threads` threads."""

    family: Any

    def __init__(self, family: Any, size: int, threads: int) -> None:
        super().__init__(family, size)
        self.tasks, self.threads = None, min(threads, size)
        self.variation: Variation | None = family.variation
        self.model_values: Arrays = {}  # [size, ...] for each field that the tasks set
        self.live: Arrays = {}  # the fields of MjData that have been read
        self.sims, self.has_probes = self._simulations(family.model), False
        everything = Sims(self, np.arange(size))
        with np.errstate(all="ignore"):  # only the shapes count
            self.positions = family.position(everything).copy()
            self.observations = family.observe(everything)

    def _simulations(self, model: mujoco.MjModel) -> Batch:
        try:
            return Batch(model, self.size, self.threads)
        except ValueError as error:
            raise UserError(f"{type(self.family).__name__} cannot be batched: {error}") from None

    def bind(self, field: str) -> np.ndarray:
        """A field of MjData, [size, ...], which later calls overwrite."""
        if field not in self.live:
            self._start_reading(field)
        return self.live[field]

    @quiet_mujoco()
    def _start_reading(self, field: str) -> None:
        if field == "qfrc_inverse":
            raise UserError("a step never computes qfrc_inverse")
        served = self.has_probes or (self.family.contact_forces and field in CONTACT_FIELDS)
        if field in ON_DEMAND and not served:
            state, self.has_probes = self.sims.state, True
            self.sims = self._simulations(self.family.probed_model())
            self.sims.state[:] = state
            self._write_model()
        self.live = {name: self.sims.bind(name) for name in (*self.live, field)}
        if "sensordata" in self.live:  # without the probes
            self.live["sensordata"] = self.live["sensordata"][:, : self.family.model.nsensordata]
        if not self.live[field].flags.writeable:  # a derived field is zero until the next call
            state = self.sims.state.copy()
            with contextlib.suppress(SimulationError):
                self.sims.forward()
            self.sims.state[:] = state

    def tasks_of(self, ids: np.ndarray) -> Any:
        if self.tasks is None:  # only the shapes are wanted yet
            super().set_tasks([self.family.example_task()])
        return super().tasks_of(ids)

    @quiet_mujoco()
    def set_tasks(self, tasks: Sequence[Any]) -> None:
        super().set_tasks(tasks)
        self.model_values = self.family.model_fields(self.tasks)
        if self.variation:
            self.model_values = self.variation(self.family.model, self.model_values)
        self._write_model()

    def _write_model(self) -> None:
        for field, values in self.model_values.items():
            self.sims.expand(field)[:] = values
        if self.model_values:
            self.sims.set_const()

    @quiet_mujoco()
    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        family, sim = self.family, Sims(self, ids)
        # This also clears the solver's warm start and the warnings.
        self.sims.reset(ids, family.start_key, stage=0)
        self.sims.qpos[ids], self.sims.qvel[ids] = np.hsplit(starts, [family.model.nq])
        self.sims.forward(ids)
        self.positions[ids] = family.position(sim)
        self.observations[ids] = family.observe(sim)
        with np.errstate(all="ignore"):  # a first read of these fields too; the values are not used
            task = self.tasks_of(ids)
            family.reward_terms(sim, 0 * self.positions[ids], self.sims.ctrl[ids], task)
            family.terminated(sim)
            family.succeeded(sim, task)
            family.measures(sim, task)
        return self.observations[ids]

    @quiet_mujoco()
    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        family, sim, task = self.family, Sims(self, ids), self.tasks_of(ids)
        self.bind("ctrl")[ids] = actions
        with contextlib.suppress(SimulationError):  # `status` says which ones failed
            self.sims.step(ids, family.frame_skip)
        positions, observations = family.position(sim), family.observe(sim)
        velocity = (positions - self.positions[ids]) / family.dt
        terms = family.reward_terms(sim, velocity, actions, task)
        terms = {key: np.full(len(ids), value) for key, value in terms.items()}
        rewards = sum(terms.values(), np.zeros(len(ids)))
        ours = dict(zip(VELOCITIES, velocity.T, strict=False))
        ours |= success_info(family.succeeded(sim, task), len(ids))
        ours |= {MEASURED + name: values for name, values in family.measures(sim, task).items()}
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

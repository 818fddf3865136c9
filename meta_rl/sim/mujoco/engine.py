"""A family's simulations on `mujoco.batch`: one call advances all that are live."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from meta_rl.data.episodes import SUCCESS_KEYS, Arrays, Ending
from meta_rl.sim.family import FamilyBatch, success_info
from meta_rl.sim.mujoco.models import (
    ModelWatch,
    edited_equalities,
    in_keyframes,
    outgrown_bodies,
    quiet_mujoco,
    read_field,
)
from meta_rl.sim.mujoco.poses import (
    SHAPES,
    Floor,
    vertical_joints,
    with_unit_quaternions,
    within_limits,
)
from meta_rl.sim.protocol import Step, endings_of
from meta_rl.util.errors import EnvError, UserError
from meta_rl.util.logger import with_users_figures

# From the nominal model and the fields that the family's tasks set, to all that are to be set.
Variation = Callable[[mujoco.MjModel, Arrays], Arrays]
VELOCITIES = "forward_vel", "lateral_vel"  # our own infos
MEASURED = "measured_"  # begins the info of each of a family's `measures`
# MuJoCo leaves these at zero unless it is asked for them.
CONTACT_FIELDS = {"cacc", "cfrc_int", "cfrc_ext"}
ON_DEMAND = CONTACT_FIELDS | {"subtree_linvel", "subtree_angmom", "energy"}


class Sims:
    """Some simulations of a batch. `sim.qpos` is that MjData field as first read, [n, ...].

    `sim.task` is their tasks, as `reward_terms` gets them. `sim.last_action` is the action before
    the one that is being chosen or carried out, and zero at a start. Nothing can be written.
    """

    def __init__(self, batch: "Batch | MujocoBatch", ids: np.ndarray) -> None:
        vars(self).update(_batch=batch, _ids=ids)

    def after(self, actions: np.ndarray) -> "Sims":
        """The same simulations, for which these are the last actions."""
        other, view = Sims(self._batch, self._ids), actions.view()
        view.flags.writeable = False
        vars(other).update(vars(self), last_action=view)
        return other

    def __getattr__(self, field: str) -> Any:
        batch, ids = self._batch, self._ids
        values = batch.tasks_of(ids) if field == "task" else batch.bind(field)[ids]
        if isinstance(values, np.ndarray):
            values.flags.writeable = False  # it is a copy, so a write would be lost
        vars(self)[field] = values
        return values

    def __setattr__(self, field: str, values: Any) -> None:
        raise ValueError(f"sim.{field} is read-only")


class States(Sims):
    """The same between two steps, when what MuJoCo derives from the state is in no checkpoint."""

    def __getattr__(self, field: str) -> Any:
        if field != "task" and not self._batch.bind(field).flags.writeable:
            raise UserError(f"controls may read the state, such as qpos and qvel, but not {field}")
        return super().__getattr__(field)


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
        self.general = set[int]()  # the bodies that are compiled without short cuts
        self.floor: Floor | None = None
        self.vertical_joints = vertical_joints(family.model)
        self.last_actions: np.ndarray | None = None  # kept only if a step reads them
        self.sent: np.ndarray | None = None  # under a delay, what the policy chose for this step
        self.no_actions = np.zeros((size, *family.action_space.shape))
        everything = Sims(self, np.arange(size)).after(self.no_actions)
        with np.errstate(all="ignore"), self._reading():  # only the shapes count
            self.positions = family.position(everything).copy()
            self.observations = family.observe(everything).copy()
            self.hidden = np.array(family.privileged(everything), float).reshape(size, -1)
        self.watch = ModelWatch(family.model)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Around the family's own methods, to explain why they cannot write to `sim`."""
        try:
            yield
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise UserError(
                f"{type(self.family).__name__} writes to a field of `sim`, which would not reach "
                "the simulation. Set a state in `start`, push with an actuator, or write to a copy"
            ) from error

    def _check_unedited(self) -> None:
        if self.watch.sees_edit(self.family.model):
            raise UserError(
                f"the model of {type(self.family).__name__} was changed while it was being "
                "simulated, which would not reach the simulation. Edit it in the constructor, or "
                "give each task's values in `model_fields`"
            )

    def _simulations(self, model: mujoco.MjModel) -> Batch:
        try:
            return Batch(model, self.size, self.threads)
        except ValueError as error:
            raise UserError(f"{type(self.family).__name__} cannot be batched: {error}") from None

    def bind(self, field: str) -> np.ndarray:
        """A field of MjData, [size, ...], which later calls overwrite."""
        if field == "last_action":
            if self.last_actions is None:
                self.last_actions = self.no_actions.copy()
            return self.last_actions
        if field not in self.live:
            self._start_reading(field)
        return self.live[field]

    @quiet_mujoco()
    def _start_reading(self, field: str) -> None:
        if field == "qfrc_inverse":
            raise UserError("a step never computes qfrc_inverse")
        served = self.has_probes or (self.family.contact_forces and field in CONTACT_FIELDS)
        if field in ON_DEMAND and not served:
            self.has_probes = True
            self._recompile()
            self._write_model(np.arange(self.size))
        self._bind_anew(*self.live, field)
        if not self.live[field].flags.writeable:  # a derived field is zero until the next call
            state = self.sims.state.copy()
            with contextlib.suppress(SimulationError):
                self.sims.forward()
            self.sims.state[:] = state

    def _bind_anew(self, *fields: str) -> None:
        self.live = {name: self.sims.bind(name) for name in fields}
        if "sensordata" in self.live:  # without the probes
            self.live["sensordata"] = self.live["sensordata"][:, : self.family.model.nsensordata]

    def _recompile(self) -> None:
        state = self.sims.state
        self.sims = self._simulations(self.family.recompiled(self.has_probes, self.general))
        self.sims.state[:] = state
        self._bind_anew(*self.live)

    def tasks_of(self, ids: np.ndarray) -> Any:
        if self.tasks is None:  # only the shapes are wanted yet
            super().set_tasks([self.family.example_task()])
        return super().tasks_of(ids)

    def set_tasks(self, tasks: Sequence[Any]) -> None:
        super().set_tasks(tasks)
        self.model_values, self.floor = {}, None
        self.rewrite(np.arange(self.size))

    def retask(self, ids: np.ndarray, tasks: Sequence[Any]) -> None:
        super().retask(ids, tasks)
        self.rewrite(ids)

    @quiet_mujoco()
    def rewrite(self, ids: np.ndarray) -> None:
        """Gives these copies the models of their tasks, under a `variation` that is for them."""
        model, values = self.family.model, self.family.model_fields(self.tasks_of(ids))
        if self.variation:
            values = self.variation(model, values)
        values = {
            field: np.broadcast_to(each, (len(ids), *read_field(model, field).shape))
            for field, each in values.items()
        }
        for field, each in (values | in_keyframes(model, values)).items():
            if field not in self.model_values:
                self.model_values[field] = read_field(model, field)[None].repeat(self.size, 0)
            self.model_values[field][ids] = each
        if outgrown := outgrown_bodies(model, values) - self.general:
            self.general |= outgrown
            self._recompile()
            ids = np.arange(self.size)
        self._write_model(ids)

    def _write_model(self, ids: np.ndarray) -> None:
        if not self.model_values:
            return
        for field, values in self.model_values.items():
            self.sims.expand(field)[ids] = values[ids]
        self.sims.set_const(ids)
        if (model := self.family.model).neq:  # that has recomputed the welds from the rest pose
            wanted = self.model_values.get("eq_data", model.eq_data[None])
            edited = edited_equalities(model) | (wanted != model.eq_data).any((0, 2))
            self.sims.expand("eq_data")[:, edited] = wanted[:, edited]

    def push(self, ids: np.ndarray, dofs: list[int], kicks: np.ndarray) -> None:
        self.sims.qvel[ids[:, None], dofs] += kicks

    def _possible(self, ids: np.ndarray, poses: np.ndarray) -> np.ndarray:
        """[n, nq] -> those poses within the limits of their tasks, and on the floor."""
        family, nominal = self.family, self.family.model.jnt_range
        varied = self.model_values.get("jnt_range")
        ranges = nominal[None] if varied is None else varied[ids]
        if family.published_starts:  # they heed only the limits that a task has moved
            moved = np.where(ranges == nominal, [-np.inf, np.inf], ranges)
            return poses if varied is None else within_limits(family.model, poses, moved)
        poses = with_unit_quaternions(family.model, within_limits(family.model, poses, ranges))
        if self.vertical_joints:
            poses[:] = [
                self._floor(i).placed(pose, family.settling)
                for i, pose in zip(ids, poses, strict=True)
            ]
        return poses

    def _floor(self, sim: int) -> Floor:
        """Each copy's own if the tasks change shapes, and else one for all."""
        if not (last := self.floor) or SHAPES & self.model_values.keys():
            model = self.sims.get_model(sim, last and last.model)  # one with meshes is large
            data = last.data if last else mujoco.MjData(model)
            last = self.floor = Floor(model, data, self.vertical_joints, self.family.rest_pose)
        return last

    @quiet_mujoco()
    def reset(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        family, sim = self.family, Sims(self, ids)
        # This also clears the solver's warm start and the warnings.
        self.sims.reset(ids, family.start_key, stage=0)
        poses, self.sims.qvel[ids] = np.hsplit(starts, [family.model.nq])
        self.sims.qpos[ids] = self._possible(ids, poses)
        self.sims.forward(ids)
        still = self.no_actions[ids]
        self._keep_actions(ids, still)
        with self._reading():
            self.positions[ids] = family.position(sim)
            self.observations[ids] = family.observe(sim.after(still))
            self.hidden[ids] = self._privileged(sim.after(still), len(ids))
            with np.errstate(all="ignore"):  # a first read of these fields; the values are not used
                task = self.tasks_of(ids)
                family.controls(sim, still)
                family.reward_terms(sim, 0 * self.positions[ids], still, task)
                family.terminated(sim)
                family.succeeded(sim, task)
                family.measures(sim, task)
        self._check_unedited()
        return self.observations[ids]

    @quiet_mujoco()
    def step(self, ids: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> Step:
        family, sim, task = self.family, Sims(self, ids), self.tasks_of(ids)
        with self._reading():
            controls = family.controls(States(self, ids), actions)
        if np.shape(controls) != (wanted := (len(ids), family.model.nu)):
            raise ValueError(f"the controls have shape {np.shape(controls)}, not {wanted}")
        self.bind("ctrl")[ids] = controls
        with contextlib.suppress(SimulationError):  # `status` says which ones failed
            self.sims.step(ids, family.frame_skip)
        with self._reading():
            positions = family.position(sim)
            seen = sim.after(actions if self.sent is None else self.sent)
            observations, hidden = np.array(family.observe(seen)), self._privileged(seen, len(ids))
            velocity = (positions - self.positions[ids]) / family.dt
            terms = family.reward_terms(sim, velocity, actions, task)
            ours = dict(zip(VELOCITIES, velocity.T, strict=False))
            ours |= success_info(family.succeeded(sim, task), len(ids))
            ours |= {MEASURED + name: each for name, each in family.measures(sim, task).items()}
            endings = endings_of(family.terminated(sim), len(ids))
        self._check_unedited()
        terms = {key: np.full(len(ids), value) for key, value in terms.items()}
        rewards = sum(terms.values(), np.zeros(len(ids)))
        infos = with_users_figures(ours, terms, (*VELOCITIES, *SUCCESS_KEYS))
        if family.time_limit:
            late = sim.time > (family.time_limit - 0.5) * family.dt
            endings[late & (endings == 0)] = Ending.TIME_LIMIT

        # MuJoCo puts a diverged body back at its default pose. That jump must earn nothing.
        sane = (np.abs(sim.qvel) < family.max_speed).all(1) & (np.abs(sim.qpos) < 1e10).all(1)
        diverged = ~sane | self.sims.warning[:, :, 1].any(1)[ids] | (self.sims.status[ids] != 0)
        if diverged.any():
            endings[diverged], rewards[diverged] = Ending.DIVERGED, 0
            observations[diverged] = self.observations[ids[diverged]]
            hidden[diverged] = self.hidden[ids[diverged]]
            infos = {key: np.where(diverged, 0.0, value) for key, value in infos.items()}

        self.positions[ids], self.observations[ids] = positions, observations
        self.hidden[ids], self.sent = hidden, None
        self._keep_actions(ids, actions)
        return Step(observations, rewards, endings, infos)

    def _keep_actions(self, ids: np.ndarray, actions: np.ndarray) -> None:
        if self.last_actions is not None:
            self.last_actions[ids] = actions

    def _privileged(self, sim: Sims, n: int) -> np.ndarray:
        return np.array(self.family.privileged(sim), float).reshape(n, -1)

    def privileged(self, ids: np.ndarray) -> np.ndarray:
        if not np.isfinite(hidden := self.hidden[ids]).all():
            raise EnvError(f"{type(self.family).__name__}.privileged gave NaN or infinity")
        return hidden

    @property
    def _state(self) -> list[np.ndarray]:
        actions = [] if self.last_actions is None else [self.last_actions]
        return [self.positions, self.observations, self.hidden, *actions, self.sims.state]

    def get_state(self) -> np.ndarray:
        return np.hstack(self._state)

    def set_state(self, state: np.ndarray) -> None:
        cuts = np.cumsum([part.shape[1] for part in self._state[:-1]])
        for own, part in zip(self._state, np.hsplit(state, cuts), strict=True):
            own[:] = part

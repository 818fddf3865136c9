"""Trying the rules of `randomize` out: each must change the episodes, and stay hidden."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import mujoco
import numpy as np
from gymnasium.spaces import Box

from meta_rl.data.env_facts import Env, env_name
from meta_rl.data.episodes import Arrays
from meta_rl.data.spaces import flatten
from meta_rl.sim.looped.comparing import same, seeded_actions
from meta_rl.sim.mujoco import fields
from meta_rl.sim.mujoco.models import quiet_mujoco
from meta_rl.sim.mujoco.poses import BALL, FREE, with_unit_quaternions
from meta_rl.sim.randomize.rules import Placed, Rules
from meta_rl.sim.randomize.silent_rules import hidden_friction, likely_cause, not_plastic
from meta_rl.util.errors import UserError
from meta_rl.util.seeding import preserved_globals, seed_globals, stream

# Most rules show in the first short episode, and the others are then not played.
SHORT, LONG, POSES = 4, 250, 100
INERTIAL = {"body_mass", "body_inertia", "body_ipos"}
Simulation = tuple[mujoco.MjModel, mujoco.MjData]


class Episode(NamedTuple):
    """What was seen and paid, and the simulation, if the env shows it, at the start and the end."""

    steps: list[tuple[np.ndarray, float]]
    ends: tuple[Simulation, Simulation] | None


class Trial:
    """Plays an env under chosen draws.

    Args:
        env: The env with its rules.
        set_draws: Gives it a task with these draws, and with the goal of this seed.
        simulation: Copies of its model and its state, or None if it has no `MjData`.
    """

    def __init__(
        self,
        env: Env,
        set_draws: Callable[[Arrays, int], None],
        simulation: Callable[[], Simulation | None],
    ) -> None:
        self.env, self.set_draws, self.simulation = env, set_draws, simulation

    def play(self, draws: Arrays, seed: int, steps: int) -> Episode:
        """Under random actions, each held for a while so that the body gets somewhere."""
        env, rng, space = self.env, stream(seed), seeded_actions(self.env.action_space, seed)
        seed_globals(seed)
        self.set_draws(draws, seed)
        played = [(flatten(env.observation_space, env.reset(seed=seed)[0]).copy(), 0.0)]
        first = self.simulation()
        for t in range(steps):
            if t % (5 * 3**seed) == 0:
                action = _strong_action(space, rng) if isinstance(space, Box) else space.sample()
            observation, reward, terminated, truncated, _ = env.step(action)
            played.append((flatten(env.observation_space, observation).copy(), float(reward)))
            if terminated or truncated:
                break
        last = self.simulation()
        return Episode(played, (first, last) if first and last else None)


def _strong_action(space: Box, rng: np.random.Generator) -> np.ndarray:
    """Just inside a corner, since the bounds are rounded and may lie outside the model's."""
    low, high = (np.nan_to_num(each, posinf=3, neginf=-3) for each in (space.low, space.high))
    return (low + rng.choice([1e-3, 1 - 1e-3], space.shape) * (high - low)).astype(space.dtype)


@preserved_globals()
@quiet_mujoco()
def check_effects(rules: Rules, model: mujoco.MjModel, trial: Trial) -> None:
    """Refuses a rule that does nothing, or nothing on some of its range, or shows its draw."""
    for name, placed in rules.placed.items():
        if not placed.rule.check or set(placed.rule.extremes) == {placed.rule.neutral}:
            continue
        problem = hidden_friction(rules, placed, model) or not_plastic(placed, model)
        if problem := problem or _problem_in_play(rules, name, model, trial):
            raise UserError(f"randomize, rule {placed.number}: {problem}")


def _comparisons(rules: Rules, name: str) -> Iterator[tuple[int, Arrays, Arrays]]:
    """A seed, and two tasks that differ in this rule alone: at each end of it, and in between."""
    placed = rules.placed[name]
    ends = max(placed.rule.extremes), min(placed.rule.extremes), None
    for seed, end in enumerate(ends):
        draws = rules.draw(stream(seed))
        draws |= {} if end is None else {name: np.full(placed.size, end)}
        if (draws[name] != placed.rule.neutral).any():
            yield seed, draws, draws | {name: np.full(placed.size, placed.rule.neutral)}


def _problem_in_play(rules: Rules, name: str, model: mujoco.MjModel, trial: Trial) -> str | None:
    placed = rules.placed[name]
    for steps in (SHORT, LONG):
        for seed, draws, neutral in _comparisons(rules, name):
            ruled, plain = trial.play(draws, seed, steps), trial.play(neutral, seed, steps)
            if problem := _shown(placed, ruled, plain, env_name(trial.env)):
                return problem
            if not same(ruled.steps, plain.steps) or _moves_otherwise(ruled, plain, seed):
                return _outside_limits(placed, trial, rules, name)
    return (
        f"{'+'.join(placed.rule.field)} does nothing: {env_name(trial.env)} moves, observes and "
        f"pays the same without it. {likely_cause(placed, model)}"
    )


def _moves_otherwise(ruled: Episode, plain: Episode, seed: int) -> bool:
    """Whether the two models part, also from poses that only a skilled policy may reach."""
    if not (ruled.ends and plain.ends):
        return False
    pair, rng = (ruled.ends[1], plain.ends[1]), stream(seed)
    for _ in range(POSES):
        mujoco.mj_kinematics(*pair[1])
        if not same(*([data.qpos, data.qvel, data.act] for _, data in pair)):
            return True
        pose, speeds = _any_pose(*pair[1], rng), rng.standard_normal(pair[1][0].nv)
        for model, data in pair:
            data.qpos[:], data.qvel[:] = pose, speeds
            try:
                mujoco.mj_step(model, data, 2)
            except mujoco.FatalError:  # too many contacts for its memory, say
                return False
    return False


def _any_pose(model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator) -> np.ndarray:
    """[nq], with joints anywhere up to just past their limits, and loose bodies at some geom."""
    pose = model.qpos0 + rng.uniform(-1.5, 1.5, model.nq)
    for joint, (kind, at) in enumerate(zip(model.jnt_type, model.jnt_qposadr, strict=True)):
        low, high = model.jnt_range[joint]
        if kind == FREE and model.ngeom:
            pose[at : at + 3] = rng.choice(data.geom_xpos) + rng.uniform(-0.05, 0.05, 3)
        elif kind != BALL and model.jnt_limited[joint]:
            pose[at] = low + rng.uniform(-0.05, 1.05) * (high - low)
    return with_unit_quaternions(model, pose[None])[0]


def _shown(placed: Placed, ruled: Episode, plain: Episode, name: str) -> str | None:
    """Gymnasium's humanoid observes `cinert`, which holds each body's mass and inertia."""
    if not (INERTIAL & placed.rows.keys() and ruled.ends and plain.ends):
        return None
    for model, data in (ruled.ends[0], plain.ends[0]):
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
    inertias, nominal = ruled.ends[0][1].cinert, plain.ends[0][1].cinert
    seen, usual = ruled.steps[0][0], plain.steps[0][0]
    drawn = inertias[~np.isclose(inertias, nominal) & (np.abs(inertias) > 1e-6)]
    if not np.isclose(seen[seen != usual, None], drawn, rtol=1e-6, atol=0).any():
        return None
    return (
        f"{name} observes its bodies' masses and inertias, so the task would not be hidden. Leave "
        "them out of the observation; for a humanoid, with "
        "env_args={include_cinert_in_observation: false}"
    )


def _outside_limits(placed: Placed, trial: Trial, rules: Rules, name: str) -> str | None:
    """An env with a `reset` of its own knows nothing of the task's limits."""
    for seed, draws, neutral in _comparisons(rules, name) if "jnt_range" in placed.rows else ():
        ruled, plain = (trial.play(each, seed, 0).ends for each in (draws, neutral))
        if ruled and plain and (found := _outside(*ruled[0]) & ~_outside(*plain[0])).any():
            return (
                f"{env_name(trial.env)} starts outside the task's "
                f"{fields.described(ruled[0][0], 'jnt_range', int(found.argmax()))}. Keep the "
                "start within every range, or leave that joint out with `names`"
            )
    return None


def _outside(model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    """[joints] of bool."""
    places, (low, high) = data.qpos[model.jnt_qposadr], model.jnt_range.T
    return model.jnt_limited & (model.jnt_type != BALL) & ((places < low) | (places > high))

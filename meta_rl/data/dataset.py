"""Recorded steps, checked, with no transition across the end of an episode."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box

from meta_rl.data.env_facts import Env, env_name, played_space, space_sizes
from meta_rl.data.episodes import Arrays
from meta_rl.support.errors import UserError

REQUIRED = ("observations", "actions", "rewards", "terminals")
KEYS = (*REQUIRED, "timeouts", "next_observations")


@dataclass(frozen=True)
class Dataset:
    """Episodes end to end. The last row of each is a terminal or a timeout.

    Args:
        observations: [rows, obs], float32.
        actions: [rows, action]. Once fitted to an env with `Discrete` actions, [rows].
        rewards: [rows].
        next_observations: [rows, obs]. Where it is unknown, the row's own observation.
        terminals: [rows] of bool, true where nothing more could be earned.
        timeouts: [rows] of bool, true where the recording of an episode stops.
        has_next: [rows] of bool, true where the next observation is known.
        cut_short: Whether the file stopped in the middle of its last episode.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray
    has_next: np.ndarray
    cut_short: bool = False

    @classmethod
    def of(cls, arrays: Mapping[str, Any], horizon: int | None = None) -> Self:
        """From D4RL's keys. `horizon` is the time limit, in case they lack `timeouts`."""
        data = _checked(arrays)
        observations, terminals = data["observations"], data["terminals"]
        following = data.get("next_observations")
        if "timeouts" in data:
            timeouts = data["timeouts"] & ~terminals
        else:
            timeouts = _unmarked_ends(observations, following, terminals, horizon)
        cut_short = not (terminals[-1] or timeouts[-1])
        timeouts[-1] |= cut_short
        has_next = np.ones_like(terminals)
        if following is None:
            has_next, following = ~(terminals | timeouts), np.roll(observations, -1, 0)
            following[~has_next] = observations[~has_next]
        steps = observations, data["actions"], data["rewards"], following
        return cls(*steps, terminals, timeouts, has_next, cut_short)

    @classmethod
    def joined(cls, parts: Sequence["Dataset"]) -> Self:
        arrays: dict[str, Any] = {
            key: np.concatenate([getattr(part, key) for part in parts])
            for key in (*KEYS, "has_next")
        }
        return cls(**arrays, cut_short=parts[-1].cut_short)

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def episode_ids(self) -> np.ndarray:
        """[rows], counting from 0."""
        ends = self.terminals | self.timeouts
        return np.cumsum(ends) - ends

    @property
    def returns(self) -> np.ndarray:
        """[episodes], without one that was cut short, unless it is all there is."""
        returns = np.bincount(self.episode_ids, self.rewards)
        return returns[:-1] if self.cut_short and len(returns) > 1 else returns

    def arrays(self) -> Arrays:
        """D4RL's keys, from which `of` makes this dataset again."""
        arrays = {key: getattr(self, key) for key in KEYS}
        if self.cut_short:
            arrays["timeouts"] = np.append(self.timeouts[:-1], False)
        if not self.has_next.all():
            del arrays["next_observations"]
        return arrays

    def fitted_to(self, env: Env) -> Self:
        """With the actions as `env` carries them out. Refuses data of another size."""
        (obs_dim, action_dim), space = space_sizes(env), played_space(env)
        actions = self.actions.reshape(len(self), -1)
        wanted = {"observations": obs_dim, "actions": action_dim if isinstance(space, Box) else 1}
        for key, values in {"observations": self.observations, "actions": actions}.items():
            if values.shape[1] != wanted[key]:
                raise UserError(
                    f"the dataset's {key} have size {values.shape[1]}, "
                    f"but those of {env_name(env)} have size {wanted[key]}"
                )
        if isinstance(space, Box):
            actions = actions.clip(space.low.ravel(), space.high.ravel(), dtype=np.float32)
        elif np.isin(actions, getattr(space, "start", 0) + np.arange(action_dim)).all():
            actions = actions[:, 0].astype(int)
        else:
            raise UserError(f"the dataset's actions do not all lie in {space}")
        return dataclasses.replace(self, actions=actions)


def _checked(arrays: Mapping[str, Any]) -> Arrays:
    if missing := [key for key in REQUIRED if key not in arrays]:
        raise UserError(f"the key {missing[0]!r} is missing; needed are {', '.join(REQUIRED)}")
    data = {key: np.asarray(arrays[key]) for key in KEYS if key in arrays}
    lengths = {key: len(values) if values.ndim else 0 for key, values in data.items()}
    if len(set(lengths.values())) > 1:
        sizes = ", ".join(f"{key} {length}" for key, length in lengths.items())
        raise UserError(f"the keys have unequal numbers of rows: {sizes}")
    if not lengths["rewards"]:
        raise UserError("there are no rows: every key has length 0")
    data = {key: _column(key, values) for key, values in data.items()}
    shapes = [data[key].shape for key in ("observations", "next_observations") if key in data]
    if shapes[0] != shapes[-1]:
        raise UserError(f"observations have shape {shapes[0]}, but next_observations {shapes[1]}")
    return data


def _column(key: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise UserError(f"{key} must hold numbers, not {values.dtype}")
    with np.errstate(over="ignore"):  # too large for float32 becomes infinite, and is refused
        table = values.reshape(len(values), -1).astype(np.float32, copy=False)
    if not (finite := np.isfinite(table).all(1)).all():
        raise UserError(f"{key} has NaN or infinity in row {finite.argmin()} of {len(table)}")
    if key in ("observations", "next_observations", "actions"):
        return table
    if table.shape[1] != 1:
        raise UserError(f"{key} must hold one number a row, not the shape {values.shape}")
    if key != "rewards" and not np.isin(table, (0, 1)).all():
        raise UserError(f"{key} must hold only true and false, or 1 and 0")
    return table[:, 0] if key == "rewards" else table[:, 0] > 0


def _unmarked_ends(
    observations: np.ndarray, following: Any, terminals: np.ndarray, horizon: int | None
) -> np.ndarray:
    """[rows]: where the next row is not what followed, or else where the time limit fell."""
    rows = np.arange(len(terminals))
    if following is not None:
        jumps = np.zeros_like(terminals)
        for now, then in zip(following.T, observations.T, strict=True):  # spares memory
            jumps[:-1] |= ~np.isclose(now[:-1], then[1:], atol=1e-6)
        starts = np.flatnonzero(jumps | terminals) + 1
        jumps[-1] = len(rows) - starts[starts < len(rows)].max(initial=0) == horizon
        return jumps & ~terminals
    if horizon is None:
        raise UserError("with neither timeouts nor next_observations, the time limit is needed")
    first = np.maximum.accumulate(np.where(np.roll(terminals, 1), rows, 0))
    return ((rows - first + 1) % horizon == 0) & ~terminals

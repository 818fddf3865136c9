"""Sampled experience, packed end to end with no padding, and the figures in its `info`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from meta_rl.util.errors import UserError

Arrays = dict[str, np.ndarray]
PathDict = dict[str, Any]


class Ending(IntEnum):
    """What followed a step.

    Attributes:
        NONE: The episode went on.
        TERMINATED: A fall or a goal, after which nothing more could be earned.
        TIME_LIMIT: The episode reached its time limit.
        CUT: The batch was full, and the episode goes on in the next one.
        DIVERGED: The physics blew up. This counts as a fall, and its last reward is a penalty.
    """

    NONE = 0
    TERMINATED = 1
    TIME_LIMIT = 2
    CUT = 3
    DIVERGED = 4


def concatenate(parts: Sequence[Mapping[str, Any]], lengths: Sequence[int]) -> Arrays:
    """Joins dicts of `[length, ...]` arrays. A part that lacks a key contributes NaN.

    A key whose shape varies is left out.
    """
    shapes: dict[str, set[tuple[int, ...]]] = {}
    for part in parts:
        for key, value in part.items():
            shapes.setdefault(key, set()).add(np.shape(value)[1:])
    return {
        key: np.concatenate(
            [
                part[key] if key in part else np.full((length, *shape), np.nan)
                for part, length in zip(parts, lengths, strict=True)
            ]
        )
        for key, (shape, *others) in shapes.items()
        if not others
    }


@dataclass(eq=False)
class Episodes(Mapping[int, list[PathDict]]):
    """Rows of steps, ordered by task, row and time. A row is a stretch of one episode.

    It also reads as ProMP's `{task: [path dict]}`.

    Args:
        observations: [steps, obs].
        actions: [steps, action] or [steps], as they were drawn: not scaled or clipped.
        rewards: [steps], as the learner sees them.
        env_rewards: [steps], the env's own, for the log.
        times: [steps], counted from the start of the episode.
        agent_infos: Arrays [steps, ...] of the distribution that each action was drawn from.
        env_infos: Arrays [steps, ...] of the numbers in the env's `info`.
        lengths: [rows], the steps in each row.
        endings: [rows] of `Ending`.
        last_observations: [rows, obs], seen after each row's last action.
        rows_per_task: [tasks].
        trial_episodes: How many rows in turn make a trial, through which a policy's memory lasted.
        privileged: What the policy did not see, as arrays [steps, size]: the `state` that the env
            tells a critic, and the numbers of the `task` if the method learns from them.
        last_privileged: The same beside `last_observations`, [rows, size].
        before: Empty unless `steps_per_env` cuts the trials of a memory. For each row it has the
            episode's place in its trial (`numbers`), and whether the row `begins` a trial or
            `resumes` one of an earlier batch. For the latter rows alone it has the actor's
            `states`, and the `actions`, `rewards` and `endings` of the step before.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    env_rewards: np.ndarray
    times: np.ndarray
    agent_infos: Arrays
    env_infos: Arrays
    lengths: np.ndarray
    endings: np.ndarray
    last_observations: np.ndarray
    rows_per_task: np.ndarray
    trial_episodes: int = 1
    privileged: Arrays = field(default_factory=dict)
    last_privileged: Arrays = field(default_factory=dict)
    before: Arrays = field(default_factory=dict)

    @cached_property
    def row_bounds(self) -> np.ndarray:
        """[rows + 1]: row i holds the steps from `row_bounds[i]` up to `row_bounds[i + 1]`."""
        return np.append(0, np.cumsum(self.lengths))

    @cached_property
    def task_bounds(self) -> np.ndarray:
        """[tasks + 1]: likewise for each task's steps."""
        return self.row_bounds[np.append(0, np.cumsum(self.rows_per_task))]

    @property
    def task_slices(self) -> list[slice]:
        return [slice(*pair) for pair in pairwise(self.task_bounds)]

    @property
    def task_rows(self) -> list[slice]:
        return [slice(*pair) for pair in pairwise(np.append(0, np.cumsum(self.rows_per_task)))]

    @property
    def last_steps(self) -> np.ndarray:
        return self.row_bounds[1:] - 1

    @property
    def whole(self) -> np.ndarray:
        """[rows]: which rows hold an episode from its start to its end."""
        return (self.times[self.row_bounds[:-1]] == 0) & (self.endings != Ending.CUT)

    @property
    def fell(self) -> np.ndarray:
        """[rows]: after which rows nothing more could be earned."""
        return (self.endings == Ending.TERMINATED) | (self.endings == Ending.DIVERGED)

    @property
    def reward_changes(self) -> np.ndarray:
        """[steps]: each of the env's rewards less the one before it, or 0 if there was none."""
        changes = np.diff(self.env_rewards, prepend=0)
        changes[firsts := self.row_bounds[:-1]] = 0
        if "rewards" in self.before:
            resumed, goes_on = firsts[self.before["resumes"]], self.before["endings"] == Ending.NONE
            changes[resumed] = goes_on * (self.env_rewards[resumed] - self.before["rewards"])
        return changes

    @property
    def ended(self) -> np.ndarray:
        """[steps]: which were the last of their episodes."""
        return self.shifted(np.zeros(len(self.rewards), bool), self.endings != Ending.CUT)

    @property
    def labels(self) -> np.ndarray:
        """[steps, entries]: the task that was in force, if a method has asked for it."""
        return self.privileged.get("task", np.zeros((len(self.rewards), 0)))

    @property
    def privileged_states(self) -> np.ndarray:
        """[steps, size]: what the env told a critic."""
        return self.privileged.get("state", np.zeros((len(self.rewards), 0)))

    @property
    def numbers(self) -> np.ndarray:
        """[rows]: which episode of its trial each row is, counted from 0."""
        return self.before.get("numbers", np.arange(len(self.lengths)) % self.trial_episodes)

    @property
    def trial_rows(self) -> np.ndarray:
        """[trials]: the first row of each trial, or of as much of it as this batch holds."""
        if not self.before:
            return np.arange(0, len(self.lengths), self.trial_episodes)
        return np.flatnonzero(self.before["begins"] | self.before["resumes"])

    @property
    def changes(self) -> np.ndarray:
        """[steps, obs]: how far each step moved the observation."""
        observations = self.observations.astype(float)
        return self.shifted(observations, self.last_observations) - observations

    def row_sums(self, values: np.ndarray) -> np.ndarray:
        """The sum over each row, [rows, ...].

        Args:
            values: [steps, ...].
        """
        return np.add.reduceat(values, self.row_bounds[:-1])

    def shifted(self, values: np.ndarray, last: Any) -> np.ndarray:
        """Each step's successor in `values` [steps, ...]; a row's last step gets `last` [rows]."""
        following = np.roll(values, -1, axis=0)
        following[self.last_steps] = last
        return following

    def trials(self) -> "Episodes":
        """The same steps, with each trial as one row."""
        firsts = self.trial_rows
        lasts = np.append(firsts[1:], len(self.lengths)) - 1
        return replace(
            self,
            lengths=np.add.reduceat(self.lengths, firsts),
            endings=self.endings[lasts],
            last_observations=self.last_observations[lasts],
            last_privileged={name: each[lasts] for name, each in self.last_privileged.items()},
            rows_per_task=np.diff(firsts.searchsorted(np.cumsum(self.rows_per_task)), prepend=0),
            trial_episodes=1,
            before={},
        )

    def episode_of_each_trial(self, k: int) -> "Episodes":
        """Only the rows that are episode k of their trial, counted from 0."""
        rows = np.arange(len(self.lengths)) % self.trial_episodes == k
        steps = np.repeat(rows, self.lengths)
        per_step = ("observations", "actions", "rewards", "env_rewards", "times")
        return Episodes(
            **{name: getattr(self, name)[steps] for name in per_step},
            agent_infos={key: value[steps] for key, value in self.agent_infos.items()},
            env_infos={key: value[steps] for key, value in self.env_infos.items()},
            lengths=self.lengths[rows],
            endings=self.endings[rows],
            last_observations=self.last_observations[rows],
            rows_per_task=self.rows_per_task // self.trial_episodes,
        )

    def paths(self) -> list[PathDict]:
        """A dict for each row, in ProMP's style, whose arrays are views."""
        return [self._path(row) for row in range(len(self.lengths))]

    def _path(self, row: int) -> PathDict:
        steps = slice(*self.row_bounds[row : row + 2])
        dones = np.zeros(self.lengths[row], bool)
        dones[-1] = self.endings[row] != Ending.CUT
        return {
            "observations": self.observations[steps],
            "actions": self.actions[steps],
            "rewards": self.rewards[steps],
            "dones": dones,
            "agent_infos": {key: value[steps] for key, value in self.agent_infos.items()},
            "env_infos": {key: value[steps] for key, value in self.env_infos.items()},
            "env_rewards": self.env_rewards[steps],
            "start_time": int(self.times[steps.start]),
            "ending": Ending(self.endings[row]),
            "last_observation": self.last_observations[row],
            "trial_episodes": self.trial_episodes,
            "privileged": {key: value[steps] for key, value in self.privileged.items()},
            "last_privileged": {key: value[row] for key, value in self.last_privileged.items()},
        }

    @cached_property
    def _views(self) -> dict[int, list[PathDict]]:
        paths = self.paths()
        return {task: paths[rows] for task, rows in enumerate(self.task_rows)}

    def __getitem__(self, task: int) -> list[PathDict]:
        return self._views[task]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.rows_per_task)

    @staticmethod
    def of(paths: Mapping[int, Sequence[PathDict]] | Sequence[PathDict]) -> "Episodes":
        """Packs `{task: [path dict]}`, or one task's list of path dicts."""
        # Once a user has seen the dicts they may have been edited, so they are what counts.
        if isinstance(paths, Episodes) and "_views" not in vars(paths):
            return paths
        tasks = list(paths.values()) if isinstance(paths, Mapping) else [paths]
        if not tasks or not all(len(task) for task in tasks):
            raise UserError("every task needs at least one path")
        rows = [_completed(path) for task in tasks for path in task]
        lengths = [len(row["rewards"]) for row in rows]

        def joined(key: str) -> np.ndarray:
            return np.concatenate([row[key] for row in rows])

        return Episodes(
            observations=joined("observations"),
            actions=joined("actions"),
            rewards=joined("rewards").astype(np.float64),
            env_rewards=joined("env_rewards").astype(np.float64),
            times=joined("times"),
            agent_infos=concatenate([row["agent_infos"] for row in rows], lengths),
            env_infos=concatenate([row["env_infos"] for row in rows], lengths),
            lengths=np.array(lengths),
            endings=np.array([row["ending"] for row in rows]),
            last_observations=np.array([row["last_observation"] for row in rows]),
            rows_per_task=np.array([len(task) for task in tasks]),
            trial_episodes=rows[0].get("trial_episodes", 1),
            privileged=concatenate([row.get("privileged", {}) for row in rows], lengths),
            last_privileged={
                key: np.array([row["last_privileged"][key] for row in rows])
                for key in rows[0].get("last_privileged", {})
            },
        )


def path_times(path: PathDict) -> np.ndarray:
    return path.get("start_time", 0) + np.arange(len(path["observations"]))


def _completed(path: PathDict) -> PathDict:
    """A user's path with the optional keys filled in. With no `ending`, it ended for good."""
    sizes = {key: len(path.get(key, ())) for key in ("observations", "actions", "rewards")}
    if len(set(sizes.values())) > 1 or not sizes["rewards"]:
        raise UserError(f"a path needs equally many observations, actions and rewards: {sizes}")
    defaults = {
        "env_rewards": path["rewards"],
        "agent_infos": {},
        "env_infos": {},
        "ending": Ending.TERMINATED,
        "last_observation": path["observations"][-1],
    }
    return defaults | path | {"times": path_times(path)}


SUCCESS_KEYS = "success", "is_success"  # Meta-World's name, and Gymnasium-Robotics'
SUM = "_sum"  # ends the name of a figure that is summed over an episode


def step_success(infos: Arrays) -> np.ndarray | None:
    """[steps] of bool, if these infos tell of success. A step that does not say has none."""
    flags = [infos[key] for key in SUCCESS_KEYS if key in infos and _is_scalar(infos[key])]
    return flags[0].ravel() > 0 if flags else None


def info_metrics(episodes: Episodes) -> Arrays:
    """[rows] for each: `success` at any step, sums of reward terms, and other numbers' means."""
    metrics = {}
    if (success := step_success(episodes.env_infos)) is not None:
        metrics["success"] = (episodes.row_sums(success.astype(int)) > 0).astype(float)
    for key, values in episodes.env_infos.items():
        if key not in SUCCESS_KEYS and _is_scalar(values):
            given = ~np.isnan(numbers := values.ravel().astype(float))
            totals = episodes.row_sums(np.where(given, numbers, 0))
            if "reward" in str(key).split("_"):  # such as Gymnasium's `reward_ctrl`
                metrics[f"{key}{SUM}"] = totals
            else:
                with np.errstate(invalid="ignore"):  # over the steps that give it
                    metrics[str(key)] = totals / episodes.row_sums(given.astype(int))
    return metrics


def _is_scalar(values: np.ndarray) -> bool:
    return values.size == len(values)

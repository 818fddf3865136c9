"""The one step loop: an actor and a batch of envs go in, and episodes come out."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meta_rl.data.env_facts import Env, space_sizes
from meta_rl.data.episodes import Arrays, Ending, Episodes, concatenate
from meta_rl.data.tasks import in_force
from meta_rl.nets.actor import Actor, TimeStep
from meta_rl.rollout import divergence
from meta_rl.sim.protocol import EnvBatch
from meta_rl.sim.wrappers import env_actions
from meta_rl.util.errors import TrainingDiverged

EXEC_TIMES = "PolicyExecTime", "EnvExecTime"


class Collector:
    """One batch in the making: the steps so far, and where each slot's episode stands.

    Each task has a generator in `rngs` and `slots` slots, each of which takes up to `steps` steps.
    A schedule says which slots to reset and to step, and on which copies of the env.
    `lowest_reward` is asked only if an episode diverges. `timelines` gives those of some tasks, for
    a method that learns from their numbers. Only in `training` is anything privileged kept.
    """

    def __init__(
        self,
        env: Env,
        envs: EnvBatch,
        actor: Actor,
        rngs: list[np.random.Generator],
        slots: int,
        steps: int,
        max_path_length: int,
        deterministic: bool,
        lowest_reward: Callable[[], float],
        timelines: Callable[[Sequence[Any]], np.ndarray] | None = None,
        training: bool = False,
    ) -> None:
        self.lowest_reward, self.timelines, self.training = lowest_reward, timelines, training
        self.env, self.envs, self.actor, self.rngs = env, envs, actor, rngs
        self.grid, self.size = (len(rngs), slots), len(rngs) * slots
        self.max_steps, self.max_path_length = steps, max_path_length
        self.env_noise = np.concatenate(  # [slots, time, noise]
            [envs.draw_noise(rng, slots * steps).reshape(slots, steps, -1) for rng in rngs]
        )
        self.noise = np.stack([actor.draw_noise(rng, slots, steps) for rng in rngs])
        if deterministic:
            self.noise[:] = 0
        self.state: Any = None  # the actor's
        self.shape, dtype = actor.observation_form(env.observation_space)
        self.observations = np.zeros((self.size, space_sizes(env)[0]), dtype)
        self.actions: np.ndarray | None = None
        self.rewards, self.endings = np.zeros(self.size), np.zeros(self.size, int)
        self.times = np.zeros(self.size, int)  # since each slot's episode began
        self.earned = np.zeros(self.size)  # likewise
        self.numbers = np.zeros(self.size, int)  # of each slot's episode, within its trial
        self.begins = np.ones(self.size, bool)  # whether its next step is the first of a trial
        self.labels: np.ndarray | None = None  # the timeline of each slot's task
        self.carried: Arrays = {}  # what the actor knew when the batch began
        self.seconds = dict.fromkeys(EXEC_TIMES, 0.0)
        self.steps: list[Arrays] = []
        self.agent_infos: list[Arrays] = []
        self.env_infos: list[Arrays] = []
        self.last_observations: list[np.ndarray] = []
        self.privileged: list[Arrays] = []
        self.last_privileged: list[Arrays] = []

    def draw_starts(self, each: int) -> np.ndarray:
        """[slots, each, ...]: what `reset` needs for that many episodes in every slot."""
        starts = np.concatenate([self.envs.draw_starts(r, self.grid[1] * each) for r in self.rngs])
        return starts.reshape(self.size, each, *starts.shape[1:])

    def begin_trials(self) -> None:
        """The actor forgets all that this batch has shown it."""
        self.state, self.actions = self.actor.begin(*self.grid), None
        self.begins[:] = True

    def forget(self, slots: np.ndarray) -> None:
        """Those slots begin new trials, while the others go on."""
        self.numbers[slots], self.begins[slots] = 0, True
        if self.actor.state_size:
            begins = self.begins.reshape(*self.grid, 1)
            self.state = np.where(begins, self.actor.begin(*self.grid), self.state)

    def label(self, slots: np.ndarray, tasks: Sequence[Any]) -> None:
        """Notes the task that each of those slots now has."""
        if self.timelines:
            found = self.timelines(tasks)
            self.labels = (
                np.zeros((self.size, *found.shape[1:])) if self.labels is None else self.labels
            )
            self.labels[slots] = found

    def open_episodes(self) -> Arrays:
        """Where each slot stands, and what the actor remembers there. Each is [slots, ...]."""
        found = {"observations": self.observations, "times": self.times, "earned": self.earned}
        found |= {} if self.labels is None else {"labels": self.labels}
        if self.actor.state_size and self.actions is not None:
            found |= {"numbers": self.numbers, "begins": self.begins}
            found |= {"rewards": self.rewards, "endings": self.endings}
            found |= {"states": self.state.reshape(self.size, -1)}
            found |= {"actions": self.actions.reshape(self.size, *self.actions.shape[2:])}
        return found

    def take_up(self, carry: Arrays) -> None:
        """Goes on from what `open_episodes` gave."""
        self.observations[:], self.times[:] = carry["observations"], carry["times"]
        self.earned[:] = carry["earned"]
        self.labels = carry["labels"].copy() if "labels" in carry else None
        if self.actor.state_size:
            self.numbers[:], self.begins[:] = carry["numbers"], carry["begins"]
            self.rewards[:], self.endings[:] = carry["rewards"], carry["endings"]
            self.state = carry["states"].reshape(*self.grid, -1).copy()
            self.actions = carry["actions"].reshape(*self.grid, *carry["actions"].shape[1:])
            self.carried = {
                name: carry[name] for name in ("states", "actions", "rewards", "endings")
            }

    def _privileged(self, slots: np.ndarray, sims: np.ndarray) -> Arrays:
        """[n, size] for each kind that there is, as those slots stand."""
        found = {}
        if self.training and (state := self.envs.privileged(sims)).shape[1]:
            found["state"] = state
        if self.labels is not None:
            found["task"] = in_force(self.labels[slots], self.times[slots])
        return found

    def reset(self, slots: np.ndarray, sims: np.ndarray, starts: np.ndarray) -> None:
        self.observations[slots] = self.envs.reset(sims, starts)
        self.times[slots] = self.earned[slots] = 0

    def _act(self, t: int, slots: np.ndarray, privileged: Arrays) -> tuple[np.ndarray, Arrays]:
        """For every slot, live or not, so that no result depends on which others are."""
        outcome = self.rewards.reshape(self.grid), self.endings.reshape(self.grid)
        told = {name: np.zeros((*self.grid, each.shape[1])) for name, each in privileged.items()}
        for name, table in told.items():
            table.reshape(self.size, -1)[slots] = privileged[name]
        observations, begins = (
            self.observations.reshape(*self.grid, -1),
            self.begins.reshape(self.grid),
        )
        seen = TimeStep(observations, self.actions, *outcome, begins, told)
        self.actions, infos, self.state = self.actor.act(self.state, seen, self.noise[:, :, t])
        flat = {key: value.reshape(self.size, *value.shape[2:]) for key, value in infos.items()}
        return self.actions.reshape(self.size, *self.actions.shape[2:]), flat

    def step(self, t: int, slots: np.ndarray, sims: np.ndarray) -> np.ndarray:
        """The batch's step t for `slots`, which run on `sims`. Returns whose episodes ended."""
        began = time.perf_counter()
        self.privileged.append(self._privileged(slots, sims))
        actions, agent_infos = self._act(t, slots, self.privileged[-1])
        actions = actions[slots]
        if not np.isfinite(actions).all():
            raise TrainingDiverged("an action")
        acted, commands = time.perf_counter(), env_actions(self.env, actions)
        step = self.envs.step(sims, commands, self.env_noise[slots, t])
        self.seconds["PolicyExecTime"] += acted - began
        self.seconds["EnvExecTime"] += time.perf_counter() - acted

        times, endings, rewards = self.times[slots], step.endings, step.rewards
        if (diverged := endings == Ending.DIVERGED).any():
            so_far = self.earned[slots], times, self.max_path_length, self.lowest_reward()
            rewards = np.where(diverged, divergence.last_rewards(*so_far), rewards)
        endings[(endings == 0) & (times + 1 == self.max_path_length)] = Ending.TIME_LIMIT
        ended = endings != 0
        if t + 1 == self.max_steps:
            endings[~ended] = Ending.CUT
        self.steps.append(
            {
                "slots": slots,
                "times": times,
                "observations": self.observations[slots],
                "actions": actions,
                "rewards": rewards,
                "endings": endings,
                "numbers": self.numbers[slots],
                "begins": self.begins[slots],
            }
        )
        self.agent_infos.append({key: value[slots] for key, value in agent_infos.items()})
        self.env_infos.append(step.infos)
        self.observations[slots], self.times[slots] = step.observations, times + 1
        self.rewards[slots], self.endings[slots] = rewards, endings * ended  # a cut is none
        self.earned[slots] += rewards
        self.begins[slots] = False
        if len(last := np.flatnonzero(endings)):
            self.last_observations.append(self.observations[slots[last]])
            self.last_privileged.append(self._privileged(slots[last], sims[last]))
        return ended

    def episodes(self, reward_scale: float, trial_episodes: int, whole: bool) -> Episodes:
        """The steps, reordered from time by slot to slot by time. `whole` is said of the trials."""
        sizes = [len(step["slots"]) for step in self.steps]
        slots, endings = (np.concatenate([s[k] for s in self.steps]) for k in ("slots", "endings"))
        order = np.argsort(slots, kind="stable")
        steps, agent_infos, env_infos, privileged = (
            {key: value[order] for key, value in concatenate(parts, sizes).items()}
            for parts in (self.steps, self.agent_infos, self.env_infos, self.privileged)
        )
        lasts = np.flatnonzero(steps["endings"])
        row_order = slots[endings != Ending.NONE].argsort(kind="stable")
        return Episodes(
            observations=steps["observations"].reshape(-1, *self.shape),
            actions=steps["actions"],
            rewards=steps["rewards"] * reward_scale,
            env_rewards=steps["rewards"],
            times=steps["times"],
            agent_infos=agent_infos,
            env_infos=env_infos,
            lengths=np.diff(lasts, prepend=-1),
            endings=steps["endings"][lasts],
            last_observations=np.concatenate(self.last_observations)[row_order].reshape(
                -1, *self.shape
            ),
            rows_per_task=np.bincount(steps["slots"][lasts] // self.grid[1]),
            trial_episodes=trial_episodes,
            privileged=privileged,
            last_privileged={
                name: np.concatenate([each[name] for each in self.last_privileged])[row_order]
                for name in privileged
            },
            before={} if whole or not self.actor.state_size else self._before(steps, lasts),
        )

    def _before(self, steps: Arrays, lasts: np.ndarray) -> Arrays:
        """See `Episodes.before`."""
        firsts = np.append(0, lasts[:-1] + 1)
        slots, begins = steps["slots"][firsts], steps["begins"][firsts]
        resumes = (np.diff(slots, prepend=-1) > 0) & ~begins
        found = {"numbers": steps["numbers"][firsts], "begins": begins, "resumes": resumes}
        return found | {name: values[slots[resumes]] for name, values in self.carried.items()}

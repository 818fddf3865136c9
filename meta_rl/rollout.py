"""The step loop's bookkeeping."""

import time
from typing import Any

import numpy as np

from meta_rl.core.episodes import Arrays, Ending, Episodes, concatenate
from meta_rl.core.errors import TrainingDiverged
from meta_rl.policies import Policy
from meta_rl.sim.wrappers import NormalizedEnv, env_actions


class Rollout:
    """One batch in the making: the steps so far, and where each slot's episode stands."""

    def __init__(self, sampler: Any, rngs: list[np.random.Generator]) -> None:
        self.sampler, self.envs, self.policy = sampler, sampler.envs, sampler.policy
        self.grid = (sampler.num_tasks, sampler.rollouts_per_meta_task)
        self.own_policy = type(self.policy).get_actions is Policy.get_actions
        shape = (sampler.rollouts_per_meta_task, sampler.steps_per_slot)
        self.env_noise = np.concatenate(  # [slots, time, noise]
            [self.envs.draw_noise(rng, shape[0] * shape[1]).reshape(*shape, -1) for rng in rngs]
        )
        if self.own_policy:
            draw, size = self.policy.family.draw_noise, (*shape, self.policy.action_dim)
            self.noise = np.concatenate([draw(rng, size) for rng in rngs])  # [slots, time, action]
            if sampler.deterministic:
                self.noise[:] = 0
        self.dtype = self.policy.params.numpy().dtype if self.own_policy else np.dtype(float)
        self.observations = np.zeros((len(self.env_noise), sampler.obs_dim), self.dtype)
        self.times = np.zeros(len(self.env_noise), int)  # since each slot's episode began
        self.seconds = {"PolicyExecTime": 0.0, "EnvExecTime": 0.0}
        self.steps: list[Arrays] = []
        self.agent_infos: list[Arrays] = []
        self.env_infos: list[Arrays] = []
        self.last_observations: list[np.ndarray] = []

    def reset(self, slots: np.ndarray, sims: np.ndarray, starts: np.ndarray) -> None:
        self.observations[slots] = self.envs.reset(sims, starts)
        self.times[slots] = 0

    def _act(self, t: int) -> tuple[np.ndarray, Arrays]:
        """For every slot, live or not, so that no result depends on which others are."""
        slots, observations = len(self.observations), self.observations.reshape(*self.grid, -1)
        if self.own_policy:
            actions, infos = self.policy.act(observations, self.noise[:, t].reshape(*self.grid, -1))
            flat = {key: value.reshape(slots, -1) for key, value in infos.items()}
            return actions.reshape(slots, *actions.shape[2:]), flat
        actions, nested = self.policy.get_actions(list(observations.copy()))
        each = [info for task in nested or () for info in task]
        flat = {key: np.array([info[key] for info in each]) for key in (each[0] if each else ())}
        return np.concatenate(actions), flat

    def step(self, t: int, slots: np.ndarray, sims: np.ndarray) -> np.ndarray:
        """The batch's step t for `slots`, which run on `sims`. Returns whose episodes ended."""
        began = time.perf_counter()
        actions, agent_infos = self._act(t)
        actions = actions[slots]
        if not np.isfinite(actions).all():
            raise TrainingDiverged("an action")
        acted, commands = time.perf_counter(), env_actions(self.sampler.env, actions)
        step = self.envs.step(sims, commands, self.env_noise[slots, t])
        self.seconds["PolicyExecTime"] += acted - began
        self.seconds["EnvExecTime"] += time.perf_counter() - acted

        times, endings = self.times[slots], step.endings
        endings[(endings == 0) & (times + 1 == self.sampler.max_path_length)] = Ending.TIME_LIMIT
        ended = endings != 0
        if t + 1 == self.sampler.steps_per_slot:
            endings[~ended] = Ending.CUT
        self.steps.append(
            {
                "slots": slots,
                "times": times,
                "observations": self.observations[slots],
                "actions": actions,
                "rewards": step.rewards,
                "endings": endings,
            }
        )
        self.agent_infos.append({key: value[slots] for key, value in agent_infos.items()})
        self.env_infos.append(step.infos)
        self.last_observations.append(step.observations[endings != 0].astype(self.dtype))
        self.observations[slots], self.times[slots] = step.observations, times + 1
        return ended

    def episodes(self) -> Episodes:
        """The steps, reordered from time by slot to slot by time."""
        sizes = [len(step["slots"]) for step in self.steps]
        slots, endings = (np.concatenate([s[k] for s in self.steps]) for k in ("slots", "endings"))
        order = np.argsort(slots, kind="stable")
        steps, agent_infos, env_infos = (
            {key: value[order] for key, value in concatenate(parts, sizes).items()}
            for parts in (self.steps, self.agent_infos, self.env_infos)
        )
        lasts = np.flatnonzero(steps["endings"])
        row_order = slots[endings != Ending.NONE].argsort(kind="stable")
        env, normalizer = self.sampler.env, getattr(self.policy, "reward_normalizer", None)
        scale = env.scale_reward if isinstance(env, NormalizedEnv) else 1.0
        return Episodes(
            observations=steps["observations"],
            actions=steps["actions"],
            rewards=steps["rewards"] * (scale / normalizer.std if normalizer else scale),
            env_rewards=steps["rewards"],
            times=steps["times"],
            agent_infos=agent_infos,
            env_infos=env_infos,
            lengths=np.diff(lasts, prepend=-1),
            endings=steps["endings"][lasts],
            last_observations=np.concatenate(self.last_observations)[row_order],
            rows_per_task=np.bincount(steps["slots"][lasts] // self.grid[1]),
        )

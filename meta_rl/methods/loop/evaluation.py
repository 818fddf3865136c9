"""Real episodes. Episode i of a set starts alike, and meets the same noise, whoever acts."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meta_rl.data.env_facts import Env
from meta_rl.data.episodes import Ending
from meta_rl.data.spaces import action_values
from meta_rl.rollout import divergence
from meta_rl.rollout.workers.pool import Workers, in_shares
from meta_rl.rollout.workers.shards import Shard
from meta_rl.sim.batches import make_batch
from meta_rl.sim.protocol import draw_tasks
from meta_rl.util.errors import TrainingDiverged
from meta_rl.util.runtime import Runtime, get_threads
from meta_rl.util.seeding import stream

Controller = Callable[[np.ndarray], np.ndarray]  # an observation -> its action


def workers_for_episodes() -> Workers:
    """A pool with a shard for each core."""
    return Workers([Shard(None, rank=rank) for rank in range(get_threads())], Runtime())


def play(
    workers: Workers,
    env: Env,
    start: Callable[[np.random.Generator], Controller],
    key: tuple[int, str],
    episodes: Sequence[int],
    max_path_length: int,
) -> list[float]:
    """The return of each episode, under a controller of its own from `start`."""
    games = [(episode, start(stream(*key, episode, "controller"))) for episode in episodes]
    shares = [games[own.start : own.stop] for own in in_shares(len(games), len(workers.shards))]
    played = workers.scatter(_returns, shares, env, key, max_path_length)
    return [total for share in played for total in share]


def _returns(shard: Shard, games: list[tuple[int, Controller]], *rest: Any) -> list[float]:
    return [_return(*game, *rest) for game in games]


def _return(
    episode: int, controller: Controller, env: Env, key: tuple[int, str], horizon: int
) -> float:
    rng, only, total = stream(*key, episode), np.zeros(1, int), 0.0
    with contextlib.closing(make_batch(env, 1, 1, parallel=False)) as envs:
        envs.set_tasks(draw_tasks(env, 1, stream(*key, episode, "task")))
        (observation,) = envs.reset(only, envs.draw_starts(rng, 1))
        for t, noise in enumerate(envs.draw_noise(rng, horizon)):
            action = controller(observation.astype(float)).astype(float).reshape(1, -1)
            if not np.isfinite(action).all():
                raise TrainingDiverged("an action")
            (observation,), (reward,), (ending,), _ = envs.step(
                only, action_values(env.action_space, action), noise[None]
            )
            if ending == Ending.DIVERGED:
                lowest = divergence.lowest_reward(env, horizon, False)
                (reward,) = divergence.last_rewards(
                    np.array([total]), np.array([t]), horizon, lowest
                )
            total += float(reward)
            if ending:
                break
    return total

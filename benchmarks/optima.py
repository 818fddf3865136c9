"""The most that any policy can earn on the bandit and the gridworld.

python benchmarks/optima.py [RUN ...]   # and what those runs earn in whole trials
"""

import contextlib
import functools
import sys

import numpy as np

from meta_rl import Run
from meta_rl.envs import GridworldEnv
from meta_rl.envs.exploring import MOVES
from meta_rl.util.digits import shown
from meta_rl.util.stats import t_interval


def bandit(arms, pulls):
    """By recursion over the counts of wins and losses, for means that are uniform in 0 to 1."""

    @functools.cache
    def value(counts, left):
        def pull(i):
            (wins, losses), others = counts[i], counts[:i] + counts[i + 1 :]
            won, lost = (
                value(tuple(sorted([*others, arm])), left - 1)
                for arm in ((wins + 1, losses), (wins, losses + 1))
            )
            chance = (wins + 1) / (wins + losses + 2)
            return chance * (1 + won) + (1 - chance) * lost

        return max(map(pull, range(arms))) if left else 0

    return value(((0, 0),) * arms, pulls)


def grid_bound(env, episodes):
    """No policy earns more, since a first episode reaches its k-th possible goal at step k + 1 at
    the earliest, and no later one beats walking straight there."""

    def earned(arrival):
        return np.maximum(env.horizon + 1 - arrival, 0) * 1.1 - 0.1 * env.horizon

    first = earned(np.arange(len(env.goals)) + 2).mean()
    return first + (episodes - 1) * earned(env.goals.sum(1)).mean()


# The first episode tries 14 possible goals. The other 7 lie on one shortest path, along two edges.
SEARCHES = [2, 2, 2, 2, 1, 4, 4, 1, 2, 2, 1, 4, 4, 4, 3], [1, 1, 1, 1, 2, 2, 2, 2]


def grid_plan(env, episodes):
    """What that search earns in the env. It stays on the goal, and later walks straight to it."""
    total = 0
    for goal in env.goals:
        env.set_task(goal)
        found = None
        for episode in range(episodes):
            place, _ = env.reset()
            for t in range(env.horizon):
                if found is None:
                    action = SEARCHES[episode][t]
                else:
                    action = np.abs(place + MOVES - found).sum(1).argmin()
                place, reward, *_ = env.step(action)
                total, found = total + reward, place if reward > 0 else found
    return total / len(env.goals)


def trial_returns(folder, tasks=20_000, at_once=2_000):
    """One trial on each of many test tasks. Without the control, it is far quicker than a test."""
    trainer, returns = Run.open(folder).trained, []
    with contextlib.closing(trainer.sampler.for_purpose("test", at_once)) as sampler:
        sampler.trial_episodes = trainer.sampler.trial_episodes
        for _ in range(tasks // at_once):
            sampler.update_tasks()
            trials = sampler.obtain_samples().trials()
            returns.append(trials.row_sums(trials.env_rewards))
    return np.concatenate(returns)


if __name__ == "__main__":
    print(f"Bandit, 5 arms and 10 pulls: {bandit(5, 10):.5f}")
    bound, earned = grid_bound(GridworldEnv(), 4), grid_plan(GridworldEnv(), 4)
    print(f"Gridworld, 4 episodes: at most {bound:.4f}, and a plan earns {earned:.4f}")
    for folder in sys.argv[1:]:
        returns = trial_returns(folder)
        print(f"{folder}: {shown(returns.mean(), 3, t_interval(returns))}")

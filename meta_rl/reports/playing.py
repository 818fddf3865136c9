"""A run's agent on one copy of its env, for a video or the viewer."""

from collections.abc import Iterator
from typing import Any

from meta_rl.data.env_facts import Env, has_tasks
from meta_rl.data.episodes import Ending
from meta_rl.scripting.agent import Agent
from meta_rl.sim.batches import inner_env, layers
from meta_rl.sim.history import past_size
from meta_rl.sim.looped.looping import OneCopy


class Player:
    """`body` is a fresh copy of the agent's env. It gets the same transforms."""

    def __init__(self, agent: Agent, body: Env) -> None:
        self.agent, self.env, self.past = agent, inner_env(body), past_size(agent.env)
        for wrapper in layers(agent.env)[0]:
            self.env = wrapper.around(self.env)
        self.reward = 0.0

    def set_task(self, task: Any) -> None:
        """The agent forgets the last one."""
        if has_tasks(self.env):
            self.env.get_wrapper_attr("set_task")(task)
        self.agent.reset()

    def episode(
        self, seed: int, horizon: int, follows: bool = False
    ) -> Iterator[tuple[float, bool]]:
        """Yields the return so far, and whether it is over: at the start, and after each step.

        `follows` says that the agent has just ended an episode of the same trial.
        """
        one, total = OneCopy(self.env), 0.0
        observation = one.reset(seed)
        yield total, False
        for t in range(horizon):
            present = observation[self.past :] if self.past else observation
            observation, reward, ending, _ = one.step(
                self.agent(present, self.reward, done=follows and not t)
            )
            if ending == Ending.DIVERGED:  # the body is no longer where the episode left it
                return
            self.reward = float(reward)
            total += self.reward
            yield total, bool(ending) or t + 1 == horizon
            if ending:
                return

"""A trained policy as a function from an env's observations to its actions."""

from typing import Any

from meta_rl.data.env_facts import Env, played_space
from meta_rl.data.spaces import flatten, own_actions
from meta_rl.policies.policy import Policy
from meta_rl.sim.wrappers import env_actions


class Agent:
    """Does for one plain Gymnasium env what the sampler does: flatten, act, scale and clip.

    Args:
        policy: The policy that acts.
        env: The env as it was trained on, which gives the spaces and the scale of the actions.
        deterministic: Whether to take the most likely action, or else to draw one.
    """

    def __init__(self, policy: Policy, env: Env, deterministic: bool = True) -> None:
        self.policy, self.env, self.deterministic = policy, env, deterministic

    def __call__(self, observation: Any) -> Any:
        policy, flat = self.policy, flatten(self.env.observation_space, observation)
        noise = policy.draw_noise(policy.rng, 1, 1)
        actions, _ = policy.act(flat[None, None], noise * (not self.deterministic))
        return own_actions(played_space(self.env), env_actions(self.env, actions[0]))[0]

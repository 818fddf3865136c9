"""What an env says about itself: its name, tasks, spaces and time limit."""

from typing import Any

import gymnasium
from gymnasium import spaces

from meta_rl.support.errors import UserError

Env = gymnasium.Env[Any, Any]
TASK_METHODS = ("sample_tasks", "set_task", "get_task")


def env_name(env: Env) -> str:
    return env.spec.id if env.spec else type(env.unwrapped).__name__


def has_tasks(env: Env) -> bool:
    return all(
        env.has_wrapper_attr(name) and callable(env.get_wrapper_attr(name)) for name in TASK_METHODS
    )


def space_sizes(env: Env) -> tuple[int, int]:
    """The length of a flattened observation, and of an action or the number of actions."""
    if not isinstance(env, gymnasium.Env):
        raise UserError(f"{type(env).__name__} must be a subclass of gymnasium.Env")
    name = env_name(env)
    observations = getattr(env, "observation_space", None)
    actions = getattr(env, "action_space", None)
    if not isinstance(observations, spaces.Space) or not observations.is_np_flattenable:
        raise UserError(
            f"{name} has the observation space {observations}; "
            "use a Gymnasium Box or Discrete, or a Dict or Tuple of them"
        )
    if not isinstance(actions, spaces.Box | spaces.Discrete):
        raise UserError(f"{name} has the action space {actions}; use a Gymnasium Box or Discrete")
    return spaces.flatdim(observations), spaces.flatdim(actions)


def is_discrete(env: Env) -> bool:
    return isinstance(env.action_space, spaces.Discrete)


def default_horizon(env: Env) -> int:
    """The env's time limit, or the horizon that its family suggests."""
    if limit := env.spec and env.spec.max_episode_steps:
        return limit
    if env.has_wrapper_attr("horizon"):
        return env.get_wrapper_attr("horizon")
    if has_tasks(env):
        raise UserError(f"{env_name(env)} has no time limit: set max_path_length")
    return 1000


def played_space(env: Env) -> spaces.Space[Any]:
    """The actions that are carried out, which under `normalize` are not the policy's."""
    return getattr(env, "played_space", env.action_space)

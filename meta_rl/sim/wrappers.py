"""`normalize`: the scale of the actions, and the switches of the policy's normalisers."""

from typing import Annotated, Any

import numpy as np
from gymnasium.spaces import Box

from meta_rl.data.env_facts import Env, Rescaling, space_sizes
from meta_rl.data.spaces import action_values, bounds, picture_shape
from meta_rl.util.checks import Fraction, Positive, Real, checked
from meta_rl.util.keys import Only, Role, Values, without
from meta_rl.util.portable import Portable


def _not_bytes(values: Values, env: Env) -> bool:
    """A network reads pictures of uint8 as they are."""
    space = env.observation_space
    return not (values.get("network") and picture_shape(space) and space.dtype == np.uint8)


UNLESS_BYTES = Only(_not_bytes)


class NormalizedEnv(Portable, Rescaling):
    """Maps actions in ±normalization_scale onto the env's bounds, and clips them there.

    The statistics of `normalize_obs` and `normalize_reward` are kept by the policy, so that every
    copy of the env shares them and they are saved with the weights.

    Args:
        env: The env to wrap.
        scale_reward: Multiplies the rewards. Logged returns are always the env's own.
        normalize_obs: Whether to standardise observations by their running mean and spread.
        normalize_reward: Whether to divide rewards by their running spread.
        obs_alpha: The share of the observations' old statistics that each iteration forgets.
        reward_alpha: The share of the rewards' old statistics that each iteration forgets.
        normalization_scale: The policy's output that means full action. None only clips.
    """

    @checked
    def __init__(
        self,
        env: Any,
        scale_reward: Annotated[Real, Role.ADAPT] = 1.0,
        normalize_obs: Annotated[bool, Role.START, UNLESS_BYTES] = False,
        normalize_reward: Annotated[bool, Role.START] = False,
        obs_alpha: Annotated[Fraction, Role.START, UNLESS_BYTES, without("normalize_obs")] = 1e-3,
        reward_alpha: Annotated[Fraction, Role.START, without("normalize_reward")] = 1e-3,
        normalization_scale: Annotated[Positive | None, Role.PLAY] = 10.0,
    ) -> None:
        space_sizes(env)
        super().__init__(env)
        self.scale_reward = scale_reward
        self.normalize_obs, self.obs_alpha = normalize_obs, obs_alpha
        self.normalize_reward, self.reward_alpha = normalize_reward, reward_alpha
        self.normalization_scale = normalization_scale
        space = env.action_space
        if isinstance(space, Box):
            self._low, self._high = bounds(space)
            self._centre, self._gain = np.zeros(space.low.size), np.ones(space.low.size)
            if normalization_scale:
                bounded = np.isfinite(self._high - self._low)  # the others pass unscaled
                low, high = self._low[bounded], self._high[bounded]
                self._centre[bounded] = (high + low) / 2
                self._gain[bounded] = (high - low) / (2 * normalization_scale)
                limit = np.where(bounded, normalization_scale, np.inf).astype(np.float32)
                self.action_space = Box(-limit.reshape(space.shape), limit.reshape(space.shape))

    def env_actions(self, actions: np.ndarray) -> np.ndarray:
        """The policy's flat actions [..., action] as the wrapped env takes them."""
        if isinstance(self.action_space, Box):
            actions = np.minimum(
                np.maximum(self._centre + self._gain * actions, self._low), self._high
            )
        return action_values(self.env.action_space, actions)

    def policy_actions(self, values: np.ndarray) -> np.ndarray:
        """The reverse of that scaling, for a Box. An action that cannot vary gives 0."""
        return (values - self._centre) / np.where(self._gain == 0, 1, self._gain)

    @property
    def scaling(self) -> tuple[np.ndarray, ...]:
        """For a Box: the centre, the gain, and the two bounds, each [action]."""
        return self._centre, self._gain, self._low, self._high

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if isinstance(space := self.env.action_space, Box):
            action = self.env_actions(np.ravel(action)).reshape(space.shape)
            action = action if space.dtype.kind == "f" else action.astype(space.dtype)
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, float(reward) * self.scale_reward, terminated, truncated, info

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Gymnasium's own would take what `__getattr__` passes on for an attribute of ours."""
        ours = name in vars(self) or hasattr(type(self), name)
        if not ours and self.env.set_wrapper_attr(name, value, force=False):
            return True
        return super().set_wrapper_attr(name, value, force=force)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return self.env.get_wrapper_attr(name)


normalize = NormalizedEnv


def env_actions(env: Any, actions: np.ndarray) -> np.ndarray:
    """A policy's actions [n, action] or [n], as the env under `normalize` (if any) takes them."""
    if isinstance(env, NormalizedEnv):
        return env.env_actions(actions)
    return action_values(env.action_space, actions)

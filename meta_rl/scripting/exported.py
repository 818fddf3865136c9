"""A policy, its normalisers, its action scale and its memory as one torch module."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn.functional import pad

from meta_rl.data.env_facts import Env, played_space
from meta_rl.data.spaces import Space, action_values, choices, part_items
from meta_rl.nets.actor import Actor, Remembering
from meta_rl.nets.distributions import Distribution
from meta_rl.nets.kernels import suits_numpy
from meta_rl.nets.normalizer import Normalizer
from meta_rl.nets.policy import Policy
from meta_rl.nets.stateful import Seen
from meta_rl.sim.history import history_of, present_space
from meta_rl.sim.wrappers import NormalizedEnv
from meta_rl.util.errors import UserError
from meta_rl.util.seeding import stream


class ExportedPolicy(nn.Module):
    """What a deterministic `Agent` does, for a batch and in torch alone.

    Every number that an action depends on is a parameter or a buffer, and so in `state_dict`.
    """

    params: Tensor
    scaling: Tensor  # [4, action]: centre, gain, lowest, highest

    def __init__(self, policy: Policy, env: Env) -> None:
        super().__init__()
        self.policy, self.observed = copy.deepcopy(policy), present_space(env)
        self.played = space = played_space(env)
        params = policy.params if policy.adapted is None else policy.adapted[0]
        self.params = nn.Parameter(params.clone(), requires_grad=False)
        self.normalizer = _Standardise(policy.obs_normalizer, policy.obs_dim).to(params)
        others = set(policy.normalizer_names) - {"obs_normalizer"} if policy.state_size else set()
        self.others = nn.ModuleDict(
            {k: _Standardise(getattr(policy, k)) for k in sorted(others)}
        ).to(params)
        self.fixed = _Fixed(policy.user_module.fixed if policy.user_module else {})
        if options := choices(space):
            first = action_values(space, np.zeros((1, len(options))))[0]
            scaling = np.broadcast_arrays(first, 1, -np.inf, np.inf)
        elif isinstance(env, NormalizedEnv):
            scaling = env.scaling
        else:
            scaling = np.broadcast_arrays(np.zeros(policy.action_dim), 1, -np.inf, np.inf)
        self.register_buffer("scaling", torch.tensor(np.array(scaling)).to(params))
        self.whole = np.dtype(space.dtype).kind != "f"
        self._connect()

    def _connect(self) -> None:
        """Makes the policy that acts, which reads our buffers and so cannot be pickled."""
        acting: Any = copy.deepcopy(self.policy)
        self.acting, acting.obs_normalizer = acting, self.normalizer
        vars(acting).update(self.others.items())
        if acting.user_module:
            acting.user_module.fixed = self.fixed

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "acting"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._connect()

    def forward(self, observation: Any) -> Any:
        return self._carried_out(
            self._chosen(self._plain(_flatten(self.observed, observation, self.params)))
        )

    def _plain(self, flat: Tensor) -> Distribution:
        return self.acting.distribution(self.params[None], flat[None])

    def _chosen(self, found: Distribution) -> Tensor:
        """The likeliest actions as the policy draws them, [n, size]."""
        first = found[0][0]
        if self.acting.discrete:
            return first.argmax(-1).reshape(first.shape[0], -1).to(first.dtype)
        return self.acting.bounded(first)

    def _carried_out(self, chosen: Tensor) -> Tensor:
        centre, gain, low, high = self.scaling
        values = torch.clamp(centre + gain * chosen, low, high)
        values = values.round().long() if self.whole else values
        return values.reshape(chosen.shape[0], *(self.played.shape or ()))


class ExportedMemory(ExportedPolicy):
    """The same for an agent with a memory or a history, which the caller keeps as one state.

    Attributes:
        state_size: The length of a state. Zeros begin a trial.
        reads_reward: Whether it needs the reward.
    """

    first: Tensor  # how a trial begins: the memory, the last action, its reward, ended, and taken
    silence: Tensor  # the noise of the likeliest action

    def __init__(self, policy: Policy, env: Env, actor: Actor, trial_episodes: int | None) -> None:
        super().__init__(policy, env)
        self.reads_reward, self.limit = (
            bool(policy.state_size and policy.sees_reward),
            trial_episodes,
        )
        history, drawn = history_of(env), len(choices(self.played)) or policy.action_dim
        self.history = history and (history.pairs, history.obs_dim, history.action_size)
        # The memory, the last action, the history, and which episode of the trial this is, from 1.
        self.sizes = [policy.state_size, drawn, history.state_size if history else 0, 1]
        self.state_size, first = sum(self.sizes), np.zeros(policy.state_size + drawn + 3)
        if isinstance(actor, Remembering):
            actions, rewards, endings = actor.last
            first = np.hstack(
                [actor.state[0, 0], actions[0, 0], rewards[0, 0], endings[0, 0] > 0, 1]
            )
        self.register_buffer("first", policy.tensor(first))
        self.register_buffer("silence", policy.tensor(0 * policy.draw_noise(stream(0), 1, 1)[0]))

    def forward(  # type: ignore[override]
        self, observation: Any, state: Tensor, done: Tensor, reward: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The action [n, ...], and the next state.

        Args:
            observation: [n, ...]. After an episode has ended, the first of the next.
            state: [n, state_size].
            done: [n] of bool, whether the last action ended an episode.
            reward: [n], what it earned.
        """
        if self.reads_reward and reward is None:
            raise UserError("this policy reads the reward: give it after `done`")
        flat, ended = _flatten(self.observed, observation, self.params), done.reshape(-1, 1) != 0
        memory, actions, pairs, number = state.split(self.sizes, 1)
        following = torch.where(ended, number + 1, number)
        begins = (number == 0) | (following > (self.limit or math.inf))
        kept = [torch.where(begins, 1, following)]
        if self.history:
            count, size, action_size = self.history
            now, taken = flat[:, :size], _flatten(self.played, self._carried_out(actions), flat)
            moved = torch.cat([pairs[:, action_size + size :], taken, now], 1)
            pairs = torch.where(begins | ended, pad(now, (action_size, 0)).repeat(1, count), moved)
            flat, kept = torch.cat([pairs, flat[:, size:]], 1), [pairs, *kept]
        if not self.acting.state_size:
            chosen = self._chosen(self._plain(flat))
            return self._carried_out(chosen), torch.cat([chosen, *kept], 1)
        one = torch.ones_like(number)
        earned = (
            reward.reshape(-1, 1).to(one.dtype)
            if reward is not None and self.reads_reward
            else 0 * one
        )
        last = torch.where(
            begins, self.first, torch.cat([memory, actions, earned, ended * one, one], 1)
        )
        memory, *before = last.split([*self.sizes[:2], 1, 1, 1], 1)
        noise = self.silence.expand(flat.shape[0], *self.silence.shape[1:])
        found, _, memory = self.acting.advance(
            self.params, memory, Seen._make([flat, *before, noise, {}])
        )
        chosen = self._chosen(found)
        return self._carried_out(chosen), torch.cat([memory, chosen, *kept], 1)


class _Standardise(nn.Module):
    """What a `Normalizer` does. Without one, or before its first update, that is nothing."""

    mean: Tensor  # [obs], like the other two
    scale: Tensor
    limit: Tensor

    def __init__(self, normalizer: Normalizer | None, size: int = 0) -> None:
        super().__init__()
        self.count = normalizer.count if normalizer else 0
        size = size or np.size(normalizer.mean if normalizer else 0)
        parts: dict[str, Any] = {"mean": 0.0, "scale": 1.0, "limit": np.inf}
        if normalizer and normalizer.count:
            limit = normalizer(torch.full((size,), torch.inf)).numpy()
            parts = {"mean": normalizer.mean, "scale": 1 / normalizer.std, "limit": limit}
        for name, values in parts.items():
            self.register_buffer(name, torch.tensor(np.full(size, values)))

    def forward(self, x: Tensor) -> Tensor:
        return torch.clamp((x - self.mean) * self.scale, -self.limit, self.limit)


class _Fixed(nn.Module):
    """The buffers and the frozen parameters of a user's module. A buffer's name has no dot."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = list(tensors)
        for name, value in tensors.items():
            self.register_buffer("_" + name.replace(".", "/"), value.clone())

    def items(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, getattr(self, "_" + name.replace(".", "/"))) for name in self.names)


def _flatten(space: Space, values: Any, like: Tensor) -> Tensor:
    """`flatten_rows`, in operations that can be exported."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return torch.cat([_flatten(part, values[key], like) for key, part in part_items(space)], 1)
    _check(space, values)
    rows = values.reshape(values.shape[0], -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        ranges = enumerate(zip(np.ravel(space.start).tolist(), choices(space), strict=True))
        hot = [
            rows[:, i, None] == torch.arange(s, s + n, device=like.device) for i, (s, n) in ranges
        ]
        rows = torch.cat(hot, 1)
        if suits_numpy(rows) and (rows.sum(1) != len(hot)).any():
            raise UserError(f"an observation lies outside {space}")
    return rows.to(like.dtype)


def _check(space: Space, values: Tensor) -> None:
    shape = space.shape or ()
    given, wanted = ([n for n in sizes if n != 1] for sizes in (values.shape[1:], shape))
    if not values.ndim or given not in (wanted, [math.prod(shape)]):
        batch = ", ".join(map(str, ["n", *shape]))
        raise UserError(
            f"this module takes a batch of observations, [{batch}], and not the shape "
            f"{list(values.shape)}: for one observation, give it observation[None]"
        )
    # While a module is traced, nothing may branch on the values of its input.
    if suits_numpy(values) and not values.isfinite().all():
        raise UserError("an observation holds NaN or infinity")

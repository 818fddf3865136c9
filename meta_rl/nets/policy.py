"""A policy is a network and a distribution, with its normalisers."""

import fnmatch
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from meta_rl.data.episodes import Arrays
from meta_rl.data.spaces import Space
from meta_rl.nets import param_values
from meta_rl.nets.actor import Acted, Actor, Form, TimeStep
from meta_rl.nets.distributions import Distribution, Gaussian
from meta_rl.nets.modules import Functional, ModuleNetwork
from meta_rl.nets.network import Network, unflatten
from meta_rl.nets.normalizer import Normalizer
from meta_rl.util.checks import agreed
from meta_rl.util.errors import UserError
from meta_rl.util.portable import Portable
from meta_rl.util.runtime import on_device
from meta_rl.util.seeding import next_seed, stream


class Policy(Portable, Actor):
    """An actor whose weights are one flat vector, `params`.

    A subclass sets `family`, and writes the `head` that makes such a distribution. One with a state
    also sets `state_size`, and writes `act`.

    Args:
        obs_dim: The length of a flattened observation.
        action_dim: The length of an action, or the number of discrete actions.
        name: A label, which ProMP's scripts give.
        network: The function of flat parameters that `head` calls.
        output_gain: Scales the first weights of the MLP's output layer.
        meta_batch_size: The number of tasks, unless the sampler or the algorithm is told it.
    """

    family: type[Distribution]
    choices: tuple[int, ...] | None = None  # the options of each, if an action is several choices
    context_size = 0  # how many of the last parameters the network gets after each observation
    normalizer_names: tuple[str, ...] = "obs_normalizer", "reward_normalizer"  # which are saved
    sees_reward = True  # or else it adapts without, and only training reads rewards
    # A gradient step gives a copy of the policy with these two.
    adapted: Tensor | None = None  # [tasks, params]
    steps_taken = 0
    _ends_in_context = False
    # The inner step that the weights were trained for, as data, so that a snapshot can be tested.
    inner_rule: dict[str, Any] | None = None

    def __init__(
        self,
        obs_dim: int,
        action_dim: int,
        name: str,
        network: Network,
        output_gain: float,
        meta_batch_size: int | None,
    ) -> None:
        self.obs_dim, self.action_dim, self.name = obs_dim, action_dim, name
        self.meta_batch_size = meta_batch_size
        self.loaded = False
        self.network = network
        self.shapes = dict(network.shapes)
        self.rng = stream(next_seed("policy"))
        self.params = network.initial(self.rng, output_gain)  # [params]
        self.obs_normalizer: Normalizer | None = None
        self.reward_normalizer: Normalizer | None = None
        if isinstance(network, ModuleNetwork) and network.picklable:
            # A copy must not draw the module's constants again.
            self._arguments[1].update(network=network.module, network_args=None)

    def add_parameter(self, name: str, values: ArrayLike) -> None:
        """Appends to `params`, so that a loss of your own can train it.

        Args:
            name: Its name. If the network has that name already, it becomes `policy/name`.
            values: Its first values.
        """
        if self._ends_in_context:
            raise UserError("the context must be the last parameter: set context_size=0")
        values = torch.as_tensor(values).to(self.params.dtype)
        self.shapes[f"policy/{name}" if name in self.shapes else name] = tuple(values.shape)
        self.params = torch.cat([self.params, values.ravel()])

    def add_network(self, name: str, part: Any, output_gain: float = 1.0) -> None:
        """Appends another network's parameters, as `name/…`."""
        for key, values in unflatten(part.initial(self.rng, output_gain), part.shapes).items():
            self.add_parameter(f"{name}/{key}", values)

    def distribution(self, params: Tensor, observations: Tensor) -> Distribution:
        """params [tasks or 1, params], observations [tasks, n, obs] -> actions [tasks, n, ...]"""
        if self.state_size:
            raise UserError(
                "this policy has memory, so one observation does not decide its action: "
                "play it with a sampler, or with the agent that load_policy gives"
            )
        if self.context_size:
            return self.in_context(params, params[:, -self.context_size :], observations)
        return self.head(params, self.normalized(observations))

    def add_context(self, size: int) -> None:
        """It comes last, after every other parameter."""
        if size:
            self.context_size = size
            self.add_parameter("context", torch.zeros(size))
            self._ends_in_context = True

    def in_context(self, params: Tensor, context: Tensor, observations: Tensor) -> Distribution:
        inputs = self.normalized(observations)
        repeated = context.unsqueeze(1).expand(*inputs.shape[:2], -1)
        return self.head(params[:, : -self.context_size], torch.cat([inputs, repeated], -1))

    def head(self, params: Tensor, inputs: Tensor) -> Distribution:
        """The distribution of the actions, whose fields are [tasks, n, ...].

        Args:
            params: The flat parameters, [tasks or 1, params].
            inputs: The normalised observations, [tasks, n, obs].
        """
        raise NotImplementedError

    def bounded(self, drawn: Tensor) -> Tensor:
        """The action, from what the distribution gave. Most policies leave it to be clipped."""
        return drawn

    @property
    def discrete(self) -> bool:
        return self.family is not Gaussian

    def task_count(self, owner: str, stated: int | None) -> int | None:
        """The meta_batch_size of the policy and `owner`. Loaded weights suit any number."""
        own = None if self.loaded and stated else self.meta_batch_size
        self.meta_batch_size = agreed("meta_batch_size", **{owner: stated}, policy=own)
        return self.meta_batch_size

    def normalized(self, observations: Tensor) -> Tensor:
        """What `normalize_obs` makes of them, if it is on.

        Args:
            observations: [..., obs].
        """
        return self.obs_normalizer(observations) if self.obs_normalizer else observations

    def normalizers(self) -> dict[str, Normalizer]:
        """Those that are on, by the field of Episodes that each learns from."""
        both = {"observations": self.obs_normalizer, "env_rewards": self.reward_normalizer}
        return {field: normalizer for field, normalizer in both.items() if normalizer}

    def tensor(self, values: ArrayLike) -> Tensor:
        """A copy with the dtype of `params`.

        Args:
            values: Any array.
        """
        if self.params.dtype == torch.float32:  # NumPy converts a few numbers much sooner
            return torch.from_numpy(np.array(values, np.float32))
        return torch.from_numpy(np.array(values)).to(self.params.dtype)

    def copy(self, **changed: Any) -> Self:
        """A policy that shares everything else with this one.

        Args:
            changed: New attributes, such as `adapted`: weights for each task, [tasks, params].
        """
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changed)
        return other

    # Acting

    @property
    def picture(self) -> tuple[int, ...] | None:
        """The shape in which a module gets observations, unless they are flat."""
        shape = self.network.input_shape if isinstance(self.network, ModuleNetwork) else ()
        return shape if len(shape) > 1 else None

    def reads_bytes(self, space: Space) -> bool:
        return bool(self.picture) and space.dtype == np.uint8

    def observation_form(self, space: Space) -> Form:
        dtype = np.dtype(np.uint8) if self.reads_bytes(space) else self.params.numpy().dtype
        return self.picture or (self.obs_dim,), dtype

    def flat(self, observations: ArrayLike) -> np.ndarray:
        """[..., *picture] or [..., obs] -> [..., obs]"""
        batch, axes = np.asarray(observations), len(self.picture or ())
        shaped = axes and batch.shape[-axes:] == self.picture
        return batch.reshape(*batch.shape[:-axes], self.obs_dim) if shaped else batch

    def draw_noise(self, rng: np.random.Generator, slots: int, steps: int) -> np.ndarray:
        each = (len(self.choices), max(self.choices)) if self.choices else (self.action_dim,)
        return self.family.draw_noise(rng, (slots, steps, *each))

    def acting_params(self, tasks: int) -> Tensor:
        """The weights to act with, [tasks or 1, params]: the adapted ones, if there are any.

        Args:
            tasks: For how many tasks they are wanted.
        """
        if self.adapted is not None and len(self.adapted) != tasks:
            raise UserError(
                f"the policy is adapted to {len(self.adapted)} tasks, not {tasks}; "
                "call switch_to_pre_update() first"
            )
        return self.params[None] if self.adapted is None else torch.as_tensor(self.adapted)

    @torch.no_grad()
    def draw(self, observations: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, Arrays]:
        """Actions and their distribution, from observations [tasks, n, obs] and noise like it."""
        params = self.acting_params(len(observations))
        found = self.distribution(on_device(params), on_device(self.tensor(observations)))
        return self.sample(found, noise)

    def sample(self, distribution: Distribution, noise: np.ndarray) -> tuple[np.ndarray, Arrays]:
        """Actions from what `head` gave, and the distribution's fields to keep with them.

        Args:
            distribution: Its fields are [tasks, slots, ...].
            noise: The noise that `act` was given.
        """
        policy = self.family(*(field.detach().cpu() for field in distribution))
        infos = {key: value.expand(noise.shape).numpy() for key, value in policy._asdict().items()}
        return self.bounded(policy.sample(self.tensor(noise))).numpy(), infos

    def act(self, state: np.ndarray, step: TimeStep, noise: np.ndarray) -> Acted:
        return *self.draw(step.observations, noise), state

    def estimate(self, state: np.ndarray) -> dict[str, float]:
        """What a slot in that state, [state_size], takes its task to be."""
        raise UserError("this policy keeps no estimate of its task: `algo=identify` gives one")

    # ProMP's calls

    def get_actions(self, observations: ArrayLike) -> tuple[Any, Any]:
        """Draws actions on the policy's own scale, and gives their distribution beside them.

        Args:
            observations: [n, obs], for which the distribution is one dict of arrays; or [tasks, n,
                obs], for which it is a dict for each action.
        """
        batch = self.flat(observations)
        if batch.ndim not in (2, 3) or batch.shape[-1] != self.obs_dim:
            raise UserError(f"expected observations of size {self.obs_dim}, got {batch.shape}")
        if not np.isfinite(batch).all():
            raise UserError("an observation holds NaN or infinity")
        stacked = batch[None] if batch.ndim == 2 else batch
        noise = self.draw_noise(self.rng, *stacked.shape[:2])
        actions, infos = self.draw(stacked, noise)
        if batch.ndim == 2:
            return actions[0], {key: value[0] for key, value in infos.items()}
        return actions, [
            [{key: value[task, i] for key, value in infos.items()} for i in range(batch.shape[1])]
            for task in range(len(batch))
        ]

    def get_action(self, observation: ArrayLike, task: int = 0) -> tuple[Any, Arrays]:
        """Draws one action, and gives its distribution as a dict beside it.

        Args:
            observation: [obs].
            task: Whose adapted parameters to use, if the policy has any.
        """
        tasks = 1 if self.adapted is None else len(self.adapted)
        actions, infos = self.get_actions(np.tile(self.flat(observation), (tasks, 1, 1)))
        task = 0 if self.adapted is None else task
        return actions[task][0], infos[task][0]

    def likelihood_ratio(
        self, obs: ArrayLike, actions: ArrayLike, agent_infos: Mapping[str, Any], task: int = 0
    ) -> np.ndarray:
        """π(a|s) / π_old(a|s) for n steps of one task, [n].

        Args:
            obs: [n, obs].
            actions: [n, action].
            agent_infos: The distribution π_old that they were drawn from, as a dict of arrays.
            task: Whose adapted parameters to use, if the policy has any.
        """
        params = self.params if self.adapted is None else self.adapted[task]
        new = self.distribution(params[None], self.tensor(self.flat(obs))[None])
        old = self.family(*(self.tensor(agent_infos[key]) for key in self.family._fields))
        taken = self.tensor(actions)
        return torch.exp(new.log_prob(taken[None])[0] - old.log_prob(taken)).numpy()

    def switch_to_pre_update(self) -> None:
        """Forgets all adaptation."""
        self.adapted, self.steps_taken = None, 0

    # Parameters

    def unflatten(self, flat: Tensor) -> OrderedDict[str, np.ndarray]:
        parts = unflatten(flat, self.shapes)
        return OrderedDict((name, part.numpy().copy()) for name, part in parts.items())

    @property
    def user_module(self) -> Functional | None:
        """The user's network or memory, whose `fixed` tensors are no part of `params`."""
        return self.network if isinstance(self.network, ModuleNetwork) else None

    def get_param_values(self) -> OrderedDict[str, np.ndarray]:
        """A copy of all that the actions depend on before adaptation, as an array for each name.

        The parameters come first. After them come the statistics of each normaliser that is on, as
        `obs_normalizer/mean` and so on, and what a module does not train, as `fixed/NAME`.
        """
        return self.unflatten(self.params) | param_values.other_values(self)

    def set_param_values(self, values: Mapping[str, ArrayLike] | Sequence[ArrayLike]) -> None:
        """Replaces the parameters and what comes with them, and forgets all adaptation.

        Args:
            values: What `get_param_values` gives, or the arrays alone in that order. The
                parameters alone will do for a policy whose normalisers have seen nothing yet.
        """
        param_values.set_all(self, values)

    def mask(self, patterns: Sequence[str]) -> Tensor:
        """[params]: 1 on the parameters whose names match one of the shell patterns, else 0."""
        for pattern in patterns:
            if not any(fnmatch.fnmatchcase(name, pattern) for name in self.shapes):
                raise UserError(
                    f"adapt_params: {pattern!r} matches no parameter of {', '.join(self.shapes)}"
                )
        flags = [any(fnmatch.fnmatchcase(name, p) for p in patterns) for name in self.shapes]
        return self.tensor(np.repeat(flags, [math.prod(shape) for shape in self.shapes.values()]))

    def last_layer(self) -> Tensor:
        """[params]: 1 on the MLP's output layer and on log_std, 0 elsewhere."""
        if not any(name.startswith("output/") for name in self.shapes):
            raise UserError(
                "adapt_layers=last knows only the MLP's layers: "
                f"use adapt_params to choose among {', '.join(self.shapes)}"
            )
        return self.mask([name for name in self.shapes if name.startswith(("output/", "log_std"))])

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"params": dict(self.unflatten(self.params))}
        state["inner_rule"] = self.inner_rule
        for key in self.normalizer_names:
            state[key] = getattr(self, key) and getattr(self, key).state_dict()
        if self.user_module:
            state["fixed"] = self.user_module.fixed
        if self.adapted is not None:
            state |= {"adapted": self.adapted.numpy(), "steps_taken": self.steps_taken}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.params = self.params.to(torch.tensor(next(iter(state["params"].values()))).dtype)
        self.params = param_values.flat_weights(self, state["params"])
        self.loaded = True
        self.adapted = torch.tensor(state["adapted"]) if "adapted" in state else None
        self.steps_taken, self.inner_rule = state.get("steps_taken", 0), state["inner_rule"]
        for key in self.normalizer_names:
            setattr(self, key, state[key] and Normalizer.from_state(state[key]))
        if module := self.user_module:
            module.fixed = {name: torch.as_tensor(state["fixed"][name]) for name in module.fixed}

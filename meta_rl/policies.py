"""MLP policies. A policy carries all that it needs to act and to adapt."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from meta_rl.core.checks import Count, Positive, Sizes, agreed, checked
from meta_rl.core.devices import placed
from meta_rl.core.distributions import Categorical, Distribution, Gaussian
from meta_rl.core.episodes import Arrays
from meta_rl.core.errors import UserError
from meta_rl.core.inner import InnerRule
from meta_rl.core.losses import Stage
from meta_rl.core.networks import MLP, Nonlinearity
from meta_rl.core.normalizer import Normalizer
from meta_rl.core.portable import Portable
from meta_rl.core.samples import Processed
from meta_rl.core.seeding import next_seed, stream
from meta_rl.core.threads import thread_map


class Policy(Portable):
    """One flat vector `params`, and after an inner step one `adapted` row for each task."""

    family: type[Distribution]

    def __init__(
        self,
        obs_dim: int,
        action_dim: int,
        name: str,
        network: MLP,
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
        self.adapted: Tensor | None = None  # [tasks, params]
        self.inner_rule: InnerRule | None = None
        self.obs_normalizer: Normalizer | None = None
        self.reward_normalizer: Normalizer | None = None

    def distribution(self, params: Tensor, observations: Tensor) -> Distribution:
        """params [tasks or 1, params], observations [tasks, n, obs] -> actions [tasks, n, ...]"""
        return self.head(params, self.normalized(observations))

    def head(self, params: Tensor, inputs: Tensor) -> Distribution:
        """The same, from normalised observations."""
        raise NotImplementedError

    @property
    def discrete(self) -> bool:
        return self.family is Categorical

    def task_count(self, owner: str, stated: int | None) -> int | None:
        """The meta_batch_size of the policy and `owner`. Loaded weights suit any number."""
        own = None if self.loaded and stated else self.meta_batch_size
        self.meta_batch_size = agreed("meta_batch_size", **{owner: stated}, policy=own)
        return self.meta_batch_size

    def normalized(self, observations: Tensor) -> Tensor:
        return self.obs_normalizer(observations) if self.obs_normalizer else observations

    def normalizers(self) -> dict[str, Normalizer]:
        """Those that are on, by the field of Episodes that each learns from."""
        both = {"observations": self.obs_normalizer, "env_rewards": self.reward_normalizer}
        return {field: normalizer for field, normalizer in both.items() if normalizer}

    def tensor(self, values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.array(values)).to(self.params.dtype)

    # Acting

    @torch.no_grad()
    def act(self, observations: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, Arrays]:
        """Actions and their distribution, from observations [tasks, n, obs] and noise like it."""
        if self.adapted is not None and len(self.adapted) != len(observations):
            raise UserError(
                f"the policy is adapted to {len(self.adapted)} tasks, not {len(observations)}; "
                "call switch_to_pre_update() first"
            )
        params = self.params[None] if self.adapted is None else self.adapted
        found = self.distribution(placed(params), placed(self.tensor(observations)))
        policy = self.family(*(field.cpu() for field in found))
        infos = {key: value.expand(noise.shape).numpy() for key, value in policy._asdict().items()}
        return policy.sample(self.tensor(noise)).numpy(), infos

    def get_actions(self, observations: ArrayLike) -> tuple[Any, Any]:
        """ProMP's interface: [n, obs] gives a dict of infos; [tasks, n, obs] a dict per action."""
        batch = np.asarray(observations)
        stacked = batch[None] if batch.ndim == 2 else batch
        noise = self.family.draw_noise(self.rng, (*stacked.shape[:2], self.action_dim))
        actions, infos = self.act(stacked, noise)
        if batch.ndim == 2:
            return actions[0], {key: value[0] for key, value in infos.items()}
        return actions, [
            [{key: value[task, i] for key, value in infos.items()} for i in range(batch.shape[1])]
            for task in range(len(batch))
        ]

    def get_action(self, observation: ArrayLike, task: int = 0) -> tuple[Any, Arrays]:
        tasks = 1 if self.adapted is None else len(self.adapted)
        actions, infos = self.get_actions(np.tile(np.asarray(observation), (tasks, 1, 1)))
        task = 0 if self.adapted is None else task
        return actions[task][0], infos[task][0]

    def likelihood_ratio(
        self, obs: ArrayLike, actions: ArrayLike, agent_infos: Mapping[str, Any], task: int = 0
    ) -> np.ndarray:
        """π(a|s) / π_old(a|s) on one task's flat arrays, with its adapted parameters if any."""
        params = self.params if self.adapted is None else self.adapted[task]
        new = self.distribution(params[None], self.tensor(obs)[None])
        old = self.family(*(self.tensor(agent_infos[key]) for key in self.family._fields))
        taken = self.tensor(actions)
        return torch.exp(new.log_prob(taken[None])[0] - old.log_prob(taken)).numpy()

    # Adapting

    def stage(self, params: Tensor, samples: Processed, items: np.ndarray) -> Stage:
        """Some of `samples`, seen through params [tasks or 1, params]."""
        batch = samples.batch(items, self.family, params.dtype)
        params = placed(params).expand(len(batch.weights), -1)
        return Stage(params, self.distribution(params, batch.observations), batch)

    def adapt(self, samples: Processed, rule: InnerRule) -> None:
        """Takes one inner step on each task, from wherever that task stands."""
        start = self.params.expand(samples.num_items, -1) if self.adapted is None else self.adapted
        if len(start) != samples.num_items:
            raise UserError(f"{samples.num_items} tasks were sampled, but {len(start)} adapted")

        @torch.enable_grad()
        def step(tasks: np.ndarray) -> Tensor:
            params = start[tasks].requires_grad_()
            gradient = rule.gradient(self.stage(params, samples, tasks), second_order=False)
            return rule.step(params.detach(), gradient.cpu())

        self.adapted = torch.cat(thread_map(step, samples.chunks()))

    def switch_to_pre_update(self) -> None:
        self.adapted = None

    # Parameters

    def unflatten(self, flat: Tensor) -> OrderedDict[str, np.ndarray]:
        parts = flat.split([math.prod(shape) for shape in self.shapes.values()])
        return OrderedDict(
            (name, part.reshape(shape).numpy().copy())
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        )

    def get_param_values(self) -> OrderedDict[str, np.ndarray]:
        return self.unflatten(self.params)

    def set_param_values(self, values: Mapping[str, ArrayLike] | Sequence[ArrayLike]) -> None:
        """Takes what `get_param_values` gives, or the arrays alone in that order."""
        if isinstance(values, Mapping):
            known = set(values) == set(self.shapes)
            values = [values[name] for name in (self.shapes if known else values)]
        # ProMP keeps log_std as [1, action].
        arrays = [np.asarray(value) for value in values]
        given, wanted = [array.shape for array in arrays], list(self.shapes.values())
        if len(given) != len(wanted) or any(
            shape not in (want, (1, *want)) for shape, want in zip(given, wanted, strict=True)
        ):
            raise UserError(f"expected parameters of shapes {wanted}, got {given}")
        self.params = self.tensor(np.concatenate([array.ravel() for array in arrays]))
        self.adapted = None

    def last_layer(self) -> Tensor:
        """[params]: 1 on the output layer and on log_std, 0 elsewhere."""
        flags = [name.startswith(("output/", "log_std")) for name in self.shapes]
        return self.tensor(np.repeat(flags, [math.prod(shape) for shape in self.shapes.values()]))

    def state_dict(self) -> dict[str, Any]:
        parts = {key: getattr(self, key) for key in _OPTIONAL_PARTS}
        states = {key: part and part.state_dict() for key, part in parts.items()}
        return {"params": dict(self.get_param_values())} | states

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.params = self.params.to(torch.tensor(state["params"]["output/bias"]).dtype)
        self.set_param_values(state["params"])
        self.loaded = True
        for key, kind in _OPTIONAL_PARTS.items():
            setattr(self, key, state[key] and kind.from_state(state[key]))


_OPTIONAL_PARTS: dict[str, Any] = {
    "inner_rule": InnerRule,
    "obs_normalizer": Normalizer,
    "reward_normalizer": Normalizer,
}


class GaussianMLPPolicy(Policy):
    """An MLP gives the mean; log σ is a parameter of its own, floored at `min_std`."""

    family = Gaussian

    @checked
    def __init__(
        self,
        obs_dim: Count,
        action_dim: Count,
        name: str = "policy",
        hidden_sizes: Sizes = (32, 32),
        learn_std: bool = True,
        hidden_nonlinearity: Nonlinearity = "tanh",
        output_nonlinearity: Nonlinearity = None,
        *,
        init_std: Positive = 1.0,
        min_std: Positive = 1e-6,
        output_gain: Positive = 1.0,
        meta_batch_size: Count | None = None,
    ) -> None:
        sizes = (obs_dim, *hidden_sizes, action_dim)
        network = MLP(sizes, hidden_nonlinearity, output_nonlinearity)
        super().__init__(obs_dim, action_dim, name, network, output_gain, meta_batch_size)
        self.learn_std, self.min_log_std = learn_std, math.log(min_std)
        self.shapes["log_std"] = (action_dim,)
        self.params = torch.cat([self.params, torch.full((action_dim,), math.log(init_std))])

    def head(self, params: Tensor, inputs: Tensor) -> Distribution:
        weights, log_std = params.split([self.network.size, self.action_dim], -1)
        log_std = log_std if self.learn_std else log_std.detach()
        mean = self.network(weights, inputs)
        return Gaussian(mean, log_std.clamp(min=self.min_log_std).unsqueeze(-2))


class CategoricalMLPPolicy(Policy):
    """An MLP gives the logits of `action_dim` discrete actions."""

    family = Categorical

    @checked
    def __init__(
        self,
        obs_dim: Count,
        action_dim: Count,
        name: str = "policy",
        hidden_sizes: Sizes = (32, 32),
        hidden_nonlinearity: Nonlinearity = "tanh",
        *,
        output_gain: Positive = 1.0,
        meta_batch_size: Count | None = None,
    ) -> None:
        network = MLP((obs_dim, *hidden_sizes, action_dim), hidden_nonlinearity)
        super().__init__(obs_dim, action_dim, name, network, output_gain, meta_batch_size)

    def head(self, params: Tensor, inputs: Tensor) -> Distribution:
        return Categorical(self.network(params, inputs).log_softmax(-1))


class MetaGaussianMLPPolicy(GaussianMLPPolicy):
    """The same policy, with `meta_batch_size` as its first argument."""

    def __init__(self, meta_batch_size: int | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, meta_batch_size=meta_batch_size, **kwargs)


class MetaCategoricalMLPPolicy(CategoricalMLPPolicy):
    """The same policy, with `meta_batch_size` as its first argument."""

    def __init__(self, meta_batch_size: int | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, meta_batch_size=meta_batch_size, **kwargs)

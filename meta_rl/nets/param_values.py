"""All that a policy's actions depend on, as named arrays that a user can keep and give back."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from meta_rl.data.episodes import Arrays
from meta_rl.nets.normalizer import Normalizer
from meta_rl.util.errors import UserError


def other_values(policy: Any) -> Arrays:
    """The normalisers' statistics, and the tensors that a module does not train."""
    values: Arrays = {}
    for key in policy.normalizer_names:
        if normalizer := getattr(policy, key):
            values |= {f"{key}/{k}": np.array(v) for k, v in normalizer.state_dict().items()}
    return values | {f"fixed/{name}": v.numpy().copy() for name, v in _fixed(policy).items()}


def set_all(policy: Any, values: Mapping[Any, ArrayLike] | Sequence[ArrayLike]) -> None:
    """Changes nothing unless all of the values fit."""
    if not isinstance(values, Mapping):
        names, arrays = [*policy.shapes, *other_values(policy)], list(values)
        keys = names if len(arrays) == len(names) else itertools.count()
        values = dict(zip(keys, arrays, strict=False))
    weights, parts = {}, defaultdict[str, Arrays](dict)
    for name, value in values.items():
        owner, _, rest = str(name).partition("/")
        if owner in (*policy.normalizer_names, "fixed") and name not in policy.shapes:
            parts[owner][rest] = np.array(value)
        else:
            weights[name] = value
    params = flat_weights(policy, weights)
    own, fixed = _fixed(policy), parts.pop("fixed", {})
    if strangers := [k for k, v in fixed.items() if k not in own or own[k].shape != v.shape]:
        raise UserError(f"this policy has no fixed/{strangers[0]} of that shape")
    for key in policy.normalizer_names:
        if key not in parts and (normalizer := getattr(policy, key)) and normalizer.count:
            raise UserError(
                f"these values have no {key}, and this policy's own would change what they do: "
                "start from its get_param_values(), or give them to a new policy"
            )
    for key, part in parts.items():
        state = {name: value if value.ndim else value.item() for name, value in part.items()}
        setattr(policy, key, Normalizer.from_state(state))
    own |= {name: torch.as_tensor(value) for name, value in fixed.items()}
    policy.params, policy.adapted, policy.steps_taken = params, None, 0


def flat_weights(policy: Any, named: Mapping[Any, ArrayLike]) -> Tensor:
    """[params], from arrays under the policy's names, or else in its order."""
    order = policy.shapes if set(named) == set(policy.shapes) else named
    arrays = [np.asarray(named[name]) for name in order]
    given, wanted = [array.shape for array in arrays], list(policy.shapes.values())
    # ProMP keeps log_std as [1, action].
    if len(given) != len(wanted) or any(
        shape not in (want, (1, *want)) for shape, want in zip(given, wanted, strict=True)
    ):
        raise UserError(f"expected parameters of shapes {wanted}, got {given}")
    return policy.tensor(np.concatenate([array.ravel() for array in arrays]))


def _fixed(policy: Any) -> dict[str, Tensor]:
    return policy.user_module.fixed if policy.user_module else {}

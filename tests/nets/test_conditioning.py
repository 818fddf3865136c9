"""A multiplying context, belief or task, by hand."""

import numpy as np
import pytest
import torch
from helpers import CONTEXT, IDENTIFY, PEARL, SAC, VARIBAD, build
from hypothesis import given
from hypothesis import strategies as st

import meta_rl
from meta_rl.nets.conditioning import MultipliedMLP
from meta_rl.nets.network import MLP, unflatten
from meta_rl.nets.normalizer import Normalizer
from meta_rl.util.stats import Moments


@given(st.integers(1, 12), st.integers(1, 3))
def test_the_outputs_are_a_sum_with_a_term_for_each_number(z_size, tasks):
    network, rng = MultipliedMLP((2 + z_size, 4, 3), z_size, "tanh", None), np.random.default_rng(0)
    params = torch.stack([network.initial(rng) + 0.1 for _ in range(tasks)])
    x, count = torch.randn(tasks, 5, 2 + z_size), min(z_size, 8)
    for own, rows, found in zip(params, x, network(params, x), strict=True):
        w = unflatten(own, network.shapes)
        hidden = torch.tanh(rows @ w["hidden_0/kernel"] + w["hidden_0/bias"])
        first, *others = (hidden @ w["output/kernel"] + w["output/bias"]).split(3, -1)
        z = rows[:, 2:] @ w["projection"] if z_size > 8 else rows[:, 2:]
        expected = first + sum(z[:, [k]] * others[k] for k in range(count)) / count**0.5
        torch.testing.assert_close(found, expected)
    relu = MultipliedMLP((2 + z_size, 4, 3), z_size, "relu", None)
    quick = torch.from_numpy(relu.in_numpy(params.numpy(), x.numpy()))
    torch.testing.assert_close(quick, relu(params, x))


ORACLE = {"observe_task": True, "env": "MetaPointGoalEnv"}


@pytest.mark.parametrize(
    ("keys", "z_size"),
    [
        (CONTEXT, 3),
        (CONTEXT | ORACLE | {"algo": "maml-trpo"}, 5),
        (ORACLE | {"algo": "ppo", "env": "GridworldEnv"}, 2),
        (SAC | ORACLE | {"steps_per_env": None}, 2),
        (PEARL, 2),
        (VARIBAD, 4),
        (IDENTIFY, 2),
    ],
    ids=str,
)
def test_every_method_that_has_such_numbers_takes_the_key(keys, z_size):
    keys = {key: value for key, value in keys.items() if value is not None}
    plain, multiplied = (build(**keys, conditioning=way) for way in ("concatenate", "multiply"))
    (outputs,) = plain.policy.shapes["output/bias"]
    assert multiplied.policy.shapes["output/bias"] == ((1 + z_size) * outputs,)
    before = multiplied.policy.get_param_values()["output/kernel"]
    multiplied.train()
    assert (multiplied.policy.get_param_values()["output/kernel"] != before).any(0).all()


@pytest.mark.parametrize("keys", [{}, {"algo": "rl2"}, CONTEXT | {"network": "networks:Skip"}])
def test_it_is_refused_where_it_could_do_nothing(keys):
    with pytest.raises(meta_rl.UserError, match="conditioning does not apply"):
        build(**keys, conditioning="multiply")


def test_an_exported_oracle_multiplies_too():
    (trainer := build(**ORACLE, algo="ppo", conditioning="multiply")).train()
    agent, seen = meta_rl.Agent(trainer.policy, trainer.env), torch.randn(3, 4)
    exported = torch.export.export(agent.to_torch(), (0 * seen,)).module()
    np.testing.assert_allclose(exported(seen), [agent(row) for row in seen.numpy()], atol=1e-6)


@pytest.mark.parametrize("hidden", ["tanh", "relu"])
def test_numpy_gives_the_bits_of_torch(hidden):
    network, normalizer = MLP((3, 7, 5, 2), hidden), Normalizer(0.1)
    params, x = torch.randn(4, network.size), 30 * torch.randn(4, 9, 3)
    np.testing.assert_array_equal(network.in_numpy(params.numpy(), x.numpy()), network(params, x))
    for batch in x.numpy():
        np.testing.assert_array_equal(normalizer.of_array(9 * x.numpy()), normalizer(9 * x))
        normalizer.update(Moments.of(batch))

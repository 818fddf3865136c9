"""The critic of the outer step."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CAVIA, META_ALGORITHMS, TINY, build, trained

from meta_rl import Run, UserError
from meta_rl.envs import MetaPointGoalEnv
from meta_rl.learn import losses
from meta_rl.learn.stage import Stage

CRITIC = {"outer_critic": True, "critic_sizes": [8]}


class Paid(MetaPointGoalEnv):
    """Nothing moves, and each step pays the task's first number."""

    def transition(self, state, action, task, noise):
        return state, task[:, 0], False


class Named(MetaPointGoalEnv):
    def sample_tasks(self, n):
        return [{"goal": goal, "name": "somewhere"} for goal in super().sample_tasks(n)]

    def transition(self, state, action, task, noise):
        return super().transition(state, action, task["goal"], noise)

    def succeeded(self, state, task):
        return None


def iterated(trainer):
    with contextlib.closing(trainer.make_workers()) as workers:
        trainer.iterate(workers)
        return workers.shards[0].samples, trainer.sampler.tasks


@pytest.mark.parametrize("own_view", [False, True])
def test_advantages_equal_a_plain_loop_and_the_inner_step_keeps_its_own(own_view, float64):
    keys = {"env": "helpers:LineEnv", "normalization_scale": 2, "discount": 0.9, "gae_lambda": 0.8}
    outer = {"outer_discount": 0.9, "outer_gae_lambda": 0.8} if own_view else {}
    keys |= {"discount": 0, "gae_lambda": 0.3} if own_view else {}
    trainer = build(**keys, **CRITIC, **outer, critic_learning_rate=1e-300)
    critic = trainer.processor.critic
    weights = critic.weights.params = torch.randn(len(critic.weights.params))
    scale = float(critic.scale.std)
    (first, last), tasks = iterated(trainer)
    without = iterated(build(**keys))[0][0]
    np.testing.assert_array_equal(first.targets["advantages"], without.targets["advantages"])

    codes = np.reshape(tasks, (4, -1))
    codes = (codes - codes.mean(0)) / codes.std(0)
    assert 0 < last.episodes.fell.sum() < 12
    for task, code in enumerate(codes):
        expected, estimates = [], []
        for path in last.episodes[task]:
            states = [*path["observations"], path["last_observation"]]
            inputs = torch.tensor(np.array([[*state, *code] for state in states]))
            values = scale * critic.network(weights, inputs)[:, 0].numpy()
            values[-1] *= path["ending"].name == "TIME_LIMIT"
            deltas = path["rewards"] + 0.9 * values[1:] - values[:-1]
            expected += [np.polyval(deltas[t:][::-1], 0.72) for t in range(len(deltas))]
            estimates += list(values[:-1])
        np.testing.assert_allclose(last[task]["lambda_returns"], np.add(expected, estimates))
        standard = (expected - np.mean(expected)) / np.std(expected)
        np.testing.assert_allclose(last[task]["advantages"], standard, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("sees", [True, False])
def test_it_learns_each_tasks_value_only_if_it_sees_the_task(sees):
    keys = {"env": f"{__name__}:Paid", "discount": 0.5, "meta_batch_size": 16, "n_itr": 30}
    keys |= {"critic_learning_rate": 0.02, "num_ppo_steps": 1, "critic_sees_task": sees}
    trainer = build(**keys, **CRITIC)
    trainer.train()
    with contextlib.closing(trainer.make_workers()) as workers:
        trainer.iterate(workers)
        _, values = trainer.processor.critic.latest_values(workers.shards[0])
        true = np.repeat(2 * np.array(trainer.sampler.tasks)[:, 0], 3)  # r / (1 − γ)
    error = np.std(values - true) / np.std(true)
    assert error < 0.15 if sees else error > 0.8


def test_dices_outer_gradient_is_that_of_the_critics_advantages(float64):
    trainer = build(algo="dice", env="helpers:LineEnv", normalization_scale=2, **CRITIC)
    params = trainer.policy.params.clone().requires_grad_()
    stage = Stage.of(trainer.policy, params[None], iterated(trainer)[0][1], np.arange(4))
    found, expected = (
        torch.autograd.grad(loss(stage).sum(), params, retain_graph=True)[0]
        for loss in (losses.dice, losses.log_likelihood)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("algo", META_ALGORITHMS)
def test_every_algorithm_gets_the_same_from_it_however_the_tasks_are_split(algo, float64):
    keys = {"algo": algo} | ({"cg_damping": 0.1} if "trpo" in algo else {})
    params = trained(**keys, **CRITIC)[0]
    np.testing.assert_allclose(trained(**keys, **CRITIC, num_shards=3)[0], params, atol=1e-7)


def test_it_does_without_tasks_that_are_not_numbers(float64):
    named = build(env=f"{__name__}:Named", **CRITIC)
    named.train()
    assert named.processor.critic.network.shapes["hidden_0/kernel"] == (2, 8)


def test_a_test_never_asks_it(monkeypatch):
    run = Run.create("cavia", TINY | CAVIA, "run")
    run.train()
    expected = Run.open("run").test(tasks=3)
    opened = Run.open("run")
    opened.trainer.processor.critic.weights.params *= np.nan
    opened.trainer.processor.critic.sees_task = False
    np.testing.assert_equal(opened.test(tasks=3), expected)


@pytest.mark.parametrize("keys", [CAVIA, {"algo": "maml-trpo", "fisher_share": 0.5}])
def test_the_new_options_resume_exactly(keys):
    Path("c.json").write_text("{}")
    Run.create("c.json", TINY | keys | {"n_itr": 1}, "run").train()
    resumed = Run.resume("run", {"n_itr": 3})
    resumed.train()
    np.testing.assert_array_equal(resumed.trainer.algo.meta_params, trained(**keys, n_itr=3)[0])


def test_keys_that_need_another_are_refused():
    with pytest.raises(UserError, match="outer_critic does not apply"):
        build(algo="ppo", outer_critic=True)
    with pytest.raises(UserError, match="critic_sees_task does not apply"):
        build(critic_sees_task=False)

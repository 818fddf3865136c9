"""The trainer and the step rules."""

import copy
import functools

import gymnasium
import joblib
import numpy as np
import pytest
import torch
from helpers import (
    META_ALGORITHMS,
    LineEnv,
    build,
    make_tester,
    sample_stages,
    trained,
)

import meta_rl
from meta_rl import Tester, UserError, logger
from meta_rl.data.env_facts import space_sizes
from meta_rl.learn.inner import InnerRule
from meta_rl.methods.maml.promp import adapted_penalty
from meta_rl.rollout.workers.pool import Workers

NORMALIZED = {"normalize_obs": True, "normalize_reward": True, "normalize_adv": False}
ADAPTIVE = {"adaptive_inner_kl_penalty": True}
TRPO = {"algo": "maml-trpo"}


@pytest.mark.parametrize("name", [n for n in META_ALGORITHMS if "trpo" not in n and n != "promp"])
def test_adams_first_step_moves_each_weight_and_step_size_against_its_gradient(name, float64):
    trainer = build(algo=name, trainable_inner_step_size=True)
    algo, stages = trainer.algo, sample_stages(trainer)
    before = algo.meta_params.clone()
    gradient = algo.objective(Workers.holding(*stages)).gradient(before)
    algo.optimize_policy(stages, log=False)
    assert gradient.all()
    torch.testing.assert_close(algo.meta_params, before - 1e-3 * gradient / (gradient.abs() + 1e-8))
    assert torch.equal(InnerRule.of(trainer.policy).step_sizes, algo.meta_params.chunk(2)[1])


def test_frozen_parts_stay_frozen():
    trainer = build(adapt_layers="last", learn_std=False)
    trainer.train()
    sample_stages(trainer)
    moved = trainer.policy.unflatten((trainer.policy.adapted - trainer.policy.params).abs().sum(0))
    assert [name for name, value in moved.items() if value.any()] == [
        "output/kernel",
        "output/bias",
    ]
    assert not trainer.policy.get_param_values()["log_std"].any()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3, 9])
@pytest.mark.parametrize(
    "keys", [{"num_minibatches": 3} | NORMALIZED, {"algo": "emaml-trpo"}, {"algo": "dice"}], ids=str
)
def test_shards_give_one_shards_update(keys, workers, float64):
    keys = keys | ({"cg_damping": 0.1} if "trpo" in keys.get("algo", "") else {})
    (one, log), (many, same_log) = trained(**keys), trained(**keys, num_shards=workers)
    np.testing.assert_allclose(many, one, atol=1e-8)
    assert same_log[-1] == pytest.approx(log[-1], abs=1e-7)


def test_the_trainer_is_the_public_loop():
    trainer = build(normalize_obs=True)
    for _ in range(2):
        trainer.sampler.update_tasks()
        trainer.policy.switch_to_pre_update()
        trainer.algo.optimize_policy(sample_stages(trainer))
    np.testing.assert_array_equal(trainer.policy.params, trained(normalize_obs=True)[0])


def test_no_inner_step_on_pooled_samples_is_plain_vpg(float64):
    meta = build(
        algo="lvc-vpg", num_inner_grad_steps=0, normalize_adv=False, baseline="ZeroBaseline"
    )
    policy, paths = copy.deepcopy(meta.policy), meta.sampler.obtain_samples()
    meta.algo.optimize_policy([meta.processor.process_samples(paths)])
    pooled = meta_rl.SingleSampleProcessor(meta_rl.ZeroBaseline()).process_samples(paths)
    meta_rl.VPG(policy).optimize_policy(pooled)
    torch.testing.assert_close(policy.params, meta.policy.params)


def test_a_policy_without_an_inner_rule_takes_the_algorithms_rate():
    trainer = build(inner_lr=0.3)
    expected = make_tester(trainer, 2).train()
    trainer.policy.inner_rule, trainer.algo = None, meta_rl.VPG(trainer.policy, learning_rate=0.3)
    np.testing.assert_array_equal(make_tester(trainer, 2).train(), expected)


def test_real_steps_are_counted():
    (row,) = trained(env="helpers:LineEnv", normalization_scale=1, n_itr=1)[1]
    lengths = row["Step_0-AveragePathLength"] + row["Step_1-AveragePathLength"]
    assert row["n_timesteps"] == pytest.approx(12 * lengths) != 144


class Constant(LineEnv):
    def step(self, action):
        return self.x, 0.0, False, False, {}


@pytest.mark.parametrize("name", ["promp", "emaml-trpo", "dice"])
def test_a_constant_reward_moves_nothing(name, float64):  # Adam would magnify rounding in 32 bits
    keys = {"env": "test_trainer:Constant", "algo": name} | NORMALIZED | {"normalize_adv": True}
    np.testing.assert_allclose(trained(**keys)[0], build(**keys).algo.meta_params, atol=1e-6)


def test_kl_penalties_halve_hold_and_double_within_a_bound():
    kl = torch.tensor([0.006, 0.007, 0.014, 0.016])
    assert adapted_penalty(torch.ones(1), kl, 0.01).tolist() == [0.5, 1, 1, 2]
    assert adapted_penalty(torch.tensor(1e6), kl[3], 0.01) == 1e6
    with pytest.raises(UserError, match="target_inner_step"):
        build(target_inner_step=0, **ADAPTIVE)


@pytest.mark.parametrize("name", ["maml-trpo", "emaml-trpo", "trpo-dice"])
def test_trpo_improves_within_its_bound(name):
    for row in trained(algo=name)[1]:
        assert row["MeanKLBefore"] < 1e-6 < row["MeanKL"] <= 0.01
        assert row["dLoss"] > 0


@pytest.mark.parametrize("fault", ["zero gradient", "negative curvature", "uphill", "nan"])
def test_a_rejected_trpo_step_leaves_the_parameters_alone(fault):
    trainer = build(**TRPO)
    objective = trainer.algo.objective(Workers.holding(*sample_stages(trainer)))
    gradient, before = objective.gradient, trainer.policy.params.clone()
    if fault in ("zero gradient", "uphill"):
        objective.gradient = lambda params: -gradient(params) * (fault == "uphill")
    else:
        objective.kl_hessian_product = lambda _, v: v * (np.nan if fault == "nan" else -1)
    assert torch.equal(trainer.algo.descend(objective, trainer.policy.params), before)
    assert objective.figures["dLoss"] == 0


@pytest.mark.slow
def test_promp_learns_to_adapt():
    sizes = {"meta_batch_size": 10, "rollouts_per_meta_task": 10, "max_path_length": 20}
    trainer = build(n_itr=25, normalization_scale=2, learning_rate=0.01, hidden_sizes=[16], **sizes)
    untrained = np.diff(make_tester(trainer, 2).train()).mean()
    trainer.train()
    assert np.diff(make_tester(trainer, 2).train()).mean() > 2 * untrained > 0


def parts(**changes):
    env = changes.pop("env", meta_rl.envs.MetaPointGoalEnv())
    policy = meta_rl.GaussianMLPPolicy(*space_sizes(env))
    return {
        "algo": changes.pop("algo", meta_rl.ProMP)(policy=policy, meta_batch_size=2),
        "env": env,
        "sampler": meta_rl.MAMLSampler(env, policy, 2, changes.pop("tasks", None), 3),
        "sample_processor": meta_rl.MAMLSampleProcessor(meta_rl.ZeroBaseline()),
        "policy": policy,
        "n_itr": 1,
    } | changes


def test_counts_may_be_given_once():
    rows = []
    meta_rl.Trainer(**parts(num_inner_grad_steps=2)).train(rows.append)
    assert rows[0]["Step_2-NumTrajs"] == 4
    env, policy = meta_rl.envs.MetaPointEnvCorner(), meta_rl.GaussianMLPPolicy(2, 2)
    sampler, algo = meta_rl.MAMLSampler(env, policy, 2), meta_rl.DICEMAML(7, policy, 0.1, 3)
    assert len(sampler.obtain_samples()) == 3
    meta_rl.Trainer(algo, env, sampler, DICE["sample_processor"], policy, 1).train(rows.append)
    assert rows[1]["Step_1-AveragePathLength"] == 7


def test_another_env_than_the_samplers_is_refused():
    with pytest.raises(UserError, match="not the sampler's"):
        Tester(**parts() | {"env": meta_rl.envs.MetaPointGoalEnv()})


def test_an_env_that_holds_a_lambda_is_saved(tmp_path):
    logger.configure(tmp_path, [])
    env = gymnasium.wrappers.TransformReward(meta_rl.envs.MetaPointGoalEnv(), lambda _: 7.0)
    meta_rl.Trainer(**parts(env=env)).train()
    saved = joblib.load(tmp_path / "params.pkl")["env"]
    saved.reset()
    assert saved.step(np.zeros(2))[1] == 7


def test_copying_a_policy_does_not_shift_later_seeds():
    def second_policy(copies):
        meta_rl.set_seed(1)
        first = meta_rl.GaussianMLPPolicy(2, 2)
        for _ in range(copies):
            copy.deepcopy(first)
        return meta_rl.GaussianMLPPolicy(2, 2).params

    assert torch.equal(second_policy(0), second_policy(2))


ZERO = meta_rl.ZeroBaseline()
DICE = {"sample_processor": meta_rl.DiceMAMLSampleProcessor(ZERO)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": 3}, "meta_batch_size disagrees"),
        (
            {
                "algo": functools.partial(meta_rl.ProMP, num_inner_grad_steps=1),
                "num_inner_grad_steps": 2,
            },
            "num_inner_grad_steps disagrees",
        ),
        ({"algo": functools.partial(meta_rl.DICEMAML, 9)} | DICE, "max_path_length disagrees"),
        ({"algo": meta_rl.DICEMAML}, "DiceMAMLSampleProcessor"),
        ({"algo": meta_rl.VPG_DICEMAML} | DICE, "return_baseline"),
        (DICE, "from MAMLSampleProcessor"),
        ({"sample_processor": meta_rl.SampleProcessor(ZERO)}, "use MAMLSampleProcessor"),
        ({"env": meta_rl.envs.BernoulliBanditEnv()}, "use CategoricalMLPPolicy"),
        ({"env": meta_rl.envs.HopperV5()}, "no tasks"),
        ({"policy": meta_rl.GaussianMLPPolicy(2, 2)}, "same policy"),
    ],
)
def test_a_pair_that_cannot_work_is_refused_before_sampling(changes, message):
    with pytest.raises(UserError, match=message):
        meta_rl.Trainer(**parts(**changes))

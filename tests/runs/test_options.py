"""Every config key does what its description says, by a known answer."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from by_hand import DEFAULTS, ProMPByHand
from helpers import GAIL, IDENTIFY, ONE, PEARL, RL2, SAC, VALOR, VARIBAD, build, sample_stages

import meta_rl
from meta_rl import Run
from meta_rl.rollout.workers.pool import Workers
from meta_rl.runs.catalog import all_keys
from meta_rl.util.seeding import first_seed

RAW = {"normalize_adv": False}
UNSCALED = {"baseline": "LinearFeatureBaseline"}
NORMALIZED = RAW | UNSCALED | {"normalize_obs": True, "normalize_reward": True, "n_itr": 3}
PENALTY = {"clip_outer": False, "init_outer_kl_penalty": 5.0}
ADAPTIVE = {"adaptive_inner_kl_penalty": True, "init_inner_kl_penalty": 5.0}

# key: (its value, the other keys under which that matters)
IN_THE_UPDATE = {
    "adapt_layers": ("last", {}),
    "adapt_params": (["*bias"], {}),
    "adaptive_inner_kl_penalty": (True, ADAPTIVE),
    "adaptive_outer_kl_penalty": (False, PENALTY),
    "anneal_factor": (0.01, {}),
    "baseline": ("ZeroBaseline", {}),
    "bootstrap": (True, {}),
    "clip_eps": (1e-3, {}),
    "clip_outer": (False, PENALTY),
    "context_size": (2, {}),
    "discount": (0.5, {}),
    "entropy_bonus": (0.1, {}),
    "first_order": (True, {}),
    "gae_lambda": (0.5, {}),
    "hidden_nonlinearity": ("relu", {}),
    "init_inner_kl_penalty": (5.0, {}),
    "init_outer_kl_penalty": (5.0, PENALTY),
    "inner_lr": (0.3, {}),
    "learn_std": (False, {}),
    "learning_rate": (0.1, {}),
    "learning_rate_decay": (0.5, {}),
    "max_grad_norm": (1e-4, {}),
    "min_std": (2.0, {}),
    "normalize_adv": (False, {}),
    "normalize_inner_gradient": (True, {}),
    "normalize_obs": (True, UNSCALED),
    "normalize_reward": (True, RAW),
    "num_inner_grad_steps": (2, ADAPTIVE),
    "num_ppo_steps": (1, {}),
    "obs_alpha": (0.9, NORMALIZED),
    "output_nonlinearity": ("tanh", {}),
    "positive_adv": (True, {}),
    "reg_coeff": (10.0, {}),
    "reward_alpha": (0.9, NORMALIZED),
    "scale_reward": (3.0, RAW),
    "state_dependent_std": (True, {}),
    "target_inner_step": (1e-9, ADAPTIVE),
    "target_kl": (1e-9, {}),
    "target_outer_step": (1e-9, PENALTY),
    "trainable_inner_step_size": (True, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("key", IN_THE_UPDATE)
def test_training_with_the_key_equals_a_plain_loop(key, float64):
    value, context = IN_THE_UPDATE[key]
    keys = {"num_ppo_steps": 2, "meta_batch_size": 2, "baseline": "LinearFeatureBaseline"}
    keys |= context | {key: value}
    trainer, batches = build(**keys), []
    start, sample = trainer.policy.unflatten(trainer.policy.params), trainer.sampler.sample

    def recorded(actor):
        batches.append(copy.deepcopy(episodes := sample(actor)))
        return episodes

    def by_hand(keys):
        loop, each = ProMPByHand(keys, start), keys.get("num_inner_grad_steps", 1) + 1
        for first in range(0, len(batches), each):
            loop.iterate(batches[first : first + each])
        return loop.meta_params

    trainer.sampler.sample = recorded
    trainer.train()
    found = trainer.algo.meta_params
    np.testing.assert_allclose(found, by_hand(keys), atol=1e-7)
    if key in DEFAULTS:  # or the case would pass if the key were ignored
        usual = by_hand(keys | {key: DEFAULTS[key]})
        assert (usual - found[: len(usual)]).abs().max() > 1e-6


TRUST_REGION = {"cg_iters": 1, "cg_damping": 0.02, "step_size": 0.03, "backtrack_ratio": 0.3}
TRUST_REGION |= {"max_backtracks": 9}


@pytest.mark.parametrize("tries", [1, 9])
def test_one_iteration_of_conjugate_gradients_steps_along_the_gradient(tries, float64):
    trainer = build(algo="maml-trpo", **TRUST_REGION | {"max_backtracks": tries})
    algo, stages = trainer.algo, sample_stages(trainer)
    objective, start = algo.objective(Workers.holding(*stages)), algo.meta_params
    # A tenth of the true curvature gives a step that the line search has to shorten.
    product = objective.kl_hessian_product
    objective.kl_hessian_product = lambda *args: product(*args) / 10
    g = objective.gradient(start)
    full = g * (2 * 0.03 / (g @ objective.kl_hessian_product(start, g) + 0.02 * g @ g)).sqrt()
    points = [start - 0.3**k * full for k in range(9)]
    loss = objective.evaluate(start)[0]
    good = [(after < loss and kl[-1] <= 0.03) for after, kl in map(objective.evaluate, points)]
    assert not good[0]
    expected = points[good.index(True)] if tries > 1 else start
    np.testing.assert_allclose(algo.descend(objective, start), expected, atol=1e-5)


def shape(name):
    return lambda trainer, log: trainer.policy.shapes[name]


def logged(column):
    return lambda trainer, log: [row[column] for row in log]


def at(path):
    """An attribute of the trained trainer, or the shape of a network's first layer there."""

    def read(thing, log):
        for name in path.split("."):
            thing = getattr(thing, name)
        return thing.shapes["hidden_0/kernel"] if hasattr(thing, "shapes") else thing

    return read


def first_kernel(**keys):
    return build(**keys).policy.get_param_values()["output/kernel"]


def drawn(trainer, log):
    block = trainer.algo.draw(trainer.processor, np.random.default_rng(0), 1, 1.0)
    return {name: values[0] for name, values in block.items()}


def final_loss(trainer, name):
    return trainer.algo.losses(trainer.algo.meta_params, trainer.algo.targets, drawn(trainer, []))[
        name
    ].item()


def entropy_shift(trainer, log):
    """L_α = −log α (⟨log π⟩ + 2 × target), so this is 2 × (the target + 1)."""
    own, trainer.algo.target_entropy = final_loss(trainer, "TemperatureLoss"), -1
    return (final_loss(trainer, "TemperatureLoss") - own) / trainer.algo.log_temperature.item()


def value_errors(trainer, log):
    """The weight of the critic's error, read back from the loss."""
    samples = trainer.processor.process_samples(trainer.sampler.obtain_samples())
    (stage,) = trainer.algo.unroll(trainer.policy.params, [samples], np.arange(4), exact=True)
    extra = trainer.algo.outer_loss([stage]) - trainer.algo.surrogate(stage)
    return (extra / stage.mean((stage.values - stage.batch.targets["values"]) ** 2)).item()


def longest_move(trainer, log):
    """In units of the point's longest step, for an action of 0.5."""
    return trainer.env.env_actions(np.full(2, 0.5))[0] / trainer.env.unwrapped.action_space.high[0]


STILL = {"learning_rate": 0}
NOVICE = GAIL["expert"].replace("expert.npz", "novice.npz")
# The tiny run has 2 iterations of 4 tasks × 3 episodes × 6 steps, twice over for the inner step.
# key: (its value, other keys, what to look at after training, what that must be)
LONG = {"env": "FreePointEnv", "algo": "ppo", "max_path_length": 160, "steps_per_env": 8}
FACTS = {
    "n_itr": (3, {}, logged("Itr"), [0, 1, 2]),
    "max_steps": (145, {"n_itr": 9}, logged("n_timesteps"), [144, 288]),
    "meta_batch_size": (2, {}, logged("n_timesteps"), [72, 144]),
    "rollouts_per_meta_task": (2, {}, logged("Step_0-NumTrajs"), [8, 8]),
    "max_path_length": (4, {}, logged("Step_1-AveragePathLength"), [4, 4]),
    "wrappers": ([{"TimeLimit": {"max_episode_steps": 2}}], {}, logged("n_timesteps"), [48, 96]),
    "env": ("GridworldEnv", {}, shape("output/bias"), (5,)),
    "env_args": ({"k": 7}, {"env": "BernoulliBanditEnv"}, shape("output/bias"), (7,)),
    "task": ([1.0, 2.0], {}, lambda t, log: t.sampler.draw_tasks(0, t.task), [[1, 2]] * 4),
    "seed": (2, {}, at("sampler.seed"), first_seed(2, "sampler")),
    "algo": ("dice", {}, lambda t, log: type(t.algo) is meta_rl.DICEMAML, True),
    "hidden_sizes": ([3, 7], {}, shape("hidden_1/kernel"), (3, 7)),
    "final_rate_share": (0.25, {"learning_rate": 0.1}, logged("LearningRate"), [0.1, 0.05]),
    "lookahead": (0.5, LONG, at("processor.discount"), 1 - 1 / 80),
    "init_std": (0.5, STILL, logged("Step_0-AveragePolicyStd"), [0.5, 0.5]),
    "output_gain": (
        0.1,
        STILL,
        lambda t, log: t.policy.get_param_values()["output/kernel"] / first_kernel(),
        np.full((5, 2), 0.1),
    ),
    "normalization_scale": (2, {}, longest_move, 0.25),
    "num_minibatches": (2, {}, at("algo.adam.steps"), 2 * 5 * 2),
    "network_args": ({"width": 3}, {"network": "networks:Skip"}, shape("norm.weight"), (3,)),
    "return_baseline": (
        "ZeroBaseline",
        {"algo": "vpg-dice"},
        lambda t, log: type(t.processor.return_baseline) is meta_rl.ZeroBaseline,
        True,
    ),
    "outer_discount": (0.5, {"outer_critic": True}, at("processor.discount"), 0.5),
    "outer_gae_lambda": (0.5, {"outer_critic": True}, at("processor.gae_lambda"), 0.5),
    "steps_per_env": (4, ONE, logged("n_timesteps"), [16, 32]),
    "max_epochs": (3, ONE | {"num_minibatches": 2}, at("algo.adam.steps"), 2 * 3 * 2),
    "critic_sizes": ([3], ONE, at("processor.baseline.network"), (2, 3)),
    "critic_learning_rate": (0.1, ONE, at("processor.baseline.weights.adam.learning_rate"), 0.1),
    "critic_epochs": (3, ONE, at("processor.baseline.weights.adam.steps"), 2 * 3 * 2),
    "critic_minibatches": (5, ONE, at("processor.baseline.weights.adam.steps"), 2 * 5),
    "method": ("valor", VALOR, logged("NumContexts"), [2, 2]),
    "expert": (
        NOVICE,
        GAIL,
        lambda t, log: t.processor.discriminator.normalizer.mean[2:],
        np.load(NOVICE)["actions"].mean(0),
    ),
    "state_only": (True, GAIL, at("processor.discriminator.network"), (2, 64)),
    "discriminator_sizes": ([3], GAIL, at("processor.discriminator.network"), (4, 3)),
    "discriminator_learning_rate": (0.1, GAIL, at("processor.weights.adam.learning_rate"), 0.1),
    "discriminator_minibatches": (3, GAIL, at("processor.weights.adam.steps"), 2 * 3),
    "max_contexts": (3, VALOR, shape("embedding"), (3, 32)),
    "embedding_size": (3, VALOR, shape("embedding"), (8, 3)),
    "initial_contexts": (3, VALOR, logged("NumContexts"), [3, 3]),
    "curriculum_threshold": (0, VALOR, logged("NumContexts"), [2, 4]),
    "decoder_size": (3, VALOR, lambda t, log: t.processor.decoder.shapes[1], (4 * 3, 3)),
    "decoder_learning_rate": (0.1, VALOR, at("processor.weights.adam.learning_rate"), 0.1),
    "decoder_steps": (3, VALOR, at("processor.weights.adam.steps"), 2 * 3),
    "trial_episodes": (2, RL2, logged("n_timesteps"), [144, 288]),
    "memory": ("fast-weights", RL2, shape("memory/key.bias"), (16,)),
    "memory_args": ({"rows": 3}, RL2 | {"memory": "fast-weights"}, shape("memory/key.bias"), (3,)),
    "memory_size": (3, RL2, shape("memory/gates/recurrent"), (3, 3, 3)),
    "value_weight": (2, RL2, value_errors, 2),
    "belief_size": (3, VARIBAD, shape("belief/output/bias"), (2 * 3,)),
    "decoder_sizes": ([3], VARIBAD, shape("decoder/hidden_0/bias"), (3,)),
    "estimator_sizes": ([3], IDENTIFY, shape("estimator/hidden_0/bias"), (3,)),
    "estimator_minibatches": (3, IDENTIFY, at("algo.estimator.adam.steps"), 2 * 3),
    "estimator_learning_rate": (
        0.1,
        IDENTIFY | {"final_rate_share": 0.25},
        at("algo.estimator.adam.learning_rate"),
        0.05,
    ),
    "batch_size": (7, SAC, lambda t, log: drawn(t, log)["states"].shape, (7, 2)),
    "q_sizes": ([3], SAC, at("algo.q.network"), (4, 3)),
    "updates_per_step": (0.11, SAC, logged("Updates"), [5, 10]),  # on 40 steps, rounded up
    "warmup_steps": (50, SAC, logged("Updates"), [0, 2]),
    "init_temperature": (3, SAC | STILL, logged("Temperature"), [3, 3]),
    "learn_temperature": (False, SAC, logged("Temperature"), [0.2, 0.2]),
    "target_entropy": (5, SAC, entropy_shift, 12),
    "replay_size": (90, SAC, logged("ReplaySteps"), [40, 90 - 40]),  # less one iteration's room
    "encoder_sizes": ([3], PEARL, shape("encoder/hidden_0/bias"), (3,)),
    "encode_motion": (True, PEARL, at("policy.encoder"), (2 + 2 + 1 + 2, 4)),
    "tasks_per_update": (2, PEARL, lambda t, log: drawn(t, log)["context"].shape, (2, 5, 5)),
    "context_steps": (9, PEARL, lambda t, log: drawn(t, log)["context"].shape, (3, 9, 5)),
    "context_episodes": (1, PEARL, lambda t, log: t.processor.recent.max(), 6),
}


@pytest.mark.slow
@pytest.mark.parametrize("key", FACTS)
def test_the_key_gives_what_it_says(key):
    value, context, look, expected = FACTS[key]
    trainer, log = build(**context | {key: value}), []
    trainer.train(log.append)
    with torch.no_grad():
        np.testing.assert_allclose(look(trainer, log), expected, rtol=1e-4, atol=1e-6)


def test_the_emaml_term_and_the_inner_loss_by_hand(float64):
    keys = {"inner_type": "log_likelihood", "exploration": True}
    trainer = build(algo="lvc-trpo", **keys)
    algo, samples = trainer.algo, sample_stages(trainer)
    algo.objective(Workers.holding(*samples))
    elsewhere = (algo.meta_params + 0.1).requires_grad_()  # where the two inner losses differ
    first, last = algo.unroll(elsewhere, samples, np.arange(4), exact=True)
    inner = -(first.batch.advantages * first.log_prob).mean(1).sum()
    torch.testing.assert_close(first.gradient, torch.autograd.grad(inner, first.params)[0])
    rewards = last.batch.rewards
    earned = (rewards.mean(1) - rewards.mean()) / rewards.std(correction=0)
    outer = -(last.batch.advantages * last.ratio).mean(1) - earned * first.log_prob.mean(1)
    torch.testing.assert_close(algo.loss([first, last]), outer)


def test_a_test_plays_as_many_episodes_as_it_is_told(tiny, monkeypatch):
    (run := Run.create("tiny.json", {"test_episodes": 5})).train()
    played, sample = [], meta_rl.MAMLSampler.sample
    monkeypatch.setattr(
        meta_rl.MAMLSampler, "sample", lambda *args: played.append(sample(*args)) or played[-1]
    )
    run.test(steps=0, tasks=2)
    assert [len(episodes.lengths) for episodes in played] == [2 * 5]


# These files have the known answers of the other keys.
ELSEWHERE = {
    "methods/test_gradients.py": ["fisher_share"],
    "methods/test_gail.py": ["imitation_reward", "absorbing", "gradient_penalty"],
    "methods/test_identify.py": [
        "identify_from",
        "identify_entries",
        "sees_reward",
        "estimator_noise",
    ],
    "methods/test_rma.py": ["history", "teacher_share"],
    "rollout/test_cut_trials.py": ["forgetting"],
    "sim/test_effects.py": ["privileged_size"],
    "methods/test_dynamics_cavia.py": ["model_weight"],
    "nets/test_conditioning.py": ["conditioning"],
    "methods/test_valor.py": ["k"],
    "methods/test_memory_methods.py": ["belief_kl_weight", "decode", "decoded_steps"],
    "methods/test_off_policy.py": ["target_rate", "prior_episodes"],
    "cli/test_commands.py": ["physics"],
    "envs/test_meta_world.py": ["adaptation_episodes", "test_path_length"],
    "nets/test_modules.py": ["network"],
    "learn/test_outer.py": ["outer_critic", "critic_sees_task"],
    "reports/test_tables.py": ["label"],
    "runs/test_testing.py": [
        "observe_task",
        "test_seed",
        "train_tasks",
        "eval_every",
        "eval_tasks",
    ],
    "rollout/test_sampling.py": ["threads", "parallel", "envs_per_task", "num_shards"],
    "rollout/test_remote.py": ["ray_workers", "ray_address", "worker_threads"],
    "runs/test_warm_start.py": ["init_from"],
    "sim/test_randomized.py": ["randomize"],
    "test_docs.py": ["format_strs"],
    "util/test_devices.py": ["device"],
    "util/test_logger.py": ["snapshot_mode", "snapshot_gap"],
}


def test_every_key_has_a_known_answer():
    elsewhere = [key for keys in ELSEWHERE.values() for key in keys]
    assert sorted(all_keys()) == sorted(
        [
            *IN_THE_UPDATE,
            *TRUST_REGION,
            *FACTS,
            *elsewhere,
            "inner_type",
            "exploration",
            "test_episodes",
        ]
    )
    for name, keys in ELSEWHERE.items():
        text = (Path(__file__).parents[1] / name).read_text("utf-8")
        assert [key for key in keys if key not in text] == [], name

"""Every derivative against an independent answer, in float64."""

import numpy as np
import pytest
import torch
from helpers import CONTEXT, META_ALGORITHMS, build, flat, sample_stages
from hypothesis import given
from hypothesis import strategies as st

from meta_rl.learn import losses
from meta_rl.learn.optim import Adam, conjugate_gradient
from meta_rl.learn.stage import Stage
from meta_rl.nets import kernels
from meta_rl.nets.distributions import Categorical, Gaussian
from meta_rl.rollout.workers.pool import Workers

pytestmark = pytest.mark.usefixtures("float64")

OPTIONS = {
    "plain": {},
    "two steps": {"num_inner_grad_steps": 2},
    "last layer": {"adapt_layers": "last"},
    "learned rates": {"trainable_inner_step_size": True},
    "discrete": {"env": "TabularMDPEnv", "entropy_bonus": 0.1},
    "module": {"network": "networks:Skip", "trainable_inner_step_size": True},
    "patterns": {"adapt_params": ["*bias", "log_std"], "state_dependent_std": True},
    "fixed length": {"normalize_inner_gradient": True, "adapt_layers": "last"},
    "context": CONTEXT | {"trainable_inner_step_size": True, "num_inner_grad_steps": 2},
    "ragged": {"env": "helpers:LineEnv", "normalization_scale": 2},
}


def frozen_dice(stage):
    """DiCE as a plain loop, its stop-gradient terms held at the sampling parameters."""
    batch = stage.batch
    scores = stage.log_prob - batch.old.log_prob(batch.actions)
    tau = [
        torch.stack([row[start : t + 1].sum() for t, start in enumerate(starts)])
        for row, starts in zip(scores, batch.starts, strict=True)
    ]
    return -stage.mean(batch.adjusted_rewards * torch.stack(tau).exp())


def objective_of(**keys):
    trainer = build(**keys)
    stages = sample_stages(trainer)
    return trainer.algo, stages, trainer.algo.objective(Workers.holding(*stages))


def assert_is_the_slope(gradient, objective, point):
    for seed in range(2):
        direction = torch.tensor(np.random.default_rng(seed).normal(size=len(point)))
        up, down = (objective.evaluate(point + h * direction)[0] for h in (1e-6, -1e-6))
        assert float(gradient @ direction) == pytest.approx((up - down) / 2e-6, rel=1e-5, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", META_ALGORITHMS)
def test_meta_gradient_matches_finite_differences(name, options, monkeypatch):
    algo, stages, objective = objective_of(algo=name, **OPTIONS[options])
    gradient = objective.gradient(algo.meta_params)
    public = flat(algo.meta_gradient(stages))
    np.testing.assert_array_equal(public, gradient[: len(public)])
    monkeypatch.setitem(losses.INNER_LOSSES, "dice", frozen_dice)
    monkeypatch.setattr(losses, "dice", frozen_dice)
    assert_is_the_slope(gradient, objective, algo.meta_params)


@pytest.mark.parametrize("clip_outer", [True, False])
def test_ppo_gradient_where_clips_and_penalties_bite(clip_outer):
    penalties = {"init_inner_kl_penalty": 0.7, "init_outer_kl_penalty": 0.4}
    algo, _, objective = objective_of(clip_outer=clip_outer, num_inner_grad_steps=2, **penalties)
    point = algo.meta_params + 0.2 * torch.randn(len(algo.meta_params))
    assert objective.evaluate(point)[1].min() > 0.01
    assert_is_the_slope(objective.gradient(point), objective, point)


@pytest.mark.parametrize("name", ["maml-vpg", "lvc-trpo", "vpg-dice", "promp"])
def test_first_order_gradient_is_the_gradient_at_the_adapted_parameters(name):
    algo, stages, objective = objective_of(algo=name, first_order=True)
    adapted = algo.policy.adapted.clone().requires_grad_()
    loss = losses.log_likelihood(Stage.of(algo.policy, adapted, stages[1], np.arange(4)))
    expected = torch.autograd.grad(loss.mean(), adapted)[0].sum(0)
    torch.testing.assert_close(objective.gradient(algo.meta_params), expected)
    algo.first_order = False
    assert not torch.allclose(objective.gradient(algo.meta_params), expected, atol=1e-4)


@pytest.mark.parametrize("options", [*OPTIONS.values(), {"first_order": True}], ids=str)
@pytest.mark.parametrize("name", ["maml-trpo", "trpo-dice"])
def test_hessian_product_equals_the_third_order_one(name, options):
    algo, stages, objective = objective_of(algo=name, **options)
    point = algo.meta_params.clone().requires_grad_()
    vector = torch.randn(len(point))
    kl = algo.unroll(point, stages, np.arange(4), exact=True)[-1].kl.mean()
    (slope,) = torch.autograd.grad(kl, point, create_graph=True)
    (expected,) = torch.autograd.grad(slope, point, vector)
    torch.testing.assert_close(objective.kl_hessian_product(algo.meta_params, vector), expected)


def test_natural_step_against_a_dense_solve():
    algo, _, objective = objective_of(algo="maml-trpo", cg_iters=200, cg_damping=0.1)
    point, eye = algo.meta_params, torch.eye(len(algo.meta_params))
    hessian = torch.stack([objective.kl_hessian_product(point, row) for row in eye]) + 0.1 * eye
    x = torch.linalg.solve(hessian, objective.gradient(point))
    expected = x * (2 * algo.step_size / (x @ hessian @ x)).sqrt()
    torch.testing.assert_close(
        algo.natural.full_step(objective, point), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("name", "share", "taken"), [("maml-trpo", 0.3, 2), ("npg", 0.25, 18)])
def test_a_sampled_fisher_is_that_of_the_chosen_items(name, share, taken):
    keys = {"cg_iters": 200, "cg_damping": 0.1, "fisher_share": share}
    algo, stages, objective = objective_of(algo=name, **keys)
    items = objective.workers.some((algo.seed, algo.itr), share).items(0)
    assert len(items) == taken
    point = algo.meta_params
    hessian = torch.autograd.functional.hessian(
        lambda p: algo.unroll(p, stages, items, exact=True)[-1].kl.sum() / taken, point
    ) + 0.1 * torch.eye(len(point))
    x = torch.linalg.solve(hessian, objective.gradient(point))
    expected = x * (2 * algo.step_size / (x @ hessian @ x)).sqrt()
    torch.testing.assert_close(
        algo.natural.full_step(objective, point), expected, atol=1e-4, rtol=0
    )


def test_kernels_to_second_order():
    a, b = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 4, 5, requires_grad=True)

    def layer(a, b):
        return kernels.tanh_(kernels.matmul(a, b))

    torch.testing.assert_close(layer(a, b), torch.tanh(a @ b))
    assert torch.autograd.gradcheck(layer, (a, b))
    assert torch.autograd.gradgradcheck(layer, (a, b))


@given(st.integers(0, 10**6))
def test_distributions_agree_with_torch(seed):
    torch.manual_seed(seed)
    library, (a, b, c, d, x) = torch.distributions, torch.randn(5, 7, 3)
    gaussians = [library.Independent(library.Normal(m, s.exp()), 1) for m, s in ((a, b), (c, d))]
    categoricals = [library.Categorical(logits=logits) for logits in (a, c)]
    for (old, new), (old_ref, new_ref), actions in [
        ((Gaussian(a, b), Gaussian(c, d)), gaussians, x),
        ((Categorical(a), Categorical(c)), categoricals, x.argmax(1)),
    ]:
        torch.testing.assert_close(old.log_prob(actions), old_ref.log_prob(actions))
        torch.testing.assert_close(old.entropy(), old_ref.entropy())
        torch.testing.assert_close(old.kl(new), library.kl_divergence(old_ref, new_ref))


def test_categorical_samples_follow_the_probabilities():
    probabilities = torch.tensor([0.1, 0.2, 0.7])
    noise = torch.tensor(Categorical.draw_noise(np.random.default_rng(0), (20_000, 3)))
    counts = Categorical(probabilities.log()).sample(noise).bincount()
    torch.testing.assert_close(counts / 20_000, probabilities, atol=0.01, rtol=0)


def test_adam_agrees_with_torch():
    ours, theirs = torch.ones(5), torch.ones(5, requires_grad=True)
    adam, reference = Adam(0.1, max_grad_norm=1.5), torch.optim.Adam([theirs], 0.1)
    for gradient in torch.randn(10, 5):
        ours, theirs.grad = adam.step(ours, gradient), gradient.clone()
        torch.nn.utils.clip_grad_norm_([theirs], 1.5)
        reference.step()
    torch.testing.assert_close(ours, theirs.detach(), atol=1e-5, rtol=0)


@given(st.integers(0, 10**6), st.integers(1, 8))
def test_conjugate_gradient_solves_positive_systems(seed, size):
    torch.manual_seed(seed)
    root, b = torch.randn(size, size), torch.randn(size)
    matrix = root @ root.T + torch.eye(size)
    x, curvature = conjugate_gradient(lambda v: matrix @ v, b, 50)
    torch.testing.assert_close(x, torch.linalg.solve(matrix, b), atol=1e-4, rtol=0)
    assert curvature == pytest.approx(float(x @ matrix @ x))

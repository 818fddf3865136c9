"""The inner step that fits a dynamics model."""

import numpy as np
import pytest
import torch
from helpers import TINY, build, sample_stages, stopped, timeless
from test_identify import GEARS, Slider

from meta_rl import Run, Workers, load_policy
from meta_rl.methods.maml.dynamics import model_error
from meta_rl.util.formats import read_csv

KEYS = {"algo": "cavia-dynamics", "env": "helpers:LineEnv", "context_size": 2, "inner_lr": 0.5}
KEYS |= {"estimator_sizes": [4], "critic_sizes": [4], "num_minibatches": 2}


def test_the_step_is_down_the_models_error_on_the_steps_within_episodes(float64):
    (trainer := build(**KEYS)).train()
    policy, episodes = trainer.policy, trainer.sampler.obtain_samples()
    assert len(set(np.diff(episodes.task_bounds))) > 1  # so that some tasks are padded
    adapted = trainer.algo.adapted(policy, episodes).adapted
    for task, paths in episodes.items():
        slopes = []
        for path in paths:
            seen, actions = torch.tensor(path["observations"]), torch.tensor(path["actions"])
            for t in range(len(seen) - 1):
                cause = torch.cat([policy.normalized(seen[t]), actions[t].clamp(-1, 1)])
                first, *others = policy.model(policy.params[policy.model_place], cause[None])[0]
                change = policy.change_normalizer(seen[t + 1] - seen[t])
                error = first + torch.stack(others) @ policy.params[-2:] - change
                slopes.append(2 * error * torch.stack(others))
        expected = policy.params[-2:] - 0.5 * torch.stack(slopes).mean(0)
        torch.testing.assert_close(adapted[task], torch.cat([policy.params[:-2], expected]))


def test_the_meta_gradient_equals_finite_differences(float64):
    (trainer := build(**KEYS, hidden_nonlinearity="tanh", model_weight=3)).train()
    algo, stages = trainer.algo, sample_stages(trainer)
    objective, params = algo.objective(Workers.holding(*stages)), algo.meta_params
    for way in 1e-6 * torch.randn(3, len(params)):
        ahead, behind = (objective.evaluate(params + sign * way)[0] for sign in (1, -1))
        slope = float(objective.gradient(params) @ way)
        assert (ahead - behind) / 2 == pytest.approx(slope, rel=1e-4)
    unrolled = algo.unroll(params.clone().requires_grad_(), stages, np.arange(4), exact=True)
    whole, algo.model_weight = algo.outer_loss(unrolled), 0
    torch.testing.assert_close(whole - algo.outer_loss(unrolled), 3 * model_error(unrolled[1]))


@pytest.mark.slow
def test_one_step_finds_the_motor_without_any_reward():
    keys = {"env": "test_identify:Slider", "n_itr": 15, "threads": 1, "learning_rate": 0.01}
    keys |= {"hidden_sizes": [16], "estimator_sizes": [16], "num_minibatches": 2, "context_size": 2}
    (run := Run.create("cheetah-motors", keys)).train()
    env = Slider()
    returns = run.test(deterministic=True, tasks=[env.example_task() | {"gear": g} for g in GEARS])
    table = read_csv(run.folder / "test/adaptation.csv")[1::2]
    assert returns[:, 1].min() > 6 and max(float(row["wrong_task_return"]) for row in table) < -4

    agent = load_policy(run.folder, deterministic=False)
    env.set_task(env.example_task() | {"gear": -1e-3})
    episode = {"observations": [env.reset(seed=0)[0]], "actions": []}
    for _ in range(10):
        episode["actions"].append(agent(episode["observations"][-1]))
        episode["observations"].append(env.step(episode["actions"][-1])[0])
    assert agent.adapt([episode]).to_torch()(torch.zeros(1, 1)).item() < -0.8


@pytest.mark.slow
@pytest.mark.parametrize("env", ["test_identify:Slider", "TabularMDPEnv"])
def test_it_resumes_exactly(env):
    keys = TINY | KEYS | {"env": env, "n_itr": 3}
    whole, half = (Run.create("cheetah-motors", keys) for _ in range(2))
    whole.train()
    (rest := Run.resume(stopped(half, 2))).train()
    np.testing.assert_equal(*(timeless(run.trainer.state_dict()) for run in (whole, rest)))

"""`init_from`"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CAVIA, IDENTIFY, PEARL, RL2, SAC, TINY, command, one_by_one

import meta_rl
from meta_rl import Run, Sweep
from meta_rl.runs import launchers

PLAIN = {"algo": "ppo", "num_minibatches": 2, "max_epochs": 1, "critic_epochs": 1}
SHARED = {"normalize_obs": True, "normalization_scale": 2, "hidden_nonlinearity": "relu"}


def made(folder, *layers, **keys):
    values = {k: v for layer in (TINY, SHARED, *layers, keys) for k, v in layer.items()}
    Path("config.json").write_text(json.dumps(values))
    return Run.create("config.json", None, folder)


def shown(kind):
    rules = [{"field": "body_mass", "names": ["torso"], kind: [1, 2]}]
    return PLAIN | {"env": "Hopper-v5", "randomize": rules, "observe_task": True}


def actions(run):
    agent = meta_rl.Agent(run.trainer.policy, run.trainer.env)
    return [agent(seen, 1.0) for seen in np.random.default_rng(0).normal(size=(4, 2))]


@pytest.mark.parametrize(
    ("old", "new", "critic"),
    [
        (PLAIN, PLAIN, True),
        (PLAIN, PLAIN | {"critic_sizes": [3]}, False),
        (PLAIN, RL2 | {"meta_batch_size": 2}, False),
        (PLAIN, IDENTIFY, False),
        (PLAIN, CAVIA | {"conditioning": "multiply"}, False),
        (CAVIA, CAVIA, True),
        (RL2, RL2, True),
        (IDENTIFY, IDENTIFY, True),
        (SAC, SAC, True),
        (SAC, PEARL | {"env": "MetaPointGoalEnv"}, False),
    ],
)
def test_a_new_run_acts_as_the_old_one_and_outlives_it(old, new, critic):
    (source := made("old", old)).train()
    run, twin = (made(name, new, init_from="old", seed=2) for name in ("new", "twin"))
    np.testing.assert_allclose(actions(run), actions(source), atol=1e-6)
    origin = json.loads(Path("new/init_from.json").read_text())
    assert (origin["critic"], origin["n_timesteps"]) == (critic, source.trainer.n_timesteps)
    assert run.trainer.n_timesteps == run.trainer.algo.adam.steps == 0
    shutil.rmtree("old")
    twin.train()
    assert command("resume", "new") == 0
    assert torch.equal(Run.open("new").trainer.policy.params, twin.trainer.policy.params)


def test_the_critic_and_the_step_sizes_come_too():
    (source := made("old", CAVIA, inner_lr=1)).train()
    ours, theirs = made("new", CAVIA, init_from="old", inner_lr=2).trainer, source.trainer
    torch.testing.assert_close(ours.algo.rule.step_sizes, 2 * theirs.algo.rule.step_sizes)
    critics = [each.processor.critic for each in (ours, theirs)]
    assert torch.equal(*(critic.weights.params for critic in critics))
    assert critics[0].scale.mean == critics[1].scale.mean and not critics[0].weights.adam.steps


def test_a_new_context_can_still_be_learned():
    made("old", PLAIN).train()
    (run := made("new", CAVIA, init_from="old")).train()
    returns = run.test(tasks=2)
    assert (returns[:, 0] != returns[:, 1]).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (PLAIN, {"env": "helpers:LineEnv"}, "observations of size 2 and actions of size 2, but"),
        (PLAIN, {"hidden_sizes": [5, 5]}, "needs hidden_sizes=[5]"),
        (PLAIN, {"normalization_scale": 1}, "needs normalization_scale=2.0"),
        (PLAIN, {"normalize_obs": False}, "needs normalize_obs=true"),
        (PLAIN | {"output_nonlinearity": "tanh"}, RL2, 'needs output_nonlinearity="tanh"'),
        (PLAIN, SAC, "does not fit algo=sac"),
        (RL2, PLAIN, "does not fit algo=ppo"),
        (CAVIA, PLAIN, "needs context_size=3"),
        (shown("add"), shown("scale"), "was shown other entries"),
        (None, PLAIN, "there is no run folder old"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused_before_any_work(old, new, message):
    if old:
        made("old", old).train()
    with pytest.raises(meta_rl.UserError) as refusal:
        made("new", new, init_from="old")
    assert message in str(refusal.value) and not Path("new").exists()


@pytest.mark.slow
def test_a_report_shows_the_steps_that_came_before(monkeypatch):
    monkeypatch.setattr(launchers, "on_this_machine", one_by_one)
    (first := made("first")).train()
    (second := made("second", init_from="first")).train()
    steps = first.trainer.n_timesteps + second.trainer.n_timesteps
    Sweep("config.json", {"init_from": [None, "second"], "seed": [1, 2]}, "study").run()
    table = meta_rl.report("study", tasks=2)
    assert list(table["earlier_steps"]) == [0, steps] and list(table["seeds"]) == [2, 2]

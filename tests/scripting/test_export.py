"""An exported policy takes the agent's actions."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import CAVIA, IDENTIFY, ONE, PEARL, RL2, RMA, SAC, TINY, VALOR, VARIBAD, build, command
from torch import nn

from meta_rl import Agent, Run, load_policy
from meta_rl.methods.identify.estimators import eliminated
from meta_rl.sim.history import present_space

DYNAMICS = IDENTIFY | {"identify_from": "dynamics", "belief_size": 3, "forgetting": 0.1}
KINDS = {
    "cavia": CAVIA,
    "valor": VALOR,
    "sac": SAC,
    "oracle": ONE | {"env": TINY["env"], "observe_task": True, "history": 2},
    "history": {"env": "GridworldEnv", "history": 3},
    "rl2": RL2 | {"env": "GridworldEnv", "trial_episodes": 2},
    "fast-weights": RL2 | {"memory": "fast-weights", "history": 2},
    "varibad": VARIBAD,
    "identify": IDENTIFY | {"env": "sliding:Mass", "sees_reward": False},
    "dynamics": DYNAMICS,
    "rma": RMA,
    "pearl": PEARL,
}
KINDS["identify"]["randomize"] = [{"field": "actuator_gear", "choose": [1, -1]}]


class Branching(nn.Linear):
    def __init__(self, shape, outputs):
        super().__init__(shape[0], outputs)

    def forward(self, x):
        return super().forward(x if x.abs().max() < 1e9 else 0 * x)


def assert_acts_like(agent, call, names, state_size):
    """Over four episodes of 25 steps, so that a trial ends too. `call` takes a dict of arrays."""
    space, rng = present_space(agent.env), np.random.default_rng(0)
    state, actions = np.zeros((1, state_size), np.float32), []
    space.seed(0)
    for t in range(100):
        observation, reward, done = space.sample(), rng.normal(), t % 25 == 0
        given = {"observation": np.float32([observation]), "reward": np.float32([reward])}
        given |= {"state": state, "done": np.array([done])}
        (action,), *rest = call({name: given[name] for name in names})
        state = rest[0] if rest else state
        np.testing.assert_allclose(action, agent(observation, reward, done), atol=1e-4)
        actions.append(action)
    assert np.ptp(actions) > 0.01


def in_torch(module):
    def call(given):
        found = module(*map(torch.tensor, given.values()))
        return [part.detach().numpy() for part in (found if type(found) is tuple else [found])]

    return call


@pytest.mark.parametrize("kind", KINDS)
def test_to_torch_covers_every_method(kind):
    (trainer := build(**KINDS[kind], output_gain=1)).train()
    module = (agent := Agent(trainer.policy, trainer.env, True, trainer)).to_torch()
    size = getattr(module, "state_size", 0)
    names = ["observation", "state", "done", "reward"][: 4 if size else 1]
    assert_acts_like(agent, in_torch(module), names, size)
    assert bool(size) == (kind not in ("cavia", "valor", "sac"))


def test_an_agent_that_was_shown_episodes_exports_what_it_remembers():
    (trainer := build(**RL2, output_gain=1)).train()
    episode = {"observations": np.ones((3, 2)), "actions": np.zeros((3, 2)), "rewards": [1, 5, 2]}
    agent = Agent(trainer.policy, trainer.env, True, trainer).adapt([episode])
    module, names = agent.to_torch(), ["observation", "state", "done", "reward"]
    assert_acts_like(agent, in_torch(module), names, module.state_size)


IN_FILES = [("dynamics", "onnx"), ("rl2", "onnx"), ("rma", "onnx"), ("identify", "pt2")]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "suffix"), IN_FILES)
def test_the_command_writes_a_file_for_any_number_of_robots(kind, suffix, capsys):
    (run := Run.create("promp", TINY | KINDS[kind] | {"output_gain": 1})).train()
    assert command("export", run.folder, "--out", f"new/policy.{suffix}") == 0
    names = ["observation", "state", "done", "reward"][: 3 if kind == "identify" else 4]
    assert f"from {', '.join(names)} to action and next_state" in capsys.readouterr().out
    if suffix == "pt2":
        call = in_torch(torch.export.load("new/policy.pt2").module())
    else:
        session = onnxruntime.InferenceSession("new/policy.onnx")
        call = lambda given: session.run(["action", "next_state"], given)  # noqa: E731
    agent = load_policy(run.folder)
    assert_acts_like(agent, call, names, agent.to_torch().state_size)


def test_a_failed_export_names_its_cause_and_leaves_no_file(capsys, monkeypatch):
    keys = {key: value for key, value in ONE.items() if key != "hidden_sizes"}
    (run := Run.create("ppo", keys | {"network": Branching})).train()
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    causes = {
        "pt2": "module Branching cannot be exported",
        "onnx": "[export]",
        "h5": "ends in .onnx",
    }
    for suffix, cause in causes.items():
        assert command("export", run.folder, "--out", f"policy.{suffix}") == 2
        said = capsys.readouterr().err
        assert cause in said and said.count("\n") < 6 and not list(Path().glob("*policy*"))


def test_elimination_solves_what_torch_does(float64):
    root, right = torch.randn(3, 5, 5), torch.randn(3, 5, 1)
    matrix = root @ root.mT + torch.eye(5)
    torch.testing.assert_close(eliminated(matrix, right), torch.linalg.solve(matrix, right))

"""RMA, `history`, and following a task that changes."""

import numpy as np
import pytest
import torch
from helpers import IDENTIFY, ONE, RMA, TINY, build, command
from sliding import REVERSED
from torch.nn.functional import conv1d

from meta_rl import Episodes, Run, UserError, load_policy, make_env
from meta_rl.data.changes import OFFSETS, Change
from meta_rl.methods.rma import CHANNELS, KERNEL, STRIDE, WINDOW, Student
from meta_rl.nets.network import unflatten
from meta_rl.sim.history import History
from meta_rl.util.formats import read_csv

LEARNS = {"env": "sliding:Mass", "sees_reward": False, "threads": 1, "hidden_sizes": [16]}
LEARNS |= {"estimator_sizes": [32], "critic_sizes": [8], "critic_epochs": 1, "n_itr": 20}
LEARNS |= {"learning_rate": 0.01, "num_minibatches": 2, "critic_minibatches": 4}


def test_the_student_is_a_convolution_over_time(float64):
    student, x = Student(3, 2), torch.randn(4, WINDOW, 3)
    params = 0.1 * torch.randn(student.size)
    first, bias, *middle, last, last_bias = unflatten(params, student.shapes).values()
    y = (x @ first + bias).relu().mT
    for kernel, bias in zip(middle[::2], middle[1::2], strict=True):
        y = conv1d(y, kernel.T.reshape(CHANNELS, CHANNELS, KERNEL), bias, STRIDE).relu()
    torch.testing.assert_close(student(params, x), y.mT.flatten(1) @ last + last_bias)


@pytest.mark.parametrize(("share", "moves"), [(0.9, True), (0, False)])
def test_the_teacher_learns_only_in_its_share_of_the_run(share, moves):
    trainer, rows = build(**RMA, teacher_share=share), []
    place = trainer.policy.places["teacher"]
    before = trainer.policy.params[place].clone()
    trainer.train(rows.append)
    assert trainer.policy.params[place].equal(before) != moves and not trainer.policy.teaching


def test_the_student_takes_over_and_beats_the_wrong_task():
    keys = {"randomize": [REVERSED | {"at_step": None}], "n_itr": 30, "teacher_share": 0.25}
    (run := Run.create("rma", LEARNS | keys)).train()
    assert run.test()[:, 1].mean() > 0.7  # full force the right way earns 1.8, and a guess 0
    rows = read_csv(run.folder / "test/adaptation.csv")
    assert np.mean([float(row["wrong_task_return"] or 0) for row in rows]) < 0


def test_a_teacher_with_nothing_to_be_told_is_refused():
    with pytest.raises(UserError, match="the teacher of rma needs tasks with numbers"):
        build(**RMA, env="FreePointEnv")


def test_identify_follows_a_change_and_its_test_draws_that():
    keys = {"randomize": [REVERSED | {"at_step": [8, 16]}], "max_path_length": 32, "n_itr": 25}
    keys |= {"steps_per_env": 16, "meta_batch_size": 64, "forgetting": 0.3, "trial_episodes": 1}
    (run := Run.create("identify", LEARNS | keys | {"estimator_learning_rate": 0.01})).train()
    assert command("test", run.folder, "--steps", 0) == 0
    rows = read_csv(run.folder / "test/change.csv")
    followed = {int(row["time"]): float(row["estimate:actuator_gear"]) for row in rows}
    assert followed[0] < 0.15 and followed[8] > 0.6 and (run.folder / "test/change.png").exists()
    usual = Run.create(
        "identify", TINY | IDENTIFY | {"env": "sliding:Mass", "randomize": [REVERSED]}
    )
    assert usual.experiment.settings["forgetting"] == 0.15


def test_the_curves_around_a_change_by_hand():
    def path(rewards, ending):
        blank = np.zeros((len(rewards), 1))
        return [{"observations": blank, "actions": blank, "rewards": rewards, "ending": ending}]

    tasks = [path([1, 2, 3], 1), path([10, 20, 30, 40], 2), path([7], 1), path([9] * 4, 2)]
    timelines = np.array([[0, 1, 1], [0, 1, 1], [0, 1, 1], [1, 1, 1]])[..., None]
    timelines[0, 2] = 2  # the third falls before its change, and the fourth has none
    change = Change.of(["gear"], timelines, {0: Episodes.of(dict(enumerate(tasks)))}, None)
    near = (OFFSETS >= -2) & (OFFSETS <= 3)
    assert change.episodes == 2 and change.curves[0]["reward"][near].tolist() == [
        1,
        6,
        11.5,
        15,
        20,
        0,
    ]
    assert change.curves[0]["fallen"][near].tolist() == [0, 0, 0, 0.5, 0.5, 1]


def test_a_history_by_hand():
    env = History(make_env("helpers:CountingEnv"), 2)
    for _ in range(2):
        seen = [env.reset()[0], *(env.step(np.array([a]))[0] for a in (0.5, -0.25))]
        assert np.array(seen).tolist() == [[0, 0, 0, 0], [0, 0, 0.5, 1], [0.5, 1, -0.25, 2]]
    with pytest.raises(UserError, match="up to 20,000 numbers"):
        History(env, 10**6)


@pytest.mark.parametrize("keys", [ONE, {"observe_task": True}, {"env": "GridworldEnv"}], ids=str)
def test_an_agent_keeps_the_history_that_training_had(keys):
    (run := Run.create("promp", TINY | {"history": 3} | keys)).train()
    agent, sampler = load_policy(run.folder), run.trainer.sampler.for_purpose("test", 1)
    sampler.deterministic = True
    episodes, past = sampler.obtain_samples(), run.trainer.env.get_wrapper_attr("past_size")
    taken = run.trainer.env.env_actions(episodes.actions)
    size = run.collect(1).observations.shape[1]
    for seen, time, action in zip(episodes.observations, episodes.times, taken, strict=True):
        assert len(seen) == past + size
        np.testing.assert_allclose(agent(seen[past:], done=not time), action, atol=1e-6)

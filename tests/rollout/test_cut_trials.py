"""`steps_per_env` with tasks and with memory: a trial that is cut goes on as if it were not."""

import numpy as np
import pytest
import torch
from helpers import IDENTIFY, ONE, PEARL, RL2, RMA, TINY, VARIBAD, build, stopped, trained
from sliding import EVERYTHING, REVERSED

from meta_rl import Run, Shard, UserError, Workers
from meta_rl.data.samples import TrialSamples
from meta_rl.methods.identify.policy import raw_steps
from meta_rl.methods.rma import windows_of

CUT = TINY | {"env": "sliding:Servo", "randomize": EVERYTHING, "rollouts_per_meta_task": 2}
CUT |= {"steps_per_env": 5, "n_itr": 5}
METHODS = [ONE | CUT | {"history": 2}, *(CUT | each for each in (RL2, VARIBAD, IDENTIFY, RMA))]


def batches(trainer, count):
    """Each with the tasks of a new iteration, and the same policy."""
    trainer.sampler.close()
    for _ in range(count):
        trainer.sampler.update_tasks()
        yield trainer.sampler.obtain_samples()


def by_slot(parts):
    """Arrays [slots × 5, ...] of some batches as [slots, steps, ...]."""
    return np.hstack([part.reshape(8, 5, *part.shape[1:]) for part in parts])


@pytest.mark.parametrize("keys", METHODS, ids=lambda keys: keys["algo"])
def test_one_seed_gives_one_result_after_a_resume_and_on_any_workers(keys, float64):
    whole, _ = trained(**keys)
    (run := Run.resume(stopped(Run.create("ppo", keys), 2), {"threads": 2})).train()
    np.testing.assert_array_equal(run.trainer.algo.meta_params, whole)
    np.testing.assert_allclose(trained(**keys, num_shards=3)[0], whole, atol=1e-7)


def test_a_task_lasts_for_a_trial_and_its_label_changes_at_its_step():
    trainer = build(**CUT | IDENTIFY | {"env": "sliding:Mass", "randomize": [REVERSED]})
    found = list(batches(trainer, 7))
    gears = by_slot(each.labels[:, 0] for each in found)
    forces = by_slot(each.actions[:, 0].clip(-1, 1) for each in found)
    speeds = by_slot(each.changes[:, 1] for each in found)
    np.testing.assert_allclose(speeds, 0.05 * gears * forces, atol=1e-6)
    trials = gears[:, :24].reshape(8, 2, 2, 6)  # two trials of two episodes
    assert (trials[:, :, 0] == trials[:, :, 1]).all() and (trials[:, 0] != trials[:, 1]).any()
    assert (trials[..., 0] == 1).all() and set(trials[..., -1].ravel()) == {1, -1}


def test_the_estimate_forgets_by_its_share_and_not_at_a_cut(float64):
    (trainer := build(**CUT | IDENTIFY, forgetting=0.3)).train()
    policy, found = trainer.policy, list(batches(trainer, 5))
    steps = [policy.steps(*map(policy.tensor, raw_steps(each).values())) for each in found]
    params = policy.params[policy.places["estimator"]]
    evidence = torch.tensor(by_slot(policy.estimator.evidence(params, s).numpy() for s in steps))
    acted_on, sums = by_slot(each.agent_infos["estimate"] for each in found), 0
    for t in range(25):
        sums = 0.7 * sums + evidence[:, t - 1] if t % 12 else 0 * evidence[:, 0]
        np.testing.assert_allclose(acted_on[:, t], policy.estimator.estimate(sums), atol=1e-6)


def test_the_students_windows_are_those_that_it_acted_on():
    (trainer := build(**CUT | RMA)).train()
    policy = trainer.policy
    for episodes in batches(trainer, 4):
        table, windows = windows_of(episodes)
        z = policy.student(policy.params[policy.places["estimator"]], policy.tensor(table[windows]))
        np.testing.assert_allclose(z, episodes.agent_infos["estimate"], atol=1e-6)


def test_a_memory_is_replayed_from_where_it_was_cut_and_the_critic_values_the_rest(float64):
    (trainer := build(**CUT | RL2, discount=0.5, gae_lambda=0)).train()
    processor, policy, values, advantages, rewards = trainer.processor, trainer.policy, [], [], []
    for episodes in batches(trainer, 5):
        worker = Shard(trainer.sampler, [samples := TrialSamples(episodes)])
        processor._add_advantages(worker)
        (stage,) = trainer.algo.unroll(policy.params, [samples], np.arange(samples.num_items), True)
        np.testing.assert_allclose(stage.memory[0], episodes.agent_infos["memory"], atol=1e-6)
        advantages.append(samples.targets["advantages"])
        values.append(samples.targets["values"] - advantages[-1])
        rewards.append(episodes.rewards)
    values, advantages, rewards = map(by_slot, (values, advantages, rewards))
    following = values[:, 1:] * (np.arange(1, 25) % 18 > 0)
    expected = rewards[:, :-1] + 0.5 * following - values[:, :-1]
    np.testing.assert_allclose(advantages[:, :-1], expected, atol=1e-5)
    assert "{}TrialReturn" not in processor.process(Workers([worker]))


def test_long_episodes_of_a_body_are_cut_unless_the_batch_is_sized_for_whole_ones():
    keys = {"env": "sliding:Mass", "randomize": [REVERSED], "max_path_length": 20_000}
    assert Run.create("identify", keys).experiment.settings["steps_per_env"] == 24
    keys["max_path_length"] = 300
    assert not Run.create("blind", keys | {"meta_batch_size": 8}).trainer.sampler.steps_per_env
    with pytest.raises(UserError, match="steps_per_env does not apply to algo=promp"):
        Run.create("promp", keys | {"steps_per_env": 5})


def test_a_method_that_files_steps_under_their_task_refuses_cut_trials():
    trainer = build(**PEARL)
    trainer.sampler.steps_per_env = 5
    with pytest.raises(UserError, match="PEARL learns from whole episodes"):
        trainer.train()


def test_a_cut_batch_logs_means_over_steps_and_no_figure_of_an_episode():
    _, (row,) = trained(**ONE | {"env": "Go1Env", "n_itr": 1, "max_path_length": 400})
    assert 0.3 < row["Step_0-measured_speed_error"] < 1.2 and "Step_0-fell" not in row

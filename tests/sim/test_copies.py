"""A copy of an env behaves like it, or is refused."""

import threading
from types import SimpleNamespace

import gymnasium
import joblib
import numpy as np
import pytest
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.utils import EzPickle
from helpers import TINY, LineEnv, command, trained

from meta_rl import GaussianMLPPolicy, MAMLSampler, Run, UserError, check_env, make_env
from meta_rl.envs import HopperRandParamsEnv
from meta_rl.sim import batches
from meta_rl.sim.batches import make_batch
from meta_rl.sim.looped.copies import copier


class Heavier(HopperEnv):
    def __init__(self, gravity=-9.81):
        super().__init__(terminate_when_unhealthy=False)
        self.model.opt.gravity[2] = gravity

    def sample_tasks(self, n):
        return list(np.random.uniform(1, 9, n))

    def set_task(self, task):
        self.model.body_mass[1] = task

    def get_task(self):
        return float(self.model.body_mass[1])


class Viewing(Heavier):
    """A view is parted from its model by any copy of the attributes."""

    def __init__(self):
        super().__init__()
        self.masses = self.model.body_mass

    def set_task(self, task):
        self.masses[1] = task


class Bound(LineEnv):
    def __init__(self):
        self.reward = lambda: -abs(self.x[0] - self.goal)

    def step(self, action):
        x, _, *rest = super().step(action)
        return x, self.reward(), *rest


class Locked(LineEnv):
    def __init__(self):
        self.lock = threading.Lock()


class Sharing(LineEnv):
    shared = np.zeros(1)
    x = property(lambda self: self.shared.copy(), lambda self, x: self.shared.put(0, x))


class Maze(LineEnv):
    """Its constructor draws a layout that no seed decides."""

    def __init__(self):
        self.wind = np.random.default_rng().uniform(-0.1, 0.1)

    def step(self, action):
        return super().step(action + self.wind)


class Rebuilt(Locked, EzPickle):
    """Only its own way of pickling can copy it."""

    def __init__(self):
        Locked.__init__(self), EzPickle.__init__(self)
        self.bonus_after_an_hour = 1.0


def edited():
    env = Heavier(gravity=-3)
    env.model.dof_damping[3:] = 9
    return gymnasium.wrappers.TimeLimit(env, 50)


def assert_sampled_as_played(env, parallel=False):
    tasks = env.get_wrapper_attr("sample_tasks")(2)
    batch, ids = make_batch(env, 2, 2, parallel), np.arange(2)
    actions = np.random.uniform(-0.02, 0.02, (8, 2, *env.action_space.shape)).astype("f4")
    batch.set_tasks(tasks)
    batch.reset(ids, ids + 5)
    steps = [batch.step(ids, action, np.zeros((2, 1), int)) for action in actions]
    batch.close()
    for i, task in enumerate(tasks):
        env.get_wrapper_attr("set_task")(task)
        env.reset(seed=i + 5)
        for action, step in zip(actions[:, i], steps, strict=True):
            observation, reward, *_ = env.step(action.astype(env.action_space.dtype))
            np.testing.assert_array_equal(step.observations[i], observation)
            assert step.rewards[i] == reward


RECIPES = [lambda kind=kind: make_env(kind) for kind in (Viewing, Bound, Locked, Maze, edited)]


@pytest.mark.parametrize("make", [edited, Maze, Rebuilt, *RECIPES])
def test_copies_play_what_the_env_plays(make):
    assert_sampled_as_played(make())


@pytest.mark.slow
@pytest.mark.parametrize("make", [edited, RECIPES[0]])
def test_so_do_copies_in_other_processes(make):
    assert_sampled_as_played(make(), parallel=True)


@pytest.mark.parametrize("make", [edited, lambda: make_env(Heavier)])
def test_a_later_edit_reaches_later_copies(make):
    copier(env := make())
    env.unwrapped.model.opt.gravity[2] = 5
    assert copier(env)().unwrapped.model.opt.gravity[2] == 5


def with_lost_edit():
    env = Rebuilt()
    env.bonus_after_an_hour = 2.0
    return env


@pytest.mark.parametrize("make", [Viewing, Bound, Locked, Sharing, with_lost_edit])
def test_an_object_that_cannot_be_copied_is_refused_with_the_remedy(make):
    sizes = make().observation_space.shape[0], make().action_space.shape[0]
    for use in (check_env, lambda env: MAMLSampler(env, GaussianMLPPolicy(*sizes), 2, 2, 5)):
        with pytest.raises(UserError, match=r"cop.*make_env\(function\)"):
            use(make())


def test_copies_that_share_their_state_may_only_run_alone():
    with pytest.raises(UserError, match="own attributes"):
        Run.create("point", TINY | {"env": Sharing})
    alone = TINY | {"meta_batch_size": 1, "envs_per_task": 1}
    np.testing.assert_equal(
        trained(**alone | {"env": Sharing}), trained(**alone | {"env": LineEnv})
    )


def test_the_users_object_keeps_its_task_and_generator():
    env, twin = LineEnv(), LineEnv()
    for each in (env, twin):
        each.set_task(0.25), each.reset(seed=3)
    check_env(env)
    assert env.get_task() == 0.25 and env.reset()[0] == twin.reset()[0]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"env": Heavier, "env_args": {"gravity": 4}}, {"env": edited}])
def test_a_snapshot_holds_the_env_that_was_trained_on(keys):
    run = Run.create("point", TINY | keys)
    run.train()
    models = [
        env.unwrapped.model
        for env in (joblib.load(run.folder / "params.pkl")["env"], run.trainer.env)
    ]
    assert models[0].opt.gravity[2] == models[1].opt.gravity[2] != -9.81
    assert command("resume", run.folder, "n_itr=3") == 0


@pytest.mark.parametrize("keys", [{}, {"envs_per_task": 2}])
def test_heavy_envs_play_in_turns_to_the_same_result(keys, monkeypatch):
    wanted = trained(env=LineEnv, **keys)
    monkeypatch.setattr(batches, "weight", lambda env: batches.COPIES_BYTES // 5)
    np.testing.assert_equal(trained(env=LineEnv, **keys), wanted)


def test_800_episodes_of_a_heavy_env_take_few_copies():
    env = LineEnv()
    env.textures = np.zeros(15 * 10**6, np.uint8)
    sampler = MAMLSampler(env, GaussianMLPPolicy(1, 1), 20, 40, 2)
    assert len(sampler.obtain_samples().lengths) == 800
    assert len(sampler.envs.batch.envs) == 17


class Lifting(HopperRandParamsEnv):
    def set_task(self, task):
        super().set_task(task)
        self.model.opt.gravity[2] = self.pull


def test_an_edit_to_a_familys_model_counts_at_once():
    env, heights = Lifting(), []
    for env.pull in (-9.81, 30, -9.81):
        env.set_task(env.get_task())
        env.reset(seed=0)
        heights.append([env.step(np.zeros(3))[0][0] for _ in range(10)])
    assert heights[0] == heights[2] and heights[1][-1] > heights[0][-1] + 0.3
    env.reset(seed=0)
    first = [env.step(np.zeros(3))[0][0] for _ in range(5)]
    env.model.geom_rgba[0, 0] = 0.3  # which changes no physics, and must not restart the episode
    assert first + [env.step(np.zeros(3))[0][0] for _ in range(5)] == heights[0]


class Configured(LineEnv):
    def __init__(self):
        self.parts = [SimpleNamespace(bonus=0.0)]


def test_an_edit_deep_inside_reaches_the_copies():
    env = make_env(Configured)
    env.parts[0].bonus = 100.0
    assert copier(env)().parts[0].bonus == 100


def test_what_a_recipe_cannot_repeat_is_refused():
    copier(env := make_env(Maze))
    assert "another env.wind each time" in batches.unfit_for_a_run(env)
    env = make_env(Locked)
    env.bonus_after_an_hour = 2.0
    with pytest.raises(UserError, match=r"lack the change to env\.bonus_after_an_hour"):
        copier(env)


def test_an_episode_that_was_played_is_no_edit():
    env = make_env(Locked)
    env.reset(seed=4), env.step(np.ones(1))
    assert_sampled_as_played(env)

"""`check_env`"""

import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import LineEnv

from meta_rl import (
    UserError,
    check_env,
)


def broken(**methods):
    return type("Broken", (LineEnv,), methods)()


def redraw(self, **options):
    self.goal = 0.5
    return LineEnv.reset(self, **options)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (broken(reset=redraw), "reset changes the task"),
        (broken(step=lambda self, a: (self.x, 0.0, False, False, {})), "task changes nothing"),
        (broken(reset=lambda self, **_: LineEnv.reset(self)), "two different episodes"),
        (broken(step=lambda self, a: LineEnv.step(self, np.random.rand(1))), "np.random"),
        (
            broken(sample_tasks=lambda self, n: np.random.default_rng().random(n)),
            "ignores the seed",
        ),
        (broken(sample_tasks=lambda self, n: [0.5]), "returned 1 tasks"),
        (broken(set_task=lambda self, task: None), "get_task returns"),
        (broken(observation_space=spaces.Box(0, 1, (3,))), r"shape \(1,\), not \(3,\)"),
        (broken(action_space=spaces.Text(2)), "MultiDiscrete or MultiBinary"),
        (broken(step=lambda self, a: (self.x, 0.0, False, {})), "Change two lines"),
        (broken(reset=lambda self: np.zeros(1)), "Change two lines"),
        (broken(__init__=lambda self: setattr(self, "lock", threading.Lock())), "picklable"),
        (gymnasium.make("CartPole-v1"), "lacks the method sample_tasks"),
    ],
)
def test_check_env_explains_what_is_wrong(env, message):
    with pytest.raises(UserError, match=message):
        check_env(env, steps=5)

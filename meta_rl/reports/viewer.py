"""`meta-rl view`: a policy live in MuJoCo's viewer."""

import contextlib
import copy
import itertools
import queue
import time
from collections.abc import Iterator
from typing import Any

import mujoco

from meta_rl.data.env_facts import env_name, mujoco_data
from meta_rl.reports.playing import Player
from meta_rl.reports.scenes import body_of
from meta_rl.runs.run import Run
from meta_rl.runs.testing import Plan
from meta_rl.scripting.agent import Agent
from meta_rl.sim.mujoco.camera import framing
from meta_rl.sim.mujoco.graphics import has_screen
from meta_rl.sim.mujoco.models import quiet_mujoco
from meta_rl.sim.mujoco.physics import MujocoFamily
from meta_rl.util.digits import shown
from meta_rl.util.errors import UserError

ENTER, BACKSPACE = 257, 259  # GLFW's codes. The viewer has a use for every letter.
LOOKS = "geom_size", "geom_pos", "geom_rgba", "geom_matid", "body_pos", "body_quat"


def view(run: Run, deterministic: bool = False) -> Iterator[str]:
    """Plays the test's tasks in real time until the window is closed. Yields lines to show."""
    body = body_of(run.experiment.settings)
    if not isinstance(body.unwrapped, MujocoFamily) and mujoco_data(body) is None:
        raise UserError(f"{env_name(body)} has no MuJoCo model to view: `meta-rl video` films it")
    if not has_screen():
        raise UserError("there is no display here: `meta-rl video` films a policy without one")
    test, trainer, keys = run.planned(Plan()), run.trainer, queue.SimpleQueue[int]()
    player = Player(Agent(trainer.policy, trainer.env, deterministic, trainer), body)
    player.set_task(test.tasks[0])
    player.env.reset(seed=0)
    model, data = _simulation(body.unwrapped)
    with contextlib.closing(body), _window(model, data, keys) as window:
        yield "Enter: the next task. Backspace: wipe the policy's memory. Close the window to stop."
        number, key = 0, ENTER
        for seed in itertools.count():
            for t, (total, _) in enumerate(player.episode(seed, test.path_length, key != ENTER)):
                _show(window, model, data, body.unwrapped, new=not t)
                key, said = 0 if keys.empty() else keys.get(), shown(total, 1)
                if not window.is_running():
                    return
                if key == BACKSPACE:
                    player.agent.reset()
                    yield "Its memory is wiped."
                if key == ENTER:
                    break
            yield f"Task {number}: return {said} in {t} steps"
            if key == ENTER:
                player.set_task(test.tasks[number := (number + 1) % len(test.tasks)])


def _simulation(body: Any) -> tuple[mujoco.MjModel, mujoco.MjData]:
    """Copies, since the viewer writes to its own."""
    if not isinstance(body, MujocoFamily):
        return copy.copy(body.model), copy.copy(mujoco_data(body))
    model, data = body.simulation()
    body.paint(model, body.get_task())
    return model, data


@contextlib.contextmanager
def _window(
    model: mujoco.MjModel, data: mujoco.MjData, keys: queue.SimpleQueue[int]
) -> Iterator[Any]:
    from mujoco.viewer import launch_passive  # which loads GLFW

    try:
        window = launch_passive(
            model, data, key_callback=keys.put, show_left_ui=False, show_right_ui=False
        )
    except RuntimeError as error:  # on macOS, it asks for mjpython
        raise UserError(f"{error}. `meta-rl video` needs no window") from None
    with window, quiet_mujoco():
        frame = framing(model, [data.qpos.copy()])
        window.cam.lookat[:], window.cam.distance = frame.centre, 3 * frame.radius
        window.cam.elevation = frame.elevation
        if frame.followed is not None:
            window.cam.type, window.cam.trackbodyid = (
                mujoco.mjtCamera.mjCAMERA_TRACKING,
                frame.followed,
            )
        yield window


def _show(window: Any, model: mujoco.MjModel, data: mujoco.MjData, body: Any, new: bool) -> None:
    """The body as it stands, for as long as a step lasts."""
    with window.lock():
        if new:
            of_task = _simulation(body)[0]
            for field in LOOKS:
                getattr(model, field)[:] = getattr(of_task, field)
        data.qpos[:] = body.qpos if isinstance(body, MujocoFamily) else mujoco_data(body).qpos
        mujoco.mj_forward(model, data)
    window.sync()
    time.sleep(body.dt - time.monotonic() % body.dt)

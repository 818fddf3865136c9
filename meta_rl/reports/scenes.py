"""Pictures of one env as it is stepped: a MuJoCo body, a point's track, or the env's own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from meta_rl.data.env_facts import Env, env_name, mujoco_data
from meta_rl.envs.point import draw_track
from meta_rl.runs.envs import make_env, speed_up
from meta_rl.runs.settings import Settings
from meta_rl.sim.family import TaskFamily
from meta_rl.sim.mujoco.graphics import require_graphics
from meta_rl.sim.mujoco.physics import MujocoFamily
from meta_rl.util.errors import UserError


class Scene:
    """`capture` notes the env's state at each step; `painter` turns such notes into pictures."""

    def __init__(self, env: Env, size: int) -> None:
        self.env, self.size = env, size
        self.body: Any = env.unwrapped
        self.dt = getattr(env.unwrapped, "dt", 0) or 1 / env.metadata.get("render_fps", 20)

    def capture(self) -> Any:
        try:
            picture = Image.fromarray(np.asarray(self.env.render()))
        except Exception as error:
            raise UserError(f"{env_name(self.env)} failed to draw itself: {error}") from None
        return ImageOps.pad(picture, (self.size, self.size), color="white")

    @contextlib.contextmanager
    def painter(self, takes: list[list[Any]]) -> Iterator[Callable[[list[Any]], Image.Image]]:
        """A function from an episode's notes so far to its picture."""
        yield lambda notes: notes[-1].copy()


class Body(Scene):
    def capture(self) -> Any:
        return self.body.qpos

    @contextlib.contextmanager
    def painter(self, takes: list[list[Any]]) -> Iterator[Callable[[list[Any]], Image.Image]]:
        poses = [pose for take in takes for pose in take]
        with contextlib.closing(self.body.camera(self.size, poses)) as camera:
            yield lambda poses: Image.fromarray(camera(poses[-1]))


class Track(Scene):
    """For an env whose state begins with a place, and which has a `goal(task)`."""

    def capture(self) -> Any:
        return self.body.current_state[:2]

    @contextlib.contextmanager
    def painter(self, takes: list[list[Any]]) -> Iterator[Callable[[list[Any]], Image.Image]]:
        task = self.body.get_task()
        goals = [] if task is None else [self.body.goal(task)]
        reach = 1.3 * np.abs(np.vstack([*takes, *goals])).max() + 1e-6
        yield lambda places: draw_track(places, goals, reach, self.size)


def body_of(settings: Settings, **more: Any) -> Env:
    """A fresh copy of a run's env, with any more arguments."""
    arguments = (settings["env_args"] or {}) | more
    env = make_env(settings["env"], arguments, settings["wrappers"], settings.get("randomize"))
    if settings.get("physics") == "fast":
        speed_up(env)
    return env


def make_scene(settings: Settings, size: int) -> Scene:
    body = (env := body_of(settings)).unwrapped
    if isinstance(body, MujocoFamily) or mujoco_data(env) is not None:
        require_graphics()  # before the work of adapting
    if isinstance(body, MujocoFamily):
        return Body(env, size)
    if isinstance(body, TaskFamily) and hasattr(body, "goal"):
        return Track(env, size)
    if body.render_mode == "rgb_array":
        return Scene(env, size)
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        raise UserError(f"{env_name(env)} cannot be filmed: it has no render_mode='rgb_array'")
    return Scene(body_of(settings, render_mode="rgb_array"), size)

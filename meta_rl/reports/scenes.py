"""Pictures of one env as it is stepped: a MuJoCo body, a point's track, or the env's own."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import mujoco
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from meta_rl.data.env_facts import Env, env_name
from meta_rl.runs import catalog
from meta_rl.runs.config import Values
from meta_rl.sim.family import Family
from meta_rl.sim.physics import MujocoFamily
from meta_rl.support.errors import UserError

NO_GRAPHICS = (
    "cannot render without a screen ({}). On Debian or Ubuntu run: sudo apt install libosmesa6"
)


class Scene:
    """`capture` notes the env's state at each step; `painter` turns such notes into pictures."""

    def __init__(self, env: Env, size: int) -> None:
        self.env, self.size = env, size
        self.dt = getattr(env.unwrapped, "dt", 0) or 1 / env.metadata.get("render_fps", 20)

    def capture(self, observation: Any) -> Any:
        try:
            picture = Image.fromarray(np.asarray(self.env.render()))
        except Exception as error:  # Gymnasium's own message names a package that it lacks
            raise UserError(NO_GRAPHICS.format(error)) from None
        return ImageOps.pad(picture, (self.size, self.size), color="white")

    @contextlib.contextmanager
    def painter(self, takes: list[list[Any]]) -> Iterator[Callable[[list[Any]], Image.Image]]:
        """A function from an episode's notes so far to its picture."""
        yield lambda notes: notes[-1].copy()


class Body(Scene):
    env: MujocoFamily

    def capture(self, observation: Any) -> Any:
        return self.env.qpos

    @contextlib.contextmanager
    def painter(self, takes: list[list[Any]]) -> Iterator[Callable[[list[Any]], Image.Image]]:
        model = copy.copy(self.env.model)
        model.vis.global_.offwidth = model.vis.global_.offheight = self.size
        model.vis.quality.offsamples = 0
        data, camera = mujoco.MjData(model), mujoco.MjvCamera()
        camera.distance, camera.elevation = 4.0, -15.0
        try:
            renderer = mujoco.Renderer(model, self.size, self.size)
        except Exception as error:
            raise UserError(NO_GRAPHICS.format(type(error).__name__)) from None

        def paint(poses: list[Any]) -> Image.Image:
            data.qpos[:] = poses[-1]
            mujoco.mj_forward(model, data)
            camera.lookat[:] = *data.subtree_com[0, :2], 0.8
            renderer.update_scene(data, camera)
            for costly in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
                renderer.scene.flags[costly] = False
            return Image.fromarray(renderer.render())

        with contextlib.closing(renderer):
            yield paint


class Track(Scene):
    """For an env whose first two observations are a place, and which has a `goal(task)`."""

    env: Any

    def capture(self, observation: Any) -> Any:
        return observation[:2]

    @contextlib.contextmanager
    def painter(self, takes: list[list[Any]]) -> Iterator[Callable[[list[Any]], Image.Image]]:
        task = self.env.get_task()
        goals = [] if task is None else [self.env.goal(task)]
        reach = 1.3 * np.abs(np.vstack([*takes, *goals])).max() + 1e-6

        def paint(places: list[Any]) -> Image.Image:
            picture = Image.new("RGB", (self.size, self.size), "#f4f4f4")
            pen = ImageDraw.Draw(picture)
            pixels = ((np.array([*goals, *places]) * [1, -1] / reach + 1) * self.size / 2).tolist()
            if goals:
                pen.circle(pixels.pop(0), self.size / 30, outline="#2ca02c", width=3)
            pen.line([tuple(pixel) for pixel in pixels], "#1f77b4", 2)
            pen.circle(pixels[-1], self.size / 60, "#1f77b4")
            return picture

        yield paint


def make_scene(settings: Values, size: int) -> Scene:
    name, arguments = settings["env"], settings["env_args"] or {}
    env = catalog.make_env(name, arguments)
    if settings.get("physics") == "fast":
        catalog.speed_up(env)
    if isinstance(env, MujocoFamily):
        return Body(env, size)
    if isinstance(env, Family) and hasattr(env, "goal"):
        return Track(env, size)
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        raise UserError(f"{env_name(env)} cannot be filmed: it has no render_mode='rgb_array'")
    return Scene(catalog.make_env(name, arguments | {"render_mode": "rgb_array"}), size)

"""`meta-rl video`: one task before and after adaptation, side by side."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from meta_rl.data.tasks import task_name, task_numbers
from meta_rl.nets.actor import Actor
from meta_rl.reports.playing import Player
from meta_rl.reports.scenes import Scene, make_scene
from meta_rl.runs.run import Run
from meta_rl.runs.testing import Plan, steps_are_episodes
from meta_rl.scripting.agent import Agent
from meta_rl.sim.mujoco.models import quiet_mujoco
from meta_rl.util.digits import shown
from meta_rl.util.errors import UserError, import_extra
from meta_rl.util.files import atomic
from meta_rl.util.seeding import seeded_globals, stream

MAX_FPS = 25
MAX_BYTES = 2 * 10**9  # of pictures


def film(
    run: Run,
    out: Path,
    steps: int | None = None,
    size: int = 320,
    deterministic: bool = False,
    number: int | None = None,
) -> list[float]:
    """Films a test task, by default the last of a batch. Returns each side's return."""
    if out.suffix.lower() not in (".mp4", ".gif"):
        raise UserError(f"{out}: a video's name ends in .mp4 or .gif")
    imageio = import_extra("imageio.v3", "video")
    if out.suffix.lower() == ".mp4":
        import_extra("imageio_ffmpeg", "video")
    scene = make_scene(run.experiment.settings, size - size % 16)  # as video codecs want
    steps = run.default_steps if steps is None else steps
    count = run.trainer.sampler.num_tasks if number is None else number + 1
    test = run.planned(Plan(steps, tasks=count))
    horizon, every = test.path_length, int(np.ceil(1 / MAX_FPS / scene.dt - 1e-6))
    if horizon // every * size**2 * 8 > MAX_BYTES:
        raise UserError(f"{horizon // every:,} frames at --size {size} are too many: lower it")
    task, first = test.tasks[-1], "before adaptation" if steps else run.experiment.settings["env"]
    sides: dict[str, Actor] = {first: run.trainer.policy}
    if steps:
        unit = "episode" if steps_are_episodes(run.experiment) else "update"
        sides[f"after {steps} {unit}{'s' if steps > 1 else ''}"] = test.scores(start=count - 1)[1]
    caption = _caption(task, count - 1)
    takes = [
        _take(run, scene, task, side, horizon, every, deterministic) for side in sides.values()
    ]

    frames = []
    with contextlib.closing(scene.env), scene.painter([notes for notes, _ in takes]) as paint:
        for now in range(1, max(len(notes) for notes, _ in takes) + 1):
            pictures = [
                _labelled(
                    paint(notes[:now]), f"{side}\nreturn {shown(earned[:now][-1], 1)}", caption
                )
                for side, (notes, earned) in zip(sides, takes, strict=True)
            ]
            frames.append(np.hstack(pictures))
    seconds, suffix = every * scene.dt, out.suffix.lower()
    options = {"duration": 1000 * seconds, "loop": 0} if suffix == ".gif" else {"fps": 1 / seconds}
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic(out) as file:
        file.write(imageio.imwrite("<bytes>", frames, extension=suffix, **options))
    return [earned[-1] for _, earned in takes]


def _take(
    run: Run, scene: Scene, task: Any, actor: Actor, horizon: int, every: int, deterministic: bool
) -> tuple[list[Any], list[float]]:
    """One episode: the scene's notes, and the return so far at each. Every take starts alike."""
    trainer = run.trainer
    policy = trainer.policy.copy(rng=stream(trainer.sampler.seed, "video"))
    player = Player(Agent(policy, trainer.env, deterministic), scene.env)
    player.set_task(task)
    player.agent.actor, notes, earned = actor, [], []
    with seeded_globals(0), quiet_mujoco():
        for t, (total, over) in enumerate(player.episode(0, horizon)):
            if over or t % every == 0:
                notes.append(scene.capture())
                earned.append(total)
    return notes, earned


def _caption(task: Any, index: int) -> str:
    """The task's own values, where they are few."""
    if task is None:
        return ""
    if name := task_name(task):
        return f"task {index}: {name}"
    if (values := task_numbers(task)) is not None and 0 < len(values) <= 6:
        return f"task {index}: " + ", ".join(f"{value:.3g}" for value in values)
    return f"task {index}"


def _labelled(picture: Image.Image, top: str, bottom: str) -> np.ndarray:
    pen, size = ImageDraw.Draw(picture), picture.height
    style: dict[str, Any] = {"font_size": max(size // 16, 9), "stroke_width": 2}
    style |= {"fill": "white", "stroke_fill": "black"}
    pen.text((size / 30, size / 40), top, **style)
    pen.text((size / 30, size * 0.97), bottom, anchor="ld", **style)
    return np.asarray(picture)

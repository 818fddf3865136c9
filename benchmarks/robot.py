"""A trained Go1 policy outside its training.

python benchmarks/robot.py loop RUN    # exported, in plain MuJoCo, against its test's return
python benchmarks/robot.py finer RUN   # on a finer model
"""

import json
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import mujoco
import numpy as np
import onnxruntime
import typer

from meta_rl import Run, load_policy
from meta_rl.envs import Go1Env
from meta_rl.runs.testing import Plan
from meta_rl.scripting.exporting import export

app = typer.Typer(add_completion=False)
PLAN = Plan(steps=0, deterministic=True, tasks=400)


class FineGo1(Go1Env):
    timestep, frame_skip = 0.005 / 4, 16

    def __init__(self):
        self.model.opt.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
        self.model.dof_frictionloss[6:] = 0.2
        super().__init__()


def episode(policy, task, spreads, rng, judge, seconds):
    """The return. All that acts is written out here, and `judge` only keeps the score."""
    model = mujoco.MjModel.from_xml_path(str(Go1Env.model_file))
    data, home = mujoco.MjData(model), model.key("home").qpos
    model.body("trunk").mass += task["body_mass"]
    for leg in "FR", "FL", "RR", "RL":
        model.geom(f"{leg}_foot").friction[0] *= task["geom_friction"][0]
    mujoco.mj_setConst(model, data)
    data.qpos = home
    mujoco.mj_forward(model, data)
    state = np.zeros((1, policy.get_inputs()[1].shape[1]), np.float32)
    sent, arrived, total = np.zeros((1, 12)), np.zeros((1, 12)), 0.0
    for step in range(400):
        if [step] == task.get("actuator_gear@step"):
            model.actuator_gear[:, 0] = task["actuator_gear"]
        mujoco.mju_quat2Mat(turned := np.zeros(9), data.qpos[3:7])
        sensed = -turned[6:], data.qvel[3:6], task["goal"], (data.qpos - home)[7:], data.qvel[6:]
        clock = np.sin(2 * np.pi * data.time / 0.36 + np.array([0, np.pi / 2]))
        seen = np.float32([np.hstack([*sensed, sent[0], clock]) + rng.normal(0, spreads)])
        began = time.perf_counter()
        action, state = policy.run(None, {"observation": seen, "state": state, "done": [False]})
        seconds.append(time.perf_counter() - began)
        earlier, arrived, sent = arrived, sent if task["action_delay"][0] else action, action
        data.qvel[:2] += (rng.random() < 0.005) * rng.uniform(-0.5, 0.5, 2)
        data.ctrl = home[7:] + 1.2 * arrived[0]
        mujoco.mj_step(model, data, 4)
        fields = {name: getattr(data, name)[None] for name in ("qpos", "qvel", "sensordata")}
        sim = SimpleNamespace(**fields, last_action=earlier, time=np.array([data.time]))
        total += sum(judge.reward_terms(sim, None, arrived, np.array([task["goal"]])).values())[0]
        if judge.terminated(sim)[0]:
            break
    return total


@app.command()
def loop(folder: Path):
    run, options = Run.open(folder, {"threads": 1}), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as temporary:
        export(load_policy(folder).to_torch(), file := Path(temporary, "policy.onnx"))
        policy = onnxruntime.InferenceSession(file, options)
        tested = run.test(0, deterministic=True, tasks=PLAN.tasks, out=temporary).mean()
        tasks = json.loads(Path(temporary, "tasks.json").read_text())
    spreads, rng, judge, seconds = np.zeros(47), np.random.default_rng(0), Go1Env(), []
    for entry in run.experiment.settings["randomize"]:
        if "std" in entry:
            spreads[entry["columns"]] = entry["std"]
    plain = np.mean([episode(policy, task, spreads, rng, judge, seconds) for task in tasks])
    print(f"The test {tested:.1f}, the plain loop {plain:.1f}: {plain / tested - 1:+.1%}")
    print(f"A step of the policy takes {1e3 * np.median(seconds):.3f} ms")


@app.command()
def finer(folder: Path):
    for env in "Go1Env", "__main__:FineGo1":
        table = Run.open(folder, {"env": env}).results(PLAN).table
        print(env, *(f"{k} {table[k].mean():.3f}" for k in ("return", "speed_error", "fell")))


if __name__ == "__main__":
    app()

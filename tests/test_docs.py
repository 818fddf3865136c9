"""The manual's examples run, and scripts and configs in ProMP's style still work."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import helpers
import joblib
import numpy as np
import pytest
import torch
from helpers import OFFLINE

import meta_rl
from meta_rl import Run, logger
from meta_rl.experiments.offline import make_datasets
from meta_rl.runs import config, launchers
from meta_rl.support.formats import read_csv
from meta_rl.utils import ClassEncoder

DOCS = Path(__file__).parents[1] / "docs"
SMALL = {"n_itr": 2, "meta_batch_size": 2, "rollouts_per_meta_task": 3, "threads": 1}


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def save_files(page):
    """Writes each block whose first line names a file."""
    for block in blocks(page, "(?:python|xml)"):
        Path(block.split()[1]).write_text(block, "utf-8")


@pytest.mark.parametrize("command", blocks("extending.md", "sh"))
def test_your_own_env_or_algorithm(command, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    save_files("extending.md")
    _, _, preset, *words = shlex.split(command)
    run = Run.create(preset, config.parse_overrides(words) | SMALL)
    meta_rl.check_env(run.trainer.env, steps=5)
    before = run.trainer.policy.params
    run.train()
    assert not torch.equal(before, run.trainer.policy.params)
    assert np.isfinite(Run.open(run.folder).test(steps=2)).all()
    snapshot = joblib.load(run.folder / "params.pkl")
    assert type(snapshot["env"].unwrapped) is type(run.trainer.env.unwrapped)
    assert snapshot["policy"].inner_rule.loss == run.trainer.algo.inner_type


def shrunk(words):
    """A command of the manual, at a size that takes a moment."""
    small = {"n_itr": 2, "meta_batch_size": 2, "max_path_length": 5}
    small |= {"test_path_length": 5} if any(word.startswith("ml1") for word in words) else {}
    sizes = {"train": small, "sweep": small, "offline": OFFLINE}.get(words[0], {})
    sizes = {key: value for key, value in sizes.items() if key != "env"}
    words = [word for word in words if word.partition("=")[0] not in sizes]
    extra = [f"{key}={value}" for key, value in sizes.items()]
    extra += ["steps_per_env=16"] if words[0] == "train" and words[1] in ("ppo", "gail") else []
    extra += ["--size", "64"] if words[0] == "video" else []
    extra += ["--tasks", "2"] if words[0] == "report" else []
    return [re.sub(r"^n_itr=\d+", "n_itr=3", word) for word in words] + extra


@pytest.mark.parametrize(
    "page",
    [
        "../README",
        "first-experiment",
        "runs",
        "studies",
        "envs",
        "evaluation",
        "random-physics",
        "needs-adaptation",
        "memory",
        "off-policy",
        "meta-world",
        "single-task",
        "imitation",
        "offline",
    ],
)
@pytest.mark.slow
def test_a_pages_examples_run_in_order(page, monkeypatch):
    monkeypatch.setattr(launchers, "on_this_machine", helpers.one_by_one)
    monkeypatch.setattr(sys, "path", [*sys.path])
    manual = (DOCS / f"{page}.md").read_text("utf-8")
    for language, block in re.findall("```(sh|python)\n(.*?)```", manual, re.DOTALL):
        if language == "python":
            exec(block, {})
            if named := re.match(r"# (\w+\.py)\n", block):
                Path(named[1]).write_text(block, "utf-8")
            continue
        for line in block.replace("\\\n", "").splitlines():
            program, *words = shlex.split(line, comments=True)
            if "meta_rl.experiments.offline" in words:
                make_datasets(words[-1], rows=100, ppo_steps=5, threads=1)
            elif program == "meta-rl":
                assert helpers.command(*shrunk(words)) == 0, line
    assert list(Path("runs").rglob("progress.csv"))


def test_the_manuals_links_lead_somewhere():
    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]:
        for name, part in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / (name or page.name)
            assert target.exists(), (page.name, name)
            titles = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if part else []
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not part or part in slugs, (page.name, name, part)


def test_the_table_of_rules_suits_the_hopper():
    rules = re.findall(r"\| `(\{field.*)` \|", (DOCS / "random-physics.md").read_text("utf-8"))
    keys = config.parse_overrides([f"randomize=[{', '.join(rules)}]"])
    assert len(meta_rl.make_env("Hopper-v5", **keys).get_task()) == len(rules) == 7


def test_training_and_testing_scripts():
    save_files("from-promp.md")
    runpy.run_path("train.py")
    assert len(read_csv(Path("data/runs/hopper/progress.csv"))) == 2
    assert runpy.run_path("evaluate.py")["returns"].shape == (4, 3)


def test_runs_from_python_and_from_a_file():
    Path("example.py").write_text(*blocks("runs.md", "python"))
    assert runpy.run_path("example.py")["returns"].shape == (20, 4)
    Path("example.yaml").write_text(*blocks("config.md", "yaml"))
    assert Run.create("example.yaml").trainer.max_steps == 10**6


def test_your_own_log_writer(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := mock.Mock())
    (client := mlflow.MlflowClient()).create_run.return_value.info.run_id = "one"
    save_files("studies.md")
    run = Run.create("point", SMALL | {"format_strs": ["csv", "tracking:MLflow"], "n_itr": 1})
    run.train()
    Run.resume(run.folder, {"n_itr": 2}).train()
    calls = [call for call in client.log_metric.call_args_list if call.args[1] == "LossAfter"]
    logged = [(call.args[2], call.kwargs["step"]) for call in calls]
    rows = read_csv(run.folder / "progress.csv")
    assert logged == [(float(row["LossAfter"]), int(row["n_timesteps"])) for row in rows]
    assert client.create_run.call_count == 1


def test_the_page_of_keys_is_what_the_code_generates():
    page = runpy.run_path(str(DOCS / "make_keys.py"))["page"]()
    assert (DOCS / "keys.md").read_text("utf-8") == page, "run python docs/make_keys.py"


@pytest.mark.parametrize("name", ["PPOMAML", "TRPOMAML", "VPG_DICEMAML"])
def test_a_script_that_spells_out_every_argument(name):
    logger.configure(dir="out", format_strs=["stdout", "log", "csv"], snapshot_mode="last_gap")
    env = meta_rl.normalize(meta_rl.envs.HalfCheetahRandDirecEnv())
    policy = meta_rl.MetaGaussianMLPPolicy(
        name="meta-policy",
        obs_dim=np.prod(env.observation_space.shape),
        action_dim=np.prod(env.action_space.shape),
        meta_batch_size=2,
        hidden_sizes=(8, 8),
        learn_std=True,
        hidden_nonlinearity=torch.tanh,
        output_nonlinearity=None,
    )
    sampler = meta_rl.MetaSampler(
        env=env,
        policy=policy,
        rollouts_per_meta_task=2,
        meta_batch_size=2,
        max_path_length=10,
        parallel=True,
    )
    shaping = {"discount": 0.99, "gae_lambda": 1, "normalize_adv": True, "positive_adv": False}
    processor = meta_rl.MetaSampleProcessor(baseline=meta_rl.LinearFeatureBaseline(), **shaping)
    own = {
        "PPOMAML": {"num_ppo_steps": 2, "target_outer_step": 0, "init_outer_kl_penalty": 0},
        "TRPOMAML": {"step_size": 0.01, "inner_type": "log_likelihood", "exploration": False},
        "VPG_DICEMAML": {"max_path_length": 10, "learning_rate": 1e-3},
    }[name]
    if name == "VPG_DICEMAML":
        processor = meta_rl.DiceMetaSampleProcessor(
            baseline=meta_rl.LinearTimeBaseline(),
            max_path_length=10,
            return_baseline=meta_rl.LinearFeatureBaseline(),
            **shaping,
        )
    counts = {"meta_batch_size": 2, "num_inner_grad_steps": 1}
    meta_rl.Trainer(
        algo=getattr(meta_rl, name)(policy=policy, inner_lr=0.1, **counts, **own),
        policy=policy,
        env=env,
        sampler=sampler,
        sample_processor=processor,
        n_itr=2,
        num_inner_grad_steps=1,
    ).train()
    assert [row["n_timesteps"] for row in read_csv(Path("out/progress.csv"))] == ["80", "160"]
    assert torch.equal(joblib.load("out/params.pkl")["policy"].params, policy.params)


CHEETAH = {"$class": "maml_zoo.envs.mujoco_envs.half_cheetah_rand_direc.HalfCheetahRandDirecEnv"}
SWEPT = {"env": CHEETAH, "hidden_nonlinearity": torch.tanh, "output_nonlinearity": None}
SWEPT |= {"baseline": meta_rl.LinearFeatureBaseline, "scope": None, "parallel": True}


@pytest.mark.parametrize(
    ("saved", "typed", "expected"),
    [
        (
            SWEPT | {"algo": "PPOMAML", "clip_outer": False},
            {},
            {"algo": "promp", "clip_outer": False},
        ),
        (SWEPT | {"algo": "MAML", "step_size": 0.1}, {"algo": "emaml-trpo"}, {"step_size": 0.1}),
        ({"env": "MetaPointEnvCorner", "num_promp_steps": 2}, {}, {"num_ppo_steps": 2}),
        ({"clip_outer": True, "max_epochs": 3}, {"env": "MetaPointEnv"}, {"num_ppo_steps": 3}),
        (
            SWEPT | {"algo": "DICE", "baseline": meta_rl.LinearTimeBaseline, "gae_lambda": 1},
            {"algo": "dice"},
            {"baseline": "LinearTimeBaseline"},
        ),
    ],
)
def test_promps_params_files_load(saved, typed, expected):
    Path("params.json").write_text(
        json.dumps(saved | SMALL | {"max_path_length": 5}, cls=ClassEncoder)
    )
    run = Run.create("params.json", typed)
    run.train()
    assert expected.items() <= run.experiment.settings.items()

"""The manual's examples run, and its generated parts are current."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import helpers
import pytest
import torch
from helpers import OFFLINE

import meta_rl
from docs.tools import generate
from meta_rl.experiments.offline import make_datasets
from meta_rl.runs import config, launchers
from meta_rl.util.formats import read_csv

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"```(sh|python|xml|yaml)\n(.*?)```", re.DOTALL)
PAGES = {
    path.relative_to(ROOT).as_posix(): blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (blocks := BLOCK.findall(path.read_text("utf-8")))
}
# In a block of shell, each of these only notes its arguments. The first two are then carried out.
# install.sh tests the installation, and test_remote.py a cluster.
PROGRAMS = "meta-rl", "python", "python3", "pip", "make", "source", "ray", "srun", "sleep"


def calls(block):
    """Bash reads the block, so that a mistake in its quoting shows."""
    notes = [f"""{name}() {{ printf '%s\\t' {name} "$@"; echo; }}""" for name in PROGRAMS]
    script = "\n".join([*notes, "set -eu", "SLURM_CPUS_PER_TASK=1", block.replace(" &\n", "\n")])
    said = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    return [line.split("\t")[:-1] for line in said.stdout.splitlines()]


def shrunk(words):
    """A command of the manual, at a size that takes a moment, and on this machine's CPU."""
    command, text = words[0], " ".join(words)
    small = {"n_itr": 2, "meta_batch_size": 2, "max_path_length": 5, "threads": 1}
    small |= {"test_path_length": 5} if " ml1" in text else {}
    small |= {"steps_per_env": 16} if re.match("train (ppo|gail)", text) else {}
    if "dog.yaml" in words:  # whose motors fail late in an episode
        small |= {"max_path_length": 301, "steps_per_env": 8}
    sizes = {"train": small, "sweep": small, "tune": small, "offline": OFFLINE}.get(command, {})
    keys = {key: value for key, value in sizes.items() if key != "env"}
    words = [word for word in words if word.partition("=")[0] not in [*keys, "max_steps"]]
    for pattern, replacement in {
        r"^n_itr=\d+": "n_itr=3",
        r"^(seed=\d,\d),.*": r"\1",
        r"^(ray_workers|worker_threads)=[1-9]\d*": r"\1=1",
        r"[^=]+:6379$": "local",
        r"^device=cuda": "device=cpu",
    }.items():
        words = [re.sub(pattern, replacement, word) for word in words]
    options = {"video": ["--size", "64"], "report": ["--tasks", "2"]}
    options = (options | {"tune": ["--trials", "2", "seed=1"]}).get(command, [])
    return [*words, *(f"{key}={value}" for key, value in keys.items()), *options]


def carry_out(program, *words):
    if program == "meta-rl":
        assert helpers.command(*shrunk(words)) == 0, words
    elif "meta_rl.experiments.offline" in words:
        make_datasets(words[-1], rows=100, ppo_steps=5, threads=1)
    elif program == "python" and words[0] == "-m":
        subprocess.run([sys.executable, *words], check=True)
    elif program == "python":
        runpy.run_path(words[0], run_name="__main__")


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", module := mock.Mock())
    module.MlflowClient().create_run.return_value.info.run_id = "one"
    return module.MlflowClient()


@pytest.fixture
def follow(monkeypatch, mlflow):
    """Does what a page says, in order. A block whose first line names a file is saved as that."""
    monkeypatch.setattr(launchers, "on_this_machine", helpers.one_by_one)
    monkeypatch.setattr(launchers, "on_cluster", helpers.one_by_one)
    monkeypatch.setattr(sys, "path", [*sys.path])
    names = {}

    def follow(page):
        for language, block in PAGES[page]:
            if named := re.match(r"(?:#|<!--) (\w+\.\w+)", block):
                Path(named[1]).write_text(block, "utf-8")
            elif language == "python":
                exec(re.sub(r'"max_steps": [\w.]+', '"n_itr": 1', block), names)
            else:
                for call in calls(block):
                    carry_out(*call)
        return names

    yield follow
    for path in Path().glob("*.py"):
        sys.modules.pop(path.stem, None)


CHECKED = "docs/how-to/deploy.md", "docs/how-to/logger.md", "docs/how-to/from-promp.md"


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page not in CHECKED])
def test_a_pages_examples_run_in_order(page, follow):
    names = follow(page)
    assert names or list(Path("runs").rglob("progress.csv"))


@pytest.mark.slow
def test_the_exported_policy_acts_as_the_adapted_agent_does(follow):
    agent = follow("docs/how-to/deploy.md")["adapted"]
    exported = torch.export.load("policy.pt2").module()(torch.ones(1, 2))
    assert exported[0].tolist() == pytest.approx(agent([1.0, 1.0]), abs=1e-6)


@pytest.mark.slow
def test_a_log_writer_in_format_strs_gets_every_row_across_a_resume(follow, mlflow):
    run = follow("docs/how-to/logger.md")["run"]
    assert helpers.command("resume", "runs/tracked", "n_itr=3") == 0
    told = [call for call in mlflow.log_metric.call_args_list if call.args[1] == "LossAfter"]
    rows = read_csv(Path("runs/tracked/progress.csv"))
    assert len(rows) == 3 and mlflow.create_run.call_count == 1
    expected = [(float(row["LossAfter"]), int(row["n_timesteps"])) for row in rows]
    assert [(call.args[2], call.kwargs["step"]) for call in told] == expected
    norm = float(read_csv(run.folder / "progress.csv")[-1]["WeightNorm"])
    assert norm == pytest.approx(run.trainer.policy.params.norm())


@pytest.mark.slow
def test_promps_scripts_train_and_test(follow):
    follow("docs/how-to/from-promp.md")
    rows = read_csv(Path("data/runs/hopper/progress.csv"))
    assert [row["Itr"] for row in rows] == [*"01", *"012"]  # training's, and then the Tester's
    assert runpy.run_path("evaluate.py")["returns"].shape == (4, 3)


def test_no_command_hides_in_a_block_that_is_not_run():
    for path in ROOT.glob("docs/**/*.md"):
        for language, block in re.findall(r"```(\w*)\n(.*?)```", path.read_text("utf-8"), re.S):
            assert language in ("sh", "python", "xml", "yaml") or "meta-rl " not in block, path


def test_the_table_of_rules_suits_the_hopper():
    page = (ROOT / "docs/reference/randomize.md").read_text("utf-8")
    rules = re.findall(r"\| `(\{field.*)` \|", page)
    rules = [rule for rule in rules if "kp" not in rule]  # it has no servos
    keys = config.parse_overrides([f"randomize=[{', '.join(rules)}]"])
    assert len(meta_rl.make_env("Hopper-v5", **keys).get_task()) == len(rules) == 8


def test_the_links_into_the_manual_lead_somewhere():
    """`make docs` checks those inside it."""
    for page in ROOT.glob("*.md"):
        for name, part in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            assert (ROOT / name).exists(), (page.name, name)
            titles = re.findall("(?m)^#+ (.*)", (ROOT / name).read_text("utf-8")) if part else []
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not part or part in slugs, (page.name, name, part)


@pytest.mark.slow
def test_the_generated_parts_are_current():
    stale = [
        path.name for path, text in generate.pages().items() if path.read_text("utf-8") != text
    ]
    assert not stale, "run python -m docs.tools.generate"

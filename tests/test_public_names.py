"""What an editor, `help` and a reader of the code see of the package."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import meta_rl
from meta_rl.util.keys import meanings

PACKAGE = Path(meta_rl.__file__).parent


@pytest.mark.parametrize("name", sorted(set(meta_rl.__all__) - {"Ending"}))
def test_every_argument_is_named_and_explained(name):
    thing = getattr(meta_rl, name)
    assert inspect.getdoc(thing)
    if inspect.isfunction(thing) or inspect.isfunction(getattr(thing, "__init__", None)):
        parameters = inspect.signature(
            thing.__init__ if inspect.isclass(thing) else thing
        ).parameters
        assert set(parameters) - {"self"} == set(meanings(thing))


def test_the_manual_has_every_public_name():
    pages = "".join(p.read_text("utf-8") for p in PACKAGE.parent.glob("docs/reference/api/*.md"))
    shown = re.findall(r"(?m)^::: meta_rl\.([\w.]+)", pages) + re.findall(r"(?m)^- `(\w+)`", pages)
    assert {name.partition(".")[0] for name in shown} == set(meta_rl.__all__)
    assert {name[5:] for name in shown if name.startswith("envs.")} == set(meta_rl.envs.NAMED)


def test_no_shared_code_names_a_method():
    allowed = ["methods/", "runs/catalog.py", "runs/migrations.py", "experiments/"]
    allowed += ["sim/looped/task_styles.py"]  # other libraries' envs
    shared = [path for path in PACKAGE.rglob("*.py") if not any(a in str(path) for a in allowed)]
    for path in [*shared, PACKAGE / "methods/method.py", PACKAGE / "methods/gradient.py"]:
        code = re.sub(r"\]\(\S+\)", "]", path.read_text("utf-8"))  # a link may lead to its page
        assert not re.search(r"gail|valor|rl2|varibad|pearl|\bsac\b", code, re.IGNORECASE), path


@pytest.mark.parametrize("name", ["RL2", "VariBAD", "PEARL", "SAC", "PPO", "TRPO", "NPG", "VPG"])
def test_other_methods_inherit_nothing_from_maml(name):
    assert not any(".maml" in base.__module__ for base in getattr(meta_rl, name).__mro__)


def test_each_room_imports_only_from_those_that_the_architecture_puts_below_it():
    page = (PACKAGE.parent / "docs/reference/architecture.md").read_text("utf-8")
    rooms = re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE)
    assert {*rooms, "experiments"} == {p.parent.name for p in PACKAGE.glob("*/__init__.py")}
    for level, room in enumerate(rooms):
        for path in (PACKAGE / room).rglob("*.py"):
            used = re.findall(r"^ *(?:from|import) meta_rl\.(\w+)", path.read_text("utf-8"), re.M)
            assert not set(used) & set(rooms[:level]), path


@pytest.mark.slow
def test_mypy_checks_a_users_script():
    manual = (PACKAGE.parent / "docs" / "how-to" / "from-promp.md").read_text("utf-8")
    good = re.findall("```python\n(.*?)```", manual, re.DOTALL)[0]
    good += "from meta_rl import DICEMAML, Run\nDICEMAML(9, policy, learning_rate=0.1)\n"
    good += "Run.create('point', {'n_itr': 1}, 'out').test(1, [0.5]).mean()\n"
    bad = ["PPOMAML(policy, clip_esp=0.1)", "PPOMAML(policy, first_order='no')", "set_seed(env)"]
    Path("script.py").write_text(good + "\n".join(bad))
    words = [sys.executable, "-m", "mypy", Path("script.py").resolve()]
    said = subprocess.run(words, cwd=PACKAGE.parent, capture_output=True, text=True).stdout
    first = good.count("\n") + 1
    assert re.findall(r"script.py:(\d+): error", said) == [
        str(first + i) for i in range(len(bad))
    ], said

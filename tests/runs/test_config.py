"""Configs as people really write them."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import GAIL, OFF_POLICY, SINGLE_TASK, LineEnv
from hypothesis import given
from hypothesis import strategies as st

import meta_rl
from meta_rl import UserError
from meta_rl.data.env_facts import has_tasks, is_discrete
from meta_rl.experiments import presets
from meta_rl.runs import catalog, config, experiment
from meta_rl.runs.catalog import all_keys
from meta_rl.runs.experiment import Experiment

YAML = """base: point  # café
learning_rate: 0.001
hidden_sizes: [64, 64]
n_itr: 10000
learn_std: true
"""


def settings(source, *words):
    return Experiment(config.load(source, config.parse_overrides(words))).settings


def saved(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + YAML,
        YAML.encode("utf-16"),
        YAML.replace("\n", "\r\n"),
        YAML.replace("0.001", "1e-3"),
        YAML.replace("10000", "10_000"),
        YAML.replace("10000", "1e4"),
        YAML.replace("10000", "'10000'").replace("0.001", '"0.001"').replace("64,", "64.0,"),
        YAML.replace("10000", "010000"),
        YAML.replace("true", "True"),
        YAML.replace("[64, 64]", "64,64"),
        YAML.replace("[64, 64]", "(64, 64)"),
    ],
)
def test_variants_read_like_the_clean_file(text):
    assert settings(saved("my configs/é.yaml", text)) == settings(saved("clean.yaml", YAML))


def test_json_and_the_command_line_read_like_yaml():
    clean = settings(saved("clean.yaml", YAML))
    words = ["learning_rate=1e-3", "hidden_sizes=64,64", "n_itr=10_000", "learn_std=True"]
    assert settings("point", *words) == clean
    text = json.dumps(config.read_file(Path("clean.yaml")), indent="\t").replace("\n", "\r\n")
    assert settings(saved("c.JSON", "\ufeff" + text)) == clean
    assert settings(saved("child/c.yaml", "base: ../clean.yaml")) == clean


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "seed: 1\nseed: 2", "'seed' is given twice"),
        ("c.json", '{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ("c.yaml", "", "key: value"),
        ("c.yaml", "a: [1, 2\nb: 3", "line 2"),
        ("c.json", '{"a": 1,}', "line 1"),
        ("c.json", "// mine\n{}", "at '// mine'. For comments"),
        ("c.yaml", "base:\nenv: MetaPointEnv", "base is empty"),
        ("c.yaml", b"env: caf\xe9", "unacceptable character"),
        ("c.yaml", "a: &a [1, 1]\nb: [*a, *a]", "aliases"),
        ("c.yaml", "a: " + "[" * 5000, "nested too deeply"),
        ("c.json", "[" * 100_000, "nested too deeply"),
        ("c.yaml", "#" * 300_000, "larger than"),
        ("c.yaml", "a: !!python/object/apply:os.getpid []", "python/object"),
        ("c.yaml", "base: c.yaml", "leads back to itself"),
        ("c.yaml", "seed: 1", "needs a value for env"),
        ("c.yaml", "base: point\nclip_esp: 1", "did you mean 'clip_eps'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_explained(name, text, message):
    with pytest.raises(UserError, match=message):
        settings(saved(name, text))


@given(text=st.text("ab:-[]{},\n \"'#&*!|>?01e.%@<=", max_size=30) | st.binary(max_size=20))
def test_any_file_gives_values_or_our_own_error(text):
    for name in ("c.yaml", "c.json"):
        with contextlib.suppress(UserError):
            assert isinstance(config.load(saved(name, text)).values, dict)


@pytest.mark.slow
@pytest.mark.parametrize(
    "value", ["-1", "x", "[]", "{a: 1}", "true", ".nan", "null", "1e30", "a:b"]
)
def test_any_value_of_any_key_gives_settings_or_our_own_error(value):
    for key in all_keys():
        with contextlib.suppress(UserError):
            assert key in settings("point", f"{key}={value}")


def test_a_key_of_another_algorithm_is_dropped_from_a_preset_but_refused_by_hand():
    experiment = Experiment(config.load("point", {"algo": "maml-trpo"}))
    assert "learning_rate" not in experiment.settings
    assert experiment.notices == [
        "ignoring learning_rate from the config: not used by algo=maml-trpo on MetaPointGoalEnv"
    ]
    with pytest.raises(UserError, match="clip_eps does not apply to algo=dice"):
        settings("point", "algo=dice", "clip_eps=0.1")


def test_a_key_that_changes_what_the_name_means_is_pointed_out():
    loaded = config.load("paper/bandit", {"algo": "emaml-trpo", "exploration": False})
    assert Experiment(loaded).notices == ["with exploration=False this is not emaml-trpo"]


@pytest.mark.parametrize(
    ("preset", "keys", "notice"),
    [
        ("point", {"obs_alpha": 0.1}, "obs_alpha has no effect without normalize_obs"),
        ("valor-point", {"discount": 0.5}, "discount has no effect on VALOR with k=0"),
        ("ppo", {"lookahead": 1, "discount": 1, "gae_lambda": 1}, "lookahead has no effect"),
    ],
)
def test_a_setting_that_will_disappoint_is_pointed_out(preset, keys, notice):
    assert not Experiment(config.load(preset)).notices
    (said,) = Experiment(config.load(preset, keys)).notices
    assert notice in said


def test_a_new_length_replaces_the_presets():
    assert settings("cheetah-dir", "n_itr=500")["max_steps"] is None
    assert settings("paper/cheetah-dir", "max_steps=1e7")["n_itr"] is None


@pytest.mark.slow
@pytest.mark.parametrize("preset", [name for name in presets() if "loop" not in name])
def test_every_algorithm_fits_every_preset(preset, monkeypatch):
    values = {"env": "FreePointEnv"} if preset == "gail" else config.load(preset).values
    env = meta_rl.make_env(values["env"], values.get("env_args"))
    unfit = OFF_POLICY if is_discrete(env) or values.get("network") else []
    monkeypatch.setattr(experiment, "make_env", lambda *_: env)  # compiling a model takes a while
    expert = [f"expert={GAIL['expert']}", "env=FreePointEnv"] if preset == "gail" else []
    adapts = has_tasks(env) and preset not in ("blind", "oracle")  # their critic cannot adapt
    # One name of each kind, since the others of a kind take the same keys.
    kinds = ["promp", "maml-trpo", "vpg-dice", "ppo", "varibad", "pearl"]
    every = list(catalog.ALGORITHMS) if preset in ("point", "cavia", "rl2") else kinds
    every = kinds[:1] if preset.startswith("paper/") or preset == "ml45" else every  # alike
    for algo in every if adapts else SINGLE_TASK:
        assert algo in unfit or settings(preset, f"algo={algo}", *expert)["algo"] == algo


def test_paper_presets_have_the_published_settings():
    common = {"meta_batch_size": 40, "rollouts_per_meta_task": 20, "num_inner_grad_steps": 1}
    common |= {"discount": 0.99, "gae_lambda": 1, "normalize_adv": True, "normalization_scale": 10}
    common |= {"learning_rate": 1e-3, "clip_eps": 0.3, "hidden_sizes": (64, 64), "n_itr": 1001}
    cheetah = {"max_path_length": 100, "inner_lr": 0.1, "num_ppo_steps": 5}
    cheetah |= {"init_inner_kl_penalty": 5e-4, "adaptive_inner_kl_penalty": False}
    hopper = {"max_path_length": 200, "inner_lr": 0.05, "num_ppo_steps": 3}
    hopper |= {"init_inner_kl_penalty": 1e-3, "adaptive_inner_kl_penalty": True}
    assert (common | cheetah).items() <= settings("paper/cheetah-dir").items()
    assert (common | hopper).items() <= settings("paper/hopper-params").items()


@pytest.mark.parametrize("preset", ["cheetah-dir", "hopper-params"])
def test_tuned_presets_leave_the_task_alone(preset):
    tuned, paper = settings(preset), settings(f"paper/{preset}")
    task = ["env", "max_path_length", "num_inner_grad_steps", "rollouts_per_meta_task"]
    assert [tuned[key] for key in task] == [paper[key] for key in task]


@pytest.mark.parametrize("text", ["-.5", "+.5", ".5", "-.5e1", "5.", "1e-3", "08", "-09", "1_0.5"])
def test_a_number_reads_as_python_would_read_it(text):
    assert config.parse_overrides([f"a=[{text}]"]) == {"a": [float(text)]}


@pytest.mark.parametrize("part", ["env", "network", "memory"])
def test_arguments_are_merged_until_their_part_changes(part):
    key = f"{part}_args"
    below = {part: "a", key: {"x": 1, "y": 2}}
    assert config.layered(below, {key: {"y": 3}})[key] == {"x": 1, "y": 3}
    assert config.layered(below, {part: "a", key: {"y": 3}})[key] == {"x": 1, "y": 3}
    assert config.layered(below, {part: "b", key: {"y": 3}})[key] == {"y": 3}
    assert config.layered(below, {key: None})[key] is None


class Configured(LineEnv):
    def __init__(self, **arguments):
        self.arguments = arguments


def test_a_stored_run_makes_its_env_from_the_same_arguments():
    arguments = {"contexts": {1: {"g": 9.8}, 0: {"g": (1, [2])}}, "gains": np.float32([[0.1, 2]])}
    meta_rl.Run.create("point", {"env": Configured, "env_args": arguments}, "run")
    assert repr(meta_rl.Run.open("run").trainer.env.unwrapped.arguments) == repr(arguments)
    assert config.parse_overrides(["env_args={1: a}"]) == {"env_args": {1: "a"}}


def test_an_argument_that_could_not_be_read_back_is_refused():
    with pytest.raises(UserError, match="<class 'int'> could not be read back"):
        meta_rl.Run.create("point", {"env": Configured, "env_args": {"kind": int}}, "run")
    assert not Path("run").exists()

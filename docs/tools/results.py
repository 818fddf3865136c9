"""The tables of results, from the tests' returns that are stored in `data`."""

import functools
import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from docs.tools.markdown import table
from meta_rl.util.formats import number, read_csv
from meta_rl.util.stats import t_interval

DATA = Path(__file__).parents[2] / "data"


class Stored(NamedTuple):
    seed: int
    steps: float
    minutes: float
    test: dict  # each column of adaptation.csv, [tasks, steps + 1]

    @classmethod
    def read(cls, seed, curve, test):
        last, rows = read_csv(curve)[-1], read_csv(test)
        tasks = len({row["task"] for row in rows})
        columns = {k: np.reshape([number(row[k]) for row in rows], (tasks, -1)) for k in rows[0]}
        return cls(seed, number(last["n_timesteps"]), number(last.get("Time")) / 60, columns)

    def at(self, step, column="return"):
        """Each task's figure, [tasks]."""
        return self.test[column][:, step] if column in self.test else np.array([np.nan])


def stored(name, test="test"):
    """The seeds in a folder of `reference.py store`, or the folders `name-SEED` of `keep.py`."""
    found = [
        Stored.read(int(path.stem[6:]), path, path.with_name(f"test-{path.stem[6:]}.csv"))
        for path in sorted((DATA / "reference" / name).glob("curve-*.csv"))
    ]
    for folder in sorted([*DATA.glob(f"{name}-[0-9]"), *DATA.glob(f"{name}-[0-9][0-9]")]):
        seed = json.loads((folder / "params.json").read_text())["seed"]
        found.append(Stored.read(seed, folder / "progress.csv", folder / test / "adaptation.csv"))
    return found


def shown(value, digits=0):
    return "" if np.isnan(value) else f"{round(value, digits) + 0:,.{digits}f}".replace("-", "−")


def millions(runs):
    return f"{np.mean([run.steps for run in runs]) / 1e6:.1f}M"


def comparison(rows, more=(), each_seed=True, minutes=True):
    """Each row is a label, the name of its stored runs, and a cell for each of `more` headings."""
    lines = []
    timed = minutes and all(np.isfinite(run.minutes) for row in rows for run in stored(row[1]))
    for label, name, *others in rows:
        runs = stored(name)
        step = 0 if "blind" in name or "oracle" in name else -1  # which is the one to compare
        each = np.array([run.at(step).mean() for run in runs])
        digits = 1 if np.abs([run.at(-1).mean() for run in runs]).max() < 80 else 0
        ends = t_interval(each if len(runs) > 1 else runs[0].at(step))
        places = (0, "return"), (-1, "return"), (-1, "wrong_task_return")
        cells = [shown(np.mean([run.at(*at).mean() for run in runs]), digits) for at in places]
        cells[-step] = f"**{cells[-step]}** [{', '.join(shown(end, digits) for end in ends)}]"
        cells[1:] = cells[1:] if step else ["", ""]
        costs = [millions(runs), *([shown(np.mean([r.minutes for r in runs]), 1)] if timed else [])]
        seeds = ", ".join(f"{run.seed}: {shown(run.at(step).mean(), digits)}" for run in runs)
        seeds = [seeds if len(runs) > 1 else f"{runs[0].seed} alone"] if each_seed else []
        lines.append([label, *costs, *cells, *seeds, *others])
    headings = ["Run", "Steps", *(["Minutes"] if timed else []), "Before", "After", "Wrong task"]
    headings += [*(["Seeds"] if each_seed else []), *more]
    return table(headings, lines)


def presets(*names):
    return [(f"`{name}`", name) for name in names]


def family(title, name, *others):
    """A preset's row, and those of the runs that are stored under it."""
    return [(f"{title}: `{name}`", name), *((f"`{other}`", f"{name}/{other}") for other in others)]


def identified(title, name):
    labels = {"identify": f"{title}: `identify`", "blind": "`blind`", "oracle": "`oracle`"}
    return [(label, f"{name}/{preset}") for preset, label in labels.items()]


DIRECTION = [
    ("`cavia`", "demo/cavia"),
    *presets("promp", "rl2", "varibad"),
    ("`blind`", "promp/blind"),
    ("`oracle`", "promp/oracle-relu"),
]
HIDDEN_PHYSICS = [
    *family("The throw", "throw", "rl2", "blind", "oracle"),
    *family("The reacher", "reacher-goal", "blind", "oracle"),
    ("Reversed motors: CAVIA, with a step on the reward", "cheetah-motors"),
    ("`rl2`", "cheetah-motors/rl2"),
    *family("The ant's hard split", "ant-leg", "blind", "oracle"),
    *family("The hopper", "hopper-params-best", "blind", "oracle"),
    *family("The walker", "walker-params", "blind", "oracle"),
]
IDENTIFYING = [
    ("Reversed motors: `identify sees_reward=false`", "motors/identify"),
    ("`blind`", "motors/blind"),
    ("`oracle`", "motors/oracle"),
    ("`identify sees_reward=false identify_from=dynamics`", "motors/identify-dynamics"),
    ("`cheetah-motors`, one gradient step", "motors/cavia-dynamics"),
    ("`blind`", "motors/blind-4M"),
    ("`oracle`", "motors/oracle-4M"),
    *identified("The cheetah's speed", "speed"),
    *identified("The throw", "throw"),
    *identified("A weak leg", "ant"),
]
GO1 = [
    ("`go1-walk`", "walk"),
    ("`go1-faults`, which is RL²", "rl2"),
    ("`algo=identify`", "identify"),
    ("`algo=rma`", "rma"),
    ("A history: `algo=ppo history=5`", "history"),
    ("Blind: `algo=ppo`", "blind"),
    ("The oracle: `algo=ppo observe_task=true conditioning=multiply`", "oracle"),
]
BASELINES = {
    "HalfCheetahRandDirecEnv": "promp",
    "HalfCheetahRandMotorsEnv": "cheetah-motors",
    "ThrowEnv": "throw",
    "HopperRandParamsEnv": "hopper-params-best",
    "Walker2DRandParamsEnv": "walker-params",
}
PEARL = [
    ("`pearl` on the point, as above", "point/pearl"),
    ("`pearl-cheetah-vel`", "cheetah-speed/pearl"),
]
ABLATIONS = {
    "meta_batch_size=40 num_minibatches=1": "40-tasks",
    "discount=0.99 gae_lambda=1": "long-view",
    "normalization_scale=10 output_gain=1": "wide-actions",
    "normalize_obs=false": "raw-observations",
    "trainable_inner_step_size=false": "fixed-inner-rate",
}
# The return after adaptation at 10M steps, read off Figure 2 of Rothfuss et al. (2018).
PAPER = {
    "cheetah-dir": 190,
    "cheetah-dir algo=maml-trpo": 147,
    "ant-dir": 129,
    "walker-dir": 184,
    "humanoid-dir": 442,
    "hopper-params": 209,
    "walker-params": 195,
}


def published():
    rows = []
    for words, figure in PAPER.items():
        name = f"paper-{words.replace(' algo=', '-')}"
        length = np.mean([run.at(-1, "length").mean() for run in stored(name)])
        rows.append((f"`paper/{words}`", name, figure, shown(length)))
    return comparison(rows, ["The paper", "Episode length"])


def baselines():
    rows = []
    for env, name in BASELINES.items():
        cells = []
        for run in (stored(f"{name}/today-{kind}") for kind in ("blind", "oracle")):
            returns = run[0].at(0) if run else None
            digits = 1 if run and abs(returns.mean()) < 80 else 0
            ends = ", ".join(shown(end, digits) for end in t_interval(returns)) if run else ""
            cells.append(f"{shown(returns.mean(), digits)} [{ends}]" if run else "")
        rows.append([f"`{env}`", millions(stored(f"{name}/today-oracle")), *cells])
    return table(["`env=`", "Steps", "`blind`", "`oracle`"], rows)


def identifying(rows, **options):
    rows = [(label, f"identifying/{name}") for label, name in rows]
    return comparison(rows, minutes=False, **options)  # some shared their core


def go1():
    rows = []
    for label, name in GO1:
        runs = stored(f"go1/{name}")
        cells = []
        for column, digits in ("return", 0), ("speed_error", 3), ("fell", 2):
            each = [run.at(0, column).mean() for run in runs]
            seeds = f" ({'; '.join(shown(x, digits) for x in each)})" if len(runs) > 1 else ""
            cells.append(f"**{shown(np.mean(each), digits)}**{seeds}")
        rows.append([label, millions(runs), *cells])
    return table(["Run", "Steps", "Return", "`speed_error`, m/s", "`fell`"], rows)


def conditioning():
    families = {"motors": "Reversed motors", "dozen": "A dozen numbers", "point": "The point"}
    families["direction"] = "The cheetah's direction"
    cells = defaultdict(lambda: defaultdict(list))
    for row in read_csv(DATA / "identifying" / "conditioning.csv"):  # concatenate comes first
        cells[row["preset"]][row["family"]].append(shown(number(row["return"])))
    rows = [[f"`{k}`", *(" / ".join(own[name]) for name in families)] for k, own in cells.items()]
    return table(["`concatenate` / `multiply`", *families.values()], rows)


def navigation():
    runs = stored("point/navigation")
    means = np.array([run.test["return"].mean(0) for run in runs])
    rows = {f"Seed {run.seed}": mean for run, mean in zip(runs, means, strict=True)}
    rows["Mean"] = means.mean(0)
    rows["Finn et al. (2017), on 40 tasks at its best iteration"] = [-40.41, -11.68, -3.33, -3.23]
    cells = [[name, *(shown(value, 2) for value in row)] for name, row in rows.items()]
    return table(["Inner steps", *"0123"], cells)


def meta_world():
    rows = []
    for label, name, test in [
        ("`ml1-reach`, ProMP", "reach", "test"),
        ("`ml1-push`, `identify`", "push-identify", "test"),
        ("`blind` on push", "push-blind", "test"),
        ("RL² on push", "push", "test"),
        ("`ml1-pick-place`, RL²", "pick", "test"),
        ("`ml10`, RL², on its test envs", "ml10", "test"),
        ("The same on its training envs", "ml10", "test-train"),
    ]:
        places = (0, "success"), (-1, "success"), (-1, "wrong_task_success"), (-1, "final_success")
        for run in stored(f"meta-world/{name}", test):
            cells = [shown(100 * run.at(*at).mean()) for at in places]
            rows.append([label, run.seed, millions([run]), shown(run.minutes), *cells])
            label = ""
    headings = ["Before", "After", "Wrong task", "After, at an episode's end"]
    return table(["Preset", "Seed", "Steps", "Minutes", *headings], rows)


def returns(name):
    """Each seed's mean on Gymnasium's own env."""
    paths = sorted((DATA / "single-task" / name).glob("test-*.csv"))
    return [np.mean([number(row["return"]) for row in read_csv(path)]) for path in paths]


def with_seeds(name):
    return f"**{shown(np.mean(returns(name)))}** ({'; '.join(map(shown, returns(name)))})"


def single_task():
    ours = {
        algo: [with_seeds(f"{algo}-{body}") for body in ("cheetah", "hopper", "walker")]
        for algo in ("ppo", "trpo")
    }
    rows = [
        ["PPO: `ppo-cheetah`, `ppo-hopper`, `ppo-walker`", *ours["ppo"]],
        ["CleanRL's PPO, on `-v4`", "1,443", "2,383", "2,288"],
        ["TRPO: `trpo env=ID`", *ours["trpo"]],
        ["Spinning Up's TRPO, on `-v3`", "719", "1,157", "556"],
        ["sb3-contrib's TRPO, on `-v3`", "1,803", "3,372", "4,502"],
    ]
    return table(["The mean, and each seed", "HalfCheetah", "Hopper", "Walker2d"], rows)


def sac():
    rows = [
        ["`sac env=Pendulum-v1 max_steps=2e4`", "20,000", 2, with_seeds("sac-pendulum")],
        ["`sac env=HalfCheetah-v5`", "100,000", "12 to 13", with_seeds("sac-cheetah")],
        ["Stable-Baselines3's SAC on the same", "100,000", 29, "3,358"],
    ]
    return table(["Run", "Steps", "Minutes", "The mean return, and each seed's"], rows)


def gail():
    rows = []
    for env, body, low, high in (
        ("HalfCheetah", "cheetah", -275, 4035),
        ("Hopper", "hopper", 22, 3717),
    ):
        found = returns(f"gail-{body}")
        shares = ", ".join(f"{(value - low) / (high - low):.0%}" for value in found)
        rows.append([f"`{env}-v5`", *map(shown, [low, high, *found]), shares])
    headings = ["Random actions", "Expert", "Seed 1", "Seed 2", "Of the way from random to expert"]
    return table(["`env=`", *headings], rows)


def offline():
    runs, rows = defaultdict(list), []
    for row in read_csv(DATA / "offline.csv"):
        key = row["dataset"], shown(number(row["mean"])), row["offline_algo"].upper(), row["seed"]
        runs[key].append([number(row[player]) for player in ("cloning", "actor", "planner")])
    for key, episodes in sorted(runs.items()):
        _, actor, planner = np.transpose(episodes)
        gain = 100 * (planner - actor) / actor.mean()
        change = f"{shown(gain.mean(), 1)}% [{', '.join(shown(x, 1) for x in t_interval(gain))}]"
        rows.append([*key, *map(shown, np.mean(episodes, 0)), change])
    headings = ["Cloning", "Actor", "Planner", "Planner over actor"]
    return table(["Dataset", "Its return", "Actor's method", "Seed", *headings], rows)


COMPARISONS = {
    "cheetah-direction": DIRECTION,
    "hidden-physics": HIDDEN_PHYSICS,
    "promp-presets": presets("cheetah-dir", "cheetah-dir-best", "hopper-params"),
    "ablations": [(f"`{keys}`", f"cheetah-dir/{name}") for keys, name in ABLATIONS.items()],
    "cavia-bodies": presets("walker-dir"),
    "rl2-speed": presets("rl2-cheetah-vel"),
    "cheetah-speed": [
        (f"`{name}`", f"cheetah-speed/{name}")
        for name in ("promp", "rl2", "varibad", "blind", "oracle")
    ],
    "pixels": [("`point`", "point/point"), ("`point-pixels`", "point/pixels")],
}
TABLES = {name: functools.partial(comparison, rows) for name, rows in COMPARISONS.items()}
TABLES["headline"] = functools.partial(comparison, DIRECTION, each_seed=False)
TABLES["pearl"] = functools.partial(comparison, PEARL, minutes=False)  # some shared their core
TABLES |= {"published": published, "navigation": navigation, "meta-world": meta_world}
TABLES["identifying"] = functools.partial(identifying, IDENTIFYING)
TABLES["headline-physics"] = functools.partial(identifying, IDENTIFYING[:3], each_seed=False)
TABLES |= {"baselines": baselines, "conditioning": conditioning, "go1": go1}
TABLES |= {"single-task": single_task, "sac": sac, "gail": gail, "offline": offline}

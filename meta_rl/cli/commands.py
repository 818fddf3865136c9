"""The `meta-rl` command. Each command imports what it needs, so that `--help` is instant."""

import io
import signal
import sys
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from meta_rl.cli import display
from meta_rl.util.digits import shown
from meta_rl.util.errors import EnvError, TrainingDiverged, UserError

app = typer.Typer(
    help="MAML-style meta-reinforcement learning on batched MuJoCo.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
ALONE = {"threads=1", "--help"}  # with one of these, `train` needs no worker
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Config keys: see `meta-rl list keys`."),
]
Out = Annotated[Path | None, typer.Option(help="The run folder. Default: a new one in data/runs.")]
Deterministic = Annotated[bool, typer.Option("--deterministic", help="Take mean actions.")]
Folders = Annotated[
    list[Path], typer.Argument(metavar="DIR...", help="Runs, or folders that hold runs.")
]
Steps = Annotated[
    int | None,
    typer.Option(min=0, max=10_000, help="Rounds of adaptation. Default: as in training."),
]
Tasks = Annotated[
    int | None,
    typer.Option(min=1, help="Tasks, or episodes of a single task. Default: 40, or a whole set."),
]
Split = Annotated[str, typer.Option(help="Which tasks: train, validation or test.")]
TaskFile = Annotated[Path | None, typer.Option(help="A JSON or YAML list of tasks.")]
Checkpoint = Annotated[str, typer.Option(help="Which weights: last, or best in validation.")]
Vary = Annotated[
    str | None,
    typer.Option(metavar="NAME=V1,V2,...", help="Hold this entry of the task at each value."),
]
Jobs = Annotated[
    int | None, typer.Option(min=1, help="How many runs at once. Default: one for each core.")
]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A cluster's HOST:PORT, or local.")
]
Labels = Annotated[
    list[str] | None, typer.Option(help="A group's name: one for each in order, or NAME=TEXT.")
]


def _varied(word: str | None) -> dict[str, Any] | None:
    from meta_rl.runs.config import parse_overrides

    return parse_overrides([word], "[{}]") if word else None


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A preset, or a YAML or JSON file.")],
    overrides: Overrides = None,
    out: Out = None,
) -> None:
    """Train from a preset or a config file."""
    from meta_rl.runs.config import parse_overrides
    from meta_rl.runs.run import Run

    display.train(Run.create(config, parse_overrides(overrides or []), out))


@app.command()
def resume(folder: Folder, overrides: Overrides = None) -> None:
    """Continue a run exactly; n_itr=N extends it, and an offline run takes new planner keys."""
    from meta_rl.runs.config import parse_overrides
    from meta_rl.runs.folders import is_offline
    from meta_rl.runs.offline import OfflineRun
    from meta_rl.runs.run import Run

    keys = parse_overrides(overrides or [])
    if is_offline(folder):
        display.offline(OfflineRun.resume(folder, keys))
    else:
        display.train(Run.resume(folder, keys))


@app.command()
def test(
    folder: Folder,
    overrides: Overrides = None,
    steps: Steps = None,
    tasks: Tasks = None,
    split: Split = "test",
    task_file: TaskFile = None,
    vary: Vary = None,
    checkpoint: Checkpoint = "last",
    inner_lr: Annotated[
        str | None, typer.Option(help="A rate for each step, such as 0.5,0.25. The last repeats.")
    ] = None,
    deterministic: Deterministic = False,
    physics: Annotated[
        str | None, typer.Option(help="published or fast. Default: as in training.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the results. Default: DIR/test.")
    ] = None,
) -> None:
    """Score a run's policy before and after adapting, and after adapting to the wrong task."""
    from meta_rl.reports.adaptation import report
    from meta_rl.runs.config import parse_overrides
    from meta_rl.runs.run import opened_for_test
    from meta_rl.runs.testing import Plan
    from meta_rl.util.checks import Rates, convert

    rates = convert("--inner-lr", Rates, inner_lr) if inner_lr else None
    plan = Plan(steps, rates, deterministic, tasks, split, task_file, vary=_varied(vary))
    keys = parse_overrides([*(overrides or []), *([f"physics={physics}"] if physics else [])])
    run = opened_for_test(folder, keys, checkpoint, plan)
    display.notes(run.experiment.notices)
    for part in report(run, plan, out):
        display.show(part)


@app.command()
def report(
    folders: Folders,
    format: Annotated[
        str | None, typer.Option(help="markdown, latex or csv. Default: by the name of --out.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A file. Default: the terminal.")] = None,
    column: Annotated[str, typer.Option(help="What is scored: a metric of the env's.")] = "return",
    iqm: Annotated[bool, typer.Option("--iqm", help="The interquartile mean over seeds.")] = False,
    label: Labels = None,
    steps: Steps = None,
    tasks: Tasks = None,
    split: Split = "test",
    task_file: TaskFile = None,
    vary: Vary = None,
    checkpoint: Checkpoint = "last",
    deterministic: Deterministic = False,
    fine_tune: Annotated[
        bool, typer.Option("--fine-tune", help="Fine-tune the methods that do not adapt.")
    ] = False,
    keys: Annotated[
        list[str] | None,
        typer.Option(
            "--with", metavar="KEY=VALUE", help="A key for the tests. LABEL:KEY is for one label."
        ),
    ] = None,
) -> None:
    """A table with a row for each group of seeds. Runs that are untested or stale are tested."""
    from meta_rl.reports import study, tables
    from meta_rl.runs.config import parse_overrides
    from meta_rl.util.files import write_text

    form, changes = tables.chosen_format(format, out), parse_overrides(keys or [])
    if out and out.is_file() and out.name in ("progress.csv", "validation.csv", "adaptation.csv"):
        raise UserError(f"{out} is among a run's own files: choose another --out")
    table = study.report(
        folders,
        column,
        iqm=iqm,
        labels=label or [],
        steps=steps,
        tasks=tasks,
        split=split,
        task_file=task_file,
        vary=_varied(vary),
        checkpoint=cast(Any, checkpoint),
        deterministic=deterministic,
        fine_tune=fine_tune,
        keys=changes,
        tell=lambda notice: display.notes([notice]),
    )
    text = tables.FORMATS[form](table)
    display.notes([table.attrs["caption"]] if out or form == "csv" else [])
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, text)
    print(f"Wrote {out}\n" if out else text, end="")


@app.command()
def collect(
    folder: Folder,
    out: Annotated[Path, typer.Option(help="A new .npz or .hdf5 file.")],
    episodes: Annotated[int, typer.Option(min=1, help="How many episodes to record.")] = 10,
    deterministic: Deterministic = False,
) -> None:
    """Record a run's policy as a dataset in D4RL's layout."""
    from meta_rl.data.files import check_writable, save_dataset
    from meta_rl.runs.run import Run

    check_writable(out)
    display.notes((run := Run.open(folder)).experiment.notices)
    dataset = run.collect(episodes, deterministic)
    save_dataset(dataset, out)
    display.out.print(
        f"Wrote {episodes:,} episodes, {len(dataset):,} steps, to {out}. "
        f"Their mean return is {shown(dataset.returns.mean(), 1)}"
    )


@app.command()
def offline(
    dataset: Annotated[Path, typer.Argument(help="A .npz or .hdf5 file, or a Minari folder.")],
    overrides: Overrides = None,
    out: Out = None,
) -> None:
    """Learn a model and an actor from a dataset, and plan with them. It needs env=ID."""
    from meta_rl.runs.config import parse_overrides
    from meta_rl.runs.offline import OfflineRun

    display.offline(OfflineRun.create(dataset, parse_overrides(overrides or []), out))


@app.command()
def sweep(
    config: Annotated[str, typer.Argument(help="A preset or a config file, or several as A,B,C.")],
    out: Annotated[Path, typer.Option(help="Gets a folder for each run.")],
    choices: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=A,B,...]...", help="Config keys, each with its choices."),
    ] = None,
    jobs: Jobs = None,
    ray: Ray = None,
) -> None:
    """Train every combination of the choices. The same command again finishes what is left."""
    from meta_rl.runs.config import parse_overrides
    from meta_rl.runs.sweeps import Sweep

    sources = [config] if Path(config).is_file() else config.split(",")
    if not display.sweep(Sweep(sources, parse_overrides(choices or [], "[{}]"), out), ray, jobs):
        raise typer.Exit(1)


@app.command()
def tune(
    config: Annotated[str, typer.Argument(help="A preset, or a YAML or JSON file.")],
    keys: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY=RANGE...", help="LOW:HIGH, LOW:HIGH:log or A,B,C. One value fixes a key."
        ),
    ],
    out: Annotated[Path, typer.Option(help="Gets a folder for each trial.")],
    trials: Annotated[int, typer.Option(min=1, max=1000, help="How many, in all.")] = 20,
    jobs: Jobs = None,
    ray: Ray = None,
) -> None:
    """Search for settings on validation tasks. The same command again goes on with the search."""
    from meta_rl.runs.search_space import Space
    from meta_rl.runs.tuning import Search

    display.tune(Search(Space(config, keys), out), trials, jobs, ray)


@app.command()
def plot(
    folders: Folders,
    out: Annotated[Path, typer.Option(help="A .png, .svg or .pdf file.")] = Path("plot.png"),
    x: Annotated[
        str, typer.Option(help="The x axis: steps, time, minutes or iterations, or several as A,B.")
    ] = "steps",
    log_x: Annotated[bool, typer.Option("--log-x", help="Make that axis logarithmic.")] = False,
    column: Annotated[
        list[str] | None, typer.Option(help="A logged column or a metric, in place of the return.")
    ] = None,
    adaptation: Annotated[
        bool, typer.Option("--adaptation", help="Add the curves of `meta-rl test`.")
    ] = False,
    validation: Annotated[
        bool, typer.Option("--validation", help="Add the curves of eval_every.")
    ] = False,
    by_task: Annotated[
        bool, typer.Option("--by-task", help="Add the test's return against the task's value.")
    ] = False,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Draw only the tests that varied this entry."),
    ] = None,
    smooth: Annotated[int, typer.Option(min=1, help="Average over this many iterations.")] = 1,
    label: Labels = None,
    title: Annotated[str | None, typer.Option(help="The title. Default: the env's name.")] = None,
    xlabel: Annotated[str | None, typer.Option(help="The x axis's label.")] = None,
    ylabel: Annotated[str | None, typer.Option(help="The y axis's label.")] = None,
) -> None:
    """Draw learning curves, grouped by the settings that differ, with intervals over seeds."""
    from meta_rl.reports import curves

    curves.plot(
        folders,
        out,
        x,
        column or [],
        adaptation,
        validation=validation,
        by_task=by_task,
        vary=vary or [],
        smooth=smooth,
        log_x=log_x,
        labels=label or [],
        title=title,
        xlabel=xlabel,
        ylabel=ylabel,
    )
    display.out.print(f"Wrote {out}")


@app.command()
def video(
    folder: Folder,
    out: Annotated[
        Path | None, typer.Option(help="An .mp4 or .gif file. Default: DIR/video.mp4.")
    ] = None,
    task: Annotated[int, typer.Option(min=0, max=999, help="Which task of the test.")] = 0,
    steps: Annotated[
        int | None, typer.Option(min=0, max=10_000, help="Rounds of adaptation.")
    ] = None,
    size: Annotated[int, typer.Option(min=64, max=1024, help="Each side's pixels.")] = 320,
    deterministic: Deterministic = False,
) -> None:
    """Film one task before and after adaptation, side by side, without a screen."""
    from meta_rl.reports.videos import film
    from meta_rl.runs.run import Run

    out = out or folder / "video.mp4"
    run = Run.open(folder)
    display.notes(run.experiment.notices)
    film(run, out, steps, size, deterministic, task)
    display.out.print(f"Wrote {out}")


@app.command()
def view(folder: Folder, overrides: Overrides = None, deterministic: Deterministic = False) -> None:
    """Watch the policy in MuJoCo's viewer. Enter is the next task; Backspace wipes its memory."""
    from meta_rl.reports import viewer
    from meta_rl.runs.config import parse_overrides
    from meta_rl.runs.run import opened_for_test

    run = opened_for_test(folder, parse_overrides(overrides or []))
    display.notes(run.experiment.notices)
    for line in viewer.view(run, deterministic):
        display.out.print(line)


@app.command()
def export(
    folder: Folder,
    out: Annotated[
        Path | None, typer.Option(help="An .onnx or .pt2 file. Default: DIR/policy.onnx.")
    ] = None,
    checkpoint: Checkpoint = "last",
) -> None:
    """Write the policy, with its normalisers, action scale and memory, as one file."""
    from meta_rl.runs.run import opened_for_test
    from meta_rl.scripting import exporting
    from meta_rl.scripting.agent import Agent

    exporting.check_name(out := out or folder / "policy.onnx")
    display.notes((run := opened_for_test(folder, {}, checkpoint)).experiment.notices)
    module = Agent(run.trained.policy, run.trainer.env, True, run.trainer).to_torch()
    inputs, outputs = exporting.export(module, out)
    display.out.print(f"Wrote {out}: from {', '.join(inputs)} to {' and '.join(outputs)}")
    if run.trainer.algo.adapts_by == "steps":
        way = 'the manual\'s page "Deploy a policy" shows how to export an adapted one'
        display.notes([f"this is the policy before its inner step: {way}"])
    if size := getattr(module, "state_size", 0):
        display.out.print(f"The state is [n, {size}], and zeros begin a trial.")


@app.command("list")
def list_names(
    what: Annotated[
        str | None, typer.Argument(help="presets, envs, algos or keys. Default: the first three.")
    ] = None,
) -> None:
    """Show the presets with their purpose and time, the envs, the algorithms, or every key."""
    from meta_rl.reports.listings import listing

    for part in listing(what):
        display.show(part)


def main(arguments: list[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is a Ctrl-C
    for stream in (sys.stdout, sys.stderr):  # redirected output on Windows has no arrows
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    if arguments is None and sys.argv[1:2] == ["train"] and not ALONE & {*sys.argv}:
        from meta_rl.util.processes import start_spare

        start_spare("meta_rl.runs.run")  # for the first worker, if the run turns out to want one
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: display.notes([str(message)])
            app(arguments, prog_name="meta-rl")
    except SystemExit as stop:
        *_, (frame, line) = traceback.walk_tb(stop.__traceback__)
        if frame.f_globals["__name__"].partition(".")[0] in ("typer", "click", "rich"):
            raise
        display.err.print(f"error: {frame.f_code.co_filename}, line {line}, called {stop!r}")
        sys.exit(1)
    except (UserError, OSError) as error:
        display.err.print(f"error: {error}")
        sys.exit(2)
    except (EnvError, TrainingDiverged) as error:
        display.err.print(f"error: {error}\nThe last good checkpoint, if any, is untouched.")
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        from meta_rl.util.errors import shortage

        if not (message := shortage(error)):
            raise
        display.err.print(f"error: {message}")
        sys.exit(2)


def run_script(presets: Mapping[str, Any]) -> None:
    """`python experiments/BODY.py [PRESET] [KEY=VALUE ...]`; the first preset is the default."""
    arguments = sys.argv[1:]
    named = arguments and "=" not in arguments[0] and not arguments[0].startswith("-")
    main(["train", *([] if named else [next(iter(presets))]), *arguments])

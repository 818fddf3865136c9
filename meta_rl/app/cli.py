"""The `meta-rl` command. Each command imports what it needs, so that `--help` is instant."""

import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from meta_rl.app import display
from meta_rl.core.errors import EnvError, TrainingDiverged, UserError

app = typer.Typer(
    help="MAML-style meta-reinforcement learning on batched MuJoCo.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")]


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A preset, or a YAML or JSON file.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="Default: a new folder in data/runs.")] = None,
) -> None:
    """Train from a preset or a config file."""
    from meta_rl.app.config import parse_overrides
    from meta_rl.app.runs import Run

    display.train(Run.create(config, parse_overrides(overrides or []), out))


@app.command()
def resume(folder: Folder, overrides: Overrides = None) -> None:
    """Continue a run exactly; n_itr=N or max_steps=N extends it."""
    from meta_rl.app.config import parse_overrides
    from meta_rl.app.runs import Run

    display.train(Run.resume(folder, parse_overrides(overrides or [])))


@app.command()
def test(
    folder: Folder,
    steps: Annotated[
        int | None, typer.Option(min=0, max=10_000, help="Inner steps. Default: as in training.")
    ] = None,
    tasks: Annotated[int, typer.Option(min=1, help="Unseen tasks.")] = 40,
    inner_lr: Annotated[
        str | None, typer.Option(help="A rate for each step, such as 0.5,0.25. The last repeats.")
    ] = None,
) -> None:
    """Adapt a run's policy to tasks that training never saw."""
    from meta_rl.app.plots import plot_adaptation
    from meta_rl.app.runs import Run
    from meta_rl.core.checks import Rates, convert
    from meta_rl.core.stats import bootstrap_interval

    def interval(values: Any) -> str:
        low, high = bootstrap_interval(values)
        return f"{values.mean():.2f} [{low:.2f}, {high:.2f}]"

    run = Run.open(folder, {"meta_batch_size": tasks})
    rates = convert("--inner-lr", Rates, inner_lr) if inner_lr else None
    returns = run.test(run.trainer.num_inner_grad_steps if steps is None else steps, rates)
    plot = folder / "test" / "adaptation.png"
    plot_adaptation(returns, run.experiment.settings["env"], plot)
    display.out.print(f"Mean and 95% interval over {tasks} unseen tasks")
    display.table(
        ["step", "return", "gain over step 0"],
        [
            [step, interval(after), interval(after - returns[:, 0]) if step else ""]
            for step, after in enumerate(returns.T)
        ],
    )
    display.out.print(f"Wrote {plot.with_suffix('.csv')} and {plot}")


@app.command("list")
def list_names() -> None:
    """Show the presets, envs and algorithms."""
    import meta_rl
    from meta_rl.app import catalog, config

    loaded = {name: config.load(name).values for name in config.presets()}
    rows = [[name, v.get("env", ""), v.get("algo", "promp")] for name, v in loaded.items()]
    display.table(["preset", "env", "algo"], rows)
    display.out.print()
    families = meta_rl.envs.FAMILIES.items()
    display.table(["env", "task"], [[name, family.__doc__] for name, family in families])
    display.out.print()
    rows = [[name, class_name] for name, (class_name, _) in catalog.ALGORITHMS.items()]
    display.table(["algo", "class"], rows)
    display.out.print("\nBoth env= and algo= also take module:Class.")


def main(arguments: list[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is a Ctrl-C
    try:
        app(arguments, prog_name="meta-rl")
    except (UserError, OSError) as error:
        display.err.print(f"error: {error}")
        sys.exit(2)
    except (EnvError, TrainingDiverged) as error:
        display.err.print(f"error: {error}\nThe last good checkpoint, if any, is untouched.")
        sys.exit(1)


def run_script(presets: Mapping[str, Any]) -> None:
    """`python experiments/BODY.py [PRESET] [KEY=VALUE ...]`; the first preset is the default."""
    arguments = sys.argv[1:]
    named = arguments and "=" not in arguments[0] and not arguments[0].startswith("-")
    main(["train", *([] if named else [next(iter(presets))]), *arguments])

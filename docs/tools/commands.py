"""What the command line says of itself: each command's options, and the presets."""

import functools

import typer

from docs.tools.markdown import table
from meta_rl.cli.commands import app
from meta_rl.experiments.guide import GROUPS
from meta_rl.reports.listings import duration

COMMANDS = typer.main.get_command(app).commands
EXPLAINED_ONCE = "DIR", "[KEY=VALUE]..."  # at the top of the page


def usage(name):
    command, items, words = COMMANDS[name], [], ["meta-rl", name]
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        word = parameter.opts[0] if is_option else parameter.metavar or parameter.name.upper()
        if not is_option or parameter.required:
            words += [word, parameter.name.upper()] if is_option else [word]
        if not parameter.help:
            raise ValueError(f"{word} of {name} has no help")
        default = f" Default: {parameter.default}." if parameter.default else ""
        if word not in EXPLAINED_ONCE:
            items.append(f"- `{word}`: {parameter.help}{default}\n")
    return f"`{' '.join(words)}`\n\n{command.help}\n" + "\n" * bool(items) + "".join(items)


def presets():
    parts = []
    for title, group in GROUPS.items():
        rows = [[f"`{name}`", duration(time), text] for name, (time, text) in group.items()]
        parts.append(f"## {title}\n\n{table(['Preset', 'Time', 'Purpose'], rows)}")
    return "\n".join(parts)


TABLES = {f"help-{name}": functools.partial(usage, name) for name in COMMANDS}
TABLES["presets"] = presets

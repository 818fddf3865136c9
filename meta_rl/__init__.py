"""MAML-style meta-reinforcement learning on batched MuJoCo.

`__init__.pyi` lists the public names, for editors and type checkers as well as for this module.
Each is imported on first use, so that `meta-rl --help` and env workers never load torch.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

from meta_rl.support import moved

__version__ = "0.1.0"

_HOMES = {
    alias.name: line.module
    for line in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(line, ast.ImportFrom)
    for alias in line.names
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        return moved.released_names(__name__)(name)
    if name in ("envs", "logger", "losses", "utils"):
        return importlib.import_module(f"{_HOMES[name]}.{name}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)


moved.install()

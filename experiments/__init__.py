"""One script for each body, declaring its presets, and the studies.

A preset under `paper/` has the published settings, most of which come with its `algo`.
"""

import importlib
from typing import Any

Presets = dict[str, dict[str, Any]]
BODIES = ("point", "tabular", "half_cheetah", "hopper", "walker", "ant", "humanoid", "swimmer")
METHODS = ("any_family", "memory", "off_policy", "single_task", "offline")
SCRIPTS = (*BODIES, "arms", "go1", "meta_world", *METHODS)


def presets() -> Presets:
    scripts = [importlib.import_module(f"{__name__}.{name}") for name in SCRIPTS]
    return {name: values for script in scripts for name, values in script.PRESETS.items()}

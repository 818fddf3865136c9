"""The user's modules and models, for a node that shares no disk with us.

They are laid out there as they are here, under one folder. So a path from the current folder or
from `__file__` finds its file, and `util.files.moved` finds that of an absolute path.
"""

import functools
import importlib
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from meta_rl.util.files import MIRROR, mirrored

_ABSOLUTE = re.compile(rb"""(\b(?:file\w*|meshdir|assetdir|texturedir)\s*=\s*["'])(/[^"']*)""")


def _is_installed(path: Path) -> bool:
    folders = [sysconfig.get_path("stdlib"), site.getuserbase(), *site.getsitepackages()]
    return any(map(path.is_relative_to, folders))


@functools.cache  # it is asked about thousands of modules, whenever a run is opened
def _is_users(file: str) -> bool:
    return file.endswith(".py") and not _is_installed(Path(file))


def users_modules(script: bool = False) -> dict[str, Path]:
    """The file of each imported module that is not installed, by the path that imports it.

    With `script`, the program's own file is among them.
    """
    found, main = {}, sys.modules["__main__"]
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        ours = name.partition(".")[0] == "meta_rl" or (module is main and not script)
        if not ours and _is_users(file) and (path := Path(file)).is_file():
            suffix = "/__init__.py" if path.name == "__init__.py" else ".py"
            found[name.replace(".", "/") + suffix] = path.absolute()
    return found


@dataclass(frozen=True)
class UsersFiles:
    contents: dict[Path, bytes]
    current: Path
    roots: list[Path]  # from which the modules are imported

    @classmethod
    def read(cls, models: Iterable[Path] = ()) -> Self:
        """Every imported module that is not installed, and these files of models."""
        contents = {path: path.read_bytes() for path in models if not _is_installed(path)}
        roots = []
        for name, path in users_modules().items():
            usual = path.as_posix().endswith(f"/{name}")
            roots.append(root := path.parents[name.count("/")] if usual else Path.cwd())
            contents[root / name] = path.read_bytes()
        return cls(contents, Path.cwd(), list(dict.fromkeys(roots)))

    def move_in(self, folder: Path) -> None:
        """Writes them under an empty folder, and makes this process find them there."""
        sent = {place for path in self.contents for place in (path, *path.parents)}

        def relocated(found: re.Match[bytes]) -> bytes:
            ours = Path(os.path.normpath(os.fsdecode(found[2]))) in sent
            return found[1] + os.fsencode(folder) * ours + found[2]

        for path, data in self.contents.items():
            data = _ABSOLUTE.sub(relocated, data) if path.suffix == ".xml" else data
            mirrored(path, folder).parent.mkdir(parents=True, exist_ok=True)
            mirrored(path, folder).write_bytes(data)
        mirrored(self.current, folder).mkdir(parents=True, exist_ok=True)
        os.chdir(mirrored(self.current, folder))
        os.environ[MIRROR] = str(folder)
        modules = (path for path in self.contents if path.suffix == ".py")
        # A package that the node has stays whole, unless it is not the one that the driver has.
        stale = any(path.is_file() and path.read_bytes() != self.contents[path] for path in modules)
        place = 0 if stale else len(sys.path)
        sys.path[place:place] = [str(mirrored(root, folder)) for root in self.roots]
        importlib.invalidate_caches()

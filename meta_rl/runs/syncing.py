"""Keeping a copy of a run folder up to date on another machine. Only changed blocks travel."""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from meta_rl.util.files import atomic

BLOCK = 2**14  # bytes
Digests = dict[int, bytes]  # of a file's blocks that are not all zero, by their offsets


class Patch(NamedTuple):
    """What brings one file up to date."""

    size: int
    blocks: dict[int, bytes]  # by their offsets


class Watched:
    """A folder, of which the other side has nothing yet."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.known = folder, dict[str, tuple[int, Digests]]()

    def news(self) -> dict[str, Patch]:
        """A patch for each file that has changed since the last call, by its relative path."""
        paths = [path for path in self.folder.rglob("[!.]*") if path.is_file()]
        # The checkpoint comes last, so that a half-written copy is never ahead of its log.
        paths.sort(key=lambda path: path.suffix == ".pt")
        patches = {}
        for path in paths:
            name, size = path.relative_to(self.folder).as_posix(), path.stat().st_size
            (size_then, then), now, blocks = self.known.get(name, (-1, {})), Digests(), {}
            for offset, block in _blocks(path):
                now[offset] = hashlib.sha1(block, usedforsecurity=False).digest()
                if now[offset] != then.get(offset):
                    blocks[offset] = block
            blocks |= {offset: bytes(BLOCK) for offset in then.keys() - now.keys()}
            self.known[name] = size, now
            if blocks or size != size_then:
                patches[name] = Patch(size, blocks)
        return patches


def apply(folder: Path, patches: dict[str, Patch]) -> None:
    """Each file is replaced whole, or not at all."""
    for name, (size, blocks) in patches.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            for source in (_blocks(path) if path.exists() else (), blocks.items()):
                for offset, block in source:
                    file.seek(offset)
                    file.write(block)
            file.truncate(size)


def _blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Those that are not all zero. Most of a young replay is."""
    with path.open("rb") as file:
        for number, block in enumerate(iter(functools.partial(file.read, BLOCK), b"")):
            if block != bytes(len(block)):
                yield number * BLOCK, block

"""A folder's copy on another machine."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meta_rl.data.replay import Replay
from meta_rl.runs.syncing import BLOCK, Watched, apply

PIECES = st.tuples(st.sampled_from([b"\0", b"a", b"b"]), st.sampled_from([1, 9, BLOCK, 2 * BLOCK]))


@given(st.lists(st.lists(PIECES, max_size=4), max_size=5))
def test_the_copy_follows_a_file_that_grows_shrinks_and_is_zeroed(versions):
    with tempfile.TemporaryDirectory() as here, tempfile.TemporaryDirectory() as there:
        watched = Watched(Path(here))
        for pieces in versions:
            Path(here, "file").write_bytes(data := b"".join(byte * n for byte, n in pieces))
            apply(Path(there), watched.news())
            assert Path(there, "file").read_bytes() == data
            assert not watched.news()


def test_only_the_new_rows_of_a_replay_travel():
    Path("here").mkdir()
    replay, watched = Replay(40, 10_000, 43, 600), Watched(Path("here"))
    for task in 39, 3, 39:
        replay.add(task, rows := np.ones((600, 43), np.float32))
        replay.store(Path("here/replay.bin"))
        (patch,) = (news := watched.news()).values()
        assert sum(map(len, patch.blocks.values())) <= rows.nbytes + 2 * BLOCK
        apply(Path("there"), news)
    assert Path("there/replay.bin").read_bytes() == Path("here/replay.bin").read_bytes()

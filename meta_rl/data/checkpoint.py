"""Checkpoints: plain data with a format version. Opening one never runs code."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from meta_rl.util.errors import TrainingDiverged, UserError
from meta_rl.util.files import atomic
from meta_rl.util.scopes import Shared

FORMAT = 7
NAME = "checkpoint.pt"

# NumPy's numbers and arrays inside a user's lists are stored as they are. These rebuild them.
_NUMPY: list[Any] = [np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.int8().__reduce__()[0]]
_NUMPY += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDU"}
_allowing_numpy = Shared(lambda: torch.serialization.safe_globals(_NUMPY))


def _stored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stored(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        if not np.isfinite(value).all():
            raise TrainingDiverged("the state to be saved")
        return torch.tensor(value)
    return value


def _loaded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _loaded(item) for key, item in value.items()}
    return value.numpy() if isinstance(value, torch.Tensor) else value


def save(path: Path, state: dict[str, Any]) -> None:
    """Writes nested dicts and lists of arrays, numbers and text. Anything else is refused."""
    data = io.BytesIO()  # so that a full disk raises OSError, not an error from torch's writer
    torch.save({"format": FORMAT} | _stored(state), data)
    data.seek(0)
    with _allowing_numpy():
        if others := torch.serialization.get_unsafe_globals_in_checkpoint(data):
            raise UserError(
                f"a state_dict holds a {others[0]}, which a checkpoint could not give back: "
                "keep to dicts and lists of arrays, numbers and text"
            )
    with atomic(path) as file:
        file.write(data.getbuffer())


def load(path: Path) -> dict[str, Any]:
    data = io.BytesIO(path.read_bytes())
    try:
        if zipfile.ZipFile(data).testzip():  # torch writes checksums, but does not check them
            raise ValueError("a checksum is wrong")
        data.seek(0)
        with _allowing_numpy():
            state = torch.load(data, weights_only=True, map_location="cpu")
        version = int(state.pop("format"))
    except Exception as error:  # torch raises half a dozen kinds for a damaged file
        raise UserError(f"{path} is damaged or is not a checkpoint") from error
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this meta-rl reads {FORMAT}: upgrade it")
    return _loaded(state)


def restore(path: Path, thing: Any, state: dict[str, Any] | None = None) -> None:
    """Loads the file, or the `state` already read from it, into `thing.load_state_dict`."""
    state = state or load(path)
    try:
        thing.load_state_dict(state)
    except (KeyError, TypeError, UserError) as error:
        raise UserError(f"{path} does not fit this run's params.json: {error}") from None

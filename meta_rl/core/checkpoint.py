"""Checkpoints: plain data with a format version. Opening one never runs code."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from meta_rl.core.errors import TrainingDiverged, UserError
from meta_rl.core.files import atomic

FORMAT = 1
NAME = "checkpoint.pt"


def _stored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stored(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        if not np.isfinite(value).all():
            raise TrainingDiverged("the state to be saved")
        return torch.tensor(value)
    return value


def _loaded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _loaded(item) for key, item in value.items()}
    return value.numpy() if isinstance(value, torch.Tensor) else value


def save(path: Path, state: dict[str, Any]) -> None:
    """Writes nested dicts of NumPy arrays, numbers and text."""
    data = io.BytesIO()  # so that a full disk raises OSError, not an error from torch's writer
    torch.save({"format": FORMAT} | _stored(state), data)
    with atomic(path) as file:
        file.write(data.getbuffer())


def load(path: Path) -> dict[str, Any]:
    data = io.BytesIO(path.read_bytes())
    try:
        if zipfile.ZipFile(data).testzip():  # torch writes checksums, but does not check them
            raise ValueError("a checksum is wrong")
        data.seek(0)
        state = torch.load(data, weights_only=True, map_location="cpu")
        version = int(state.pop("format"))
    except Exception as error:  # torch raises half a dozen kinds for a damaged file
        raise UserError(f"{path} is damaged or is not a checkpoint") from error
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this meta-rl reads {FORMAT}: upgrade it")
    return _loaded(state)


def restore(path: Path, thing: Any) -> None:
    """Loads the file into `thing`, which has a `load_state_dict`."""
    state = load(path)
    try:
        thing.load_state_dict(state)
    except (KeyError, TypeError, UserError) as error:
        raise UserError(f"{path} does not fit this run's params.json: {error}") from None

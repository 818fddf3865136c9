"""Datasets on disk. Sizes are checked before anything is read, and nothing is unpickled."""

import math
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from meta_rl.data.dataset import KEYS, Dataset
from meta_rl.data.env_facts import Env, default_horizon
from meta_rl.data.episodes import Arrays
from meta_rl.support.errors import UserError, import_extra
from meta_rl.support.files import atomic

MAX_BYTES = 8 * 10**9
HDF5 = (".hdf5", ".h5")


def load_dataset(path: str | Path, env: Env | None = None, horizon: int | None = None) -> Dataset:
    """Reads a `.npz` or `.hdf5` file in D4RL's layout, or a Minari dataset's folder.

    Args:
        path: The file or folder.
        env: If given, the data's sizes are checked against it, and the actions are clipped.
        horizon: The time limit, for data that does not mark its episodes. By default the env's.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"there is no dataset {path}")
    horizon = horizon or (default_horizon(env) if env else None)
    try:
        dataset = Dataset.of(_read(path), horizon)
        return dataset.fitted_to(env) if env else dataset
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except Exception as error:  # three libraries, each with many ways to say so
        raise UserError(f"{path} cannot be read: {type(error).__name__}: {error}") from error


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in (".npz", *HDF5):
        raise UserError(f"{path}: a dataset's name ends in .npz or .hdf5")
    if path.suffix.lower() in HDF5:
        import_extra("h5py", "offline")
    if path.exists():
        raise UserError(f"{path} exists already: choose another name")


def save_dataset(dataset: Dataset, path: str | Path) -> None:
    """Writes a new file in D4RL's layout.

    Args:
        dataset: What to write.
        path: A name that ends in `.npz` or `.hdf5`, and is not taken.
    """
    path = Path(path)
    check_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays: dict[str, Any] = dataset.arrays()
    with atomic(path) as file:
        if path.suffix.lower() in HDF5:
            with import_extra("h5py", "offline").File(file, "w") as root:
                root.update(arrays)
        else:
            np.savez(file, **arrays)


def _read(path: Path) -> Arrays:
    if path.is_dir() or (path.name == "main_data.hdf5" and _is_minari(path.parent)):
        return _read_minari(path if path.is_dir() else path.parent)
    if path.suffix.lower() == ".npz":
        return _read_npz(path)
    if path.suffix.lower() in HDF5:
        return _read_hdf5(path)
    raise UserError("a dataset is a .npz or .hdf5 file, or a Minari folder")


def _check_size(declared: Iterable[tuple[str, tuple[int, ...], np.dtype]]) -> None:
    total = 0
    for key, shape, dtype in declared:
        total += math.prod(shape) * max(dtype.itemsize, 4)
        if total > MAX_BYTES:
            raise UserError(
                f"{key} has the shape {shape}, which is too large: "
                f"the limit for a dataset is {MAX_BYTES / 1e9:.0f} GB"
            )


def _narrowed(values: np.ndarray) -> np.ndarray:
    """At once, so that only one key at a time is held in float64."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values


def _read_npz(path: Path) -> Arrays:
    def declared(key: str) -> tuple[str, tuple[int, ...], np.dtype]:
        with archive.open(f"{key}.npy") as file:
            major, _ = np.lib.format.read_magic(file)
            header = getattr(np.lib.format, f"read_array_header_{min(major, 2)}_0")
            shape, _, dtype = header(file)
        if dtype.hasobject:
            raise UserError(f"{key} holds pickled objects, which are never loaded")
        return key, shape, dtype

    with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as arrays:
        keys = [key for key in KEYS if key in arrays]
        _check_size(map(declared, keys))
        return {key: _narrowed(arrays[key]) for key in keys}


def _read_hdf5(path: Path) -> Arrays:
    h5py = import_extra("h5py", "offline")
    with h5py.File(path, "r") as root:
        found = {key: root[key] for key in KEYS if isinstance(root.get(key), h5py.Dataset)}
        _check_size((key, array.shape, array.dtype) for key, array in found.items())
        return {key: _narrowed(np.asarray(array)) for key, array in found.items()}


def _is_minari(folder: Path) -> bool:
    return (folder / "metadata.json").is_file()


def _read_minari(folder: Path) -> Arrays:
    folder = folder if _is_minari(folder) else folder / "data"
    if not _is_minari(folder):
        raise UserError("this folder is not a Minari dataset: it has no data/metadata.json")
    storage = import_extra("minari.dataset.minari_storage", "offline").MinariStorage.read(folder)
    observed, acted = storage.observation_space, storage.action_space
    shape = (storage.total_steps, 2 * spaces.flatdim(observed) + spaces.flatdim(acted))
    _check_size([("the data", shape, np.dtype(np.float32))])
    if (folder / "main_data.hdf5").exists():  # what the metadata says may not be true
        with import_extra("h5py", "offline").File(folder / "main_data.hdf5", "r") as root:
            found: list[Any] = []
            root.visititems(lambda _, item: found.append(item) if hasattr(item, "shape") else None)
            _check_size((array.name, array.shape, array.dtype) for array in found)
    parts: dict[str, list[np.ndarray]] = {key: [] for key in KEYS}
    for episode in storage.get_episodes(range(storage.total_episodes)):
        states, last = _flat(observed, episode["observations"]), np.zeros(len(episode["rewards"]))
        last[-1:] = 1
        steps = states[:-1], episode["actions"], episode["rewards"], episode["terminations"]
        for key, values in zip(KEYS, (*steps, last, states[1:]), strict=True):
            parts[key].append(_narrowed(np.asarray(values)))
    return {key: np.concatenate(parts.pop(key) or [np.zeros(0)]) for key in KEYS}


def _flat(space: spaces.Space[Any], values: Any) -> np.ndarray:
    """Gymnasium's `flatten`, for a whole episode at once."""
    if isinstance(space, spaces.Dict):
        return np.hstack([_flat(part, values[key]) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return np.hstack([_flat(*pair) for pair in zip(space, values, strict=True)])
    if isinstance(space, spaces.Discrete):
        return np.equal.outer(values, space.start + np.arange(space.n))
    return _narrowed(np.reshape(values, (len(values), -1)))

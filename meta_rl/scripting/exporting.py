"""Writing an agent's module as an ONNX file, or as a program of `torch.export`."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from meta_rl.data.spaces import Space, part_items, parts
from meta_rl.scripting.exported import ExportedMemory, ExportedPolicy
from meta_rl.util.errors import UserError, import_extra
from meta_rl.util.files import atomic

ROWS = 2  # of the example, since tracing would take a batch of one for the only size


def check_name(out: Path) -> None:
    if out.suffix not in (".onnx", ".pt2"):
        raise UserError(f"{out}: an export's name ends in .onnx or .pt2")
    if out.suffix == ".onnx":
        import_extra("onnxscript", "export")


def export(module: ExportedPolicy, out: Path) -> tuple[list[str], list[str]]:
    """Writes the whole file or none. Returns the names of its inputs and of its outputs."""
    check_name(out)
    inputs, outputs = [name for name, _ in parts(module.observed)], ["action"]
    example = [_example(module.observed)]
    if isinstance(module, ExportedMemory):
        more = {"state": torch.zeros(ROWS, module.state_size), "done": torch.zeros(ROWS) > 0}
        more |= {"reward": torch.zeros(ROWS)} if module.reads_reward else {}
        inputs, outputs, example = (
            [*inputs, *more],
            [*outputs, "next_state"],
            [*example, *more.values()],
        )
    data = io.BytesIO()
    try:
        with _quiet():
            sizes = tuple(_any_rows(each, torch.export.Dim.DYNAMIC) for each in example)
            program = torch.export.export(module, tuple(example), dynamic_shapes=sizes)
            if out.suffix == ".pt2":
                torch.export.save(program, data)
            else:
                sizes = tuple(_any_rows(each, "n") for each in example)
                names: Any = {"input_names": inputs, "output_names": outputs}
                made: Any = torch.onnx.export(program, dynamic_shapes=sizes, verbose=False, **names)
                data.write(made.model_proto.SerializeToString())
    except Exception as error:  # tracing a user's module may fail in any way
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300]
        own = module.policy.user_module
        raise UserError(
            f"{f'the module {own.name}' if own else 'this policy'} cannot be exported to "
            f"{out.suffix}: {type(cause).__name__}: {reason}"
        ) from error
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic(out) as file:
        file.write(data.getvalue())
    return inputs, outputs


def _example(space: Space) -> Any:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        found = {key: _example(part) for key, part in part_items(space)}
        return found if isinstance(space, spaces.Dict) else tuple(found.values())
    dtype = np.float32 if np.dtype(space.dtype).kind == "f" else space.dtype
    return torch.tensor(np.zeros((ROWS, *(space.shape or ())), dtype))


def _any_rows(example: Any, size: Any) -> Any:
    if isinstance(example, dict):
        return {key: _any_rows(part, size) for key, part in example.items()}
    return tuple(_any_rows(part, size) for part in example) if type(example) is tuple else {0: size}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failure prints whole graphs, and a success has notes for torch's own developers."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)

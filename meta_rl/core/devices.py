"""Where the policy and its update are computed.

Parameters, samples and checkpoints always live on the CPU, and visit the device for each call. So
nothing that is stored, or sent to a shard, depends on the device.
"""

from typing import Literal

import torch
from torch import Tensor

from meta_rl.core.checks import checked
from meta_rl.core.errors import UserError

Device = Literal["cpu", "cuda"]
_device: Device = "cpu"


@checked
def set_device(device: Device) -> None:
    global _device
    if device == "cuda" and not torch.cuda.is_available():
        why = "it sees none" if torch.version.cuda else "this is its CPU build"
        raise UserError(f"device=cuda needs a GPU that torch can use, and {why}: use device=cpu")
    _device = device


def get_device() -> Device:
    return _device


def placed(tensor: Tensor) -> Tensor:
    """On the device. Gradients flow back through the move."""
    return tensor.to(_device)

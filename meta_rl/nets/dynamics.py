"""A model of one step that is linear in the task, so that fitting it to a task is easy."""

from collections.abc import Sequence

from torch import Tensor

from meta_rl.nets.network import MLP


class LinearInTask(MLP):
    """Predicts an outcome as f₀(x) + Σₖ zₖ fₖ(x), which is `combined(model.terms(…), z)`."""

    def __init__(self, inputs: int, sizes: Sequence[int], outcomes: int, z_size: int) -> None:
        super().__init__((inputs, *sizes, (z_size + 1) * outcomes), "relu")
        self.z_size = z_size

    def terms(self, params: Tensor, x: Tensor) -> Tensor:
        """params [..., size], x [..., n, inputs] -> each f, [..., n, z_size + 1, outcomes]"""
        return self(params, x).unflatten(-1, (self.z_size + 1, -1))

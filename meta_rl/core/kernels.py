"""The two operations that an update spends its time in, differentiable to any order.

They run through NumPy, whose kernels use every x86 vendor's vector units. Torch's use MKL, which
on AMD cores takes twice as long for these products and eight times as long for tanh.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class _MatMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        with np.errstate(all="ignore"):  # callers check that their results are finite
            return torch.from_numpy(np.matmul(a.detach().numpy(), b.detach().numpy()))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (grad,), (a, b), (need_a, need_b) = grads, ctx.saved_tensors, ctx.needs_input_grad
        return matmul(grad, b.mT) if need_a else None, matmul(a.mT, grad) if need_b else None


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = torch.from_numpy(np.tanh(x.detach().numpy()))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensor:
        return torch.ops.aten.tanh_backward(grads[0], ctx.saved_tensors[0])  # grad · (1 − y²)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """[..., n, k] @ [..., k, m]"""
    return _MatMul.apply(a, b)


def tanh(x: Tensor) -> Tensor:
    return _Tanh.apply(x)

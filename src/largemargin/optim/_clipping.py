"""Clipping gradients that are sparse, deferred or split over ranks."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from largemargin._checks import check_number
from largemargin._torch import can_read
from largemargin.ops.rows import total_by_index
from largemargin.optim._update import sparse_rows


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale gradients so that their joint 2-norm is at most ``max_norm``; return the norm before.

    Unlike PyTorch's, it accepts sparse gradients. It counts all shards of a `ShardedMarginHead`,
    so that every rank scales alike. With such a head every rank must call it.

    Args:
        parameters: Those of the backbone, whose gradients are the same on all ranks, and the head.
        max_norm: The largest norm to leave as it is.
    """
    max_norm = check_number("max_norm", max_norm)
    grads, squares = [], []
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is None:
            continue
        grad: Any = parameter.grad
        summed = grad
        if grad.is_sparse:
            rows, grad = sparse_rows(parameter)
            summed = grad if can_read(rows) else total_by_index(rows, grad)[0]
        dtype = torch.promote_types(grad.dtype, torch.float32)
        # By rows first: the CPU's norm of one long vector loses digits.
        norm: Any = torch.linalg.vector_norm(torch.linalg.vector_norm(summed, dim=-1, dtype=dtype))
        square = (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).square()
        squares.append(_over_shards(square, parameter))
        grads.append(grad)
    if not grads:
        return torch.zeros(())
    total = torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
    factor = (max_norm / (total + 1e-6)).clamp_max(1)
    for grad in grads:
        grad.mul_(factor.to(grad.device))
    return total


def _over_shards(square: Tensor, parameter: Tensor) -> Tensor:
    if not (dist.is_available() and dist.is_initialized()):
        return square
    from largemargin.distributed._wrappers import ranks_of  # Slow to import.

    ranks = ranks_of(parameter)
    return square if ranks is None else ranks.reduce_(square)

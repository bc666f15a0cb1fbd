"""A sample of a weight's rows, whose gradient is dense, sparse or deferred."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from largemargin._torch import accumulates_gradients, can_read
from largemargin.ops.deferred.gradient import DeferredGradient
from largemargin.ops.deferred.terms import Term, Terms
from largemargin.ops.memory import is_large, step_buffer, step_rows


def sampled_rows(weight: Tensor, index: Tensor, sparse: bool, defer: bool) -> Tensor:
    """Return ``weight[index]``, for distinct rows."""
    if (defer and not sparse) or (can_read(weight) and is_large(weight)):
        return _SampledRows.apply(weight, index, sparse, defer)
    return F.embedding(index, weight, sparse=True) if sparse else weight.index_select(0, index)


class _SampledRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, index: Tensor, sparse: bool, defer: bool) -> Tensor:
        ctx.save_for_backward(index)
        ctx.weight, ctx.sparse, ctx.defer = weight.detach(), sparse, defer
        return step_rows(weight, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (index,), weight = ctx.saved_tensors, ctx.weight
        if ctx.sparse:
            whole = torch.sparse_coo_tensor(index[None], grad, weight.shape, check_invariants=False)
        elif not accumulates_gradients():
            whole = torch.zeros_like(weight).index_add(0, index, grad)
        elif ctx.defer:
            whole = DeferredGradient(Terms(weight, Term(None, index, grad)))
        else:
            whole = step_buffer(weight, "gradient", weight.shape, weight.dtype)
            whole.zero_().index_copy_(0, index, grad)
        return whole, None, None, None

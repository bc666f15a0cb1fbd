"""A shard's gradient that gives the norm of all shards, so that PyTorch's clipping is right.

``clip_grad_norm_`` would see one shard on each rank and scale by another factor on each, and the
copies of the backbone would drift apart.
"""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from largemargin._torch import FOREACH_NORM, without_torch_function
from largemargin.distributed._ranks import Ranks
from largemargin.ops.deferred.gradient import DeferredGradient

_WATCHED = WeakTensorKeyDictionary()


def share_norms(weight: Tensor, ranks: Ranks) -> None:
    """See to it that the weight's gradient is a `ShardGradient` after each backward pass."""
    if weight.requires_grad and weight.is_leaf and weight not in _WATCHED:
        _WATCHED[weight] = weight.register_post_accumulate_grad_hook(
            functools.partial(_mark, ranks)
        )


def _mark(ranks: Ranks, weight: Tensor) -> None:
    if isinstance(weight.grad, DeferredGradient):
        weight.grad.terms.whole_norm = functools.partial(_whole_norm, ranks)
    # PyTorch refuses to clip a sparse gradient.
    elif type(weight.grad) is Tensor and not weight.grad.is_sparse:
        grad = weight.grad = weight.grad.as_subclass(ShardGradient)
        grad.ranks = ranks


class ShardGradient(Tensor):
    """A plain tensor, but ``vector_norm`` of all of it is a collective over the shards."""

    ranks: Ranks

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is FOREACH_NORM:
            return [torch.linalg.vector_norm(grad, *args[1:], **kwargs) for grad in args[0]]
        with without_torch_function():
            if function is torch.linalg.vector_norm and args and isinstance(args[0], cls):
                return _norm(*args, **kwargs)
            return function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()


def _norm(
    grad: ShardGradient, ord: float = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Tensor:
    if dim is not None or keepdim:
        return torch.linalg.vector_norm(grad, ord, dim, keepdim, **options)
    dtype = options.get("dtype") or grad.dtype
    wide = torch.promote_types(dtype, torch.float32)
    own = grad.new_full((), 0.0 if ord >= 0 else math.inf, dtype=wide)
    if grad.numel():
        own = torch.linalg.vector_norm(grad, ord, dtype=wide)
    return _whole_norm(grad.ranks, own, ord).to(dtype)


def _whole_norm(ranks: Ranks, own: Tensor, ord: float) -> Tensor:
    if math.isinf(ord):
        return ranks.reduce_(own, dist.ReduceOp.MAX if ord > 0 else dist.ReduceOp.MIN)
    power = ord or 1
    return ranks.reduce_(own**power) ** (1 / power)

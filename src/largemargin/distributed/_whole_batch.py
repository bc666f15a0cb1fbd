"""Giving every rank the whole batch, and each rank's features their gradient."""

from typing import Any

import torch
from torch import Tensor

from largemargin._core.batch import NEUTRAL, Batch
from largemargin._torch import sparse_parts
from largemargin.distributed._agreement import Call
from largemargin.distributed._ranks import Ranks, pack, unpack
from largemargin.ops.deferred.gradient import DeferredGradient


def gather_batch(
    batch: Batch, weight: Tensor, ranks: Ranks, calls: list[Call], feature_grad_factor: int
) -> tuple[Batch, Tensor]:
    """Return all ranks' rows, and the weight to score them with. One collective each way."""
    features, labels = batch.features, torch.atleast_2d(batch.labels)
    # What only some ranks' rows carry, the others' carry with no effect.
    names = [name for bit, name in enumerate(NEUTRAL) if any(c.by_row >> bit & 1 for c in calls)]
    columns = [
        batch.by_row.get(name, features.new_full(features.shape[:1], NEUTRAL[name]))
        for name in names
    ]
    labels = labels.expand(2 if "share" in names else 1, -1)
    tables = [torch.column_stack([features, *columns]).detach(), labels.T]
    counts = [call.rows for call in calls]
    numbers, all_labels = unpack(ranks.gather(pack(tables), counts), tables)
    all_features, by_row = numbers.split([features.shape[1], len(names)], 1)
    if any(call.features_need_grad for call in calls) and not features.requires_grad:
        features = features.detach().requires_grad_()  # Every rank must take part in backward.
    all_features, weight = _ReturnGradients.apply(
        features, weight, [all_features.contiguous()], ranks, counts, feature_grad_factor
    )
    return Batch(
        all_features,
        all_labels.T.contiguous() if "share" in names else all_labels.squeeze(1),
        dict(zip(names, by_row.unbind(1), strict=True)),
        batch.is_soft,
    ), weight


def bits_of(batch: Batch) -> int:
    """`Call.by_row`."""
    return sum(1 << bit for bit, name in enumerate(NEUTRAL) if name in batch.by_row)


class _ReturnGradients(torch.autograd.Function):
    # The weight passes through too, so that backward sees both gradients at once.

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, gathered: list[Tensor], *settings: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.settings, ctx.like = settings, features.new_empty(0)
        outputs = gathered[0].detach(), weight.detach()
        needs = ctx.needs_input_grad[:2]
        ctx.mark_non_differentiable(
            *(x for x, need in zip(outputs, needs, strict=True) if not need)
        )
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(
        ctx: Any, grad_features: Tensor | None, grad_weight: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        ranks, counts, factor = ctx.settings
        values = grad_weight
        if grad_weight is not None and grad_weight.is_sparse:
            values = sparse_parts(grad_weight)[1]
        elif isinstance(grad_weight, DeferredGradient):
            values = grad_weight.terms.bound()
        # `GradScaler` looks only at its own rank's gradients. This is NaN if the shard's has
        # overflowed and else 0, and adding it everywhere makes all ranks skip the step together.
        alarm = (ctx.like if values is None else values).sum(dtype=ctx.like.dtype) * 0
        if grad_features is None:
            alarm = ranks.reduce_(alarm)
        else:
            row = alarm.expand(1, grad_features.shape[1])
            rows = torch.cat([x for part in grad_features.split(counts) for x in (part, row)])
            total = ranks.return_to_owners(rows, [count + 1 for count in counts]).sum(0)
            alarm = total[-1, 0]
            grad_features = total[:-1] * (factor + alarm)
        if isinstance(grad_weight, DeferredGradient):
            grad_weight.mul_(1 + alarm)
        elif values is not None:
            values[:1, :1].add_(alarm)
        return grad_features, grad_weight, None, None, None, None

"""Combining each shard's scores into those of all the classes, with O(B) traffic."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from largemargin.distributed._ranks import Ranks
from largemargin.ops.rivals.contract import (
    ANCHOR,
    FEATURE_NORM,
    LABEL_FIELDS,
    LOG_TOTAL,
    PEAK,
    SPREAD,
    Problem,
    Spec,
)


def combine_tables(
    table: Tensor, problem: Problem, spec: Spec, owned: Tensor, ranks: Ranks
) -> tuple[Tensor, Tensor | None]:
    """Return the same table on every rank, and for smoothing, the scored classes' total weight.

    ``owned`` marks the labels in this rank's shard. Two collectives forward, and one backward.
    """
    own = table.detach()[:LOG_TOTAL]
    common = ranks.reduce_(own.clone(), dist.ReduceOp.MAX)
    shifts, spread = own - common, table[SPREAD]
    weight = table.new_full((1,), len(problem.weight) // spec.sub_centers)
    if problem.class_weight is not None:
        weight = problem.class_weight.sum(0, keepdim=True)
    if spec.smoothing:
        spread = spread.addcmul(shifts[ANCHOR], weight)
    # Every rank has the feature's norm, but its gradient must be counted once.
    owned = torch.atleast_2d(owned)
    measures = torch.where(torch.cat([owned[:1], *[owned] * LABEL_FIELDS]), table[FEATURE_NORM:], 0)
    parts = [(shifts[PEAK] + table[LOG_TOTAL]).exp(), spread, measures.flatten(), weight]
    sums = _Sum.apply(torch.cat(parts), ranks)
    total, others, weight = sums.split([len(spread), len(spread) + measures.numel(), 1])
    whole = torch.cat([common.flatten(), total.log(), others]).view(table.shape)
    return whole, None if problem.class_weight is None else weight.detach()[0]


class _Sum(torch.autograd.Function):
    # As under DDP, what is minimised is the mean over the ranks of what each calls backward on.

    @staticmethod
    def forward(ctx: Any, values: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.reduce_(values.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("A sharded head has no second derivative; drop create_graph=True.")
        return ctx.ranks.reduce_(grad / ctx.ranks.size), None

"""Combining each shard's scores into those of all the classes, with O(B) traffic."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from largemargin._scores import Scores
from largemargin.distributed._ranks import Ranks
from largemargin.margins._target import Geometry


def combine_scores(scores: Scores, owned: Tensor, num_scored: int, ranks: Ranks) -> Scores:
    """Return the same scores on every rank. ``owned`` marks the labels in this rank's shard.

    Two collectives forward, and one backward.
    """
    geometry, rivals = scores.geometry, scores.rivals
    peak = ranks.reduce_(rivals.detach().clone(), dist.ReduceOp.MAX)
    measures = torch.stack(geometry)
    parts = [
        torch.where(owned, measures, 0),
        (rivals - peak).exp(),
        scores.logit_sum,
        rivals.new_zeros(()) if scores.weight_sum is None else scores.weight_sum,
    ]
    sums = _Sum.apply(torch.cat([part.flatten() for part in parts]), ranks)
    flat = sums.split([part.numel() for part in parts])
    measures, total, logit_sum, weight_sum = map(Tensor.view_as, flat, parts)
    return Scores(
        Geometry(*measures.unbind()),
        peak + total.log(),
        logit_sum,
        None if scores.weight_sum is None else weight_sum,
        num_scored,
    )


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

"""Combining each shard's scores into those of all the classes, with O(B) traffic."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from largemargin._core.recording import generator_of, same_random_numbers_after
from largemargin._core.rows import Truth
from largemargin._core.sample import sample_size
from largemargin._core.score import Classes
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


class Shards(Classes):
    """One call's view of classes that are split over ranks."""

    def __init__(
        self, ranks: Ranks, num_classes: int, ignore_index: int, rate: float, seed: int | None
    ) -> None:
        self.ranks, self.ignore_index, self.rate, self.seed = ranks, ignore_index, rate, seed
        self.shards = ranks.split(num_classes)
        self.first, self.stop = self.shards[ranks.rank].start, self.shards[ranks.rank].stop

    def owned(self, values: Tensor, labels: Tensor) -> Tensor:
        is_owned = self._owns(labels)
        return torch.where(is_owned[0] if values.ndim < labels.ndim else is_owned, values, 0)

    def total(self, values: Tensor) -> Tensor:
        return self.ranks.reduce_(values)

    def nearest(self, found: Tensor) -> Tensor:
        k = found.shape[1]
        cosines = self.ranks.gather(found[0].detach(), [k] * self.ranks.size)
        # Stable, so that all ranks break ties alike.
        order = cosines.argsort(dim=0, descending=True, stable=True)[:k]
        own = found.gather(1, (order % k).expand_as(found))
        return torch.where(order // k == self.ranks.rank, own, 0)

    def combine(
        self, table: Tensor, measured: dict[str, Tensor], truth: Truth, problem: Problem, spec: Spec
    ) -> tuple[Tensor, dict[str, Tensor], Truth]:
        """Two collectives forward, and one backward."""
        own = table.detach()[:LOG_TOTAL]
        common = self.ranks.reduce_(own.clone(), dist.ReduceOp.MAX)
        shifts, spread, weight = own - common, table[SPREAD], truth.scored_weight
        if weight is None:
            weight = table.new_full((), len(problem.weight) // spec.sub_centers)
        if spec.smoothing:
            spread = spread.addcmul(shifts[ANCHOR], weight)
        # Every rank has the feature's norm, but its gradient must be counted once.
        owns = self._owns(truth.labels)
        owns = owns if owns.ndim == table.ndim else owns.unsqueeze(0)
        measures = torch.where(
            torch.cat([owns[:1], *[owns] * LABEL_FIELDS]), table[FEATURE_NORM:], 0
        )
        parts = [
            (shifts[PEAK] + table[LOG_TOTAL]).exp(),
            spread,
            measures,
            weight,
            *measured.values(),
        ]
        sums = _Sum.apply(torch.cat([part.flatten() for part in parts]), self.ranks)
        pieces = map(Tensor.view_as, sums.split([part.numel() for part in parts]), parts)
        total, spread, measures, weight, *others = pieces
        whole = torch.cat([common, torch.stack([total.log(), spread]), measures])
        sizes = (sample_size(len(shard), truth.labels.numel(), self.rate) for shard in self.shards)
        scored_weight = None if truth.scored_weight is None else weight.detach()
        truth = truth._replace(num_scored=sum(sizes), scored_weight=scored_weight)
        return whole, dict(zip(measured, others, strict=True)), truth

    def drawing_alike(self, beside: Tensor) -> AbstractContextManager[object]:
        return contextlib.nullcontext() if self.seed is None else _seeded(self.seed, beside)

    def _owns(self, labels: Tensor) -> Tensor:
        # Someone must measure an ignored label too, and class 0 stands in for it.
        classes = labels.masked_fill(labels == self.ignore_index, 0)
        return (classes >= self.first) & (classes < self.stop)


@contextlib.contextmanager
def _seeded(seed: int, beside: Tensor) -> Iterator[None]:
    """Give every rank the same random numbers for a while, and leave its own stream as it was."""
    with same_random_numbers_after(beside):
        generator_of(beside).manual_seed(seed)
        yield


def replicated(parameter: Tensor | None, ranks: Ranks) -> Tensor | None:
    """Return a tensor that all ranks have, whose gradient is then the sum of all their parts."""
    return None if parameter is None else _Replicated.apply(parameter, ranks)


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return parameter.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.reduce_(grad.clone()), None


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

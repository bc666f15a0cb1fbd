"""`top_classes` on a GPU, where ``topk`` over all logits would take ten times their product.

One pass finds each tile's peak and total. A row's best ``k`` logits lie in its ``k`` tiles with
the highest peaks, so only those are searched.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from largemargin.ops import gpu
from largemargin.ops.rivals.contract import Spec
from largemargin.ops.rivals.triton.plan import (
    TILE_CLASSES,
    Plan,
    members_of,
    runs,
    tiles_of,
)
from largemargin.ops.rivals.triton.tile_kernels import score_kernel


def blocks(
    features: Tensor, weight: Tensor, bias: Tensor | None, k: int, spec: Spec
) -> Iterator[tuple[Tensor, ...]]:
    """Yield the fields of `TopClasses` for each run of classes."""
    plan = Plan(features, weight, 0, spec._replace(smoothing=False))
    cast, staged = weight.new_empty(plan.padded, plan.pitch, dtype=spec.dtype), weight
    if plan.needs_staging:
        staged = cast.new_empty(len(weight), plan.pitch)
    inverses = weight.new_empty(len(weight) * spec.unit_weight, dtype=torch.float32)
    with gpu.on_device_of(weight):
        plan.prepare(None, (cast, staged, inverses, None, None))
        # Nothing is kept for a backward pass, so a run may have more than its usual share.
        for run in runs(0, plan.classes, 2 * plan.run_classes(torch.float32)):
            logits, tiles = plan.product(plan.rows(staged, run), cast.T), tiles_of(len(run))
            partials = logits.new_empty(tiles, plan.fields, plan.padded)
            divisors = plan.divisors(inverses, run)
            offsets = None if bias is None else bias[run.start : run.stop].float().contiguous()
            arguments = (cast, logits, divisors, None, None, offsets, None, None, partials, None)
            plan.launch_tiles(score_kernel, tiles, arguments, run, stored=True)
            peaks, totals = partials[:, :, : plan.batch].permute(1, 2, 0)
            by_row = logits.view(len(run), plan.centres, -1).permute(1, 2, 0)[:, : plan.batch]
            best, classes = _top_k(by_row, divisors, offsets, peaks, min(k, len(run)))
            total = (peaks - best[:, :1]).exp_().mul_(totals).sum(1, keepdim=True)
            yield best, classes + run.start if run.start else classes, total


def _top_k(
    logits: Tensor, inverses: Tensor | None, offsets: Tensor | None, peaks: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Return the best of logits (K, B, classes), whose tiles have ``peaks`` (B, tiles)."""
    centres, _, count = logits.shape
    inverses = None if inverses is None else inverses.view(count, centres).T
    if k * TILE_CLASSES * 4 > count:
        logits = logits if inverses is None else logits.mul_(inverses.unsqueeze(1))
        logits = logits[0] if centres == 1 else logits.amax(0)
        return (logits if offsets is None else logits + offsets).topk(k)
    members = members_of(peaks.topk(k).indices)
    inside = members.clamp_max(count - 1)
    found = logits.gather(2, inside.expand(centres, -1, -1))
    found = (found if inverses is None else found.mul_(inverses[:, inside])).amax(0)
    found = found if offsets is None else found.add_(offsets[inside])
    best, places = found.masked_fill_(members >= count, -torch.inf).topk(k)
    return best, members.gather(1, places)

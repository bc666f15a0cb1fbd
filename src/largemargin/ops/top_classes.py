"""The best classes of each row and the softmax's denominator, a block of classes at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from largemargin.ops.blocked import block_classes, block_dtype, exp_, inverse_norms
from largemargin.ops.products import linear
from largemargin.ops.spec import Spec, no_rival

_COMPILED_BLOCK = 2**14  # A graph cannot size its blocks by a batch that may change.
_RUN = 32


class TopClasses(NamedTuple):
    logits: Tensor  # (B, k), best first; fewer columns if there are fewer classes.
    classes: Tensor  # (B, k)
    log_sum_exp: Tensor  # (B,), over all classes.


def top_classes(features: Tensor, weight: Tensor, k: int, spec: Spec) -> TopClasses:
    """Score scaled ``features`` (B, D) against every class. Call it without grad or autocast."""
    compiling = torch.compiler.is_compiling()
    size = _COMPILED_BLOCK if compiling else block_classes(features, spec)
    cast = features.to(block_dtype(features, spec))
    parts: list[TopClasses] = []
    for index, rows in enumerate(weight.split(size * spec.sub_centers)):
        logits = linear(cast, rows.to(cast.dtype)).to(features.dtype)
        if spec.unit_weight:
            logits.mul_(inverse_norms(rows, features.dtype).T)
        if spec.sub_centers > 1:
            logits = logits.unflatten(1, (len(rows) // spec.sub_centers, spec.sub_centers)).amax(2)
        best, classes = _top_k(logits, k)
        peak = best[:, :1] if len(rows) else best.new_full((len(best), 1), no_rival(best.dtype))
        log_sum_exp = exp_(logits.sub_(peak)).sum(1).log_().add_(peak[:, 0])
        parts.append(TopClasses(best, classes + index * size, log_sum_exp))
        if len(parts) > 1 and len(parts) * k > size:
            parts = [merge(parts, k)]
    return merge(parts, k) if len(parts) > 1 else parts[0]


def merge(parts: list[TopClasses], k: int) -> TopClasses:
    """Combine the results for disjoint sets of classes."""
    logits = torch.cat([part.logits for part in parts], dim=1)
    best, places = logits.topk(min(k, logits.shape[1]))
    classes = torch.cat([part.classes for part in parts], dim=1).gather(1, places)
    return TopClasses(best, classes, torch.stack([part.log_sum_exp for part in parts]).logsumexp(0))


def _top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    count = logits.shape[1]
    if count % _RUN or count < 8 * k * _RUN:
        return logits.topk(min(k, count))
    # topk looks at one value at a time and amax is vectorised. The best k logits lie in the k
    # runs with the best maxima, so only those are searched.
    stride = count // _RUN
    runs = logits.unflatten(1, (_RUN, stride)).amax(1).topk(k).indices
    members = (runs.unsqueeze(2) + torch.arange(0, count, stride, device=runs.device)).flatten(1)
    best, places = logits.gather(1, members).topk(k)
    return best, members.gather(1, places)

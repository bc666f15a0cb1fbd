"""The largest few of many numbers, faster than ``topk`` alone finds them.

``topk`` looks at one value at a time and ``amax`` is vectorised. The best k values lie in the k
runs with the best maxima, so only those are searched.
"""

import torch
from torch import Tensor

from largemargin._torch import is_traced, on_gpu

_RUN = 32


def top_k(logits: Tensor, count: int, k: int) -> tuple[Tensor, Tensor]:
    """Return the values and places of each row's best ``k`` of ``count``, or of all if fewer."""
    if count % _RUN or not _has_many_runs(count, k):
        return logits.topk(min(k, count))
    if logits.stride(1) == 1:
        maxima = logits.unflatten(1, (_RUN, -1)).amax(1)
    else:  # Only a result in the input's own order is vectorised.
        maxima = logits.T.unflatten(0, (_RUN, -1)).amax(0).T
    return _search_best_runs(logits, maxima, k)


def top_k_and_least(values: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return `top_k`'s results and each row's least value. A GPU reads the values once."""
    count = values.shape[1]
    if not (on_gpu(values) and _has_many_runs(count, k)):
        return *top_k(values, count, k), values.amin(1)
    in_runs = count - count % _RUN
    minima, maxima = values[:, :in_runs].unflatten(1, (_RUN, -1)).aminmax(dim=1)
    least = minima.amin(1).minimum(values[:, in_runs - 1 :].amin(1))
    return *_search_best_runs(values, maxima, k), least


def _has_many_runs(count: int, k: int) -> bool:
    return not is_traced() and count >= 8 * k * _RUN


def _search_best_runs(values: Tensor, maxima: Tensor, k: int) -> tuple[Tensor, Tensor]:
    (batch, count), stride, device = values.shape, maxima.shape[1], values.device
    within = torch.arange(0, _RUN * stride, stride, device=device)
    members = (maxima.topk(k).indices.unsqueeze(2) + within).flatten(1)
    if count % _RUN:
        rest = torch.arange(_RUN * stride, count, device=device)
        members = torch.cat([members, rest.expand(batch, -1)], 1)
    best, places = values.gather(1, members).topk(k)
    return best, members.gather(1, places)

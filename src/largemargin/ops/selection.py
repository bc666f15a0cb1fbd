"""The largest few of many numbers, faster than ``topk`` alone finds them."""

import torch
from torch import Tensor

from largemargin._torch import is_traced

_RUN = 32


def top_k(logits: Tensor, count: int, k: int) -> tuple[Tensor, Tensor]:
    """Return the values and places of each row's best ``k`` of ``count``, or of all if fewer."""
    if count % _RUN or count < 8 * k * _RUN or is_traced():
        return logits.topk(min(k, count))
    # topk looks at one value at a time and amax is vectorised. The best k logits lie in the k
    # runs with the best maxima, so only those are searched.
    stride = count // _RUN
    if logits.stride(1) == 1:
        maxima = logits.unflatten(1, (_RUN, stride)).amax(1)
    else:  # Only a result in the input's own order is vectorised.
        maxima = logits.T.unflatten(0, (_RUN, stride)).amax(0).T
    runs = maxima.topk(k).indices
    members = (runs.unsqueeze(2) + torch.arange(0, count, stride, device=runs.device)).flatten(1)
    best, places = logits.gather(1, members).topk(k)
    return best, members.gather(1, places)

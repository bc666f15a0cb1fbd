"""Training with a sharded head. The run's files hold the whole head, and no process does."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from largemargin.head import MarginHead
from largemargin.models import Model
from largemargin.training._processes import world_size

HeadType = Callable[..., Any]  # Takes `MarginHead`'s arguments.

# PyTorch draws normal numbers in sixteens, so pieces of these continue each other's stream.
_PIECE_ROWS = 16 * 1024


def head_to_train(sharded: bool) -> HeadType:
    return _sharded_head if sharded and world_size() > 1 else MarginHead  # One may finish alone.


def _sharded_head(*arguments: Any, **options: Any) -> nn.Module:
    """Return this process's classes of the `MarginHead` that the same random numbers would give."""
    from largemargin.distributed import ShardedMarginHead  # Slow to import.

    with torch.random.fork_rng(devices=[]):
        head = ShardedMarginHead(*arguments, **options)
    rows, width = head.num_classes * head.sub_centers, head.in_features
    first, own = head.classes.start * head.sub_centers, head.weight.detach()
    starts = range(0, max(rows - 16, 1), _PIECE_ROWS)
    for start, stop in zip(starts, [*starts[1:], rows], strict=True):
        piece = torch.empty(stop - start, width).normal_(std=math.sqrt(2 / width))
        low, high = max(start, first), min(stop, first + len(own))
        if low < high:
            own[low - first : high - first] = piece[low - start : high - start]
    return head


def is_sharded(model: Model) -> bool:
    return not isinstance(model.head, MarginHead)


def shards_of(model: Model) -> dict[str, Tensor]:
    """Return the parameters of which each process holds only its own classes, by their names."""
    by_class = {"head.weight": model.head.weight, "head.bias": model.head.bias}
    return {name: own for name, own in by_class.items() if own is not None and is_sharded(model)}


def own_classes(model: Model) -> slice:
    head = model.head
    classes = range(head.num_classes) if isinstance(head, MarginHead) else head.classes
    return slice(classes.start, classes.stop)


def own_rows(model: Model, whole: Tensor) -> Tensor:
    """Return this process's part of a tensor that has the same number of rows for each class."""
    return whole.unflatten(0, (model.head.num_classes, -1))[own_classes(model)].flatten(0, 1)

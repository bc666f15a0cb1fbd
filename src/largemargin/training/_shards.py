"""Training with a sharded head. The run's files hold the whole head, as any other run's do."""

import torch
import torch.distributed as dist
from torch import Tensor

from largemargin.head import MarginHead
from largemargin.models import Model
from largemargin.training._processes import rank, world_size


def shard_head(model: Model) -> None:
    """Keep only this process's classes, of a model that is the same in every process."""
    from largemargin.distributed import ShardedMarginHead  # Slow to import.

    assert isinstance(model.head, MarginHead)
    model.head = ShardedMarginHead.from_head(model.head)


def is_sharded(model: Model) -> bool:
    return not isinstance(model.head, MarginHead)


def own_rows(model: Model, whole: Tensor) -> Tensor:
    """Return this process's part of a tensor that has a row for each of the whole head's."""
    head = model.head
    if isinstance(head, MarginHead):
        return whole
    return whole[head.classes.start * head.sub_centers : head.classes.stop * head.sub_centers]


def gather_rows(model: Model, own: Tensor) -> Tensor:
    """Undo :func:`own_rows` in the first process, on the CPU. The others keep their own rows."""
    if not is_sharded(model):
        return own
    parts = [own.detach().cpu()]
    if rank() > 0:
        dist.send_object_list(parts, dst=0)
        return own
    # One at a time: the whole head may well not fit on the GPU that they pass through.
    for source in range(1, world_size()):
        received = [torch.empty(0)]
        dist.recv_object_list(received, src=source)
        parts += received
    return torch.cat(parts)

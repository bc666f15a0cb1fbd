"""Training with a sharded head. The run's files hold the whole head, as any other run's do."""

from torch import Tensor

from largemargin.head import MarginHead
from largemargin.models import Model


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

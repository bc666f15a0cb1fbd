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

"""A head whose classes are split over processes, and checkpoints that fit any number of them."""

from largemargin.distributed._checkpoint import load_checkpoint, save_checkpoint
from largemargin.distributed._head import ShardedMarginHead

__all__ = ["ShardedMarginHead", "load_checkpoint", "save_checkpoint"]

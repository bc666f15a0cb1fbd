"""Keeping DDP away from shards, which it would overwrite with rank 0's and then average.

DDP reads its list of parameters to ignore from the outermost module only, which a head cannot
reach. So PyTorch's module-registration hook tells it, at the moment that it takes a model.
"""

import functools
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from largemargin._torch import hide_from_ddp
from largemargin.distributed._ranks import Ranks

_HEADS: "weakref.WeakKeyDictionary[nn.Module, Ranks]" = weakref.WeakKeyDictionary()


def register(head: nn.Module, ranks: Ranks) -> None:
    _watch_for_ddp()
    _HEADS[head] = ranks


def ranks_of(parameter: Tensor) -> Ranks | None:
    """Return the ranks that share out ``parameter``, if it is a sharded head's weight or bias."""
    owners = (head for head in _HEADS if parameter is head.weight or parameter is head.bias)
    return next((_HEADS[head] for head in owners), None)


@functools.cache
def _watch_for_ddp() -> None:
    nn.modules.module.register_module_module_registration_hook(_exempt_shards)


def _exempt_shards(wrapper: Any, name: str, model: nn.Module | None) -> None:
    if not isinstance(wrapper, DistributedDataParallel) or name != "module" or model is None:
        return
    for path, parameter in model.named_parameters(remove_duplicate=False):
        if (ranks := ranks_of(parameter)) is None:
            continue
        groups = (ranks.process_group(), wrapper.process_group)
        ours, theirs = (dist.get_process_group_ranks(group) for group in groups)
        if ours != theirs:
            raise ValueError(
                f"{path} is sharded over ranks {ours}, but DDP runs over {theirs}. "
                "Give both the same process group."
            )
        others = hide_from_ddp(wrapper, path, parameter)
        if not any(other.requires_grad for other in others):
            raise ValueError(
                "A ShardedMarginHead exchanges its own gradients, and this model has nothing else "
                "for DDP to train. Use it without DDP."
            )

"""A process group: how it splits the classes, and the three collectives that the head uses."""

import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError(
                "ShardedMarginHead needs a process group. Start the program with torchrun and "
                "call torch.distributed.init_process_group first, or use MarginHead."
            )
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"group must include this process, rank {dist.get_rank()}.")

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A process group cannot be copied.

    def process_group(self) -> dist.ProcessGroup:
        group = self.group or dist.group.WORLD
        assert group is not None
        return group

    def split(self, num_classes: int) -> list[range]:
        """Return each rank's classes, as ``torch.chunk`` splits them. The last may have none."""
        each = -(-num_classes // self.size)
        return [range(num_classes)[rank * each : (rank + 1) * each] for rank in range(self.size)]

    def reduce_(self, tensor: Tensor, op: "dist.ReduceOp.RedOpType" = dist.ReduceOp.SUM) -> Tensor:
        dist.all_reduce(tensor, op, self.group)
        return tensor

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Return every rank's rows, in rank order. ``counts`` says how many each has."""
        padded = rows.new_zeros(max(*counts, 1), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = list(rows.new_empty(self.size, *padded.shape))
        dist.all_gather(parts, padded, self.group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def return_to_owners(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Undo `gather`: return each rank's version of this rank's rows, (ranks, rows, ...)."""
        own = counts[self.rank]
        received = rows.new_empty(self.size * own, *rows.shape[1:])
        dist.all_to_all_single(received, rows, [own] * self.size, list(counts), self.group)
        return received.view(self.size, own, *rows.shape[1:])


def pack(tables: Sequence[Tensor]) -> Tensor:
    """Join the rows of tables of any dtypes as bytes, so that one collective moves them all."""
    return torch.cat([_flat_copy(table, torch.uint8) for table in tables], dim=-1)


def unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = packed.split([table.shape[-1] * table.itemsize for table in like], dim=-1)
    return [_flat_copy(part, table.dtype) for part, table in zip(parts, like, strict=True)]


def _flat_copy(table: Tensor, dtype: torch.dtype) -> Tensor:
    # A view as another dtype needs aligned strides, which slices and single rows may lack.
    width = table.shape[-1] * table.itemsize // dtype.itemsize
    flat = table.new_empty(math.prod(table.shape))
    flat.view(table.shape).copy_(table)
    return flat.view(dtype).view(*table.shape[:-1], width)

"""Teaching ``torch.distributed.checkpoint`` about tensors whose rows are split by class.

A ``DTensor`` would cut through a class's sub-centres, and store each shard as one piece that a
reader has to load whole.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

_PIECE_BYTES = 2**26  # What saving or loading needs beyond the shard itself.


class Rows(NamedTuple):
    """This rank's rows of a tensor."""

    local: Tensor
    first: int
    total: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.total, *self.local.shape[1:]))

    def pieces(self) -> list[dcp.ChunkStorageMetadata]:
        each = max(_PIECE_BYTES * len(self.local) // max(self.local.nbytes, 1), 1)
        return [self.piece(start, start + each) for start in range(0, len(self.local), each)]

    def piece(self, start: int, stop: int) -> dcp.ChunkStorageMetadata:
        offsets = torch.Size((self.first + start, *[0] * (self.local.ndim - 1)))
        return dcp.ChunkStorageMetadata(offsets, self.local[start:stop].shape)

    def starting_at(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        return self.local.detach()[index.offset[0] - self.first :]


class RowsSavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, rows: dict[str, Rows]) -> None:
        super().__init__(flatten_state_dict=False)
        self._rows = rows

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        items = [
            dcp.WriteItem(
                MetadataIndex(key, piece.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(piece, TensorProperties(rows.local.dtype), rows.shape),
            )
            for key, rows in self._rows.items()
            for piece in rows.pieces()
        ]
        return dataclasses.replace(plan, items=plan.items + items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        if (rows := self._rows.get(write_item.index.fqn)) is None:
            return super().resolve_data(write_item)
        assert write_item.tensor_data is not None
        return rows.starting_at(write_item.index)[: write_item.tensor_data.chunk.sizes[0]]


class RowsLoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, rows: dict[str, Rows]) -> None:
        super().__init__(flatten_state_dict=False)
        self._rows = rows

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        plan = super().create_local_plan()
        saved: dict[str, Any] = self.metadata.state_dict_metadata
        for key, rows in self._rows.items():
            if count := len(rows.local):
                plan.items += create_read_items_for_chunk_list(
                    key, saved[key], [rows.piece(0, count)]
                )
        return plan

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        rows = self._rows.get(index.fqn)
        return super().lookup_tensor(index) if rows is None else rows.starting_at(index)

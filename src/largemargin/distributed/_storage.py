"""A ``torch.distributed.checkpoint`` folder, replaced atomically and read without running code.

The data of each save goes into a new subfolder. Only then is ``.metadata``, which names the files,
replaced, so a save that is killed leaves the one before it whole.
"""

import dataclasses
import os
import pickle
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from largemargin.distributed._planners import Rows, RowsLoadPlanner, RowsSavePlanner

Entries = dict[str, Tensor | Rows]

_METADATA = ".metadata"
_SAVE_PREFIX = "shards-"
_SAVE_PATTERN = _SAVE_PREFIX + "[0-9a-f]" * 32
_METADATA_TYPES = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(k for k, v in vars(torch).items() if isinstance(v, torch.dtype))},
}


def write(folder: Path, entries: Entries, group: dist.ProcessGroup | None) -> None:
    """Save the entries. If there is a process group, all its ranks must call this."""
    name = [_SAVE_PREFIX + uuid.uuid4().hex]
    if dist.is_initialized():
        dist.broadcast_object_list(name, group=group, group_src=0)
    with _as_one_error():
        dcp.save(
            {key: value for key, value in entries.items() if not isinstance(value, Rows)},
            storage_writer=_Writer(folder / name[0]),
            planner=RowsSavePlanner(_rows_among(entries)),
            process_group=group,
        )


def read(folder: Path, metadata: dcp.Metadata, entries: Entries) -> None:
    """Fill the entries in place. It needs no other rank."""
    with _as_one_error():
        dcp.load(
            {key: value for key, value in entries.items() if not isinstance(value, Rows)},
            storage_reader=_Reader(folder, metadata),
            planner=RowsLoadPlanner(_rows_among(entries)),
            no_dist=True,
        )


def read_metadata(folder: Path) -> dcp.Metadata:
    if not (folder / _METADATA).is_file():
        raise FileNotFoundError(f"{folder} holds no checkpoint: it has no {_METADATA} file.")
    try:
        with (folder / _METADATA).open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{folder / _METADATA} is not a checkpoint's index: {error}") from error
    # PyTorch would unpickle any other kind of entry.
    kinds = {type(entry) for entry in metadata.state_dict_metadata.values()}
    if kinds - {dcp.TensorStorageMetadata}:
        raise ValueError(f"{folder} was not written by save_checkpoint: it has pickled entries.")
    return metadata


def lost_pieces(folder: Path, metadata: dcp.Metadata) -> dict[Any, str]:
    """Return the index of each piece whose file is missing or cut short, with that file's name."""
    names = {place.relative_path for place in metadata.storage_data.values()}
    sizes = {name: (folder / name).stat().st_size for name in names if (folder / name).is_file()}
    return {
        index: place.relative_path
        for index, place in metadata.storage_data.items()
        if place.offset + place.length > sizes.get(place.relative_path, 0)
    }


def _rows_among(entries: Entries) -> dict[str, Rows]:
    return {key: value for key, value in entries.items() if isinstance(value, Rows)}


@contextmanager
def _as_one_error() -> Iterator[None]:
    """Raise a rank's own error. PyTorch's wrapper of them escapes ``except Exception``."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            yield
    except dcp.CheckpointException as wrapper:
        error, _ = next(iter(wrapper.failures.values()))
        raise error from None


class _Writer(dcp.FileSystemWriter):
    def finish(self, metadata: dcp.Metadata, results: list[Any]) -> None:
        """Publish the save. PyTorch calls this on one rank, once all have written."""
        own = Path(self.path)
        metadata.storage_data = {
            result.index: dataclasses.replace(
                result.storage_data, relative_path=f"{own.name}/{result.storage_data.relative_path}"
            )
            for rank_results in results
            for result in rank_results
        }
        if lost := lost_pieces(own.parent, metadata):
            raise FileNotFoundError(
                f"{own.parent} must be on a file system that all ranks share, "
                f"but the first cannot see {min(lost.values())}."
            )
        with (own / _METADATA).open("wb") as file:
            pickle.dump(metadata, file)
            file.flush()
            os.fsync(file.fileno())
        (own / _METADATA).replace(own.parent / _METADATA)
        for earlier in set(own.parent.glob(_SAVE_PATTERN)) - {own}:
            shutil.rmtree(earlier, ignore_errors=True)


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, metadata: dcp.Metadata) -> None:
        super().__init__(folder)
        self._metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_TYPES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)

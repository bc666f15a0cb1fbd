"""A model with its optimisers, in a checkpoint that loads at any world size.

Entries are named ``model.<key>`` and ``optimizer.<number>.<parameter's key>.<state's name>``.
All that is not a tensor is in one more entry, ``settings``, as the bytes of ``torch.save``.
"""

import io
import os
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from largemargin._core.module import HeadBase
from largemargin.distributed import _storage
from largemargin.distributed._head import ShardedMarginHead
from largemargin.distributed._planners import Rows

_FORMAT_VERSION = 1
_SETTINGS = "settings"


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer] = (),
    extra: dict[str, Any] | None = None,
) -> None:
    """Save a model and its optimisers. Every rank calls this, and writes only what it holds.

    An earlier checkpoint in the folder stays whole until this one is, and is then removed.

    Args:
        folder: A folder that all ranks share.
        model: A head, sharded or not, or a module that contains one; in DDP or not.
        optimizers: One optimiser of the model's parameters, or several.
        extra: Anything else that is the same on all ranks, made of tensors, numbers, strings,
            lists and dicts: an epoch number, say, or a scheduler's ``state_dict``.
    """
    layout = _Layout(model, optimizers)
    entries = layout.model_entries()
    settings: dict[str, Any] = {"format_version": _FORMAT_VERSION, "extra": extra or {}}
    settings["optimizers"] = []
    for number, optimizer in enumerate(layout.optimizers):
        others = {}
        for name, parameter in layout.parameters_of(optimizer):
            others[name] = state = dict(optimizer.state.get(parameter, {}))
            for key, value in list(state.items()):
                if isinstance(value, Tensor):
                    entries[f"optimizer.{number}.{name}.{key}"] = layout.entry(name, value)
                    del state[key]
        groups = optimizer.state_dict()["param_groups"]
        settings["optimizers"].append({"param_groups": groups, "state": others})
    entries[_SETTINGS] = _encode(settings)
    sharded = [head for head in layout.heads.values() if isinstance(head, ShardedMarginHead)]
    _storage.write(Path(folder), entries, sharded[0]._ranks.group if sharded else None)


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer] = (),
) -> dict[str, Any]:
    """Restore a model and its optimisers, and return the checkpoint's ``extra``.

    Each rank reads only its own classes. The world size may differ from the one that saved, and
    either head may be a plain `MarginHead`. Names, shapes and files are checked first.

    Args:
        folder: What `save_checkpoint` was given.
        model: A model of the saved one's structure.
        optimizers: As many as were saved, in the same order; or none, to load the model alone.
    """
    folder, layout = Path(folder), _Layout(model, optimizers)
    metadata = _storage.read_metadata(folder)
    saved: dict[str, Any] = metadata.state_dict_metadata
    _check_files(folder, metadata, layout)
    settings = _read_settings(folder, metadata)
    entries = layout.model_entries()
    _check_names(folder, "model", set(entries), {key for key in saved if key.startswith("model.")})
    if layout.optimizers and len(layout.optimizers) != len(settings["optimizers"]):
        raise ValueError(
            f"{folder} has {len(settings['optimizers'])} optimisers, got {len(layout.optimizers)}."
        )

    optimizer_states = []
    for number, optimizer in enumerate(layout.optimizers):
        stored, parameters = settings["optimizers"][number], list(layout.parameters_of(optimizer))
        _check_names(folder, "optimiser", {name for name, _ in parameters}, set(stored["state"]))
        if [name for name, _ in parameters] != list(stored["state"]):
            raise ValueError(f"Optimiser {number} must list its parameters in the saved order.")
        states = {}
        for index, (name, parameter) in enumerate(parameters):
            state, prefix = dict(stored["state"][name]), f"optimizer.{number}.{name}."
            for key in (key for key in saved if key.startswith(prefix)):
                state[key.removeprefix(prefix)] = layout.room_for(name, parameter, saved[key])
                entries[key] = layout.entry(name, state[key.removeprefix(prefix)])
            if state:
                states[index] = state
        optimizer_states.append({"param_groups": stored["param_groups"], "state": states})

    for key, entry in entries.items():
        if entry.shape != saved[key].size:
            raise ValueError(
                f"{key} has shape {tuple(saved[key].size)} in {folder}, "
                f"but {tuple(entry.shape)} here."
            )
    _storage.read(folder, metadata, entries)
    layout.model.load_state_dict(layout.state)  # For modules whose state_dict holds copies.
    for optimizer, optimizer_state in zip(layout.optimizers, optimizer_states, strict=True):
        optimizer.load_state_dict(optimizer_state)
    return settings["extra"]


class _Layout:
    """The names of a model's tensors, and which of them are split by class."""

    def __init__(self, model: nn.Module, optimizers: Optimizer | Iterable[Optimizer]) -> None:
        while isinstance(model, DistributedDataParallel) or "_orig_mod" in model._modules:
            (model,) = model.children()
        self.model, self.state = model, model.state_dict()
        self.optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        # Under `fully_shard` a plain head's weight is a DTensor, which PyTorch saves by itself.
        self.heads = {
            self.names[parameter]: head
            for head in model.modules()
            if isinstance(head, HeadBase)
            for parameter in (head.weight, head.bias)
            if type(parameter) is nn.Parameter
        }

    def model_entries(self) -> _storage.Entries:
        state = self.state | {name: self.model.get_parameter(name) for name in self.heads}
        for name, value in state.items():
            if not isinstance(value, Tensor):
                raise TypeError(f"The model's {name} must be a tensor, got {type(value).__name__}.")
        return {f"model.{name}": self.entry(name, value) for name, value in state.items()}

    def parameters_of(self, optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in self.names:
                    raise ValueError(
                        "The optimiser has a parameter that the model lacks. Pass a model that has "
                        'them all, such as nn.ModuleDict({"backbone": backbone, "head": head}).'
                    )
                yield self.names[parameter], parameter

    def entry(self, name: str, value: Tensor) -> Tensor | Rows:
        """Describe the model's tensor ``name``, or a state of its optimiser."""
        head = self.heads.get(name)
        if head is None or value.ndim == 0:
            return value
        sharded = isinstance(head, ShardedMarginHead)
        if len(value) != len(self.model.get_parameter(name)) or value.is_sparse:
            if sharded or value.is_sparse:
                raise ValueError(
                    f"The optimiser's state for {name} must be dense, with a row for each of the "
                    f"weight's, got a {value.layout} tensor of shape {tuple(value.shape)}."
                )
            return value
        first = head.classes.start if isinstance(head, ShardedMarginHead) else 0
        return Rows(
            value, first * self.rows_a_class(name), head.num_classes * self.rows_a_class(name)
        )

    def rows_a_class(self, name: str) -> int:
        head = self.heads[name]
        return head.sub_centers if self.model.get_parameter(name) is head.weight else 1

    def room_for(self, name: str, parameter: Tensor, saved: dcp.TensorStorageMetadata) -> Tensor:
        """Return an empty tensor for this rank's part of an optimiser's saved state."""
        head, shape, dtype = self.heads.get(name), tuple(saved.size), saved.properties.dtype
        if head is not None and shape[:1] == (head.num_classes * self.rows_a_class(name),):
            shape = (len(parameter), *shape[1:])
        if shape and shape == parameter.shape:
            return torch.empty_like(parameter, dtype=dtype)
        # Optimisers keep step counts on the CPU, and move those that they want elsewhere.
        return torch.empty(shape, dtype=dtype, device=parameter.device if shape else "cpu")


def _encode(settings: dict[str, Any]) -> Tensor:
    buffer = io.BytesIO()
    torch.save(settings, buffer)
    encoded = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
    try:
        _decode(encoded)
    except pickle.UnpicklingError as error:
        raise TypeError(
            "extra and the optimisers' settings may hold only tensors, numbers, strings, lists "
            "and dicts, as anything else could not be loaded safely."
        ) from error
    return encoded


def _decode(encoded: Tensor) -> dict[str, Any]:
    return torch.load(io.BytesIO(encoded.numpy().tobytes()), "cpu", weights_only=True)


def _read_settings(folder: Path, metadata: dcp.Metadata) -> dict[str, Any]:
    saved: Any = metadata.state_dict_metadata.get(_SETTINGS)
    if saved is None:
        raise ValueError(f"{folder} was not written by save_checkpoint: it has no settings.")
    encoded = torch.empty(saved.size, dtype=torch.uint8, device="cpu")
    _storage.read(folder, metadata, {_SETTINGS: encoded})
    settings = _decode(encoded)
    if settings["format_version"] > _FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {settings['format_version']}, and this release reads "
            f"up to {_FORMAT_VERSION}. Upgrade largemargin."
        )
    return settings


def _check_names(folder: Path, what: str, ours: set[str], saved: set[str]) -> None:
    if ours != saved:
        raise ValueError(
            f"{folder} does not fit the {what}. Only it has {sorted(saved - ours)[:5]}, "
            f"and only the {what} has {sorted(ours - saved)[:5]}."
        )


def _check_files(folder: Path, metadata: dcp.Metadata, layout: _Layout) -> None:
    lost = _storage.lost_pieces(folder, metadata)
    if not lost:
        return
    message = (
        f"{folder} is incomplete: {', '.join(sorted(set(lost.values())))} is missing or short."
    )
    for name in layout.heads:
        starts = {index.offset for index in lost if index.fqn == f"model.{name}"}
        saved: Any = metadata.state_dict_metadata.get(f"model.{name}")
        spans: list[list[int]] = []
        for piece in sorted(saved.chunks if starts else (), key=lambda piece: piece.offsets):
            if piece.offsets in starts:
                first, stop = piece.offsets[0], piece.offsets[0] + piece.sizes[0]
                spans.append([spans.pop()[0] if spans and spans[-1][1] == first else first, stop])
        if spans:
            count = layout.rows_a_class(name)
            listed = ", ".join(
                f"{first // count} to {(stop - 1) // count}" for first, stop in spans
            )
            message += f" {name} lacks classes {listed}."
    raise FileNotFoundError(message)

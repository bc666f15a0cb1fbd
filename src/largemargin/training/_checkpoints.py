"""Weights and optimiser state as safetensors files, which hold no code."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from largemargin.models import Model
from largemargin.training._processes import on_first_process
from largemargin.training._run_folder import CHECKPOINT, WEIGHTS, RunFolder
from largemargin.training._shards import own_rows, shards_of
from largemargin.training._tensor_files import (
    Split,
    Tensors,
    map_tensors,
    replaced,
    write_tensors,
)

_Tensors = dict[str, Tensor]


def checkpoint_tensors(
    model: Model, optimizer: Optimizer, scaler: GradScaler, step: int, seconds: float
) -> Tensors:
    """Name all that is needed to continue after ``step`` steps. Nothing is copied."""
    tensors = {f"model/{name}": value for name, value in _whole_state(model).items()}
    for index, parameter in _numbered(optimizer):
        for name, value in optimizer.state.get(parameter, {}).items():
            if value is not None:
                is_split = value.ndim and _is_shard(model, parameter)
                tensors[f"optimizer/{index}/{name}"] = Split.of(value) if is_split else value
    for name, value in scaler.state_dict().items():
        tensors[f"scaler/{name}"] = _scalar(value)
    return {**tensors, "progress/step": _scalar(step), "progress/seconds": _scalar(seconds)}


def save_tensors(file: Path, tensors: Tensors) -> None:
    write_tensors(partial(replaced, file), tensors)


@contextmanager
def set_aside(file: Path, tensors: Tensors) -> Iterator[Callable[[], None]]:
    """Keep the tensors' present values on the disk, unseen; yield what saves them as ``file``."""
    streams: list[IO[bytes]] = []

    def opened() -> nullcontext[IO[bytes]]:
        streams.append(stack.enter_context(TemporaryFile(dir=file.parent)))  # noqa: SIM115
        return nullcontext(streams[0])

    def save() -> None:
        with streams[0] as aside, replaced(file) as stream:
            aside.seek(0)
            shutil.copyfileobj(aside, stream)

    with ExitStack() as stack:
        write_tensors(opened, tensors)
        yield partial(on_first_process, save)


def load_checkpoint(
    file: Path, model: Model, optimizer: Optimizer, scaler: GradScaler
) -> tuple[int, float]:
    """Restore a checkpoint, and return the steps and seconds that led to it."""
    tensors = map_tensors(file)
    _fill(model, _part(tensors, "model"), file)
    state = {}
    for index, parameter in _numbered(optimizer):
        saved = _part(tensors, f"optimizer/{index}")
        if _is_shard(model, parameter):
            saved = {k: own_rows(model, v) if v.ndim else v for k, v in saved.items()}
        if saved:
            state[index] = {name: _laid_out_as(parameter, value) for name, value in saved.items()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    scaler.load_state_dict({name: value.item() for name, value in _part(tensors, "scaler").items()})
    return int(tensors["progress/step"]), float(tensors["progress/seconds"])


def save_weights(file: Path, model: Model) -> None:
    save_tensors(file, _whole_state(model))


def load_weights(folder: RunFolder, model: Model) -> bool:
    """Load a run's final weights, or else its last checkpoint's; return whether they are final."""
    final = (folder.path / WEIGHTS).is_file()
    file = folder.path / (WEIGHTS if final else CHECKPOINT)
    if not file.is_file():
        raise FileNotFoundError(f"{folder.path} has neither {WEIGHTS} nor {CHECKPOINT}")
    tensors = map_tensors(file)
    _fill(model, tensors if final else _part(tensors, "model"), file)
    return final


def own_state(model: Model) -> _Tensors:
    """Return the model's ``state_dict``, with only this process's rows of a sharded head."""
    return model.state_dict() | {name: own.detach() for name, own in shards_of(model).items()}


def _whole_state(model: Model) -> dict[str, Tensor | Split]:
    return {**own_state(model), **{name: Split.of(own) for name, own in shards_of(model).items()}}


def _is_shard(model: Model, parameter: Tensor) -> bool:
    return any(parameter is shard for shard in shards_of(model).values())


def _numbered(optimizer: Optimizer) -> Iterator[tuple[int, Tensor]]:
    return enumerate(parameter for group in optimizer.param_groups for parameter in group["params"])


def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64)


def _laid_out_as(parameter: Tensor, value: Tensor) -> Tensor:
    # Fused optimisers walk a parameter and its state as flat memory, so the strides must match.
    same_shape = value.ndim and value.shape == parameter.shape
    return torch.empty_like(parameter).copy_(value) if same_shape else value.clone()


def _part(tensors: _Tensors, name: str, separator: str = "/") -> _Tensors:
    prefix = name + separator
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _fill(model: Model, tensors: _Tensors, file: Path) -> None:
    try:
        if model.head.weight.is_meta:  # It takes the file's tensors, and the copy below is idle.
            model.head.load_state_dict(_part(tensors, "head", "."), assign=True)
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise ValueError(f"{file} does not fit the run's model: {error}") from error

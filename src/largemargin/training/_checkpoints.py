"""Weights and optimiser state as safetensors files, which hold no code."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from largemargin._files import replacing
from largemargin.models import Model
from largemargin.training._processes import on_first_process, rank
from largemargin.training._run_folder import CHECKPOINT, WEIGHTS, RunFolder
from largemargin.training._shards import gather_rows, is_sharded, own_rows

_Tensors = dict[str, Tensor]
_HEAD_WEIGHT = "head.weight"


def snapshot(
    model: Model, optimizer: Optimizer, scaler: GradScaler, step: int, seconds: float
) -> _Tensors:
    """Copy all that is needed to continue after ``step`` steps."""
    tensors = {f"model/{name}": value for name, value in _whole_state(model).items()}
    for index, parameter in _numbered(optimizer):
        for name, value in optimizer.state.get(parameter, {}).items():
            if value is not None:
                by_class = parameter is model.head.weight and value.ndim
                whole = gather_rows(model, value) if by_class else value
                tensors[f"optimizer/{index}/{name}"] = whole
    for name, value in scaler.state_dict().items():
        tensors[f"scaler/{name}"] = _scalar(value)
    return _copied(
        {**tensors, "progress/step": _scalar(step), "progress/seconds": _scalar(seconds)}
    )


def load_checkpoint(
    file: Path, model: Model, optimizer: Optimizer, scaler: GradScaler
) -> tuple[int, float]:
    """Restore a checkpoint, and return the steps and seconds that led to it."""
    tensors = _load(file)
    _fill(model, _part(tensors, "model"), file)
    state = {}
    for index, parameter in _numbered(optimizer):
        saved = _part(tensors, f"optimizer/{index}")
        if parameter is model.head.weight:
            saved = {k: own_rows(model, v) if v.ndim else v for k, v in saved.items()}
        if saved:
            state[index] = {name: _laid_out_as(parameter, value) for name, value in saved.items()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    scaler.load_state_dict({name: value.item() for name, value in _part(tensors, "scaler").items()})
    return int(tensors["progress/step"]), float(tensors["progress/seconds"])


def save_weights(file: Path, model: Model) -> None:
    save_tensors(file, _copied(_whole_state(model)))


def load_weights(folder: RunFolder, model: Model) -> bool:
    """Load a run's final weights, or else its last checkpoint's; return whether they are final."""
    final = (folder.path / WEIGHTS).is_file()
    file = folder.path / (WEIGHTS if final else CHECKPOINT)
    if not file.is_file():
        raise FileNotFoundError(f"{folder.path} has neither {WEIGHTS} nor {CHECKPOINT}")
    _fill(model, _load(file) if final else _part(_load(file), "model"), file)
    return final


def own_state(model: Model) -> _Tensors:
    """Return the model's ``state_dict``, with only this process's rows of a sharded head."""
    state = model.state_dict()
    if is_sharded(model):
        state[_HEAD_WEIGHT] = model.head.weight.detach()
    return state


def _whole_state(model: Model) -> _Tensors:
    state = own_state(model)
    if is_sharded(model):
        state[_HEAD_WEIGHT] = gather_rows(model, state[_HEAD_WEIGHT])
    return state


def _numbered(optimizer: Optimizer) -> Iterator[tuple[int, Tensor]]:
    return enumerate(parameter for group in optimizer.param_groups for parameter in group["params"])


def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64)


def _laid_out_as(parameter: Tensor, value: Tensor) -> Tensor:
    # Fused optimisers walk a parameter and its state as flat memory, so the strides must match.
    same_shape = value.ndim and value.shape == parameter.shape
    return torch.empty_like(parameter).copy_(value) if same_shape else value


def _part(tensors: _Tensors, name: str) -> _Tensors:
    prefix = f"{name}/"
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _copied(tensors: _Tensors) -> _Tensors:
    """Only the first process writes. safetensors refuses tensors that share memory."""
    layout, own = torch.contiguous_format, tensors if rank() == 0 else {}
    return {name: value.to("cpu", memory_format=layout, copy=True) for name, value in own.items()}


def save_tensors(file: Path, tensors: _Tensors) -> None:
    def write() -> None:
        with replacing(file) as partial:
            try:
                save_file(tensors, partial)
            except SafetensorError as error:
                raise OSError(f"cannot write {file}: {error}") from error

    on_first_process(write)


def _load(file: Path) -> _Tensors:
    try:
        return load_file(file)
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from error


def _fill(model: Model, tensors: _Tensors, file: Path) -> None:
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise ValueError(f"{file} does not fit the run's model: {error}") from error

"""Choosing a device, and working as one of ``torchrun``'s processes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

import torch
import torch.distributed as dist


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device with this name; ``"auto"`` is a CUDA GPU if there is one, else the CPU.

    Under ``torchrun``, ``"cuda"`` is the process's own GPU.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(f"cannot use the device {name}: {reason}") from error
    return device


def fastest_precision(device: torch.device) -> str:
    """Return bfloat16 where the hardware computes in it; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"


def rank() -> int:
    return dist.get_rank() if _joined() else 0


def world_size() -> int:
    return dist.get_world_size() if _joined() else 1


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes for the length of the block, if ``torchrun`` started this one."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "LOCAL_RANK" not in os.environ or _joined():
        yield
        return
    # Imported later, as optimisers do, it would keep the group in its functions' default arguments.
    # The group's threads would then outlive it, and now and then abort the process as it exits.
    import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def on_first_process(action: Callable[[], object]) -> None:
    """Run ``action`` once. The other processes wait for it, and fail if it does."""
    if world_size() == 1:
        action()
        return
    failure: list[Exception | None] = [None]
    if rank() == 0:
        try:
            action()
        except (ValueError, OSError) as error:
            failure[0] = error
    dist.broadcast_object_list(failure)
    if failure[0] is not None:
        raise failure[0]


def average(values: list[list[float]], device: torch.device) -> list[list[float]]:
    """Return the mean of a table of numbers over the processes."""
    if world_size() == 1:
        return values
    table = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(table)
    return (table / world_size()).tolist()


def share_buffers(model: torch.nn.Module) -> None:
    """Give every process the first one's running statistics, which are the ones that are saved."""
    for buffer in model.buffers() if world_size() > 1 else ():
        dist.broadcast(buffer, src=0)


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()

"""Moving a head's step count and statistics once for each backward pass.

Activation checkpointing runs forward again in the middle of backward, and must see what the first
run saw. So forward only works out the new values, and they are written when backward ends.
"""

from typing import Any

import torch
from torch import Tensor

_OUTSIDE_BACKWARD = -1
# A replayed CUDA graph would skip the Python that these ops run.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def snapshot(buffer: Tensor) -> Tensor:
    """Return a copy of the buffer, which later writes do not reach."""
    return _snapshot_op(buffer) if torch.compiler.is_compiling() else buffer.clone()


def write_after_backward(output: Tensor, buffers: list[Tensor], values: list[Tensor]) -> Tensor:
    """Return ``output``; each backward pass through it ends by copying values into buffers."""
    if not output.requires_grad:
        return output
    if torch.compiler.is_compiling():
        return _WriteAfterBackward.apply(output, *buffers, *values)
    if torch._C._current_graph_task_id() == _OUTSIDE_BACKWARD:
        # A view would lose its hook if the caller then changed it in place.
        whole = output if output._base is None else output._base
        whole.register_hook(lambda _: _write_when_backward_ends(buffers, values))
    else:
        # This is a recomputation. Its own backward pass may be nested, and end too early.
        _write_when_backward_ends(buffers, values)
    return output


def _write_when_backward_ends(buffers: list[Tensor], values: list[Tensor]) -> None:
    def write() -> None:
        for buffer, value in zip(buffers, values, strict=True):
            # Through `data`, so that other live graphs that hold the buffer stay valid.
            buffer.data.copy_(value)

    torch.autograd.Variable._execution_engine.queue_callback(write)


@torch.library.custom_op("largemargin::snapshot", mutates_args=())
def _snapshot_op(buffer: Tensor) -> Tensor:
    # The compiler would drop a plain clone, and read the buffer again in backward.
    return buffer.clone()


@torch.library.custom_op("largemargin::write_after_backward", mutates_args=(), tags=_TAGS)
def _write_op(grad: Tensor, tensors: list[Tensor]) -> Tensor:
    count = len(tensors) // 2
    # The graph may reuse the values' memory before backward ends.
    _write_when_backward_ends(tensors[:count], [value.clone() for value in tensors[count:]])
    return grad.clone()


_snapshot_op.register_fake(lambda buffer: torch.empty_like(buffer))
_write_op.register_fake(lambda grad, tensors: torch.empty_like(grad))


class _WriteAfterBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = list(ctx.saved_tensors)
        return _write_op(grad, tensors), *(None,) * len(tensors)

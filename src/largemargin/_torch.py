"""Every use of PyTorch's private API, and the questions that a call asks about where it runs."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode"]


FOREACH_NORM = torch._foreach_norm
# What ``zero_grad``, ``clip_grad_norm_`` and ``GradScaler`` dispatch for a list of gradients.
FOREACH_OPS = {
    "zero_": torch.ops.aten._foreach_zero_.default,
    "mul_": torch.ops.aten._foreach_mul_.Tensor,
    "norm": torch.ops.aten._foreach_norm.Scalar,
}
UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
_RECORDING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())
# Devices that run ahead of Python. Tests add the CPU, to take the GPU's route without one.
GPU_TYPES = {"cuda"}


def constant_to_compiler[Function: Callable[..., Any]](function: Function) -> Function:
    """``torch.compiler.assume_constant_result``, without its seconds of imports."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def on_gpu(tensor: Tensor) -> bool:
    return ("cpu" if tensor.is_cpu else tensor.device.type) in GPU_TYPES


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values: not when that would stall a GPU or break a graph."""
    return not (on_gpu(tensor) or tensor.is_meta or is_traced())


def is_traced() -> bool:
    """Whether a compiler, a tracer or `torch.func` is watching, and wants no shortcuts taken."""
    return torch.compiler.is_compiling() or needs_formulas()


def needs_formulas() -> bool:
    """Whether what is watching knows only PyTorch's own ops: `torch.func` or ``jit.trace``."""
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


@constant_to_compiler  # Traced by torch 2.11, which GPU images carry, it would always be True.
def is_exported() -> bool:
    """Whether the graph being made will run without our Python, and perhaps at other sizes."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def records_ops() -> bool:
    """Whether a mode builds a graph or fakes the results, and so must see all that is computed."""
    return has_dispatch_mode() and any(map(torch._C._get_dispatch_mode, _RECORDING_MODES))


def native_function(name: str) -> Any:
    """A C function of PyTorch's or of a library that it links, or None."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


def leaves_of(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def map_leaves(kind: type, function: Callable[[Any], Any], nested: Any) -> Any:
    return tree_map_only(kind, function, nested)


def without_storage(subclass: Any, like: Tensor) -> Any:
    """An instance of a subclass whose ``__torch_dispatch__`` gives it its values."""
    return Tensor._make_wrapper_subclass(
        subclass, like.shape, like.stride(), dtype=like.dtype, device=like.device
    )


@constant_to_compiler
def may_break_graph() -> bool:
    """While ``torch.compile`` traces: whether it was called without ``fullgraph=True``."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)


def without_torch_function() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunctionSubclass()


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def version_of(tensor: Tensor) -> int:
    """A number that every change in place raises, unless it goes through ``data``."""
    return 0 if tensor.is_inference() else tensor._version


def memory_of(tensor: Tensor) -> StorageWeakRef:
    """A key that all views of a tensor share. Python's own weak references to it may die early."""
    return StorageWeakRef(tensor.untyped_storage())


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def copy_together(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy contiguous tensors of any dtypes of 4 or 8 bytes, in one launch."""
    to, of = ([x.reshape(-1).view(torch.int32) for x in side] for side in (targets, sources))
    torch._foreach_copy_(to, of)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and a view of the values of a sparse tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def softmax_backward(grad: Tensor, p: Tensor, dim: int, dtype: torch.dtype, out: Tensor) -> Tensor:
    return torch._softmax_backward_data(grad, p, dim, dtype, grad_input=out)


def onednn_linear(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.T`` by oneDNN, without autograd. ``right`` may be transposed for free."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right, None, "none", [], "")


def backward_pass() -> int | None:
    """The number of the backward pass that this thread is in, if any."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def accumulates_gradients() -> bool:
    """Whether this backward pass ends in every ``grad``, as ``autograd.grad``'s does not."""
    return torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()


def keeps_graph() -> bool:
    """Whether this backward pass has ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def when_backward_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """Autograd numbers its nodes in the order that a thread makes them."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def inside_function_forward() -> bool:
    """Whether an ``autograd.Function`` is running its forward, as a reentrant checkpoint does."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_saved_tensor_hooks() -> bool:
    """Whether saved tensors are intercepted, as a non-reentrant checkpoint does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def hide_from_ddp(wrapper: Any, path: str, parameter: Tensor) -> list[Tensor]:
    """Make a DDP that is being built ignore a parameter; return those that it still has."""
    # DDP spells a parameter of the outermost module both ways.
    wrapper.parameters_to_ignore |= {path, f".{path}"}
    wrapper._module_parameters = [p for p in wrapper._module_parameters if p is not parameter]
    return wrapper._module_parameters

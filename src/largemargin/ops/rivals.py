"""The rivals op: the choice of back end, and its place in autograd and `torch.compile`.

    rivals[b] = log sum(exp(x[b] . w[c]) for c in classes if c not in labels[b])

The op also gathers the labels' weight rows, so that it can add their gradient into its own
``dW``; autograd would build a second dense one.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from largemargin.ops import blocked
from largemargin.ops.memory import step_buffer
from largemargin.ops.plain import plain_rivals
from largemargin.ops.spec import Problem, Rivals, Spec, gather_rows, rows_of, without_autocast

HAS_TRITON = find_spec("triton") is not None
# Up to this many logits and weights, the number of ops matters more than their size.
_PLAIN_ELEMENTS = 2**18
_PLAIN_COPIES = 4


def score_rivals(problem: Problem, spec: Spec) -> Rivals:
    """Run the op. Call it with autocast off; ``spec.dtype`` carries that choice."""
    backend = _choose_backend(problem, spec) if spec.backend == "auto" else spec.backend
    if backend == "plain" or problem.features.shape[0] == 0 or problem.weight.shape[0] == 0:
        return plain_rivals(problem, spec)
    if backend == "triton" and not HAS_TRITON:
        raise ValueError("backend='triton' needs the triton package, which is not installed.")
    if backend == "triton" and spec.dtype == torch.float64:
        raise ValueError("backend='triton' does not run in float64. Use backend='auto'.")
    return Rivals(*_RivalsFunction.apply(*problem, backend, *spec[1:]))


def suits_triton(tensor: Tensor) -> bool:
    """Whether the kernels are meant for this tensor: below float64, on NVIDIA's Ampere or later."""
    return (
        tensor.is_cuda
        and HAS_TRITON
        and tensor.dtype != torch.float64
        and torch.version.hip is None
        and torch.cuda.get_device_properties(tensor.device).major >= 8
    )


def _choose_backend(problem: Problem, spec: Spec) -> str:
    features, weight = problem.features, problem.weight
    logits = features.shape[0] * weight.shape[0]
    affordable = _PLAIN_COPIES * logits * features.dtype.itemsize <= spec.budget
    if affordable and logits + weight.numel() <= _PLAIN_ELEMENTS:
        return "plain"
    return "triton" if suits_triton(features) else "blocked"


def _backend(spec: Spec) -> ModuleType:
    # Importing Triton takes time that users of the CPU should not pay.
    return import_module("largemargin.ops.tiled") if spec.backend == "triton" else blocked


def _forward(
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    sum_weight: Tensor | None,
    backend: str,
    unit_weight: bool,
    sub_centers: int,
    dtype: torch.dtype,
    budget: int,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    problem = Problem(features, weight, labels, sum_weight)
    spec = Spec(backend, unit_weight, sub_centers, dtype, budget, keep)
    layouts = _backend(spec).saved_layouts(problem, spec)
    kept = step_buffer(weight, "kept", *layouts[0])
    prepared = step_buffer(weight, "prepared", *layouts[1])
    with without_autocast(weight):
        rivals, logit_sum = _backend(spec).forward(problem, spec, (kept, prepared))
    rows = gather_rows(weight, labels, sub_centers).to(features.dtype)
    # Autograd forbids in-place use of a view that a Function returns.
    return rivals, logit_sum, rows.detach(), kept, prepared


def _backward(
    grads: list[Tensor],
    outputs: list[Tensor],
    needs: list[bool],
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    sum_weight: Tensor | None,
    backend: str,
    unit_weight: bool,
    sub_centers: int,
    dtype: torch.dtype,
    budget: int,
    keep: bool,
) -> list[Tensor]:
    problem = Problem(features, weight, labels, sum_weight)
    spec = Spec(backend, unit_weight, sub_centers, dtype, budget, keep)
    rivals, *saved = outputs
    with without_autocast(weight):
        results = _backend(spec).backward(problem, spec, saved, rivals, grads[:2], needs)
    if needs[1]:
        index = rows_of(labels.relu(), sub_centers).flatten()
        _add_rows_(results[1], index, grads[2].flatten(0, -2))
    return [result for result in results if result is not None]


def _add_rows_(grad_weight: Tensor, index: Tensor, rows: Tensor) -> None:
    if grad_weight.dtype == rows.dtype:
        grad_weight.index_add_(0, index, rows)
        return
    # In half precision a sum of many small terms stalls, so total each class's rows first.
    slot = torch.searchsorted(index.sort().values, index)
    totals = torch.zeros_like(rows).index_add_(0, slot, rows)
    grad_weight[index] = (grad_weight[index] + totals[slot]).to(grad_weight.dtype)


_forward_op = torch.library.custom_op("largemargin::rivals", _forward, mutates_args=())
_backward_op = torch.library.custom_op("largemargin::rivals_backward", _backward, mutates_args=())


@_forward_op.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    problem, spec = Problem(*arguments[:4]), Spec(*arguments[4:])
    features = problem.features
    layouts = _backend(spec).saved_layouts(problem, spec)
    return (
        features.new_empty(features.shape[0]),
        features.new_empty(features.shape[0]),
        features.new_empty(*rows_of(problem.labels, spec.sub_centers).shape, features.shape[1]),
        *(features.new_empty(shape, dtype=dtype) for shape, dtype in layouts),
    )


@_backward_op.register_fake
def _backward_shapes(grads: Any, outputs: Any, needs: list[bool], *arguments: Any) -> list[Tensor]:
    inputs = arguments[:2]
    return [like.new_empty(like.shape) for like, need in zip(inputs, needs, strict=True) if need]


class _RivalsFunction(torch.autograd.Function):
    # The registered ops keep the compiler out of the loops. Eager calls skip their dispatch cost.

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        run = _forward_op if torch.compiler.is_compiling() else _forward
        rivals, logit_sum, rows, kept, prepared = run(*arguments)
        ctx.save_for_backward(rivals, kept, prepared, *arguments[:4])
        ctx.settings = arguments[4:]
        return rivals, logit_sum, rows

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise RuntimeError(
                "The fused loss has no second derivative, so it refuses create_graph=True. "
                "Use backend='plain', which builds the whole logits."
            )
        run = _backward_op if torch.compiler.is_compiling() else _backward
        saved, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:2])
        results = run(list(grads), list(saved[:3]), needs, *saved[3:], *ctx.settings)
        unused = (None,) * (2 + len(ctx.settings))
        return results[0] if needs[0] else None, results[-1] if needs[1] else None, *unused

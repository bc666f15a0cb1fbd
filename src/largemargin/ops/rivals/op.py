"""The rivals op's choice of back end, and its place in autograd and `torch.compile`."""

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from largemargin._torch import accumulates_gradients, is_exported, needs_formulas, on_gpu
from largemargin.ops import gpu
from largemargin.ops.deferred.gradient import DeferredGradient
from largemargin.ops.deferred.terms import Term, Terms
from largemargin.ops.memory import step_buffer
from largemargin.ops.precision import without_autocast, working_dtype
from largemargin.ops.rivals import blocked
from largemargin.ops.rivals.contract import Problem, Spec, table_rows
from largemargin.ops.rivals.plain import plain_table
from largemargin.ops.rows import add_rows_
from largemargin.ops.second_derivatives import grads_by_autograd

# Up to this many logits and weights, the whole logits cost nothing to speak of.
_TINY_ELEMENTS = 2**18
_PLAIN_COPIES = 4
WIDEST_FOR_TRITON = 2**14  # Its row kernels hold a whole row in registers.

_PROBLEM = "Tensor features, Tensor weight, Tensor labels, Tensor? class_weight"
SPEC_SCHEMA = (
    "str backend, float? scale, bool unit_weight, int sub_centers, int ignore_index, "
    "bool smoothing, ScalarType dtype, int budget, bool keep, bool defer"
)


def score_table(problem: Problem, spec: Spec) -> Tensor:
    """Run the op. Call it with autocast off; ``spec.dtype`` carries that choice."""
    if _wants_plain(problem, spec):
        return plain_table(problem, spec)
    return _Rivals.apply(
        problem.features, problem.weight, problem.labels, problem.class_weight, spec
    )


def fused_backend(weight: Tensor, spec: Spec) -> str:
    """Return ``"triton"`` or ``"blocked"``."""
    if spec.backend != "triton":
        suits = gpu.suits_triton(weight) and weight.shape[1] <= WIDEST_FOR_TRITON
        suits = suits and spec.backend == "auto" and spec.dtype != torch.float64
        return "triton" if suits else "blocked"
    if not gpu.HAS_TRITON:
        raise ValueError("backend='triton' needs the triton package, which is not installed.")
    if spec.dtype == torch.float64:
        raise ValueError("backend='triton' does not run in float64. Use backend='auto'.")
    return "triton"


def is_tiny(problem: Problem, spec: Spec) -> bool:
    logits = problem.features.shape[0] * problem.weight.shape[0]
    affordable = _PLAIN_COPIES * logits * max(problem.weight.itemsize, 4) <= spec.budget
    return affordable and logits + problem.weight.numel() <= _TINY_ELEMENTS


def grads_of_table(
    problem: Problem,
    spec: Spec,
    outputs: Callable[[Tensor], Sequence[Tensor]],
    grads: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...]:
    """Return gradients that can be differentiated again, which takes the whole logits."""
    if spec.backend != "auto" or not is_tiny(problem, spec):
        raise RuntimeError(
            "The fused loss has no second derivative, so it refuses create_graph=True. "
            "Use backend='plain', which builds the whole logits."
        )

    def formula(features: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return outputs(plain_table(problem._replace(features=features, weight=weight), spec))

    return grads_by_autograd(formula, list(problem[:2]), grads)


def _wants_plain(problem: Problem, spec: Spec) -> bool:
    if spec.backend == "plain" or problem.weight.is_meta:
        return True
    if problem.features.shape[0] == 0 or problem.weight.shape[0] == 0 or is_exported():
        return True
    if spec.backend != "auto":
        return False
    if torch.compiler.is_compiling():
        # Inductor fuses a small head's formulas well on a CPU.
        return not on_gpu(problem.weight) and is_tiny(problem, spec)
    return needs_formulas() and is_tiny(problem, spec)


def _backend(weight: Tensor, spec: Spec) -> ModuleType:
    return _triton() if fused_backend(weight, spec) == "triton" else blocked


@functools.cache
def _triton() -> ModuleType:
    # Importing Triton takes time that users of the CPU should not pay.
    return import_module("largemargin.ops.rivals.triton.step")


def _forward(*arguments: Any) -> list[Tensor]:
    """Return the table, then what backward needs."""
    problem, spec = Problem(*arguments[:4]), Spec(*arguments[4:])
    backend, weight = _backend(problem.weight, spec), problem.weight
    layouts = backend.saved_layouts(problem, spec)
    shared = backend.Factors.make_room(weight, spec, layouts) if spec.defer else {}
    saved = [
        shared[role] if role in shared else step_buffer(weight, role, *layout)
        for role, layout in enumerate(layouts)
    ]
    with without_autocast(weight):
        return [backend.forward(problem, spec, saved), *saved]


def _backward(
    grad: Tensor, outputs: list[Tensor], needs: list[bool], *arguments: Any
) -> list[Tensor]:
    problem, spec = Problem(*arguments[:4]), Spec(*arguments[4:])
    weight, (table, *saved) = problem.weight, outputs
    backend, out = _backend(weight, spec), None
    if defers := needs[1] and spec.defer and accumulates_gradients():
        # The factors outlive this call, after which their owners may overwrite the small inputs.
        copies: Any = (x if x is None or x is weight else x.detach().clone() for x in problem)
        problem = Problem(*copies)._replace(weight=weight.detach())
        table, grad = table.detach(), grad.clone(memory_format=torch.contiguous_format)
    elif needs[1]:
        out = step_buffer(weight, "gradient", weight.shape, weight.dtype)
    with without_autocast(weight):
        factors = backend.Factors(problem, spec, saved, table, grad.contiguous())
        grad_features, index, rows = backend.backward(factors, needs, out)
    if defers:
        factors.hold()
        out = DeferredGradient(Terms(weight, Term(factors, index, rows)))
    elif out is not None:
        add_rows_(out, index, rows)
    return [result for result in (grad_features, out) if result is not None]


_forward_op = torch.library.custom_op(
    "largemargin::rivals",
    _forward,
    mutates_args=(),
    schema=f"({_PROBLEM}, {SPEC_SCHEMA}) -> Tensor[]",
)
_backward_op = torch.library.custom_op(
    "largemargin::rivals_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor grad, Tensor[] outputs, bool[] needs, {_PROBLEM}, {SPEC_SCHEMA}) -> Tensor[]",
)


@_forward_op.register_fake
def _forward_shapes(*arguments: Any) -> list[Tensor]:
    problem, spec = Problem(*arguments[:4]), Spec(*arguments[4:])
    features, weight, labels, _ = problem
    table = (table_rows(labels), features.shape[0]), working_dtype(features, weight)
    layouts = [table, *_backend(weight, spec).saved_layouts(problem, spec)]
    return [features.new_empty(shape, dtype=dtype) for shape, dtype in layouts]


@_backward_op.register_fake
def _backward_shapes(grad: Any, outputs: Any, needs: list[bool], *arguments: Any) -> list[Tensor]:
    inputs = arguments[:2]
    return [like.new_empty(like.shape) for like, need in zip(inputs, needs, strict=True) if need]


class _Rivals(torch.autograd.Function):
    # The registered ops keep the compiler out of the loops. Eager calls skip their dispatch cost.

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        run = _forward_op if torch.compiler.is_compiling() else _forward
        outputs = run(*arguments[:4], *arguments[4])
        ctx.save_for_backward(*arguments[:4], *outputs)
        ctx.spec = arguments[4]
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:2])
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            with without_autocast(grad):
                results = grads_of_table(Problem(*saved[:4]), ctx.spec, lambda x: [x], [grad])
            return *results, None, None, None
        run = _backward_op if torch.compiler.is_compiling() else _backward
        grads = run(grad, list(saved[4:]), needs, *saved[:4], *ctx.spec)
        return grads[0] if needs[0] else None, grads[-1] if needs[1] else None, None, None, None

"""The rivals op's choice of back end, and its place in autograd and `torch.compile`."""

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from largemargin._torch import accumulates_gradients, is_exported, needs_formulas, on_gpu
from largemargin.ops import gpu
from largemargin.ops.deferred.gradient import DeferredGradient
from largemargin.ops.deferred.terms import Term, Terms
from largemargin.ops.memory import step_buffer
from largemargin.ops.precision import without_autocast, working_dtype
from largemargin.ops.rivals import blocked, geometry
from largemargin.ops.rivals.contract import (
    LOG_TOTAL,
    SPREAD,
    Layout,
    Problem,
    Scored,
    Spec,
    table_rows,
)
from largemargin.ops.rivals.plain import plain_scores
from largemargin.ops.rows import add_rows_
from largemargin.ops.second_derivatives import grads_by_autograd

# Up to this many logits and weights, the whole logits cost nothing to speak of.
_TINY_ELEMENTS = 2**18
_PLAIN_COPIES = 4
WIDEST_FOR_TRITON = 2**14  # Its row kernels hold a whole row in registers.

_PROBLEM = (
    "Tensor features, Tensor weight, Tensor labels, Tensor? class_weight, Tensor? offsets, "
    "Tensor? terms"
)
SPEC_SCHEMA = (
    "str backend, float? scale, bool unit_weight, int sub_centers, int ignore_index, "
    "bool smoothing, ScalarType dtype, int budget, bool keep, bool defer, bool raw_best, "
    "int top_k, str bend, float power, bool true_slope, bool recorded"
)
_TENSORS = len(Problem._fields)
_DIFFERENTIABLE = (0, 1, 4, 5)  # Of the problem's tensors.


def score(problem: Problem, spec: Spec) -> Scored:
    """Run the op. Call it with autocast off; ``spec.dtype`` carries that choice."""
    if _wants_plain(problem, spec):
        return plain_scores(problem, spec)
    outputs = _Rivals.apply(*problem, spec)
    return Scored(*outputs) if spec.top_k else Scored(outputs)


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


def grads_by_formula(
    problem: Problem,
    spec: Spec,
    outputs: Callable[[Scored], Sequence[Any]],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Return gradients of all the problem's tensors that can be differentiated again."""
    if spec.backend != "auto" or not is_tiny(problem, spec):
        raise RuntimeError(
            "The fused loss has no second derivative, so it refuses create_graph=True. "
            "Use backend='plain', which builds the whole logits."
        )

    names = [Problem._fields[place] for place in _DIFFERENTIABLE if problem[place] is not None]

    def formula(*tensors: Any) -> Sequence[Tensor]:
        return outputs(
            plain_scores(problem._replace(**dict(zip(names, tensors, strict=True))), spec)
        )

    with without_autocast(problem.weight):
        found = grads_by_autograd(formula, [getattr(problem, name) for name in names], grads)
    return [found[names.index(name)] if name in names else None for name in Problem._fields]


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


def _read(arguments: Sequence[Any]) -> tuple[Problem, Spec]:
    return Problem(*arguments[:_TENSORS]), Spec(*arguments[_TENSORS:])


def _layouts(problem: Problem, spec: Spec) -> list[Any]:
    """What a back end saves. With `Spec.top_k`, it writes the nearest rivals into one more."""
    nearest: Layout = (spec.top_k, problem.features.shape[0]), torch.int64
    layouts = _backend(problem.weight, spec).saved_layouts(problem, spec)
    return [*layouts, nearest] if spec.top_k else layouts


def _forward(*arguments: Any) -> list[Tensor]:
    """Return the table and what was saved; then any nearest rivals' places and rows."""
    problem, spec = _read(arguments)
    backend, weight, layouts = (
        _backend(problem.weight, spec),
        problem.weight,
        _layouts(problem, spec),
    )
    shared = backend.Factors.make_room(weight, spec, layouts) if spec.defer else {}
    saved = [
        shared[role] if role in shared else step_buffer(weight, role, *layout)
        for role, layout in enumerate(layouts)
    ]
    with without_autocast(weight):
        table = backend.forward(problem, spec, saved)
        if not spec.top_k:
            return [table, *saved]
        places = geometry.label_rows(problem.features.to(table.dtype), weight, saved[-1], spec)
    # Autograd forbids in-place use of a view that a Function returns.
    return [table, *saved, places, geometry.take_rows(weight, places).to(table.dtype).detach()]


def _backward(
    grads: list[Tensor], outputs: list[Tensor], needs: list[bool], *arguments: Any
) -> list[Tensor]:
    """Return the gradients of those of `_DIFFERENTIABLE` that it ``needs``."""
    problem, spec = _read(arguments)
    weight, (table, *saved), grad = problem.weight, outputs, grads[0]
    places = saved.pop() if spec.top_k else None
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
        grad_features, index, rows, grad_offsets = backend.backward(factors, needs, out)
    if places is not None and needs[1]:
        index, rows = (
            torch.cat([index, places.flatten()]),
            torch.cat([rows, grads[1].flatten(0, 1)]),
        )
    if defers:
        factors.hold()
        out = DeferredGradient(Terms(weight, Term(factors, index, rows)))
    elif out is not None:
        add_rows_(out, index, rows)
    grad_terms = None
    if needs[3]:
        of_shift = grad[LOG_TOTAL] * table[LOG_TOTAL].neg().exp_() * table[SPREAD]
        grad_terms = F.pad(of_shift.unsqueeze(0), (0, 0, 0, 3))
    return [x for x in (grad_features, out, grad_offsets, grad_terms) if x is not None]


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
    schema=f"(Tensor[] grads, Tensor[] saved, bool[] needs, {_PROBLEM}, {SPEC_SCHEMA}) -> Tensor[]",
)


@_forward_op.register_fake
def _forward_shapes(*arguments: Any) -> list[Tensor]:
    problem, spec = _read(arguments)
    features, work = problem.features, working_dtype(problem.features, problem.weight)
    layouts = [((table_rows(problem.labels), features.shape[0]), work), *_layouts(problem, spec)]
    if spec.top_k:
        layouts += [layouts[-1], ((spec.top_k, *features.shape), work)]
    return [features.new_empty(shape, dtype=dtype) for shape, dtype in layouts]


@_backward_op.register_fake
def _backward_shapes(grads: Any, outputs: Any, needs: list[bool], *arguments: Any) -> list[Tensor]:
    inputs = (arguments[place] for place in _DIFFERENTIABLE)
    return [like.new_empty(like.shape) for like, need in zip(inputs, needs, strict=True) if need]


class _Rivals(torch.autograd.Function):
    # The registered ops keep the compiler out of the loops. Eager calls skip their dispatch cost.

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        run = _forward_op if torch.compiler.is_compiling() else _forward
        tensors, spec = arguments[:_TENSORS], arguments[_TENSORS]
        outputs = run(*tensors, *spec)
        ctx.save_for_backward(*tensors, *(outputs[:-1] if spec.top_k else outputs))
        ctx.spec = spec
        return (outputs[0], outputs[-3].clone(), outputs[-1]) if spec.top_k else outputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, [ctx.needs_input_grad[at] for at in _DIFFERENTIABLE]
        tensors, grads = saved[:_TENSORS], grads[::2]
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            problem, count = Problem(*tensors), len(grads)
            return *grads_by_formula(problem, ctx.spec, lambda x: x[::2][:count], grads), None
        run = _backward_op if torch.compiler.is_compiling() else _backward
        found = run(list(grads), list(saved[_TENSORS:]), needs, *tensors, *ctx.spec)
        features, weight, offsets, terms = (
            found[sum(needs[:at])] if needs[at] else None for at in range(len(needs))
        )
        return features, weight, None, None, offsets, terms, None

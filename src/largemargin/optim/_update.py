"""Applying a rule to a parameter, by the route that suits its gradient, dtype and device."""

import math
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from largemargin._torch import can_read, on_gpu, sparse_parts
from largemargin.ops import cpu, gpu
from largemargin.ops.deferred.gradient import DeferredGradient
from largemargin.ops.deferred.terms import RawRun, Terms
from largemargin.ops.rivals.op import WIDEST_FOR_TRITON, fused_backend
from largemargin.ops.rows import total_by_index
from largemargin.optim._rounding import DROPPED_BITS, Rounding
from largemargin.optim._rules import Part, RowState, Rule

# Rows that are gathered or widened stay in the cache until they are written back.
_CPU_GATHERED_NUMBERS = 2**16
_CPU_WIDENED_NUMBERS = 2**18
_GPU_WIDENED_NUMBERS = 2**23


class Update:
    """One step of one parameter."""

    def __init__(self, parameter: Tensor, state: dict[str, Any], rule: Rule) -> None:
        self.parameter, self.weight, self.rule = parameter, _local(parameter), rule
        self.state = {name: _local(rows) for name, rows in rule.rows.items()}
        self.rounding = None
        self._wide: dict[str, Tensor] = {}
        if parameter.dtype in DROPPED_BITS:
            state["roundings"] = state.get("roundings", 0) + 1
            self.rounding = Rounding(state["roundings"])

    def run(self) -> None:
        grad: Any = self.parameter.grad
        if grad.is_sparse:
            self._from_sparse(*sparse_rows(self.parameter))
        elif isinstance(grad, DeferredGradient):
            self._from_terms(grad.terms)
        elif self.weight.numel():
            self._from_dense(_local(grad))
        self._wide.clear()

    def whole(self) -> Part | None:
        """Return the update as one part, if its gradient is dense and its dtype needs no care."""
        grad: Any = self.parameter.grad
        if self.rounding or grad.is_sparse or isinstance(grad, DeferredGradient):
            return None
        return Part(self.weight, _local(grad), self.state) if self.weight.numel() else None

    def _from_terms(self, terms: Terms) -> None:
        if not terms.weight.is_set_to(self.weight):
            self._from_dense(terms.multiply_out().to(self.weight.device))
            return
        factors = [term.factors for term in terms.terms if term.factors is not None]
        if factors:
            has_triton = fused_backend(self.weight, factors[-1].spec) == "triton"
        else:
            has_triton = gpu.suits_triton(self.weight)
        if kernel := self._kernel(has_triton):
            for run in terms.raw_runs():
                self._launch(kernel, run)
                del run  # Or two runs' products would be alive at once.
        else:
            for rows, block in terms.blocks():
                self._apply(self.weight[rows], block, _part(self.state, rows))
        terms.spend()

    def _from_dense(self, grad: Tensor) -> None:
        if self.rounding and (kernel := self._kernel(gpu.suits_triton(self.weight))):
            self._launch(kernel, RawRun(slice(None), None, grad.contiguous(), None, None))
        else:
            self._apply(self.weight, grad, self.state)

    def _from_sparse(self, rows: Tensor, values: Tensor) -> None:
        each = _rows_in(_CPU_GATHERED_NUMBERS, self.weight)
        slots = None
        if not can_read(rows):
            # Each distinct row is updated once, and each of its copies writes that result.
            (values, slots), each = total_by_index(rows, values), max(len(rows), 1)
        order = rows if slots is None else torch.zeros_like(rows).index_copy_(0, slots, rows)
        for index, target, grad in zip(
            *(x.split(each) for x in (order, rows, values)), strict=True
        ):
            weight = self.weight.index_select(0, index)
            gathered = {name: value.index_select(0, index) for name, value in self.state.items()}
            self._apply(weight, grad, gathered)
            wholes, parts = (self.weight, *self.state.values()), (weight, *gathered.values())
            for whole, part in zip(wholes, parts, strict=True):
                whole.index_copy_(0, target, part if slots is None else part[slots])

    def _kernel(self, has_triton: bool) -> ModuleType | None:
        """Return the module that makes this update in one pass, if there is one."""
        weight, tensors = self.weight, (self.weight, *self.state.values())
        if weight.ndim != 2 or not weight.numel() or self.rule.numbers() is None:
            return None
        if not all(x.is_contiguous() and x.shape == weight.shape for x in tensors):
            return None
        # Importing a compiler takes time that users of the other device should not pay.
        if has_triton and weight.shape[1] <= WIDEST_FOR_TRITON:
            return import_module("largemargin.optim._gpu_kernel")
        suits = not has_triton and weight.dtype != torch.float64 and cpu.suits_kernels(*tensors)
        return cpu.kernels("optim._cpu_kernel") if suits else None

    def _launch(self, kernel: ModuleType, run: RawRun) -> None:
        seed = self.rounding.seed() if self.rounding else 0
        kernel.update_(self.weight, list(self.state.values()), run, self.rule.numbers(), seed)

    def _apply(self, weight: Tensor, grad: Tensor, state: RowState) -> None:
        if self.rounding is None:
            self.rule.apply_([Part(weight, grad.to(weight.dtype), state)])
            return
        if weight.ndim == 0:
            weight, grad, state = weight[None], grad[None], _part(state, None)
        each = _rows_in(_GPU_WIDENED_NUMBERS if on_gpu(weight) else _CPU_WIDENED_NUMBERS, weight)
        for start in range(0, len(weight), each):
            rows = slice(start, start + each)
            narrow = _part({"weight": weight, **state}, rows)
            wide = {name: self._widened(name, values) for name, values in narrow.items()}
            wide_state = {name: wide[name] for name in state}
            self.rule.apply_([Part(wide["weight"], self._widened("grad", grad[rows]), wide_state)])
            for name, values in narrow.items():
                if wide[name] is not values:
                    self.rounding.store_(values, wide[name])

    def _widened(self, role: str, values: Tensor) -> Tensor:
        """Return a contiguous float32 copy, in the memory of the last: fresh pages are slow."""
        if values.dtype not in DROPPED_BITS:
            return values
        if role not in self._wide or len(self._wide[role]) < len(values):
            self._wide[role] = values.new_empty(values.shape, dtype=torch.float32)
        return self._wide[role][: len(values)].copy_(values)


def run_together(updates: list[Update]) -> None:
    """Run one group's updates. Ordinary parameters share their launches, as in PyTorch."""
    batches: dict[object, tuple[Rule, list[Part]]] = {}
    for update in updates:
        if (part := update.whole()) is None:
            update.run()
        else:
            key = update.rule.numbers(), part.weight.device, part.weight.dtype
            batches.setdefault(key, (update.rule, []))[1].append(part)
    for rule, parts in batches.values():
        rule.apply_(parts)
    # Kernels do not tell autograd what they have overwritten.
    torch.autograd.graph.increment_version([update.parameter for update in updates])


def sparse_rows(parameter: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows that a sparse gradient touches, and a view of their values.

    They are distinct if Python can read them. Making them so elsewhere would wait for the device.
    """
    grad = parameter.grad
    assert grad is not None
    if grad.sparse_dim() != 1:
        raise ValueError(f"A sparse gradient must hold whole rows, got {grad.sparse_dim()} axes.")
    (rows,), values = sparse_parts(grad)
    # Autograd forgets that one step's rows are distinct, and finding that out again copies them.
    if can_read(rows) and not (rows[1:] > rows[:-1]).all():
        parameter.grad = grad.coalesce()
        (rows,), values = sparse_parts(parameter.grad)
    return rows, values


def _local(tensor: Any) -> Tensor:
    """This rank's part of what ``fully_shard`` has split."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _part(state: RowState, rows: slice | None) -> RowState:
    return {name: values[rows] for name, values in state.items()}


def _rows_in(numbers: int, like: Tensor) -> int:
    return max(numbers // max(math.prod(like.shape[1:]), 1), 1)

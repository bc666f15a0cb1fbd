"""`DeferredGradient`: a tensor that stands for `Terms`, in autograd and as the weight's ``grad``.

It adds, scales, zeroes and measures itself without being multiplied out, which is all that
autograd, clipping and ``GradScaler`` do to a gradient. Any other op gets the dense gradient, so
whatever reads ``grad`` (DDP, a hook, another optimiser) sees what it always saw.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin import _torch
from largemargin.ops.deferred.terms import Terms
from largemargin.ops.precision import working_dtype

_aten = torch.ops.aten


class DeferredGradient(Tensor):
    terms: Terms

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, terms: Terms) -> "DeferredGradient":
        gradient: DeferredGradient = _torch.without_storage(cls, terms.weight)
        gradient.terms = terms
        return gradient

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, shortcut = kwargs or {}, _SHORTCUTS.get(op)
        result = NotImplemented if shortcut is None else shortcut(*args, **kwargs)
        if result is not NotImplemented:
            return result
        args, kwargs = _torch.map_leaves(cls, DeferredGradient.dense, (args, kwargs))
        return op(*args, **kwargs)

    def dense(self) -> Tensor:
        return self.terms.multiply_out()

    # What does not pass through the dispatcher.

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredGradient(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.dense().clone()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().numpy(force=force)

    def tolist(self) -> Any:
        return self.dense().tolist()

    def data_ptr(self) -> int:
        return self.dense().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.dense().untyped_storage()


def settle_gradient(weight: Tensor) -> None:
    """Before a weight is moved or cast: leave it a dense gradient, or none if that was used up."""
    if isinstance(grad := weight.grad, DeferredGradient):
        weight.grad = None if grad.terms.is_spent else grad.dense()


def _is_number(value: object) -> bool:
    return not isinstance(value, Tensor) or (value.numel() == 1 and value.ndim <= 2)


def _alias(grad: DeferredGradient) -> Tensor:
    return DeferredGradient(grad.terms)


def _zero_(grad: DeferredGradient) -> Tensor:
    grad.terms.zero_()
    return grad


def _add_(grad: Tensor, other: Any, *, alpha: float = 1) -> Tensor:
    if not (isinstance(grad, DeferredGradient) and isinstance(other, Tensor)) or alpha != 1:
        return NotImplemented
    if other.shape != grad.shape:
        return NotImplemented
    grad.terms.add_(other.terms if isinstance(other, DeferredGradient) else other)
    return grad


def _add(first: Tensor, second: Any, *, alpha: float = 1) -> Tensor:
    grad, other = (first, second) if isinstance(first, DeferredGradient) else (second, first)
    if _torch.backward_pass() is None or torch.is_grad_enabled():
        return NotImplemented
    return _add_(DeferredGradient(grad.terms.copy()), other, alpha=alpha)


def _mul_(grad: Tensor, factor: Any) -> Tensor:
    if not (isinstance(grad, DeferredGradient) and _is_number(factor)):
        return NotImplemented
    if not isinstance(factor, Tensor):
        factor = torch.full((), factor, dtype=working_dtype(grad), device=grad.device)
    grad.terms.mul_(factor)
    return grad


def _div_(grad: Tensor, divisor: Any) -> Tensor:
    if isinstance(divisor, Tensor) and _is_number(divisor):
        return _mul_(grad, divisor.to(working_dtype(grad)).reciprocal())
    return _mul_(grad, 1 / divisor) if _is_number(divisor) and divisor else NotImplemented


def _norm(
    grad: DeferredGradient,
    order: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    axes, dtype = {axis % 2 for axis in dim or (0, 1)}, dtype or grad.dtype
    if axes == {0}:
        return NotImplemented
    norm = grad.terms.row_norms(order, torch.promote_types(dtype, working_dtype(grad)))
    if axes == {1}:
        return (norm.unsqueeze(1) if keepdim else norm).to(dtype)
    norm = vector_norm(norm, order or 1)
    if grad.terms.whole_norm is not None and dim is None and not keepdim:
        norm = grad.terms.whole_norm(norm, order)
    return (norm.view(1, 1) if keepdim else norm).to(dtype)


def _unscale_(grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """``GradScaler``'s op. A gradient that could have overflowed counts as one that has."""
    plain = [
        grad.terms.bound().to(grad.dtype) if isinstance(grad, DeferredGradient) else grad
        for grad in grads
    ]
    _torch.UNSCALE(plain, found_inf, inverse_scale)
    for grad in grads:
        _mul_(grad, inverse_scale)


def _each(method: Callable[..., object]) -> Callable[..., None]:
    def run(grads: list[Tensor], *arguments: Any) -> None:
        for grad in grads:
            method(grad, *arguments)

    return run


def _norms(grads: list[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    return [vector_norm(grad, order, dtype=dtype) for grad in grads]


_SHORTCUTS: dict[object, Callable[..., Any]] = {
    _aten.detach.default: _alias,
    _aten.alias.default: _alias,
    _aten.zero_.default: _zero_,
    _aten.add_.Tensor: _add_,
    _aten.add.Tensor: _add,
    _aten.mul_.Tensor: _mul_,
    _aten.mul_.Scalar: _mul_,
    _aten.div_.Tensor: _div_,
    _aten.div_.Scalar: _div_,
    _aten.linalg_vector_norm.default: _norm,
    _torch.UNSCALE: _unscale_,
    _torch.FOREACH_OPS["zero_"]: _each(Tensor.zero_),
    _torch.FOREACH_OPS["mul_"]: _each(Tensor.mul_),
    _torch.FOREACH_OPS["norm"]: _norms,
}

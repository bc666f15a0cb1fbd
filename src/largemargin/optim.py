"""Optimisers and clipping for the row-sparse gradients of a head with ``sparse=True``.

A row that a step did not sample is left alone: its momentum, moments and weight decay wait for
its next turn. Dense gradients are accepted too, and give what PyTorch's own optimisers give.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from largemargin._checks import check_number
from largemargin._torch import can_read, sparse_parts
from largemargin.distributed._wrappers import ranks_of
from largemargin.ops.rows import total_by_index

__all__ = ["SparseAdamW", "SparseSGD", "clip_grad_norm_"]

_CPU_RUN_ELEMENTS = 2**16  # Gathered rows stay in the cache until they are written back.

_State = dict[str, Tensor]


class _RowOptimizer(Optimizer, ABC):
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the rows that have a gradient, and return what ``closure`` does, if given."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                self._prepare(parameter, state, group)
                if parameter.grad.is_sparse:
                    self._update_rows(parameter, state, group)
                else:
                    self._update(parameter, parameter.grad, state, group)
        return loss

    def _update_rows(self, parameter: Tensor, state: _State, group: dict[str, Any]) -> None:
        rows, values = _rows_of(parameter)
        if not can_read(rows):
            # Each copy of a repeated row gets the total, so all write the same result.
            totals, slots = total_by_index(rows, values)
            values = totals[slots]
        width = math.prod(parameter.shape[1:])
        each = max(_CPU_RUN_ELEMENTS // width if can_read(rows) else len(rows), 1)
        for index, grad in zip(rows.split(each), values.split(each), strict=True):
            weight = parameter.index_select(0, index)
            gathered = {name: value.index_select(0, index) for name, value in state.items()}
            self._update(weight, grad, gathered, group)
            parameter.index_copy_(0, index, weight)
            for name, value in state.items():
                value.index_copy_(0, index, gathered[name])

    @abstractmethod
    def _prepare(self, parameter: Tensor, state: _State, group: dict[str, Any]) -> None:
        """Fill in what ``state`` lacks. Each tensor has a row for each of the parameter's."""

    @abstractmethod
    def _update(self, weight: Tensor, grad: Tensor, state: _State, group: dict[str, Any]) -> None:
        """Update ``weight`` and ``state`` in place."""


class SparseSGD(_RowOptimizer):
    """``torch.optim.SGD`` on the rows that have a gradient.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        momentum: The share of a row's velocity that it keeps from its last update.
        weight_decay: The L2 penalty, added to the gradient.
        nesterov: Use Nesterov's momentum.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        defaults = {
            "lr": check_number("lr", lr),
            "momentum": check_number("momentum", momentum, 0, 1, above=nesterov),
            "weight_decay": check_number("weight_decay", weight_decay),
            "nesterov": nesterov,
        }
        super().__init__(params, defaults)

    def _prepare(self, parameter: Tensor, state: _State, group: dict[str, Any]) -> None:
        if group["momentum"] and not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)

    def _update(self, weight: Tensor, grad: Tensor, state: _State, group: dict[str, Any]) -> None:
        if group["weight_decay"]:
            grad = grad.add(weight, alpha=group["weight_decay"])
        if momentum := group["momentum"]:
            velocity = state["momentum_buffer"]
            torch.add(grad, velocity, alpha=momentum, out=velocity)
            grad = grad.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        weight.add_(grad, alpha=-group["lr"])


class SparseAdamW(_RowOptimizer):
    """``torch.optim.AdamW`` on the rows that have a gradient. Each row counts its own steps.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        betas: The decay of the gradient's running mean, and of its square's.
        eps: Added to the denominator.
        weight_decay: The decoupled decay.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), got {betas!r}.")
        defaults = {
            "lr": check_number("lr", lr),
            "betas": tuple(betas),
            "eps": check_number("eps", eps),
            "weight_decay": check_number("weight_decay", weight_decay),
        }
        super().__init__(params, defaults)

    def _prepare(self, parameter: Tensor, state: _State, group: dict[str, Any]) -> None:
        if not state:
            shape = (*parameter.shape[:1], *[1] * (parameter.ndim - 1))
            state["step"] = torch.zeros(shape, dtype=torch.int64)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        state["step"] = state["step"].to(parameter.device)  # `load_state_dict` does not move it.

    def _update(self, weight: Tensor, grad: Tensor, state: _State, group: dict[str, Any]) -> None:
        first, second = group["betas"]
        step = state["step"].add_(1).to(torch.promote_types(weight.dtype, torch.float32))
        mean = state["exp_avg"].lerp_(grad, 1 - first)
        square = state["exp_avg_sq"].mul_(second).addcmul_(grad, grad, value=1 - second)
        divisor = (square / _bias(second, step)).sqrt_().add_(group["eps"]).mul_(_bias(first, step))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.addcdiv_(mean, divisor, value=-group["lr"])


def _bias(beta: float, step: Tensor) -> Tensor:
    """Return ``1 - beta ** step``, without the cancellation."""
    return (step * (math.log(beta) if beta else -math.inf)).expm1_().neg_()


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale gradients so that their joint 2-norm is at most ``max_norm``; return the norm before.

    Unlike PyTorch's, it accepts sparse gradients, and counts all shards of a `ShardedMarginHead`,
    so that every rank scales alike. With such a head every rank must call it.

    Args:
        parameters: Those of the backbone, whose gradients are the same on all ranks, and the head.
        max_norm: The largest norm to leave as it is.
    """
    max_norm = check_number("max_norm", max_norm)
    grads, squares = [], []
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is None:
            continue
        grad: Any = parameter.grad
        summed = grad
        if grad.is_sparse:
            rows, grad = _rows_of(parameter)
            summed = grad if can_read(rows) else total_by_index(rows, grad)[0]
        dtype = torch.promote_types(grad.dtype, torch.float32)
        # By rows first: the CPU's norm of one long vector loses digits.
        norm: Any = torch.linalg.vector_norm(torch.linalg.vector_norm(summed, dim=-1, dtype=dtype))
        square = (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).square()
        ranks = ranks_of(parameter)
        squares.append(square if ranks is None else ranks.reduce_(square))
        grads.append(grad)
    if not grads:
        return torch.zeros(())
    total = torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
    factor = (max_norm / (total + 1e-6)).clamp_max(1)
    for grad in grads:
        grad.mul_(factor.to(grad.device))
    return total


def _rows_of(parameter: Tensor) -> tuple[Tensor, Tensor]:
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

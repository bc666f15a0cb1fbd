"""The update rules. One instance is one step of one parameter, applied to any of its rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from largemargin._checks import check_number

Settings = dict[str, Any]
RowState = dict[str, Tensor]

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class Part(NamedTuple):
    """The same rows of a parameter, its gradient, and its rule's `Rule.rows`."""

    weight: Tensor
    grad: Tensor
    state: RowState


class Numbers(NamedTuple):
    """Either rule, in the one form that the kernels compute::

    g = sign * grad + penalty * weight
    first = keep_first * first + take_first * g
    second = keep_second * second + take_second * g * g
    weight = shrink * weight - (of_grad * g + of_first * first) / (of_root * sqrt(second) + eps)
    """

    sign: float
    penalty: float = 0.0
    keep_first: float = 0.0
    take_first: float = 0.0
    keep_second: float = 0.0
    take_second: float = 0.0
    shrink: float = 1.0
    of_grad: float = 0.0
    of_first: float = 0.0
    of_root: float = 0.0
    eps: float = 0.0


class Rule(ABC):
    rows: RowState  # The state that has a row for each of the parameter's.

    @abstractmethod
    def __init__(self, parameter: Tensor, state: dict[str, Any], group: Settings) -> None:
        """Fill in what ``state`` lacks, and count the step."""

    @abstractmethod
    def apply_(self, parts: Sequence[Part]) -> None:
        """Update weights and their state in place, in float32 or better.

        They are rows of this rule's parameter, or of others whose rules have the same `numbers`.
        """

    @abstractmethod
    def numbers(self) -> Numbers | None:
        """Return the step for a kernel, or None if it differs from row to row."""


class SGDRule(Rule):
    @staticmethod
    def settings(
        lr: float | Tensor,
        momentum: float,
        weight_decay: float | Tensor,
        nesterov: bool,
        dampening: float = 0.0,
        maximize: bool = False,
    ) -> Settings:
        if nesterov and dampening:
            raise ValueError(f"dampening must be 0 with nesterov=True, got {dampening!r}.")
        return {
            "lr": _checked("lr", lr),
            "momentum": check_number("momentum", momentum, 0, 1, above=nesterov),
            "dampening": check_number("dampening", dampening, 0, 1),
            "weight_decay": _checked("weight_decay", weight_decay),
            "nesterov": nesterov,
            "maximize": maximize,
        }

    def __init__(self, parameter: Tensor, state: dict[str, Any], group: Settings) -> None:
        numbers = ("lr", "momentum", "dampening", "weight_decay")
        self._group: Settings = {name: float(group[name]) for name in numbers}
        self._group |= {name: group[name] for name in ("nesterov", "maximize")}
        if group["momentum"] and state.get("momentum_buffer") is None:
            state["momentum_buffer"] = torch.zeros_like(parameter)
            self._group["dampening"] = 0.0  # As in PyTorch, the first velocity is the gradient.
        self.rows = {"momentum_buffer": state["momentum_buffer"]} if group["momentum"] else {}

    def apply_(self, parts: Sequence[Part]) -> None:
        weights, grads = [part.weight for part in parts], [part.grad for part in parts]
        velocities = [part.state.get("momentum_buffer") for part in parts]
        sgd(weights, grads, velocities, fused=_fuses(parts), **self._group)

    def numbers(self) -> Numbers:
        group = self._group
        lr, momentum = group["lr"], group["momentum"]
        of_grad, of_first = (lr, lr * momentum) if group["nesterov"] or not momentum else (0.0, lr)
        return Numbers(
            -1.0 if group["maximize"] else 1.0,
            group["weight_decay"],
            momentum,
            1 - group["dampening"],
            of_grad=of_grad,
            of_first=of_first,
        )


class AdamWRule(Rule):
    @staticmethod
    def settings(
        lr: float | Tensor,
        betas: tuple[float | Tensor, float | Tensor],
        eps: float,
        weight_decay: float,
        amsgrad: bool = False,
        maximize: bool = False,
    ) -> Settings:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), got {betas!r}.")
        return {
            "lr": _checked("lr", lr),
            "betas": tuple(betas),
            "eps": check_number("eps", eps),
            "weight_decay": _checked("weight_decay", weight_decay),
            "amsgrad": amsgrad,
            "maximize": maximize,
        }

    def __init__(self, parameter: Tensor, state: dict[str, Any], group: Settings) -> None:
        if parameter.dtype == torch.float16:
            raise TypeError(
                "AdamW's squared gradients vanish in float16. Keep the weight in bfloat16, or in "
                "float32 under autocast."
            )
        self._group: Settings = {name: float(group[name]) for name in ("lr", "eps", "weight_decay")}
        self._group |= {name: group[name] for name in ("amsgrad", "maximize")}
        self._group["beta1"], self._group["beta2"] = map(float, group["betas"])
        names = _MOMENTS if group["amsgrad"] else _MOMENTS[:2]
        state.update({name: torch.zeros_like(parameter) for name in names if name not in state})
        self.rows = {name: state[name] for name in names}
        step = state.get("step", 0)
        if isinstance(step, Tensor) and step.ndim == 0:
            step = step.tolist()
        self._step = None if isinstance(step, Tensor) else float(step) + 1
        if self._step is not None and parameter.grad is not None and parameter.grad.is_sparse:
            # From now on, each row counts its own steps.
            shape = (len(parameter), *[1] * (parameter.ndim - 1))
            step, self._step = parameter.new_full(shape, int(step), dtype=torch.int64), None
        if self._step is None:
            # `load_state_dict` does not move it.
            state["step"] = self.rows["step"] = step.to(parameter.device)
        else:
            state["step"] = torch.full((), self._step, dtype=torch.float64, device="cpu")

    def apply_(self, parts: Sequence[Part]) -> None:
        if self._step is None:
            for part in parts:
                self._apply_by_row_(*part)
            return
        weights, grads = [part.weight for part in parts], [part.grad for part in parts]
        means, squares, largest = (
            [part.state[name] for part in parts if name in part.state] for name in _MOMENTS
        )
        fused = _fuses(parts)
        device = weights[0].device if fused else "cpu"
        before = torch.full((len(parts),), self._step - 1, dtype=torch.float32, device=device)
        adamw(weights, grads, means, squares, largest, list(before), fused=fused, **self._group)

    def numbers(self) -> Numbers | None:
        if self._step is None:
            return None
        group, first, second = self._group, self._group["beta1"], self._group["beta2"]
        return Numbers(
            -1.0 if group["maximize"] else 1.0, 0.0, first, 1 - first, second, 1 - second,
            shrink=1 - group["lr"] * group["weight_decay"],
            of_first=group["lr"] / (1 - first**self._step),
            of_root=(1 - second**self._step) ** -0.5,
            eps=group["eps"],
        )  # fmt: skip

    def _apply_by_row_(self, weight: Tensor, grad: Tensor, state: RowState) -> None:
        group, first, second = self._group, self._group["beta1"], self._group["beta2"]
        step = state["step"].add_(1).to(weight.dtype)
        mean = state["exp_avg"].lerp_(-grad if group["maximize"] else grad, 1 - first)
        square = state["exp_avg_sq"].mul_(second).addcmul_(grad, grad, value=1 - second)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].clamp_min_(square)
        divisor = (square / _bias(second, step)).sqrt_().add_(group["eps"]).mul_(_bias(first, step))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.addcdiv_(mean, divisor, value=-group["lr"])


def _bias(beta: float, step: Tensor) -> Tensor:
    """Return ``1 - beta ** step``, without the cancellation."""
    return (step * (math.log(beta) if beta else -math.inf)).expm1_().neg_()


def _checked(name: str, value: float | Tensor) -> float | Tensor:
    if not isinstance(value, Tensor):
        return check_number(name, value)
    check_number(name, value.item() if value.numel() == 1 else value)
    return value


def _fuses(parts: Sequence[Part]) -> bool:
    """Whether PyTorch has a kernel that makes the update in one pass over flat memory."""
    return all(
        (weight.is_cpu or weight.is_cuda)
        and weight.is_floating_point()
        and any(
            all(x.is_contiguous(memory_format=layout) for x in (weight, grad, *state.values()))
            for layout in (torch.contiguous_format, torch.channels_last)
        )
        for weight, grad, state in parts
    )

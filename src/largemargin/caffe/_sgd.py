"""Caffe's SGD and its learning-rate policies."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from largemargin.caffe._build import Assembly
from largemargin.caffe._layers.pointwise import Scale
from largemargin.caffe._protobuf import Message, choice

# Each gives the share of base_lr at a step, which counts from 0.
_POLICIES: dict[str, Callable[[Message, int], float]] = {
    "fixed": lambda solver, step: 1.0,
    "step": lambda solver, step: solver.gamma ** (step // solver.stepsize),
    "multistep": lambda solver, step: solver.gamma ** sum(step >= at for at in solver.stepvalue),
    "exp": lambda solver, step: solver.gamma**step,
    "inv": lambda solver, step: (1 + solver.gamma * step) ** -solver.power,
    "poly": lambda solver, step: (1 - step / solver.max_iter) ** solver.power,
    # The logistic function, in a form that cannot overflow.
    "sigmoid": lambda solver, step: (
        (1 + math.tanh(solver.gamma * (step - solver.stepsize) / 2)) / 2
    ),
}


def check_solver(solver: Message) -> None:
    """Refuse a solver that we cannot run as Caffe would."""
    for field, kind in (("type", solver.type), ("solver_type", choice(solver, "solver_type"))):
        if kind != "SGD":
            raise ValueError(f"the solver's {field} {kind!r} is not supported, only SGD.")
    if solver.lr_policy not in _POLICIES:
        raise ValueError(
            f"lr_policy {solver.lr_policy!r} is not supported. These are: {', '.join(_POLICIES)}."
        )
    if solver.regularization_type not in ("L1", "L2"):
        raise ValueError(
            f"regularization_type must be L1 or L2, got {solver.regularization_type!r}."
        )
    if list(solver.stepvalue) != sorted(solver.stepvalue):
        raise ValueError(f"stepvalue must not fall, got {solver.stepvalue}.")
    least = {"max_iter": 1, "iter_size": 1, "average_loss": 1}
    least |= dict.fromkeys(("base_lr", "test_interval", "display", "snapshot"), 0)
    least |= {"stepsize": 1} if solver.lr_policy == "step" else {}
    for name, bound in least.items():
        if not getattr(solver, name) >= bound:
            raise ValueError(f"{name} must be {bound} or more, got {getattr(solver, name)}.")


def learning_rate(solver: Message, step: int) -> float:
    """Return the rate of the update that follows ``step`` earlier ones."""
    return solver.base_lr * _POLICIES[solver.lr_policy](solver, step)


class CaffeSGD(torch.optim.Optimizer):
    """SGD whose momentum holds past updates, where PyTorch's holds past gradients::

        update = momentum * update + lr * (gradient + weight_decay * decay_mult * weight)

    The two differ whenever the rate changes. The training loop puts a group's ``lr_mult`` into
    its ``lr``. Parameters with ``lr_mult: 0`` are frozen. Between steps, it does to the weights
    what Caffe's layers do in place: normalise their rows, or keep them within bounds.
    """

    def __init__(self, assembly: Assembly, solver: Message) -> None:
        groups: dict[tuple[float, float], list[torch.Tensor]] = {}
        for parameter in assembly.net.parameters():
            if parameter.requires_grad and assembly.multipliers[parameter][0] != 0:
                groups.setdefault(assembly.multipliers[parameter], []).append(parameter)
            else:
                parameter.requires_grad_(False)
        if not groups:
            raise ValueError("there is nothing to train, as no weight has an lr_mult above 0.")
        super().__init__(
            [
                {"params": params, "lr_mult": lr, "weight_decay": solver.weight_decay * decay}
                for (lr, decay), params in groups.items()
            ],
            {"lr": solver.base_lr, "momentum": solver.momentum},
        )
        self._l1 = solver.regularization_type == "L1"
        # Caffe clips the sum of iter_size batches' gradients, and we are given their mean.
        self._longest_gradient = solver.clip_gradients / solver.iter_size
        self._unit_rows = [weight for weight in assembly.unit_rows if weight.requires_grad]
        scales = [module for module in assembly.net.modules() if isinstance(module, Scale)]
        self._bounded = [scale for scale in scales if scale.bounds != (-math.inf, math.inf)]
        self._constrain()

    @torch.no_grad()
    def _constrain(self) -> None:
        for weight in self._unit_rows:
            functional.normalize(weight, out=weight)
        for scale in self._bounded:
            scale.weight.clamp_(*scale.bounds)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if self._longest_gradient >= 0:
            everything = [weight for group in self.param_groups for weight in group["params"]]
            torch.nn.utils.clip_grad_norm_(everything, self._longest_gradient)
        for group in self.param_groups:
            weights, rate = group["params"], group["lr"]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["update"] = torch.zeros_like(weight)
            updates = [self.state[weight]["update"] for weight in weights]
            gradients = [weight.grad for weight in weights]
            if group["weight_decay"]:
                penalties = torch._foreach_sign(weights) if self._l1 else weights
                torch._foreach_add_(gradients, penalties, alpha=group["weight_decay"])
            torch._foreach_mul_(updates, group["momentum"])
            torch._foreach_add_(updates, gradients, alpha=rate)
            torch._foreach_sub_(weights, updates)
        self._constrain()

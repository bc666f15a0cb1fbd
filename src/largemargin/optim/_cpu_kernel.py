"""Finishing a run of the gradient and updating its rows, in one pass over a CPU's memory."""

import numpy as np
from numpy import float32, uint32
from torch import Tensor

from largemargin.ops.cpu.launch import Kernel
from largemargin.ops.cpu.numbers import Array, Part, compiled, rounded_at_random, share, widened
from largemargin.ops.deferred.terms import RawRun
from largemargin.ops.rivals.numba.weight_kernels import projection
from largemargin.optim._rules import Numbers


def update_(weight: Tensor, states: list[Tensor], run: RawRun, numbers: Numbers, seed: int) -> None:
    """Update the run's rows of a contiguous weight, and of the rule's states in their order."""
    weight, states = weight[run.rows], [state[run.rows] for state in states]
    product, unit, divided, scale = run.unfinished or (None, False, False, None)
    _update(
        weight.numel(), weight, *states, *[None] * (3 - len(states)),
        product, unit, divided, 1.0 if scale is None else scale.item(),
        run.finished, run.slots, run.totals, seed, *map(float, numbers),
    )  # fmt: skip


@compiled
def _scrambled(bits: uint32) -> uint32:
    """A one-to-one hash of 32 bits."""
    bits = uint32((bits ^ bits >> 16) * uint32(0x7FEB352D))
    bits = uint32((bits ^ bits >> 15) * uint32(0x46CA68B5))
    return uint32(bits ^ bits >> 16)


@Kernel
def _update(
    part: Part, weight: Array, first: Array | None, second: Array | None, largest: Array | None,
    product: Array | None, unit: bool, divided: bool, scale: float,
    finished: Array | None, slots: Array | None, totals: Array, seed: int,
    sign: float, penalty: float, keep_first: float, take_first: float, keep_second: float,
    take_second: float, shrink: float, of_grad: float, of_first: float, of_root: float, eps: float,
) -> None:  # fmt: skip
    """The formula of `Numbers`, on the sum of a `RawRun`'s parts."""
    width = weight.shape[1]
    rest, has_rest = np.zeros(width, float32), False
    for r in share(part, len(weight)):
        factor, along = float32(1), float32(0)
        if product is not None:  # noqa: SIM102 (Numba drops only a branch that tests for None)
            if unit:
                factor, along = projection(product[r], weight[r], divided)
        if has_rest:
            rest[:], has_rest = 0, False
        if finished is not None:
            for d in range(width):
                rest[d] = widened(finished[r, d])
        if slots is not None:
            has_rest = slots[r] != 0
            for d in range(width if has_rest else 0):
                rest[d] += totals[slots[r], d]
        factor, start = factor * float32(scale), uint32(seed + r * width)
        for d in range(width):
            own, grad, noise = widened(weight[r, d]), rest[d], _scrambled(uint32(start + uint32(d)))
            if product is not None:
                grad += factor * (widened(product[r, d]) - along * own)
            grad = float32(sign) * grad + float32(penalty) * own
            step = float32(of_grad) * grad
            if first is not None:
                mean = float32(keep_first) * widened(first[r, d]) + float32(take_first) * grad
                first[r, d] = rounded_at_random(mean, noise >> 16, first)
                step += float32(of_first) * mean
            if second is not None:
                more_noise, square = _scrambled(noise), float32(take_second) * grad * grad
                square += float32(keep_second) * widened(second[r, d])
                second[r, d] = rounded_at_random(square, more_noise, second)
                if largest is not None:
                    square = np.maximum(widened(largest[r, d]), square)
                    largest[r, d] = rounded_at_random(square, more_noise >> 16, largest)
                step /= float32(of_root) * np.sqrt(square) + float32(eps)
            weight[r, d] = rounded_at_random(float32(shrink) * own - step, noise, weight)

"""Finishing a run of the gradient and updating its rows, in one pass over a GPU's memory."""

import triton
import triton.language as tl
from torch import Tensor

from largemargin.ops import gpu
from largemargin.ops.deferred.terms import RawRun
from largemargin.ops.rivals.triton.tiles import load_rows, load_tile, store_tile
from largemargin.ops.rivals.triton.weight_kernels import projected
from largemargin.optim._rounding import DROPPED_BITS
from largemargin.optim._rules import Numbers

_NUMBERS_A_PROGRAM = 2048


def update_(weight: Tensor, states: list[Tensor], run: RawRun, numbers: Numbers, seed: int) -> None:
    """Update the run's rows of a contiguous weight, and of the rule's states in their order."""
    weight, states = weight[run.rows], [state[run.rows] for state in states]
    (count, width), product = weight.shape, run.unfinished
    block_d = gpu.next_power_of_2(width)
    block_r = max(_NUMBERS_A_PROGRAM // block_d, 1)
    with gpu.on_device_of(weight):
        update_kernel[(-(-count // block_r),)](
            weight, *states, *[None] * (3 - len(states)), *(product or (None, False, False, None)),
            run.finished, run.slots, run.totals, count, seed, *numbers,
            DROPPED_BITS.get(weight.dtype, 0), width,
            width if product is None else product.product.shape[1], block_r, block_d,
            num_warps=4 if block_d <= _NUMBERS_A_PROGRAM else 16,
        )  # fmt: skip


@triton.jit
def _scrambled(bits: tl.tensor) -> tl.tensor:
    """A one-to-one hash of 32 bits. Triton's own generator would cost more than the memory pass."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x46CA68B5
    return bits ^ (bits >> 16)


@triton.jit
def _rounded(values: tl.tensor, noise: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """`largemargin.optim._rounding`, given each value's noise in the low bits."""
    if DROPPED > 0:
        bits = values.to(tl.uint32, bitcast=True) + (noise & ((1 << DROPPED) - 1))
        rounded = (bits >> DROPPED << DROPPED).to(tl.float32, bitcast=True)
        values = tl.where(values != values, values, rounded)
    return values


# The formula of `Numbers`, on the sum of a `RawRun`'s parts.
#
# Grid       (tiles of weight rows,)
# Reads      product (count, PITCH); finished (count, WIDTH); the rows of totals that slots name.
# Writes     weight, first, second and largest (count, WIDTH), each read and written once.
@triton.jit(do_not_specialize=["count", "seed"])
def update_kernel(
    weight: tl.tensor,
    first: tl.tensor | None,
    second: tl.tensor | None,
    largest: tl.tensor | None,
    product: tl.tensor | None,
    UNIT: tl.constexpr,
    DIVIDED: tl.constexpr,
    scale: tl.tensor | None,
    finished: tl.tensor | None,
    slots: tl.tensor | None,
    totals: tl.tensor | None,
    count: tl.tensor,
    seed: tl.tensor,
    sign: tl.tensor,
    penalty: tl.tensor,
    keep_first: tl.tensor,
    take_first: tl.tensor,
    keep_second: tl.tensor,
    take_second: tl.tensor,
    shrink: tl.tensor,
    of_grad: tl.tensor,
    of_first: tl.tensor,
    of_root: tl.tensor,
    eps: tl.tensor,
    DROPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    start = tl.program_id(0) * BLOCK_R
    rows = start + tl.arange(0, BLOCK_R)
    own = load_tile(weight, start, 0, count, WIDTH, BLOCK_R, BLOCK_D).to(tl.float32)
    grad = tl.zeros((BLOCK_R, BLOCK_D), tl.float32)
    if product is not None:
        grad = load_tile(product, start, 0, count, PITCH, BLOCK_R, BLOCK_D).to(tl.float32)
        if UNIT:
            grad = projected(grad, own, DIVIDED)
        if scale is not None:
            grad *= tl.load(scale)
    if finished is not None:
        grad += load_tile(finished, start, 0, count, WIDTH, BLOCK_R, BLOCK_D).to(tl.float32)
    if slots is not None:
        slot = tl.load(slots + rows, mask=rows < count, other=0)
        grad += load_rows(totals, slot, slot != 0, WIDTH, 1, WIDTH, BLOCK_D)

    places = rows.to(tl.uint32)[:, None] * BLOCK_D + tl.arange(0, BLOCK_D).to(tl.uint32)[None, :]
    noise = _scrambled(places + seed.to(tl.uint32))
    grad = sign * grad + penalty * own
    step = of_grad * grad
    if first is not None:
        mean = load_tile(first, start, 0, count, WIDTH, BLOCK_R, BLOCK_D).to(tl.float32)
        mean = keep_first * mean + take_first * grad
        store_tile(first, start, 0, count, WIDTH, _rounded(mean, noise >> 16, DROPPED))
        step += of_first * mean
    if second is not None:
        more_noise = _scrambled(noise)
        square = load_tile(second, start, 0, count, WIDTH, BLOCK_R, BLOCK_D).to(tl.float32)
        square = keep_second * square + take_second * grad * grad
        store_tile(second, start, 0, count, WIDTH, _rounded(square, more_noise, DROPPED))
        if largest is not None:
            before = load_tile(largest, start, 0, count, WIDTH, BLOCK_R, BLOCK_D).to(tl.float32)
            square = tl.maximum(before, square)
            store_tile(largest, start, 0, count, WIDTH, _rounded(square, more_noise >> 16, DROPPED))
        step /= of_root * tl.sqrt_rn(square) + eps
    store_tile(weight, start, 0, count, WIDTH, _rounded(shrink * own - step, noise, DROPPED))

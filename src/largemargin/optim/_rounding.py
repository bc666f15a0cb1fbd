"""Rounding float32 to half precision at random, so that on average nothing is lost.

Noise is added to the bits that will be dropped, and carries into those that stay as often as they
deserve. It follows from the number of updates alone: a resumed run rounds as an unbroken one, the
copies that DDP keeps round alike, and PyTorch's generators are left as they were.
"""

import functools
import random

import torch
from torch import Tensor

from largemargin._torch import on_gpu
from largemargin.ops.gpu import next_power_of_2

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_LOWEST_NAN = 0x7FC00000


class Rounding:
    """The noise of one update of one parameter."""

    def __init__(self, update: int) -> None:
        self._random = random.Random(update)

    def seed(self) -> int:
        return self._random.getrandbits(31)

    def store_(self, target: Tensor, wide: Tensor) -> None:
        """Round a contiguous float32 tensor into ``target``, overwriting both."""
        period, bits = 2 ** DROPPED_BITS[target.dtype], wide.view(-1).view(torch.int32)
        if on_gpu(wide):
            bits.clamp_max_(_LOWEST_NAN)  # A GPU's NaN is all ones, and would carry into the sign.
        # Drawing a number for each value would take longer than the rest of the step. A random
        # start in one shuffle of all the numbers gives each value an equally fair draw.
        noise = _shuffle(period, next_power_of_2(len(bits)), wide.device)
        bits.add_(noise.narrow(0, self.seed() % period, len(bits))).bitwise_and_(-period)
        target.copy_(wide)


@functools.lru_cache(maxsize=32)
def _shuffle(period: int, length: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(period, generator=generator, dtype=torch.int32, device="cpu")
    return order.to(device).repeat(1 + -(-length // period))

"""The inputs and the steps that several benchmarks time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.timing import DEVICE, DTYPE, ON_GPU, Run, autocast
from largemargin import Margin, MarginHead
from largemargin._torch import onednn_linear

_ONEDNN_BLOCK = 2048


class Shape(NamedTuple):
    batch: int
    width: int
    classes: int

    def __str__(self) -> str:
        return f"{self.batch}, {self.width}, {self.classes}"


def head_for(shape: Shape, margin: Margin, **options: object) -> MarginHead:
    return MarginHead(shape.width, shape.classes, margin, device=DEVICE, **options)


def batch_for(shape: Shape) -> tuple[Tensor, Tensor]:
    features = torch.randn(shape.batch, shape.width, device=DEVICE, requires_grad=True)
    return features, torch.randint(shape.classes, (shape.batch,), device=DEVICE)


def step(
    loss_of: Callable[[], Tensor], *leaves: Tensor, dtype: torch.dtype = DTYPE
) -> Callable[[], list[Tensor]]:
    """Return forward and backward as one call, which gives the loss and the leaves' gradients."""

    def run() -> list[Tensor]:
        with autocast(dtype):
            loss = loss_of()
        loss.backward()
        results = [loss.detach(), *(leaf.grad for leaf in leaves)]
        for leaf in leaves:
            leaf.grad = None
        return results

    return run


def three_products(shape: Shape, dtype: torch.dtype) -> dict[str, Run]:
    """A step's three bare products by each library, with operands as it likes them.

    None pays for fresh memory, as a real step must.
    """
    # A GPU's products are slower on unaligned sizes, which a good head pads.
    batch, width, classes = (-(-size // 8) * 8 if ON_GPU else size for size in shape)
    x, weight, logits = (
        torch.randn(size, device=DEVICE, dtype=dtype)
        for size in [(batch, width), (classes, width), (batch, classes)]
    )
    grad_x, grad_weight = torch.zeros_like(x), torch.zeros_like(weight)

    def by(multiply: Callable, *arrays: object) -> Run:
        x, weight, logits, grad_x, grad_weight = arrays

        def products() -> None:
            multiply(x, weight.T, out=logits)
            multiply(logits, weight, out=grad_x)
            multiply(logits.T, x, out=grad_weight)

        return products

    tensors = (x, weight, logits, grad_x, grad_weight)
    runs = {"torch.mm": by(torch.mm, *tensors)}
    if ON_GPU or dtype != torch.float32:  # In bfloat16, torch.mm is oneDNN.
        return runs
    # It allocates its results, so it takes blocks, whose memory is used again.
    blocks = weight.split(_ONEDNN_BLOCK)
    values = {size: torch.randn(size, batch) for size in {len(block) for block in blocks}}
    turned = {size: value.T.contiguous() for size, value in values.items()}

    def by_onednn() -> None:
        for block in blocks:
            onednn_linear(block, x)
            onednn_linear(turned[len(block)], block.T)
            onednn_linear(values[len(block)], x.T)

    return {**runs, "oneDNN": by_onednn, "NumPy": by(np.matmul, *(t.numpy() for t in tensors))}


def check_agreement(
    name: str, actual: list[Tensor], expected: list[Tensor], dtype: torch.dtype = DTYPE
) -> None:
    """Refuse to time results that differ by more than rounding explains."""
    tolerance = 5e-2 if dtype.itemsize == 2 else 1e-3
    for ours, theirs in zip(actual, expected, strict=True):
        error = ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()
        if not error <= tolerance:
            raise AssertionError(f"{name} disagrees, by a relative {error:.2g}.")

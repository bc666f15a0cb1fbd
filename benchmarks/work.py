"""The inputs and the steps that several benchmarks time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import DEVICE, ON_GPU, Run, autocast
from largemargin import Margin, MarginHead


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


def step(loss_of: Callable[[], Tensor], *leaves: Tensor) -> Callable[[], list[Tensor]]:
    """Return forward and backward as one call, which gives the loss and the leaves' gradients."""

    def run() -> list[Tensor]:
        with autocast():
            loss = loss_of()
        loss.backward()
        results = [loss.detach(), *(leaf.grad for leaf in leaves)]
        for leaf in leaves:
            leaf.grad = None
        return results

    return run


def floors(shape: Shape) -> dict[str, Run]:
    """The three products, and a read of the weight with a write of its gradient.

    Their outputs exist beforehand, so that neither pays for fresh memory as a real step must.
    """
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    # A GPU's products are slower on unaligned sizes, which a good head pads.
    classes = -(-shape.classes // 8) * 8 if ON_GPU else shape.classes
    x, weight, logits = (
        torch.randn(size, device=DEVICE, dtype=dtype)
        for size in [(shape.batch, shape.width), (classes, shape.width), (shape.batch, classes)]
    )
    grad_x, grad_weight = torch.zeros_like(x), torch.zeros_like(weight)
    source, target = weight.float(), grad_weight.float()

    def products() -> None:
        torch.mm(x, weight.T, out=logits)
        torch.mm(logits, weight, out=grad_x)
        torch.mm(logits.T, x, out=grad_weight)

    return {"products": products, "copy": lambda: target.copy_(source)}


def check_agreement(name: str, actual: list[Tensor], expected: list[Tensor]) -> None:
    """Refuse to time results that differ by more than rounding explains."""
    tolerance = 5e-2 if ON_GPU else 1e-3
    for ours, theirs in zip(actual, expected, strict=True):
        error = ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()
        if not error <= tolerance:
            raise AssertionError(f"{name} disagrees, by a relative {error:.2g}.")

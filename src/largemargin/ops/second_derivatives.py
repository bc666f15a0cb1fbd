"""What a hand-written backward pass falls back on under ``create_graph=True``."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def grads_by_autograd(
    formula: Callable[..., Sequence[Tensor]], inputs: list[Tensor], grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """Return the inputs' gradients in a form that can be differentiated again."""
    # A view of its own, or one input's gradient would include what it gets through the other.
    inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
    used = [pair for pair in zip(formula(*inputs), grads, strict=True) if pair[1] is not None]
    used = [(output, grad) for output, grad in used if output.requires_grad]
    if not used:
        return (None,) * len(inputs)
    outputs, upstream = zip(*used, strict=True)
    return torch.autograd.grad(outputs, inputs, upstream, create_graph=True, allow_unused=True)

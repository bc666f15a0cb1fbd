"""Matrix products, by the fastest route that PyTorch offers on the device.

PyTorch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which
PyTorch also carries, uses it everywhere. Where a processor has no instruction for bfloat16, both
are slower at it than at float32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from largemargin._torch import is_traced, onednn_linear

_CPU = torch.cpu.get_capabilities()
# Only AMD has SSE4a.
_ONEDNN_IS_FASTER = bool(_CPU.get("sse4a") and _CPU.get("avx512_f"))
_LACKS_BFLOAT16 = _CPU.get("architecture") == "x86_64" and not _CPU.get("avx512_bf16")
_MOST_WIDENED = 2**23  # Numbers. A block is within it, and a large head's whole weight is not.
# Below these, another route costs more than it saves.
_MIN_MULTIPLICATIONS = 2**22
_FEW_ROWS = 64
_FEWEST_SUMMED = 1024
_TRANSPOSED_PIECES = 4


def product(
    left: Tensor, right: Tensor, out: Tensor | None = None, factor: Tensor | None = None
) -> Tensor:
    """Return ``left @ right * factor``, outside autograd. ``out`` may have another dtype."""
    if _suits_widening(left, right):
        result = product(left.float(), right.float()).bfloat16()
    elif not _suits_onednn(left, right):
        fits = out is not None and out.dtype == left.dtype
        result = torch.mm(left, right, out=out if fits else None)
    elif left.is_contiguous() or not left.T.is_contiguous():
        result = onednn_linear(left, right.T)
    else:
        result = _product_of_transposed(left.T, right)
    if factor is not None:
        return torch.mul(result, factor, out=result if out is None else out)
    return result if out is None or out is result else out.copy_(result)


def partial_products(left: Tensor, right: Tensor) -> Tensor:
    """Return matrices whose sum is ``left.T @ right``, for operands with many rows.

    On a CPU each thread takes the rows that it has just written, and still has in its cache.
    """
    threads = torch.get_num_threads() if left.is_cpu else 1
    is_short = len(left) < _FEWEST_SUMMED * threads
    if threads == 1 or len(left) % threads or is_short or _suits_widening(left.T, right):
        return product(left.T, right).unsqueeze(0)
    return torch.bmm(left.unflatten(0, (threads, -1)).mT, right.unflatten(0, (threads, -1)))


def linear(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right.T`` for (M, K) and (N, K). Differentiable."""
    if is_traced():
        return F.linear(left, right)
    if _suits_onednn(left, right.T) or _suits_widening(left, right.T):
        return _Linear.apply(left, right)
    if _is_large_on_cpu(left, right.T) and 1 < len(left) <= min(_FEW_ROWS, left.shape[1] // 8):
        # MKL is up to twice as fast with the long operand first, which pays for the transpose.
        return F.linear(right, left).T.contiguous()
    return F.linear(left, right)


def _product_of_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left.T @ right``. oneDNN wants its left operand by rows."""
    count, width = left.shape
    pieces = _TRANSPOSED_PIECES if count % _TRANSPOSED_PIECES == 0 and count >= 2048 else 1
    # A shuffle of channels is PyTorch's one vectorised transpose. A thread takes a piece.
    channels = left.view(pieces, 1, 1, -1).permute(0, 3, 1, 2)
    turned = F.channel_shuffle(channels, count // pieces).reshape(pieces, width, -1)
    first, *rest = map(onednn_linear, turned, right.T.chunk(pieces, 1))
    for part in rest:
        first += part
    return first


def _is_large_on_cpu(left: Tensor, right: Tensor) -> bool:
    return (
        left.numel() * right.shape[1] >= _MIN_MULTIPLICATIONS
        and left.is_cpu
        and left.dtype == torch.float32
    )


def _suits_widening(left: Tensor, right: Tensor) -> bool:
    """Whether to multiply bfloat16 as float32, in which the libraries sum it anyway."""
    if not (_LACKS_BFLOAT16 and left.dtype == torch.bfloat16 and left.is_cpu):
        return False
    (height, depth), width = left.shape, right.shape[1]
    sizes = height * depth, depth * width, height * width
    return height * depth * width >= _MIN_MULTIPLICATIONS and max(sizes) <= _MOST_WIDENED


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        _ONEDNN_IS_FASTER
        and _is_large_on_cpu(left, right)
        # With other strides oneDNN falls back on a loop that is a hundred times slower.
        and (right.is_contiguous() or right.T.is_contiguous())
        and bool(torch.backends.mkldnn.enabled)
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.save_for_forward(left, right)
        return product(left, right.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (left, right), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(grad, right.T) if needs[0] else None,
            linear(grad.T, left.T) if needs[1] else None,
        )

    @staticmethod
    def jvp(ctx: Any, of_left: Tensor, of_right: Tensor) -> Tensor:
        left, right = ctx.saved_tensors
        return linear(of_left, right) + linear(left, of_right)

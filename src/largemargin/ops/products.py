"""Matrix products and large buffers, by the fastest route that PyTorch offers on the device.

PyTorch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. It sends
convolutions to oneDNN, which uses it everywhere, and a 1 x 1 convolution is a product.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_WIDE_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
# Below these, setting up a convolution costs more than it saves.
_MIN_MULTIPLICATIONS = 2**24
_MIN_SIDE = 32
# On one thread PyTorch takes an unstrided 1 x 1 convolution away from oneDNN. Our images are
# one pixel wide, so this stride skips nothing.
_STRIDE = (1, 2)
_HUGE_PAGE_BYTES = 2**22


def linear(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right.T`` for (M, K) and (N, K). Differentiable."""
    if not _suits_onednn(left, right.shape[0]):
        return F.linear(left, right)
    image = F.conv2d(_as_image(left), right[:, :, None, None], stride=_STRIDE)
    return image.permute(0, 2, 3, 1).reshape(left.shape[0], right.shape[0])


def sum_of_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left.T @ right`` for (K, M) and (K, N)."""
    if not _suits_onednn(left, right.shape[1]):
        return left.T @ right
    shape = (left.shape[1], right.shape[1])
    filters = torch.nn.grad.conv2d_weight(
        _as_image(right), (*shape, 1, 1), _as_image(left), stride=_STRIDE
    )
    return filters.reshape(shape)


def large_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised tensor that is quick to touch for the first time."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < 8 * _HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks Linux for huge pages and PyTorch does not, which costs a fault every 4 KiB.
    memory = np.empty(size + 64, dtype=np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][:size]
    return torch.frombuffer(aligned, dtype=dtype).view(shape).detach()


def _suits_onednn(left: Tensor, other_side: int) -> bool:
    return (
        not torch.compiler.is_compiling()
        and _HAS_WIDE_ONEDNN
        and left.numel() * other_side >= _MIN_MULTIPLICATIONS
        and min(*left.shape, other_side) >= _MIN_SIDE
        and left.is_cpu
        and left.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
    )


def _as_image(matrix: Tensor) -> Tensor:
    """View (pixels, channels) as one channels-last image."""
    return matrix.contiguous().view(1, matrix.shape[0], 1, matrix.shape[1]).permute(0, 3, 1, 2)

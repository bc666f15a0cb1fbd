"""Matrix products, by the fastest route that PyTorch offers on the device.

PyTorch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. It sends
convolutions to oneDNN, which uses it everywhere, and a 1 x 1 convolution is a product.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from largemargin._checks import is_recording

# Older PyTorch does not report these, and keeps to MKL. Only AMD has SSE4a.
_CPU: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
_ONEDNN_IS_FASTER = bool(_CPU.get("sse4a") and _CPU.get("avx512_f"))
# Below these, another route costs more than it saves.
_MIN_MULTIPLICATIONS = 2**23
_MIN_SIDE = 32
_FEW_ROWS = 64


def linear(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right.T`` for (M, K) and (N, K). Differentiable."""
    if _suits_onednn(left, right):
        channels_last = left.contiguous()[None, :, None].permute(0, 3, 1, 2)
        image = F.conv2d(channels_last, right[:, :, None, None])
        return image.permute(0, 2, 3, 1).reshape(left.shape[0], right.shape[0])
    if _is_large_on_cpu(left, right) and 1 < len(left) <= min(_FEW_ROWS, left.shape[1] // 8):
        # MKL is up to twice as fast with the long operand first, which pays for the transpose.
        return F.linear(right, left).T.contiguous()
    return F.linear(left, right)


def write_linear(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """Write ``left @ right.T`` into ``out``, which may have another dtype."""
    if out.dtype != left.dtype or _suits_onednn(left, right):
        return out.copy_(linear(left, right))
    return torch.mm(left, right.T, out=out)


def _is_large_on_cpu(left: Tensor, right: Tensor) -> bool:
    return (
        not is_recording()
        and left.numel() * right.shape[0] >= _MIN_MULTIPLICATIONS
        and left.is_cpu
        and left.dtype == torch.float32
    )


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        _ONEDNN_IS_FASTER
        and _is_large_on_cpu(left, right)
        and min(*left.shape, right.shape[0]) >= _MIN_SIDE
        # On one thread PyTorch keeps a 1 x 1 convolution from oneDNN.
        and torch.get_num_threads() > 1
        and bool(torch.backends.mkldnn.enabled)
    )

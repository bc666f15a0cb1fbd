"""The Caffe layers that PyTorch has no equal of. Each registers its blobs in Caffe's order."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from largemargin import LSoftmax, MarginHead, softmax

_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "PROD": torch.mul,
    "MAX": torch.maximum,
}


def _along(values: Tensor, x: Tensor, axis: int = 1) -> Tensor:
    """Shape ``values`` so that their axes line up with those of ``x`` from ``axis`` on."""
    return values.view(*values.shape, *[1] * (x.ndim - axis - values.ndim))


def _normalise_batch(
    x: Tensor, like: Tensor, eps: float, slope: Tensor | None = None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``x`` normalised by its own statistics, its mean and its unbiased variance."""
    # With momentum 1, the fused kernel leaves the batch's statistics in these two.
    mean, variance = torch.zeros_like(like), torch.ones_like(like)
    return functional.batch_norm(x, mean, variance, slope, bias, True, 1.0, eps), mean, variance


class BN(nn.Module):
    """The L-Softmax fork's batch normalisation, which averages ``1 / std``, not the variance."""

    running_mean: Tensor
    running_inverse_std: Tensor

    def __init__(self, channels: int, momentum: float, eps: float, frozen: bool) -> None:
        super().__init__()
        self.momentum, self.eps, self.frozen = momentum, eps, frozen
        self.weight = nn.Parameter(torch.ones(1, channels), requires_grad=not frozen)
        self.bias = nn.Parameter(torch.zeros(1, channels), requires_grad=not frozen)
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_inverse_std", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        slope, bias = self.weight[0], self.bias[0]
        if self.frozen or not self.training:
            centred = x - _along(self.running_mean, x)
            return _along(bias, x).addcmul(centred, _along(slope * self.running_inverse_std, x))
        y, mean, variance = _normalise_batch(x, self.running_mean, self.eps, slope, bias)
        biased = variance * (1 - len(mean) / x.numel())
        self.running_mean.lerp_(mean, 1 - self.momentum)
        self.running_inverse_std.lerp_((biased + self.eps).rsqrt(), 1 - self.momentum)
        return y

    def extra_repr(self) -> str:
        return f"{len(self.running_mean)}, eps={self.eps:g}"


class BatchNorm(nn.Module):
    """Stock Caffe's batch normalisation: no slope or bias, and decaying sums with their weight.

    ``use_global_stats`` forces the stored statistics on or off. ``None`` follows the mode.
    """

    mean_sum: Tensor
    variance_sum: Tensor
    total_weight: Tensor

    def __init__(
        self, channels: int, fraction: float, eps: float, use_global_stats: bool | None
    ) -> None:
        super().__init__()
        self.fraction, self.eps, self.use_global_stats = fraction, eps, use_global_stats
        self.register_buffer("mean_sum", torch.zeros(channels))
        self.register_buffer("variance_sum", torch.zeros(channels))
        self.register_buffer("total_weight", torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training if self.use_global_stats is None else self.use_global_stats:
            share = torch.where(self.total_weight == 0, 0, 1 / self.total_weight)
            mean, variance = self.mean_sum * share, self.variance_sum * share
            return functional.batch_norm(x, mean, variance, eps=self.eps)
        y, mean, variance = _normalise_batch(x, self.mean_sum, self.eps)
        if self.training:
            self.mean_sum.mul_(self.fraction).add_(mean)
            self.variance_sum.mul_(self.fraction).add_(variance)
            self.total_weight.mul_(self.fraction).add_(1)
        return y

    def extra_repr(self) -> str:
        return f"{len(self.mean_sum)}, eps={self.eps:g}"


class Scale(nn.Module):
    """A learned factor, and optionally a bias, for each position along some axes."""

    def __init__(self, shape: tuple[int, ...], axis: int, bias: bool) -> None:
        super().__init__()
        self.axis = axis
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        factor = _along(self.weight, x, self.axis)
        if self.bias is None:
            return x * factor
        return _along(self.bias, x, self.axis).addcmul(x, factor)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, axis={self.axis}, bias={self.bias is not None}"


class Eltwise(nn.Module):
    """The weighted sum, the product or the maximum of blobs of one shape."""

    def __init__(self, operation: str, coefficients: tuple[float, ...]) -> None:
        super().__init__()
        self.operation, self.coefficients = operation, coefficients

    def forward(self, *blobs: Tensor) -> Tensor:
        if self.coefficients:
            blobs = tuple(c * blob for c, blob in zip(self.coefficients, blobs, strict=True))
        return reduce(_OPERATIONS[self.operation], blobs)

    def extra_repr(self) -> str:
        return ", ".join((self.operation, *map(str, self.coefficients)))


class Softmax(nn.Module):
    """The softmax along one axis."""

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x, self.axis)


class SoftmaxHead(MarginHead):
    """An ``InnerProduct`` under a softmax: a head without a margin, and perhaps with a bias.

    The bias acts as the weight of one more feature that is always 1, so the fused loss applies.
    """

    def __init__(self, linear: nn.Linear, ignore_index: int) -> None:
        plain = LSoftmax(1, anneal=0)
        super().__init__(linear.in_features, linear.out_features, plain, ignore_index=ignore_index)
        self.weight = linear.weight  # type: ignore[assignment]
        self.register_parameter("bias", linear.bias)

    def forward(self, features: Tensor, labels: Tensor | None = None, **options: Any) -> Tensor:
        if labels is not None:  # Without them, the features pass through logits().
            features = self._extended(features)
        return super().forward(features, labels, **options)

    def logits(self, features: Tensor, labels: Tensor | None = None) -> Tensor:
        return super().logits(self._extended(features), labels)

    def predict(self, features: Tensor, k: int = 1) -> Any:
        return super().predict(self._extended(features), k)

    def _extended(self, features: Tensor) -> Tensor:
        return features if self.bias is None else functional.pad(features, (0, 1), value=1.0)

    def _whole_weight(self) -> Tensor:
        weight, bias = super()._whole_weight(), self.bias
        return torch.column_stack((weight, bias)) if isinstance(bias, Tensor) else weight

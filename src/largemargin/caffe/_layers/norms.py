"""Layers that normalise. Each registers its blobs in Caffe's order."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from largemargin.caffe._fillers import Filler
from largemargin.caffe._layers.site import Built, Site, along, canonical_axis

_NORM_EPS = 1e-6


def bn(site: Site) -> Built:
    options = site.options
    module = BN(site.channels(), options.momentum, options.eps, options.frozen)
    fillers = [Filler.of(options, "slope_filler"), Filler.of(options, "bias_filler")]
    return Built(module, site.shape, fillers)


def batch_norm(site: Site) -> Built:
    options = site.options
    module = BatchNorm(site.channels(), options.moving_average_fraction, options.eps)
    # A setting that is the phase's default anyway leaves train() and eval() in charge.
    if options.HasField("use_global_stats") and options.use_global_stats != (site.phase == "TEST"):
        module.stored_in_training = module.stored_in_eval = options.use_global_stats
    return Built(module, site.shape)


def normalize(site: Site) -> list[Built]:
    kind = site.options.normalize_type
    if kind not in ("L1", "L2"):
        raise ValueError(f"normalize_type must be L1 or L2, got {kind!r}.")
    canonical_axis(1, site.shape)
    lengths = Length(kind, differentiable=site.options.bp_norm)
    return [Built(Normalize(kind), site.shape), Built(lengths, (site.shape[0], 1, *site.shape[2:]))]


def _normalise_batch(
    x: Tensor, like: Tensor, eps: float, slope: Tensor | None = None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``x`` normalised by its own statistics, its mean and its unbiased variance."""
    if x.numel() == len(like):  # One value a channel, which the fused kernel refuses.
        y = x * 0 if bias is None else x * 0 + along(bias, x)
        return y, x.detach().flatten().to(like.dtype), torch.zeros_like(like)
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
            centred = x - along(self.running_mean, x)
            return along(bias, x).addcmul(centred, along(slope * self.running_inverse_std, x))
        y, mean, variance = _normalise_batch(x, self.running_mean, self.eps, slope, bias)
        biased = variance * (1 - len(mean) / x.numel())
        self.running_mean.lerp_(mean, 1 - self.momentum)
        self.running_inverse_std.lerp_((biased + self.eps).rsqrt(), 1 - self.momentum)
        return y

    def extra_repr(self) -> str:
        return f"{len(self.running_mean)}, eps={self.eps:g}"


class BatchNorm(nn.Module):
    """Stock Caffe's batch normalisation: no slope or bias, and decaying sums with their weight."""

    mean_sum: Tensor
    variance_sum: Tensor
    total_weight: Tensor

    def __init__(self, channels: int, fraction: float, eps: float) -> None:
        super().__init__()
        self.fraction, self.eps = fraction, eps
        self.stored_in_training, self.stored_in_eval = False, True  # Or else the batch's own.
        self.register_buffer("mean_sum", torch.zeros(channels))
        self.register_buffer("variance_sum", torch.zeros(channels))
        self.register_buffer("total_weight", torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        if self.stored_in_training if self.training else self.stored_in_eval:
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


def _length(x: Tensor, kind: str) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))  # Squares overflow float16.
    if kind == "L1":
        return x.abs().sum(1, keepdim=True) + _NORM_EPS
    return (x.square().sum(1, keepdim=True) + _NORM_EPS).sqrt()


class Normalize(nn.Module):
    """Divides by the ``"L1"`` or ``"L2"`` length over the channels."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, x: Tensor) -> Tensor:
        return x / _length(x, self.kind)

    def extra_repr(self) -> str:
        return self.kind


class Length(nn.Module):
    """The second top of ``Normalize``: what it divides by."""

    def __init__(self, kind: str, differentiable: bool) -> None:
        super().__init__()
        self.kind, self.differentiable = kind, differentiable

    def forward(self, x: Tensor) -> Tensor:
        return _length(x if self.differentiable else x.detach(), self.kind)

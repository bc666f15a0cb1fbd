"""Caffe's ways to draw a layer's first weights."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from largemargin.caffe._protobuf import Message, choice

_TYPES = (
    *("constant", "uniform", "gaussian", "xavier", "msra"),
    *("positive_unitball", "gaussian_unitball"),
)


@dataclass(frozen=True)
class Filler:
    """A filler's settings, apart from their message, which cannot be pickled with a module."""

    type: str = "constant"
    value: float = 0.0
    min: float = 0.0
    max: float = 1.0
    mean: float = 0.0
    std: float = 1.0
    variance_norm: str = "FAN_IN"

    @classmethod
    def of(cls, options: Message, name: str, otherwise: float = 0.0) -> Self:
        """Return a layer's filler ``name``, or the constant ``otherwise`` if it is not given."""
        if not options.HasField(name):
            return cls(value=otherwise)
        message = getattr(options, name)
        if message.type not in _TYPES:
            raise ValueError(
                f"{name} {message.type!r} is not supported. These are: {', '.join(_TYPES)}."
            )
        if message.std < 0 or message.min > message.max:
            raise ValueError(f"{name} needs std >= 0 and min <= max.")
        numbers = (message.value, message.min, message.max, message.mean, message.std)
        return cls(message.type, *numbers, choice(message, "variance_norm"))

    @torch.no_grad()
    def fill(self, blob: Tensor) -> None:
        """Overwrite ``blob``, which has the shape that Caffe gives it."""
        rows, columns = (*blob.shape, 1, 1)[:2]
        fan_in, fan_out = blob.numel() / rows, blob.numel() / columns
        fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
        fan = fans[self.variance_norm]
        match self.type:
            case "constant":
                blob.fill_(self.value)
            case "uniform":
                blob.uniform_(self.min, self.max)
            case "gaussian":
                blob.normal_(self.mean, self.std)
            case "xavier":
                blob.uniform_(-((3 / fan) ** 0.5), (3 / fan) ** 0.5)
            case "msra":
                blob.normal_(0, (2 / fan) ** 0.5)
            case "positive_unitball":
                by_row = blob.uniform_().view(rows, -1)
                by_row /= by_row.sum(1, keepdim=True)
            case "gaussian_unitball":
                by_row = blob.normal_().view(rows, -1)
                by_row /= by_row.norm(dim=1, keepdim=True)


class _FilledAtFirstCall(nn.modules.lazy.LazyModuleMixin):
    """A layer whose input's size no file states, so its fillers wait for the first batch."""

    fillers: list[Filler]

    def initialize_parameters(self, x: Tensor) -> None:
        waiting = self.has_uninitialized_params()  # type: ignore[misc]
        super().initialize_parameters(x)  # type: ignore[misc]
        if waiting:
            for blob, filler in zip(self.parameters(), self.fillers, strict=False):  # type: ignore[attr-defined]
                filler.fill(blob)


class LazyConvolution(_FilledAtFirstCall, nn.LazyConv2d):  # type: ignore[misc]
    """Becomes an ``nn.Conv2d`` at its first call."""


class LazyInnerProduct(_FilledAtFirstCall, nn.LazyLinear):
    """Becomes an ``nn.Linear`` at its first call."""

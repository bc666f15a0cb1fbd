"""The layers that a classifier is made of: inner products, and their margins."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from largemargin import InverseDecay, LSoftmax, Margin, MarginHead, SphereFace, Target
from largemargin.caffe._fillers import Filler, LazyInnerProduct
from largemargin.caffe._layers.site import Built, Site, positive, required, weight_fillers

MARGINS = {"LargeMarginInnerProduct": LSoftmax, "MarginInnerProduct": SphereFace}


def inner_product(site: Site) -> Built:
    options, inputs = site.options, site.width()
    settings = (positive(options, "num_output"), options.bias_term)
    module: nn.Module
    if options.normalize:
        module = UnitRows(required(inputs), *settings)
    else:
        module = nn.Linear(inputs, *settings) if inputs else LazyInnerProduct(*settings)
    return Built(module, (*site.shape[:-1], options.num_output), weight_fillers(options))


def inner_product_with(site: Site, weight: nn.Parameter, normalised: bool) -> Built:
    """Build an ``InnerProduct`` whose weight is another layer's, given as its second bottom."""
    if site.options.bias_term:
        raise ValueError("with a second bottom, bias_term must be false.")
    if weight.ndim != 2 or site.shape[-1] not in (None, weight.shape[1]):
        raise ValueError(
            f"its second bottom must have shape (C, {site.shape[-1]}), got {tuple(weight.shape)}."
        )
    module = (UnitRows if normalised else nn.Linear)(weight.shape[1], len(weight), bias=False)
    module.weight = weight
    return Built(module, (*site.shape[:-1], len(weight)))


def parameter(site: Site) -> Built:
    if min(shape := tuple(site.options.shape.dim), default=0) < 1:
        raise ValueError(f"shape must have sizes of 1 or more, got {shape}.")
    return Built(Parameter(shape), shape, [Filler.of(site.options, "blob_filler")])


def margin(site: Site) -> Built:
    options = site.options
    names = ("base", "gamma", "power", "lambda_min", "iteration")
    schedule = InverseDecay(*(positive(options, name, least=0) for name in names))
    head = MarginHead(
        required(site.width()),
        positive(options, "num_output", least=2),
        MARGINS[site.layer.type](options.type + 1, anneal=schedule),
        ignore_index=site.ignore_label,
    )
    shape = (*site.shape[:-1], options.num_output)
    return Built(head, shape, [Filler.of(options, "weight_filler")])


def label_specific_add(site: Site) -> Built:
    options = site.options
    if len(site.shape) != 2:
        raise ValueError(f"its first bottom must be (N, C), got {len(site.shape)} axes.")
    rule = LabelSpecificAdd(options.bias)
    if options.HasField("bias_base"):
        schedule = (options.bias_gamma, options.bias_power, options.bias_min, options.bias_max)
        rule = LabelSpecificAdd(options.bias_base, (*schedule, options.iteration))
    return Built(AddToLabel(rule), site.shape)


class UnitRows(nn.Linear):
    """An ``InnerProduct`` whose weight's rows count as if they had length 1."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, functional.normalize(self.weight), self.bias)


class Parameter(nn.Module):
    """A learned blob."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))

    def forward(self) -> Tensor:
        return self.weight


@dataclass(frozen=True, repr=False)
class LabelSpecificAdd(Margin):
    """AM-Softmax's layer: in training, add ``bias`` to the label's cosine if that stays above 0.

    With a ``schedule`` of ``(gamma, power, least, most, start)``, the batch that follows ``t``
    others has ``bias + (1 + gamma * (start + t)) ** power - 1``, kept from ``least`` to ``most``.
    """

    bias: float
    schedule: tuple[float, float, float, float, int] | None = None

    def apply(self, target: Target) -> Tensor:
        return self.shifted(target.cos, target.state) if target.training else target.cos

    def initial_state(self) -> Tensor | None:
        return self.schedule and torch.zeros(1)

    def next_state(self, state: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        return state + 1

    def shifted(self, values: Tensor, batches: Tensor | None) -> Tensor:
        """Return the labels' values with the bias. ``batches`` counts this one too."""
        bias: Tensor | float = self.bias
        if self.schedule and batches is not None:
            gamma, power, least, most, start = self.schedule
            bias = ((1 + gamma * (start + batches - 1)) ** power - 1 + bias).clamp(least, most)
        return torch.where(values > -bias, values + bias, values)


class AddToLabel(nn.Module):
    """``LabelSpecificAdd`` on whole logits, for a net in which no head can stand for it."""

    batches: Tensor

    def __init__(self, rule: LabelSpecificAdd) -> None:
        super().__init__()
        self.rule = rule
        self.register_buffer("batches", torch.zeros(1, dtype=torch.int64))

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        if labels is None or not self.training:
            return x
        self.batches += 1
        own = labels.reshape(-1, 1) == torch.arange(x.shape[1], device=x.device)
        return torch.where(own, self.rule.shifted(x, self.batches), x)


def softmax_head(linear: nn.Linear, ignore_index: int) -> MarginHead:
    """An ``InnerProduct`` under a softmax: a head without a margin, on the layer's parameters."""
    plain = LSoftmax(1, anneal=0)
    head = MarginHead(linear.in_features, linear.out_features, plain, ignore_index=ignore_index)
    head.weight, head.bias = linear.weight, linear.bias  # type: ignore[assignment]
    return head

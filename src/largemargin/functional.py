"""Stateless forms of `MarginHead`, and the softmax layer along any axis."""

import torch
from torch import Tensor

from largemargin import _checks
from largemargin._core import call
from largemargin._core.batch import Mix, all_labels_count, read_labels
from largemargin._core.options import Options, checked_options, class_sizes
from largemargin._core.rows import State
from largemargin._core.score import Learnt
from largemargin.margins import LSoftmax, Margin, SphereFace2
from largemargin.ops.precision import without_autocast
from largemargin.ops.softmax.op import probabilities, surprise
from largemargin.rules import Curricular, Rule

__all__ = ["margin_cross_entropy", "margin_logits", "softmax", "softmax_cross_entropy"]

_DEFAULT_MARGIN = LSoftmax()


def margin_cross_entropy(
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    margin: Margin = _DEFAULT_MARGIN,
    *,
    mix: Mix | None = None,
    sample_weight: Tensor | None = None,
    step: int | Tensor | None = None,
    state: Tensor | None = None,
    training: bool = True,
    bias: Tensor | None = None,
    margin_bias: Tensor | None = None,
    rivals: Rule | None = None,
    rivals_state: Tensor | None = None,
    class_offset: Tensor | None = None,
    sub_centers: int = 1,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str = "auto",
    memory_budget: int | None = None,
) -> Tensor:
    """Return ``F.cross_entropy(margin_logits(...), labels)`` within the memory budget.

    Arguments that are not listed here are those of `MarginHead` and its ``forward``.

    Args:
        features: ``(..., D)``.
        weight: ``(C * sub_centers, D)``.
        labels: ``(...)``, integers.
        step: Finished training steps, 0 on the first. `InverseDecay` and warm-ups need it. Pass
            a tensor under ``torch.compile``.
        state: The running statistics of a margin that has them, before this batch; they are
            not changed. Begin with ``margin.initial_state()`` and move on by ``next_state``.
        training: False gives a head's behaviour in eval mode.
        bias: ``(C,)``.
        margin_bias: ``(1,)``, which `SphereFace2` needs.
        rivals_state: `Curricular`'s ``t`` before this batch; it is not changed.
    """
    options = checked_options(
        margin,
        _count_classes(weight, sub_centers),
        rivals=rivals,
        has_bias=bias is not None,
        sub_centers=sub_centers,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        backend=backend,
        memory_budget=memory_budget,
    )
    learnt = _learnt(options, weight, bias, margin_bias)
    given = _state(options, weight.device, step, state, training, rivals_state)
    given = given._replace(class_weight=class_weight, class_offset=class_offset)
    return call.loss(features, learnt, labels, mix, sample_weight, options, given).value


def margin_logits(
    features: Tensor,
    weight: Tensor,
    labels: Tensor | None = None,
    margin: Margin = _DEFAULT_MARGIN,
    *,
    step: int | Tensor | None = None,
    state: Tensor | None = None,
    training: bool = True,
    bias: Tensor | None = None,
    margin_bias: Tensor | None = None,
    rivals: Rule | None = None,
    rivals_state: Tensor | None = None,
    class_offset: Tensor | None = None,
    sub_centers: int = 1,
    ignore_index: int = -100,
) -> Tensor:
    """Return the logits ``(..., C)``, with the margin on each label's if there are labels.

    The arguments are those of `margin_cross_entropy`.
    """
    options = checked_options(
        margin,
        _count_classes(weight, sub_centers),
        rivals=rivals,
        has_bias=bias is not None,
        sub_centers=sub_centers,
        ignore_index=ignore_index,
    )
    learnt = _learnt(options, weight, bias, margin_bias)
    if labels is None:
        return call.unlabelled_logits(features, learnt, options)
    given = _state(options, weight.device, step, state, training, rivals_state)
    given = given._replace(class_offset=class_offset)
    return call.labelled_logits(features, learnt, labels, options, given).value


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Return ``exp(x) / exp(x).sum(dim)``, safe for large and ``-inf`` inputs.

    Unlike ``torch.softmax``, a slice that is all ``-inf`` gives zeros, with a zero gradient.

    Example:
        >>> softmax(torch.tensor([[1000.0, 1000.0], [-torch.inf, -torch.inf]]), dim=1)
        tensor([[0.5000, 0.5000],
                [0.0000, 0.0000]])
    """
    dim = _check_axis("x", x, dim)
    return probabilities(x, dim) if x.numel() else x.softmax(dim)


def softmax_cross_entropy(
    logits: Tensor, labels: Tensor, dim: int = 1, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Return ``-log(softmax(logits, dim))`` at the labels, in float32 or better.

    Args:
        logits: Any shape, with the classes along ``dim``.
        labels: Integers, shaped like ``logits`` without ``dim``.
        dim: The class axis.
        ignore_index: The label of positions that do not count.
        reduction: ``"mean"`` over the counted positions (0 if there are none), ``"sum"`` or
            ``"none"``. Caffe's FULL and BATCH_SIZE are the sum over ``labels.numel()`` and
            over ``math.prod(logits.shape[:dim])``.
    """
    dim = _check_axis("logits", logits, dim)
    _checks.check_reduction(reduction)
    if logits.shape[dim] == 0:
        raise ValueError(f"logits must have a class along dim {dim}, got {tuple(logits.shape)}.")
    shape = (*logits.shape[:dim], *logits.shape[dim + 1 :])
    _checks.check_labels("labels", labels, shape, "logits", logits)
    labels, classes = labels.long(), logits.shape[dim]
    all_count = all_labels_count(labels, classes, ignore_index)
    counted, safe = (None, labels) if all_count else read_labels(labels, classes, ignore_index)
    with without_autocast(logits):
        losses = surprise(logits, safe, dim)
        if counted is not None:
            losses = torch.where(counted, losses, 0)
        if reduction == "none":
            return losses
        count = labels.numel() if counted is None else counted.sum().clamp_min(1)
        return losses.sum() if reduction == "sum" else losses.sum() / count


def _check_axis(name: str, x: Tensor, dim: int) -> int:
    _checks.check_floating(name, x)
    if not -x.ndim <= _checks.check_integer("dim", dim) < x.ndim:
        raise ValueError(f"dim must be an axis of {name}, of shape {tuple(x.shape)}, got {dim}.")
    return dim % x.ndim


def _count_classes(weight: Tensor, sub_centers: int) -> int:
    _checks.check_floating("weight", weight)
    _checks.check_integer("sub_centers", sub_centers, minimum=1)
    if weight.ndim != 2 or weight.shape[0] % sub_centers or weight.shape[0] < 2 * sub_centers:
        raise ValueError(
            f"weight must have shape (C * {sub_centers}, D) for C >= 2 classes, "
            f"got {tuple(weight.shape)}."
        )
    return weight.shape[0] // sub_centers


def _learnt(
    options: Options, weight: Tensor, bias: Tensor | None, margin_bias: Tensor | None
) -> Learnt:
    if bias is not None:
        _checks.check_class_values("bias", bias, options.num_classes)
        _checks.check_device("bias", bias, weight.device)
    if isinstance(options.margin, SphereFace2) != (margin_bias is not None):
        raise ValueError("margin_bias must be given with SphereFace2, and only then.")
    return Learnt(weight, bias, None, None if margin_bias is None else margin_bias.view(1))


def _state(
    options: Options,
    device: torch.device,
    step: int | Tensor | None,
    state: Tensor | None,
    training: bool,
    rivals_state: Tensor | None,
) -> State:
    margin = options.margin
    if step is None and training and margin.needs_step:
        raise ValueError(f"step is required, because {margin} follows a schedule.")
    if step is not None and not isinstance(step, Tensor):
        step = torch.full((), _checks.check_integer("step", step, minimum=0), device=device)
    if state is None and margin.initial_state() is not None:
        raise ValueError(f"state is required by {margin}. Begin with margin.initial_state().")
    if rivals_state is None and isinstance(options.rivals, Curricular):
        raise ValueError("rivals_state is required by Curricular. Begin with torch.zeros(()).")
    sizes = {name: size.to(device) for name, size in class_sizes(options).items()}
    return State(training, step if training else None, state, None, sizes, None, rivals_state)

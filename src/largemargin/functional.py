"""Stateless forms of `MarginHead`, for code that keeps its own weight and step count."""

import torch
from torch import Tensor

from largemargin._batch import Mix
from largemargin._checks import check_floating, check_integer
from largemargin._forward import fused_loss, labelled_logits, unlabelled_logits
from largemargin._options import Options, Progress, checked_class_sizes
from largemargin._softmax import softmax, softmax_cross_entropy
from largemargin.margins import LSoftmax, Margin

__all__ = ["margin_cross_entropy", "margin_logits", "softmax", "softmax_cross_entropy"]

_DEFAULT_MARGIN = LSoftmax()


def margin_cross_entropy(
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    margin: Margin = _DEFAULT_MARGIN,
    *,
    mix: Mix | None = None,
    step: int | Tensor | None = None,
    state: Tensor | None = None,
    training: bool = True,
    sub_centers: int = 1,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str = "auto",
    memory_budget: int | None = None,
) -> Tensor:
    """Return ``F.cross_entropy(margin_logits(...), labels)`` without building the logits.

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
    """
    options = Options(
        margin,
        _count_classes(weight, sub_centers),
        sub_centers,
        class_weight,
        ignore_index,
        reduction,
        label_smoothing,
        backend,
        memory_budget,
    )
    options.check()
    progress = _progress(options, weight.device, step, state, training)
    return fused_loss(features, weight, labels, mix, options, progress).value


def margin_logits(
    features: Tensor,
    weight: Tensor,
    labels: Tensor | None = None,
    margin: Margin = _DEFAULT_MARGIN,
    *,
    step: int | Tensor | None = None,
    state: Tensor | None = None,
    training: bool = True,
    sub_centers: int = 1,
    ignore_index: int = -100,
) -> Tensor:
    """Return the logits ``(..., C)``, with the margin on each label's if there are labels.

    The arguments are those of `margin_cross_entropy`.
    """
    options = Options(margin, _count_classes(weight, sub_centers), sub_centers, None, ignore_index)
    options.check()
    if labels is None:
        return unlabelled_logits(features, weight, options)
    progress = _progress(options, weight.device, step, state, training)
    return labelled_logits(features, weight, labels, options, progress).value


def _count_classes(weight: Tensor, sub_centers: int) -> int:
    check_floating("weight", weight)
    check_integer("sub_centers", sub_centers, minimum=1)
    if weight.ndim != 2 or weight.shape[0] % sub_centers or weight.shape[0] < 2 * sub_centers:
        raise ValueError(
            f"weight must have shape (C * {sub_centers}, D) for C >= 2 classes, "
            f"got {tuple(weight.shape)}."
        )
    return weight.shape[0] // sub_centers


def _progress(
    options: Options,
    device: torch.device,
    step: int | Tensor | None,
    state: Tensor | None,
    training: bool,
) -> Progress:
    margin = options.margin
    if step is None and training and margin._needs_step():
        raise ValueError(f"step is required, because {margin} follows a schedule.")
    if step is not None and not isinstance(step, Tensor):
        step = torch.full((), check_integer("step", step, minimum=0), device=device)
    if state is None and margin.initial_state() is not None:
        raise ValueError(f"state is required by {margin}. Begin with margin.initial_state().")
    sizes = checked_class_sizes(margin, options.num_classes)
    return Progress(training, step, state, {name: size.to(device) for name, size in sizes.items()})

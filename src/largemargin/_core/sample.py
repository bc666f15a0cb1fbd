"""Scoring a sample of the classes: those in the batch, and random others."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from largemargin._core import recording
from largemargin.ops.rivals.contract import Problem, Spec, masked_labels, rows_of
from largemargin.ops.sampled_rows import sampled_rows


def sample_size(num_classes: int, num_labels: int, rate: float) -> int:
    """How many classes to score. It has room for any batch, so no shape waits on the labels."""
    return min(max(math.ceil(num_classes * rate), num_labels + 1), num_classes)


def sample_problem(problem: Problem, spec: Spec, rate: float, sparse: bool) -> Problem:
    """Return the same problem on a sample of its classes. Ignored labels become -1."""
    weight, labels = problem.weight, problem.labels
    num_classes = weight.shape[0] // spec.sub_centers
    size = sample_size(num_classes, labels.numel(), rate)

    def draw(inputs: recording.Tensors) -> recording.Results:
        masked = masked_labels(problem._replace(labels=inputs["labels"]), spec).contiguous()
        if size < num_classes:
            classes = sample_classes(masked.flatten(), num_classes, size)
        else:
            classes = torch.arange(num_classes, device=masked.device)
        places = torch.where(masked < 0, -1, torch.searchsorted(classes, masked))
        return {"classes": classes, "places": places}, []

    if size == num_classes and not sparse:
        return problem._replace(labels=masked_labels(problem, spec))
    if recording.applies_to(labels):
        key = (sample_classes, num_classes, size, spec.ignore_index)
        drawn, _ = recording.replay(key, draw, {"labels": labels})
    else:
        drawn, _ = draw({"labels": labels})
    rows = rows_of(drawn["classes"], spec.sub_centers).flatten()
    sample = sampled_rows(weight, rows, sparse, spec.defer)
    class_weight, offsets = (
        None if values is None else values.index_select(0, drawn["classes"])
        for values in (problem.class_weight, problem.offsets)
    )
    return Problem(problem.features, sample, drawn["places"], class_weight, offsets, problem.terms)


def sample_classes(labels: Tensor, num_classes: int, size: int) -> Tensor:
    """Return ``size`` distinct classes in order: every label but -1, and others at random.

    The others are laid on a ring that is turned at random and cut into equal arcs, and one is
    drawn from each arc. So all are equally likely, and the cost does not grow with ``num_classes``.
    """
    device = labels.device
    ordered = F.pad(labels.sort().values, (1, 0), value=-1)
    is_new = ordered[1:] != ordered[:-1]
    present = is_new.sum()
    # The distinct labels, then filler that lies beyond every class.
    distinct = torch.where(is_new, ordered[1:], num_classes + size).sort().values

    others, arcs = num_classes - present, size - present
    slot = torch.arange(size, device=device)
    start, stop = (slot - present) * others // arcs, (slot - present + 1) * others // arcs
    draws = torch.randint(2**62, (size + 1,), device=device)
    rank = (start + draws[1:] % (stop - start) + draws[0]) % others
    labels_below = torch.searchsorted(distinct - slot[: labels.shape[0]], rank, right=True)

    padded = F.pad(distinct, (0, size - labels.shape[0]))
    return torch.where(slot < present, padded, rank + labels_below).sort().values

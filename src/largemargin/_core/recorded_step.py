"""A small head's whole call as one replay. On a GPU its launches would outlast its kernels.

The graph holds the memory that the call works in, so it is for heads where that is little.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from largemargin._core import purity, recording
from largemargin._core.batch import Batch
from largemargin._core.options import Options
from largemargin._core.recorded_call import RecordedCall
from largemargin._core.recording import InPlace, Tensors
from largemargin._core.rows import State
from largemargin._core.score import Learnt
from largemargin._core.tail import Outcome
from largemargin.ops.gpu import default_budget
from largemargin.ops.rivals.contract import Spec
from largemargin.ops.rivals.op import fused_backend

Loss = Callable[[Batch, Learnt, Options, State, Spec], Outcome]
Top = Callable[[Tensor, Learnt, Spec], tuple[Tensor, Tensor]]

# All graphs together may hold a quarter of the default budget, and one an eighth of its own.
_PARTS_FOR_ALL, _PARTS_FOR_ONE = 4, 8
# Beyond the first size, PyTorch's allocator takes memory by the second.
_SMALL_BYTES, _SEGMENT_BYTES = 2**20, 20 * 2**20
# Beyond this, cuBLAS saves more on float32 products than a replay does.
_MOST_FLOAT32_MULTIPLICATIONS = 2**30
_BESIDE_WEIGHT = Learnt._fields[1:]


def loss(
    formula: Loss, batch: Batch, learnt: Learnt, options: Options, state: State, spec: Spec
) -> Outcome:
    """Return the formula's outcome, from a replay if the head is small."""
    weight = _in_place(batch.features, learnt.weight, spec)
    if weight is not None and _suits_replay(learnt.weight, options, spec):
        given = {"features": batch.features, "labels": batch.labels, **batch.by_row}
        given.update(_beside_weight(learnt))
        own = partial(_loss, formula, options, spec, batch.is_soft)
        call = RecordedCall(own, (spec, batch.is_soft), given, state, options, weight)
        if call.can_be_recorded():
            return call.replay()
    return formula(batch, learnt, options, state, spec)


def top(formula: Top, k: int, rows: Tensor, learnt: Learnt, spec: Spec) -> tuple[Tensor, Tensor]:
    """Return the formula's ``k`` classes and their probabilities, likewise."""
    if (weight := _in_place(rows, learnt.weight, spec)) is None:
        return formula(rows, learnt, spec)

    def run(given: Tensors) -> recording.Results:
        own = Learnt(learnt.weight, *map(given.get, _BESIDE_WEIGHT))
        found = formula(given["rows"], own, spec._replace(recorded=True))
        return dict(zip(("classes", "probabilities"), found, strict=True)), []

    found, _ = recording.replay((k, spec), run, {"rows": rows, **_beside_weight(learnt)}, weight)
    return found["classes"], found["probabilities"]


def _in_place(features: Tensor, weight: Tensor, spec: Spec) -> InPlace | None:
    """Return the weight as a graph is to read it, or None if the call is not for a graph."""
    if spec.backend != "auto" or not (
        recording.applies_to(features) and recording.applies_to(weight)
    ):
        return None
    batch, (rows, width) = features.shape[0], weight.shape
    # The weight's staged copy and gradient, the logits, and a few copies of the features.
    size = 6 * rows * width + (spec.dtype.itemsize if spec.keep else 4) * rows * batch
    size += 32 * batch * width
    room = default_budget(weight)
    if _PARTS_FOR_ONE * size > min(spec.budget, room) or fused_backend(weight, spec) != "triton":
        return None
    if spec.dtype == torch.float32 and batch * rows * width > _MOST_FLOAT32_MULTIPLICATIONS:
        return None
    held = size + _SEGMENT_BYTES * (size > _SMALL_BYTES)
    return InPlace(weight, _PARTS_FOR_ALL * held / room)


def _suits_replay(weight: Tensor, options: Options, spec: Spec) -> bool:
    """The gradients are found with the loss, and scaled later: by one number, and in float32."""
    if options.sample_rate != 1 or options.sparse or spec.defer:
        return False
    if torch.are_deterministic_algorithms_enabled():  # Some of those cannot be recorded.
        return False
    if options.rivals is not None and not purity.is_built_in(options.rivals):
        return False
    return not torch.is_grad_enabled() or (options.reduction != "none" and weight.itemsize == 4)


def _beside_weight(learnt: Learnt) -> Tensors:
    return {name: x for name, x in zip(_BESIDE_WEIGHT, learnt[1:], strict=True) if x is not None}


def _loss(
    formula: Loss, options: Options, spec: Spec, is_soft: bool, given: Tensors, state: State
) -> Outcome:
    learnt = Learnt(given.pop("weight"), *(given.pop(name, None) for name in _BESIDE_WEIGHT))
    batch = Batch(given.pop("features"), given.pop("labels"), given, is_soft)
    return formula(batch, learnt, options, state, spec._replace(recorded=True))

"""The rivals op on NVIDIA GPUs: Triton scores tiles of logits, and cuBLAS does backward's products.

Forward casts (and normalises) the weight in one pass, then keeps ``exp(logit)`` while the budget
lasts. Backward's two products take those values as they are, with each row's factor folded into
the features. What was not kept, or does not fit its dtype, is recomputed a run at a time.
"""

import contextlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from largemargin.ops import rivals_kernels as kernels
from largemargin.ops.spec import Layout, Problem, Spec, no_rival

_TILE_CLASSES = 128
_PROGRAMS = 2048  # Several waves on the largest GPUs; it bounds the partial sums too.
_WORKING_SHARE = 4  # A recomputed run gets this fraction of the budget; kept values get the rest.
_FLOAT32_RUN_BYTES = 2**28  # The float32 form of a half-precision weight's gradient, at a time.
# While the rivals' log-sum-exp is in this range, unshifted exponentials and their reciprocal
# factors stay well inside the exponents that bfloat16 and float32 share.
_UNSHIFTED = (-30.0, 50.0)
_HEADROOM = 2.0**14  # Lifts probabilities out of float16's subnormals.


class _RowTerms(NamedTuple):
    """The logits' gradient is ``factor`` times what `gradient_kernel` makes of the rest."""

    shift: Tensor
    rivals_share: Tensor
    sum_share: Tensor
    factor: Tensor


def tile_settings(width: int, sub_centers: int, dtype: torch.dtype) -> dict[str, Any]:
    """Tile sizes within the 99 KiB of shared memory that the smallest Ampere cards have."""
    half = dtype.itemsize == 2
    tf32 = not half and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {
        "WIDTH": width,
        "SUB_CENTERS": sub_centers,
        "BLOCK_B": 128 if half and sub_centers == 1 else 64,
        "BLOCK_C": _TILE_CLASSES,
        "BLOCK_D": min(64 if half else 32, max(16, _next_power_of_2(width))),
        "PRECISION": "tf32" if tf32 else "ieee",
        "num_warps": 8,
        "num_stages": 3,
    }


def saved_layouts(problem: Problem, spec: Spec) -> tuple[Layout, Layout]:
    """The kept exponentials, and the weight as the products read it, unless it is so already."""
    weight, batch = problem.weight, problem.features.shape[0]
    kept: int | torch.SymInt = 0
    if spec.keep and _can_keep(problem, spec):
        room = (spec.budget - spec.budget // _WORKING_SHARE) // spec.dtype.itemsize
        kept = torch.sym_min(batch * _tiles(weight.shape[0]) * _TILE_CLASSES, room)
    ready = weight.dtype == spec.dtype and weight.is_contiguous() and not spec.unit_weight
    return ((kept,), spec.dtype), ((0,) if ready else tuple(weight.shape), spec.dtype)


class _Launcher:
    """The arguments that the two scoring kernels share."""

    def __init__(self, problem: Problem, spec: Spec, saved: tuple[Tensor, Tensor]) -> None:
        kept, staged = saved
        self.batch, width = problem.features.shape
        self.num_classes = len(problem.weight) // spec.sub_centers
        self.weight = staged if staged.numel() else problem.weight
        kept_classes = len(kept) // (self.batch * _TILE_CLASSES) * _TILE_CLASSES
        self.kept = kept[: self.batch * kept_classes].view(self.batch, kept_classes)
        self._tensors = (
            problem.features.to(spec.dtype).contiguous(),
            self.weight,
            problem.labels.contiguous(),
            None if problem.sum_weight is None else problem.sum_weight.contiguous(),
        )
        self._settings = tile_settings(width, spec.sub_centers, spec.dtype)
        self._settings["MIXED"] = problem.labels.ndim == 2
        self._row_tiles = -(-self.batch // self._settings["BLOCK_B"])

    def splits(self, tiles: int) -> tuple[int, int]:
        """Return how many programs share a row's tiles of classes, and how many each takes."""
        each = -(-tiles * self._row_tiles // _PROGRAMS)
        return -(-tiles // each), each

    def launch(self, kernel: Any, tiles: int, *arguments: object) -> None:
        splits, each = self.splits(tiles)
        with on_device_of(self.weight):
            kernel[self._row_tiles, splits](
                *self._tensors, *arguments, self.batch, self.num_classes, each, **self._settings
            )


def forward(problem: Problem, spec: Spec, saved: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the rivals' log-sum-exp and the weighted sum of logits, and fill ``saved``."""
    if saved[1].numel():
        _pass_over_rows(problem.weight, None, None, saved[1], spec.unit_weight)
    launcher = _Launcher(problem, spec, saved)
    tiles, kept_classes = _tiles(launcher.num_classes), launcher.kept.shape[1]
    partial_rivals = problem.features.new_empty(launcher.splits(tiles)[0], launcher.batch)
    partial_sums = torch.empty_like(partial_rivals)
    outputs = (partial_rivals, partial_sums, saved[0], kept_classes, kept_classes)
    launcher.launch(kernels.rivals_kernel, tiles, *outputs)
    rivals = partial_rivals.logsumexp(0).clamp_min_(no_rival(torch.float32))
    return rivals, torch.zeros_like(rivals) if problem.sum_weight is None else partial_sums.sum(0)


def backward(
    problem: Problem,
    spec: Spec,
    saved: tuple[Tensor, Tensor],
    rivals: Tensor,
    grads: tuple[Tensor, Tensor],
    needs: tuple[bool, bool],
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the features and the weight, each only if it ``needs`` one."""
    launcher, weight = _Launcher(problem, spec, saved), problem.weight
    terms = _row_terms(problem, spec, rivals, *grads)
    factor, scale = terms.factor.unsqueeze(1), None
    grad_features = None
    grad_weight = weight.new_empty(weight.shape) if needs[1] else None
    if needs[1] and spec.dtype == torch.float16:
        # Only factors relative to the largest fit into float16 features.
        scale = factor.abs().amax().clamp_min(torch.finfo(torch.float32).tiny)
    if needs[1]:
        weighted = (problem.features * (factor if scale is None else factor / scale)).to(spec.dtype)

    for rows, grad in _gradient_runs(launcher, spec, terms):
        if needs[0]:
            part = _product(grad, launcher.weight[rows], None)
            grad_features = part if grad_features is None else grad_features.add_(part)
        if grad_weight is not None:
            _write_weight_grad(grad, weighted, weight[rows], scale, grad_weight[rows], spec)
    return None if grad_features is None else grad_features.mul_(factor), grad_weight


def on_device_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def _can_keep(problem: Problem, spec: Spec) -> bool:
    return spec.dtype != torch.float16 and spec.sub_centers == 1 and problem.sum_weight is None


def _row_terms(
    problem: Problem, spec: Spec, rivals: Tensor, grad_rivals: Tensor, grad_sum: Tensor
) -> _RowTerms:
    has_rival = rivals != no_rival(torch.float32)
    if _can_keep(problem, spec):
        fits = rivals.clamp(*_UNSHIFTED) == rivals
        shift = rivals.masked_fill(fits | ~has_rival, 0)
        factor = torch.where(has_rival, grad_rivals * (shift - rivals).exp(), 0)
        ones = torch.ones_like(rivals)
        return _RowTerms(shift, ones, ones, factor)
    size = grad_rivals.abs()
    if problem.sum_weight is not None:
        size = size + grad_sum.abs() * problem.sum_weight.amax()
    divisor = size.masked_fill(size == 0, 1)
    shares = (grad / divisor * _HEADROOM for grad in (grad_rivals, grad_sum))
    return _RowTerms(rivals, *shares, size / _HEADROOM)  # type: ignore[call-arg]


def _gradient_runs(
    launcher: _Launcher, spec: Spec, terms: _RowTerms
) -> Iterator[tuple[slice, Tensor]]:
    """Yield runs of weight rows with their logits' gradient (B, rows), up to the rows' factors."""
    tile_rows, tiles = _TILE_CLASSES * spec.sub_centers, _tiles(launcher.num_classes)

    def run(out: Tensor, first: int, stop: int, only_shifted: bool) -> tuple[slice, Tensor]:
        arguments = (*terms[:3], out, out.shape[1], int(only_shifted), first, stop)
        launcher.launch(kernels.gradient_kernel, stop - first, *arguments)
        rows = slice(first * tile_rows, min(stop * tile_rows, len(launcher.weight)))
        return rows, out[:, : rows.stop - rows.start]

    kept_tiles = _tiles(launcher.kept.shape[1])
    if kept_tiles:
        # Rewriting rows that overflowed gives the same values each time, so backward may repeat.
        yield run(launcher.kept, 0, kept_tiles, only_shifted=True)
    if kept_tiles < tiles:
        room = spec.budget // (_WORKING_SHARE * launcher.batch * tile_rows * spec.dtype.itemsize)
        each = min(max(room, 1), tiles - kept_tiles)
        out = launcher.kept.new_empty(launcher.batch, each * tile_rows)
        for first in range(kept_tiles, tiles, each):
            yield run(out, first, min(first + each, tiles), only_shifted=False)


def _write_weight_grad(
    grad: Tensor, features: Tensor, weight: Tensor, scale: Tensor | None, out: Tensor, spec: Spec
) -> None:
    if out.dtype == torch.float32:
        _product(grad.T, features, out)
        if spec.unit_weight or scale is not None:
            _pass_over_rows(weight, out, scale, out, spec.unit_weight)
        return
    each = _tiles(_FLOAT32_RUN_BYTES // (4 * out.shape[1])) * _TILE_CLASSES
    for start in range(0, len(out), each):
        rows = slice(start, start + each)
        exact = _product(grad[:, rows].T, features, None)
        _pass_over_rows(weight[rows], exact, scale, out[rows], spec.unit_weight)


def _product(left: Tensor, right: Tensor, out: Tensor | None) -> Tensor:
    """Return ``left @ right`` in float32."""
    if left.dtype != torch.float32 and left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32, out=out)
    # Only CUDA has `out_dtype`; the interpreter's CPU tensors get the same values this way.
    return torch.mm(left.float(), right.float(), out=out)


def _pass_over_rows(
    weight: Tensor, grad: Tensor | None, scale: Tensor | None, out: Tensor, unit: bool
) -> None:
    count, width = weight.shape
    block_d = min(_next_power_of_2(width), 1024)
    block_r = 4096 // block_d
    with on_device_of(weight):
        kernels.weight_rows_kernel[(math.ceil(count / block_r),)](
            weight, grad, scale, out, count, *weight.stride(), width, unit, block_r, block_d
        )


def _tiles(classes: int) -> int:
    return (classes + _TILE_CLASSES - 1) // _TILE_CLASSES


def _next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()

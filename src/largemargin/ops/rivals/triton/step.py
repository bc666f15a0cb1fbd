"""Forward and backward in Triton's kernels and cuBLAS's products.

Forward casts (and normalises) the weight in one pass, scores it a tile at a time, and keeps the
exponentials while the budget lasts. In bfloat16, backward's two products take those as they are,
with each row's factor folded into the features. Otherwise one pass turns them into the gradient.
What was not kept is recomputed, a run of classes at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin.ops import gpu
from largemargin.ops.rivals.contract import LOG_TOTAL, SPREAD, Layout, Problem, Spec, table_rows
from largemargin.ops.rivals.triton import tile_kernels, weight_kernels
from largemargin.ops.rivals.triton.plan import (
    TILE_CLASSES,
    Plan,
    float32_product,
    runs,
    tiles_of,
)
from largemargin.ops.rivals.triton.row_kernels import finish_kernel
from largemargin.ops.rows import add_rows_

_MERGE_BLOCK = (512, 8)  # Tiles by rows.
_RESCUE_PROGRAMS = 512  # Nearly always they only look, and leave.
_PRODUCT_ROWS, _PRODUCT_DEPTH, _PRODUCT_STAGES = 64, 64, 3
_WIDEST_PROJECTED_PRODUCT = 512
_FLOAT32_RUN_BYTES = 2**28  # The float32 form of a gradient that is stored otherwise, at a time.


class _Saved(NamedTuple):
    cast: Tensor
    staged: Tensor  # Empty if the weight will do as it is.
    inverses: Tensor
    indices: Tensor
    kept: Tensor
    partials: Tensor  # Of the kept tiles.


def saved_layouts(problem: Problem, spec: Spec) -> list[Layout]:
    """The fields of `_Saved`."""
    plan, rows = _plan(problem, spec), problem.weight.shape[0]
    tiles = plan.kept_tiles()
    kept_rows = torch.sym_min(tiles * TILE_CLASSES * plan.centres, rows)
    return [
        ((plan.padded, plan.pitch), spec.dtype),
        ((rows if plan.needs_staging else 0, plan.pitch), spec.dtype),
        ((rows if spec.unit_weight else 0,), torch.float32),
        ((2, plan.labels_a_row * plan.batch), torch.int32),
        ((kept_rows * plan.padded,), spec.dtype),
        ((tiles * plan.fields * plan.padded,), torch.float32),
    ]


def forward(problem: Problem, spec: Spec, tensors: list[Tensor]) -> Tensor:
    """Return the table of scores, and fill the saved tensors."""
    plan, saved = _plan(problem, spec), _read_saved(problem, tensors)
    table = saved.partials.new_empty(table_rows(problem.labels), plan.batch)
    kept_classes = _kept_classes(plan, saved)
    size = plan.run_classes(spec.dtype if plan.stored else None)
    with gpu.on_device_of(table):
        plan.prepare(problem.labels.contiguous(), (*saved[:3], table, saved.indices))
        for run in (*runs(0, kept_classes, plan.classes), *runs(kept_classes, plan.classes, size)):
            tiles, is_kept = tiles_of(len(run)), run.start < kept_classes
            kept = plan.values(saved.kept, run) if is_kept else None
            partials = (
                saved.partials if is_kept else table.new_empty(tiles, plan.fields, plan.padded)
            )
            sources, out = _sources(plan, saved, run, kept), None
            if kept is not None and not plan.stored:
                out = plan.tiled(kept.view(len(run), -1), TILE_CLASSES, plan.tile_rows)
            arguments = (*sources, saved.indices, _class_weight(problem, run), table, partials, out)
            plan.launch_tiles(tile_kernels.score_kernel, tiles, arguments, run, plan.stored)
            tile_kernels.merge_kernel[(-(-plan.batch // _MERGE_BLOCK[1]),)](
                partials, table, plan.batch, plan.padded, tiles, int(run.start > 0), plan.fields,
                *_MERGE_BLOCK,
            )  # fmt: skip
    return table


def backward(
    problem: Problem,
    spec: Spec,
    tensors: list[Tensor],
    table: Tensor,
    grad: Tensor,
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the features and the weight, each only if it ``needs`` one."""
    plan, saved = _plan(problem, spec), _read_saved(problem, tensors)
    features, weight = problem.features, problem.weight
    factors, rivals = table.new_empty(plan.padded), None
    weighted = torch.empty_like(saved.cast) if plan.direct else saved.cast
    grad_features = features.new_empty(features.shape) if needs[0] else None
    grad_weight = weight.new_empty(weight.shape) if needs[1] else None
    grad_rows = table.new_empty(saved.indices.shape[1], plan.width) if needs[1] else None
    scale = factors if spec.dtype == torch.float16 else None
    with gpu.on_device_of(table):
        for run, values in _gradient_runs(plan, problem, saved, table, grad, factors, weighted):
            if grad_features is not None:
                part = float32_product(values.T, plan.rows(saved.staged, run))
                rivals = part if rivals is None else rivals.add_(part)
            if grad_weight is not None:
                out = plan.rows(grad_weight, run)
                _write_weight_grad(plan, saved, run, values, weighted, scale, out)
        block_d, block_b, _ = plan.row_blocks()
        finish_kernel[(-(-plan.batch // block_b),)](
            features, weight, saved.indices, table, grad, rivals, factors, grad_features,
            grad_rows, spec.scale, plan.batch, *features.stride(), *weight.stride(),
            plan.labels_a_row, plan.width, plan.pitch, block_b, block_d,
        )  # fmt: skip
    if grad_weight is not None and grad_rows is not None:
        add_rows_(grad_weight, saved.indices[1], grad_rows)
    return grad_features, grad_weight


def _plan(problem: Problem, spec: Spec) -> Plan:
    return Plan(problem.features, problem.weight, problem.labels.ndim, spec)


def _read_saved(problem: Problem, tensors: list[Tensor]) -> _Saved:
    cast, staged, *rest = tensors
    return _Saved(cast, staged if len(staged) else problem.weight, *rest)


def _kept_classes(plan: Plan, saved: _Saved) -> int:
    return len(saved.kept) // (plan.centres * plan.padded)


def _class_weight(problem: Problem, run: range) -> Tensor | None:
    weights = problem.class_weight
    return None if weights is None else weights[run.start : run.stop].contiguous()


def _sources(plan: Plan, saved: _Saved, run: range, out: Tensor | None) -> tuple[object, object]:
    """What `_logits_tile` reads for a run. Float32 logits are written first, into ``out``."""
    if not plan.stored:
        return plan.operands(saved.cast, saved.staged, run)
    return saved.cast, float32_product(plan.rows(saved.staged, run), saved.cast.T, out)


def _gradient_runs(
    plan: Plan,
    problem: Problem,
    saved: _Saved,
    table: Tensor,
    grad: Tensor,
    factors: Tensor,
    weighted: Tensor,
) -> Iterator[tuple[range, Tensor]]:
    """Yield runs of classes with their logits' gradient (rows, padded), up to the factors."""
    kept_classes, size = _kept_classes(plan, saved), plan.run_classes(plan.spec.dtype)
    largest = _largest(problem, plan.spec, grad) if plan.spec.dtype == torch.float16 else None
    first_runs = runs(0, kept_classes, plan.classes if plan.direct else size)
    spare = None
    for run in (*first_runs, *runs(kept_classes, plan.classes, size)):
        is_kept, programs, partials = run.start < kept_classes, tiles_of(len(run)), None
        as_kept, rescaled = is_kept and plan.direct, is_kept and not plan.direct
        if as_kept:
            values = plan.values(saved.kept, run)
            programs = min(programs, -(-_RESCUE_PROGRAMS * plan.tile_rows // plan.padded))
        else:
            if spare is None:
                spare = saved.kept.new_empty(min(size, plan.classes) * plan.centres * plan.padded)
            values = plan.values(spare, range(len(run)))
        if rescaled:
            sources: tuple[object, object] = saved.cast, plan.values(saved.kept, run)
            if not plan.stored:
                partials = saved.partials[run.start // TILE_CLASSES * plan.fields * plan.padded :]
        else:
            sources = _sources(plan, saved, run, values)
        stored = plan.stored or rescaled
        arguments = (
            *sources, saved.indices, _class_weight(problem, run), table, partials,
            values, grad, largest, factors,
            weighted if plan.direct else None, programs, int(as_kept),
        )  # fmt: skip
        plan.launch_tiles(tile_kernels.gradient_kernel, programs, arguments, run, stored)
        yield run, values


def _largest(problem: Problem, spec: Spec, grad: Tensor) -> Tensor:
    """A bound on the gradient of any logit."""
    largest = vector_norm(grad[LOG_TOTAL], torch.inf)
    if not spec.smoothing:
        return largest
    heaviest = 1 if problem.class_weight is None else problem.class_weight.amax()
    return largest + vector_norm(grad[SPREAD], torch.inf) * heaviest


def _write_weight_grad(
    plan: Plan,
    saved: _Saved,
    run: range,
    values: Tensor,
    weighted: Tensor,
    scale: Tensor | None,
    out: Tensor,
) -> None:
    unit, fits = plan.spec.unit_weight, out.dtype == torch.float32 and plan.pitch == plan.width
    if fits and not unit and scale is None:
        float32_product(values, weighted, out)
        return
    half = max(gpu.next_power_of_2(plan.pitch) // 2, 16)
    shared = _PRODUCT_STAGES * _PRODUCT_DEPTH * (_PRODUCT_ROWS + 2 * half) * values.itemsize
    room = gpu.card_of(out.device).shared_memory
    if not plan.stored and 2 * half <= _WIDEST_PROJECTED_PRODUCT and shared <= room:
        weight_kernels.projected_product_kernel[(-(-len(out) // _PRODUCT_ROWS),)](
            plan.tiled(values, _PRODUCT_ROWS, _PRODUCT_DEPTH),
            plan.tiled(weighted, _PRODUCT_DEPTH, half),
            plan.tiled(plan.rows(saved.staged, run), _PRODUCT_ROWS, half) if unit else None,
            plan.rows(saved.inverses, run) if unit else None,
            scale, plan.tiled(out, _PRODUCT_ROWS, half), len(out), plan.padded, plan.width,
            plan.pitch, _PRODUCT_ROWS, _PRODUCT_DEPTH, half,
            num_warps=8 if half > 64 else 4, num_stages=_PRODUCT_STAGES,
        )  # fmt: skip
        return
    weight, (block_d, _, block_r) = plan.rows(plan.weight, run), plan.row_blocks()
    size = len(out) if fits else _FLOAT32_RUN_BYTES // (4 * gpu.next_power_of_2(plan.pitch))
    for start in range(0, len(out), size):
        rows = slice(start, start + size)
        part = out[rows]
        product = float32_product(values[rows], weighted, part if fits else None)
        weight_kernels.project_kernel[(-(-len(part) // block_r),)](
            product, weight[rows] if unit else None, scale, part, len(part), *weight.stride(),
            plan.width, plan.pitch, block_r, block_d, num_warps=8,
        )  # fmt: skip

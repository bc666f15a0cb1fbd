"""Forward and backward in Triton's kernels and cuBLAS's products.

Forward casts the weight in one pass, unless it has the products' dtype; scores it a tile at a time;
and keeps the exponentials while the budget lasts. In bfloat16, backward's two products take those
as they are, with each row's factor folded into the features. Otherwise one pass turns them into the
gradient. What was not kept is recomputed, a run of classes at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from largemargin.ops import gpu
from largemargin.ops.rivals import factors
from largemargin.ops.rivals.contract import Layout, Problem, Spec, table_rows
from largemargin.ops.rivals.triton import tile_kernels, weight_kernels
from largemargin.ops.rivals.triton.bend_kernels import candidates_kernel
from largemargin.ops.rivals.triton.plan import (
    TILE_CLASSES,
    Plan,
    members_of,
    runs,
    tiles_of,
)
from largemargin.ops.rivals.triton.row_kernels import finish_kernel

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
    size, best_tiles = plan.run_classes(spec.dtype if plan.stored else None), []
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
            arguments = (
                *sources,
                saved.indices,
                *_small_inputs(problem, run),
                table,
                partials,
                out,
            )
            plan.launch_tiles(tile_kernels.score_kernel, tiles, arguments, run, plan.stored)
            tile_kernels.merge_kernel[(-(-plan.batch // _MERGE_BLOCK[1]),)](
                partials, table, plan.batch, plan.padded, tiles, int(run.start > 0), spec.raw_best,
                plan.fields,
                *_MERGE_BLOCK,
            )  # fmt: skip
            if spec.top_k:
                peaks = partials.view(tiles, plan.fields, -1)[:, -1, : plan.batch].T
                found, places = peaks.topk(min(spec.top_k, tiles))
                best_tiles.append((found, places + run.start // TILE_CLASSES))
        if spec.top_k:
            tensors[-1].copy_(_nearest_rivals(plan, saved, best_tiles))
    return table


def _nearest_rivals(plan: Plan, saved: _Saved, best_tiles: list[tuple[Tensor, Tensor]]) -> Tensor:
    """A row's nearest ``k`` rivals lie in its ``k`` tiles with the highest peaks."""
    peaks, tiles = (torch.cat(parts, 1) for parts in zip(*best_tiles, strict=True))
    k = min(plan.spec.top_k, tiles.shape[1])
    tiles = tiles.gather(1, peaks.topk(k).indices).contiguous()
    logits = peaks.new_empty(plan.batch, k * TILE_CLASSES)
    candidates_kernel[(plan.batch * k,)](
        saved.cast, saved.staged, plan.divisors(saved.inverses, range(plan.classes)), saved.indices,
        tiles, logits, k, plan.classes, plan.centres, plan.pitch, TILE_CLASSES, plan.tile_depth(),
    )  # fmt: skip
    found, places = logits.topk(min(plan.spec.top_k, logits.shape[1]))
    classes = members_of(tiles).gather(1, places).masked_fill_(found == -torch.inf, -1)
    return F.pad(classes, (0, plan.spec.top_k - classes.shape[1]), value=-1).T


class Factors(factors.Factors):
    KEPT, INVERSES, OF_WEIGHT = (4, 5), 2, (1, 2)

    def __init__(
        self, problem: Problem, spec: Spec, saved: list[Tensor], table: Tensor, grad: Tensor
    ) -> None:
        super().__init__(problem, spec, saved, table, grad)
        plan = self.plan = _plan(problem, spec)
        self.of_rows = table.new_empty(plan.padded)
        self.weighted = torch.empty_like(saved[0]) if plan.direct else saved[0]
        self.largest = self.largest_value() if spec.dtype == torch.float16 else None
        self.scale = self.of_rows if spec.dtype == torch.float16 else None
        tiles = spec.working_budget // (TILE_CLASSES * plan.centres * plan.pitch * 4)
        self.run_rows = max(tiles, 1) * TILE_CLASSES * plan.centres
        self._is_rescued = False

    def write(self, rows: range, out: Tensor) -> None:
        with gpu.on_device_of(out):
            for run, values, part in self._parts(rows, out):
                _write_weight_grad(self, run, values, part)

    def unfinished(self, rows: range) -> factors.Unfinished:
        is_narrow = self.spec.dtype == torch.bfloat16
        dtype = torch.bfloat16 if is_narrow else torch.float32
        out = self.weighted.new_empty(len(rows), self.plan.pitch, dtype=dtype)
        with gpu.on_device_of(out):
            for _, values, part in self._parts(rows, out):
                (torch.mm if is_narrow else self.plan.product)(values, self.weighted, out=part)
        return factors.Unfinished(out, self.spec.unit_weight, self.plan.scales_logits, self.scale)

    def values(self, classes: range) -> Iterator[tuple[range, Tensor]]:
        """Yield runs of these classes with their logits' gradient, up to `of_rows`."""
        plan, problem, saved = self.plan, self.problem, _read_saved(self.problem, self.saved)
        size, spare = plan.run_classes(plan.spec.dtype), None
        edge = min(max(_kept_classes(plan, saved), classes.start), classes.stop)
        edge = classes.start if classes.start % TILE_CLASSES else edge
        first_runs = runs(classes.start, edge, plan.classes if plan.direct else size)
        for run in (*first_runs, *runs(edge, classes.stop, size)):
            is_kept, programs, partials = run.start < edge, tiles_of(len(run)), None
            as_kept, rescaled = is_kept and plan.direct, is_kept and not plan.direct
            if as_kept:
                values = plan.values(saved.kept, run)
                programs = min(programs, -(-_RESCUE_PROGRAMS * plan.tile_rows // plan.padded))
            else:
                if spare is None:
                    count = min(size, len(classes)) * plan.centres
                    spare = saved.kept.new_empty(count * plan.padded)
                values = plan.values(spare, range(len(run)))
            if as_kept and self._is_rescued:
                yield run, values
                continue
            if rescaled:
                kept, divisors = plan.values(saved.kept, run), plan.divisors(saved.inverses, run)
                sources: tuple[object, ...] = saved.cast, kept, divisors
                if not plan.stored:
                    first = run.start // TILE_CLASSES * plan.fields * plan.padded
                    partials = saved.partials[first:]
            else:
                sources = _sources(plan, saved, run, values)
            arguments = (
                *sources, saved.indices, *_small_inputs(problem, run), self.table, partials,
                values, self.grad, self.largest, self.of_rows,
                self.weighted if plan.direct else None, programs, int(as_kept),
            )  # fmt: skip
            stored = plan.stored or rescaled
            plan.launch_tiles(tile_kernels.gradient_kernel, programs, arguments, run, stored)
            yield run, values
        self._is_rescued = self._is_rescued or len(classes) == plan.classes

    def _parts(self, rows: range, out: Tensor) -> Iterator[tuple[range, Tensor, Tensor]]:
        first = rows.start // self.plan.centres
        for run, values in self.values(range(first, rows.stop // self.plan.centres)):
            yield run, values, self.plan.rows(out, range(run.start - first, run.stop - first))


def backward(of: Factors, needs: list[bool], out: Tensor | None) -> factors.Gradients:
    """Return the gradients that are needed, and write the factors' into ``out``, if given."""
    plan, saved, rivals = of.plan, _read_saved(of.problem, of.saved), None
    features, weight = of.problem.features, of.problem.weight
    grad_features = features.new_empty(features.shape) if needs[0] else None
    grad_rows = of.table.new_empty(saved.indices.shape[1], plan.width) if needs[1] else None
    grad_offsets = of.table.new_empty(plan.classes) if needs[2] else None
    needs_values = needs[0] or needs[2] or out is not None
    with gpu.on_device_of(weight):
        for run, values in of.values(range(plan.classes)) if needs_values else ():
            if grad_offsets is not None:
                grad_offsets[run.start : run.stop] = _offsets_grad(of, saved, run, values)
            if grad_features is not None:
                part = plan.product(values.T, plan.rows(saved.staged, run))
                rivals = part if rivals is None else rivals.add_(part)
            if out is not None:
                _write_weight_grad(of, run, values, plan.rows(out, run))
        block_d, block_b, _ = plan.row_blocks()
        finish_kernel[(-(-plan.batch // block_b),)](
            features, weight, saved.indices, of.table, of.grad, rivals, of.of_rows, grad_features,
            grad_rows, of.spec.scale, plan.batch, *features.stride(), *weight.stride(),
            plan.labels_a_row, plan.width, plan.pitch, block_b, block_d,
        )  # fmt: skip
    return factors.Gradients(grad_features, saved.indices[1], grad_rows, grad_offsets)


def _offsets_grad(of: Factors, saved: _Saved, run: range, values: Tensor) -> Tensor:
    if of.plan.direct:  # Eight equal columns, for the alignment.
        sums = of.plan.product(values, of.of_rows.to(values.dtype).repeat(8, 1).T)[:, 0]
    else:
        sums = values.sum(1, dtype=torch.float32) * of.of_rows[0]
    divisors = of.plan.divisors(saved.inverses, run)
    return (sums if divisors is None else sums / divisors).view(len(run), -1).sum(1)


def _plan(problem: Problem, spec: Spec) -> Plan:
    return Plan(problem.features, problem.weight, problem.labels.ndim, spec)


def _read_saved(problem: Problem, tensors: list[Tensor]) -> _Saved:
    cast, staged, *rest = tensors[: len(_Saved._fields)]
    return _Saved(cast, staged if len(staged) else problem.weight, *rest)


def _kept_classes(plan: Plan, saved: _Saved) -> int:
    return len(saved.kept) // (plan.centres * plan.padded)


def _small_inputs(problem: Problem, run: range) -> list[Tensor | None]:
    """The run's class weights and offsets, and the bend's terms."""
    by_class = (problem.class_weight, problem.offsets)
    inputs = (*(x if x is None else x[run.start : run.stop] for x in by_class), problem.terms)
    return [x if x is None else x.contiguous() for x in inputs]


def _sources(plan: Plan, saved: _Saved, run: range, out: Tensor | None) -> tuple[object, ...]:
    """What `_logits_tile` reads for a run. Float32 products are written first, into ``out``."""
    divisors = plan.divisors(saved.inverses, run)
    if not plan.stored:
        return *plan.operands(saved.cast, saved.staged, run), divisors
    return saved.cast, plan.product(plan.rows(saved.staged, run), saved.cast.T, out), divisors


def _write_weight_grad(of: Factors, run: range, values: Tensor, out: Tensor) -> None:
    plan, saved, weighted, scale = of.plan, _read_saved(of.problem, of.saved), of.weighted, of.scale
    unit, fits = plan.spec.unit_weight, out.dtype == torch.float32 and plan.pitch == plan.width
    if fits and not unit and scale is None:
        plan.product(values, weighted, out)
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
            scale, plan.tiled(out, _PRODUCT_ROWS, half), len(out), plan.padded,
            plan.scales_logits, plan.width, plan.pitch, _PRODUCT_ROWS, _PRODUCT_DEPTH, half,
            num_warps=8 if half > 64 else 4, num_stages=_PRODUCT_STAGES,
        )  # fmt: skip
        return
    weight, (block_d, _, block_r) = plan.rows(plan.weight, run), plan.row_blocks()
    size = len(out) if fits else _FLOAT32_RUN_BYTES // (4 * gpu.next_power_of_2(plan.pitch))
    for start in range(0, len(out), size):
        rows = slice(start, start + size)
        part = out[rows]
        product = plan.product(values[rows], weighted, part if fits else None)
        weight_kernels.project_kernel[(-(-len(part) // block_r),)](
            product, weight[rows] if unit else None, scale, part, len(part), *weight.stride(),
            plan.scales_logits, plan.width, plan.pitch, block_r, block_d, num_warps=8,
        )  # fmt: skip

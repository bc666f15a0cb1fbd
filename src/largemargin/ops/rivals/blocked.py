"""The rivals op in PyTorch ops, a block of classes at a time. Runs on any device.

Blocks are kept for backward while the budget lasts, and recomputed after. If the weight's gradient
is deferred, forward also makes the product for the features' gradient, so that no block is
recomputed twice.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from largemargin._torch import can_read
from largemargin.ops import cpu
from largemargin.ops.columns import column_max, column_sum
from largemargin.ops.precision import working_dtype
from largemargin.ops.products import partial_products, product
from largemargin.ops.rivals import bends, factors, geometry
from largemargin.ops.rivals.blocks import (
    COLUMN_KERNELS,
    WEIGHT_KERNELS,
    Block,
    Blocks,
    exp_,
    flush_subnormals_,
    keeps_logits,
    kept_dtype,
    sum_of_softplus,
)
from largemargin.ops.rivals.contract import (
    LOG_TOTAL,
    PEAK,
    SPREAD,
    UNSHIFTED,
    Layout,
    Problem,
    Spec,
    as_table,
    no_rival,
    read_table,
)
from largemargin.ops.selection import top_k


def saved_layouts(problem: Problem, spec: Spec) -> list[Layout]:
    """The kept blocks, their shifts, the rows' inverse norms, the labels' rows, and the pull."""
    work, (rows, _) = working_dtype(problem.features, problem.weight), problem.weight.shape
    dtype, batch = kept_dtype(problem, work, spec), problem.features.shape[0]
    room = spec.kept_budget // dtype.itemsize
    kept = torch.sym_min(rows * batch, room) if spec.keep else 0
    pulls = spec.defer or (spec.keep and dtype != work)
    pulls = pulls and not (keeps_logits(spec) or spec.smoothing or problem.offsets is not None)
    return [
        ((kept,), dtype),
        # A graph cannot count the blocks, so allow for thin ones; the rest are recomputed.
        ((kept // 64 + batch,), work),
        ((rows if spec.unit_weight else 0, 1), work),
        (tuple(problem.labels.shape), torch.int64),
        # The scaled features' gradient, if each row's total of exp(logit - peak) has gradient 1.
        ((problem.features.numel() if pulls and problem.features.requires_grad else 0,), work),
    ]


def forward(problem: Problem, spec: Spec, saved: list[Tensor]) -> Tensor:
    """Return the table of scores, and fill ``saved``."""
    blocks = Blocks(problem, spec, saved)
    features = blocks.features
    index = geometry.label_rows(features, problem.weight, blocks.labels, spec)
    rows = geometry.take_rows(problem.weight, blocks.label_rows.copy_(index)).to(features.dtype)
    norm, *by_label = measures = geometry.measure(features, rows)
    anchor = torch.atleast_2d(geometry.plain_logit(measures, spec.scale, spec.unit_weight))[0]
    is_binary = bends.is_binary(spec)
    nearest = _Nearest(norm, spec.top_k) if spec.raw_best else None
    peak = torch.full_like(norm, 0 if is_binary else no_rival(norm.dtype))
    total, spread, unshifted = (torch.zeros_like(norm) for _ in range(3))
    shift = peak
    pull = None if blocks.pull is None else blocks.pull.zero_()
    for block in blocks:
        operand, logits = blocks.first_logits(block)
        logits = blocks.best(logits)
        if nearest is not None:
            nearest.note(logits, blocks, block)
        logits, _ = blocks.adjust(logits, block, slopes=False)
        if is_binary:
            total += sum_of_softplus(blocks.mask_labels_(logits, block))
            spread += logits.sigmoid_().sum(0)
            continue
        if spec.smoothing:
            above, weights = logits - anchor, problem.class_weight
            spread += above.sum(0) if weights is None else weights[block.classes] @ above
        peak = peak.maximum(_peaks(blocks.mask_labels_(logits, block), blocks))
        # Sums are relative to the shift, which half precision seldom has to move.
        is_narrow = logits.dtype != peak.dtype and block.shift is not None
        previous, shift = shift, unshifted if is_narrow and _fits_unshifted(peak) else peak
        if shift is not previous:
            _rescale_(total, pull, previous - shift, blocks)
        if block.shift is not None:
            block.shift.copy_(shift)
        total += _exponentiate_(logits, shift, blocks, block, shift is unshifted)
        if pull is not None:
            _add_pull_(pull, logits.to(blocks.cast.dtype), None, operand, blocks)
    if shift is not peak:
        _rescale_(total, pull, shift - peak, blocks)
    log_total = total.clamp_min_(bends.LEAST_TOTAL if is_binary else 1).log_()
    if nearest is not None and spec.top_k:
        saved[-1].copy_(nearest.classes())
    best = peak if nearest is None else nearest.best
    return as_table([peak, anchor, best, log_total, spread, norm], by_label)


def _rescale_(total: Tensor, pull: Tensor | None, logarithm: Tensor, blocks: Blocks) -> None:
    factor = logarithm.exp_()
    total.mul_(factor)
    if pull is not None:
        pull.mul_(factor if blocks.casts else factor.unsqueeze(1))


class _Nearest:
    """Each row's nearest rivals so far, by their logits before any bend or offset."""

    def __init__(self, like: Tensor, k: int) -> None:
        self.best, self.k = torch.full_like(like, no_rival(like.dtype)), k
        self.logits = like.new_full((len(like), k), -torch.inf)
        self.places = like.new_zeros(len(like), k, dtype=torch.int64)

    def note(self, logits: Tensor, blocks: Blocks, block: Block) -> None:
        places, _ = blocks.label_places(block)
        of_labels = logits.gather(0, places)
        blocks.mask_labels_(logits, block)
        if self.k:
            found, where = top_k(logits.T, len(logits), self.k)
            self.logits, order = torch.cat([self.logits, found], 1).topk(self.k)
            self.places = torch.cat([self.places, where + block.classes.start], 1).gather(1, order)
        self.best = torch.maximum(self.best, self.logits[:, 0] if self.k else column_max(logits))
        logits[places, blocks.columns] = of_labels

    def classes(self) -> Tensor:
        return self.places.masked_fill(self.logits == -torch.inf, -1).T


class _Slopes(NamedTuple):
    """What turns a block's exponentials into the gradient of its logits."""

    peak: Tensor
    of_total: Tensor
    of_spread: Tensor | None
    of_offsets: Tensor | None = None  # Where to write that gradient, on the way.


class Factors(factors.Factors):
    KEPT, INVERSES, OF_WEIGHT = (0, 1), 2, (2,)

    def __init__(
        self, problem: Problem, spec: Spec, saved: list[Tensor], table: Tensor, grad: Tensor
    ) -> None:
        super().__init__(problem, spec, saved, table, grad)
        self.blocks = Blocks(problem, spec, saved)
        self.run_rows = self.blocks.size * spec.sub_centers
        self.of_total = grad[LOG_TOTAL] * table[LOG_TOTAL].neg().exp_()
        self.slopes = _Slopes(table[PEAK], self.of_total, grad[SPREAD] if spec.smoothing else None)
        self._weighted: tuple[Tensor, Tensor] | None = None

    def release(self) -> None:
        super().release()
        self.blocks.kept, self.blocks.shifts = self.saved[:2]

    def write(self, rows: range, out: Tensor) -> None:
        for block in self.blocks.within(rows):
            operand = self.operand(block)
            values, factor = _values(self.blocks, block, operand, self.slopes)
            part = out[block.rows.start - rows.start : block.rows.stop - rows.start]
            _write_weight_grad(values, self.weighted(factor), operand, self.blocks, block, part)
        self.blocks.drop_scratch()  # The next backward pass's factors take the same memory.

    def unfinished(self, rows: range) -> factors.Unfinished | None:
        blocks, (block, *others) = self.blocks, self.blocks.within(rows)
        if others or not blocks.has_kernels:
            return None
        values, factor = _values(blocks, block, self.operand(block), self.slopes)
        whole = _product_for_weight(values, self.weighted(factor), blocks)
        if rows.stop == len(self.problem.weight):
            blocks.drop_scratch()
        return factors.Unfinished(whole, self.spec.unit_weight, blocks.scales_logits, None)

    def operand(self, block: Block) -> Tensor:
        """`Blocks.operand`, if the weight's gradient needs it."""
        projects = self.spec.unit_weight and not self.blocks.has_kernels
        return self.blocks.operand(block) if projects or block.kept is None else block.weight

    def weighted(self, factor: Tensor | None) -> Tensor:
        """Each row's factor goes onto the features, which are fewer than the logits."""
        if factor is None:
            return self.blocks.cast
        last = self._weighted
        if last is None or not (can_read(factor) and torch.equal(factor, last[0])):
            weighted = flush_subnormals_(self.blocks.scaled * factor.unsqueeze(1))
            last = self._weighted = factor, weighted.to(self.blocks.cast.dtype)
        return last[1]


def backward(of: Factors, needs: list[bool], out: Tensor | None) -> factors.Gradients:
    """Return the gradients that are needed, and write the factors' into ``out``, if given."""
    blocks, problem, spec = of.blocks, of.problem, of.spec
    scores, grads = read_table(of.table), read_table(of.grad)
    if blocks.pull is None:
        pull = blocks.scaled.new_zeros(blocks.pull_shape)
    else:
        pull = blocks.pull * (of.of_total if blocks.casts else of.of_total.unsqueeze(1))
    needs_pull = needs[0] and blocks.pull is None
    of_offsets = pull.new_empty(len(problem.weight) // spec.sub_centers) if needs[2] else None
    slopes = of.slopes._replace(of_offsets=of_offsets)
    for block in blocks if needs_pull or needs[2] or out is not None else ():
        operand = blocks.operand(block) if needs_pull else of.operand(block)
        values, factor = _values(blocks, block, operand, slopes)
        if needs_pull:
            _add_pull_(pull, values, factor, operand, blocks)
        if out is not None:
            _write_weight_grad(values, of.weighted(factor), operand, blocks, block, out[block.rows])
    blocks.drop_scratch()
    grad_scaled = pull.T.contiguous() if blocks.casts else pull

    features = blocks.features
    measures, of_measures = (
        geometry.Measures(s.feature_norm, s.dot, s.cos, s.sin(), s.weight_norm)
        for s in (scores, grads)
    )
    rows = geometry.take_rows(problem.weight, blocks.label_rows).to(features.dtype)
    grad_features, grad_rows = geometry.measure_backward(features, rows, measures, of_measures)
    others = blocks.label_rows.flatten(), grad_rows.flatten(0, -2), of_offsets
    if not needs[0]:
        return factors.Gradients(None, *others)
    if spec.scale is not None:
        radial = (grad_scaled * blocks.scaled).sum(1, keepdim=True)
        grad_scaled.addcmul_(blocks.scaled, radial, value=-(spec.scale**-2))
        grad_scaled.mul_(spec.scale / geometry.feature_divisor(scores.feature_norm).unsqueeze(1))
    grad_features = grad_features.add_(grad_scaled).to(problem.features.dtype).contiguous()
    return factors.Gradients(grad_features, *others)


def _values(
    blocks: Blocks, block: Block, operand: Tensor, slopes: _Slopes
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of a block's products, up to a factor for each row, and that factor."""
    if blocks.direct and block.kept is not None and block.shift is not None:
        factor = (block.shift - slopes.peak).exp_().mul_(slopes.of_total)
        if slopes.of_offsets is not None:
            slopes.of_offsets[block.classes] = block.kept @ factor.to(block.kept.dtype)
        return block.kept.to(blocks.cast.dtype), factor
    if blocks.direct and blocks.spec.defer and slopes.of_offsets is None:
        logits, _ = blocks.adjust(blocks.logits(block, operand, None), block, slopes=False)
        _exponentiate_(blocks.mask_labels_(logits, block), slopes.peak, blocks, block)
        return logits.to(blocks.cast.dtype), slopes.of_total
    values = _logits_grad(blocks, block, operand, slopes)
    if blocks.scales_logits:
        values *= blocks.inverse_norms[block.rows]
    return flush_subnormals_(values).to(blocks.cast.dtype), None


def _add_pull_(
    pull: Tensor, values: Tensor, factor: Tensor | None, operand: Tensor, blocks: Blocks
) -> None:
    in_parts = partial_products if blocks.panels is None else blocks.panels.partial_products
    parts = in_parts(operand, values) if blocks.casts else [product(values.T, operand)]
    if factor is None and blocks.casts and blocks.has_kernels:  # PyTorch would widen them first.
        cpu.kernels(WEIGHT_KERNELS).add_all(pull.numel(), parts, pull)
        return
    for part in parts:
        if factor is None:
            pull += part
        else:
            pull.addcmul_(part, factor if blocks.casts else factor.unsqueeze(1))


def _peaks(logits: Tensor, blocks: Blocks) -> Tensor:
    return _by_pieces("peaks", logits).amax(0) if blocks.has_kernels else column_max(logits)


def _exponentiate_(
    logits: Tensor, shift: Tensor, blocks: Blocks, block: Block, is_zero: bool = False
) -> Tensor:
    """Replace the logits by ``exp(logit - shift)``, and return their sums."""
    is_narrow, inverses = logits.dtype != shift.dtype, blocks.divisors(block)
    if blocks.has_kernels:
        return _by_pieces("exponentiate", logits, shift, inverses).sum(0)
    if is_zero:
        return column_sum(logits.exp_(), shift.dtype)
    shares = exp_((blocks.values(len(logits)).copy_(logits) if is_narrow else logits).sub_(shift))
    total = column_sum(shares, shift.dtype)
    if is_narrow:
        logits.copy_(shares)
    elif inverses is not None:
        flush_subnormals_(logits.mul_(inverses))
    return total


def _by_pieces(kernel: str, logits: Tensor, *others: Tensor | None) -> Tensor:
    kernels = cpu.kernels(COLUMN_KERNELS)
    out = logits.new_empty(-(-len(logits) // kernels.PIECE), logits.shape[1], dtype=torch.float32)
    getattr(kernels, kernel)(logits.numel(), logits, *others, out)
    return out


def _fits_unshifted(peak: Tensor) -> bool:
    return can_read(peak) and torch.equal(peak.clamp(*UNSHIFTED), peak)


def _logits_grad(blocks: Blocks, block: Block, operand: Tensor, slopes: _Slopes) -> Tensor:
    """Return the gradient of a block's logits. What is kept stays, for a second backward pass."""
    (peak, of_total, of_spread, of_offsets), spec, slope = slopes, blocks.spec, None
    logits = blocks.logits(block, operand, None) if block.kept is None else block.kept
    best = blocks.best(logits)
    if block.shift is not None and not keeps_logits(spec):
        factor = (block.shift - peak).exp_().mul_(of_total)
        grad = torch.mul(best, factor, out=blocks.values(len(best)))
    else:
        # Which sub-centre won is read off `best` below.
        own = best.clone() if spec.sub_centers > 1 and not spec.bend else best
        grad, slope = blocks.adjust(own, block, slopes=True)
        blocks.mask_labels_(grad, block)
        grad = (grad.sigmoid_() if bends.is_binary(spec) else exp_(grad.sub_(peak))).mul_(of_total)
    if of_spread is not None and blocks.problem.class_weight is not None:
        grad.addcmul_(blocks.problem.class_weight[block.classes, None], of_spread)
    elif of_spread is not None:
        grad += of_spread
    if of_offsets is not None:
        torch.sum(grad, 1, out=of_offsets[block.classes])
    if slope is not None:
        grad *= slope
    if spec.sub_centers == 1:
        return grad
    by_centre = blocks.by_class(blocks.values(len(logits)))
    # Comparing into a float tensor is vectorised; argmax and bool tensors are not.
    for centre in torch.eq(blocks.by_class(logits), best.unsqueeze(1), out=by_centre).unbind(1):
        grad.sub_(centre.mul_(grad))  # Of tied sub-centres, the first takes it all.
    return by_centre.flatten(0, 1)


def _product_for_weight(values: Tensor, weighted: Tensor, blocks: Blocks) -> Tensor:
    if not blocks.casts:
        return product(values, weighted)
    multiply = product if blocks.panels is None else blocks.panels.product
    return multiply(values, weighted, blocks.scratch("product", len(values), blocks.cast))


def _write_weight_grad(
    values: Tensor, weighted: Tensor, operand: Tensor, blocks: Blocks, block: Block, out: Tensor
) -> None:
    """With unit weights, a row's length has no effect: its gradient has no part along it."""
    if blocks.panels is not None:
        if blocks.spec.unit_weight:
            blocks.panels.projected_product(values, weighted, block.weight, out)
        else:
            blocks.panels.product(values, weighted, out)
        return
    if not blocks.spec.unit_weight and (out.dtype == values.dtype or not blocks.casts):
        product(values, weighted, out)
        return
    whole = _product_for_weight(values, weighted, blocks)
    if not blocks.spec.unit_weight:
        out.copy_(whole)
        return
    if blocks.has_kernels:
        project = cpu.kernels(WEIGHT_KERNELS).project
        project(out.numel(), whole, block.weight, blocks.scales_logits, out)
        return
    inverse_norm = blocks.inverse_norms[block.rows]
    wide = out if out.dtype == inverse_norm.dtype else None
    if not blocks.casts:
        radial = torch.mul(whole, operand, out=wide).sum(1, keepdim=True)
        radial.mul_(inverse_norm).mul_(inverse_norm)
        torch.addcmul(whole, operand, radial, value=-1, out=out)
        return
    radial = operand.mul_(whole).sum(1, keepdim=True).to(inverse_norm.dtype)
    wide = blocks.scratch("wide", len(out), blocks.features) if wide is None else wide
    wide.copy_(whole).addcmul_(blocks.scratch("unit", len(out), blocks.features), radial, value=-1)
    if wide.mul_(inverse_norm) is not out:
        out.copy_(wide)

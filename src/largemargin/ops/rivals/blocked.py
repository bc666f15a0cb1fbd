"""The rivals op in PyTorch ops, a cache-sized block of classes at a time. Runs on any device.

A block's logits are laid out (classes, B), so that a block of the weight and of its gradient is
used where it lies. Blocks are kept for backward while the budget lasts, and recomputed after.
If the weight's gradient is deferred, forward also makes the product for the features' gradient,
so that no block is recomputed twice.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin._torch import can_read
from largemargin.ops.memory import step_buffer
from largemargin.ops.precision import working_dtype
from largemargin.ops.products import product
from largemargin.ops.rivals import factors, geometry
from largemargin.ops.rivals.contract import (
    LOG_TOTAL,
    PEAK,
    SPREAD,
    UNSHIFTED,
    Layout,
    Problem,
    Spec,
    as_table,
    masked_labels,
    no_rival,
    read_table,
)

_CPU_BLOCK_LOGITS = 2**20
_CPU_BLOCK_WEIGHTS = 2**21  # Rows are read more than once, and should stay in the cache.
_CPU_FEWEST_ROWS = 256  # Thinner blocks starve the products.
_OTHER_BLOCK_ROWS = 2**15
_BLOCKS_IN_FLIGHT = 4
_FEW_VALUES = 2**12  # Too few for their underflows to cost as much as one more op.
_LOG2_E = math.log2(math.e)
_TINY = {dtype: torch.finfo(dtype).tiny for dtype in (torch.float32, torch.float64)}


def block_classes(features: Tensor, spec: Spec) -> int:
    """How many classes to score at a time."""
    batch = max(features.shape[0], 1)
    rows = min(_CPU_BLOCK_LOGITS // batch, _CPU_BLOCK_WEIGHTS // features.shape[1])
    rows = max(rows // _CPU_FEWEST_ROWS, 1) * _CPU_FEWEST_ROWS
    rows = rows if features.is_cpu else _OTHER_BLOCK_ROWS
    affordable = spec.working_budget // (_BLOCKS_IN_FLIGHT * batch * features.itemsize)
    return max(min(rows, affordable) // spec.sub_centers, 1)


def block_dtype(work: torch.dtype, spec: Spec) -> torch.dtype:
    """The products' dtype. float16 is widened: its logits overflow and its probabilities vanish."""
    return spec.dtype if spec.dtype == torch.bfloat16 else work


def inverse_norms(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return geometry.weight_divisor(vector_norm(weight.to(dtype), dim=1, keepdim=True)).reciprocal_()


def exp_(values: Tensor) -> Tensor:
    """Exponentiate in place. On a CPU, what would be subnormal, below 1e-38, may become 0.

    A CPU takes thirty times as long over an underflow, and confident models make little else.
    """
    if not values.is_cpu or values.numel() <= _FEW_VALUES:
        return values.exp_()
    # PyTorch's own exp2 is four times as fast as the exp that it takes from MKL.
    lowest = math.log2(_TINY[values.dtype])
    return torch.threshold_(values.mul_(_LOG2_E), lowest, -math.inf).exp2_()


def flush_subnormals_(values: Tensor) -> Tensor:
    """Subnormal numbers slow a CPU's products too."""
    if not values.is_cpu or values.numel() <= _FEW_VALUES:
        return values
    return torch.hardshrink(values, _TINY[values.dtype], out=values)


def saved_layouts(problem: Problem, spec: Spec) -> list[Layout]:
    """The kept blocks, their shifts, the rows' inverse norms, the labels' rows, and the pull."""
    work, (rows, _) = working_dtype(problem.features, problem.weight), problem.weight.shape
    dtype, batch = _kept_dtype(work, spec), problem.features.shape[0]
    room = spec.kept_budget // dtype.itemsize
    kept = torch.sym_min(rows * batch, room) if spec.keep else 0
    pulls = spec.defer and spec.sub_centers == 1 and not spec.smoothing
    return [
        ((kept,), dtype),
        # A graph cannot count the blocks, so allow for thin ones; the rest are recomputed.
        ((kept // 64 + batch,), work),
        ((rows if spec.unit_weight else 0, 1), work),
        (tuple(problem.labels.shape), torch.int64),
        # The scaled features' gradient, if each row's total of exp(logit - peak) has gradient 1.
        ((problem.features.numel() if pulls and problem.features.requires_grad else 0,), work),
    ]


def _is_direct(work: torch.dtype, spec: Spec) -> bool:
    """Whether backward's products read the kept values as they are, with no pass between."""
    return block_dtype(work, spec) != work and spec.sub_centers == 1 and not spec.smoothing


def _kept_dtype(work: torch.dtype, spec: Spec) -> torch.dtype:
    return block_dtype(work, spec) if _is_direct(work, spec) else work


class _Block(NamedTuple):
    classes: slice
    rows: slice
    weight: Tensor
    # (rows, B), or None if not kept: exp(logit - shift), or with sub-centres the logits.
    kept: Tensor | None
    shift: Tensor | None  # (B,)


class _Blocks:
    """The walk over the classes that forward and backward share."""

    def __init__(self, problem: Problem, spec: Spec, saved: list[Tensor]) -> None:
        self.problem, self.spec = problem, spec
        self.kept, self.shifts, self.inverse_norms, self.label_rows, pull = saved
        self.features = problem.features.to(self.shifts.dtype)
        self.direct = _is_direct(self.features.dtype, spec)
        self.size = block_classes(self.features, spec)
        self.scaled = geometry.scale_features(self.features.detach(), spec.scale)
        self.cast = self.scaled.to(block_dtype(self.features.dtype, spec)).contiguous()
        self.labels = masked_labels(problem, spec)
        # Rows that are cast anyway are set to length 1 on the way. Otherwise the logits are scaled.
        self.casts = self.cast.dtype != self.features.dtype
        self.scales_logits = spec.unit_weight and not self.casts
        # In bfloat16 the product for the features is faster turned round.
        self.pull_shape = self.scaled.shape[:: -1 if self.casts else 1]
        self.pull = pull.view(self.pull_shape) if len(pull) else None
        self._scratch: dict[str, Tensor] = {}

    def scratch(self, role: str, rows: int, like: Tensor, columns: int | None = None) -> Tensor:
        """Return the memory that all blocks share for this role, in the dtype of ``like``."""
        if role not in self._scratch:
            weight = self.problem.weight
            shape = min(self.size * self.spec.sub_centers, len(weight)), columns or like.shape[1]
            self._scratch[role] = step_buffer(weight, role, shape, like.dtype)
        return self._scratch[role][:rows]

    def values(self, rows: int) -> Tensor:
        return self.scratch("values", rows, self.features, len(self.features))

    def drop_scratch(self) -> None:
        self._scratch.clear()

    def __iter__(self) -> Iterator[_Block]:
        return self.within(range(len(self.problem.weight)))

    def within(self, wanted: range) -> Iterator[_Block]:
        """Yield the parts of the blocks that lie in these rows."""
        centres, batch, weight = self.spec.sub_centers, len(self.features), self.problem.weight
        size = self.size * centres
        for number in range(wanted.start // size, -(-wanted.stop // size)):
            end = min((number + 1) * size, len(weight))
            rows = slice(max(number * size, wanted.start), min(end, wanted.stop))
            classes = slice(rows.start // centres, rows.stop // centres)
            if end * batch > len(self.kept) or (number + 1) * batch > len(self.shifts):
                yield _Block(classes, rows, weight[rows], None, None)
            else:
                kept = self.kept[rows.start * batch : rows.stop * batch].view(-1, batch)
                shift = self.shifts[number * batch : (number + 1) * batch]
                yield _Block(classes, rows, weight[rows], kept, shift)

    def operand(self, block: _Block) -> Tensor:
        """Return the block's rows as the products take them, perhaps in shared scratch."""
        rows, count = block.weight, len(block.weight)
        if not self.casts:
            return rows.to(self.cast.dtype)
        if self.spec.unit_weight:
            unit = self.scratch("unit", count, self.features)
            rows = torch.mul(rows, self.inverse_norms[block.rows], out=unit)
        if rows.dtype == self.cast.dtype:
            return rows
        return self.scratch("operand", count, self.cast).copy_(rows)

    def logits(self, block: _Block, operand: Tensor, out: Tensor | None) -> Tensor:
        """Return the logits of the block's rows, in ``out`` or else in shared scratch."""
        out = product(operand, self.cast.T, self.values(len(operand)) if out is None else out)
        return out.mul_(self.inverse_norms[block.rows]) if self.scales_logits else out

    def by_class(self, logits: Tensor) -> Tensor:
        return logits.unflatten(0, (-1, self.spec.sub_centers))

    def best(self, logits: Tensor) -> Tensor:
        return logits if self.spec.sub_centers == 1 else self.by_class(logits).amax(1)

    def mask_labels_(self, logits: Tensor, block: _Block) -> Tensor:
        # Adding 0 or -inf needs no list of the rows concerned, which would make a device wait.
        offsets = torch.atleast_2d(self.labels - block.classes.start)
        inside = offsets.clamp(0, len(logits) - 1)
        hidden = logits.new_zeros(inside.shape).masked_fill_(inside == offsets, -torch.inf)
        return logits.scatter_add_(0, inside, hidden)


def forward(problem: Problem, spec: Spec, saved: list[Tensor]) -> Tensor:
    """Return the table of scores, and fill ``saved``."""
    blocks = _Blocks(problem, spec, saved)
    features = blocks.features
    index = geometry.label_rows(features, problem.weight, blocks.labels, spec)
    rows = geometry.take_rows(problem.weight, blocks.label_rows.copy_(index)).to(features.dtype)
    norm, *by_label = measures = geometry.measure(features, rows)
    anchor = torch.atleast_2d(geometry.plain_logit(measures, spec.scale, spec.unit_weight))[0]
    peak = torch.full_like(norm, no_rival(norm.dtype))
    total, spread = torch.zeros_like(norm), torch.zeros_like(norm)
    pull = None if blocks.pull is None else blocks.pull.zero_()
    for block in blocks:
        if spec.unit_weight:
            blocks.inverse_norms[block.rows] = inverse_norms(block.weight, features.dtype)
        operand = blocks.operand(block)
        logits = blocks.best(blocks.logits(block, operand, block.kept))
        if spec.smoothing:
            above, weights = logits - anchor, problem.class_weight
            spread += above.sum(0) if weights is None else weights[block.classes] @ above
        previous, peak = peak, torch.maximum(peak, blocks.mask_labels_(logits, block).amax(0))
        fading = (previous - peak).exp_()
        total = _exponentiate_(logits, peak, blocks, block).addcmul_(total, fading)
        if pull is not None:
            pull.mul_(fading if blocks.casts else fading.unsqueeze(1))
            block = block._replace(kept=logits, shift=peak) if block.kept is None else block
            values, factor = _values(blocks, block, operand, _Slopes(peak, 1.0, None))
            _add_pull_(pull, values, factor, operand, blocks)
    log_total = total.clamp_min_(1).log_()
    return as_table([peak, anchor, log_total, spread, norm], by_label)


class _Slopes(NamedTuple):
    """What turns a block's exponentials into the gradient of its logits."""

    peak: Tensor
    of_total: Tensor | float
    of_spread: Tensor | None


class Factors(factors.Factors):
    KEPT, INVERSES, OF_WEIGHT = (0, 1), 2, (2,)

    def __init__(
        self, problem: Problem, spec: Spec, saved: list[Tensor], table: Tensor, grad: Tensor
    ) -> None:
        super().__init__(problem, spec, saved, table, grad)
        self.blocks = _Blocks(problem, spec, saved)
        self.run_rows = self.blocks.size * spec.sub_centers
        self.of_total = grad[LOG_TOTAL] * table[LOG_TOTAL].neg().exp_()
        self.slopes = _Slopes(table[PEAK], self.of_total, grad[SPREAD] if spec.smoothing else None)
        self._weighted: tuple[Tensor, Tensor] | None = None

    def release(self) -> None:
        super().release()
        self.blocks.kept, self.blocks.shifts = self.saved[:2]

    def write(self, rows: range, out: Tensor) -> None:
        for block in self.blocks.within(rows):
            needs_operand = self.spec.unit_weight or block.kept is None
            operand = self.blocks.operand(block) if needs_operand else block.weight
            values, factor = _values(self.blocks, block, operand, self.slopes)
            part = out[block.rows.start - rows.start : block.rows.stop - rows.start]
            _write_weight_grad(values, self.weighted(factor), operand, self.blocks, block, part)
        self.blocks.drop_scratch()  # The next backward pass's factors take the same memory.

    def weighted(self, factor: Tensor | None) -> Tensor:
        """Each row's factor goes onto the features, which are fewer than the logits."""
        if factor is None:
            return self.blocks.cast
        last = self._weighted
        if last is None or not (can_read(factor) and torch.equal(factor, last[0])):
            weighted = self.blocks.scaled * factor.unsqueeze(1)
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
    for block in blocks if needs_pull or out is not None else ():
        operand = blocks.operand(block)
        values, factor = _values(blocks, block, operand, of.slopes)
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
    of_labels = blocks.label_rows.flatten(), grad_rows.flatten(0, -2)
    if not needs[0]:
        return factors.Gradients(None, *of_labels)
    if spec.scale is not None:
        radial = (grad_scaled * blocks.scaled).sum(1, keepdim=True)
        grad_scaled.addcmul_(blocks.scaled, radial, value=-(spec.scale**-2))
        grad_scaled.mul_(spec.scale / geometry.feature_divisor(scores.feature_norm).unsqueeze(1))
    grad_features = grad_features.add_(grad_scaled).to(problem.features.dtype).contiguous()
    return factors.Gradients(grad_features, *of_labels)


def _values(
    blocks: _Blocks, block: _Block, operand: Tensor, slopes: _Slopes
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of a block's products, up to a factor for each row, and that factor."""
    if blocks.direct and block.kept is not None and block.shift is not None:
        factor = (block.shift - slopes.peak).exp_().mul_(slopes.of_total)
        return block.kept.to(blocks.cast.dtype), factor
    values = _logits_grad(blocks, block, operand, *slopes)
    if blocks.scales_logits:
        values *= blocks.inverse_norms[block.rows]
    return flush_subnormals_(values).to(blocks.cast.dtype), None


def _add_pull_(
    pull: Tensor, values: Tensor, factor: Tensor | None, operand: Tensor, blocks: _Blocks
) -> None:
    if factor is not None:
        pull.addcmul_(product(operand.T, values), factor)
    else:
        pull += product(operand.T, values) if blocks.casts else product(values.T, operand)


def _exponentiate_(logits: Tensor, peak: Tensor, blocks: _Blocks, block: _Block) -> Tensor:
    """Replace the logits by ``exp(logit - block.shift)``; return ``sum(exp(logit - peak))``."""
    if logits.dtype != peak.dtype and block.shift is not None and _fits_unshifted(peak):
        block.shift.zero_()
        return logits.exp_().sum(0) * peak.neg().exp_()
    if block.shift is not None:
        block.shift.copy_(peak)
    if logits.dtype == peak.dtype:
        return exp_(logits.sub_(peak)).sum(0)
    shares = exp_(blocks.values(len(logits)).copy_(logits).sub_(peak))
    logits.copy_(shares)
    return shares.sum(0)


def _fits_unshifted(peak: Tensor) -> bool:
    return can_read(peak) and torch.equal(peak.clamp(*UNSHIFTED), peak)


def _logits_grad(
    blocks: _Blocks,
    block: _Block,
    operand: Tensor,
    peak: Tensor,
    of_total: Tensor | float,
    of_spread: Tensor | None,
) -> Tensor:
    """Return the gradient of a block's logits. What is kept stays, for a second backward pass."""
    single = blocks.spec.sub_centers == 1
    logits = blocks.logits(block, operand, None) if block.kept is None else block.kept
    best = blocks.best(logits)
    out = blocks.values(len(best)) if single else None
    if single and block.shift is not None:
        grad = torch.mul(best, (block.shift - peak).exp_().mul_(of_total), out=out)
    else:
        grad = exp_(blocks.mask_labels_(torch.sub(best, peak, out=out), block)).mul_(of_total)
    if of_spread is not None and blocks.problem.class_weight is not None:
        grad.addcmul_(blocks.problem.class_weight[block.classes, None], of_spread)
    elif of_spread is not None:
        grad += of_spread
    if single:
        return grad
    by_centre = blocks.by_class(blocks.values(len(logits)))
    # Comparing into a float tensor is vectorised; argmax and bool tensors are not.
    for centre in torch.eq(blocks.by_class(logits), best.unsqueeze(1), out=by_centre).unbind(1):
        grad.sub_(centre.mul_(grad))  # Of tied sub-centres, the first takes it all.
    return by_centre.flatten(0, 1)


def _write_weight_grad(
    values: Tensor, weighted: Tensor, operand: Tensor, blocks: _Blocks, block: _Block, out: Tensor
) -> None:
    """With unit weights, a row's length has no effect: its gradient has no part along it."""
    if not blocks.spec.unit_weight and (out.dtype == values.dtype or not blocks.casts):
        product(values, weighted, out)
        return
    inverse_norm = blocks.inverse_norms[block.rows]
    wide = out if out.dtype == inverse_norm.dtype else None
    if not blocks.casts:
        whole = product(values, weighted)
        radial = torch.mul(whole, operand, out=wide).sum(1, keepdim=True)
        radial.mul_(inverse_norm).mul_(inverse_norm)
        torch.addcmul(whole, operand, radial, value=-1, out=out)
        return
    whole = product(values, weighted, blocks.scratch("product", len(out), blocks.cast))
    if not blocks.spec.unit_weight:
        out.copy_(whole)
        return
    radial = operand.mul_(whole).sum(1, keepdim=True).to(inverse_norm.dtype)
    wide = whole.to(inverse_norm.dtype) if wide is None else wide.copy_(whole)
    wide.addcmul_(blocks.scratch("unit", len(out), blocks.features), radial, value=-1)
    torch.mul(wide, inverse_norm, out=out)

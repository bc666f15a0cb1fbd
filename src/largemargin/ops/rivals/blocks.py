"""The walk over the classes, a cache-sized block at a time, that `blocked` takes both ways.

A block's logits are laid out (classes, B), so that a block of the weight and of its gradient is
used where it lies.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin.ops import cpu
from largemargin.ops.memory import step_buffer
from largemargin.ops.products import product
from largemargin.ops.rivals import bends, geometry
from largemargin.ops.rivals.contract import (
    Problem,
    Spec,
    masked_labels,
)
from largemargin.ops.rivals.panel_products import PanelProducts

COLUMN_KERNELS = "ops.rivals.numba.column_kernels"
WEIGHT_KERNELS = "ops.rivals.numba.weight_kernels"
_CPU_BLOCK_BYTES = 2**22  # Of logits.
_CPU_BLOCK_WEIGHTS = 2**21  # Rows are read more than once, and should stay in the cache.
_PANEL_BLOCKS = 4  # How much larger they are for kernels that see to the cache themselves.
_CPU_FEWEST_ROWS = 256  # Thinner blocks starve the products.
_OTHER_BLOCK_ROWS = 2**15
_BLOCKS_IN_FLIGHT = 4
_FEW_VALUES = 2**12  # Too few for their underflows to cost as much as one more op.
_HALVINGS = 6  # A product of 64 factors of at most 2 fits float32.
_LOG2_E = math.log2(math.e)
_TINY = {dtype: torch.finfo(dtype).tiny for dtype in (torch.float32, torch.float64)}


def block_classes(features: Tensor, spec: Spec, by_panels: bool = False) -> int:
    """How many classes to score at a time."""
    batch = max(features.shape[0], 1)
    logits = _CPU_BLOCK_BYTES // block_dtype(features.dtype, spec).itemsize
    rows = min(logits // batch, _CPU_BLOCK_WEIGHTS // features.shape[1])
    rows *= _PANEL_BLOCKS if by_panels else 1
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
    """``exp(values)`` in place. On a CPU, a subnormal result, below 1e-38, may become 0.

    A CPU takes thirty times as long over an underflow, and confident models make little else.
    """
    if not values.is_cpu or values.numel() <= _FEW_VALUES:
        return values.exp_()
    # PyTorch's own exp2 is four times as fast as the exp that it takes from MKL.
    return torch.threshold_(values.mul_(_LOG2_E), math.log2(_TINY[values.dtype]), -math.inf).exp2_()


def sum_of_softplus(values: Tensor) -> Tensor:
    """Return ``softplus(values).sum(0)``, with few logarithms, which are slow on a CPU."""
    total, excess = values.relu().sum(0), exp_(values.abs().neg_())
    for _ in range(_HALVINGS):  # (1 + a)(1 + b) = 1 + (a + b + ab), and that sum loses no digits.
        first, second, odd = excess.split([len(excess) // 2] * 2 + [len(excess) % 2])
        total += odd.log1p().sum(0)
        excess = torch.addcmul(first, first, second).add_(second)
    return total.add_(excess.log1p_().sum(0))


def flush_subnormals_(values: Tensor) -> Tensor:
    """Subnormal numbers slow a CPU's products too."""
    if not values.is_cpu or values.numel() <= _FEW_VALUES:
        return values
    return torch.hardshrink(values, _TINY[values.dtype], out=values)


def keeps_logits(spec: Spec) -> bool:
    """Whether backward needs the logits themselves, and not only their exponentials."""
    return spec.sub_centers > 1 or bool(spec.bend)


def _is_direct(problem: Problem, work: torch.dtype, spec: Spec) -> bool:
    """Whether backward's products read the kept values as they are, with no pass between."""
    pays = block_dtype(work, spec) != work or (spec.defer and problem.offsets is None)
    return pays and not (keeps_logits(spec) or spec.smoothing)


def kept_dtype(problem: Problem, work: torch.dtype, spec: Spec) -> torch.dtype:
    return block_dtype(work, spec) if _is_direct(problem, work, spec) else work


class Block(NamedTuple):
    classes: slice
    rows: slice
    weight: Tensor
    # (rows, B), or None if not kept: exp(logit - shift), or the logits; see `keeps_logits`.
    kept: Tensor | None
    shift: Tensor | None  # (B,)


class Blocks:
    """The walk over the classes that forward and backward share."""

    def __init__(self, problem: Problem, spec: Spec, saved: list[Tensor]) -> None:
        self.problem, self.spec = problem, spec
        self.kept, self.shifts, self.inverse_norms, self.label_rows, pull = saved[:5]
        self.features = problem.features.to(self.shifts.dtype)
        self.direct = _is_direct(problem, self.features.dtype, spec)
        self.scaled = geometry.scale_features(self.features.detach(), spec.scale)
        self.cast = self.scaled.to(block_dtype(self.features.dtype, spec)).contiguous()
        self.labels = masked_labels(problem, spec)
        self.columns = torch.arange(len(self.features), device=self.labels.device)
        # Rows that are cast anyway are set to length 1 on the way. Otherwise the logits are scaled.
        self.casts = self.cast.dtype != self.features.dtype
        self.scales_logits = spec.unit_weight and not self.casts
        # In bfloat16 the logits' product is faster by rows, and that for the features turned round.
        self.turned = self.cast.T.contiguous() if self.casts else self.cast.T
        self.pull_shape = self.scaled.shape[:: -1 if self.casts else 1]
        self.pull = pull.view(self.pull_shape) if len(pull) else None
        self.has_kernels = self.features.dtype == torch.float32 and cpu.suits_kernels(
            problem.weight, self.cast
        )
        could_use_panels = self.casts and self.cast.is_cpu and cpu.has_panels()
        self.panels = PanelProducts() if could_use_panels and self.has_kernels else None
        # Forward and backward must agree on it, and may not on `has_kernels`.
        self.size = block_classes(self.features, spec, could_use_panels and self.direct)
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

    def __iter__(self) -> Iterator[Block]:
        return self.within(range(len(self.problem.weight)))

    def within(self, wanted: range) -> Iterator[Block]:
        """Yield the parts of the blocks that lie in these rows."""
        centres, batch, weight = self.spec.sub_centers, len(self.features), self.problem.weight
        size = self.size * centres
        for number in range(wanted.start // size, -(-wanted.stop // size)):
            end = min((number + 1) * size, len(weight))
            rows = slice(max(number * size, wanted.start), min(end, wanted.stop))
            classes = slice(rows.start // centres, rows.stop // centres)
            if end * batch > len(self.kept) or (number + 1) * batch > len(self.shifts):
                yield Block(classes, rows, weight[rows], None, None)
            else:
                kept = self.kept[rows.start * batch : rows.stop * batch].view(-1, batch)
                shift = self.shifts[number * batch : (number + 1) * batch]
                yield Block(classes, rows, weight[rows], kept, shift)

    def operand(self, block: Block, measures: bool = False) -> Tensor:
        """Return the block's rows as the products take them, perhaps in shared scratch."""
        rows, count = block.weight, len(block.weight)
        if self.casts and self.spec.unit_weight and self.has_kernels:
            unit, kernels = self.scratch("operand", count, self.cast), cpu.kernels(WEIGHT_KERNELS)
            kernels.to_unit(rows.numel(), rows, unit, self.inverse_norms[block.rows])
            return unit
        if self.spec.unit_weight and rows.dtype != self.features.dtype:
            rows = self.scratch("unit", count, self.features).copy_(rows)
        if self.spec.unit_weight and measures:
            self.inverse_norms[block.rows] = inverse_norms(rows, rows.dtype)
        if not self.casts:
            return rows.to(self.cast.dtype)
        if self.spec.unit_weight:
            unit = self.scratch("unit", count, self.features)
            rows = torch.mul(rows, self.inverse_norms[block.rows], out=unit)
        if rows.dtype == self.cast.dtype:
            return rows
        return self.scratch("operand", count, self.cast).copy_(rows)

    def logits(self, block: Block, operand: Tensor, out: Tensor | None) -> Tensor:
        """Return the logits of the block's rows, in ``out`` or else in shared scratch."""
        out = self.values(len(operand)) if out is None else out
        if self.panels is not None:
            return self._by_panels(self.panels, operand, out)
        inverses = self.inverse_norms[block.rows] if self.scales_logits else None
        return product(operand, self.turned, out, inverses)

    def first_logits(self, block: Block) -> tuple[Tensor, Tensor]:
        """Measure the block's rows, and return its `operand` and `logits`, kept if they may be."""
        rows, unit = block.weight, self.spec.unit_weight
        if self.panels is None or (rows.dtype == self.cast.dtype and not unit):
            operand = self.operand(block, measures=True)
            return operand, self.logits(block, operand, block.kept)
        operand = self.scratch("operand", len(rows), self.cast)
        out = self.values(len(rows)) if block.kept is None else block.kept
        inverses = self.inverse_norms[block.rows] if unit else None
        return operand, self._by_panels(self.panels, rows, out, inverses, operand)

    def _by_panels(
        self, panels: PanelProducts, rows: Tensor, out: Tensor, *others: Tensor | None
    ) -> Tensor:
        # Logits that are kept and logits that are made again must be rounded alike.
        is_narrow = out.dtype == self.cast.dtype
        narrow = out if is_narrow else self.scratch("logits", len(out), self.turned)
        panels.product(rows, self.turned, narrow, *others)
        return out if is_narrow else out.copy_(narrow)

    def divisors(self, block: Block) -> Tensor | None:
        """What the block's exponentials are multiplied by, so that products can read them."""
        return self.inverse_norms[block.rows] if self.direct and self.scales_logits else None

    def by_class(self, logits: Tensor) -> Tensor:
        return logits.unflatten(0, (-1, self.spec.sub_centers))

    def best(self, logits: Tensor) -> Tensor:
        return logits if self.spec.sub_centers == 1 else self.by_class(logits).amax(1)

    def adjust(self, logits: Tensor, block: Block, slopes: bool) -> tuple[Tensor, Tensor | None]:
        """Return the classes' logits bent and offset, and if asked for, a bend's slopes.

        Only a bend makes a copy. It leaves the labels' own logits alone, where those are summed.
        """
        terms, offsets, slope = self.problem.terms, self.problem.offsets, None
        if terms is not None:
            raw, (logits, slope) = logits, bends.bend(logits, terms, self.spec, slopes)
            if self.spec.smoothing:
                places, is_label = self.label_places(block)
                own = torch.where(is_label, raw.gather(0, places), logits.gather(0, places))
                logits.scatter_(0, places, own)
                if slope is not None:
                    slope.scatter_(0, places, slope.gather(0, places).masked_fill_(is_label, 1))
        return logits if offsets is None else logits.add_(offsets[block.classes, None]), slope

    def label_places(self, block: Block) -> tuple[Tensor, Tensor]:
        """Return a place in the block for each label, and whether the label is there."""
        offsets = torch.atleast_2d(self.labels - block.classes.start)
        places = offsets.clamp(0, block.classes.stop - block.classes.start - 1)
        return places, places == offsets

    def mask_labels_(self, logits: Tensor, block: Block) -> Tensor:
        if self.has_kernels and logits.is_contiguous():
            labels = torch.atleast_2d(self.labels).contiguous()
            cpu.kernels(COLUMN_KERNELS).mask_labels(0, logits, labels, block.classes.start)
            return logits
        # Adding 0 or -inf needs no list of the rows concerned, which would make a device wait.
        places, is_label = self.label_places(block)
        hidden = logits.new_zeros(places.shape).masked_fill_(is_label, -torch.inf)
        if logits.is_cpu:  # Where a scatter into half precision copies the whole block twice.
            return logits.index_put_((places, self.columns), hidden, accumulate=True)
        return logits.scatter_add_(0, places, hidden)

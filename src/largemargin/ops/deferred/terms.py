"""A weight's gradient as a sum: each backward pass's factors and label rows, and a dense rest."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin import _torch
from largemargin.ops.memory import large_empty, step_buffer
from largemargin.ops.precision import without_autocast, working_dtype
from largemargin.ops.rivals.factors import Factors, Unfinished

_CPU_RUN_NUMBERS = 2**18
_OTHER_RUN_NUMBERS = 2**26
_WATCHED_ROWS = 32
_COPIES_OF_ROWS = 4  # Factors hold about as many tensors of the label rows' size.
_CHANGED = (
    "The head's weight was changed after backward, and while a fused optimiser exists, the "
    "gradient is made from that weight. Change it after that optimiser's step(), leave it out of "
    "other optimisers, or delete the fused one."
)
_SPENT = (
    "A fused optimiser's step() uses up the gradient of the head's weight. Read it before step(), "
    "and call zero_grad() before the next backward pass."
)


class Term(NamedTuple):
    """One backward pass's gradient: ``scale * factors``, with ``rows`` added at ``places``."""

    factors: Factors | None
    places: Tensor
    rows: Tensor
    scale: Tensor | None = None


class RawRun(NamedTuple):
    """A run of the gradient: the sum of these parts, each of which may be None."""

    rows: slice
    unfinished: Unfinished | None
    finished: Tensor | None  # (rows, D)
    slots: Tensor | None  # (rows,): each row's place in ``totals``, or 0.
    totals: Tensor | None  # (N, D). The first is zeros.


class Terms:
    """The sum. It is right only while the weight is what backward saw, which it checks."""

    def __init__(self, weight: Tensor, term: Term) -> None:
        self.weight, self.terms = weight.detach(), [term]
        self.dense: Tensor | None = None
        self.is_spent = False
        # A shard's norm, and the norm's order, to the norm of all shards.
        self.whole_norm: Callable[[Tensor, float], Tensor] | None = None
        self._version = _torch.version_of(weight)
        # A write through ``data`` leaves the version as it is.
        self._watched = None if term.factors is None else self._watched_bits()

    @property
    def needs_weight(self) -> bool:
        return any(term.factors is not None for term in self.terms)

    def copy(self) -> Self:
        other = copy.copy(self)
        other.terms = list(self.terms)
        other.dense = None if self.dense is None else self.dense.clone()
        return other

    def add_(self, other: "Terms | Tensor") -> None:
        self._check_version()
        if isinstance(other, Tensor):
            if self.dense is None:
                self.dense = torch.zeros_like(self.weight)
            self.dense.add_(other)
            return
        other._check_version()
        if other.dense is not None:
            self.add_(other.dense)
        if not self.needs_weight:
            self.weight, self._version, self._watched = other.weight, other._version, other._watched
        elif other.needs_weight and not self.weight.is_set_to(other.weight):
            self.add_(other._without_dense().multiply_out())
            return
        self.terms += other.terms
        held = (t.rows.nbytes * (1 if t.factors is None else _COPIES_OF_ROWS) for t in self.terms)
        if len(self.terms) > 1 and sum(held) > self.weight.nbytes:
            self.multiply_out()  # Many small batches: the dense gradient is the smaller.

    def mul_(self, factor: Tensor) -> None:
        """Multiply by one number."""
        self._check_version()
        factor = factor.detach().reshape(()).to(self.weight.device)
        for number, (factors, places, rows, scale) in enumerate(self.terms):
            scale = factor.to(rows.dtype, copy=True) if scale is None else scale * factor
            self.terms[number] = Term(factors, places, rows * factor, scale)
        if self.dense is not None:
            self.dense.mul_(factor)

    def zero_(self) -> None:
        self.terms, self.is_spent = [], False
        if self.dense is not None:
            self.dense.zero_()

    def spend(self) -> None:
        """Let go of factors whose weight an optimiser has changed."""
        if self.needs_weight:
            self.terms, self.dense, self.is_spent = [], None, True

    def bound(self) -> Tensor:
        """A number that is finite only if the whole gradient is, found without a product."""
        self._check_version()
        parts = [] if self.dense is None else [self.dense]
        for factors, _, rows, scale in self.terms:
            parts.append(rows)
            if factors is not None:
                parts.append(factors.bound() if scale is None else factors.bound() * scale)
        dtype = working_dtype(self.weight)
        norms = (vector_norm(x, 1, dtype=torch.promote_types(x.dtype, dtype)) for x in parts)
        return sum(norms, self.weight.new_zeros((), dtype=dtype)).to(dtype)

    def multiply_out(self) -> Tensor:
        """Return the dense gradient, which is all that the sum holds from now on."""
        self.check()
        if self.terms or self.dense is None:
            like, dense = self.weight, self.dense
            dense = large_empty(like.shape, like.dtype, like.device) if dense is None else dense
            for rows, block in self.blocks():
                dense[rows] = block
            self.terms, self.dense = [], dense
        return self.dense

    def row_norms(self, order: float, dtype: torch.dtype) -> Tensor:
        self.check()
        norms = self.weight.new_empty(len(self.weight), dtype=dtype)
        for rows, block in self.blocks():
            norms[rows] = vector_norm(block, order, dim=1)
        return norms

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield runs of rows with their gradient, in scratch that the reader may overwrite.

        Call `check` first. The reader may change the weight's rows that it has been given.
        """
        runs = self._runs()
        scratch, add_rows = self._scratch("block", runs), self._row_adder(runs)
        spare = self._scratch("other block", runs) if len(self.terms) > 1 else scratch
        for number, run in enumerate(runs):
            block = scratch[: len(run)]
            if not self._write(self.terms, run, block, spare):
                block.zero_()
            add_rows(number, block)
            yield slice(run.start, run.stop), block

    def raw_runs(self) -> Iterator[RawRun]:
        """Yield the same runs with as few passes made as a kernel can do without."""
        runs, (slots, totals) = self._runs(), self._totals_by_row() if self.terms else (None, None)
        last, _, _, scale = self.terms[-1] if self.terms else (None,) * 4
        scratch = spare = None
        for run in runs:
            with without_autocast(self.weight):
                unfinished = None if last is None else last.unfinished(run)
            rows, finished = slice(run.start, run.stop), self.dense
            others = self.terms if unfinished is None else self.terms[:-1]
            if unfinished is not None and scale is not None:
                own = unfinished.scale
                unfinished = unfinished._replace(scale=scale if own is None else own * scale)
            if count := sum(term.factors is not None for term in others):
                if scratch is None or spare is None:
                    scratch = self._scratch("block", runs)
                    spare = self._scratch("other block", runs) if count > 1 else scratch
                self._write(others, run, finished := scratch[: len(run)], spare)
            elif finished is not None:
                finished = finished[rows].contiguous()
            yield RawRun(rows, unfinished, finished, None if slots is None else slots[rows], totals)
            del unfinished

    def _write(self, terms: list[Term], run: range, out: Tensor, spare: Tensor) -> bool:
        """Write these terms' factors plus the dense rest; return whether there was any."""
        is_written = False
        for factors, _, _, scale in terms:
            if factors is None:
                continue
            part = spare[: len(run)] if is_written else out
            with without_autocast(out):
                factors.write(run, part)
            if is_written:
                out.add_(part) if scale is None else out.addcmul_(part, scale)
            elif scale is not None:
                out.mul_(scale)
            is_written = True
        if self.dense is not None:
            (out.add_ if is_written else out.copy_)(self.dense[run.start : run.stop])
        return is_written or self.dense is not None

    def _runs(self) -> list[range]:
        count, width = self.weight.shape
        sizes = [term.factors.run_rows for term in self.terms if term.factors is not None]
        numbers = _OTHER_RUN_NUMBERS if _torch.on_gpu(self.weight) else _CPU_RUN_NUMBERS
        size = min(sizes, default=max(numbers // width, 1))
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def _scratch(self, role: str, runs: list[range]) -> Tensor:
        shape = len(runs[0]) if runs else 0, self.weight.shape[1]
        return step_buffer(self.weight, role, shape, working_dtype(self.weight))

    def _all_rows(self) -> tuple[Tensor, Tensor]:
        _, indices, rows, _ = zip(*self.terms, strict=True)
        index, joined = (x[0] if len(x) == 1 else torch.cat(x) for x in (indices, rows))
        return index, joined.to(working_dtype(self.weight))

    def _row_adder(self, runs: list[range]) -> Callable[[int, Tensor], object]:
        """Return what adds the terms' rows to the block of a run, given its number."""
        if not self.terms:
            return lambda number, block: None
        if not _torch.can_read(self.weight):
            slots, totals = self._totals_by_row()
            by_run = slots.split(len(runs[0]))
            return lambda number, block: block.add_(totals.index_select(0, by_run[number]))
        index, rows = self._all_rows()
        index, order = index.sort(stable=True)
        starts = index.new_tensor([run.start for run in runs])
        edges = [*torch.searchsorted(index, starts).tolist(), len(index)]
        spans = [slice(*pair) for pair in itertools.pairwise(edges)]

        def add(number: int, block: Tensor) -> None:
            if (span := spans[number]).stop > span.start:
                own = rows.index_select(0, order[span])
                block.index_add_(0, index[span] - runs[number].start, own)

        return add

    def _totals_by_row(self) -> tuple[Tensor, Tensor]:
        index, rows = self._all_rows()
        slots = index.new_zeros(len(self.weight), dtype=torch.int32)
        # Any of a repeated row's places will do.
        slots[index] = torch.arange(1, len(index) + 1, dtype=torch.int32, device=index.device)
        totals = rows.new_zeros(len(rows) + 1, rows.shape[1])
        return slots, totals.index_add_(0, slots.index_select(0, index), rows)

    def _without_dense(self) -> Self:
        other = copy.copy(self)
        other.dense = None
        return other

    def _watched_bits(self) -> Tensor:
        rows = self.weight[:: max(len(self.weight) // _WATCHED_ROWS, 1)]
        return rows.clone(memory_format=torch.contiguous_format).view(torch.int16)

    def _check_version(self) -> None:
        if self.is_spent:
            raise RuntimeError(_SPENT)
        if self.needs_weight and _torch.version_of(self.weight) != self._version:
            raise RuntimeError(_CHANGED)

    def check(self) -> None:
        """Raise if the factors no longer give the gradient."""
        self._check_version()
        if self._watched is None or not self.needs_weight:
            return
        now, then = self._watched_bits(), self._watched
        if not _torch.can_read(now):
            _torch.assert_on_device((now == then).all(), _CHANGED)
        elif not torch.equal(now, then):
            raise RuntimeError(_CHANGED)

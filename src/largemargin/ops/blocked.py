"""The rivals op in PyTorch ops, a cache-sized block of classes at a time. Runs on any device.

A block's logits are laid out (classes, B), so that a block of the weight and of its gradient is
used where it lies. Blocks are kept for backward while the budget lasts, and recomputed after.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from largemargin.ops.memory import step_buffer
from largemargin.ops.products import write_linear
from largemargin.ops.spec import Layout, Problem, Spec, as_divisor, no_rival

_CPU_BLOCK_LOGITS = 2**20
_CPU_BLOCK_WEIGHTS = 2**21  # Rows that are normalised are read twice, and should stay in the cache.
_CPU_FEWEST_ROWS = 256  # Thinner blocks starve the products.
_OTHER_BLOCK_ROWS = 2**15
_WORKING_SHARE = 4  # Blocks in flight get this fraction of the budget; kept logits get the rest.
_BLOCKS_IN_FLIGHT = 4


def block_classes(features: Tensor, spec: Spec) -> int:
    """How many classes to score at a time."""
    batch = max(features.shape[0], 1)
    weights = _CPU_BLOCK_WEIGHTS * (1 if spec.unit_weight else 4)
    rows = min(_CPU_BLOCK_LOGITS // batch, weights // features.shape[1])
    rows = max(rows // _CPU_FEWEST_ROWS, 1) * _CPU_FEWEST_ROWS
    rows = rows if features.is_cpu else _OTHER_BLOCK_ROWS
    affordable = spec.budget // (_WORKING_SHARE * _BLOCKS_IN_FLIGHT * batch * features.itemsize)
    return max(min(rows, affordable) // spec.sub_centers, 1)


def block_dtype(features: Tensor, spec: Spec) -> torch.dtype:
    """The products' dtype. float16 is widened: its logits overflow and its probabilities vanish."""
    return spec.dtype if spec.dtype == torch.bfloat16 else features.dtype


def inverse_norms(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return as_divisor(torch.linalg.vector_norm(weight.to(dtype), dim=1, keepdim=True)).reciprocal()


def exp_(values: Tensor) -> Tensor:
    """Exponentiate in place. What would underflow becomes the least normal number, about 1e-38.

    A CPU takes thirty times as long over an underflow, and confident models make little else.
    """
    if values.is_cpu:
        values.clamp_min_(math.log(torch.finfo(values.dtype).tiny) + 0.01)
    return values.exp_()


def saved_layouts(problem: Problem, spec: Spec) -> tuple[Layout, Layout]:
    """The kept blocks, and the weight rows' inverse norms."""
    features, rows = problem.features, problem.weight.shape[0]
    room = (spec.budget - spec.budget // _WORKING_SHARE) // features.dtype.itemsize
    # Each block has one more row, for its shift. A graph cannot count the blocks, so allow for
    # thin ones; any that find no room are recomputed.
    wanted = (rows + rows // 64 + 1) * features.shape[0]
    kept = torch.sym_min(wanted, room) if spec.keep else 0
    return ((kept,), features.dtype), ((rows if spec.unit_weight else 0, 1), features.dtype)


class _Block(NamedTuple):
    number: int
    classes: slice
    weight: Tensor
    rows: slice
    values: Tensor  # (rows, B): forward's logits, then without sub-centres exp(logit - shift).
    shift: Tensor | None  # (B,); None if the values are not kept, and lie in shared scratch.


class _Blocks:
    """The walk over the classes that forward and backward share."""

    def __init__(self, problem: Problem, spec: Spec, saved: tuple[Tensor, Tensor]) -> None:
        self.problem, self.spec = problem, spec
        self.kept, self.inverse_norms = saved
        self.size = block_classes(problem.features, spec)
        self.features = problem.features.to(block_dtype(problem.features, spec)).contiguous()
        rows = min(self.size * spec.sub_centers, len(problem.weight))
        self.scratch = problem.features.new_empty(rows, len(self.features))
        labels = torch.atleast_2d(problem.labels)
        self.label_block, self.label_offset = labels // self.size, labels % self.size
        self.zeros = problem.features.new_zeros(labels.shape)

    def __iter__(self) -> Iterator[_Block]:
        sub_centers, batch, used = self.spec.sub_centers, len(self.features), 0
        for number, weight in enumerate(self.problem.weight.split(self.size * sub_centers)):
            count, first = len(weight), number * self.size
            classes = slice(first, first + count // sub_centers)
            rows = slice(first * sub_centers, first * sub_centers + count)
            start, used = used, used + (count + 1) * batch
            if used > len(self.kept):
                yield _Block(number, classes, weight, rows, self.scratch[:count], None)
            else:
                slot = self.kept[start:used].view(count + 1, batch)
                yield _Block(number, classes, weight, rows, slot[:count], slot[count])

    def write_logits(self, block: _Block) -> None:
        write_linear(block.weight.to(self.features.dtype), self.features, block.values)
        if self.spec.unit_weight:
            block.values.mul_(self.inverse_norms[block.rows])

    def by_class(self, logits: Tensor) -> Tensor:
        return logits.unflatten(0, (-1, self.spec.sub_centers))

    def best(self, logits: Tensor) -> Tensor:
        return logits if self.spec.sub_centers == 1 else self.by_class(logits).amax(1)

    def mask_labels_(self, logits: Tensor, block: _Block) -> Tensor:
        # Adding 0 or -inf needs no list of the rows concerned, which would make a device wait.
        hidden = self.zeros.masked_fill(self.label_block == block.number, -torch.inf)
        return logits.scatter_add_(0, self.label_offset.clamp_max(len(logits) - 1), hidden)


def forward(problem: Problem, spec: Spec, saved: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the rivals' log-sum-exp and the weighted sum of logits, and fill ``saved``."""
    blocks, features = _Blocks(problem, spec, saved), problem.features
    peak = features.new_full(features.shape[:1], no_rival(features.dtype))
    total, logit_sum = torch.zeros_like(peak), torch.zeros_like(peak)
    for block in blocks:
        if spec.unit_weight:
            blocks.inverse_norms[block.rows] = inverse_norms(block.weight, features.dtype)
        blocks.write_logits(block)
        logits = blocks.best(block.values)
        if problem.sum_weight is not None:
            logit_sum.addmv_(logits.T, problem.sum_weight[block.classes])
        blocks.mask_labels_(logits, block)
        previous, peak = peak, torch.maximum(peak, logits.amax(0), out=block.shift)
        total = exp_(logits.sub_(peak)).sum(0).addcmul_(total, (previous - peak).exp_())
    return (peak + total.log()).clamp_min(no_rival(features.dtype)), logit_sum


def backward(
    problem: Problem,
    spec: Spec,
    saved: tuple[Tensor, Tensor],
    rivals: Tensor,
    grads: tuple[Tensor, Tensor],
    needs: tuple[bool, bool],
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the features and the weight, each only if it ``needs`` one."""
    blocks, weight = _Blocks(problem, spec, saved), problem.weight
    grad_rivals, grad_sum = (grad.contiguous() for grad in grads)
    grad_features = problem.features.new_zeros(problem.features.shape) if needs[0] else None
    grad_weight = step_buffer(weight, "gradient", weight.shape, weight.dtype) if needs[1] else None
    for block in blocks:
        grad = _logits_grad(blocks, block, rivals, grad_rivals, grad_sum)
        if spec.unit_weight:
            grad.mul_(blocks.inverse_norms[block.rows])
        if grad.is_cpu:  # Subnormal numbers slow its products too.
            torch.hardshrink(grad, torch.finfo(grad.dtype).tiny, out=grad)
        grad = grad.to(blocks.features.dtype)
        if grad_features is not None:
            grad_features += grad.T @ block.weight.to(grad.dtype)
        if grad_weight is None:
            continue
        out = grad_weight[block.rows]
        if spec.unit_weight:
            _write_across(grad, blocks, block, out)
        else:
            write_linear(grad, blocks.features.T, out)
    return grad_features, grad_weight


def _logits_grad(
    blocks: _Blocks, block: _Block, rivals: Tensor, grad_rivals: Tensor, grad_sum: Tensor
) -> Tensor:
    """Return the gradient of a block's logits. What is kept stays, for a second backward pass."""
    single = blocks.spec.sub_centers == 1
    if block.shift is None:
        blocks.write_logits(block)
    best = blocks.best(block.values)
    out = blocks.scratch[: len(best)] if single else None
    if single and block.shift is not None:
        grad = torch.mul(best, (block.shift - rivals).exp_().mul_(grad_rivals), out=out)
    else:
        grad = blocks.mask_labels_(torch.sub(best, rivals, out=out), block)
        exp_(grad).mul_(grad_rivals)
    if blocks.problem.sum_weight is not None:
        grad.addcmul_(blocks.problem.sum_weight[block.classes, None], grad_sum)
    if single:
        return grad
    logits, spread = blocks.by_class(block.values), blocks.scratch[: len(block.values)]
    # Comparing into a float tensor is vectorised; argmax and bool tensors are not.
    for centre in torch.eq(logits, best.unsqueeze(1), out=blocks.by_class(spread)).unbind(1):
        grad.sub_(centre.mul_(grad))  # Of tied sub-centres, the first takes it all.
    return spread


def _write_across(grad: Tensor, blocks: _Blocks, block: _Block, out: Tensor) -> None:
    """Write the rows' gradient less its part along each row, as a row's length has no effect."""
    inverse_norm = blocks.inverse_norms[block.rows]
    weight = block.weight.to(inverse_norm.dtype)
    whole = out if out.dtype == weight.dtype else torch.empty_like(weight)
    write_linear(grad, blocks.features.T, whole)
    radial = (whole * weight).sum(1, keepdim=True).mul_(inverse_norm).mul_(inverse_norm)
    torch.addcmul(whole, weight, radial, value=-1, out=out)

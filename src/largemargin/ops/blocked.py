"""The rivals op in PyTorch ops, a cache-sized block of classes at a time. Runs on any device.

A block's logits are laid out (classes, B), so that a block of the weight and of its gradient is
used where it lies. Logits are kept for backward while the budget lasts, and recomputed after.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from largemargin.ops.products import large_empty, linear, sum_of_outer_products
from largemargin.ops.spec import Layout, Problem, Spec, as_divisor, no_rival

_CPU_BLOCK_LOGITS = 2**19
_CPU_BLOCK_ROWS = (256, 4096)  # Thinner blocks starve the products; thicker ones leave the cache.
_OTHER_BLOCK_ROWS = 2**15
_WORKING_SHARE = 4  # Blocks in flight get this fraction of the budget; kept logits get the rest.
_BLOCKS_IN_FLIGHT = 4


def block_classes(features: Tensor, spec: Spec) -> int:
    """How many classes to score at a time."""
    batch = max(features.shape[0], 1)
    fewest, most = _CPU_BLOCK_ROWS
    rows = _CPU_BLOCK_LOGITS // batch // fewest * fewest
    rows = min(max(rows, fewest), most) if features.is_cpu else _OTHER_BLOCK_ROWS
    affordable = spec.budget // (_WORKING_SHARE * _BLOCKS_IN_FLIGHT * batch * features.itemsize)
    return max(min(rows, affordable) // spec.sub_centers, 1)


def block_dtype(features: Tensor, spec: Spec) -> torch.dtype:
    """The products' dtype. float16 is widened: its logits overflow and its probabilities vanish."""
    return spec.dtype if spec.dtype == torch.bfloat16 else features.dtype


def inverse_norms(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return as_divisor(torch.linalg.vector_norm(weight.to(dtype), dim=1, keepdim=True)).reciprocal()


def saved_layouts(problem: Problem, spec: Spec) -> tuple[Layout, Layout]:
    """The kept logits, and the weight rows' inverse norms."""
    features, rows = problem.features, problem.weight.shape[0]
    batch = features.shape[0]
    room = (spec.budget - spec.budget // _WORKING_SHARE) // features.dtype.itemsize
    kept = torch.sym_min(rows * batch, room) if spec.keep else 0
    return ((kept,), features.dtype), ((rows if spec.unit_weight else 0, 1), features.dtype)


class _Blocks:
    """The walk over the classes that forward and backward share."""

    def __init__(self, problem: Problem, spec: Spec, saved: tuple[Tensor, Tensor]) -> None:
        self.problem, self.spec = problem, spec
        self.kept, self.inverse_norms = saved
        self.size = block_classes(problem.features, spec)
        self.features = problem.features.to(block_dtype(problem.features, spec)).contiguous()
        labels = torch.atleast_2d(problem.labels)
        self.label_block, self.label_offset = labels // self.size, labels % self.size
        self.zeros = problem.features.new_zeros(labels.shape)

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        """Yield each block's classes and its weight rows."""
        sub_centers = self.spec.sub_centers
        num_classes = self.problem.weight.shape[0] // sub_centers
        for start in range(0, num_classes, self.size):
            stop = min(start + self.size, num_classes)
            yield slice(start, stop), slice(start * sub_centers, stop * sub_centers)

    def slot(self, rows: slice) -> Tensor | None:
        """Where these rows' logits are kept, if they are."""
        batch = len(self.features)
        if rows.stop * batch > len(self.kept):
            return None
        return self.kept[rows.start * batch : rows.stop * batch].view(rows.stop - rows.start, batch)

    def logits(self, rows: slice) -> Tensor:
        weight = self.problem.weight[rows].to(self.features.dtype)
        logits = linear(weight, self.features).to(self.kept.dtype)
        return logits.mul_(self.inverse_norms[rows]) if self.spec.unit_weight else logits

    def by_class(self, logits: Tensor) -> Tensor:
        return logits.unflatten(0, (-1, self.spec.sub_centers))

    def best(self, logits: Tensor) -> Tensor:
        return logits if self.spec.sub_centers == 1 else self.by_class(logits).amax(1)

    def mask_labels_(self, logits: Tensor, classes: slice) -> Tensor:
        # Adding 0 or -inf needs no list of the rows concerned, which would make a device wait.
        here = self.label_block == classes.start // self.size
        offset = self.label_offset.clamp_max(len(logits) - 1)
        return logits.scatter_add_(0, offset, self.zeros.masked_fill(here, -torch.inf))


def forward(problem: Problem, spec: Spec, saved: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the rivals' log-sum-exp and the weighted sum of logits, and fill ``saved``."""
    blocks, features = _Blocks(problem, spec, saved), problem.features
    peak = features.new_full(features.shape[:1], no_rival(features.dtype))
    total, logit_sum = torch.zeros_like(peak), torch.zeros_like(peak)
    for classes, rows in blocks:
        if spec.unit_weight:
            blocks.inverse_norms[rows] = inverse_norms(problem.weight[rows], features.dtype)
        logits = blocks.logits(rows)
        if (slot := blocks.slot(rows)) is not None:
            slot.copy_(logits)
        logits = blocks.best(logits)
        if problem.sum_weight is not None:
            logit_sum.addmv_(logits.T, problem.sum_weight[classes])
        blocks.mask_labels_(logits, classes)
        previous, peak = peak, torch.maximum(peak, logits.amax(0))
        total = logits.sub_(peak).exp_().sum(0).addcmul_(total, (previous - peak).exp_())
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
    grad_weight = large_empty(weight.shape, weight.dtype, weight.device) if needs[1] else None
    features_by_column = blocks.features.T.contiguous()
    for classes, rows in blocks:
        slot = blocks.slot(rows)
        logits = blocks.logits(rows) if slot is None else slot
        best = blocks.best(logits)
        grad = blocks.mask_labels_(best - rivals, classes).exp_().mul_(grad_rivals)
        if problem.sum_weight is not None:
            grad.addcmul_(problem.sum_weight[classes, None], grad_sum)
        if spec.sub_centers > 1:
            grad = _give_to_first_best(grad, blocks.by_class(logits), best)
        if spec.unit_weight:
            grad.mul_(blocks.inverse_norms[rows])
        grad = grad.to(blocks.features.dtype)
        if grad_features is not None:
            grad_features += sum_of_outer_products(grad, weight[rows].to(grad.dtype))
        if grad_weight is not None:
            block = linear(grad, features_by_column)
            if spec.unit_weight:
                _drop_radial(block, weight[rows], blocks.inverse_norms[rows], grad_weight[rows])
            else:
                grad_weight[rows] = block
    return grad_features, grad_weight


def _give_to_first_best(grad: Tensor, logits: Tensor, best: Tensor) -> Tensor:
    """Spread (classes, B) over (classes * K, B); of tied sub-centres the first takes it all."""
    # Comparing into a float tensor is vectorised; argmax and bool tensors are not.
    spread = torch.eq(logits, best.unsqueeze(1), out=torch.empty_like(logits))
    for centre in spread.unbind(1):
        grad.sub_(centre.mul_(grad))
    return spread.flatten(0, 1)


def _drop_radial(grad: Tensor, weight: Tensor, inverse_norm: Tensor, out: Tensor) -> None:
    """Write ``grad`` less its part along each weight row, which a change of length cannot use."""
    grad, weight = grad.to(inverse_norm.dtype), weight.to(inverse_norm.dtype)
    radial = (grad * weight).sum(1, keepdim=True).mul_(inverse_norm).mul_(inverse_norm)
    torch.addcmul(grad, weight, radial, value=-1, out=out)

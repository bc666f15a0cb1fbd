"""What every back end of the rivals op is told, and what it returns.

With ``z[b, c]`` the margin-free logits, after any bend (see `bends`) and offsets, a row's rivals
are the classes that are not its labels::

    log sum(exp(z[b, c]) for c in rivals) = peak[b] + log_total[b]

The two stay apart, because their sum would round away what an offset in all logits leaves. The op
also measures each feature against its labels' weight rows, so that it can add their gradient into
its own ``dW``; autograd would build a second dense one.

A back end is a module with `saved_layouts`, `forward`, `Factors` and `backward`, as `blocked` is.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

BACKENDS = ("auto", "plain", "blocked", "triton")
# While a row's peak is in this range, unshifted exponentials and their reciprocal factors stay
# well inside the exponents that bfloat16 and float32 share.
UNSHIFTED = (-30.0, 50.0)

Layout = tuple[tuple[int | torch.SymInt, ...], torch.dtype]


class Spec(NamedTuple):
    """The settings of one call."""

    backend: str
    scale: float | None  # The length that features are set to; None leaves them.
    unit_weight: bool  # Score against weight rows of length 1.
    sub_centers: int
    ignore_index: int
    smoothing: bool  # Whether `Scores.spread` is wanted.
    dtype: torch.dtype  # The precision that the user chose for the products.
    budget: int  # Bytes allowed for everything that grows with B x C.
    keep: bool  # Whether a backward pass may follow, so that keeping scores can pay.
    defer: bool  # Whether an optimiser will take the weight's gradient as its factors.
    raw_best: bool = False  # Whether `Scores.best` is taken before the bend and the offsets.
    top_k: int = 0  # How many of each row's nearest rivals to pick out. It needs `raw_best`.
    bend: str = ""  # One of `bends`' kinds. It needs `raw_best`, and one label a row.
    power: float = 1.0  # Of a binary bend.
    true_slope: bool = True  # Whether a binary bend has its own derivative, or 1.
    recorded: bool = False  # Whether the call is of a kind that is replayed as a graph.

    @property
    def kept_budget(self) -> int:
        """The bytes for what forward keeps."""
        return self.budget - self.working_budget

    @property
    def working_budget(self) -> int:
        """The bytes for the classes in flight."""
        return self.budget // 4


class Problem(NamedTuple):
    """The tensors of one call."""

    features: Tensor  # (B, D), any floating dtype.
    weight: Tensor  # (C * K, D), any floating dtype.
    # (B,) or (2, B), int64. One that is ignored or is no class here masks nothing, and is
    # measured against class 0.
    labels: Tensor
    class_weight: Tensor | None  # (C,), in the working dtype, for `Scores.spread`; None is ones.
    offsets: Tensor | None = None  # (C,), likewise: added to the logits. Differentiable.
    terms: Tensor | None = None  # (4, B), likewise: the bend's numbers.


class Scored(NamedTuple):
    table: Tensor
    # With `Spec.top_k`: those rivals, (k, B) with -1 where there are too few, and their weight
    # rows, (k, B, D) in the working dtype.
    nearest: Tensor | None = None
    nearest_rows: Tensor | None = None


class Scores(NamedTuple):
    """The result, in float32 or better. A zero vector is perpendicular to everything."""

    # (B,). The first three are constants to autograd.
    peak: Tensor  # The best rival's logit, or `no_rival`.
    anchor: Tensor  # The first label's logit, without its offset.
    best: Tensor  # The peak, unless `Spec.raw_best`.
    log_total: Tensor  # log sum(exp(z - peak)) over the rivals; 0 if there are none.
    spread: Tensor  # sum(class_weight * (z - anchor)) over all classes; 0 without smoothing.
    feature_norm: Tensor
    # Shaped like the labels: the feature against its label's weight, or its nearest sub-centre.
    dot: Tensor
    cos: Tensor
    sin: Callable[[], Tensor]  # Exact even where the cosine rounds to 1. Many margins never ask.
    weight_norm: Tensor


# Back ends return the scores as one table, (ROW_FIELDS + LABEL_FIELDS * labels a row, B).
PEAK, ANCHOR, BEST, LOG_TOTAL, SPREAD, FEATURE_NORM = range(6)
ROW_FIELDS, LABEL_FIELDS = 6, 4


def table_rows(labels: Tensor) -> int:
    return ROW_FIELDS + LABEL_FIELDS * (1 if labels.ndim == 1 else labels.shape[0])


def as_table(by_row: list[Tensor], by_label: list[Tensor]) -> Tensor:
    if by_label[0].ndim == 1:
        return torch.stack([*by_row, *by_label])
    return torch.cat([torch.stack(by_row), *by_label])


def read_table(table: Tensor) -> Scores:
    """A table of one label a row may have its rows in any shape."""
    if table.shape[0] == ROW_FIELDS + LABEL_FIELDS:
        fields = table.unbind()
    else:
        fields = (*table[:ROW_FIELDS].unbind(), *table[ROW_FIELDS:].chunk(LABEL_FIELDS))
    peak, anchor, best, log_total, spread, feature_norm, dot, cos, sin, weight_norm = fields
    return Scores(
        peak.detach(), anchor.detach(), best.detach(), log_total, spread, feature_norm,
        dot, cos, lambda: sin, weight_norm,
    )  # fmt: skip


def no_rival(dtype: torch.dtype) -> float:
    """The peak of no classes. Finite, because -inf makes NaN gradients downstream."""
    return torch.finfo(dtype).min


def masked_labels(problem: Problem, spec: Spec) -> Tensor:
    """Return the labels, with -1 for those that mask nothing."""
    labels, count = problem.labels, problem.weight.shape[0] // spec.sub_centers
    return labels.masked_fill((labels == spec.ignore_index) | (labels < 0) | (labels >= count), -1)


def rows_of(classes: Tensor, sub_centers: int) -> Tensor:
    """Return the weight rows of ``classes``; sub-centres add a last axis."""
    if sub_centers == 1:
        return classes
    return classes.unsqueeze(-1) * sub_centers + torch.arange(sub_centers, device=classes.device)

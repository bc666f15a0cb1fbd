"""A small head's passes over its batch, around the products. See `largemargin.ops.rivals.small`.

The formulas are `largemargin.ops.rivals.geometry`'s. A gradient that is an empty vector is zeros.
"""

import numpy as np

from largemargin.ops.cpu.launch import Kernel
from largemargin.ops.cpu.numbers import (
    Array,
    Matrix,
    Part,
    Vector,
    compiled,
    distance,
    divisor,
    dot,
    exp,
    largest,
    like,
    normal,
    rounded,
    share,
    total,
    widened,
)
from largemargin.ops.rivals.contract import (
    ANCHOR,
    FEATURE_NORM,
    LOG_TOTAL,
    PEAK,
    ROW_FIELDS,
    SPREAD,
)
from largemargin.ops.rivals.numba.weight_kernels import projection

DOT, COS, SIN, WEIGHT_NORM = range(ROW_FIELDS, ROW_FIELDS + 4)


@compiled
def _is_class(label: int, classes: int, ignored: int) -> bool:
    return 0 <= label < classes and label != ignored


@compiled
def _entry(values: Vector, at: int, otherwise: int) -> float:
    return values[at] if len(values) else values.dtype.type(otherwise)


@Kernel
def score(
    part: Part, features: Array, weight: Array, labels: Array, ignored: int, products: Array,
    scale: float, unit_features: bool, unit_weight: bool, offsets: Vector, smoothing: bool,
    class_weight: Vector, shares: Array, table: Array,
) -> None:  # fmt: skip
    """Write the table but for `BEST`, and ``exp(logit - peak)`` (B, C) with 0 for the labels."""
    classes = len(weight)
    for b in share(part, len(features)):
        is_class = _is_class(labels[b], classes, ignored)
        x, w, row = features[b], weight[labels[b] if is_class else 0], shares[b]
        x_norm, w_norm, inner = np.sqrt(dot(x, x)), np.sqrt(dot(w, w)), dot(x, w)
        x_divisor, w_divisor = divisor(x_norm, np.inf), divisor(w_norm, 1)
        across = distance(x, w, inner / w_divisor / w_divisor)
        table[FEATURE_NORM, b], table[WEIGHT_NORM, b], table[DOT, b] = x_norm, w_norm, inner
        table[COS, b] = inner / w_divisor / x_divisor
        table[SIN, b] = across / x_divisor if x_norm != 0 else 1
        anchor = inner / w_divisor if unit_weight else inner
        table[ANCHOR, b] = anchor / x_divisor * like(scale, inner) if unit_features else anchor

        for c in range(classes):
            row[c] = widened(products[b, c]) * like(scale, inner) + _entry(offsets, c, 0)
        table[SPREAD, b] = total(row, table[ANCHOR, b], class_weight) if smoothing else 0
        if is_class:
            row[labels[b]] = -np.inf
        table[PEAK, b] = peak = max(largest(row), np.finfo(row.dtype).min)
        for c in range(classes):
            row[c] = exp(row[c] - peak)
        table[LOG_TOTAL, b] = np.log(np.maximum(total(row, 0.0, row[:0]), 1.0))


@Kernel
def products_grad(
    part: Part, shares: Array, table: Array, scale: float, class_weight: Vector,
    of_log_total: Vector, of_spread: Vector, out: Array,
) -> None:  # fmt: skip
    """Write the gradient of the products (B, C)."""
    factor = shares.dtype.type(scale)
    for b in share(part, len(shares)):
        of_share = _entry(of_log_total, b, 0) * np.exp(-table[LOG_TOTAL, b]) * factor
        of_all = _entry(of_spread, b, 0) * factor
        for c in range(shares.shape[1]):
            grad = shares[b, c] * of_share + _entry(class_weight, c, 1) * of_all
            out[b, c] = rounded(normal(grad), out)


@compiled
def _project_(grad: Array, row: Array, has_direction: bool) -> None:
    factor, along = projection(grad, row, False)
    factor = factor if has_direction else like(0, factor)
    for d in range(len(row)):
        grad[d] = factor * (grad[d] - along * row[d])


@compiled
def _add_(grad: Array, x: Array, w: Array, across: Array, of: Array) -> None:
    """Add ``of`` times the normal, the feature and the row; the first is ``(x - a w) b``."""
    for d in range(len(x)):
        grad[d] += (x[d] - across[0] * w[d]) * across[1] * of[0] + x[d] * of[1] + w[d] * of[2]


@Kernel
def finish(
    part: Part, features: Array, weight: Array, labels: Array, ignored: int, table: Array,
    unit_features: bool, unit_weight: bool, of_feature_norm: Vector, of_dot: Vector, of_cos: Vector,
    of_sin: Vector, of_weight_norm: Vector, grad_features: Matrix, grad_weight: Matrix,
) -> None:  # fmt: skip
    """Turn the operands' gradients into those of the inputs. One that has no rows is skipped."""
    own_features, own_rows = share(part, len(grad_features)), share(part, len(grad_weight))
    if unit_weight:
        for r in own_rows:
            _project_(grad_weight[r], weight[r], True)
    for b in range(len(features)):
        r = labels[b] if _is_class(labels[b], len(weight), ignored) else 0
        x, w, x_norm = features[b], weight[r], table[FEATURE_NORM, b]
        x_divisor, w_divisor = divisor(x_norm, np.inf), divisor(table[WEIGHT_NORM, b], 1)
        cos, sin, of_inner = table[COS, b], table[SIN, b], _entry(of_dot, b, 0)
        of_angle = _entry(of_sin, b, 0) * cos - _entry(of_cos, b, 0) * sin
        across = table[DOT, b] / w_divisor / w_divisor, like(1, sin) / divisor(sin * x_norm, np.inf)
        if own_features.start <= b < own_features.stop:
            if unit_features:
                _project_(grad_features[b], x, x_norm != 0)
            turn, of_x = of_angle / x_divisor, _entry(of_feature_norm, b, 0) / x_divisor
            of = turn * cos, of_x, of_inner - turn * (sin / w_divisor)
            _add_(grad_features[b], x, w, across, of)
        if own_rows.start <= r < own_rows.stop:
            of = -of_angle / w_divisor, of_inner, _entry(of_weight_norm, b, 0) / w_divisor
            _add_(grad_weight[r], x, w, across, of)

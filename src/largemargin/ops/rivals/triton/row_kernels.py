"""Kernels that hold whole rows: one begins a step, and one finishes the features' gradient."""

import triton
import triton.language as tl

from largemargin.ops.rivals.triton.tiles import (
    ANCHOR,
    FEATURE_NORM,
    ROW_FIELDS,
    inverse,
    length,
    load_rows,
    load_tile,
    store_tile,
)


@triton.jit
def _across(x: tl.tensor, own: tl.tensor, dot: tl.tensor, of_weight: tl.tensor) -> tl.tensor:
    """The part of each feature that is perpendicular to its weight row."""
    return x - own * (dot * of_weight * of_weight)[:, None]


# Everything before the first product, in one launch.
#
# Grid       (tiles of features + tiles of weight rows,)
# Writes     cast (padded, PITCH): the scaled features in the products' dtype, with zeros around.
#            staged (C * K, PITCH) likewise, if given; of length 1 if UNIT. Inverses (C * K,).
#            The table's anchor, feature norm and label fields.
#            indices (2, LABELS, B): the labels, -1 where they mask nothing; and their weight rows.
# Traps      A label that is no class reads class 0, so it is safe until the tail refuses it.
@triton.jit(do_not_specialize=["batch", "num_classes", "ignore_index"])
def prepare_kernel(
    features: tl.tensor,
    weight: tl.tensor,
    labels: tl.tensor | None,
    cast: tl.tensor,
    staged: tl.tensor | None,
    inverses: tl.tensor | None,
    table: tl.tensor | None,
    indices: tl.tensor | None,
    scale: tl.tensor | None,
    batch: tl.tensor,
    padded: tl.tensor,
    num_classes: tl.tensor,
    ignore_index: tl.tensor,
    feature_stride: tl.tensor,
    feature_step: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    LABELS: tl.constexpr,
    UNIT: tl.constexpr,
    SUB_CENTERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    feature_tiles = tl.cdiv(padded, BLOCK_B)
    if tl.program_id(0) < feature_tiles:
        first = tl.program_id(0) * BLOCK_B
        rows = first + tl.arange(0, BLOCK_B)
        present = rows < batch
        x = load_rows(features, rows, present, feature_stride, feature_step, WIDTH, BLOCK_D)
        norm = length(x)
        of_feature = inverse(norm, 0.0)
        to_logit = tl.full((BLOCK_B,), 1.0, tl.float32)
        if scale is not None:
            to_logit = of_feature * scale
        store_tile(cast, first, 0, padded, PITCH, x * to_logit[:, None])
        for slot in tl.static_range(LABELS):
            label = tl.load(labels + slot * batch + rows, mask=present, other=-1)
            is_class = (label >= 0) & (label < num_classes) & (label != ignore_index)
            label = tl.where(is_class, label, -1).to(tl.int32)
            pick = tl.maximum(label, 0) * SUB_CENTERS
            if SUB_CENTERS > 1:
                first_centre, best = pick, tl.full((BLOCK_B,), float("-inf"), tl.float32)
                for centre in range(SUB_CENTERS):
                    at = first_centre + centre
                    row = load_rows(weight, at, present, weight_stride, weight_step, WIDTH, BLOCK_D)
                    logit = tl.sum(x * row, axis=1)
                    if UNIT:
                        logit *= inverse(length(row), 1.0)
                    pick, best = tl.where(logit > best, at, pick), tl.maximum(logit, best)
            own = load_rows(weight, pick, present, weight_stride, weight_step, WIDTH, BLOCK_D)
            dot, own_norm = tl.sum(x * own, axis=1), length(own)
            of_weight = inverse(own_norm, 1.0)
            sin = tl.where(norm == 0, 1.0, length(_across(x, own, dot, of_weight)) * of_feature)
            fields = table + (ROW_FIELDS + slot) * batch + rows
            tl.store(fields, dot, mask=present)
            tl.store(fields + LABELS * batch, dot * of_weight * of_feature, mask=present)
            tl.store(fields + 2 * LABELS * batch, sin, mask=present)
            tl.store(fields + 3 * LABELS * batch, own_norm, mask=present)
            tl.store(indices + slot * batch + rows, label, mask=present)
            tl.store(indices + (LABELS + slot) * batch + rows, pick, mask=present)
            if slot == 0:
                anchor = dot * to_logit * of_weight if UNIT else dot * to_logit
                tl.store(table + ANCHOR * batch + rows, anchor, mask=present)
                tl.store(table + FEATURE_NORM * batch + rows, norm, mask=present)
    elif staged is not None or UNIT:
        start, count = (tl.program_id(0) - feature_tiles) * BLOCK_R, num_classes * SUB_CENTERS
        index = start + tl.arange(0, BLOCK_R)
        w = load_rows(weight, index, index < count, weight_stride, weight_step, WIDTH, BLOCK_D)
        if UNIT:
            factor = inverse(length(w), 1.0)
            tl.store(inverses + index, factor, mask=index < count)
            w *= factor[:, None]
        if staged is not None:
            store_tile(staged, start, 0, count, PITCH, w)


# The features' gradient, and that of their labels' weight rows: `geometry.measure_backward`, plus
# the rivals' part.
#
# Grid       (tiles of features,)
# Reads      rivals (padded, PITCH): the gradient of the scaled features, up to factors (padded,).
# Writes     grad_features (B, D), in the features' dtype; grad_rows (LABELS * B, D), float32.
@triton.jit(do_not_specialize=["batch"])
def finish_kernel(
    features: tl.tensor,
    weight: tl.tensor,
    indices: tl.tensor,
    table: tl.tensor,
    grad: tl.tensor,
    rivals: tl.tensor | None,
    factors: tl.tensor,
    grad_features: tl.tensor | None,
    grad_rows: tl.tensor | None,
    scale: tl.tensor | None,
    batch: tl.tensor,
    feature_stride: tl.tensor,
    feature_step: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    LABELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_B
    rows = first + tl.arange(0, BLOCK_B)
    present = rows < batch
    x = load_rows(features, rows, present, feature_stride, feature_step, WIDTH, BLOCK_D)
    of_feature = inverse(tl.load(table + FEATURE_NORM * batch + rows, present, 0.0), 0.0)
    direction = x * of_feature[:, None]
    dx = direction * tl.load(grad + FEATURE_NORM * batch + rows, present, 0.0)[:, None]
    if rivals is not None:
        pull = load_tile(rivals, first, 0, batch, PITCH, BLOCK_B, BLOCK_D)
        pull *= tl.load(factors + rows, present, 0.0)[:, None]
        if scale is not None:
            pull -= direction * tl.sum(pull * direction, axis=1)[:, None]
            pull *= (of_feature * scale)[:, None]
        dx += pull
    for slot in tl.static_range(LABELS):
        pick = tl.load(indices + (LABELS + slot) * batch + rows, present, 0)
        own = load_rows(weight, pick, present, weight_stride, weight_step, WIDTH, BLOCK_D)
        at, apart = (ROW_FIELDS + slot) * batch + rows, LABELS * batch
        dot, of_dot = tl.load(table + at, present, 0.0), tl.load(grad + at, present, 0.0)
        cos = tl.load(table + at + apart, present, 0.0)
        sin = tl.load(table + at + 2 * apart, present, 0.0)
        of_weight = inverse(tl.load(table + at + 3 * apart, present, 0.0), 1.0)
        of_angle = tl.load(grad + at + 2 * apart, present, 0.0) * cos
        of_angle -= tl.load(grad + at + apart, present, 0.0) * sin
        across = _across(x, own, dot, of_weight)
        normal = across * inverse(length(across), 0.0)[:, None]
        turn = of_angle * of_feature
        dx += normal * (turn * cos)[:, None] + own * (of_dot - turn * sin * of_weight)[:, None]
        if grad_rows is not None:
            along = tl.load(grad + at + 3 * apart, present, 0.0) * of_weight
            dw = x * of_dot[:, None] + own * along[:, None]
            dw -= normal * (of_angle * of_weight)[:, None]
            store_tile(grad_rows, slot * batch + first, 0, (slot + 1) * batch, WIDTH, dw)
    if grad_features is not None:
        store_tile(grad_features, first, 0, batch, WIDTH, dx)

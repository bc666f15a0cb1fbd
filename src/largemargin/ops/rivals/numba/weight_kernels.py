"""One pass each over the products' operands and results: unit rows, their gradient, and sums."""

import numpy as np

from largemargin.ops.cpu.launch import Kernel
from largemargin.ops.cpu.numbers import (
    Array,
    Part,
    compiled,
    divisor,
    dot,
    like,
    read_ahead,
    rounded,
    share,
    widened,
)


@compiled
def inverse_norm(row: Array) -> float:
    norm = np.sqrt(dot(row, row))
    return like(1, norm) / divisor(norm, 1)


@Kernel
def to_unit(part: Part, rows: Array, unit: Array, inverses: Array | None) -> None:
    """Write the rows times their inverse norms, and those (count, 1) if asked."""
    for r in share(part, len(rows)):
        read_ahead(rows[r])
        inverse = inverse_norm(rows[r])
        for d in range(rows.shape[1]):
            unit[r, d] = rounded(widened(rows[r, d]) * inverse, unit)
        if inverses is not None:
            inverses[r, 0] = inverse


@compiled
def projection(product: Array, row: Array, divided: bool) -> tuple[float, float]:
    """Return ``a, b`` such that the row's gradient is ``a * (product - b * row)``."""
    inverse = inverse_norm(row)
    return like(1, inverse) if divided else inverse, dot(product, row) * inverse * inverse


@Kernel
def project(part: Part, product: Array, weight: Array, divided: bool, out: Array) -> None:
    """Write the gradient of the rows from that of their directions."""
    for r in share(part, len(weight)):
        read_ahead(weight[r])
        factor, along = projection(product[r], weight[r], divided)
        for d in range(weight.shape[1]):
            across = widened(product[r, d]) - along * widened(weight[r, d])
            out[r, d] = rounded(factor * across, out)


@Kernel
def add_all(part: Part, matrices: Array, total: Array) -> None:
    """Add matrices (count, N, M) of any dtype to their total (N, M)."""
    for r in share(part, len(total)):
        for matrix in matrices:
            for at in range(total.shape[1]):
                total[r, at] += widened(matrix[r, at])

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


@compiled
def write_unit(row: Array, out: Array) -> float:
    """Write the row times its inverse norm, and return that."""
    inverse = inverse_norm(row)
    for d in range(len(row)):
        out[d] = rounded(widened(row[d]) * inverse, out)
    return inverse


@Kernel
def to_unit(part: Part, rows: Array, unit: Array, inverses: Array | None) -> None:
    """Write the rows times their inverse norms, and those (count, 1) if asked."""
    for r in share(part, len(rows)):
        read_ahead(rows[r])
        inverse = write_unit(rows[r], unit[r])
        if inverses is not None:
            inverses[r, 0] = inverse


@compiled
def projection(product: Array, row: Array, divided: bool) -> tuple[float, float]:
    """Return ``a, b`` such that the row's gradient is ``a * (product - b * row)``."""
    inverse = inverse_norm(row)
    return like(1, inverse) if divided else inverse, dot(product, row) * inverse * inverse


@compiled
def write_projected(product: Array, row: Array, divided: bool, out: Array) -> None:
    factor, along = projection(product[: len(row)], row, divided)
    for d in range(len(row)):
        out[d] = rounded(factor * (widened(product[d]) - along * widened(row[d])), out)


@Kernel
def project(part: Part, product: Array, weight: Array, divided: bool, out: Array) -> None:
    """Write the gradient of the rows from that of their directions."""
    for r in share(part, len(weight)):
        read_ahead(weight[r])
        write_projected(product[r], weight[r], divided, out[r])


@Kernel
def add_all(part: Part, matrices: Array, total: Array) -> None:
    """Add matrices (count, N, M) of any dtype to their total (N, M)."""
    for r in share(part, len(total)):
        for matrix in matrices:
            for at in range(total.shape[1]):
                total[r, at] += widened(matrix[r, at])

"""Products in bfloat16 with the pass before or after them, where `cpu.has_panels`.

The right operand comes as `panels.panels_of`. Sums are in float32, and rounded once.
"""

from largemargin.ops.cpu.launch import Kernel
from largemargin.ops.cpu.numbers import Array, Part, compiled, converted, share
from largemargin.ops.cpu.panels import ROWS, multiply, room_for, span, turned_product
from largemargin.ops.rivals.numba.weight_kernels import write_projected, write_unit


@compiled
def _copy(row: Array, out: Array) -> None:
    for at in range(min(len(row), len(out))):
        out[at] = converted(row[at], out)


@Kernel
def product(
    part: Part, rows: Array, panels: Array, inverses: Array | None, cast: Array | None, out: Array
) -> None:
    """Write ``rows @ right``. Given ``inverses`` (count, 1), the rows are set to length 1 first.

    Write those, and in any ``cast`` the rows as they were multiplied.
    """
    (left, sums), own = room_for(panels), share(part, len(rows))
    for first in range(own.start, own.stop, ROWS):
        stop = min(first + ROWS, own.stop)
        for r in range(first, stop):
            if inverses is None:
                _copy(rows[r], left[r - first])
            else:
                inverses[r, 0] = write_unit(rows[r], left[r - first])
        of_cast = span(out[:0]) if cast is None else span(cast[first:stop])
        soon = span(rows[stop : stop + ROWS]), span(out[first:stop]), of_cast
        multiply(left, panels, sums, soon)
        for r in range(first, stop):
            _copy(sums[r - first], out[r])
            if cast is not None:
                _copy(left[r - first], cast[r])


@Kernel
def projected_product(part: Part, values: Array, panels: Array, weight: Array, out: Array) -> None:
    """Write the gradient of the weight's rows, if ``values @ right`` is their directions'."""
    (left, sums), own = room_for(panels), share(part, len(values))
    for first in range(own.start, own.stop, ROWS):
        stop = min(first + ROWS, own.stop)
        for r in range(first, stop):
            _copy(values[r], left[r - first])
        soon = span(values[stop : stop + ROWS]), span(weight[first:stop]), span(out[first:stop])
        multiply(left, panels, sums, soon)
        for r in range(first, stop):
            write_projected(sums[r - first], weight[r], False, out[r])


@Kernel
def partial_products(part: Part, left: Array, right: Array, out: Array) -> None:
    """Write matrices whose sum is ``left.T @ right``, each from its share of the rows."""
    for piece in share(part, len(out)):
        own = share((piece, len(out)), len(left))
        sums = turned_product(left[own.start : own.stop], right[own.start : own.stop])
        for r in range(out.shape[1]):
            _copy(sums[r], out[piece, r])

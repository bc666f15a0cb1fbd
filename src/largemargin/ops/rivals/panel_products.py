"""A step's products of bfloat16 by our own kernels, on a CPU that `cpu.has_panels`."""

import torch
from torch import Tensor

from largemargin.ops import cpu
from largemargin.ops.products import partial_products

_KERNELS = "ops.rivals.numba.product_kernels"
# With fewer rows to a thread, or more sums than its cache holds, the library is faster.
_FEWEST_ROWS, _MOST_SUMS = 256, 2**18


class PanelProducts:
    """Launches `product_kernels`, and lays out each right operand once for all the blocks."""

    def __init__(self) -> None:
        self._kernels = cpu.kernels(_KERNELS)
        self._latest: list[tuple[Tensor, Tensor]] = []

    def product(
        self,
        rows: Tensor,
        right: Tensor,
        out: Tensor,
        inverses: Tensor | None = None,
        cast: Tensor | None = None,
    ) -> Tensor:
        """Write ``rows @ right``; with ``inverses``, of unit rows."""
        size = rows.numel() + out.numel()
        self._kernels.product(size, rows, self._panels(right), inverses, cast, out)
        return out

    def projected_product(self, values: Tensor, right: Tensor, weight: Tensor, out: Tensor) -> None:
        """Write the gradient of the weight's rows, if ``values @ right`` is their directions'."""
        size = values.numel() + out.numel()
        self._kernels.projected_product(size, values, self._panels(right), weight, out)

    def partial_products(self, left: Tensor, right: Tensor) -> Tensor:
        """Return matrices whose sum is ``left.T @ right``."""
        threads, shape = torch.get_num_threads(), (left.shape[1], right.shape[1])
        if len(left) < _FEWEST_ROWS * threads or shape[0] * shape[1] > _MOST_SUMS:
            return partial_products(left, right)
        parts = left.new_empty(threads, *shape, dtype=torch.float32)
        self._kernels.partial_products(left.numel() + right.numel(), left, right, parts)
        return parts

    def _panels(self, right: Tensor) -> Tensor:
        for source, panels in self._latest:
            if source is right:
                return panels
        panels = cpu.kernels("ops.cpu.panels").panels_of(right)
        self._latest = [(right, panels), *self._latest[:1]]  # Two take turns in a recomputation.
        return panels

"""How one call is laid out on the GPU, and the launches that `step` and `top` share."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from largemargin.ops import gpu
from largemargin.ops.rivals import bends
from largemargin.ops.rivals.contract import Spec
from largemargin.ops.rivals.triton.products import float32_product, recordable_product
from largemargin.ops.rivals.triton.row_kernels import prepare_kernel

TILE_CLASSES = 128
# Descriptors make a kernel a fifth faster and its launch 18 us slower, unless it is replayed.
_FEWEST_LOGITS_FOR_DESCRIPTORS = 2**26


class Plan:
    """The sizes of one call. They may be symbolic until something is launched."""

    def __init__(self, features: Tensor, weight: Tensor, labels_a_row: int, spec: Spec) -> None:
        self.features, self.weight, self.labels_a_row = features, weight, labels_a_row
        self.spec, self.centres = spec, spec.sub_centers
        self.batch, self.width = features.shape
        self.classes = weight.shape[0] // self.centres
        # Sub-centres and bends hold more than one tile in registers.
        self.tile_rows = 128 if self.centres == 1 and not spec.bend else 64
        # Rows of 16 bytes' multiples keep cuBLAS on its fast kernels. A tile of one sub-centre
        # may not overhang into the next.
        self.pitch = _round_up(self.width, 8)
        self.padded = _round_up(self.batch, 16 if self.centres == 1 else self.tile_rows)
        self.fields = 2 + (spec.smoothing or bends.is_binary(spec)) + spec.raw_best
        # Float32 products are cuBLAS's, which is faster at them; the kernels read its logits.
        self.stored = spec.dtype == torch.float32
        # Whether backward's products can take the kept values as they are.
        self.direct = spec.dtype == torch.bfloat16 and not spec.smoothing
        self.product = recordable_product if spec.recorded else float32_product

    @property
    def needs_staging(self) -> bool:
        weight = self.weight
        aligned = self.pitch == self.width and weight.storage_offset() % 8 == 0
        ready = aligned and weight.dtype == self.spec.dtype and weight.is_contiguous()
        # Values that are divided by a row's length would leave float16's range.
        return not ready or (self.spec.unit_weight and weight.dtype == torch.float16)

    @property
    def scales_logits(self) -> bool:
        """Whether rows are used as they are, and logits and values divided by their lengths."""
        return self.spec.unit_weight and not self.needs_staging

    def kept_tiles(self) -> Any:
        """How many tiles of classes forward keeps for backward."""
        # A pass over kept values could not tell a bend's slope, or from a 0 the best sub-centre.
        is_lost = self.spec.bend or (self.spec.smoothing and self.centres > 1)
        if not self.spec.keep or (is_lost and not (self.stored or self.direct)):
            return 0
        room = self.spec.kept_budget
        return torch.sym_min(tiles_of(self.classes), room // self._tile_bytes(self.spec.dtype))

    def run_classes(self, dtype: torch.dtype | None) -> int:
        """How many classes to take at a time, when their values are written in ``dtype``."""
        return max(self.spec.working_budget // self._tile_bytes(dtype), 1) * TILE_CLASSES

    def prepare(
        self,
        labels: Tensor | None,
        outputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    ) -> None:
        """Launch `prepare_kernel` for its outputs: cast, staged, inverses, table and indices."""
        (cast, staged, inverses, table, indices), staging = outputs, outputs[1] is not self.weight
        block_d, block_b, block_r = self.row_blocks()
        reads_rows = staging or self.spec.unit_weight
        programs = -(-self.padded // block_b) + -(-len(self.weight) // block_r) * reads_rows
        prepare_kernel[(programs,)](
            self.features, self.weight, labels, cast, staged if staging else None,
            inverses if self.spec.unit_weight else None, table, indices, self.spec.scale,
            self.batch, self.padded, self.classes, self.spec.ignore_index,
            *self.features.stride(), *self.weight.stride(), self.labels_a_row,
            self.spec.unit_weight, self.centres, self.width, self.pitch, block_b, block_r, block_d,
        )  # fmt: skip

    def row_blocks(self) -> tuple[int, int, int]:
        """The row kernels' width, and how many features or weight rows a program takes."""
        block_d = gpu.next_power_of_2(self.pitch)
        return block_d, max(1024 // block_d, 1), max(4096 // block_d, 1)

    def tile_depth(self) -> int:
        return min(max(gpu.next_power_of_2(self.pitch), 16), 64)

    def launch_tiles(
        self, kernel: Any, programs: int, arguments: tuple[object, ...], run: range, stored: bool
    ) -> None:
        """Launch a kernel of `tile_kernels` with ``programs`` for each tile of rows."""
        spec = self.spec
        kernel[(-(-self.padded // self.tile_rows) * programs,)](
            *arguments, self.batch, self.padded, run.start, len(run), stored, self.direct,
            spec.smoothing, spec.raw_best, bends.KINDS.index(spec.bend), spec.power,
            spec.true_slope, self.fields, self.labels_a_row, self.centres, self.pitch,
            self.tile_rows, TILE_CLASSES, self.tile_depth(),
            num_warps=8 if stored or bends.is_binary(spec) else 4, num_stages=3,
        )  # fmt: skip

    def operands(self, cast: Tensor, staged: Tensor, run: range) -> tuple[object, object]:
        """The two sides of the kernels' own product."""
        depth, by_class = self.tile_depth(), self.rows(staged, run).view(len(run), -1)
        return self.tiled(cast, self.tile_rows, depth), self.tiled(by_class, TILE_CLASSES, depth)

    def tiled(self, matrix: Tensor, rows: int, columns: int) -> object:
        """Return a dense matrix as the kernels' `load_tile` and `store_tile` take it."""
        is_large = self.padded * self.weight.shape[0] >= _FEWEST_LOGITS_FOR_DESCRIPTORS
        if (
            (is_large or self.spec.recorded)
            and gpu.card_of(matrix.device).has_descriptors
            and matrix.shape[1] * matrix.itemsize % 16 == 0
        ):
            return TensorDescriptor.from_tensor(matrix, [rows, columns])
        return matrix

    def rows(self, matrix: Tensor, run: range) -> Tensor:
        """The run's rows of a tensor that has one for each of the weight's."""
        first, stop = run.start * self.centres, run.stop * self.centres
        return matrix if stop - first == len(matrix) else matrix[first:stop]

    def divisors(self, inverses: Tensor, run: range) -> Tensor | None:
        """The tile kernels' ``inverses``."""
        return self.rows(inverses, run) if self.scales_logits else None

    def values(self, flat: Tensor, run: range) -> Tensor:
        """The run's part of a flat buffer of values, (rows, padded)."""
        rows, first = len(run) * self.centres, run.start * self.centres * self.padded
        return flat.as_strided((rows, self.padded), (self.padded, 1), flat.storage_offset() + first)

    def _tile_bytes(self, dtype: torch.dtype | None) -> Any:
        values = 0 if dtype is None else TILE_CLASSES * self.centres * dtype.itemsize
        return self.padded * (values + 4 * self.fields)


def runs(first: int, stop: int, size: int) -> Iterator[range]:
    return (range(start, min(start + size, stop)) for start in range(first, stop, size))


def members_of(tiles: Tensor) -> Tensor:
    """Return the classes (B, k * TILE_CLASSES) of tiles (B, k)."""
    within = torch.arange(TILE_CLASSES, device=tiles.device)
    return within.add(tiles.unsqueeze(2), alpha=TILE_CLASSES).flatten(1)


def tiles_of(classes: int) -> int:
    return (classes + TILE_CLASSES - 1) // TILE_CLASSES


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple

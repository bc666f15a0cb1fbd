"""The softmax layer and its cross-entropy, forward and backward, beside PyTorch's."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.report import Result, ratio, table
from benchmarks.timing import DEVICE, ON_GPU, median_ms
from benchmarks.work import check_agreement
from largemargin import softmax, softmax_cross_entropy

_BATCHES = (16, 8) if ON_GPU else (2, 1)
SHAPES = [(256, 10), (1024, 10575), (_BATCHES[0], 21, 512, 512), (_BATCHES[1], 150, 256, 256)]
# Along axis 1 these are long rows, middling rows, many strided classes, and one long column each.
GPU_SHAPES = [(4096, 65536), (32768, 1000), (256, 1000, 14, 14), (1, 32768, 4096)]


def run() -> Result:
    rows = [row for shape in SHAPES + GPU_SHAPES * ON_GPU for row in _rows(shape)]
    return Result(f"Float32 along axis 1, in milliseconds.\n\n{table(rows)}")


def _rows(shape: tuple[int, ...]) -> list[dict[str, object]]:
    x = torch.randn(shape, device=DEVICE, requires_grad=True)
    upstream, spare = torch.randn_like(x), torch.zeros_like(x)
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), device=DEVICE)

    def both_ways(function, argument, upstream=None):
        out = function(x, argument)
        return [out.detach(), *torch.autograd.grad(out, x, upstream)]

    # The least that each must move, in copies of x: a read or a write is half of one.
    layers = {
        "softmax": (softmax, torch.softmax, (1, upstream), 2.5),
        "cross-entropy": (softmax_cross_entropy, F.cross_entropy, (labels,), 1.5),
    }
    rows = []
    for name, (ours, theirs, arguments, copies) in layers.items():
        runs = {"Ours": partial(both_ways, ours, *arguments)}
        runs["PyTorch"] = partial(both_ways, theirs, *arguments)
        check_agreement(name, runs["Ours"](), runs["PyTorch"]())
        ms = median_ms({**runs, "Copy of the bytes": lambda: spare.copy_(upstream)}, seconds=1.5)
        ms["Copy of the bytes"] *= copies
        speed = ratio(ms["PyTorch"], ms["Ours"])
        rows.append({"Layer": name, "Shape": shape, **ms, "PyTorch / ours": speed})
    return rows

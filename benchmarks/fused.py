"""A whole step with its update, by our fused optimisers and by PyTorch's: time and memory."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.report import Result, ratio, table
from benchmarks.timing import DTYPE, ON_GPU, Run, autocast, median_ms, peak_mib
from benchmarks.work import Shape, batch_for, head_for
from largemargin.ops.gpu import default_budget
from largemargin.optim import FusedAdamW, FusedSGD

SHAPES = [Shape(128, 192, 5994), Shape(256, 512, 93431), Shape(256, 128, 1_000_000)]
GPU_SHAPES = [Shape(1024, 512, 360232), Shape(512, 512, 2059906)]
GPU_TARGETS = {torch.float32: 2, torch.bfloat16: 3}  # At the last shape, over the compiled head.
MEMORY_SHAPE, LARGEST = Shape(256, 512, 2_000_000), Shape(64, 128, 30_000_000)
MOST_BYTES = {torch.float32: 8.5, torch.bfloat16: 4.5}
STEPS = 3
SGD = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 5e-4}
OPTIMIZERS = {
    "SGD": (partial(FusedSGD, **SGD), partial(torch.optim.SGD, **SGD, fused=True)),
    "AdamW": (FusedAdamW, partial(torch.optim.AdamW, fused=True)),
}


def run() -> Result:
    rows, misses = [], []
    for shape in GPU_SHAPES if ON_GPU else SHAPES:
        for name in OPTIMIZERS:
            ms = _times(shape, name)
            row: dict[str, object] = {"B, D, C": shape, "Optimiser": name, **ms}
            is_held = ON_GPU and shape == GPU_SHAPES[-1] and name == "SGD"
            for dtype, ours in zip(GPU_TARGETS, ("Fused", "Fused, bfloat16"), strict=True):
                dense = ms["Compiled" if is_held else ours.replace("Fused", "Dense")]
                row[ours] = f"{ms[ours]:.{2 if ms[ours] < 100 else 0}f} ({ratio(dense, ms[ours])})"
                if dense < ms[ours] * (GPU_TARGETS[dtype] if is_held else 1):
                    misses.append(f"{ours}: {name} at {shape}")
            rows.append(row)
    return Result(f"ArcFace, in milliseconds.\n\n{table(rows)}", misses=misses)


def run_memory() -> Result:
    rows, misses = [], []
    for shape, dtype in [*product([MEMORY_SHAPE], MOST_BYTES), (LARGEST, torch.bfloat16)]:
        losses: list[Tensor] = []
        peak = peak_mib(partial(_train_new_head, shape, dtype, losses))
        budget = default_budget(losses[0])
        beyond = (peak * 2**20 - budget) / (shape.classes * shape.width)
        if beyond > MOST_BYTES[dtype]:
            misses.append(f"{dtype} at {shape}")
        rows.append(
            {
                "B, D, C": shape,
                "Weight": str(dtype).removeprefix("torch."),
                "Peak MiB": peak,
                "Bytes a weight, beyond the budget": beyond,
                f"Loss on one batch, steps 1 and {STEPS}": f"{losses[0]:.1f}, {losses[-1]:.1f}",
            }
        )
    return Result(f"ArcFace and `FusedSGD` with momentum.\n\n{table(rows)}", misses=misses)


def _train_new_head(shape: Shape, dtype: torch.dtype, losses: list[Tensor]) -> None:
    x, labels = batch_for(shape)
    head = head_for(shape, peers.MARGINS["ArcFace"], dtype=dtype)
    step = _training(lambda: head(x.to(dtype), labels), FusedSGD(head, **SGD | {"lr": 0.1}))
    losses.extend(step() for _ in range(STEPS))


def _times(shape: Shape, name: str) -> dict[str, float]:
    """One dtype's contenders at a time, as all their weights might not fit together."""
    (ours, theirs), (x, labels), ms = OPTIMIZERS[name], batch_for(shape), {}
    for dtype, suffix in [(torch.float32, ""), (torch.bfloat16, ", bfloat16")]:
        heads = [head_for(shape, peers.MARGINS["ArcFace"], dtype=dtype) for _ in range(2)]
        losses = [partial(head, x.detach().to(dtype).requires_grad_(), labels) for head in heads]
        runs = {
            f"Dense{suffix}": _training(losses[0], theirs(heads[0].parameters())),
            f"Fused{suffix}": _training(losses[1], ours(heads[1])),
        }
        ms |= median_ms(runs, seconds=2)
        del heads, losses, runs
    if ON_GPU:
        weight = head_for(shape, peers.MARGINS["ArcFace"]).weight
        compiled = torch.compile(partial(peers.hand_written_arcface, put=peers.select))
        step = _training(partial(compiled, x, weight, labels), theirs([weight]))
        ms |= median_ms({"Compiled": step}, seconds=2)
    return ms


def _training(loss_of: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> Run:
    def train() -> Tensor:
        with autocast(DTYPE):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train

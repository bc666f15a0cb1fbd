"""A whole step with its update: sampled classes, all of them, and a hand-written Partial FC."""

import torch

from benchmarks import peers
from benchmarks.report import Result, ratio, table
from benchmarks.timing import DEVICE, Run, autocast, median_ms
from benchmarks.work import Shape, batch_for, head_for
from largemargin.optim import SparseAdamW, SparseSGD

SHAPE = Shape(256, 128, 1_000_000)
RATE = 0.1
TARGETS = {"Rate 1": 6, "Hand-written": 2}
OPTIMIZERS = {
    "SGD with momentum": (SparseSGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 5e-4}),
    "AdamW": (SparseAdamW, torch.optim.AdamW, {}),
}


def run() -> Result:
    rows, misses = [], []
    for name in OPTIMIZERS:
        ms = _times(name)
        ours, ratios = ms[f"Rate {RATE}"], {}
        for other, target in TARGETS.items():
            ratios[f"{other} / ours"] = ratio(ms[other], ours)
            if ms[other] < target * ours:
                misses.append(f"{name}: {target}x over {other}")
        rows.append({"Optimiser": name, **ms, **ratios})
    return Result(f"ArcFace at B, D, C = {SHAPE}, in milliseconds.\n\n{table(rows)}", misses=misses)


def _times(name: str) -> dict[str, float]:
    (sparse, dense, settings), margin = OPTIMIZERS[name], peers.MARGINS["ArcFace"]
    x, labels = batch_for(SHAPE)
    sampled = head_for(SHAPE, margin, sample_rate=RATE, sparse=True)
    whole, weight = head_for(SHAPE, margin), head_for(SHAPE, margin).weight

    def partial_fc() -> torch.Tensor:
        priority = torch.rand(SHAPE.classes, device=DEVICE).index_fill_(0, labels, 2)
        classes = priority.topk(int(RATE * SHAPE.classes)).indices.sort().values
        return peers.hand_written_arcface(x, weight[classes], torch.searchsorted(classes, labels))

    def training(loss_of: Run, optimizer: torch.optim.Optimizer) -> Run:
        def train() -> None:
            with autocast():
                loss = loss_of()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return train

    # PyTorch's optimisers get their fastest form.
    fused = {"lr": 1e-3, "fused": True, **settings}
    return median_ms(
        {
            f"Rate {RATE}": training(
                lambda: sampled(x, labels), sparse([sampled.weight], 1e-3, **settings)
            ),
            "Rate 1": training(lambda: whole(x, labels), dense([whole.weight], **fused)),
            "Hand-written": training(partial_fc, dense([weight], **fused)),
        }
    )

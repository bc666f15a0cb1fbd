"""The calls that need less than a whole step, beside plain PyTorch."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import peers
from benchmarks.report import Result, ratio, table
from benchmarks.timing import ON_GPU, Run, autocast, median_ms
from benchmarks.work import Shape, batch_for, check_agreement, head_for, step

SHAPES = [Shape(256, 256, 10), Shape(1, 512, 93431), Shape(256, 512, 10575), Shape(256, 512, 93431)]
GPU_SHAPE, GPU_PREDICT_TARGET = Shape(1024, 512, 360232), 2


def run() -> Result:
    rows, misses = [], []
    for margin in peers.MARGINS:
        for shape in SHAPES + [GPU_SHAPE] * ON_GPU:
            row: dict[str, object] = {"Margin": margin, "B, D, C": shape}
            for call, (ours, plain) in _calls(margin, shape).items():
                check_agreement(call, ours(), plain())
                ms = median_ms({"ours": ours, "plain": plain}, seconds=0.5)
                row[call] = f"{ms['ours']:.3g} ({ratio(ms['plain'], ms['ours'])})"
                is_held = shape == GPU_SHAPE and call.startswith("predict")
                if ms["plain"] < ms["ours"] * (GPU_PREDICT_TARGET if is_held else 1):
                    misses.append(f"{call} with {margin} at {shape}")
            rows.append(row)
    return Result(
        f"Our milliseconds (plain PyTorch's time over ours).\n\n{table(rows)}", misses=misses
    )


def _calls(margin: str, shape: Shape) -> dict[str, tuple[Run, Run]]:
    head, hand = head_for(shape, peers.MARGINS[margin]), peers.HAND_WRITTEN[margin]
    frozen = head_for(shape, peers.MARGINS[margin]).requires_grad_(False)
    x, labels = batch_for(shape)
    fixed_x, weight = x.detach(), head.weight

    def plain_logits() -> Tensor:
        if margin == "L-Softmax":
            return F.linear(x, weight)
        return F.linear(64 * F.normalize(x), F.normalize(weight))

    def without_grad(call: Run) -> Run:
        return torch.no_grad()(autocast()(lambda: [call()]))

    return {
        "predict, k=5": (
            without_grad(lambda: head.predict(x, 5).probabilities),
            without_grad(lambda: plain_logits().softmax(1).topk(5).values),
        ),
        "logits": (without_grad(partial(head.logits, x)), without_grad(plain_logits)),
        "loss, no_grad": (
            without_grad(partial(head, x, labels)),
            without_grad(partial(hand, x, weight, labels)),
        ),
        "frozen weight": (
            step(partial(frozen, x, labels), x),
            step(partial(hand, x, frozen.weight, labels), x),
        ),
        "frozen features": (
            step(partial(head, fixed_x, labels), weight),
            step(partial(hand, fixed_x, weight, labels), weight),
        ),
    }

"""What each margin and option costs, beside plain L-Softmax."""

from functools import partial

import torch

import largemargin as lm
from benchmarks.report import Result, ratio, table, verdict
from benchmarks.timing import DEVICE, Run, median_ms
from benchmarks.work import Shape, batch_for, head_for, step

SHAPE = Shape(256, 512, 93431)
TARGET = 1.15
_BASE = "LSoftmax"


def run() -> Result:
    ms = median_ms(_steps(), rounds=15)
    rows = [
        {
            "Margin or option": name,
            "ms": time,
            "Relative": ratio(time, ms[_BASE]),
            "Target": verdict(time <= TARGET * ms[_BASE]),
        }
        for name, time in ms.items()
    ]
    return Result(f"Forward and backward at B, D, C = {SHAPE}.\n\n{table(rows)}")


def _steps() -> dict[str, Run]:
    x, labels = batch_for(SHAPE)
    weight, per_class = head_for(SHAPE, lm.LSoftmax()).weight, torch.rand(SHAPE.classes)

    def timed(margin=None, labels=labels, mix=None, **options) -> Run:
        head = head_for(SHAPE, margin or lm.LSoftmax(), **options)
        head.weight = weight
        return step(partial(head, x, labels, mix=mix), x, weight)

    margins = ["SphereFace", "NormFace", "CosFace", "ArcFace", "CombinedMargin", "AdaFace"]
    margins = [_BASE, *margins, "MagFace", "ElasticFace"]
    # Sub-centres are compared on as many rows of weight.
    thirds = head_for(SHAPE._replace(classes=SHAPE.classes // 3), lm.LSoftmax(), sub_centers=3)
    return {
        **{name: timed(getattr(lm, name)()) for name in margins},
        "InverseDecay": timed(lm.LSoftmax(anneal=lm.InverseDecay(1000, 0.12, 1))),
        "ArcFace by class, warm-up": timed(lm.ArcFace(per_class / 2, warmup_steps=100)),
        "ignore_index": timed(labels=labels.index_fill(0, torch.tensor(0, device=DEVICE), -100)),
        "class_weight": timed(class_weight=per_class),
        "label_smoothing": timed(label_smoothing=0.1),
        "mix": timed(mix=(labels.flip(0), 0.3)),
        "sub_centers=3, a third of the classes": step(
            partial(thirds, x, labels // 3 % thirds.num_classes), x, thirds.weight
        ),
    }

"""What each margin and option costs, beside the plain ArcFace step."""

from functools import partial

import torch
import torch.nn.functional as F

import largemargin as lm
from benchmarks.report import Result, ratio, table
from benchmarks.timing import DEVICE, DTYPE, ON_GPU, Run, median_ms
from benchmarks.work import Shape, batch_for, head_for, step

SHAPE = Shape(1024, 512, 360232) if ON_GPU else Shape(256, 512, 93431)
PLAIN = lm.ArcFace(scale=64)
TARGET = 1.3
_BASE, _THREE_CENTRES, _SAMPLED = "ArcFace(scale=64)", "sub_centers=3", "sample_rate=0.1"
_MOST = {_THREE_CENTRES: 3 * TARGET, _SAMPLED: 1, "float32": float("inf")}


def run() -> Result:
    ms = median_ms(_steps(), rounds=7)
    rows = [
        {"Margin or option": name, "ms": time, "Relative": ratio(time, ms[_BASE])}
        for name, time in ms.items()
    ]
    misses = [name for name, time in ms.items() if time > _MOST.get(name, TARGET) * ms[_BASE]]
    text = f"Forward and backward at B, D, C = {SHAPE}, with products in {DTYPE}.\n\n{table(rows)}"
    return Result(text.replace("torch.", ""), misses=misses)


def _steps() -> dict[str, Run]:
    x, labels = batch_for(SHAPE)
    weight, per_class = head_for(SHAPE, PLAIN).weight, torch.rand(SHAPE.classes)

    def timed(
        margin=PLAIN, labels=labels, mix=None, sample_weight=None, dtype=DTYPE, **options
    ) -> Run:
        head = head_for(SHAPE, margin, **options)
        head.weight = weight
        return step(
            partial(head, x, labels, mix=mix, sample_weight=sample_weight),
            x,
            *head.parameters(),
            dtype=dtype,
        )

    def apart(shape: Shape = SHAPE, **options) -> Run:
        head, (x, labels) = head_for(shape, PLAIN, **options), batch_for(shape)
        return step(partial(head, x, labels), x, head.weight)

    margins = ["LSoftmax", "SphereFace", "NormFace", "CosFace", "ArcFace", "CombinedMargin"]
    margins += ["AdaFace", "MagFace", "ElasticFace"]
    odd = Shape(SHAPE.batch - 23, SHAPE.width - 11, SHAPE.classes + 2)
    steps = {
        _BASE: timed(),
        **{f"{name}()": timed(getattr(lm, name)()) for name in margins},
        "InverseDecay": timed(lm.LSoftmax(anneal=lm.InverseDecay(1000, 0.12, 1))),
        "A size for each class, warm-up": timed(lm.ArcFace(per_class / 2, warmup_steps=100)),
        "ignore_index": timed(labels=labels.index_fill(0, torch.tensor(0, device=DEVICE), -100)),
        "class_weight": timed(class_weight=per_class),
        "label_smoothing": timed(label_smoothing=0.1),
        "mix": timed(mix=(labels.flip(0), 0.3)),
        "sample_weight": timed(sample_weight=torch.rand(SHAPE.batch, device=DEVICE)),
        "Soft labels": timed(labels=F.one_hot(labels, SHAPE.classes) * 0.9 + 0.1 / SHAPE.classes),
        "class_offset": timed(class_offset=per_class),
        "bias": timed(bias=True),
        "learn_scale": timed(learn_scale=True),
        _SAMPLED: timed(sample_rate=0.1),
        _THREE_CENTRES: apart(sub_centers=3),
        f"B, D, C = {odd}": apart(odd),
    }
    if ON_GPU:
        steps["float16"], steps["float32"] = timed(dtype=torch.float16), timed(dtype=torch.float32)
        steps["bfloat16 weights"] = apart(dtype=torch.bfloat16)
    return steps

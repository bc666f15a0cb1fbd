"""Each rule on the rivals, beside the plain ArcFace step and the same rule written by hand."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import largemargin as lm
from benchmarks.options import PLAIN, SHAPE, TARGET
from benchmarks.report import Result, ratio, table
from benchmarks.timing import median_ms, peak_mib
from benchmarks.work import batch_for, check_agreement, head_for, step

TARGET_OVER_HAND_WRITTEN = 2
_SCALE, _M = 64, 0.5
_BINARY = lm.SphereFace2(scale=32, initial_bias=0)


def _turned(cos: Tensor, angle: float) -> Tensor:
    return cos * math.cos(angle) - (1 - cos * cos).clamp_min(1e-12).sqrt() * math.sin(angle)


def _top_k(cos: Tensor, margined: Tensor, is_label: Tensor) -> Tensor:
    nearest = cos.detach().masked_fill(is_label, -2).topk(5).indices
    return cos.scatter(1, nearest, _turned(cos.gather(1, nearest), -0.06 * _M / 0.2))


def _arcface(rule: Callable, cos: Tensor, is_label: Tensor, labels: Tensor) -> Tensor:
    own = torch.where(is_label, cos, 0).sum(1, keepdim=True)
    margined = _turned(own, _M)
    target = torch.where(own > -math.cos(_M), margined, own - _M * math.sin(_M))
    logits = torch.where(is_label, target, rule(cos, margined, is_label))
    return F.cross_entropy(_SCALE * logits, labels)


def _sphereface2(cos: Tensor, is_label: Tensor, labels: Tensor) -> Tensor:
    g = 2 * ((cos + 1) / 2) ** 3 - 1
    losses = F.softplus(32 * torch.where(is_label, 0.2 - g, g + 0.2))
    return (losses * torch.where(is_label, 0.7, 0.3)).sum(1).mean()


# A momentum of 0 holds Curricular's t at 0, which costs the same as any other.
_RULES = {
    "InterTopK": (PLAIN, lm.InterTopK(), partial(_arcface, _top_k)),
    "InterClassFilter": (
        PLAIN,
        lm.InterClassFilter(),
        partial(_arcface, lambda cos, *_: cos.masked_fill(cos > 0.4, 0)),
    ),
    "MisclassifiedVectors": (
        PLAIN,
        lm.MisclassifiedVectors(),
        partial(_arcface, lambda cos, own, _: torch.where(cos > own, 1.2 * cos + 0.2, cos)),
    ),
    "Curricular": (
        PLAIN,
        lm.Curricular(momentum=0),
        partial(_arcface, lambda cos, own, _: torch.where(cos > own, cos * cos, cos)),
    ),
    "SphereFace2": (_BINARY, None, _sphereface2),
}


def run() -> Result:
    rows, misses = [], []
    for name in _RULES:
        ms, mib = _measure(name)
        peer = min(ms["Hand-written"], ms["Compiled"])
        rows.append(
            {
                "Rule": name,
                **ms,
                "Ours / ArcFace": ratio(ms["Ours"], ms["ArcFace"]),
                "Best peer / ours": ratio(peer, ms["Ours"]),
                "Our peak MiB": round(mib),
            }
        )
        if ms["Ours"] > min(TARGET * ms["ArcFace"], peer / TARGET_OVER_HAND_WRITTEN):
            misses.append(name)
    return Result(f"Milliseconds at B, D, C = {SHAPE}.\n\n{table(rows)}", misses=misses)


def _measure(name: str) -> tuple[dict, float]:
    torch.compiler.reset()
    (margin, rule, of_cosines), (x, labels) = _RULES[name], batch_for(SHAPE)
    head, plain = head_for(SHAPE, margin, rivals=rule), head_for(SHAPE, PLAIN)
    weight = plain.weight = head.weight

    def by_hand(x: Tensor, weight: Tensor) -> Tensor:
        cos = F.linear(F.normalize(x), F.normalize(weight)).float()
        is_label = labels[:, None] == torch.arange(len(weight), device=cos.device)
        return of_cosines(cos, is_label, labels)

    runs = {
        "Ours": step(partial(head, x, labels), x, weight),
        "Hand-written": step(partial(by_hand, x, weight), x, weight),
        "Compiled": step(partial(torch.compile(by_hand, dynamic=False), x, weight), x, weight),
    }
    check_agreement(name, runs["Ours"](), runs["Hand-written"]())
    runs["ArcFace"] = step(partial(plain, x, labels), x, weight)
    return median_ms(runs, seconds=0, rounds=5), peak_mib(runs["Ours"])

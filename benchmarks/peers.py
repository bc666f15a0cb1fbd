"""The losses that we are compared with. Each takes features, the weight (C, D) and labels."""

import math
from collections.abc import Callable
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from pytorch_metric_learning import losses
from torch import Tensor, nn

from benchmarks.timing import ON_GPU
from largemargin import ArcFace, LSoftmax

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

# A constant lambda, because the peers have no annealing.
MARGINS = {"L-Softmax": LSoftmax(4, anneal=0), "ArcFace": ArcFace(0.5, scale=64)}


def _scatter(logits: Tensor, column: Tensor, target: Tensor) -> Tensor:
    return logits.scatter(1, column, target.to(logits.dtype))


def select(logits: Tensor, column: Tensor, target: Tensor) -> Tensor:
    """Put the label's logit in by ``torch.where``, which the compiler fuses and eager pays for."""
    return torch.where(
        column == torch.arange(logits.shape[1], device=logits.device), target, logits
    )


def hand_written_lsoftmax(
    x: Tensor, weight: Tensor, labels: Tensor, put: Loss = _scatter
) -> Tensor:
    logits, column = F.linear(x, weight), labels[:, None]
    norms = x.norm(dim=1, keepdim=True) * weight[labels].norm(dim=1, keepdim=True)
    cos = (_label_logit(logits, column, put) / norms).clamp(-1, 1)
    k = (cos.detach().acos() * (4 / math.pi)).floor()
    square = cos * cos
    psi = (1 - 2 * (k % 2)) * (8 * square * (square - 1) + 1) - 2 * k
    return F.cross_entropy(put(logits, column, norms * psi), labels)


def hand_written_arcface(x: Tensor, weight: Tensor, labels: Tensor, put: Loss = _scatter) -> Tensor:
    logits, column = F.linear(64 * F.normalize(x), F.normalize(weight)), labels[:, None]
    cos, m = _label_logit(logits, column, put).float() / 64, 0.5
    turned = cos * math.cos(m) - (1 - cos * cos).clamp_min(1e-12).sqrt() * math.sin(m)
    target = torch.where(cos > -math.cos(m), turned, cos - m * math.sin(m))
    return F.cross_entropy(put(logits, column, 64 * target), labels)


def _label_logit(logits: Tensor, column: Tensor, put: Loss) -> Tensor:
    if put is _scatter:
        return logits.gather(1, column)
    # A gather's gradient is a scatter into zeros, which the compiler would have to store.
    is_label = column == torch.arange(logits.shape[1], device=logits.device)
    return torch.where(is_label, logits, 0).sum(1, keepdim=True)


HAND_WRITTEN: dict[str, Loss] = {
    "L-Softmax": hand_written_lsoftmax,
    "ArcFace": hand_written_arcface,
}


def metric_learning(margin: str, weight: nn.Parameter) -> nn.Module:
    """Return pytorch-metric-learning's loss on this weight."""
    if margin == "L-Softmax":
        module = losses.LargeMarginSoftmaxLoss(*weight.shape, margin=4, scale=1)
    else:
        module = losses.ArcFaceLoss(*weight.shape, margin=0.5, scale=64)
    module.weight = weight
    return module


def linear_and_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), labels)


def margin_free() -> dict[str, Loss]:
    """Return the plain softmax losses that this machine can run."""
    found: dict[str, Loss] = {"Linear + CE": linear_and_cross_entropy}
    if hasattr(F, "linear_cross_entropy"):
        # Its own choice is a few rows at these shapes, and ten times slower.
        chunked = nn.LinearCrossEntropyOptions(batch_chunk_size=128, chunking_method=None)
        found["Chunked linear_cross_entropy"] = lambda x, weight, labels: F.linear_cross_entropy(
            x, weight, labels, options=chunked
        )
    if ON_GPU and find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        found["Liger-Kernel"] = lambda x, weight, labels: liger(weight, x, labels)
    if ON_GPU and find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        # Its default drops small probabilities from the gradient, which nothing else here does.
        found["cut-cross-entropy"] = lambda x, weight, labels: linear_cross_entropy(
            x.bfloat16(), weight.bfloat16(), labels, filter_eps=None
        )
    return found

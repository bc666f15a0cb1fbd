"""The rules and SphereFace2, written out in angles on whole float64 logits, as their papers are."""

import math

import torch
import torch.nn.functional as F

from largemargin import (
    ArcFace,
    CosFace,
    Curricular,
    InterClassFilter,
    InterTopK,
    MisclassifiedVectors,
    SphereFace2,
)

# Each is a margin and a head's other arguments.
RULES = {
    "top-k": (ArcFace(0.3, 8), {"rivals": InterTopK(3, 0.06)}),
    "top-k-cosface": (CosFace(0.2, 8), {"rivals": InterTopK(2, 0.1)}),
    "filter": (ArcFace(0.5, 8), {"rivals": InterClassFilter(0.3)}),
    "mv-am": (CosFace(0.35, 8), {"rivals": MisclassifiedVectors(0.2)}),
    "mv-arc": (ArcFace(0.5, 8, easy_margin=True), {"rivals": MisclassifiedVectors(0.3)}),
    "curricular": (ArcFace(0.5, 8), {"rivals": Curricular(momentum=0.4)}),
    "sphereface2": (SphereFace2(0.2, 8), {}),
    "sphereface2-arc": (SphereFace2(0.3, 8, t=2.5, kind="arc", initial_bias=0), {}),
    "opensphere": (SphereFace2(0.5, 8, kind="arc", rival_margin=False, detach_margin=True), {}),
    "bias": (CosFace(0.2, 8), {"bias": True}),
    "learnt-scale": (ArcFace(0.3, 8), {"learn_scale": True, "bias": True}),
}


def logits_by_hand(head, x, labels, t=None):
    """``t`` is Curricular's for this batch."""
    margin, rule, weight = head.margin, head.rivals, head.weight.double()
    cos = F.normalize(x.double()) @ F.normalize(weight).T
    cos = cos.view(len(x), head.num_classes, head.sub_centers).amax(2)
    is_label, angle, m = F.one_hot(labels, head.num_classes).bool(), cos.acos(), margin.m
    scale = (
        margin.scale if head.scale_logit is None else 1 + 99 * head.scale_logit.double().sigmoid()
    )
    if isinstance(margin, SphereFace2):

        def g(cos):
            return 2 * ((cos + 1) / 2) ** margin.t - 1

        if margin.kind == "cos":
            u = torch.where(is_label, g(cos) - m, g(cos) + m * margin.rival_margin)
        else:
            turned = torch.where(
                is_label, (angle + m).clamp_max(math.pi), angle - m * margin.rival_margin
            )
            u = g(turned.cos())
        u = cos + (u - cos).detach() if margin.detach_margin else u
        logits = scale * u + head.margin_bias.double()
    else:
        bare = own = cos - m if isinstance(margin, CosFace) else (angle + m).cos()
        if isinstance(margin, ArcFace):
            own = torch.where(angle < math.pi - m, bare, cos - m * math.sin(m))
            own = torch.where(cos > 0, bare, cos) if margin.easy_margin else own
        is_hard, rivals = cos > bare[is_label].unsqueeze(1), cos
        if isinstance(rule, InterTopK):
            kth = cos.masked_fill(is_label, -2).topk(rule.k).values[:, -1:]
            rivals = torch.where(cos >= kth, (angle - rule.penalty * m / 0.2).cos(), cos)
        elif isinstance(rule, InterClassFilter):
            rivals = cos.masked_fill(cos > rule.threshold, 0)
        elif isinstance(rule, MisclassifiedVectors):
            rivals = torch.where(is_hard, (1 + rule.t) * cos + rule.t, cos)
        elif isinstance(rule, Curricular):
            rivals = torch.where(is_hard, cos * (t + cos), cos)
        logits = scale * torch.where(is_label, own, rivals)
    return sum(
        (part.double() for part in (head.bias, head.class_offset) if part is not None), logits
    )


def next_t(head, x, labels, shares):
    """Curricular's running mean after a batch whose labels have these shares."""
    if head.rivals_state is None:
        return None
    centres = head.weight.view(head.num_classes, head.sub_centers, -1)[labels.clamp_min(0)]
    cos = F.cosine_similarity(x[:, None].double(), centres.double(), dim=-1).amax(-1)
    shares = shares * (labels != head.ignore_index)
    mean = ((cos * shares).sum() / shares.sum()).item()
    return head.rivals_state.item() * (1 - head.rivals.momentum) + head.rivals.momentum * mean


def loss_by_hand(head, x, labels, mix=None):
    both = labels[None] if mix is None else torch.stack([labels, mix[0]])
    shares = torch.ones(1, 1) if mix is None else torch.tensor([[1 - mix[1]], [mix[1]]])
    t, total = next_t(head, x, both, shares), 0
    for classes, share in zip(both, shares, strict=True):
        counted = classes != head.ignore_index
        logits = logits_by_hand(head, x, classes * counted, t)
        weights = torch.ones(head.num_classes) if head.class_weight is None else head.class_weight
        if isinstance(head.margin, SphereFace2):
            is_label = F.one_hot(classes * counted, head.num_classes).double()
            each = torch.lerp(1 - is_label, is_label, head.margin.balance)
            losses = F.binary_cross_entropy_with_logits(logits, is_label, each, reduction="none")
            losses = losses.sum(1) * weights[classes * counted] * counted
        else:
            options = {"reduction": "none", "label_smoothing": head.label_smoothing}
            losses = F.cross_entropy(logits, classes, weights.double(), **options)
        if head.reduction == "mean":
            losses = losses.sum() / weights[classes[counted]].sum()
        total = total + share[0] * losses
    return total

"""Finds the layers at a net's end that one `MarginHead` can stand for."""

from dataclasses import replace

from torch import nn

from largemargin import MarginHead, SphereFace
from largemargin.caffe._layers.norms import Normalize
from largemargin.caffe._layers.pointwise import ChannelScale, Power, Scale
from largemargin.caffe._layers.products import AddToLabel, UnitRows, softmax_head
from largemargin.caffe._layers.site import product
from largemargin.caffe._net import Node


def split_head(
    logits: Node, class_axis: int | None, ignore_label: int
) -> tuple[MarginHead | None, Node]:
    """Return the head and the features that it reads, or no head and the logits.

    A margin's logits are proportional to the features' length. So a scale that all of a row's
    logits share can scale its features instead, and the head never builds the logits.
    """
    classifies = class_axis == len(logits.shape) - 1 and logits.shape[-1] != 1
    if type(logits.module) is nn.Linear and classifies:
        return softmax_head(logits.module, ignore_label), logits.inputs[0]

    scales, node = [], logits
    while _scales_whole_rows(node):
        scales.append(node)
        node = node.inputs[0]
    added = node.module if isinstance(node.module, AddToLabel) else None
    node = node.inputs[0] if added else node
    layer = node.module
    if isinstance(layer, MarginHead) and not added:
        head = layer
    elif isinstance(layer, UnitRows) and layer.bias is None and classifies:
        if added and not _has_unit_length(node.inputs[0]):  # Then the bias is not on a cosine.
            return None, logits
        margin = added.rule if added else SphereFace(1, anneal=0)
        head = MarginHead(layer.in_features, layer.out_features, margin, ignore_index=ignore_label)
        head.weight = layer.weight  # type: ignore[assignment]
    else:
        return None, logits

    features = node.inputs[0]
    for scale in reversed(scales):
        module = scale.module.as_number() if isinstance(scale.module, Scale) else scale.module
        inputs = (features, *scale.inputs[1:])
        features = replace(scale, module=module, inputs=inputs, shape=features.shape)
    return head, features


def unscaled(node: Node) -> Node:
    """Return the blob that ``node`` is a multiple of, row by row."""
    return unscaled(node.inputs[0]) if _scales_whole_rows(node) else node


def _scales_whole_rows(node: Node) -> bool:
    match node.module:
        case Scale(uniform=True, bias=None):
            return True
        case Power(power=1, shift=0, scale=factor):
            return factor > 0
        case ChannelScale():
            return len(node.shape) == 2
    return False


def _has_unit_length(node: Node) -> bool:
    if isinstance(node.module, nn.Flatten):
        node = node.inputs[0]
    is_l2 = isinstance(node.module, Normalize) and node.module.kind == "L2"
    return is_l2 and product(node.shape[2:]) == 1

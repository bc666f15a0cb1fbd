"""A solver's nets as the model of a run."""

import math

import torch
from torch import Tensor, nn

from largemargin.caffe._build import Assembly, Weights, assemble
from largemargin.caffe._files import naming_layer
from largemargin.caffe._layers.norms import BatchNorm
from largemargin.caffe._layers.products import AddToLabel, softmax_head
from largemargin.caffe._net import Net
from largemargin.caffe._plan import Plan
from largemargin.caffe._protobuf import Message
from largemargin.caffe._transform import Transform
from largemargin.data import ImageFormat
from largemargin.models import Model
from largemargin.training import RunFolder


class Objective(nn.Module):
    """The TRAIN net's loss on raw pixels."""

    def __init__(self, transform: Transform, net: Net) -> None:
        super().__init__()
        self.transform, self.net = transform, net

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return self.net(self.transform(pixels), labels)


def rebuild_model(folder: RunFolder) -> Model:
    """Return a Caffe run's model from its folder alone, ready for the checkpoint's weights."""
    plan, image_format = Plan.from_settings(folder.settings), folder.image_format
    assert image_format is not None
    transform = make_transform(plan.test_source, image_format, None, random=False)
    net = classifier(plan.train_net, "TRAIN", {}, transform.output_shape).net
    return as_model(net, transform, folder.class_names, image_format)


def make_transform(
    source: Message, image_format: ImageFormat, mean: Tensor | None, *, random: bool
) -> Transform:
    """Return a data layer's transform. ``mean`` is its mean image, if it has one."""
    with naming_layer(source):
        transform = Transform(source.transform_param, image_format, random=random)
    if mean is not None:
        transform.mean.copy_(mean)
    return transform


def classifier(net: Message, phase: str, weights: Weights, shape: tuple[int, ...]) -> Assembly:
    """Assemble a net so that it has a head, with one row of features for each image."""
    assembly = assemble(net, phase, weights, shape)
    built, sizes = assembly.net, [size or 0 for size in assembly.output.shape[1:]]
    classes = built.head.num_classes if built.head else sizes[built.loss_settings.axis - 1]
    if math.prod(sizes) != classes:
        raise ValueError(
            f"layer {assembly.output.name!r}: an image has one label, but its top is {sizes}."
        )
    if classes < 2:
        raise ValueError(f"layer {assembly.output.name!r}: the classes' num_output must exceed 1.")
    if len(sizes) > 1:
        built.backbone = nn.Sequential(built.backbone, nn.Flatten())
    if built.head is None:
        # The backbone ends in the logits, as after global pooling, so the head passes them on.
        identity = nn.Linear(classes, classes, bias=False).requires_grad_(False)
        identity.weight.copy_(torch.eye(classes))
        built.head = softmax_head(identity, built.loss_settings.ignore_label)
    return assembly


def as_model(
    net: Net, transform: Transform, class_names: list[str], image_format: ImageFormat
) -> Model:
    """Return the run's view of a net that `classifier` made."""
    assert net.head is not None
    return Model(
        transform, net.backbone, net.head, class_names=class_names, image_format=image_format
    )


def blank(net: Message, phase: str, shape: tuple[int, ...]) -> Assembly:
    """Assemble a net with no memory for its weights."""
    with torch.device("meta"):
        return classifier(net, phase, {}, shape)


def evaluate_as(train: Assembly, test: Assembly) -> None:
    """Make the TRAIN net in eval mode the TEST net, since a run has one model."""
    if differences := _outline(train) ^ _outline(test):
        raise ValueError(
            "the TEST net may differ from the TRAIN net only in its data, dropout, statistics, "
            f"margin and scale, but these differ: {sorted({name for name, _ in differences})}."
        )
    tested = {node.name: node.module for node in test.layers}
    for node in train.layers:
        if isinstance(node.module, BatchNorm) and isinstance(twin := tested[node.name], BatchNorm):
            node.module.stored_in_eval = twin.stored_in_eval


def _outline(assembly: Assembly) -> set[tuple[str, str]]:
    assert assembly.net.head is not None
    shapes = [blob.shape for blob in assembly.net.head.parameters()]
    return {("the classifier", str(shapes))} | {
        (node.name, repr(node.module))
        for node in assembly.layers
        if not isinstance(node.module, nn.Dropout | AddToLabel)
    }

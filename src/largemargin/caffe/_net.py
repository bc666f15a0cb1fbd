"""A Caffe net as PyTorch modules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from largemargin import MarginHead, softmax_cross_entropy
from largemargin.caffe._layers.site import Shape

NO_LABEL = -100  # PyTorch's stand-in for "ignore no label".


@dataclass(frozen=True, eq=False)
class Node:
    """A blob in a graph: the module that computes it, and the blobs that this reads.

    The data and the labels have no module.
    """

    name: str
    module: nn.Module | None
    inputs: tuple["Node", ...]
    shape: Shape


@dataclass(frozen=True)
class Loss:
    """The settings of ``SoftmaxWithLoss``."""

    axis: int = 1
    ignore_label: int = NO_LABEL
    normalization: str = "VALID"
    weight: float = 1.0


class Backbone(nn.Module):
    """Runs layers in order. Each is a child module, under its Caffe name."""

    def __init__(self, data: Node, labels: Node, nodes: Sequence[Node]) -> None:
        super().__init__()
        places = {node: place for place, node in enumerate((labels, data, *nodes), start=-1)}
        self.reads_labels = any(labels in node.inputs for node in nodes)
        last_readers = {source: node for node in nodes for source in node.inputs}
        self._wiring: list[tuple[str, list[int], list[int]]] = []
        for node in nodes:
            name = node.name.replace(".", "_") or "layer"
            while hasattr(self, name):
                name += "_"
            self.add_module(name, node.module)
            spent = {places[source] for source in node.inputs if last_readers[source] is node}
            self._wiring.append((name, [places[source] for source in node.inputs], sorted(spent)))

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        values: dict[int, Any] = {-1: labels, 0: x}
        for place, (name, inputs, spent) in enumerate(self._wiring, start=1):
            values[place] = getattr(self, name)(*[values[source] for source in inputs])
            for source in spent:
                del values[source]
        return values[len(self._wiring)]


class Net(nn.Module):
    """A Caffe net, split where its classifier begins. `load` makes one.

    Attributes:
        backbone: Maps a preprocessed batch to the features, or to the output if there is no head.
        head: The margin layer, or else the ``InnerProduct`` under the softmax, as a
            ``MarginHead``. ``None`` if the net has neither. One scale on all the logits moves
            to the end of the backbone, where it has the same effect.
    """

    def __init__(
        self,
        backbone: nn.Module,
        head: MarginHead | None,
        softmax: nn.Module | None,
        loss: Loss,
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.softmax = backbone, head, softmax
        self.loss_settings = loss

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the logits without a margin, or a deploy net's output. With labels, the loss."""
        labelled = getattr(self.backbone, "reads_labels", False)
        features = self.backbone(x, labels) if labelled else self.backbone(x)
        if labels is not None:
            return self.loss(features, labels)
        logits = features if self.head is None else self.head(features)
        return logits if self.softmax is None else self.softmax(logits)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the net's objective: ``SoftmaxWithLoss``, normalised, times ``loss_weight``."""
        settings = self.loss_settings
        if self.head is not None:
            labels = labels.reshape(features.shape[:-1])
            mean = self.head(features, labels)
        else:
            labels = labels.reshape(features.select(settings.axis, 0).shape)
            mean = softmax_cross_entropy(features, labels, settings.axis, settings.ignore_label)
        if settings.normalization == "VALID":
            return mean * settings.weight
        rows = labels.shape[: settings.axis].numel()
        divisor = {"FULL": labels.numel(), "BATCH_SIZE": rows, "NONE": 1}[settings.normalization]
        return mean * (labels != settings.ignore_label).sum() * (settings.weight / divisor)

"""Wires a phase's layers into a :class:`Net`, and gives them their weights."""

from dataclasses import dataclass
from itertools import dropwhile

import torch
from torch import Tensor, nn

from largemargin import MarginHead
from largemargin.caffe._files import naming_layer
from largemargin.caffe._layers import BUILDERS, MARGINS, Built, Shape, Site, canonical_axis, flatten
from largemargin.caffe._modules import Softmax, SoftmaxHead
from largemargin.caffe._net import NO_LABEL, Backbone, Loss, Net, Node
from largemargin.caffe._protobuf import Message, choice

Weights = dict[str, list[Tensor]]


@dataclass(frozen=True)
class _Blob:
    node: Node | None
    shape: Shape


@dataclass(frozen=True)
class Assembly:
    """A net, and what building it found out."""

    net: Net
    multipliers: dict[nn.Parameter, tuple[float, float]]  # lr_mult and decay_mult
    output_shape: Shape
    loaded: list[str]  # The layers whose weights came from the file.
    filled: list[str]  # The layers whose weights came from their fillers.


def assemble(
    message: Message, phase: str, weights: Weights, input_shape: Shape | None = None
) -> Assembly:
    """Build a net that ``select_phase`` returned, for samples of ``input_shape``."""
    source, *layers = message.layer
    graph = _Graph(phase, weights, [layer for layer in layers if layer.type == "SoftmaxWithLoss"])
    with naming_layer(source):
        graph.add_source(source, (None, *(input_shape or declared_shape(source))))
    for layer in layers:
        with naming_layer(layer):
            graph.add(layer)
    return graph.finish()


def declared_shape(source: Message) -> Shape:
    """Return as much of one sample's shape as a source layer states."""
    if source.type == "Input":
        if not source.input_param.shape:
            raise ValueError("no file states its shape. Pass input_shape=(C, H, W).")
        if min(dims := source.input_param.shape[0].dim[1:], default=0) < 1:
            raise ValueError(f"a sample's sizes must be 1 or more, got {dims}.")
        return tuple(dims)
    crop, images = source.transform_param.crop_size, source.image_data_param
    channels = (3 if images.is_color else 1) if source.type == "ImageData" else None
    return channels, crop or images.new_height or None, crop or images.new_width or None


class _Graph:
    """The layers so far. A blob's name stands for the last layer that wrote it."""

    def __init__(self, phase: str, weights: Weights, losses: list[Message]) -> None:
        if len(losses) > 1:
            raise ValueError(f"only one loss is supported, got {[loss.name for loss in losses]}.")
        self.phase, self.weights = phase, weights
        self.ignore_label = NO_LABEL
        if losses and losses[0].loss_param.HasField("ignore_label"):
            self.ignore_label = losses[0].loss_param.ignore_label
        self.loss = Loss()
        self.class_axis: int | None = None
        self.nodes: list[Node] = []
        self.blobs: dict[str, _Blob] = {}
        self.unread: set[str] = set()
        self.label: str | None = None
        self.scored: _Blob | None = None  # What the loss and the accuracies judge.
        self.shared_names: set[str] = set()
        self.multipliers: dict[nn.Parameter, tuple[float, float]] = {}
        self.loaded: list[str] = []
        self.filled: list[str] = []

    def add_source(self, layer: Message, shape: Shape) -> None:
        _count("top", layer.top, 1, 2)
        self.blobs[layer.top[0]] = _Blob(None, shape)
        self.label = layer.top[1] if len(layer.top) == 2 else None

    def add(self, layer: Message) -> None:
        self.unread -= set(layer.bottom)
        if layer.type == "Silence":
            return
        bottoms = self._bottoms(layer)
        if layer.type in ("SoftmaxWithLoss", "Accuracy"):
            self._add_judge(layer, bottoms[0])
            return

        _count("top", layer.top, 1, 2 if layer.type in MARGINS else 1)  # The second is lambda.
        saved = self.weights.get(layer.name, [])
        site = Site(layer, [blob.shape for blob in bottoms], saved, self.phase, self.ignore_label)
        if layer.type.endswith("InnerProduct"):
            bottoms = [self._add_flatten(layer.name, bottoms[0], site.options.axis)]
            site.shapes[0] = bottoms[0].shape
        built = BUILDERS[layer.type](site)
        self._set_blobs(layer, built, saved)
        self.blobs[layer.top[0]] = self._add_node(layer.name, built, bottoms)
        self.unread.add(layer.top[0])

    def _bottoms(self, layer: Message) -> list[_Blob]:
        """Return the blobs that a layer reads, less the labels."""
        names = list(layer.bottom)
        if layer.type in (*MARGINS, "SoftmaxWithLoss", "Accuracy"):
            _count("bottom", names, 2, 2)
            if names.pop() != self.label:
                raise ValueError("its second bottom must be the labels, the source's second top.")
        elif layer.type == "Eltwise":
            _count("bottom", names, 2, max(2, len(names)))
        else:
            _count("bottom", names, 1, 1)
        for name in names:
            if name not in self.blobs:
                raise ValueError(f"no earlier layer computes its bottom {name!r} from the data.")
        return [self.blobs[name] for name in names]

    def _add_node(self, name: str, built: Built, bottoms: list[_Blob]) -> _Blob:
        node = Node(name, built.module, tuple(blob.node for blob in bottoms))
        self.nodes.append(node)
        return _Blob(node, built.shape)

    def _add_flatten(self, name: str, blob: _Blob, axis: int) -> _Blob:
        built = flatten(blob.shape, axis)
        if len(built.shape) == len(blob.shape):
            return blob
        return self._add_node(f"{name}_flatten", built, [blob])

    def _add_judge(self, layer: Message, logits: _Blob) -> None:
        if self.scored not in (None, logits):
            raise ValueError("the loss and the accuracies must all judge the same blob.")
        self.scored = logits
        options = layer.accuracy_param if layer.type == "Accuracy" else layer.softmax_param
        axis = self.class_axis = canonical_axis(options.axis, logits.shape)
        if (
            logits.node
            and isinstance(logits.node.module, MarginHead)
            and axis != len(logits.shape) - 1
        ):
            raise ValueError(f"its axis must be the margin layer's, {len(logits.shape) - 1}.")
        if layer.type == "SoftmaxWithLoss":
            _count("top", layer.top, 0, 1)
            _count("loss_weight", layer.loss_weight, 0, 1)
            settings = layer.loss_param
            by_batch = not settings.normalize and not settings.HasField("normalization")
            normalization = "BATCH_SIZE" if by_batch else choice(settings, "normalization")
            self.loss = Loss(axis, self.ignore_label, normalization, *layer.loss_weight)

    def _set_blobs(self, layer: Message, built: Built, saved: list[Tensor]) -> None:
        module = built.module
        parameters = list(module.parameters())
        blobs = parameters if isinstance(module, MarginHead) else [*parameters, *module.buffers()]
        _count("param", layer.param, 0, len(blobs))
        if not blobs:
            return
        if layer.name in self.loaded + self.filled:
            raise ValueError("an earlier layer with weights has the same name.")
        for spec in layer.param:
            if spec.name and spec.name in self.shared_names:
                raise ValueError(f"sharing the param {spec.name!r} in one phase is not supported.")
            self.shared_names.add(spec.name)
        given = [(spec.lr_mult, spec.decay_mult) for spec in layer.param]
        self.multipliers.update(zip(parameters, given + [(1.0, 1.0)] * len(blobs), strict=False))

        (self.loaded if saved else self.filled).append(layer.name)
        if saved:
            _copy(saved, blobs)
        elif nn.parameter.is_lazy(blobs[0]):
            module.fillers = built.fillers  # type: ignore[assignment]
        else:
            for parameter, filler in zip(parameters, built.fillers, strict=False):
                filler.fill(parameter)

    def finish(self) -> Assembly:
        if self.scored is None and len(self.unread) != 1:
            raise ValueError(f"the net must have one output, got {sorted(self.unread) or 'none'}.")
        output = self.scored or self.blobs[self.unread.pop()]
        node, softmax = output.node, None
        head: MarginHead | None = None
        if node and self.scored is None and isinstance(node.module, Softmax):
            softmax, node = node.module, node.inputs[0]
        last_axis = len(output.shape) - 1
        class_axis = self.class_axis if softmax is None else softmax.axis
        if node and isinstance(node.module, MarginHead):
            head, node = node.module, node.inputs[0]
        elif node and type(node.module) is nn.Linear and class_axis == last_axis:
            head, node = SoftmaxHead(node.module, self.ignore_label), node.inputs[0]

        needed = {node}
        for other in reversed(self.nodes):
            if other in needed:
                needed.update(other.inputs)
            if isinstance(other.module, MarginHead) and other.module is not head:
                raise ValueError(
                    f"layer {other.name!r}: only Softmax, SoftmaxWithLoss and Accuracy may follow "
                    "a margin layer, and it must be the net's one classifier."
                )
        backbone = Backbone([other for other in self.nodes if other in needed])
        net = Net(backbone, head, softmax, self.loss)
        return Assembly(net, self.multipliers, output.shape, self.loaded, self.filled)


def _count(what: str, entries: list, least: int, most: int) -> None:
    if not least <= len(entries) <= most:
        expected = least if least == most else f"{least} to {most}"
        raise ValueError(f"we support {expected} {what} entries here, got {len(entries)}.")


@torch.no_grad()
def _copy(saved: list[Tensor], blobs: list) -> None:
    if len(saved) != len(blobs):
        raise ValueError(f"it has {len(blobs)} blobs, but the .caffemodel has {len(saved)}.")
    for index, (source, blob) in enumerate(zip(saved, blobs, strict=True)):
        if _without_leading_ones(source) != _without_leading_ones(blob):
            raise ValueError(
                f"blob {index} must have shape {tuple(blob.shape)}, but the .caffemodel's has "
                f"{tuple(source.shape)}. To train this layer afresh, rename it."
            )
        blob.copy_(source.reshape(blob.shape))


def _without_leading_ones(blob: Tensor) -> list[int]:
    """Old files pad every shape to four axes."""
    return list(dropwhile(lambda size: size == 1, blob.shape))

"""Wires a phase's layers into a `Net`, and gives them their weights."""

from dataclasses import dataclass
from itertools import dropwhile

import torch
from torch import Tensor, nn

from largemargin import MarginHead
from largemargin.caffe._files import naming_layer
from largemargin.caffe._head import split_head, unscaled
from largemargin.caffe._layers import KINDS, MANY
from largemargin.caffe._layers.norms import Normalize
from largemargin.caffe._layers.pointwise import Softmax
from largemargin.caffe._layers.products import AddToLabel, Parameter, inner_product_with
from largemargin.caffe._layers.shapes import flatten
from largemargin.caffe._layers.site import Built, Shape, Site, canonical_axis, positive
from largemargin.caffe._net import NO_LABEL, Backbone, Loss, Net, Node
from largemargin.caffe._protobuf import Message, choice

Weights = dict[str, list[Tensor]]

_JUDGES = ("SoftmaxWithLoss", "Accuracy")
_READ_THEIR_PHASE = ("Data", "ImageData", "Dropout", "BN", "BatchNorm", "LabelSpecificAdd")


@dataclass(frozen=True)
class Assembly:
    """A net, and what building it found out."""

    net: Net
    multipliers: dict[nn.Parameter, tuple[float, float]]  # lr_mult and decay_mult
    unit_rows: list[nn.Parameter]  # The weights that Caffe normalises in place.
    layers: list[Node]  # The backbone, less the scales at its end.
    output: Node
    loaded: list[str]  # The layers whose weights came from the file.
    filled: list[str]  # The layers whose weights came from their fillers.


def assemble(
    message: Message,
    phase: str,
    weights: Weights,
    input_shape: Shape | None = None,
    output: str | None = None,
) -> Assembly:
    """Build a net that ``select_phase`` returned, for samples of ``input_shape``.

    It ends at the blob ``output``, or else at what its loss judges, or else at its one last blob.
    """
    source, *layers = message.layer
    judge = _choose_judge(layers) if output is None else None
    with naming_layer(source):
        graph = _Graph(source, (None, *(input_shape or declared_shape(source))), phase, judge)
    for layer in layers:
        with naming_layer(layer):
            if layer is judge:
                graph.add_judge(layer)
            elif layer.type in (*_JUDGES, "Silence"):
                graph.unread -= set(layer.bottom)
            else:
                graph.add(layer, weights.get(layer.name, []))
    return graph.finish(output)


def declared_shape(source: Message) -> Shape:
    """Return as much of one sample's shape as a source layer states."""
    if source.type == "MemoryData":
        sides = ("channels", "height", "width")
        return tuple(positive(source.memory_data_param, side) for side in sides)
    if source.type == "Input":
        if not source.input_param.shape:
            raise ValueError("no file states its shape. Pass input_shape=(C, H, W).")
        if min(dims := source.input_param.shape[0].dim[1:], default=0) < 1:
            raise ValueError(f"shape: a sample's sizes must be 1 or more, got {dims}.")
        return tuple(dims)
    crop, images = source.transform_param.crop_size, source.image_data_param
    channels = (3 if images.is_color else 1) if source.type == "ImageData" else None
    return channels, crop or images.new_height or None, crop or images.new_width or None


def losses_of(layers: list[Message]) -> list[Message]:
    """Return the loss layers, less those that a ``loss_weight`` of 0 turns off beside others."""
    losses = [layer for layer in layers if layer.type == "SoftmaxWithLoss"]
    return [loss for loss in losses if list(loss.loss_weight) != [0]] or losses


def _choose_judge(layers: list[Message]) -> Message | None:
    if len(losses := losses_of(layers)) > 1:
        names = [loss.name for loss in losses]
        raise ValueError(f"only one loss is supported, but {names} each have a loss_weight.")
    return next(iter(losses + [layer for layer in layers if layer.type == "Accuracy"]), None)


class _Graph:
    """The layers so far. A blob's name stands for the last layer that wrote it."""

    def __init__(self, source: Message, shape: Shape, phase: str, judge: Message | None) -> None:
        self.phase = phase
        self._check_phase(source)
        _count("top", source.top, 1, 2)
        self.data, self.labels = Node(source.name, None, (), shape), Node("", None, (), (None,))
        self.blobs = dict(zip(source.top, (self.data, self.labels), strict=False))
        self.unread: set[str] = set()
        self.ignore_label = NO_LABEL
        if judge is not None and judge.loss_param.HasField("ignore_label"):
            self.ignore_label = judge.loss_param.ignore_label
        self.loss = Loss()
        self.judged: Node | None = None
        self.class_axis: int | None = None
        self.nodes: list[Node] = []
        self.shared_names: set[str] = set()
        self.multipliers: dict[nn.Parameter, tuple[float, float]] = {}
        self.unit_rows: list[nn.Parameter] = []
        self.loaded: list[str] = []
        self.filled: list[str] = []

    def add(self, layer: Message, saved: list[Tensor]) -> None:
        self._check_phase(layer)
        if layer.type == "Split":
            _count("bottom", layer.bottom, 1, 1)
            self._name(layer, [self._blob(layer.bottom[0])] * len(layer.top))
            return
        kind = KINDS[layer.type]
        _count("top", layer.top, *kind.tops)
        bottoms = self._bottoms(layer, *kind.bottoms, labelled=kind.labelled)
        site = Site(layer, [blob.shape for blob in bottoms], saved, self.phase, self.ignore_label)
        if layer.type.endswith("InnerProduct"):
            bottoms[0] = self._add_flatten(layer.name, bottoms[0], site.options.axis)
            site.shapes[0] = bottoms[0].shape
        if layer.type == "InnerProduct" and len(bottoms) == 2:
            tops = [inner_product_with(site, *_weight_of(bottoms.pop()))]
        else:
            built = kind.build(site)
            tops = built[: len(layer.top)] if isinstance(built, list) else [built]
            self._set_blobs(layer, tops[0], saved)
            if layer.inner_product_param.normalize:
                self.unit_rows.append(next(tops[0].module.parameters()))
        if isinstance(tops[0].module, AddToLabel):
            bottoms.append(self.labels)
        names = [layer.name, *(f"{layer.name}_{index}" for index in range(1, len(tops)))]
        pairs = zip(names, tops, strict=True)
        self._name(layer, [self._add_node(name, top, bottoms) for name, top in pairs])

    def add_judge(self, layer: Message) -> None:
        (logits,) = self._bottoms(layer, 2, 2, labelled=True)
        options = layer.accuracy_param if layer.type == "Accuracy" else layer.softmax_param
        axis, last_axis = canonical_axis(options.axis, logits.shape), len(logits.shape) - 1
        if isinstance(logits.module, MarginHead) and axis != last_axis:
            raise ValueError(f"its axis must be the margin layer's, {last_axis}.")
        self.judged, self.class_axis = logits, axis
        if layer.type == "SoftmaxWithLoss":
            _count("top", layer.top, 0, 1)
            _count("loss_weight", layer.loss_weight, 0, 1)
            settings = layer.loss_param
            by_batch = not settings.normalize and not settings.HasField("normalization")
            normalization = "BATCH_SIZE" if by_batch else choice(settings, "normalization")
            self.loss = Loss(axis, self.ignore_label, normalization, *layer.loss_weight)

    def finish(self, chosen: str | None) -> Assembly:
        output = logits = self.judged or self._last_blob(chosen)
        softmax, class_axis = None, self.class_axis
        if self.judged is None and isinstance(output.module, Softmax):
            softmax, class_axis, logits = output.module, output.module.axis, output.inputs[0]
        head, features = split_head(logits, class_axis, self.ignore_label)
        nodes = self._needed_for(features)
        for node in nodes:
            if isinstance(node.module, MarginHead):
                raise ValueError(
                    f"layer {node.name!r}: its top must be the logits. Only one scale for all "
                    "classes, Softmax, SoftmaxWithLoss and Accuracy may follow a margin layer."
                )
        net = Net(Backbone(self.data, self.labels, nodes), head, softmax, self.loss)
        layers = self._needed_for(unscaled(features))
        return Assembly(
            net, self.multipliers, self.unit_rows, layers, output, self.loaded, self.filled
        )

    def _last_blob(self, chosen: str | None) -> Node:
        names = [name for name, node in self.blobs.items() if node is not self.labels]
        if chosen is None and len(last := self.unread.intersection(names)) != 1:
            raise ValueError(
                f"the net must have one output, got {sorted(last) or 'none'}. "
                "Pass output= with the top that you want."
            )
        if chosen is not None and chosen not in names:
            raise ValueError(f"output must be a layer's top, such as {names[-5:]}, got {chosen!r}.")
        return self.blobs[last.pop() if chosen is None else chosen]

    def _needed_for(self, last: Node) -> list[Node]:
        """Return the nodes that ``last`` depends on, and itself, in the order that they run."""
        needed: dict[Node, None] = {}
        waiting = [last]
        while waiting:
            node = waiting.pop()
            if node.module is not None and node not in needed:
                needed[node] = None
                waiting += node.inputs
        # Scales that have moved in front of the head are new, and come last.
        known = dict.fromkeys(node for node in self.nodes if node in needed)
        return list(known | dict.fromkeys(reversed(needed)))

    def _check_phase(self, layer: Message) -> None:
        own = choice(layer, "phase") if layer.HasField("phase") else self.phase
        if own != self.phase and layer.type in _READ_THEIR_PHASE:
            raise ValueError(f"phase: {own} is not supported in the {self.phase} net.")

    def _blob(self, name: str) -> Node:
        if name not in self.blobs:
            raise ValueError(f"no earlier layer computes its bottom {name!r}.")
        self.unread.discard(name)
        return self.blobs[name]

    def _bottoms(self, layer: Message, least: int, most: int, *, labelled: bool) -> list[Node]:
        """Return the blobs that a layer reads, less the labels."""
        _count("bottom", layer.bottom, least, most)
        bottoms = [self._blob(name) for name in layer.bottom]
        for blob, propagates in zip(bottoms, layer.propagate_down, strict=False):
            if not propagates and blob.module is not None and self.phase == "TRAIN":
                raise ValueError("propagate_down: false is supported only for data and labels.")
        if labelled and bottoms.pop() is not self.labels:
            raise ValueError("its second bottom must be the labels, the source's second top.")
        if self.labels in bottoms:
            raise ValueError("its bottom cannot be the labels, the source's second top.")
        return bottoms

    def _name(self, layer: Message, tops: list[Node]) -> None:
        self.blobs.update(zip(layer.top, tops, strict=False))
        # The lengths that Normalize offers beside its result are no output of their own.
        self.unread.update(layer.top[: 1 if layer.type == "Normalize" else len(tops)])

    def _add_node(self, name: str, built: Built, bottoms: list[Node]) -> Node:
        self.nodes.append(Node(name, built.module, tuple(bottoms), built.shape))
        return self.nodes[-1]

    def _add_flatten(self, name: str, blob: Node, axis: int) -> Node:
        built = flatten(blob.shape, axis)
        if len(built.shape) == len(blob.shape):
            return blob
        return self._add_node(f"{name}_flatten", built, [blob])

    def _set_blobs(self, layer: Message, built: Built, saved: list[Tensor]) -> None:
        module = built.module
        parameters = list(module.parameters())
        counts_steps = isinstance(module, MarginHead | AddToLabel)  # Caffe saves no such count.
        blobs = parameters if counts_steps else [*parameters, *module.buffers()]
        if not blobs:
            return
        _count("param", layer.param, 0, len(blobs))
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


def _weight_of(bottom: Node) -> tuple[nn.Parameter, bool]:
    """Return the weight behind an ``InnerProduct``'s second bottom, and if it is normalised."""
    normalised = isinstance(bottom.module, Normalize) and bottom.module.kind == "L2"
    module = (bottom.inputs[0] if normalised else bottom).module
    if not isinstance(module, Parameter):
        raise ValueError("its second bottom must be a Parameter layer, or the L2 Normalize of one.")
    return module.weight, normalised


def _count(what: str, entries: list, least: int, most: int) -> None:
    if not least <= len(entries) <= most:
        more = "" if least == most else " or more" if most == MANY else f" to {most}"
        raise ValueError(f"we support {least}{more} {what} entries here, got {len(entries)}.")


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

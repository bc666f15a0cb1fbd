"""A run's model as one ONNX file, from a decoded photo to the name of its class."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from largemargin._extras import needs_extra
from largemargin._files import replacing
from largemargin.data import ImageFormat
from largemargin.models._digest import model_id
from largemargin.models._model import Model

if TYPE_CHECKING:
    from onnx import ModelProto

_OPSET = 18  # The first whose Resize can smooth as it shrinks.


def export_onnx(model: Model, path: str | Path) -> None:
    """Write a model with its preprocessing and class names. It needs the ``onnx`` extra.

    The input is ``images``, ``uint8`` RGB ``(batch, height, width, 3)`` of any size; or else
    ``features``, ``float32`` ``(batch, D)``. The outputs are ``embeddings``, ``probabilities``, and
    ``prediction``, the likeliest class's name. The metadata has all ``class_names``, as JSON.
    """
    with needs_extra("onnx", "export"):
        import onnx
        import onnxscript  # noqa: F401  PyTorch's exporter needs it.

    image_format = model.image_format
    graph = _traced(model)
    if image_format is not None:
        fitting = onnx.parser.parse_model(_fitting(image_format, graph.ir_version))
        fitting = onnx.compose.add_prefix(fitting, "fit/", rename_inputs=False)
        outputs = [output.name for output in graph.graph.output]
        graph = onnx.compose.merge_models(fitting, graph, [("fit/pixels", "pixels")], None, outputs)
    _add_prediction(graph, model.class_names)
    metadata = {"class_names": json.dumps(model.class_names), "model": model_id(model)}
    if image_format is not None:
        metadata["image_size"] = json.dumps(image_format.shape[1:])
    onnx.helper.set_model_props(graph, metadata)
    with replacing(Path(path)) as partial:
        partial.write_bytes(graph.SerializeToString())


class _Outputs(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.model.embed(inputs)
        return embeddings, self.model.head(embeddings).softmax(1)


def _traced(model: Model) -> "ModelProto":
    shape: Any = model.image_format.shape if model.image_format else model.preprocess.input_shape
    with _quiet():
        program = torch.onnx.export(
            _Outputs(deepcopy(model)).to("cpu", torch.float32).eval(),
            (torch.zeros(2, *shape),),
            input_names=["pixels" if model.image_format else "features"],
            output_names=["embeddings", "probabilities"],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    parts: list[Any] = [*graph.graph.node, *graph.graph.value_info, *graph.graph.input, graph.graph]
    for part in parts:
        del part.metadata_props[:]  # Stack traces, with this machine's paths.
    return graph


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, about which a user can do nothing."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _fitting(image_format: ImageFormat, ir_version: int) -> str:
    """Return `read_image`'s cropping and scaling, in ONNX's text form."""
    channels, height, width = image_format.shape
    # Pillow's integer weights for grey.
    colours = (
        """
        luma = Constant <value = float[1, 3, 1, 1] {19595, 38470, 7471}> ()
        unit = Constant <value = float {65536}> ()
        weighted = Conv(planes, luma)
        grey = Div(weighted, unit)
        raised = Add(grey, half)
        coloured = Floor(raised)
        """
        if channels == 1
        else "coloured = Identity(planes)"
    )
    crop = (
        f"""
        size = Shape <start = 2> (coloured)
        sides = Cast <to = 11> (size)
        wanted = Constant <value = double[2] {{{height}, {width}}}> ()
        share = Constant <value = double {{{image_format.crop!r}}}> ()
        one = Constant <value = double {{1}}> ()
        two = Constant <value = int64 {{2}}> ()
        ratios = Div(sides, wanted)
        least = ReduceMin(ratios)
        most = ReduceMax(ratios)
        exact_least = Equal(least, one)
        exact_most = Equal(most, one)
        exact = And(exact_least, exact_most)
        zoomed = Mul(least, share)
        scale = Where(exact, one, zoomed)
        real_kept = Mul(wanted, scale)
        rounded_kept = Round(real_kept)
        positive_kept = Max(rounded_kept, one)
        kept = Cast <to = 7> (positive_kept)
        spare = Sub(size, kept)
        starts = Div(spare, two)
        ends = Add(starts, kept)
        axes = Constant <value = int64[2] {{2, 3}}> ()
        scaled_4 = Slice(coloured, starts, ends, axes)
        """
        if image_format.crop
        else "scaled_4 = Identity(coloured)"
    )
    mode = "cubic" if image_format.bicubic else "linear"
    # Pillow scales the width and then the height, and rounds to 8 bits after each.
    passes = (
        f"""
        before_{axis} = Shape <end = {axis}> (scaled_{axis + 1})
        after_{axis} = Shape <start = {axis + 1}> (scaled_{axis + 1})
        side_{axis} = Constant <value = int64[1] {{{side}}}> ()
        shape_{axis} = Concat <axis = 0> (before_{axis}, side_{axis}, after_{axis})
        real_{axis} = Resize <
            mode = "{mode}", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1
        > (scaled_{axis + 1}, , , shape_{axis})
        raised_{axis} = Add(real_{axis}, half)
        whole_{axis} = Floor(raised_{axis})
        scaled_{axis} = Clip(whole_{axis}, black, white)
        """
        for axis, side in ((3, width), (2, height))
    )
    return f"""
    <ir_version: {ir_version}, opset_import: ["" : {_OPSET}]>
    fit (uint8[batch, height, width, 3] images)
        => (float[batch, {channels}, {height}, {width}] pixels) {{
        half = Constant <value = float {{0.5}}> ()
        black = Constant <value = float {{0}}> ()
        white = Constant <value = float {{255}}> ()
        values = Cast <to = 1> (images)
        planes = Transpose <perm = [0, 3, 1, 2]> (values)
        {colours} {crop} {"".join(passes)}
        pixels = Identity(scaled_2)
    }}
    """


def _add_prediction(model: "ModelProto", class_names: list[str]) -> None:
    from onnx import TensorProto, helper

    graph, text = model.graph, TensorProto.STRING
    names: Any = [name.encode(errors="replace") for name in class_names]
    graph.initializer.append(helper.make_tensor("class_names", text, [len(names)], names))
    graph.node.append(helper.make_node("ArgMax", ["probabilities"], ["class"], axis=1, keepdims=0))
    graph.node.append(helper.make_node("Gather", ["class_names", "class"], ["prediction"]))
    graph.output.append(helper.make_tensor_value_info("prediction", text, ["batch"]))

"""From a ``.prototxt`` and a ``.caffemodel`` to a module."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Literal

from largemargin.caffe._build import assemble
from largemargin.caffe._files import naming, read_weights
from largemargin.caffe._net import Net
from largemargin.caffe._phases import select_phase
from largemargin.caffe._prototxt import read_prototxt
from largemargin.caffe._schema import NetMessage


def load(
    prototxt: str | PathLike[str],
    caffemodel: str | PathLike[str] | None = None,
    *,
    phase: Literal["TEST", "TRAIN"] = "TEST",
    input_shape: Sequence[int] | None = None,
    output: str | None = None,
    strict: bool = True,
) -> Net:
    """Return a Caffe net as a module. No data or mean file is opened.

    Call it on a batch as Caffe's data layer would give it: BGR, less the mean, times the scale.

    Args:
        prototxt: The net's definition, for training or for deployment.
        caffemodel: Its weights, matched by layer name. Without it, the net's fillers draw them.
        phase: ``"TEST"`` gives that net in eval mode. ``"TRAIN"`` gives the net with the margin
            and its schedule, in training mode.
        input_shape: One sample's ``(C, H, W)``. If neither this nor a file states it, the layers
            that depend on it take their size from the first batch, as PyTorch's lazy modules do.
        output: The top to end at, such as the features of a training net, or one of a deploy
            net's several outputs.
        strict: Refuse a ``caffemodel`` that lacks a layer's weights. If false, such a layer
            starts from its fillers, as in Caffe's fine-tuning.

    Raises:
        ValueError: A layer or a setting is not supported, a file is damaged, or a weight has the
            wrong shape. The message names which.
    """
    if phase not in ("TEST", "TRAIN"):
        raise ValueError(f"phase must be 'TEST' or 'TRAIN', got {phase!r}.")
    message = read_prototxt(Path(prototxt), NetMessage)
    weights = {} if caffemodel is None else read_weights(Path(caffemodel))
    with naming(prototxt):
        shape = None if input_shape is None else tuple(input_shape)
        assembly = assemble(select_phase(message, phase), phase, weights, shape, output)
    if weights and strict and assembly.filled:
        raise ValueError(
            f"{caffemodel} has no weights for the layers {assembly.filled}. It is truncated or is "
            "another net's. Pass strict=False to start those layers from their fillers."
        )
    return assembly.net.train(phase == "TRAIN")

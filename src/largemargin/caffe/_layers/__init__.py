"""Turns one layer's settings into a module for each of its tops, with that top's shape."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from largemargin.caffe._layers import norms, pointwise, products, shapes, windows
from largemargin.caffe._layers.site import Built, Site

MANY = sys.maxsize


class Kind(NamedTuple):
    """A type of layer: its builder, and the least and most bottoms and tops that it has."""

    build: Callable[[Site], Built | list[Built]]
    bottoms: tuple[int, int] = (1, 1)
    tops: tuple[int, int] = (1, 1)
    labelled: bool = False  # Whether its second bottom is the labels.


# A margin's second top only shows how far its schedule has come.
KINDS = {
    "Convolution": Kind(windows.convolution),
    "Pooling": Kind(windows.pooling),
    "LRN": Kind(windows.local_response),
    "InnerProduct": Kind(products.inner_product, bottoms=(1, 2)),
    "Parameter": Kind(products.parameter, bottoms=(0, 0)),
    **dict.fromkeys(products.MARGINS, Kind(products.margin, (2, 2), (1, 2), labelled=True)),
    "LabelSpecificAdd": Kind(products.label_specific_add, (2, 2), (1, 2), labelled=True),
    "BN": Kind(norms.bn),
    "BatchNorm": Kind(norms.batch_norm),
    "Normalize": Kind(norms.normalize, tops=(1, 2)),
    "Scale": Kind(pointwise.scale, bottoms=(1, 2)),
    "ChannelScale": Kind(pointwise.channel_scale, bottoms=(2, 2)),
    "Power": Kind(pointwise.power),
    "ReLU": Kind(pointwise.relu),
    "PReLU": Kind(pointwise.prelu),
    "Sigmoid": Kind(lambda site: Built(nn.Sigmoid(), site.shape)),
    "TanH": Kind(lambda site: Built(nn.Tanh(), site.shape)),
    "Eltwise": Kind(pointwise.eltwise, bottoms=(2, MANY)),
    "Dropout": Kind(pointwise.dropout),
    "Softmax": Kind(pointwise.probabilities),
    "Flatten": Kind(
        lambda site: shapes.flatten(site.shape, site.options.axis, site.options.end_axis)
    ),
    "Reshape": Kind(shapes.reshape),
    "Concat": Kind(shapes.concat, bottoms=(1, MANY)),
    "Slice": Kind(shapes.slices, tops=(1, MANY)),
    "Flip": Kind(shapes.flip),
    "Reduction": Kind(shapes.reduction),
}

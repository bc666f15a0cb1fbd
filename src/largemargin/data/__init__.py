"""Reading labelled images and feature vectors, and splitting them into parts."""

from largemargin.data._batches import load_batches, ordered_rows, shuffled_rows
from largemargin.data._images import ImageFormat, read_image, typical_format
from largemargin.data._samples import UNLABELLED, Samples, some_of
from largemargin.data._splits import Splits, load_samples, load_splits

__all__ = [
    "UNLABELLED",
    "ImageFormat",
    "Samples",
    "Splits",
    "load_batches",
    "load_samples",
    "load_splits",
    "ordered_rows",
    "read_image",
    "shuffled_rows",
    "some_of",
    "typical_format",
]

"""Reading labelled images and feature vectors, and splitting them into parts."""

from largemargin.data._batches import load_batches, ordered_rows, shuffled_rows
from largemargin.data._classes import respelled
from largemargin.data._decoding import stored_digests
from largemargin.data._images import ImageFormat, is_image_name, read_image, typical_format
from largemargin.data._lmdb import read_lmdb
from largemargin.data._npz import embedded_by
from largemargin.data._paths import PathIndex
from largemargin.data._records import describe_samples, find_change, trained_rows
from largemargin.data._samples import UNLABELLED, Samples
from largemargin.data._splits import Splits, load_samples, load_splits, reload_splits
from largemargin.data._tables import Row, Table, read_table, read_text, truth_of, whole_number
from largemargin.data._text import composed, some_of

__all__ = [
    "UNLABELLED",
    "ImageFormat",
    "PathIndex",
    "Row",
    "Samples",
    "Splits",
    "Table",
    "composed",
    "describe_samples",
    "embedded_by",
    "find_change",
    "is_image_name",
    "load_batches",
    "load_samples",
    "load_splits",
    "ordered_rows",
    "read_image",
    "read_lmdb",
    "read_table",
    "read_text",
    "reload_splits",
    "respelled",
    "shuffled_rows",
    "some_of",
    "stored_digests",
    "trained_rows",
    "truth_of",
    "typical_format",
    "whole_number",
]

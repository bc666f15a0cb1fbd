"""Runs the nets, weights and solvers of the original Caffe layers, without Caffe."""

try:
    import google.protobuf  # noqa: F401
    import lmdb  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"Reading Caffe's files needs the 'caffe' extra ({error}). "
        'In a clone of largemargin, run: pip install ".[caffe]"'
    ) from error

from largemargin.caffe._load import load
from largemargin.caffe._net import Net

__all__ = ["Net", "load"]

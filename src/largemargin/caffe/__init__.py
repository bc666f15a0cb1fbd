"""Runs the nets, weights and solvers of the original Caffe layers, without Caffe."""

from largemargin._extras import needs_extra

with needs_extra("caffe", "largemargin.caffe"):
    import google.protobuf  # noqa: F401
    import lmdb  # noqa: F401

from largemargin.caffe._load import load
from largemargin.caffe._model import rebuild_model
from largemargin.caffe._net import Net
from largemargin.caffe._train import resume_solver, train_solver
from largemargin.data import read_lmdb

__all__ = ["Net", "load", "read_lmdb", "rebuild_model", "resume_solver", "train_solver"]

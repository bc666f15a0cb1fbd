"""From labelled data to a trained, evaluated model: what the ``largemargin`` command runs."""

from largemargin.training._data.images import ImageFormat, read_image
from largemargin.training._data.samples import Samples
from largemargin.training._data.splits import Splits, load_samples, load_splits
from largemargin.training._health import TrainingFailedError
from largemargin.training._inference import embed, evaluate, predict
from largemargin.training._job import Job
from largemargin.training._loop import fit
from largemargin.training._margins import parse_anneal
from largemargin.training._model import Model
from largemargin.training._plots import (
    plot_angles,
    plot_curves,
    plot_features,
    plot_roc,
    plot_schedule,
)
from largemargin.training._processes import resolve_device
from largemargin.training._run_folder import RunFolder
from largemargin.training._settings import PRESETS, Settings
from largemargin.training._train import resume, train

__all__ = [
    "PRESETS",
    "ImageFormat",
    "Job",
    "Model",
    "RunFolder",
    "Samples",
    "Settings",
    "Splits",
    "TrainingFailedError",
    "embed",
    "evaluate",
    "fit",
    "load_samples",
    "load_splits",
    "parse_anneal",
    "plot_angles",
    "plot_curves",
    "plot_features",
    "plot_roc",
    "plot_schedule",
    "predict",
    "read_image",
    "resolve_device",
    "resume",
    "train",
]

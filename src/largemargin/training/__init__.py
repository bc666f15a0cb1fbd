"""From labelled data to a trained, evaluated model: what the ``largemargin`` command runs."""

from largemargin.data import ImageFormat, Samples, Splits, load_samples, load_splits, read_image
from largemargin.models import Model
from largemargin.plots import (
    plot_angles,
    plot_features,
    plot_roc,
    plot_schedule,
)
from largemargin.training._checkpoints import load_weights as load_weights
from largemargin.training._curves import plot_curves
from largemargin.training._health import TrainingFailedError
from largemargin.training._inference import DEFAULT_FARS as DEFAULT_FARS
from largemargin.training._inference import MOST_PAIRED as MOST_PAIRED
from largemargin.training._inference import embed, evaluate, predict
from largemargin.training._inference import labelled as labelled
from largemargin.training._job import Job
from largemargin.training._loop import fit
from largemargin.training._margins import complete_options as complete_options
from largemargin.training._margins import parse_anneal
from largemargin.training._processes import resolve_device
from largemargin.training._run_folder import CHECKPOINT as CHECKPOINT
from largemargin.training._run_folder import DESCRIPTION as DESCRIPTION
from largemargin.training._run_folder import MISTAKES as MISTAKES
from largemargin.training._run_folder import PICTURES as PICTURES
from largemargin.training._run_folder import RunFolder
from largemargin.training._run_folder import check_idle as check_idle
from largemargin.training._run_folder import check_repeated as check_repeated
from largemargin.training._saved import KIND as KIND
from largemargin.training._saved import mapped_model as mapped_model
from largemargin.training._saved import model_files as model_files
from largemargin.training._saved import rebuild_model as rebuild_model
from largemargin.training._saved import saved_settings as saved_settings
from largemargin.training._settings import PRESETS, Settings
from largemargin.training._start import write_untrained_run as write_untrained_run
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

"""Loading a trained model from its run folder, whichever command trained it."""

import logging
from pathlib import Path

from largemargin._extras import needs_extra
from largemargin.models import Model
from largemargin.training import (
    KIND,
    RunFolder,
    load_weights,
    mapped_model,
    rebuild_model,
    resolve_device,
)

__all__ = ["load_run"]

_log = logging.getLogger(__name__)


def load_run(path: str | Path, device: str = "cpu") -> Model:
    """Return a run's model in eval mode, with its preprocessing and class names.

    Nothing is downloaded, and no code in the folder is run. A run that was interrupted gives its
    last checkpoint, with a warning.

    Args:
        path: The run folder.
        device: Where to put the model; ``"auto"`` is a GPU if there is one.
    """
    folder = RunFolder.open(path)
    if folder.kind == KIND:
        # A head that no process could hold is read from its file as it is used.
        model = (mapped_model if folder.settings.get("sharded") else rebuild_model)(folder)
    elif folder.kind == "caffe":
        with needs_extra("caffe", "a run of a Caffe solver"):
            from largemargin import caffe
        model = caffe.rebuild_model(folder)
    else:
        raise ValueError(f"{path} is a run of the unknown kind {folder.kind!r}")
    if not load_weights(folder, model):
        _log.warning("%s has not finished training. Using its last checkpoint.", path)
    return model.to(resolve_device(device)).eval()

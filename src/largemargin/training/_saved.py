"""From a run's description back to its settings and its model."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from largemargin.head import MarginHead
from largemargin.models import Model
from largemargin.training._recipe import build_model
from largemargin.training._run_folder import CHECKPOINT, DESCRIPTION, WEIGHTS, RunFolder
from largemargin.training._settings import Settings
from largemargin.training._shards import HeadType

KIND = "standard"
_BESIDE_SETTINGS = ("in_features", "start_from")


def recorded(
    settings: Settings, in_features: int | None = None, start_from: str | Path | None = None
) -> dict[str, Any]:
    """Return the `RunFolder.settings` of a run."""
    earlier = None if start_from is None else str(Path(start_from).resolve())
    return {**asdict(settings), "in_features": in_features, "start_from": earlier}


def saved_settings(folder: RunFolder) -> Settings:
    """Return the resolved settings of a run that :func:`train` began."""
    try:
        return Settings(**{k: v for k, v in folder.settings.items() if k not in _BESIDE_SETTINGS})
    except TypeError as error:
        raise ValueError(f"{folder.path} has settings that this release lacks: {error}") from error


def rebuild_model(folder: RunFolder, *, head_type: HeadType = MarginHead) -> Model:
    """Return the untrained model of a run that :func:`train` began. Nothing is downloaded."""
    inputs = folder.image_format or folder.settings["in_features"]
    return build_model(saved_settings(folder), inputs, folder.class_names, head_type=head_type)


def mapped_model(folder: RunFolder) -> Model:
    """As `rebuild_model`, but `load_weights` will leave the head's weight in its file."""
    return rebuild_model(folder, head_type=partial(MarginHead, device="meta"))


def model_files(run: str | Path) -> list[Path]:
    """Return the files of a run that are enough to load its model."""
    weights = Path(run, WEIGHTS)
    return [Path(run, DESCRIPTION), weights if weights.is_file() else Path(run, CHECKPOINT)]

"""The folder that holds a run. docs/training.md describes the format."""

import json
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from largemargin._files import partial_name, write_json
from largemargin.data import ImageFormat
from largemargin.models import Model
from largemargin.training._processes import on_first_process

FORMAT_VERSION = 1
_FORMAT = "largemargin-run"

DESCRIPTION = "run.json"
METRICS = "metrics.csv"
CHECKPOINT = "checkpoint.safetensors"
WEIGHTS = "weights.safetensors"
SUMMARY = "summary.json"
PICTURES = {name: f"{name}.png" for name in ("features", "curves", "angles", "roc")}
_RESULTS = (CHECKPOINT, WEIGHTS, SUMMARY, METRICS, *PICTURES.values())


@dataclass(frozen=True)
class RunFolder:
    """A run on disk, and the description that was written when it began.

    Attributes:
        path: The folder.
        kind: Who can rebuild the model: ``"standard"`` or ``"caffe"``.
        settings: What that needs, as JSON.
        class_names: One name for each of the head's classes.
        image_format: The shape of an input image, or None for feature vectors.
        data: The :attr:`Splits.record` of the data set, if there is one.
    """

    path: Path
    kind: str
    settings: dict[str, Any]
    class_names: list[str]
    image_format: ImageFormat | None
    data: dict[str, Any] | None

    @classmethod
    def create(
        cls,
        path: str | Path,
        *,
        kind: str,
        settings: dict[str, Any],
        model: Model,
        data: dict[str, Any] | None = None,
        overwrite: bool = False,
    ) -> "RunFolder":
        """Start a run in a new or empty folder.

        With ``overwrite`` the folder may hold a run. Only that run's own files are deleted.
        """
        folder = Path(path)
        description = {
            "format": _FORMAT,
            "format_version": FORMAT_VERSION,
            "written_by": f"largemargin {version('largemargin')}",
            "kind": kind,
            "settings": settings,
            "data": data,
            "image_format": asdict(model.image_format) if model.image_format else None,
            "class_names": model.class_names,
        }

        def start() -> None:
            cls.check_free(folder, overwrite=overwrite)
            for name in _RESULTS:
                (folder / name).unlink(missing_ok=True)
            write_json(folder / DESCRIPTION, description)

        on_first_process(start)
        return cls._described(folder, json.loads(json.dumps(description)))

    @classmethod
    def check_free(cls, path: str | Path, *, overwrite: bool = False) -> None:
        """Raise FileExistsError unless :meth:`create` may start a run at ``path``."""
        folder = Path(path)
        if not folder.exists():
            return
        if not folder.is_dir():
            raise FileExistsError(f"{folder} is a file. A run needs a new or empty folder.")
        if not (folder / DESCRIPTION).exists():
            if set(folder.iterdir()) - {partial_name(folder / DESCRIPTION)}:
                raise FileExistsError(
                    f"{folder} holds files that are not a run's. Choose a new or empty folder."
                )
            return
        cls.open(folder)  # Another program's run.json is not ours to replace.
        if not overwrite:
            raise FileExistsError(
                f"{folder} already holds a run. "
                "Continue it with --resume, replace it with --overwrite, or choose another folder."
            )

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        """Read the description of an existing run."""
        file = Path(path) / DESCRIPTION
        if not file.is_file():
            raise FileNotFoundError(f"{path} is not a run folder: it has no {DESCRIPTION}")
        try:
            description = json.loads(file.read_text(encoding="utf-8-sig"))
            if description["format"] != _FORMAT:
                raise KeyError("format")
            if description["format_version"] <= FORMAT_VERSION:
                return cls._described(Path(path), description)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{file} is damaged or not largemargin's: {error!r}") from error
        raise ValueError(
            f"{path} has format version {description['format_version']}, and this release reads "
            f"up to {FORMAT_VERSION}. Upgrade largemargin."
        )

    @classmethod
    def _described(cls, path: Path, description: dict[str, Any]) -> "RunFolder":
        shape = description["image_format"]
        return cls(
            path,
            description["kind"],
            description["settings"],
            description["class_names"],
            ImageFormat(**shape) if shape else None,
            description["data"],
        )

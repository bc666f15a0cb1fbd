"""The folder that holds a run. docs/training.md describes the format."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from largemargin._files import PARTIAL, replacing, sweep, write_json
from largemargin._lock import LOCK, locked
from largemargin.data import ImageFormat
from largemargin.models import Model
from largemargin.training._processes import on_first_process

FORMAT_VERSION = 2
_FORMAT = "largemargin-run"

DESCRIPTION = "run.json"
METRICS = "metrics.csv"
CHECKPOINT = "checkpoint.safetensors"
WEIGHTS = "weights.safetensors"
SUMMARY = "summary.json"
SAMPLES = "samples.safetensors"
MISTAKES = "mistakes.html"
PICTURES = {name: f"{name}.png" for name in ("features", "curves", "angles", "roc")}
_RESULTS = (CHECKPOINT, WEIGHTS, SUMMARY, METRICS, SAMPLES, MISTAKES, *PICTURES.values())
_BUSY = (
    "is in use by a command that is still training. Stop that one first, or choose another folder."
)


@dataclass(frozen=True)
class RunFolder:
    """A run on disk, and the description that was written when it began.

    Attributes:
        path: The folder.
        kind: Who can rebuild the model: ``"standard"`` or ``"caffe"``.
        settings: What that needs, as JSON.
        class_names: One name for each of the head's classes.
        image_format: The shape of an input image, or None for feature vectors.
        data: The `Splits.record` of the data set, if there is one.
    """

    path: Path
    kind: str
    settings: dict[str, Any]
    class_names: list[str]
    image_format: ImageFormat | None
    data: dict[str, Any] | None = field(compare=False)
    # Until a planned run is written, holds whether it may replace another.
    _overwrite: list[bool] = field(default_factory=list, compare=False, repr=False)

    @classmethod
    def plan(
        cls,
        path: str | Path,
        *,
        kind: str,
        settings: dict[str, Any],
        model: Model,
        data: dict[str, Any] | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Describe a run, which `fit` writes once its first step has succeeded.

        The folder must be new or empty. With ``overwrite`` it may hold a run, and only that run's
        own files are deleted.
        """
        on_first_process(lambda: cls.check_free(path, overwrite=overwrite))
        settings = json.loads(json.dumps(settings))
        described = (kind, settings, list(model.class_names), model.image_format, data)
        return cls(Path(path), *described, [overwrite])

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
    ) -> Self:
        """As `plan`, but write the description now."""
        folder = cls.plan(
            path, kind=kind, settings=settings, model=model, data=data, overwrite=overwrite
        )
        with writing(folder):
            begin(folder)
        return folder

    @classmethod
    def check_free(cls, path: str | Path, *, overwrite: bool = False) -> None:
        """Raise FileExistsError unless `create` may start a run at ``path``."""
        check_idle(path)
        _check_replaceable(Path(path), overwrite)

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Read the description of an existing run."""
        file = Path(path) / DESCRIPTION
        if not file.is_file():
            raise FileNotFoundError(f"{path} is not a run folder: it has no {DESCRIPTION}")
        try:
            description = json.loads(file.read_text(encoding="utf-8-sig"))
            if description["format"] != _FORMAT:
                raise KeyError("format")
            if description["format_version"] <= FORMAT_VERSION:
                return cls._described(Path(path), _migrated(description))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{file} is damaged or not largemargin's: {error!r}") from error
        raise ValueError(
            f"{path} has format version {description['format_version']}, and this release reads "
            f"up to {FORMAT_VERSION}. Upgrade largemargin."
        )

    @classmethod
    def _described(cls, path: Path, description: dict[str, Any]) -> Self:
        data = description["data"]
        if data is not None:
            data = {**data, "read_as": _image_format(data.get("read_as")), **_load_digests(path)}
        return cls(
            path,
            description["kind"],
            description["settings"],
            description["class_names"],
            _image_format(description["image_format"]),
            data,
        )


def check_idle(path: str | Path) -> None:
    """Raise FileExistsError if a command is training in a folder, before any long work."""
    if (Path(path) / LOCK).is_file():
        with locked(Path(path), _BUSY):
            pass


def check_repeated(folder: RunFolder, given: Mapping[str, Any], started: Mapping[str, Any]) -> None:
    """Allow a run's first options to be given again when it resumes, but none to differ."""
    for name, value in given.items():
        if value != started.get(name):
            raise ValueError(
                f"{folder.path} was started with {name} {started.get(name)}, not {value}. "
                "A resumed run keeps its settings."
            )


def is_planned(folder: RunFolder) -> bool:
    """Return whether a run has yet to be written, so that what its folder holds is another's."""
    return bool(folder._overwrite)


@contextmanager
def writing(folder: RunFolder) -> Iterator[None]:
    """Keep other commands out of a run's folder for the length of the block."""

    def enter() -> None:
        stack.enter_context(locked(folder.path, _BUSY))
        # Loading the data took a while, in which another command may have come and gone.
        if is_planned(folder):
            _check_replaceable(folder.path, folder._overwrite[0])
        elif _identity(RunFolder.open(folder.path)) != _identity(folder):
            raise FileExistsError(f"another command has replaced the run in {folder.path}")

    with ExitStack() as stack:
        on_first_process(enter)
        yield


def begin(folder: RunFolder) -> None:
    """Make the first changes to a folder that one is `writing`."""

    def write() -> None:
        for name in (DESCRIPTION, *_RESULTS):
            sweep(folder.path / name)
        if not is_planned(folder):
            return
        for name in _RESULTS:
            (folder.path / name).unlink(missing_ok=True)
        record = folder.data or {}
        digests = {name: value for name, value in record.items() if isinstance(value, np.ndarray)}
        data = {name: _as_json(value) for name, value in record.items() if name not in digests}
        description = {
            "format": _FORMAT,
            "format_version": FORMAT_VERSION,
            "written_by": f"largemargin {version('largemargin')}",
            "kind": folder.kind,
            "settings": folder.settings,
            "data": None if folder.data is None else data,
            "image_format": _as_json(folder.image_format),
            "class_names": folder.class_names,
        }
        write_json(folder.path / DESCRIPTION, description)
        if digests:
            with replacing(folder.path / SAMPLES) as partial:
                partial.write_bytes(save({k: np.ascontiguousarray(v) for k, v in digests.items()}))

    on_first_process(write)
    folder._overwrite.clear()


def _check_replaceable(folder: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. A run needs a new or empty folder.")
    if not (folder / DESCRIPTION).exists():
        names = (entry.name for entry in folder.iterdir())
        if any(name != LOCK and not name.startswith(PARTIAL + DESCRIPTION) for name in names):
            raise FileExistsError(
                f"{folder} holds files that are not a run's. Choose a new or empty folder."
            )
        return
    RunFolder.open(folder)  # Another program's run.json is not ours to replace.
    if not overwrite:
        raise FileExistsError(
            f"{folder} already holds a run. "
            "Continue it with --resume, replace it with --overwrite, or choose another folder."
        )


def _identity(folder: RunFolder) -> tuple[object, ...]:
    return folder.kind, folder.settings, folder.class_names, (folder.data or {}).get("fingerprint")


def _migrated(description: dict[str, Any]) -> dict[str, Any]:
    """Return a description of any earlier format as one of today's. The file stays as it is."""
    if description["format_version"] < 2:
        shape, data = description["image_format"], description["data"]
        shape = shape and {**shape, "plain": True}
        return {**description, "image_format": shape, "data": data and {**data, "read_as": shape}}
    return description


def _image_format(fields: dict[str, Any] | None) -> ImageFormat | None:
    if not fields:
        return None
    return ImageFormat(**{**fields, "levels": fields.get("levels") and tuple(fields["levels"])})


def _as_json(value: Any) -> Any:
    return asdict(value) if isinstance(value, ImageFormat) else value


def _load_digests(folder: Path) -> dict[str, np.ndarray]:
    """A model can be used without them, so a missing or damaged file is no error here."""
    try:
        return load_file(folder / SAMPLES)
    except (OSError, SafetensorError):
        return {}

"""``largemargin enroll``, ``identify`` and ``export``: putting a model to use."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from largemargin import gallery as galleries
from largemargin._files import refuse_existing
from largemargin.cli._output import check_output, write_csv, write_npz
from largemargin.models import export_onnx
from largemargin.runs import load_run

_log = logging.getLogger(__name__)


def enroll(
    gallery: str, data: str | None = None, remove: Sequence[str] = (), **options: Any
) -> None:
    if data is not None and remove:
        raise ValueError("give DATA or --remove, not both")
    if data is not None:
        known = galleries.enroll(data, gallery, **options)
    elif options:
        raise ValueError(f"--{min(options)} needs DATA")
    else:
        known = galleries.Gallery(gallery)
        if remove:
            _log.info("Removed %s samples.", f"{known.remove(remove):,}")
    print(f"{gallery} holds {len(known):,} samples in {len(known.classes()):,} classes.")


def identify(
    gallery: str, data: str, out: str | None = None, overwrite: bool = False, **options: Any
) -> None:
    file = None if out is None else check_output(out, overwrite)
    samples, found = galleries.identify(gallery, data, **options)
    unknown = f"{(found.predictions == '').sum():,} of {len(samples):,}"
    _log.info("%s are unknown.", unknown)
    names, classes, scores = found.nearest_names, found.nearest_classes, found.nearest_scores
    if file and file.suffix.lower() == ".npz":
        listed = {"names": names.astype(str), "classes": classes.astype(str), "scores": scores}
        arrays = {f"nearest_{key}": values for key, values in listed.items() if values.size}
        write_npz(
            file, samples, predictions=found.predictions.astype(str), scores=found.scores, **arrays
        )
        return
    columns = {"prediction": found.predictions, "score": found.scores}
    for place in range(scores.shape[1]):
        shown = {"nearest": names, "class": classes, "score": scores}
        columns |= {f"{name}_{place + 1}": values[:, place] for name, values in shown.items()}
    write_csv(file, samples, columns)


def export(run: str, out: str, overwrite: bool = False) -> None:
    if Path(out).suffix.lower() != ".onnx":
        raise ValueError(f"--out must end in .onnx, got {out}")
    refuse_existing(Path(out), overwrite)
    export_onnx(load_run(run), out)
    print(f"Wrote {out}")

"""From data to a gallery's embeddings, through the copy of the model that the gallery keeps."""

import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from largemargin.data import Samples, embedded_by, load_samples, respelled, stored_digests
from largemargin.gallery._gallery import (
    DESCRIPTION,
    FALSE_ALARMS,
    Gallery,
    Matches,
    check_free,
    check_search,
)
from largemargin.models import Model, model_id
from largemargin.runs import load_run
from largemargin.training import embed, model_files, resolve_device, write_untrained_run

Data = str | Path | Samples
_MODEL = "model"

_log = logging.getLogger(__name__)


def enroll(
    data: Data,
    gallery: str | Path,
    *,
    run: str | Path | None = None,
    backbone: str | None = None,
    name: str | None = None,
    device: str = "auto",
) -> Gallery:
    """Add labelled samples to a gallery, which is made if it is not there.

    Args:
        data: A folder of class folders, any other data set, or an ``.npz`` of embeddings.
        gallery: The gallery's folder.
        run: The run whose embeddings to use. A new gallery copies its model, so later calls
            need not name it.
        backbone: A pretrained model to use as it is, in place of a run. With neither, a new
            gallery of photos takes the default backbone.
        name: The class of all of ``data``, which may then be one photo.
        device: As for `resolve_device`.
    """
    if run is not None and backbone is not None:
        raise ValueError("give a run or a backbone, not both")
    known = Gallery(gallery) if Path(gallery, DESCRIPTION).exists() else None
    if known is None:
        check_free(Path(gallery))
    samples, maker = _open(data)
    samples = _labelled(samples, name, known)
    with TemporaryDirectory() as temporary:
        if backbone is not None or (run is None and known is None and samples.inputs.ndim != 2):
            write_untrained_run(run := Path(temporary, "run"), backbone)
        model = load_run(run, device) if run else None
        if known is not None:
            model = model or _own_model(known, device)
            known.check_model(model_id(model) if model else maker)
        embeddings, maker = _embedded(samples, maker, model)
        if known is None:
            files = {f"{_MODEL}/{file.name}": file for file in model_files(run)} if run else {}
            known = Gallery.create(gallery, embeddings.shape[1], model=maker, files=files)
    digests = stored_digests(samples.inputs)
    added = known.add(
        embeddings, samples.label_names, _names(samples, data), model=maker, digests=digests
    )
    _log.info("%s of the %s samples are new to the gallery.", f"{added:,}", f"{len(samples):,}")
    return known


def identify(
    gallery: str | Path,
    data: Data,
    *,
    top: int = 0,
    false_alarms: float = FALSE_ALARMS,
    threshold: float | None = None,
    device: str = "auto",
) -> tuple[Samples, Matches]:
    """Return the samples in ``data``, and what a gallery takes each for.

    Args:
        gallery: The gallery's folder.
        data: A photo, a folder of them, any other data set, or an ``.npz`` of embeddings.
        top: As in `Gallery.search`.
        false_alarms: As in `Gallery.search`.
        threshold: As in `Gallery.search`.
        device: As for `resolve_device`.
    """
    known = Gallery(gallery)
    check_search(top, false_alarms, threshold)  # A mistake shows before the long pass.
    samples, maker = _open(data)
    embeddings, maker = _embedded(samples, maker, _own_model(known, device))
    queries = embeddings.to(resolve_device(device))
    return samples, known.search(
        queries, model=maker, top=top, false_alarms=false_alarms, threshold=threshold
    )


def _open(data: Data) -> tuple[Samples, str | None]:
    """Return the samples and, if they are embeddings that say so, the model that made them."""
    if isinstance(data, Samples):
        return data, None
    return load_samples(data, "all")[0], embedded_by(data)


def _labelled(samples: Samples, name: str | None, gallery: Gallery | None) -> Samples:
    if name is not None:
        if not name.strip():
            raise ValueError("the class's name is empty")
        samples = Samples.from_arrays(samples.inputs, [name.strip()] * len(samples), samples.names)
    if not samples.class_names:
        raise ValueError(
            "the data has no labels. Put each class's photos in a subfolder, or give --name."
        )
    samples = samples.without_unlabelled("Not enrolling samples without a class")
    if gallery is None:
        return samples
    return replace(samples, class_names=respelled(samples.class_names, list(gallery.classes())))


def _own_model(gallery: Gallery, device: str) -> Model | None:
    return load_run(folder, device) if (folder := gallery.path / _MODEL).exists() else None


def _embedded(
    samples: Samples, maker: str | None, model: Model | None
) -> tuple[Tensor, str | None]:
    """Return the samples' embeddings, and the name of the model that made them."""
    vectors = samples.inputs.ndim == 2
    if model is None:
        if not vectors:
            raise ValueError("the gallery was made from embeddings, so it has no model for images")
        return torch.from_numpy(samples.inputs), maker
    own = model_id(model)
    if vectors and maker == own:
        return torch.from_numpy(samples.inputs), own
    if vectors and model.image_format:
        raise ValueError(
            f"these embeddings are from {f'model {maker}' if maker else 'an unnamed model'}, and "
            f"cannot be compared with those of model {own}. Give the images, or what "
            "`largemargin embed` makes of them with that run."
        )
    return embed(model, samples), own


def _names(samples: Samples, data: Data) -> list[str]:
    """Return where each sample can be found later, from any working folder."""
    if samples.on_disk and isinstance(samples.inputs[0], (str, Path)):
        return [str(Path(path).resolve()) for path in samples.inputs]
    prefix = "" if isinstance(data, Samples) else f"{Path(data).name}:"
    return [f"{prefix}{name}" for name in samples.names.tolist()]

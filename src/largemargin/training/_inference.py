"""Running a trained model over samples: embeddings, predictions and scores."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from largemargin._progress import progress
from largemargin.data import UNLABELLED, Samples, load_batches, ordered_rows, trained_rows
from largemargin.evaluation import compare_all_pairs, read_pairs, verify_pairs
from largemargin.head import Prediction
from largemargin.models import Model, PretrainedModel
from largemargin.training._features import trunk_features

DEFAULT_FARS = (1e-2, 1e-3, 1e-4)
MOST_PAIRED = 200_000
_ROWS_PREDICTED = 4096

_log = logging.getLogger(__name__)


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Put the model in eval mode, without gradients, for the length of the block."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes:
            module.training = training


def score_batches(model: Model, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
    """Return the mean loss and the error over batches of ``(inputs, labels)``."""
    head, count, loss, wrong = model.head, 0, 0.0, 0
    with evaluating(model):
        for inputs, labels in batches:
            features = model.embed(inputs.to(head.weight.device))
            labels = labels.to(features.device)
            counted = labels != head.ignore_index
            mistaken = head.predict(features).classes[..., 0] != labels
            rows, batch_loss = int(counted.sum()), head(features, labels)
            count, wrong = count + rows, wrong + int((mistaken & counted).sum())
            loss += float(batch_loss.sum()) * (rows if head.reduction == "mean" else 1)
    divisor = max(count, 1)
    return {"test_samples": count, "test_loss": loss / divisor, "test_error": wrong / divisor}


def embed(model: Model, samples: Samples) -> Tensor:
    """Return the embeddings ``(N, D)`` of samples, on the CPU and not normalised."""
    weight = model.head.weight
    if isinstance(model, PretrainedModel):
        features = trunk_features(model, samples, keep=False)
        with evaluating(model):
            blocks = features.split(_ROWS_PREDICTED)
            return torch.cat([model.embed(block.to(weight)).float().cpu() for block in blocks])
    embeddings = torch.empty(len(samples), model.head.in_features)
    rows = ordered_rows(len(samples), model.image_format)
    with evaluating(model), progress("Embedding", len(samples)) as bar:
        batches = load_batches(samples, samples.levelled(model.image_format), rows)
        for batch_rows, (inputs, _) in zip(rows, batches, strict=True):
            embeddings[batch_rows] = model.embed(inputs.to(weight.device)).float().cpu()
            bar.update(len(batch_rows))
    return embeddings


def predict(model: Model, samples: Samples, k: int = 1) -> Prediction:
    """Return each sample's ``k`` likeliest classes ``(N, k)``, and their probabilities."""
    if not 1 <= k <= len(model.class_names):
        raise ValueError(f"the model has {len(model.class_names)} classes; cannot list the top {k}")
    return _classify(model, embed(model, samples), k)


def evaluate(
    model: Model,
    samples: Samples,
    *,
    fars: Sequence[float] = DEFAULT_FARS,
    pairs: str | Path | None = None,
    trained_on: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Score a model on labelled samples, whose classes it need not know.

    Args:
        model: A trained model.
        samples: Their classes are matched to the model's by name.
        fars: The false accept rates at which to report the true accept rate.
        pairs: A file for `read_pairs`, to run its protocol too.
        trained_on: The run's `RunFolder.data`, to leave out the samples that it was trained
            on, and the pairs that have one.

    Returns:
        ``accuracy`` over the ``known_samples``; ``eer``, ``tar_at_far`` and ``recall_at_1`` over
        all pairs of up to 200,000 samples; and ``pairs``. A figure that cannot be had is None.
    """
    if not all(0 < far <= 1 for far in fars):
        raise ValueError(f"false accept rates must be above 0 and at most 1, got {list(fars)}")
    if pairs is None:
        samples = labelled(samples)
    trained = trained_rows(samples, trained_on)
    if pairs is not None:
        first, second, same, folds = _fair_pairs(pairs, samples, trained)
    if trained.all():
        raise ValueError("the run was trained on all of these samples")
    if trained.any():
        _log.info("Leaving out %s samples that the run was trained on.", f"{trained.sum():,}")
        samples = samples.select(~trained)
    embeddings = embed(model, samples)
    labels = torch.from_numpy(samples.relabelled(model.class_names).labels)
    known = labels != UNLABELLED
    named = samples.labels != UNLABELLED  # Listed pairs need no labels.
    sizes = np.unique(samples.labels[named], return_counts=True)[1]
    report: dict[str, Any] = {
        "samples": len(samples),
        "classes": len(sizes),
        "known_samples": int(known.sum()),
        **dict.fromkeys(("accuracy", "eer", "tar_at_far", "recall_at_1", "pairs")),
    }
    if known.any():
        predicted = _classify(model, embeddings[known], k=1).classes[:, 0]
        report["accuracy"] = (predicted == labels[known]).double().mean().item()
    if len(sizes) > 1 and sizes.max() > 1 and len(samples) <= MOST_PAIRED:
        compared = compare_all_pairs(
            embeddings[named].to(model.head.weight.device), samples.labels[named]
        )
        report["eer"], report["recall_at_1"] = compared.roc.eer, compared.recall_at_1
        report["tar_at_far"] = {f"{far:g}": compared.roc.tar_at_far(far) for far in fars}
    if pairs is not None:
        result = verify_pairs(embeddings[first], embeddings[second], same, folds)
        report["pairs"] = {
            "count": len(first),
            "folds": len(result.fold_accuracies),
            "accuracy": result.accuracy,
            "standard_error": result.standard_error,
        }
    return report


def labelled(samples: Samples) -> Samples:
    """Return the samples that can be scored, of which there must be some."""
    if not samples.class_names:
        raise ValueError("the data has no labels. Put each class's images in a subfolder.")
    return samples.without_unlabelled("Leaving out samples without a class")


def _fair_pairs(file: str | Path, samples: Samples, trained: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the pairs without a ``trained`` sample, as rows among the other samples."""
    listed = read_pairs(file)
    first, second = listed.rows(list(samples.label_names), list(map(str, samples.names)))
    fair = ~(trained[first] | trained[second])
    if not fair.all():
        problem = (
            f"{(~fair).sum():,} of the {len(fair):,} pairs have a sample that the run trained on"
        )
        if len(set(listed.folds[fair])) < 2 or len(set(listed.same[fair])) < 2:
            raise ValueError(f"{problem}, which leaves too few. --split all scores them anyway.")
        _log.warning("%s, and are left out.", problem)
    rows = np.cumsum(~trained) - 1
    return rows[first[fair]], rows[second[fair]], listed.same[fair], listed.folds[fair]


def _classify(model: Model, embeddings: Tensor, k: int) -> Prediction:
    parts = []
    with evaluating(model), progress("Classifying", len(embeddings)) as bar:
        for block in embeddings.split(_ROWS_PREDICTED):
            parts.append(model.head.predict(block.to(model.head.weight), k))
            bar.update(len(block))
    return Prediction(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))

"""Looking over a finished run for what a person should check: `mistakes.html`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from largemargin.data import ImageFormat, Samples
from largemargin.evaluation import nearest
from largemargin.models import Model
from largemargin.plots import Finding, Picture, Section, save_mistakes
from largemargin.training._doubts import judge
from largemargin.training._inference import embed, predict
from largemargin.training._processes import rank

_CONFUSIONS, _ERRORS, _SUSPECTS, _COPIES = 12, 24, 40, 24
_MOST_REVIEWED = 60_000
_NEAR_COPY = 0.96  # The cosine between a pretrained trunk's centred features.
_THUMBNAIL = 160


def write_review(
    file: Path,
    model: Model,
    train: Samples,
    test: Samples | None,
    features: Tensor | None,
    trained: int,
) -> None:
    """Write the page of mistakes.

    Args:
        file: Where to write it.
        model: The trained model.
        train: Its training samples.
        test: Its test samples.
        features: A pretrained trunk's, of ``train``. They never saw the labels, so they are
            a fairer judge of them than the model's embeddings.
        trained: How many samples all steps took together. Embedding costs a small part of that.
    """
    summary = f"{len(train):,} training samples in {len(model.class_names):,} classes."
    most = min(max(trained // 10, 2000), _MOST_REVIEWED) if features is None else _MOST_REVIEWED
    album = everything = _Album(model, train)
    if len(train) > most:
        rows = _whole_classes(train, most)
        train, features = train.select(rows), None if features is None else features[rows]
        summary += f" The labels of {len(train):,} were checked."
        album = _Album(model, train)
    sections = []
    if test:
        if len(test) > _MOST_REVIEWED:
            test = test.select(np.linspace(0, len(test) - 1, _MOST_REVIEWED, dtype=int))
        classes, probabilities = (part[:, 0].numpy() for part in predict(model, test))
        wrong = np.flatnonzero(classes != test.labels)
        wrong = wrong[np.argsort(-probabilities[wrong], kind="stable")]
        summary = f"{len(wrong):,} of {len(test):,} test samples are wrong. {summary}"
        sections += [
            _confusions(everything, test, wrong, classes),
            _errors(everything, test, wrong, classes, probabilities),
        ]
    sections.append(_suspects(album, embed(model, train) if features is None else features))
    sections.append(_copies(everything if features is None else album, features))
    if rank() == 0:
        save_mistakes(file, f"Mistakes of {file.resolve().parent.name}", summary, sections)


def _whole_classes(samples: Samples, most: int) -> np.ndarray:
    """Return rows that spread over as many classes as can keep ten samples each."""
    shuffled = np.random.RandomState(0).permutation(len(samples))
    return np.sort(shuffled[samples.labels[shuffled] < most // 10][:most])


class _Album:
    def __init__(self, model: Model, train: Samples) -> None:
        self.train, self.image_format = train, model.image_format

    def picture(self, samples: Samples, row: int, named: bool = True) -> Picture:
        one, pixels = samples.select(np.array([row])), None
        if self.image_format and (natural := one.natural_format()):
            factor = min(1, _THUMBNAIL / max(natural.height, natural.width))
            height, width = (max(1, round(factor * side)) for side in natural.shape[1:])
            whole: ImageFormat = replace(
                self.image_format, channels=natural.channels, height=height, width=width, crop=None
            )
            pixels = one.read([0], whole)[0].numpy()
        name = str(one.names[0]) if samples.on_disk else f"row {one.names[0]}"
        return Picture(pixels, one.label_names[0], name if named else "")

    def example(self, label: int) -> Picture:
        for row in np.flatnonzero(self.train.labels == label)[:1]:
            return self.picture(self.train, row, named=False)
        return Picture(None, self.train.class_names[label], "")


def _confusions(album: _Album, test: Samples, wrong: np.ndarray, classes: np.ndarray) -> Section:
    taken = Counter(zip(test.labels[wrong].tolist(), classes[wrong].tolist(), strict=True))
    pairs = Counter(
        {(a, b): n + taken[b, a] for (a, b), n in taken.items() if (n, b) > (taken[b, a], a)}
    )
    sizes, findings = np.bincount(test.labels, minlength=len(test.class_names)), []
    for (a, b), _ in pairs.most_common(_CONFUSIONS):
        remark = f"{taken[a, b]:,} of the left's {sizes[a]:,} were taken for the right"
        remark += f", and {taken[b, a]:,} of {sizes[b]:,} the other way." if taken[b, a] else "."
        findings.append(Finding([album.example(a), album.example(b)], remark))
    explanation = (
        "Pairs of classes, by the test samples that they cost. More samples help most here."
    )
    return Section("Most confused classes", explanation, findings)


def _errors(
    album: _Album, test: Samples, wrong: np.ndarray, classes: np.ndarray, probabilities: np.ndarray
) -> Section:
    findings = [
        Finding(
            [album.picture(test, row), album.example(classes[row])],
            f"Taken for the class on the right, at {probabilities[row]:.0%}.",
        )
        for row in wrong[:_ERRORS]
    ]
    return Section("Worst errors", "Test samples that the model got wrong most surely.", findings)


def _suspects(album: _Album, features: Tensor) -> Section:
    rivals, leads = judge(features, torch.from_numpy(album.train.labels))
    findings = [
        Finding(
            [album.picture(album.train, row), album.example(int(rivals[row]))],
            f"Nearer to the class on the right, by a cosine of {leads[row]:.2f}.",
        )
        for row in leads.argsort(descending=True, stable=True)[:_SUSPECTS].tolist()
        if leads[row] > 0
    ]
    explanation = "Training samples that look more like another class than like the rest of theirs."
    return Section("Probably mislabelled", explanation, findings)


def _copies(album: _Album, features: Tensor | None) -> Section:
    train = album.train
    digests = train.digests(album.image_format)[:, 1]
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    copies = np.flatnonzero(firsts[groups] != np.arange(len(train))).tolist()
    alike = {(int(firsts[groups[row]]), row): 2.0 for row in copies}
    if features is not None:
        centred = features - features.mean(0)
        found = nearest(centred, centred, k=2)
        for row, place in (found.cosines > _NEAR_COPY).nonzero().tolist():
            other = int(found.rows[row, place])
            if groups[row] != groups[other]:
                alike[min(row, other), max(row, other)] = float(found.cosines[row, place])
    labels = train.labels
    pairs = [(score, labels[a] != labels[b], a, b) for (a, b), score in alike.items()]
    findings = [
        Finding(
            [album.picture(train, a), album.picture(train, b)],
            ("The same" if score > 1 else "Nearly the same")
            + (", in two classes." if disputed else "."),
        )
        for score, disputed, a, b in sorted(pairs, reverse=True)[:_COPIES]
    ]
    kind = "the same" if features is None else "the same, or nearly"
    count = f" These are {_COPIES} of {len(pairs):,} pairs." if len(pairs) > _COPIES else ""
    return Section("Duplicates", f"Training samples that are {kind}.{count}", findings)

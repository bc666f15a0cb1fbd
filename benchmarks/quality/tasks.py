"""The tasks, and how each is made from the public data in one folder."""

import csv
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from largemargin.data import ImageFormat, Samples, load_samples

_SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_UNSEEN_ALPHABETS = ("Japanese", "Sanskrit", "Tagalog")


@dataclass(frozen=True)
class Task:
    """A data set to train on, with its test part or with other classes to verify.

    Attributes:
        data: The training data, under the data folder.
        unseen: Classes that training never sees. Without them, the figure is the test error.
        settings: What a user would have to say about this data.
        make: Writes ``data`` and ``unseen`` from the public files, given the data folder.
    """

    data: str
    unseen: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    make: Callable[[Path], None] | None = None

    def prepare(self, root: Path) -> None:
        """Make the task's files if they are missing."""
        if self.make and not (root / self.data).exists():
            (root / self.data).parent.mkdir(exist_ok=True)
            self.make(root)


def _first_of_each_class(labels: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([np.flatnonzero(labels == label)[:count] for label in np.unique(labels)])


def _pixels(samples: Samples, rows: np.ndarray, image_format: ImageFormat) -> np.ndarray:
    return samples.read(rows, image_format).permute(0, 2, 3, 1).numpy()


def _make_cifar_tenth(root: Path) -> None:
    arrays = {}
    for split, count in (("train", 500), ("test", 1000)):
        samples, _ = load_samples(root / "cifar", split)
        rows = _first_of_each_class(samples.labels, count)
        arrays[f"x_{split}"] = _pixels(samples, rows, ImageFormat(3, 32, 32))
        arrays[f"y_{split}"] = samples.labels[rows]
    np.savez(root / "made/cifar-tenth.npz", **arrays)


def _make_small_omniglot(root: Path) -> None:
    for subset, name, prefixes in ((2, "unseen", _UNSEEN_ALPHABETS), (1, "seen", "")):
        samples, _ = load_samples(root / f"omniglot/images_background_small{subset}")
        rows = np.flatnonzero([label.startswith(prefixes) for label in samples.label_names])
        images = _pixels(samples, rows, ImageFormat(1, 28, 28))
        np.savez(root / f"made/omniglot-{name}.npz", images=images, labels=samples.labels[rows])


def _make_banking(root: Path) -> None:
    from transformers import AutoModel, AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(_SENTENCE_MODEL)
    model = AutoModel.from_pretrained(_SENTENCE_MODEL).eval()

    @torch.no_grad()
    def embed(texts: np.ndarray) -> torch.Tensor:
        tokens = tokenize(texts.tolist(), padding=True, truncation=True, return_tensors="pt")
        words = model(**tokens).last_hidden_state * tokens.attention_mask[..., None]
        return torch.nn.functional.normalize(words.sum(1))

    arrays = {}
    for split, count in (("train", 10), ("test", 40)):
        with (root / f"banking77/{split}.csv").open(encoding="utf-8", newline="") as file:
            table = np.array([(row["text"], row["category"]) for row in csv.DictReader(file)])
        table = table[np.random.RandomState(0).permutation(len(table))]
        texts, labels = table[_first_of_each_class(table[:, 1], count)].T
        batches = np.array_split(texts, len(texts) // 16)
        arrays[f"x_{split}"] = torch.cat([embed(batch) for batch in batches]).numpy()
        arrays[f"y_{split}"] = labels
    np.savez(root / "made/banking77.npz", **arrays)


TASKS = {
    "glyphs": Task("glyphs/seen.npz", "glyphs/unseen.npz"),
    "omniglot": Task("omniglot/seen.npz", "omniglot/unseen.npz"),
    "cifar": Task("cifar", settings={"mirror": True}),
    "mnist": Task("mnist"),
    "omniglot-small": Task(
        "made/omniglot-seen.npz", "made/omniglot-unseen.npz", make=_make_small_omniglot
    ),
    "cifar-tenth": Task(
        "made/cifar-tenth.npz",
        settings={"mirror": True, "pretrained": False},
        make=_make_cifar_tenth,
    ),
    "banking77": Task("made/banking77.npz", make=_make_banking),
}

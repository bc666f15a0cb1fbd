"""Noticing that a run has failed, and saying what probably caused it."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from largemargin.margins import SphereFace2
from largemargin.training._inference import evaluating
from largemargin.training._job import Job
from largemargin.training._metrics import Row
from largemargin.training._processes import average, share_buffers

_WINDOW = 50  # Also the shortest run whose result is judged; a shorter one is a trial.
_SHRUNKEN = 0.1
_NEAR_CHANCE = 0.9
_TOGETHER = 0.9  # The mean cosine between vectors that have fallen together.
_IN_LINE = math.cos(math.radians(40))
_BATCHES_JUDGED = 8
_FEWEST_TESTED = 100


class TrainingFailedError(RuntimeError):
    """Training diverged, collapsed or learnt nothing. The run keeps its last good checkpoint."""


class Health:
    """Watches each step's metrics, and judges the finished model. All processes agree on both.

    Args:
        job: What is trained.
        history: The columns of the metrics so far, if the run is resumed.
    """

    def __init__(self, job: Job, history: dict[str, np.ndarray]) -> None:
        head = job.model.head
        self._job = job
        self._chance_loss = math.log(max(2, round(head.num_classes * head.sample_rate)))
        self._first_norm: float | None = next(iter(history["feature_norm"]), None)
        latest = zip(*(column[-_WINDOW:].tolist() for column in history.values()), strict=True)
        rows = (dict(zip(history, values, strict=True)) for values in latest)
        self._recent: deque[Row] = deque(rows, maxlen=_WINDOW)

    def diagnose(self, rows: list[Row]) -> str | None:
        """Take in the next rows, and return what has gone wrong, if anything."""
        for row in rows:
            if not math.isfinite(row["loss"]):
                return self.divergence(f"the loss became {row['loss']}", row)
            if self._first_norm is None:
                self._first_norm = row["feature_norm"]
            self._recent.append(row)
        if len(self._recent) < _WINDOW or not self._is_at_chance(self._recent):
            return None
        last = self._recent[-1]
        if self._has_shrunk(self._recent):
            return (
                f"the features collapsed by step {last['step']}: their length fell from "
                f"{self._first_norm:.3g} to {last['feature_norm']:.3g}, "
                f"with the loss at chance. {self._cause()}"
            )
        # Weights that crowd together early often part again.
        return self._crowded_weights() if 2 * last["step"] > self._job.steps else None

    def judge_result(self, score: Row | None) -> str | None:
        """Return why the finished model is of no use, if it is not. ``score`` is its test's."""
        if len(self._recent) < _WINDOW:
            return None
        if problem := self._crowded_weights():
            return problem
        accuracy, guess, entropy, closeness = _measure(self._job)
        if isinstance(self._job.model.head.margin, SphereFace2):
            entropy = min(entropy, math.log(2))  # Its plain loss knows only the best rival.
        # With a rare class, useful probabilities can still never outvote the commonest label.
        informed = fmean(row["plain_loss"] for row in self._recent) < 0.95 * entropy
        if guess < 1 and not informed and _is_near(accuracy, guess):
            symptom = (
                f"{accuracy:.1%} of training samples are right, where a guess gets {guess:.1%}"
            )
            if closeness > _TOGETHER:
                return (
                    f"the features collapsed: their mean cosine is {closeness:.2f}, "
                    f"and {symptom}. {self._cause()}"
                )
            return (
                f"training ended near chance: {symptom}. The run may be too short, its learning "
                "rate far off, or the labels unrelated to the inputs."
            )
        guess = 1 / self._job.model.head.num_classes
        enough = score and score["test_samples"] >= max(_FEWEST_TESTED, 1 / guess)
        if score and enough and _is_near(1 - score["test_error"], guess):
            return (
                f"training ended near chance: {1 - score['test_error']:.1%} of test samples are "
                f"right, where a guess gets {guess:.1%}, against {accuracy:.1%} of training "
                "samples. Check that the labels belong to their inputs, in both parts."
            )
        return None

    def divergence(self, symptom: str, row: Row) -> str:
        """Return the message for numbers that are no longer finite."""
        cause = f"The learning rate ({row['lr']:.3g}) is probably too high"
        if self._job.precision == "float16":
            cause += ", or float16 overflowed: try --precision bfloat16"
        return f"{symptom} at step {row['step']}. {cause}."

    @property
    def suspicious(self) -> bool:
        """Whether the last step looked collapsed, so that its weights are not worth keeping."""
        last = list(self._recent)[-1:]
        return bool(last) and self._has_shrunk(last) and self._is_at_chance(last)

    # Neither of these is enough alone: weight decay shortens features, and every run starts at
    # chance. They take means, because a small batch's figures stray across either limit.
    def _has_shrunk(self, rows: Sequence[Row]) -> bool:
        return fmean(row["feature_norm"] for row in rows) <= _SHRUNKEN * (self._first_norm or 0)

    def _is_at_chance(self, rows: Sequence[Row]) -> bool:
        return fmean(row["plain_loss"] for row in rows) > _NEAR_CHANCE * self._chance_loss

    def _crowded_weights(self) -> str | None:
        head = self._job.model.head
        # On a hard task, weights may also draw together just to make a fixed scale less sure of
        # itself. In a collapse the features line up with them, or opposite, to evade the margin.
        angle = fmean(row["target_angle"] for row in self._recent)
        evades = fmean(row["margin_strength"] for row in self._recent) > 0.5
        if head.margin.is_identity or not evades or abs(math.cos(angle)) < _IN_LINE:
            return None
        weight = head.weight.detach()
        total = weight.norm(dim=1).clamp_min(1e-12).reciprocal() @ weight
        *sums, rows = average([[*total.tolist(), len(weight)]], self._job.device)[0]
        closeness = _mean_cosine(math.hypot(*sums) / rows, head.num_classes * head.sub_centers)
        if closeness <= _TOGETHER:
            return None
        return f"the class weights collapsed: their mean cosine is {closeness:.2f}. {self._cause()}"

    def _cause(self) -> str:
        last, margin = self._recent[-1], self._job.model.head.margin
        if fmean(row["margin_strength"] for row in self._recent) <= 0.1:
            return "The learning rate or weight decay is probably too high."
        if margin.scale is not None:
            return (
                "The margin or its scale is probably too large for this data: use --scale auto, "
                "or a smaller --m or --lr."
            )
        return (
            f"The margin is probably too strong too early (lambda is {last['lambda']:.3g}): "
            "use --anneal self-paced, a slower schedule, or a smaller --m."
        )


class _Sample(NamedTuple):
    """How a model does on a few training batches."""

    accuracy: float
    guess: float  # The share of the commonest label.
    entropy: float  # Of the labels: the loss of a model that ignores its input.
    closeness: float  # The mean cosine between embeddings.


def _measure(job: Job) -> _Sample:
    model, parts = job.model, []
    share_buffers(model)
    with evaluating(model):
        for inputs, labels in islice(job.batches(0), _BATCHES_JUDGED):
            features = model.embed(inputs.to(job.device))
            predicted = model.head.predict(features).classes[..., 0].cpu()
            counted = labels != model.head.ignore_index
            parts.append((features.cpu()[counted], predicted[counted], labels[counted]))
    features, predicted, labels = map(torch.cat, zip(*parts, strict=True))
    shares = labels.unique(return_counts=True)[1] / len(labels)
    length = F.normalize(features.float()).mean(0).norm().item()
    own = [
        (predicted == labels).float().mean().item(),
        max(shares.tolist(), default=1),
        torch.special.entr(shares).sum().item(),
        _mean_cosine(length, len(features)) if features.any() else 1.0,  # All at zero is together.
    ]
    return _Sample(*average([own], job.device)[0])


def _is_near(accuracy: float, guess: float) -> bool:
    """Whether an accuracy is under 1.5 times a guess's, and mends under a tenth of its errors."""
    return accuracy < guess + min(0.5 * guess, 0.1 * (1 - guess))


def _mean_cosine(length_of_mean: float, count: int) -> float:
    """Return the mean cosine between ``count`` unit vectors, given the length of their mean."""
    return (count * length_of_mean**2 - 1) / max(1, count - 1)

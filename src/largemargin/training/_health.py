"""Noticing that a run has failed, and saying what probably caused it."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean

from largemargin.training._metrics import Row

_WINDOW = 50
_SHRUNKEN = 0.1
_NEAR_CHANCE = 0.9


class TrainingFailedError(RuntimeError):
    """Training diverged or collapsed. The run folder keeps its last good checkpoint."""


class Health:
    """Watches each step's metrics.

    Features have collapsed when they are a tenth of their first length and predict no better than
    chance. Neither is enough alone: weight decay shortens features, and every run starts at chance.
    """

    def __init__(self, classes: int, precision: str, first_norm: float | None) -> None:
        self._chance_loss = math.log(classes)
        self._precision = precision
        self._first_norm = first_norm
        self._recent: deque[Row] = deque(maxlen=_WINDOW)

    def diagnose(self, rows: list[Row]) -> str | None:
        """Take in the next rows, and return what has gone wrong, if anything."""
        for row in rows:
            if not math.isfinite(row["loss"]):
                return self.divergence(f"the loss became {row['loss']}", row)
            if self._first_norm is None:
                self._first_norm = row["feature_norm"]
            self._recent.append(row)
        if len(self._recent) < _WINDOW or not self._looks_collapsed(self._recent):
            return None
        last = self._recent[-1]
        if fmean(row["margin_strength"] for row in self._recent) > 0.1:
            cause = (
                f"The margin is probably too strong too early (lambda is {last['lambda']:.3g}): "
                "use --anneal self-paced, a slower schedule, or a smaller --m."
            )
        else:
            cause = f"The learning rate ({last['lr']:.3g}) or weight decay is probably too high."
        return (
            f"the features collapsed by step {last['step']}: their length fell from "
            f"{self._first_norm:.3g} to {last['feature_norm']:.3g}, "
            f"with the loss at chance. {cause}"
        )

    def divergence(self, symptom: str, row: Row) -> str:
        """Return the message for numbers that are no longer finite."""
        cause = f"The learning rate ({row['lr']:.3g}) is probably too high"
        if self._precision == "float16":
            cause += ", or float16 overflowed: try --precision bfloat16"
        return f"{symptom} at step {row['step']}. {cause}."

    @property
    def suspicious(self) -> bool:
        """Whether the last step looked collapsed, so that its weights are not worth keeping."""
        return bool(self._recent) and self._looks_collapsed([self._recent[-1]])

    def _looks_collapsed(self, rows: Sequence[Row]) -> bool:
        # Means, because a small batch's figures stray across either limit by chance.
        norm, loss = (fmean(row[name] for row in rows) for name in ("feature_norm", "plain_loss"))
        shrunken = norm <= _SHRUNKEN * (self._first_norm or 0)
        return shrunken and loss > _NEAR_CHANCE * self._chance_loss

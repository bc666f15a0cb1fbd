"""The picture of a run's progress."""

from pathlib import Path
from typing import TYPE_CHECKING

from largemargin.plots import plot_metrics
from largemargin.training._metrics import read_metrics
from largemargin.training._run_folder import METRICS, RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_curves(run: str | Path) -> "Figure":
    """Draw a run's loss, test accuracy and lambda against the step, finished or not."""
    metrics = read_metrics(RunFolder.open(run).path / METRICS)
    if not len(metrics["step"]):
        raise ValueError(f"{run} has not logged a step yet")
    return plot_metrics(metrics)

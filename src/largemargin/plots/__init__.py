"""Pictures of schedules, runs and embeddings, as Matplotlib figures."""

from largemargin.plots._figures import (
    plot_angles,
    plot_features,
    plot_metrics,
    plot_roc,
    plot_schedule,
    save_figure,
)
from largemargin.plots._mistakes import Finding, Picture, Section, save_mistakes

__all__ = [
    "Finding",
    "Picture",
    "Section",
    "plot_angles",
    "plot_features",
    "plot_metrics",
    "plot_roc",
    "plot_schedule",
    "save_figure",
    "save_mistakes",
]

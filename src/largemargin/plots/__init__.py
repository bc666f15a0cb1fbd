"""Pictures of schedules, runs and embeddings, as Matplotlib figures."""

from largemargin.plots._figures import (
    plot_angles,
    plot_features,
    plot_metrics,
    plot_roc,
    plot_schedule,
    save_figure,
)

__all__ = [
    "plot_angles",
    "plot_features",
    "plot_metrics",
    "plot_roc",
    "plot_schedule",
    "save_figure",
]

"""Pictures of schedules, runs and embeddings. Each function returns a Matplotlib figure."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from largemargin._files import replacing
from largemargin.annealing import InverseDecay, SelfPaced
from largemargin.evaluation import Roc, nearest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CURVE_POINTS = 500
_MOST_CLASSES = 10
_MOST_PROJECTED = 500


def plot_schedule(anneal: float | InverseDecay | SelfPaced, steps: int = 10_000) -> "Figure":
    """Draw lambda, and the margin's strength ``1 / (1 + lambda)``, before any training.

    Args:
        anneal: The schedule. ``SelfPaced`` does not depend on the step, so it is drawn against
            the model's confidence, for 10 classes.
        steps: The length of the run.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}")
    if isinstance(anneal, SelfPaced):
        x = torch.linspace(0, 1, _CURVE_POINTS, dtype=torch.float64)
        lambdas = 1 / anneal.alpha(x.logit(), num_classes=10) - 1
        label = "probability of the label, among 10 classes"
    else:
        x, label = torch.linspace(1, steps, _CURVE_POINTS, dtype=torch.float64).round(), "step"
        schedule = anneal if isinstance(anneal, InverseDecay) else InverseDecay(anneal, 0, 0)
        lambdas = schedule(x.long() - 1)
    figure, (left, right) = _panels(2)
    figure.suptitle(f"anneal = {anneal}")
    _draw_lambda(left, x.numpy(), lambdas.numpy(), label)
    right.plot(x, 1 / (1 + lambdas))
    right.set(xlabel=label, ylabel="margin strength, 1 / (1 + lambda)", ylim=(-0.02, 1.02))
    return figure


def plot_metrics(metrics: Mapping[str, np.ndarray]) -> "Figure":
    """Draw the loss, test accuracy and lambda from the columns of a run's ``metrics.csv``."""
    steps, tested = _smoothed(metrics["step"]), ~np.isnan(metrics["test_error"])
    figure, (loss, accuracy, lambdas) = _panels(3)
    loss.plot(steps, _smoothed(metrics["loss"]), label="training")
    loss.plot(steps, _smoothed(metrics["plain_loss"]), label="training, without margin")
    loss.plot(metrics["step"][tested], metrics["test_loss"][tested], "o-", label="test")
    loss.set(xlabel="step", ylabel="loss", yscale="log")
    loss.legend()
    accuracy.plot(metrics["step"][tested], 100 - 100 * metrics["test_error"][tested], "o-C2")
    accuracy.set(xlabel="step", ylabel="test accuracy (%)", xlim=loss.get_xlim())
    with np.errstate(divide="ignore"):
        _draw_lambda(lambdas, steps, 1 / _smoothed(metrics["margin_strength"]) - 1, "step")
    return figure


def plot_angles(roc: Roc) -> "Figure":
    """Draw histograms of the angles within classes and between them."""
    edges, same, different = roc.angle_histograms(bins=180)
    figure, (axes,) = _panels(1)
    for counts, label in ((same, "same class"), (different, "different classes")):
        shares = 100 * counts / counts.sum()
        axes.stairs(shares, np.degrees(edges), fill=True, alpha=0.6, label=label)
    axes.set(xlabel="angle between embeddings (degrees)", ylabel="% of pairs", xlim=(0, 180))
    axes.set_xticks(range(0, 181, 30))
    axes.legend()
    return figure


def plot_roc(roc: Roc) -> "Figure":
    """Draw the true accept rate against the false accept rate, and mark the equal error rate."""
    figure, (axes,) = _panels(1)
    axes.plot(*roc.thinned())
    lowest = min(0.1, 1 / roc.different_pairs)
    axes.plot(max(roc.eer, lowest), 1 - roc.eer, "o", label=f"equal error rate {roc.eer:.2%}")
    axes.set(xlabel="false accept rate", ylabel="true accept rate", xscale="log")
    axes.set(xlim=(lowest, 1), ylim=(0, 1.02))
    axes.legend(loc="lower right")
    return figure


def plot_features(embeddings: Tensor, labels: Tensor, class_names: Sequence[str]) -> "Figure":
    """Draw the embeddings of the ten classes that are hardest to tell apart, in the plane.

    Args:
        embeddings: ``(N, D)``. They are drawn as they are if ``D`` is 2. Otherwise t-SNE lays out
            up to 500 of them by their angles, and keeps neighbours but not distances.
        labels: ``(N,)`` indices into ``class_names``.
        class_names: For the legend.
    """
    classes, indices = labels[labels >= 0].unique(return_inverse=True)
    drawn = classes[_hardest(embeddings[labels >= 0], indices)]
    rows = torch.isin(labels, drawn).nonzero()[:, 0]
    figure, (axes,) = _panels(1, width=6.4, height=5)
    if embeddings.shape[1] == 2:
        points, title = embeddings[rows].numpy(force=True), "Embeddings"
    else:
        rows = rows[labels[rows].argsort(stable=True)]
        rows = rows[:: max(1, math.ceil(len(rows) / _MOST_PROJECTED))]
        points, title = _project(embeddings[rows]), f"t-SNE of {embeddings.shape[1]}-D embeddings"
        axes.set(xticks=[], yticks=[])
    size = min(30, max(2, 6000 / max(len(rows), 1)))
    groups = (points[(labels[rows] == index).numpy()] for index in drawn)
    dots = [axes.scatter(group[:, 0], group[:, 1], s=size, linewidths=0) for group in groups]
    part = (
        f",\nthe {len(drawn)} hardest of {len(classes):,} classes"
        if len(drawn) < len(classes)
        else ""
    )
    axes.set_title(title + part)
    axes.set_aspect("equal", adjustable="datalim")
    legend = figure.legend(
        dots, ["-"] * len(dots), loc="outside right center", markerscale=math.sqrt(30 / size)
    )
    for text, index in zip(legend.get_texts(), drawn.tolist(), strict=True):
        # Set afterwards: Matplotlib hides labels that start with "_", and typesets "$...$".
        name = "".join(c if c.isprintable() else "?" for c in class_names[index])
        text.set(text=name if len(name) <= 24 else f"…{name[-23:]}", parse_math=False)
    return figure


def save_figure(figure: "Figure", path: str | Path) -> None:
    """Write a figure in the format that the path's suffix names."""
    with replacing(Path(path)) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # It is drawn as a box.
        figure.savefig(partial, dpi=130, format=Path(path).suffix[1:] or "png")


def _panels(count: int, width: float = 4.8, height: float = 3.8) -> tuple["Figure", list["Axes"]]:
    from matplotlib.figure import Figure  # Slow to import, and most commands draw nothing.

    figure = Figure(figsize=(width * count, height), layout="constrained")
    panels = [figure.add_subplot(1, count, i + 1) for i in range(count)]
    for axes in panels:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _draw_lambda(axes: "Axes", x: np.ndarray, lambdas: np.ndarray, label: str) -> None:
    axes.plot(x, lambdas)
    axes.set_yscale("symlog", linthresh=1)  # Lambda runs from thousands down to exactly 0.
    highest = lambdas[np.isfinite(lambdas)].max(initial=1)
    axes.set(xlabel=label, ylabel="lambda", ylim=(-0.05, 2 * highest))


def _smoothed(values: np.ndarray) -> np.ndarray:
    """Average consecutive steps, down to a few hundred points."""
    return np.array([part.mean() for part in np.array_split(values, min(len(values), 200))])


def _hardest(embeddings: Tensor, labels: Tensor) -> list[int]:
    """Return the classes of the pairs that overlap most, given labels that leave none empty."""
    sizes = labels.bincount()
    if len(sizes) <= _MOST_CLASSES:
        return list(range(len(sizes)))
    units = F.normalize(embeddings.float().nan_to_num())
    sums = units.new_zeros(len(sizes), units.shape[1]).index_add_(0, labels, units)
    found = nearest(sums, sums, k=2).rows
    rivals = found[:, 0].where(found[:, 0] != torch.arange(len(sums)), found[:, 1])
    # How much nearer a class's samples are to the rest of it than to the nearest other class.
    own = F.cosine_similarity(units, sums[labels] - units).where(sizes[labels] > 1, 1)
    leads = own - F.cosine_similarity(units, sums[rivals[labels]])
    gaps = leads.new_zeros(len(sizes)).index_add_(0, labels, leads) / sizes
    hardest = gaps.argsort(stable=True)[:_MOST_CLASSES]
    pairs = torch.stack((hardest, rivals[hardest]), 1)
    return list(dict.fromkeys(pairs.flatten().tolist()))[:_MOST_CLASSES]


def _project(embeddings: Tensor) -> np.ndarray:
    from sklearn.manifold import TSNE  # Slow to import.

    if len(embeddings) < 2:
        return np.zeros((len(embeddings), 2))
    perplexity = min(30, (len(embeddings) - 1) / 3)
    # Every run ends with this picture, so it takes the coarse end of the advised range of angles.
    layout = TSNE(perplexity=perplexity, metric="cosine", init="random", angle=0.8, random_state=0)
    return layout.fit_transform(embeddings.float().nan_to_num().numpy(force=True))

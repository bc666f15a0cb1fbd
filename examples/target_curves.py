"""Plot what each margin makes of the label's cosine.

python examples/target_curves.py PICTURE
"""

import sys

import torch
from matplotlib.figure import Figure

from largemargin import ArcFace, CombinedMargin, CosFace, LSoftmax
from largemargin.functional import margin_logits

PANELS = {
    "The angle multiplied: LSoftmax, SphereFace": {
        "no margin": LSoftmax(1),
        **{f"m = {m}, lambda = 0": LSoftmax(m, anneal=0) for m in (2, 3, 4)},
        "m = 4, lambda = 5": LSoftmax(4, anneal=5),
    },
    "A margin added": {
        "no margin": LSoftmax(1),
        "CosFace(0.35)": CosFace(scale=1),
        "ArcFace(0.5)": ArcFace(scale=1),
        "CombinedMargin(1, 0.3, 0.2)": CombinedMargin(scale=1),
    },
}


def main(picture):
    degrees = torch.linspace(0, 180, 721)
    features = torch.stack([degrees.deg2rad().cos(), degrees.deg2rad().sin()], dim=1)
    labels = torch.zeros(len(features), dtype=torch.long)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (title, margins) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        axes.set_prop_cycle(color=["#868e96", "#1c7ed6", "#d9480f", "#2b8a3e", "#9c36b5"])
        for name, margin in margins.items():
            target = margin_logits(features, torch.eye(2), labels, margin)[:, 0]
            axes.plot(degrees, target, label=name)
        axes.set(title=title, xlabel="Angle to the label's weight, degrees")
        axes.set(ylabel="What stands in for the cosine", xticks=range(0, 181, 30))
        axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A margin of your own. It gets every back end and every loss option.

python examples/custom_margin.py
"""

import math
from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits

from largemargin import Margin, MarginHead


@dataclass(frozen=True)
class LinearAngle(Margin):
    """The label's logit falls in a straight line with the angle, so its slope never vanishes."""

    m: float = 0.3
    scale: float = 16.0

    def apply(self, target):
        return 1 - 2 * (target.angle + target.size("m")) / math.pi


def main():
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    features = (images - images.mean(0)).float()
    head = MarginHead(64, 10, LinearAngle(warmup_steps=20), label_smoothing=0.1)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.03)
    for _ in range(100):
        optimizer.zero_grad()
        head(features[::2], labels[::2]).backward()
        optimizer.step()
    best = head.predict(features[1::2]).classes[:, 0]
    print(f"accuracy {(best == labels[1::2]).float().mean():.3f} with {head.margin}")


if __name__ == "__main__":
    main()

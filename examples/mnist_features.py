"""Draw 2-D MNIST features for m = 1 to 4, as in figure 2 of the L-Softmax paper.

    python examples/mnist_features.py MNIST_FOLDER

MNIST_FOLDER holds the four IDX files. The net and the loop are plain PyTorch.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

from largemargin import LSoftmax, MarginHead, SelfPaced
from largemargin.training import load_splits


def build_net() -> nn.Module:
    layers: list[nn.Module] = []
    for channels, wider, size in ((1, 32, 5), (32, 64, 3), (64, 64, 3)):
        convolution = nn.Conv2d(channels, wider, size, stride=2, padding=size // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(wider), nn.ReLU()]
    hidden = [nn.Flatten(), nn.Linear(64 * 4 * 4, 256), nn.BatchNorm1d(256), nn.ReLU()]
    return nn.Sequential(*layers, *hidden, nn.Linear(256, 2)).to(memory_format=torch.channels_last)


def train(pixels: Tensor, labels: Tensor, m: int, steps: int) -> tuple[nn.Module, MarginHead]:
    torch.manual_seed(0)
    net, head = build_net(), MarginHead(2, 10, LSoftmax(m, anneal=SelfPaced(2, cap=math.inf)))
    optimizer = torch.optim.Adam([*net.parameters(), *head.parameters()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=steps)
    for _ in trange(steps, desc=f"m = {m}"):
        rows = torch.randint(len(labels), (128,))
        optimizer.zero_grad()
        head(net(pixels[rows] / 255), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return net.eval(), head


def median_angle_to_class_centre(features: Tensor, labels: Tensor) -> float:
    """Return the median angle, in degrees, between a feature and its class's mean direction."""
    directions = F.normalize(features)
    centres = F.normalize(torch.zeros(10, 2).index_add(0, labels, directions))
    cosines = (directions * centres[labels]).sum(1)
    return cosines.clamp(-1, 1).acos().rad2deg().median().item()


def draw(axes: Axes, features: Tensor, labels: Tensor, title: str) -> None:
    x, y = features.T
    axes.scatter(x, y, c=labels, cmap="tab10", vmin=-0.5, vmax=9.5, s=1.5, linewidths=0)
    for digit in labels.unique().tolist():
        own = features[labels == digit]
        tip = F.normalize(own.mean(0), dim=0) * own.norm(dim=1).quantile(0.995) * 1.1
        axes.text(*tip.tolist(), str(digit), ha="center", va="center", size=11, weight="bold")
        axes.update_datalim([(1.05 * tip).tolist()])
    axes.set(title=title, aspect="equal", adjustable="datalim")
    axes.set_axis_off()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a folder of MNIST's IDX files")
    parser.add_argument("--out", default="mnist_features.png")
    parser.add_argument("--steps", type=int, default=2500)
    options = parser.parse_args()

    splits = load_splits(options.data)
    pixels, labels = torch.tensor(splits.train.inputs), torch.tensor(splits.train.labels)
    test_pixels, test_labels = torch.tensor(splits.test.inputs), torch.tensor(splits.test.labels)

    figure = Figure(figsize=(13, 3.7), layout="constrained")
    for m, axes in enumerate(figure.subplots(1, 4), start=1):
        net, head = train(pixels, labels, m, options.steps)
        with torch.no_grad():
            features = torch.cat([net(batch / 255) for batch in test_pixels.split(500)])
            error = (head(features).argmax(1) != test_labels).float().mean().item()
        name = "m = 1 (softmax)" if m == 1 else f"m = {m}"
        spread = median_angle_to_class_centre(features, test_labels)
        draw(axes, features, test_labels, f"{name}\nspread {spread:.1f}°, error {error:.1%}")
    figure.savefig(options.out, dpi=120)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()

"""``python -m benchmarks.quality.rounding DATA``: class weights in bfloat16 against float32.

A small net learns the glyphs' seen classes. Only the head's dtype and optimiser differ between the
runs of one seed. At the low rate, most of the head's steps are below half of bfloat16's spacing.
"""

import argparse
import math
import statistics
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.report import table
from benchmarks.timing import DEVICE
from largemargin import MarginHead
from largemargin.data import ImageFormat, load_samples
from largemargin.evaluation import compare_all_pairs
from largemargin.optim import FusedSGD

STEPS, BATCH, WIDTH, NET_RATE = 1000, 128, 64, 0.1
UNSEEN = 5000  # Samples, all of whose pairs are compared.
HEAD_RATES = (0.3, 0.02)
HEADS = {
    "float32, PyTorch's SGD": (torch.float32, False),
    "bfloat16, `FusedSGD`": (torch.bfloat16, True),
    "bfloat16, PyTorch's SGD": (torch.bfloat16, False),
}
_IMAGES = ImageFormat(1, 16, 16)
_Data = tuple[Tensor, Tensor]


def load(file: Path) -> _Data:
    samples, _ = load_samples(file, "all")
    images = samples.read(range(len(samples)), _IMAGES).to(DEVICE) / 255
    return images, torch.from_numpy(samples.labels).to(DEVICE)


def measure(seen: _Data, unseen: _Data, head_name: str, rate: float, seed: int) -> list[float]:
    """Return the last steps' loss, the head's change over its length, and the unseen EER."""
    torch.manual_seed(seed)
    (images, labels), (dtype, fused) = seen, HEADS[head_name]
    layers = [
        (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in [(1, 16), (16, 32)]
    ]
    net = nn.Sequential(
        *layers[0], *layers[1], nn.Flatten(), nn.Linear(32 * 4 * 4, WIDTH), nn.BatchNorm1d(WIDTH)
    ).to(DEVICE)
    head = MarginHead(WIDTH, int(labels.max()) + 1, backend="blocked")
    head.to(torch.bfloat16).to(DEVICE, dtype)  # Every head starts from the same numbers.
    first, settings = head.weight.detach().float().clone(), {"momentum": 0.9, "weight_decay": 5e-4}
    optimizers = [
        torch.optim.SGD(net.parameters(), NET_RATE, **settings),
        FusedSGD(head, rate, **settings)
        if fused
        else torch.optim.SGD(head.parameters(), rate, **settings),
    ]
    losses = []
    for step, rows in enumerate(torch.randint(len(labels), (STEPS, BATCH), device=DEVICE)):
        loss = head(net(images[rows]).to(dtype), labels[rows])
        loss.backward()
        for optimizer in optimizers:
            decay = (1 + math.cos(math.pi * step / STEPS)) / 2
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * decay
            optimizer.step()
            optimizer.zero_grad()
        losses.append(head.stats.plain_loss)
    with torch.no_grad():
        embeddings = torch.cat([net.eval()(part) for part in unseen[0].split(1024)])
        moved = ((head.weight - first).norm() / first.norm()).item()
    eer = compare_all_pairs(embeddings, unseen[1].cpu().numpy()).roc.eer
    return [statistics.fmean(losses[-STEPS // 10 :]), 100 * moved, 100 * eer]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.rounding")
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N")
    options, rows = parser.parse_args(), []
    seen, unseen = (load(options.data / f"glyphs/{name}.npz") for name in ("seen", "unseen"))
    unseen = (unseen[0][:UNSEEN], unseen[1][:UNSEEN])
    for rate, name in product(HEAD_RATES, HEADS):
        runs = [measure(seen, unseen, name, rate, seed) for seed in options.seeds]
        figures = zip(
            ("Plain loss", "Weight moved, %", "EER, %"), zip(*runs, strict=True), strict=True
        )
        cells = {
            figure: f"{statistics.fmean(values):.2f} ± {statistics.stdev(values):.2f}"
            for figure, values in figures
        }
        rows.append({"Head's rate": str(rate), "Head": name, **cells})
    print(table(rows))


if __name__ == "__main__":
    main()

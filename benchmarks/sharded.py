"""Ten million classes over gloo ranks, or over one NCCL rank for each GPU: memory for each rank."""

import statistics
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from benchmarks.report import Result, table
from benchmarks.timing import DEVICE, ON_GPU, peak_mib, seconds_of
from benchmarks.work import Shape
from largemargin import ArcFace, ShardedMarginHead
from largemargin.optim import SparseSGD

SHAPE = Shape(256, 64, 10_000_000)
RATE = 0.1
STEPS = 5


def run() -> Result:
    most = torch.cuda.device_count() if ON_GPU else 4
    rows = [_row(size) for size in (1, 2, 4, 8) if size <= most]
    settings = f"ArcFace at B, D, C = {SHAPE}, `sample_rate={RATE}`, `SparseSGD` with momentum."
    return Result(f"{settings} The ranks share the machine's threads.\n\n{table(rows)}")


def _row(size: int) -> dict[str, object]:
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_train, (size, f"file://{folder}/store", results), size)
    peaks, seconds, losses = zip(*(results.get() for _ in range(size)), strict=True)
    return {
        "Ranks": size,
        "Peak MiB of a rank": max(peaks),
        "Times the ranks": size * max(peaks),
        "Seconds a step": max(seconds),
        f"Loss on one batch, steps 1 and {STEPS}": f"{losses[0][0]:.1f}, {losses[0][-1]:.1f}",
    }


def _train(rank: int, size: int, store: str, results: mp.SimpleQueue) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // size, 1))
    if ON_GPU:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if ON_GPU else "gloo", store, world_size=size, rank=rank)
    torch.manual_seed(rank)
    x = torch.randn(SHAPE.batch // size, SHAPE.width, device=DEVICE, requires_grad=True)
    labels = torch.randint(SHAPE.classes, x.shape[:1], device=DEVICE)
    losses, seconds = [], []

    def train() -> None:
        options = {"sample_rate": RATE, "sparse": True, "device": DEVICE}
        head = ShardedMarginHead(SHAPE.width, SHAPE.classes, ArcFace(scale=64), **options)
        optimizer = SparseSGD(head.parameters(), lr=0.5, momentum=0.9)

        def step() -> None:
            loss = head(x, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

        seconds.extend(seconds_of(step) for _ in range(STEPS))

    peak = peak_mib(train)
    results.put((peak, statistics.median(seconds), losses))
    dist.destroy_process_group()

"""The training loop against a bare PyTorch loop: ``python -m benchmarks.training_loop``.

Both train the same model, head and optimiser on the same in-memory data, without augmentation.
The bare loop does nothing else. The library's also logs every step, watches for collapse, follows
its learning-rate schedule and writes a checkpoint.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from largemargin import load_run
from largemargin.training import Settings, resolve_device, train

ROWS, BATCH_SIZE, ROUNDS = 8192, 64, 5
# The shape of a sample, the classes, and steps for a few seconds on a CPU.
CASES = {
    "residual-small, 28 x 28": ((1, 28, 28), 10, 100),
    "residual-mlp, 512 features": ((512,), 1000, 300),
}


def library_ms(data: Path, run: Path, steps: int) -> float:
    settings = Settings(
        steps=steps, batch_size=BATCH_SIZE, augment="none", precision="float32", test_fraction=0
    )
    train(data, run, settings, overwrite=True)
    # Up to the last checkpoint: loading the data and drawing the picture are not the loop.
    return 1000 * load_file(run / "checkpoint.safetensors")["progress/seconds"].item() / steps


def bare_ms(inputs: torch.Tensor, labels: torch.Tensor, run: Path, steps: int) -> float:
    device = resolve_device()
    model = load_run(run, "auto").train()
    optimizer = torch.optim.SGD(
        model.parameters(), lr=0.01, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True
    )
    start = time.perf_counter()
    for rows in torch.randint(ROWS, (steps, BATCH_SIZE)):
        optimizer.zero_grad()
        loss = model(inputs[rows].to(device), labels[rows].to(device))
        loss.backward()
        optimizer.step()
    loss.item()
    return 1000 * (time.perf_counter() - start) / steps


def main() -> None:
    torch.manual_seed(0)
    lines = ["| Model | Bare loop, ms a step | `train` | Ratio |", "|---|---|---|---|"]
    for name, (shape, classes, steps) in CASES.items():
        labels = torch.arange(ROWS) % classes
        inputs = torch.rand(classes, *shape)[labels] + 4 * torch.rand(ROWS, *shape)
        if len(shape) == 3:
            inputs = (inputs * 51).byte()
        with tempfile.TemporaryDirectory() as folder:
            data, run = Path(folder, "data.npz"), Path(folder, "run")
            np.savez(data, x=inputs.numpy(), y=labels.numpy())
            rounds = [
                (library_ms(data, run, steps), bare_ms(inputs, labels, run, steps))
                for _ in range(ROUNDS)
            ]
        library, bare = map(statistics.median, zip(*rounds, strict=True))
        lines.append(f"| {name} | {bare:.2f} | {library:.2f} | {library / bare:.2f} |")
    print(f"torch {torch.__version__}, {resolve_device()}, {torch.get_num_threads()} threads")
    print("\n".join(lines))


if __name__ == "__main__":
    main()

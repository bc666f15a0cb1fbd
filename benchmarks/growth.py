"""How time and memory grow with the batch and the classes, and what a first call costs."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks import peers
from benchmarks.report import Result, table
from benchmarks.timing import ON_GPU, median_ms, peak_mib, seconds_of
from benchmarks.work import Shape, batch_for, head_for, step

SHAPES = [Shape(256, 128, 100_000), Shape(2560, 128, 100_000), Shape(256, 128, 1_000_000)]
LARGEST = Shape(4096, 128, 1_000_000)
CPU_TARGET_MIB = 600
FIRST_CALL_TARGET_SECONDS = 10


def run() -> Result:
    _step(SHAPES[0])()  # Loads the compiler, whose memory does not grow with the sizes.
    rows = [_row(shape) for shape in [*SHAPES, LARGEST]]
    first, other = _first_calls()
    notes = [
        "ArcFace, forward and backward, with the default budget.",
        table(rows),
        f"In a new process with empty caches, the first step takes {first:.2f} s, and the first at "
        f"another batch size {other:.2f} s.",
    ]
    misses = [f"a first step in {FIRST_CALL_TARGET_SECONDS} s"] * (
        first > FIRST_CALL_TARGET_SECONDS
    )
    if not ON_GPU and rows[-1]["MiB beyond inputs and gradients"] > CPU_TARGET_MIB:
        misses.append(f"{CPU_TARGET_MIB} MiB at {LARGEST}")
    return Result("\n\n".join(notes), misses=misses)


def _step(shape: Shape):
    head, (x, labels) = head_for(shape, peers.MARGINS["ArcFace"]), batch_for(shape)
    return step(partial(head, x, labels), x, head.weight)


def _row(shape: Shape) -> dict:
    once, mib = _step(shape), []
    ms = 1000 * seconds_of(lambda: mib.append(peak_mib(once)))
    if shape != LARGEST or ON_GPU:
        ms = median_ms({"ours": once}, seconds=1, rounds=3)["ours"]
    gradients = 4 * shape.width * (shape.batch + shape.classes) / 2**20
    return {
        "B, D, C": shape,
        "ms": ms,
        "ns for each logit": 1e6 * ms / (shape.batch * shape.classes),
        "MiB beyond inputs and gradients": mib[0] - gradients,
        "MiB of the logits alone": 4 * shape.batch * shape.classes / 2**20,
    }


def _first_calls() -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"TRITON_CACHE_DIR": cache, "NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-m", __name__]
        return [float(word) for word in subprocess.check_output(command, env=env).split()]


if __name__ == "__main__":
    print(*(seconds_of(_step(SHAPES[0]._replace(batch=batch))) for batch in (256, 200)))

"""Timing contenders in turn, and measuring their memory."""

import ctypes
import gc
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Hashable
from pathlib import Path

import torch

from largemargin.ops import memory

Run = Callable[[], object]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # Of the products, unless a section says.
_BURST_SECONDS = 0.03


def autocast(dtype: torch.dtype = DTYPE) -> torch.autocast:
    return torch.autocast(
        DEVICE.type, dtype if dtype.itemsize == 2 else None, enabled=dtype != torch.float32
    )


def median_ms(
    runs: dict[Hashable, Run], seconds: float = 4, rounds: int = 5
) -> dict[Hashable, float]:
    """Time the runs in shuffled turns, for at least this long and this many rounds."""
    for run in runs.values():
        run()
    samples: dict[Hashable, list[float]] = {name: [] for name in runs}
    deadline = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        rounds -= 1
        for name in random.sample(list(runs), len(runs)):
            # Short runs repeat, so that none is timed only on the caches that another left.
            stop = time.perf_counter() + _BURST_SECONDS
            while time.perf_counter() < stop:
                samples[name].append(seconds_of(runs[name]))
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}


def seconds_of(run: Run) -> float:
    _wait()
    start = time.perf_counter()
    run()
    _wait()
    return time.perf_counter() - start


def peak_mib(run: Run) -> float:
    """How far memory rises during the run. On a CPU that is resident memory, on Linux only."""
    memory._SPARE.clear()  # Or what our last step left for the next would not be counted.
    gc.collect()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    if sys.platform != "linux":
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_peak_mib()
    run()
    return _resident_peak_mib() - before


def _resident_peak_mib() -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1024


def _wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()

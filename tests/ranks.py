"""Running a test's function on several gloo ranks."""

import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_PATIENCE_SECONDS = 240
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["largemargin.distributed", "torch._dynamo", "pytest"])


def exit_codes(size, function, *arguments):
    """Run ``function(rank, *arguments)`` on each of ``size`` ranks. A hang is a failure."""
    with tempfile.TemporaryDirectory() as folder:
        job = (size, f"{folder}/store", function.__code__.co_filename, function.__name__, arguments)
        processes = [_CONTEXT.Process(target=_rank, args=(rank, *job)) for rank in range(size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (alive := [p.sentinel for p in processes if p.is_alive()]) and wait(
            alive, deadline - time.monotonic()
        ):
            pass
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
    assert None not in codes, "a rank hangs"
    return codes


def on_ranks(size, function, *arguments):
    assert exit_codes(size, function, *arguments) == [0] * size, "see the ranks' stderr"


def own(tensor, counts):
    """This rank's rows."""
    return tensor.split(counts)[dist.get_rank()]


def _rank(rank, size, store, file, name, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = timedelta(seconds=2 * _PATIENCE_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    runpy.run_path(file)[name](rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()

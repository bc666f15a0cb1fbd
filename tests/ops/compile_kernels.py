"""Drive the real launchers, but compile each kernel for a GPU in place of running it.

Prints what was built, as JSON. It needs a process of its own, without TRITON_INTERPRET.
"""

import json
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from largemargin import ArcFace, LSoftmax, MarginHead, softmax, softmax_cross_entropy
from largemargin.ops import fused_softmax


def launch_everything(batch):
    everything = {"sub_centers": 2, "label_smoothing": 0.1, "dtype": torch.float16}
    for dtype, width, margin, options in [
        (torch.bfloat16, 512, ArcFace(), {}),
        (torch.float16, 100, ArcFace(), everything),
        (torch.float32, 192, LSoftmax(), {}),
    ]:
        head = MarginHead(width, 1001, margin, backend="triton", memory_budget=2**20, **options)
        x, labels = torch.randn(batch, width, requires_grad=True), torch.randint(1001, (batch,))
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = head(x, labels, mix=(labels, 0.5) if options else None)
        loss.backward()
    x = torch.randn(batch, 21, 8, 8, requires_grad=True)
    labels = torch.zeros(batch, 8, 8, dtype=torch.long)
    (softmax(x, 1).sum() + softmax_cross_entropy(x, labels)).backward()


def compile_for(capability):
    target, built, run = GPUTarget("cuda", capability, 32), {}, JITFunction.run
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
        )
    )

    def compile_only(self, *arguments, grid, warmup, **keywords):
        kernel = run(self, *arguments, grid=grid, warmup=True, **keywords)
        facts = {"name": kernel.name, "target": str(capability), "shared": kernel.metadata.shared}
        built.setdefault(kernel.hash, {**facts, "for_a_new_batch": batch != 256})

    JITFunction.run = compile_only
    for batch in (256, 1, 77, 1000):
        launch_everything(batch)
    JITFunction.run = run
    return list(built.values())


if __name__ == "__main__":
    fused_softmax.suits_triton = lambda x: True
    print(json.dumps(compile_for(80) + compile_for(90)))

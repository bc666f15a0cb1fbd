"""Drive the real launchers, but compile each kernel for a GPU in place of running it.

Prints what was built, as JSON. It needs a process of its own, without TRITON_INTERPRET.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from largemargin import (
    ArcFace,
    Curricular,
    InterTopK,
    LSoftmax,
    MarginHead,
    SphereFace2,
    softmax,
    softmax_cross_entropy,
)
from largemargin.ops import gpu
from largemargin.ops.deferred.terms import Terms
from largemargin.ops.rivals import op as rivals
from largemargin.ops.rivals.triton import plan, products
from largemargin.ops.softmax import op
from largemargin.optim import FusedAdamW, FusedSGD

# The smallest card of each kind: sm_86 runs sm_80's code, and has less shared memory.
CARDS = {80: gpu.Card(2**33, 99 * 1024, False, True), 90: gpu.Card(2**36, 227 * 1024, True, True)}


def launch_everything(batch):
    everything = {"sub_centers": 2, "label_smoothing": 0.1, "dtype": torch.float16}
    for dtype, width, margin, options in [
        (torch.bfloat16, 512, ArcFace(), {}),
        (torch.bfloat16, 256, ArcFace(), {"dtype": torch.bfloat16}),
        (torch.float16, 128, ArcFace(), {}),
        (torch.float16, 101, ArcFace(), everything),
        (torch.float32, 192, LSoftmax(), {"bias": True}),
        (torch.bfloat16, 128, ArcFace(), {"rivals": Curricular(), "label_smoothing": 0.1}),
        (torch.bfloat16, 128, ArcFace(), {"rivals": InterTopK()}),
        (torch.bfloat16, 128, SphereFace2(kind="arc", t=2.5), {}),
    ]:
        head = MarginHead(width, 1001, margin, backend="triton", memory_budget=2**22, **options)
        x, labels = torch.randn(batch, width, requires_grad=True), torch.randint(1001, (batch,))
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = head(x.to(dtype), labels, mix=(labels, 0.5) if "dtype" in options else None)
        loss.backward()
        if width in (512, 256):  # The update, in float32 and in bfloat16.
            head.zero_grad()
            optimizer = FusedSGD(head, momentum=0.9) if width == 512 else FusedAdamW(head)
            with torch.autocast("cpu", dtype):
                head(x.to(dtype), labels).backward()
            optimizer.step()
    head.predict(x, 5)
    for dtype in (torch.bfloat16, torch.float32):
        rows = torch.empty(-(-batch // 16) * 16, 200, dtype=dtype)
        for left, right in [(rows, rows.T), (rows.T, rows)]:
            products.recordable_product(left, right)
    x = torch.randn(batch, 21, 8, 8, requires_grad=True)
    labels = torch.zeros(batch, 8, 8, dtype=torch.long)
    for op._STRIDED_ROWS in ((1, 1), (2**20, 1)):
        (softmax(x, 1).sum() + softmax_cross_entropy(x, labels)).backward()


def compile_for(capability):
    target, built, run = GPUTarget("cuda", capability, 32), {}, JITFunction.run
    gpu.card_of = lambda device: CARDS[capability]
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
        )
    )

    def compile_only(self, *arguments, grid, warmup, **keywords):
        kernel = run(self, *arguments, grid=grid, warmup=True, **keywords)
        facts = {
            "name": kernel.name,
            "fits": kernel.metadata.shared <= CARDS[capability].shared_memory,
            "has_product": "mma" in kernel.asm["ptx"],
            "copies_ahead": "cp.async" in kernel.asm["ptx"],
            "for_a_new_batch": batch != 256,
        }
        built.setdefault(kernel.hash, facts)

    JITFunction.run = compile_only
    for batch in (256, 1, 77, 1000):
        launch_everything(batch)
    return list(built.values())


if __name__ == "__main__":
    op.suits_triton = lambda x: True
    plan._FEWEST_LOGITS_FOR_DESCRIPTORS = 0
    # No kernel has written the indices that these read.
    rivals.geometry.take_rows = lambda weight, index: weight[index * 0]
    rivals.add_rows_ = lambda *_: None
    Terms._all_rows = lambda self: (torch.zeros(len(self.terms[0].rows)).long(), self.terms[0].rows)
    print(json.dumps(compile_for(int(sys.argv[1]))))

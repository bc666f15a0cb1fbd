"""Many classes over several processes, with sampling, clipping and a checkpoint to resume from.

torchrun --standalone --nproc-per-node 2 examples/sharded.py FOLDER [STEPS]
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from largemargin import CosFace, ShardedMarginHead
from largemargin.distributed import load_checkpoint, save_checkpoint
from largemargin.optim import SparseAdamW, clip_grad_norm_

CLASSES, WIDTH, BATCH = 1001, 32, 128


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(WIDTH, WIDTH)
        margin = CosFace(0.2, scale=16)
        self.head = ShardedMarginHead(WIDTH, CLASSES, margin, sample_rate=0.6, sparse=True)

    def forward(self, inputs, labels):
        return self.head(self.backbone(inputs), labels)


def main(folder, steps=100):
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    torch.manual_seed(0)
    prototypes = torch.randn(CLASSES, WIDTH, device=device)  # The data: these, with noise.

    model = Model().to(device)
    wrapped = nn.parallel.DistributedDataParallel(model)  # It leaves the head's shards alone.
    optimizers = [
        torch.optim.AdamW(model.backbone.parameters(), lr=1e-3),
        SparseAdamW(model.head.parameters(), lr=0.1),
    ]
    done = load_checkpoint(folder, model, optimizers)["steps"] if Path(folder).exists() else 0

    for step in range(done, int(steps)):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        labels = torch.randint(CLASSES, (BATCH,), device=device)
        inputs = prototypes[labels] + 0.3 * torch.randn(BATCH, WIDTH, device=device)
        model.zero_grad()
        wrapped(inputs, labels).backward()
        clip_grad_norm_(model.parameters(), 5)
        for optimizer in optimizers:
            optimizer.step()
    save_checkpoint(folder, model, optimizers, {"steps": max(done, int(steps))})

    best = model.head.predict(model.backbone(prototypes)).classes[:, 0]
    accuracy = (best.cpu() == torch.arange(CLASSES)).float().mean()
    if dist.get_rank() == 0:
        print(f"accuracy {accuracy:.3f} after steps {done} to {steps}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

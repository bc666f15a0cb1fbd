"""Files of format version 1 open, whole, in every release. Never write these fixtures anew."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from support import assert_near

from largemargin import AdaFace, MarginHead
from largemargin.distributed import load_checkpoint
from largemargin.optim import SparseAdamW

# Saved after three steps on two ranks, with the batch and the results of the fourth.
SAVED = Path(__file__).parent / "fixtures/head_v1"
FOURTH = load_file(SAVED / "next_step.safetensors")


def new_head():
    margin = AdaFace(scale=8, momentum=0.3, warmup_steps=10)
    return MarginHead(4, 3, margin, class_weight=torch.ones(3), sparse=True)


def test_a_state_dict_gives_the_next_loss():
    head = new_head()

    head.load_state_dict(torch.load(SAVED / "state_dict.pt"))

    assert_near(head(FOURTH["features"], FOURTH["labels"]), FOURTH["loss"])


def test_a_checkpoint_gives_the_next_update():
    head = new_head()
    optimizer = SparseAdamW(head.parameters())

    extra = load_checkpoint(SAVED / "checkpoint", head, [optimizer])
    head(FOURTH["features"], FOURTH["labels"]).backward()
    optimizer.step()

    assert extra == {"epoch": 1}
    assert_near(head.weight, FOURTH["weight"])

"""Comparing a head's replays with its plain ops."""

import copy
import random

import torch
from gpu_stand_in import Launches
from support import CLASSES, assert_all_near, assert_near, batch_for, with_grads

from largemargin import MarginHead
from largemargin._core import recording


class Twins:
    """A head whose calls are recorded, beside a copy that runs them as plain ops."""

    def __init__(self, monkeypatch, margin, **options):
        random.seed(0)
        self.head = MarginHead(6, CLASSES, margin, **options)
        self.plain, self.monkeypatch = copy.deepcopy(self.head), monkeypatch

    def change(self, change):
        for head in (self.head, self.plain):
            change(head)

    def compare(self, run, calls=3):
        """Run both on new batches, and return whether the last call was replayed."""
        for call in range(calls):
            seed = random.getrandbits(32) if call else 0
            torch.manual_seed(seed)
            with Launches() if call == calls - 1 else torch.enable_grad() as launches:
                ours = run(self.head)
            with self.monkeypatch.context() as patch:
                patch.setattr(recording, "applies_to", lambda tensor: False)
                torch.manual_seed(seed)
                assert_all_near(ours, run(self.plain))
            assert_all_near(*(head.state_dict().values() for head in (self.head, self.plain)))
            assert_near(self.head.stats[2:], self.plain.stats[2:])
            assert_near(self.head.stats.margin_strength, self.plain.stats.margin_strength)
        self.launched = launches.names
        return "replay" in launches.names


def step(head, rows=9, mixed=False):
    x, labels = batch_for(head, rows)
    labels[0] = head.ignore_index
    loss = head(x, labels, mix=(labels.flip(0), torch.rand(rows)) if mixed else None)
    return with_grads(loss, x, *head.parameters(), upstream=torch.randn_like(loss))

"""Checkpoints load at any world size, and are never half there."""

import os
import pickle
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import exit_codes, on_ranks
from support import assert_all_near, assert_near, head_with
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from largemargin import AdaFace, LSoftmax, MarginHead, ShardedMarginHead
from largemargin.distributed import _planners, load_checkpoint, save_checkpoint
from largemargin.optim import SparseAdamW


class Trainer(nn.Module):
    """Sharded if there is a process group. Its state has every kind that a head can have."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        margin = AdaFace(scale=8, momentum=0.3, warmup_steps=9)
        self.backbone, self.head = nn.Linear(5, 6), MarginHead(6, 7, margin, sub_centers=2)
        self.head.sparse, self.wrapped = True, [self]
        if dist.is_initialized():
            self.head = ShardedMarginHead.from_head(self.head)
            self.wrapped = [DistributedDataParallel(self)]
        self.optimizers = [
            torch.optim.AdamW(self.backbone.parameters(), 0.01 + seed),
            SparseAdamW(self.head.parameters(), 0.02 + seed),
        ]

    def forward(self, x, y):
        return self.head(self.backbone(x), y)

    def run(self, steps):
        size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        for step in steps:
            torch.manual_seed(step)
            batch = torch.randn(12, 5), torch.randint(7, (12,))
            self.zero_grad()
            self.wrapped[0](*(part.chunk(size)[rank] for part in batch)).backward()
            for optimizer in self.optimizers:
                optimizer.step()
        head = self.head.to_head() if dist.is_initialized() else self.head
        return [self.backbone.weight.detach(), *head.state_dict().values()]


def train_and_save(rank, folder):
    _planners._PIECE_BYTES, before = 72, _planners._PIECE_BYTES
    trainer = Trainer(seed=0)
    trainer.run(range(4))
    save_checkpoint(folder, trainer.wrapped[0], trainer.optimizers, {"step": 4})
    _planners._PIECE_BYTES = before


def load_and_continue(rank, folder, expected):
    trainer = Trainer(seed=1)
    extra = load_checkpoint(folder, trainer, trainer.optimizers)
    assert_all_near(trainer.run(range(extra["step"], 8)), map(torch.tensor, expected))


@pytest.fixture
def unbroken():
    return [tensor.tolist() for tensor in Trainer(seed=0).run(range(8))]


def test_saved_on_two_ranks_it_continues_on_one_on_three_and_unsharded(tmp_path, unbroken):
    on_ranks(2, train_and_save, tmp_path)

    on_ranks(1, load_and_continue, tmp_path, unbroken)
    on_ranks(3, load_and_continue, tmp_path, unbroken)
    load_and_continue(0, tmp_path, unbroken)


def test_a_plain_heads_checkpoint_continues_sharded(tmp_path, unbroken):
    train_and_save(0, tmp_path)

    on_ranks(2, load_and_continue, tmp_path, unbroken)


def die_while_saving(rank, folder, victim):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    if rank == victim == 0:
        Path.replace = die  # All is written, but not yet published.
    elif rank == victim:
        os.fsync = die
    trainer = Trainer(seed=2)
    save_checkpoint(folder, trainer, trainer.optimizers, {"step": 0})


def test_a_kill_during_a_save_leaves_the_checkpoint_before_it(tmp_path, unbroken):
    on_ranks(2, train_and_save, tmp_path)

    for victim in (0, 1):
        assert exit_codes(2, die_while_saving, tmp_path, victim)[victim] == -signal.SIGKILL
        load_and_continue(0, tmp_path, unbroken)

    (tmp_path / "shards-of-mine").mkdir()
    train_and_save(0, tmp_path)
    assert len(list(tmp_path.glob("shards-*"))) == 2


def trio():
    return head_with([[1, 0], [0, 1], [-1, 0]], LSoftmax(4, 0))


def save_trio(rank, folder):
    save_checkpoint(folder, ShardedMarginHead.from_head(trio()))


def load_trio(rank, folder):
    head = ShardedMarginHead(2, 3, LSoftmax(4, 0))
    load_checkpoint(folder, head)
    assert_near(head(torch.tensor([[3.0, 4], [1, 2], [-2, 1]]), torch.arange(3)), 4.514732)


def test_a_missing_shard_is_an_error_that_names_its_classes(tmp_path):
    on_ranks(2, save_trio, tmp_path)
    on_ranks(4, load_trio, tmp_path)
    first, second = sorted(tmp_path.glob("*/*.distcp"))
    head = MarginHead(2, 3)
    before = head.weight.clone()

    second.unlink()
    with pytest.raises(FileNotFoundError, match=r"weight lacks classes 2 to 2\."):
        load_checkpoint(tmp_path, head)
    first.write_bytes(first.read_bytes()[:100])
    with pytest.raises(FileNotFoundError, match=r"weight lacks classes 0 to 2\."):
        load_checkpoint(tmp_path, head)
    assert head.weight.equal(before)


def use_state_dicts(rank, folder):
    for centres in (1, 2):
        plain = MarginHead(4, 5, sub_centers=centres)
        saved, loaded = (
            ShardedMarginHead.from_head(plain),
            ShardedMarginHead(4, 5, sub_centers=centres),
        )
        dcp.save(saved.state_dict(), checkpoint_id=folder / str(centres))
        state = loaded.state_dict()
        dcp.load(state, checkpoint_id=folder / str(centres))
        loaded.load_state_dict(state)
        assert loaded.to_head().weight.equal(plain.weight)
        loaded.reset_parameters()
        loaded.load_state_dict(plain.state_dict())
        assert loaded.weight.equal(saved.weight)

    if rank == 0:
        torch.save(saved.state_dict(), folder / "first.pt")
    dist.barrier()
    if rank == 1:
        with pytest.raises(ValueError, match="shard of another rank"):
            loaded.load_state_dict(torch.load(folder / "first.pt"))
    with pytest.raises(ValueError, match="must be the whole weight"):
        loaded.load_state_dict({**state, "weight": saved.weight.detach()})


def test_a_state_dict_suits_pytorchs_checkpoints_and_no_other_rank(tmp_path):
    on_ranks(2, use_state_dicts, tmp_path)


def test_what_does_not_fit_is_named(tmp_path):
    head = MarginHead(4, 5)
    optimizer = torch.optim.SGD(head.parameters())
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        load_checkpoint(tmp_path, head)
    with pytest.raises(TypeError, match="extra"):
        save_checkpoint(tmp_path, head, extra={"where": tmp_path})
    with pytest.raises(ValueError, match="parameter that the model lacks"):
        save_checkpoint(tmp_path, MarginHead(4, 5), optimizer)
    save_checkpoint(tmp_path, head)

    with pytest.raises(ValueError, match=r"model.weight has shape \(5, 4\).*\(6, 4\)"):
        load_checkpoint(tmp_path, MarginHead(4, 6))
    with pytest.raises(ValueError, match="margin_state"):
        load_checkpoint(tmp_path, MarginHead(4, 5, AdaFace()))
    with pytest.raises(ValueError, match="has 0 optimisers"):
        load_checkpoint(tmp_path, head, optimizer)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))

    with pytest.raises(ValueError, match="not a checkpoint's index"):
        load_checkpoint(tmp_path, MarginHead(4, 5))

    assert not (tmp_path / "made").exists()

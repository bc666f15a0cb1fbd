"""The fused optimisers on several ranks equal PyTorch's on one."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from support import assert_near, relative_error
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from largemargin import AdaFace, LSoftmax, MarginHead, ShardedMarginHead
from largemargin.distributed import load_checkpoint, save_checkpoint
from largemargin.optim import FusedAdamW, FusedSGD, clip_grad_norm_

SGD = (FusedSGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01})
ADAMW = (FusedAdamW, torch.optim.AdamW, {"lr": 0.01, "eps": 1e-4})


class Net(nn.Module):
    def __init__(self, classes=301, dtype=torch.float64, **options):
        super().__init__()
        torch.manual_seed(0)
        options = {"backend": "blocked", "memory_budget": 2**14, "dtype": dtype, **options}
        self.backbone = nn.Linear(5, 6, dtype=dtype)
        self.head = MarginHead(6, classes, AdaFace(scale=8, momentum=0.5), **options)

    def forward(self, x, y):
        return self.head(self.backbone(x), y)

    def sharded(self):
        self.head = ShardedMarginHead.from_head(self.head)
        return self


def train(net, optimizer, steps, *, wrapped=None, clip=clip_grad_norm_):
    """Each rank of a wrapped net takes its share of the batches. The second step overflows."""
    size, rank = (1, 0) if wrapped is None else (dist.get_world_size(), dist.get_rank())
    scaler = torch.amp.GradScaler("cpu", init_scale=8, enabled=clip is not None)
    for step in steps:
        torch.manual_seed(step)
        optimizer.zero_grad()
        for _ in range(2):
            x = torch.randn(6, 5, dtype=net.head.weight.dtype).chunk(size)[rank]
            loss = (wrapped or net)(x, torch.randint(net.head.num_classes, (6,)).chunk(size)[rank])
            scaler.scale(loss * (torch.inf if clip and (step, rank) == (1, 0) else 1)).backward()
        if clip is not None:
            scaler.unscale_(optimizer)
            clip(net.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()


def assert_same(net, expected):
    head = net.head.to_head() if isinstance(net.head, ShardedMarginHead) else net.head
    for ours, theirs in [(head, expected.head), (net.backbone, expected.backbone)]:
        weight = ours.weight.full_tensor() if hasattr(ours.weight, "full_tensor") else ours.weight
        assert_near(weight, theirs.weight, 1e-9)


def train_sharded(rank):
    for (ours, theirs, settings), clip, options in [
        (SGD, clip_grad_norm_, {}),
        (ADAMW, nn.utils.clip_grad_norm_, {"sub_centers": 2, "label_smoothing": 0.1}),
        (SGD, nn.utils.clip_grad_norm_, {"classes": 2}),  # A third rank has no class.
    ]:
        expected, net = Net(**options), Net(**options).sharded()
        train(expected, theirs(expected.parameters(), **settings), range(4))
        wrapped = DistributedDataParallel(net)
        train(net, ours(net, **settings), range(4), wrapped=wrapped, clip=clip)
        assert_same(net, expected)
        assert "classes" in options or net.head.weight.grad.terms.is_spent

    nets = [Net(sample_rate=0.2).sharded() for _ in range(2)]
    optimizers = FusedSGD(nets[0], **SGD[2]), torch.optim.SGD(nets[1].parameters(), **SGD[2])
    for net, optimizer in zip(nets, optimizers, strict=True):
        train(net, optimizer, range(3), wrapped=DistributedDataParallel(net))
    assert_near(nets[0].head.weight, nets[1].head.weight, 1e-9)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_sharded_head_trains_as_one_process_does(size):
    on_ranks(size, train_sharded)


def train_wrapped(rank):
    def build():
        net = Net()
        net.head.margin = LSoftmax(4, 0)  # It keeps no statistics of a rank's own rows.
        return net

    expected = build()
    train(expected, torch.optim.AdamW(expected.parameters(), **ADAMW[2]), range(3), clip=None)
    for wrap in [
        DistributedDataParallel,
        lambda net: DistributedDataParallel(net, gradient_as_bucket_view=True),
        lambda net: fully_shard(net, mesh=init_device_mesh("cpu", (2,))),
    ]:
        wrapped = wrap(net := build())
        train(net, FusedAdamW(net, **ADAMW[2]), range(3), wrapped=wrapped, clip=None)
        assert_same(net, expected)

    early = FusedSGD(net := build())
    fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(RuntimeError, match="Make the optimiser after"):
        train(net, early, range(1), wrapped=net, clip=None)

    net = Net(dtype=torch.bfloat16)
    train(net, FusedSGD(net, 0.01), range(3), wrapped=DistributedDataParallel(net), clip=None)
    first = net.head.weight.detach().float()
    dist.broadcast(first, 0)
    assert net.head.weight.float().equal(first)


def test_a_head_that_a_wrapper_copies_or_splits_gets_the_dense_result():
    on_ranks(2, train_wrapped)


def resume(rank, folder):
    for dtype in (torch.bfloat16, torch.float64):
        nets = [Net(dtype=dtype).sharded() for _ in range(2)]
        optimizers = FusedAdamW(nets[0], **ADAMW[2]), FusedAdamW(nets[1])
        wrapped = [DistributedDataParallel(net) for net in nets]
        train(nets[0], optimizers[0], range(2), wrapped=wrapped[0], clip=None)
        save_checkpoint(folder, nets[0], optimizers[0])
        load_checkpoint(folder, nets[1], optimizers[1])
        for net, optimizer, model in zip(nets, optimizers, wrapped, strict=True):
            train(net, optimizer, range(2, 4), wrapped=model, clip=None)
        assert nets[0].head.weight.equal(nets[1].head.weight)


def test_a_checkpoint_resumes_exactly_and_at_another_world_size(tmp_path):
    on_ranks(2, resume, tmp_path)

    expected, net = Net(), Net()
    train(expected, torch.optim.AdamW(expected.parameters(), **ADAMW[2]), range(4), clip=None)
    load_checkpoint(tmp_path, net, optimizer := FusedAdamW(net))
    train(net, optimizer, range(2, 4), clip=None)
    assert relative_error(net.head.weight, expected.head.weight) < 1e-9

"""Heads inside DDP and FSDP are right, or refused."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, own
from support import assert_all_near, assert_near, head_with
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from largemargin import AdaFace, LSoftmax, MarginHead, ShardedMarginHead


class Net(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.backbone, self.head = nn.Linear(5, 6), head

    def forward(self, x, y):
        return self.head(self.backbone(x), y)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def wrap_a_plain_head(rank):
    x, y = torch.tensor([[3.0, 4], [1, 2], [-2, 1]]), torch.arange(3)
    for backend in ("plain", "blocked"):
        for wrapper in ("ddp", "fsdp"):
            plain = head_with([[1, 0], [0, 1], [-1, 0]], LSoftmax(4, 0), backend=backend)
            head = copy.deepcopy(plain)
            if wrapper == "ddp":
                wrapped = DistributedDataParallel(head)
            else:
                wrapped = fully_shard(head, mesh=init_device_mesh("cpu", (2,)))
            for _ in range(2):
                head.zero_grad()
                assert_near(head.logits(x, y), plain.logits(x, y))
                assert_all_near(head.predict(x, 2), plain.predict(x, 2))
                loss = wrapped(x, y)
                loss.backward()
                assert_near(loss, 4.514732)
                assert_near(whole(head.weight.grad)[2], [-0.140989, -2.341568])


def test_a_plain_head_works_under_ddp_and_fsdp():
    on_ranks(2, wrap_a_plain_head)


def wrap_a_sharded_head(rank):
    mesh = init_device_mesh("cpu", (2,))
    for wrapper in ("ddp", "fsdp"):
        plain = Net(MarginHead(6, 8, AdaFace(scale=8, momentum=0.5)))
        net = copy.deepcopy(plain)
        net.head = copy.deepcopy(ShardedMarginHead.from_head(plain.head))
        if wrapper == "ddp":
            wrapped = DistributedDataParallel(net)
        else:
            wrapped = fully_shard(net, mesh=mesh, ignored_params={net.head.weight})
        for _ in range(3):
            x, y = torch.randn(7, 5), torch.randint(8, (7,))
            plain(x, y).backward()
            wrapped(own(x, [5, 2]), own(y, [5, 2])).backward()
        assert_near(whole(net.backbone.weight.grad), plain.backbone.weight.grad)
        assert_near(net.head.weight.grad, own(plain.head.weight.grad, 4))
        assert net.head.weight.equal(own(plain.head.weight, 4))

    with pytest.raises(TypeError, match="ignored_params"):
        fully_shard(Net(ShardedMarginHead(6, 8)), mesh=mesh)
    with pytest.raises(ValueError, match="without DDP"):
        DistributedDataParallel(ShardedMarginHead(6, 8))
    alone = [dist.new_group([member]) for member in range(2)][rank]
    with pytest.raises(ValueError, match="same process group"):
        DistributedDataParallel(Net(ShardedMarginHead(6, 8, group=alone)))


def test_a_sharded_head_is_left_alone_or_refused():
    on_ranks(2, wrap_a_sharded_head)

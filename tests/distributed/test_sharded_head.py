"""A sharded head gives what one process gives."""

import copy
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, own
from support import (
    CLASSES,
    DETERMINISTIC_MARGINS,
    assert_all_near,
    assert_near,
    batch_for,
    head_with,
    needs_gpu,
    with_grads,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from largemargin import (
    ArcFace,
    ElasticFace,
    InverseDecay,
    LSoftmax,
    MarginHead,
    ShardedMarginHead,
)
from largemargin.optim import SparseSGD, clip_grad_norm_

PURE = LSoftmax(4, anneal=0)
TRIO = [[1, 0], [0, 1], [-1, 0]]
COUNTS = {2: [[5, 4], [9, 0]], 3: [[2, 0, 7], [3, 3, 3]], 4: [[1, 4, 3, 1], [0, 0, 9, 0]]}


def rows_of(sharded, whole):
    count = sharded.sub_centers
    return whole[sharded.classes.start * count : sharded.classes.stop * count]


def train_beside_one_process(rank):
    size = dist.get_world_size()
    for index, margin in enumerate(DETERMINISTIC_MARGINS.values()):
        backend = ["plain", "blocked"][(index + size) % 2]
        backbone, head = nn.Linear(5, 6), MarginHead(6, CLASSES, margin, backend=backend)
        ddp = DistributedDataParallel(copy.deepcopy(backbone))
        sharded = ShardedMarginHead.from_head(head)
        pairs = [[*backbone.parameters(), head.weight], [*ddp.parameters(), sharded.weight]]
        optimizers = [torch.optim.SGD(parameters, 0.002, momentum=0.9) for parameters in pairs]
        for step in range(20):
            x, y, counts = torch.randn(9, 5), torch.randint(CLASSES, (9,)), COUNTS[size][step % 2]
            losses = head(backbone(x), y), sharded(ddp(own(x, counts)), own(y, counts))
            for loss, optimizer in zip(losses, optimizers, strict=True):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            assert_near(losses[1], losses[0])
        assert_all_near(ddp.parameters(), backbone.parameters())
        whole = sharded.to_head()
        assert_all_near(whole.state_dict().values(), head.state_dict().values())
        assert_near(sharded.stats[2:], head.stats[2:])


@pytest.mark.parametrize("size", [2, 3, 4])
def test_twenty_steps_match_one_process_for_every_margin(size):
    on_ranks(size, train_beside_one_process)


def compare_options(rank):
    counts = [4, 0, 5]
    weights = {"class_weight": torch.rand(4), "label_smoothing": 0.2}
    for options in [{}, weights, {**weights, "sub_centers": 2, "reduction": "none"}]:
        for mixing in ([], [0], [0, 1, 2]):
            # Four classes leave the third rank without any.
            head = MarginHead(6, 4, ArcFace(scale=8), backend="blocked", **options)
            sharded = ShardedMarginHead.from_head(head, scale_feature_grad=False)
            x, y = batch_for(head)
            y[1], other = -100, y.flip(0)
            mixes = torch.tensor([r in mixing for r in range(3)]).repeat_interleave(
                torch.tensor(counts)
            )
            other, share = torch.where(mixes, other, y), torch.rand(9) * mixes
            upstream = torch.rand(9) if head.reduction == "none" else None
            loss = head(x, y, mix=(other, share) if mixing else None)
            loss, dx, dw = with_grads(loss, x, head.weight, upstream=upstream)

            mine = own(x, counts)
            mix = (own(other, counts), own(share, counts)) if rank in mixing else None
            ours = sharded(mine, own(y, counts), mix=mix)
            ours = with_grads(ours, mine, sharded.weight, upstream=upstream)

            assert_all_near(ours, (loss, own(dx, counts), rows_of(sharded, dw)))
            assert_all_near(sharded.predict(mine, 3), head.predict(mine, 3))


def test_options_and_predict_match_even_with_an_empty_shard():
    on_ranks(3, compare_options)


def hazards(rank):
    x, y = torch.tensor([[3.0, 4], [1, 2], [-2, 1]]), torch.arange(3)
    for backend in ("plain", "blocked"):
        for counts in ([2, 1], [3, 0]):
            head = ShardedMarginHead.from_head(head_with(TRIO, PURE, backend=backend))
            loss = head(own(x, counts), own(y, counts))
            loss.backward()
            assert_near(loss, 4.514732)
            assert head.classes == [range(2), range(2, 3)][rank]
            if rank == 1:
                assert_near(head.weight.grad, [[-0.140989, -2.341568]])

        head = ShardedMarginHead.from_head(head_with(TRIO[:2], PURE, backend=backend))
        mine = own(x[:1], [1, 0]).requires_grad_(rank == 0)
        loss = head(mine, own(y[:1], [1, 0]))
        loss.backward()
        assert_near(loss, 9.784056)
        assert_near(head.weight.grad, [[[5.783674, -10.75139], [2.999831, 3.999775]][rank]])
        if rank == 0:
            assert_near(mine.grad / 2, [[-1.026182, 3.215499]])
        assert head(x[:0], y[:0]) == 0


def test_uneven_shards_and_a_shard_without_a_rival():
    on_ranks(2, hazards)


def scale_the_loss(rank):
    head = ShardedMarginHead.from_head(head_with(TRIO[:2], PURE))
    optimizer, scaler = torch.optim.SGD(head.parameters(), 1), torch.amp.GradScaler("cpu", 1024)

    def step(head, optimizer, x):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = head(own(torch.tensor([x]), [1, 0]), own(torch.tensor([0]), [1, 0]))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    step(head, optimizer, [3.0, 4.0])
    assert_near(head.weight.grad, [[[5.783674, -10.75139], [2.999831, 3.999775]][rank]], 0.01)
    before = head.weight.clone()
    step(head, optimizer, [torch.inf, 4.0])
    assert head.weight.equal(before)
    assert scaler.get_scale() == 512

    # Here only the second shard's gradient overflows.
    tiny = ShardedMarginHead.from_head(head_with([[1, 0], [0, 1e-18]], ArcFace(0, 1)))
    scaler = torch.amp.GradScaler("cpu", 2.0**80)
    before = tiny.weight.clone()
    step(tiny, torch.optim.SGD(tiny.parameters(), 1), [3.0, 4.0])
    assert tiny.weight.equal(before)
    assert scaler.get_scale() == 2.0**79


def test_all_ranks_skip_an_overflow_together():
    on_ranks(2, scale_the_loss)


def make_mistakes(rank):
    head, x, y = ShardedMarginHead(4, 6), torch.randn(3, 4), torch.arange(3)
    wrong = rank == 1
    with pytest.raises(ValueError, match=r"labels must be in the range \[0, 5\].*got 6"):
        head(x, y + 4 * wrong)
    with pytest.raises(ValueError, match="features must have shape" if wrong else "Rank 1 refused"):
        head(x[:, wrong:], y)
    with pytest.raises((TypeError, ValueError), match="integer class" if wrong else "Rank 1"):
        head(x, y.float() if wrong else y)
    with pytest.raises(ValueError, match=r"their k is \[1, 2, 1\]"):
        head.predict(x, 1 + wrong)
    with pytest.raises(ValueError, match="their grad_enabled"), torch.set_grad_enabled(wrong):
        head(x, y)
    with pytest.raises(ValueError, match="their num_classes"):
        ShardedMarginHead(4, 6 + wrong)(x, y)
    with pytest.raises(TypeError, match="labels are required"):
        head(x)
    assert head(x, y).isfinite()


def test_a_mistake_on_one_rank_is_an_error_on_all():
    on_ranks(3, make_mistakes)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        ShardedMarginHead(4, 6)


def count_collectives(rank):
    calls = Counter()

    def counted(name, collective):
        return lambda *arguments: (calls.update([name]), collective(*arguments))

    for name in ("all_gather", "all_reduce", "all_to_all_single"):
        setattr(dist, name, counted(name, getattr(dist, name)))
    head = ShardedMarginHead(4, 50, label_smoothing=0.1, sample_rate=0.5)
    x, y = torch.randn(3, 4, requires_grad=True), torch.arange(3)
    totals = []
    with torch.profiler.profile() as profile:
        loss = head(x, y, mix=(y + 1, 0.3))
        totals.append(calls.total())
        loss.backward()
        totals.append(calls.total())
        head.predict(x)
    assert [*totals, calls.total()] == [4, 6, 9]
    assert sum(event.name.startswith("c10d::") for event in profile.events()) == 9


def test_the_number_of_collectives_is_as_documented():
    on_ranks(2, count_collectives)


def draw(rank):
    head = ShardedMarginHead(8, 6, ElasticFace())
    first, second = head.to_head().weight.chunk(2)
    assert (first != second).all()
    torch.manual_seed(0)
    assert ShardedMarginHead(8, 6).weight.equal(head.weight)

    x, y = torch.randn(4, 8), torch.arange(4)
    torch.manual_seed(rank)
    losses = torch.stack([head(x, y), head(x, y)]).detach()
    mean = losses.clone()
    dist.all_reduce(mean)
    assert losses.equal(mean / 2)
    assert losses[0] != losses[1]


def test_shards_differ_and_random_margins_agree():
    on_ranks(2, draw)


def recompute(rank):
    head = ShardedMarginHead(6, 5, LSoftmax(4, InverseDecay(8, 0.5, 1)), backend="blocked")
    twin = copy.deepcopy(head)
    x, y = torch.randn(3, 6, requires_grad=True), torch.arange(3) + rank
    for call in (lambda *batch: checkpoint(twin, *batch, use_reentrant=False), torch.compile(twin)):
        assert_all_near(
            with_grads(call(x, y), x, twin.weight), with_grads(head(x, y), x, head.weight)
        )
    assert twin.step == head.step == 2


def test_activation_checkpointing_and_compiling_change_nothing():
    on_ranks(2, recompute)


def sample_and_clip(rank):
    backbone, head = nn.Linear(5, 6), MarginHead(6, 9)
    ddp = DistributedDataParallel(copy.deepcopy(backbone))
    sharded = ShardedMarginHead.from_head(head, sparse=True)
    x, y = torch.randn(6, 5), torch.randint(9, (6,))
    head(backbone(x), y).backward()
    sharded(ddp(own(x, 3)), own(y, 3)).backward()

    expected = nn.utils.clip_grad_norm_([*backbone.parameters(), head.weight], 0.1)
    assert_near(clip_grad_norm_([*ddp.parameters(), sharded.weight], 0.1), expected)
    assert_near(ddp.module.weight.grad, backbone.weight.grad)
    assert_near(sharded.weight.grad.to_dense(), rows_of(sharded, head.weight.grad))

    sharded = ShardedMarginHead(6, 200, PURE, sample_rate=0.1, sparse=True)
    whole, x, y = sharded.to_head(), torch.randn(6, 6), torch.randint(200, (6,))
    loss = sharded(own(x, 3), own(y, 3))
    loss.backward()
    SparseSGD(sharded.parameters(), 1).step()
    sampled = (sharded.to_head().weight != whole.weight).any(1).nonzero().flatten()
    assert len(sampled) == 20
    assert_near(loss, head_with(whole.weight[sampled], PURE)(x, torch.searchsorted(sampled, y)))
    assert_near(sharded.eval()(own(x, 3), own(y, 3)), sharded.to_head()(x, y))


def test_sampling_and_clipping_span_the_shards():
    on_ranks(2, sample_and_clip)


@needs_gpu
def test_nccl_on_one_rank(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        head = MarginHead(64, 5000, ArcFace(), device="cuda")
        sharded = ShardedMarginHead.from_head(head)
        x, y = torch.randn(32, 64).cuda().requires_grad_(), torch.randint(5000, (32,)).cuda()
        ours = with_grads(sharded(x, y), x, sharded.weight)
        assert_all_near(ours, with_grads(head(x, y), x, head.weight), 1e-4)
        assert_all_near(sharded.predict(x, 5), head.predict(x, 5))
    finally:
        dist.destroy_process_group()

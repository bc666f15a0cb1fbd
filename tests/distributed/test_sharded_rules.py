"""On three ranks, each rule follows its formula, and its state is saved and loaded."""

import copy

import torch
from by_hand import RULES, loss_by_hand
from ranks import on_ranks, own
from support import assert_all_near, assert_near, batch_for, with_grads
from timm.data.mixup import mixup_target
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from largemargin import ArcFace, MarginHead, ShardedMarginHead
from largemargin.distributed import load_checkpoint, save_checkpoint

COUNTS = [4, 0, 5]


def follow_the_formulas(rank):
    for name, (margin, options) in RULES.items():
        # Four classes leave the third rank without any.
        for classes, is_busy in [(4, False), (11, True)]:
            if is_busy:
                options = {**options, "sub_centers": 2, "class_offset": torch.randn(classes)}
                options.update(class_weight=torch.rand(classes), reduction="none")
                options.update(label_smoothing=0 if "sphere" in name else 0.2)
            head = MarginHead(6, classes, margin, **options)
            if head.bias is not None:
                head.bias.data.normal_()
            sharded = ShardedMarginHead.from_head(head, scale_feature_grad=False)
            x, y = batch_for(head)
            other, y[1] = y.flip(0), -100
            expected = loss_by_hand(head, x, y, (other, 0.3) if is_busy else None)
            upstream = torch.rand(expected.shape)
            loss, dx, *grads = with_grads(
                expected, x, *head.parameters(), upstream=upstream.double()
            )

            mine, mix = own(x, COUNTS), (own(other, COUNTS), 0.3) if is_busy else None
            ours = sharded(mine, own(y, COUNTS), mix=mix)
            ours = with_grads(ours, mine, *sharded.parameters(), upstream=upstream)

            grads = [grad if len(grad) == 1 else sharded._own_rows(grad) for grad in grads]
            assert_all_near(ours, (loss, own(dx, COUNTS), *grads), 1e-4)
            assert_all_near(sharded.predict(mine, 3), head.predict(mine, 3))
            head(x, y, mix=(other, 0.3) if is_busy else None).backward(upstream)
            assert_near(sharded.stats.accuracy, head.stats.accuracy)
            assert_all_near(sharded.to_head().state_dict().values(), head.state_dict().values())


def test_each_rule_follows_its_formula():
    on_ranks(3, follow_the_formulas)


class Net(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.backbone, self.head = nn.Linear(5, 6), head

    def forward(self, x, y):
        return self.head(self.backbone(x), y)


def train_and_resume(rank, folder):
    for name in ("curricular", "sphereface2", "learnt-scale"):
        margin, options = RULES[name]
        whole = Net(MarginHead(6, 8, margin, sub_centers=2, **options))
        nets = [copy.deepcopy(whole) for _ in range(2)]
        for net in nets:
            net.head = ShardedMarginHead.from_head(net.head)
        first, resumed = map(DistributedDataParallel, nets)
        optimizers = {
            net: torch.optim.AdamW(net.parameters(), 0.05) for net in (whole, first, resumed)
        }

        def step(net, x, y, optimizers=optimizers):
            optimizers[net].zero_grad()
            net(x, y).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1)
            optimizers[net].step()

        for net in (first, first, resumed):
            x, y = torch.randn(9, 5), torch.randint(8, (9,))
            if net is resumed:
                save_checkpoint(folder, first, optimizers[first])
                load_checkpoint(folder, resumed, optimizers[resumed])
            step(whole, x, y)
            step(net, own(x, 3), own(y, 3))

        nets[0].head.load_state_dict(nets[1].head.state_dict())
        nets[1].head = nets[0].head.to_head()
        assert_all_near(nets[1].state_dict().values(), whole.state_dict().values(), 1e-4)


def test_new_parameters_train_under_ddp_and_resume(tmp_path):
    on_ranks(3, train_and_resume, str(tmp_path))


def weigh_soft_labels(rank):
    head = MarginHead(6, 5, ArcFace(scale=8))
    sharded = ShardedMarginHead.from_head(head)
    (x, y), weights = batch_for(head), torch.rand(9)
    soft = torch.cat([mixup_target(y[:4], 5, 0.7, 0.1), mixup_target(y[4:], 5)])
    weights[:4] = 1

    mine = own(weights, COUNTS) if rank else None
    loss = sharded(own(x, COUNTS), own(soft, COUNTS), sample_weight=mine)

    assert_near(loss, head(x, soft, sample_weight=weights))


def test_ranks_may_differ_in_what_their_rows_carry():
    on_ranks(3, weigh_soft_labels)

"""Each row moves as PyTorch's optimiser would move it on the steps that sample it."""

import copy

import pytest
import torch
from support import assert_near, batch_for
from torch import nn

from largemargin import CosFace, MarginHead
from largemargin.optim import SparseAdamW, SparseSGD, clip_grad_norm_

PAIRS = pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (SparseSGD, torch.optim.SGD, {}),
        (SparseSGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (SparseSGD, torch.optim.SGD, {"momentum": 0.5, "nesterov": True}),
        (SparseAdamW, torch.optim.AdamW, {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    ],
    ids=["sgd", "momentum", "nesterov", "adamw"],
)


def sparse_rows(rows, values, count):
    shape = (count, values.shape[1])
    return torch.sparse_coo_tensor(torch.tensor([rows]), values, shape, check_invariants=True)


@PAIRS
def test_each_row_follows_pytorch_on_its_own_steps(ours, theirs, settings):
    weight = nn.Parameter(torch.randn(5, 3))
    rows = [nn.Parameter(row.detach().clone()) for row in weight]
    optimizer, expected = ours([weight], 0.1, **settings), theirs(rows, 0.1, **settings)

    for sample in ([0, 1], [3, 1, 3], [0, 1, 2, 3], [2]):
        weight.grad = sparse_rows(sample, torch.randn(len(sample), 3), 5)
        for index, (row, grad) in enumerate(zip(rows, weight.grad.to_dense(), strict=True)):
            row.grad = grad if index in sample else None
        optimizer.step()
        expected.step()
        saved, optimizer = optimizer.state_dict(), ours([weight])
        optimizer.load_state_dict(saved)

    assert_near(weight, torch.stack(rows))


@PAIRS
def test_dense_gradients_give_pytorchs_result(ours, theirs, settings):
    nets = [nn.Linear(3, 2)]
    nets.append(copy.deepcopy(nets[0]))
    batches = torch.randn(4, 5, 3)

    for net, kind in zip(nets, (ours, theirs), strict=True):
        optimizer = kind(net.parameters(), 0.1, **settings)
        for x in batches:
            optimizer.zero_grad()
            net(x).square().sum().backward()
            optimizer.step()

    assert_near(*(nn.utils.parameters_to_vector(net.parameters()) for net in nets))


@pytest.mark.parametrize("max_norm", [0.5, 100])
def test_clipping_matches_pytorchs_on_the_dense_gradients(max_norm):
    ours, theirs = ([nn.Parameter(torch.ones(5, 3)), nn.Parameter(torch.ones(2))] for _ in range(2))
    ours[0].grad, ours[1].grad = sparse_rows([4, 1, 4], torch.randn(3, 3), 5), torch.randn(2)
    for source, twin in zip(ours, theirs, strict=True):
        twin.grad = source.grad.to_dense().clone()

    assert_near(clip_grad_norm_(ours, max_norm), nn.utils.clip_grad_norm_(theirs, max_norm))
    for source, twin in zip(ours, theirs, strict=True):
        assert_near(source.grad.to_dense(), twin.grad)


def test_a_sampled_head_learns_with_loss_scaling_and_accumulation():
    head = MarginHead(16, 200, CosFace(0.1, scale=16), sample_rate=0.3, sparse=True)
    optimizer, scaler = SparseAdamW(head.parameters(), 0.1), torch.amp.GradScaler("cpu")
    x, labels = torch.randn(200, 16), torch.arange(200)

    for _ in range(60):
        for rows in torch.randint(200, (2, 32)):
            scaler.scale(head(x[rows], labels[rows])).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(head.parameters(), 5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    assert (head.predict(x).classes[:, 0] == labels).float().mean() > 0.95


def test_a_sparse_step_leaves_unsampled_rows_alone():
    head = MarginHead(4, 100, sample_rate=0.2, sparse=True)
    before = head.weight.detach().clone()

    head(*batch_for(head)).backward()
    SparseSGD(head.parameters(), 0.1, 0.9, weight_decay=0.1).step()

    assert (head.weight != before).any(1).sum() == 20


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [(SparseSGD, "lr", -1), (SparseSGD, "momentum", 2), (SparseAdamW, "betas", (0.9, 1))],
)
def test_a_bad_setting_is_named(kind, name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        kind([nn.Parameter(torch.ones(1))], **{name: value})

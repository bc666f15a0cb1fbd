"""The optimisers round half-precision weights at random, and fairly."""

import copy

import pytest
import torch
from optimizer_pairs import ADAMW, SGD, both_rules
from support import assert_near
from torch import nn

from largemargin import LSoftmax, MarginHead
from largemargin.optim import SparseSGD


@pytest.mark.parametrize("route", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("pair", "dtype"), [(SGD, torch.bfloat16), (SGD, torch.float16), (ADAMW, torch.bfloat16)]
)
def test_steps_below_the_dtypes_resolution_add_up(request, route, pair, dtype):
    if route == "gpu":
        request.getfixturevalue("gpu_route")
    lr, moved = torch.finfo(dtype).eps / 100, {}
    for kind, each in [(pair[0], dtype), (pair[1], dtype), (pair[1], torch.float64)]:
        head = MarginHead(64, 64, dtype=each)
        head.weight.detach().fill_(1.5)[::2].neg_()
        optimizer = kind(head if kind is pair[0] else head.parameters(), **pair[2] | {"lr": lr})
        for _ in range(20):
            head.weight.grad = head.weight.detach().sign()
            optimizer.step()
        moved[kind, each] = (1.5 - head.weight.double().abs()).mean().item()

    assert moved[pair[1], dtype] == 0
    assert moved[pair[0], dtype] == pytest.approx(moved[pair[1], torch.float64], rel=0.08)


@pytest.mark.parametrize("shape", [(64,), (4, 16)], ids=["by ops", "by the kernel"])
def test_each_weight_is_rounded_fairly_over_time(shape):
    weight = nn.Parameter(torch.ones(shape, dtype=torch.bfloat16))
    optimizer, rises = SparseSGD([weight], 2**-9), torch.zeros(shape)
    for _ in range(800):
        weight.grad = -torch.ones_like(weight.detach().fill_(1))
        optimizer.step()
        rises += weight > 1

    assert ((rises - 200).abs() < 50).all()  # Four standard deviations.


@pytest.mark.parametrize("route", ["cpu", "gpu"])
def test_rounding_leaves_exact_and_special_values(request, route):
    if route == "gpu":
        request.getfixturevalue("gpu_route")
    values = torch.tensor([0.0, -0.0, 1, -3.5, 1e-30, 3e38, torch.nan]).bfloat16().repeat(50, 1)
    weight = nn.Parameter(values.clone())
    weight.grad = torch.zeros_like(weight)

    SparseSGD([weight], 0.1).step()

    torch.testing.assert_close(weight.detach(), values, rtol=0, atol=0, equal_nan=True)


@both_rules
def test_bfloat16_follows_float32_where_rounding_to_nearest_stalls(pair):
    x, labels = torch.randn(64, 32), torch.arange(64)
    first, gains = MarginHead(32, 64, LSoftmax(1), backend="blocked").bfloat16(), []
    settings = pair[2] | {"lr": 2e-4 if pair is SGD else 5e-5}
    for kind, dtype in [
        (pair[1], torch.float32),
        (pair[0], torch.bfloat16),
        (pair[1], torch.bfloat16),
    ]:
        head = copy.deepcopy(first).to(dtype)
        optimizer = kind(head if kind is pair[0] else head.parameters(), **settings)
        for _ in range(100):
            optimizer.zero_grad()
            head(x.to(dtype), labels).backward()
            optimizer.step()
        gains.append((first(x, labels) - head(x, labels)).item())

    assert_near(gains[1] / gains[0], 1, 0.1)
    assert gains[2] < gains[0] / 2

"""The hand-written backward passes against finite differences."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from largemargin.ops.geometry import measure_pairs, with_length


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_with_length(check):
    assert check(lambda rows: with_length(rows, 3), random(4, 3))


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.parametrize("labels", [(), (2,)], ids=["single", "mixed"])
def test_measure_pairs(check, labels):
    assert check(lambda *both: tuple(measure_pairs(*both)), (random(4, 3), random(*labels, 4, 3)))


def test_features_that_depend_on_the_weight_count_once():
    rows = random(4, 3)

    def slope(create_graph):
        cos = measure_pairs(rows.square(), rows).cos
        return torch.autograd.grad(cos.sum(), rows, create_graph=create_graph)[0]

    torch.testing.assert_close(slope(True), slope(False))

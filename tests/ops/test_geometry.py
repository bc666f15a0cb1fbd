"""The hand-written backward passes against finite differences and autograd."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from largemargin.ops.rivals.geometry import Measures, measure, measure_backward, scale_features


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_scaled_features(check):
    assert check(lambda rows: scale_features(rows, 3), random(4, 3))


@pytest.mark.parametrize("labels", [(), (2,)], ids=["single", "mixed"])
def test_the_short_backward_pass_is_the_formulas_derivative(labels):
    features, rows = random(4, 3), random(*labels, 4, 3)
    measures = measure(features, rows)
    upstream = Measures(*map(torch.randn_like, measures))

    with torch.no_grad():
        grads = measure_backward(features, rows, measures, upstream)

    assert gradcheck(lambda *both: tuple(measure(*both)), (features, rows))
    torch.testing.assert_close(grads, torch.autograd.grad(measures, (features, rows), upstream))

import pytest
import torch
from support import relative_error

from largemargin import MarginHead
from largemargin.ops.columns import column_max, column_sum

# Too small to split, in whole pieces, and with rows left over.
every_shape = pytest.mark.parametrize("shape", [(5, 3), (1024, 37), (1021, 40), (263, 130)])


@every_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_maximum_is_found_in_any_row_and_nan_wins(shape, dtype):
    values = torch.randn(shape).to(dtype)
    values[-1, 0], values[0, 1], values[-2, 2] = 9, 8, torch.nan

    for layout in (values, values.T.contiguous().T):
        torch.testing.assert_close(
            column_max(layout), values.amax(0), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("nan_bits", [0x7FC0, -0x40], ids=["positive", "negative"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend", ["auto", "blocked"])
def test_a_rivals_nan_reaches_the_loss_even_if_the_peak_passes_it_over(nan_bits, dtype, backend):
    head = MarginHead(16, 600, backend=backend, dtype=dtype)
    head.weight.data.view(torch.int16)[300] = nan_bits

    assert head(torch.randn(64, 16, dtype=dtype), torch.arange(64)).isnan()


@every_shape
def test_sums_take_every_row(shape):
    values = torch.rand(shape)
    exact = values.double()

    assert relative_error(column_sum(values, torch.float32), exact.sum(0)) < 1e-6
    assert relative_error(column_sum(values.bfloat16(), torch.float32), exact.sum(0)) < 2**-8

"""The CPU's kernels: their arithmetic, their threads, and doing without them."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from optimizer_pairs import both_rules
from support import autocast, batch_for, relative_error, with_grads
from torch._subclasses import FakeTensorMode

from largemargin import ArcFace, LSoftmax, MarginHead, SphereFace
from largemargin.ops import cpu
from largemargin.ops.cpu import launch
from largemargin.ops.cpu.numbers import rounded, share
from largemargin.ops.rivals.numba.column_kernels import PIECE, exponentiate, peaks

# Less than a vector, whole pieces, and rows and columns left over.
every_shape = pytest.mark.parametrize("shape", [(5, 1), (1024, 37), (1021, 48), (263, 330)])
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
both_routes = pytest.mark.parametrize("backend", ["auto", "blocked"])


@launch.Kernel
def narrow(part, values, out):
    for at in share(part, len(values)):
        out[at] = rounded(values[at], out)


def by_pieces(kernel, logits, *others):
    out = torch.empty(-(-len(logits) // PIECE), logits.shape[1])
    kernel(logits.numel(), logits, *others, out)
    return out


def loss_of(head, x, labels, dtype):
    with autocast(None if dtype == torch.float32 else dtype):
        return head(x, labels)


def step_of(head, x, labels, dtype=torch.float32):
    return with_grads(loss_of(head, x, labels, dtype), x, head.weight)


def test_exp_is_within_two_units_in_the_last_place():
    values = torch.linspace(-87, 88, 1_000_003).unsqueeze(1)
    exact = values.double().exp()

    by_pieces(exponentiate, values, torch.zeros(1), None)

    assert (values / exact - 1).abs().max() < 2 * 2**-23


def test_exp_of_bfloat16_is_far_within_its_rounding():
    values = torch.linspace(-87, 88, 10_001).bfloat16().unsqueeze(0)
    exact = values[0].double().exp()

    (sums,) = by_pieces(exponentiate, values, torch.zeros(10_001), None)

    assert (sums / exact - 1).abs().max() < 2**-8 / 40


def test_exp_of_special_values():
    values = torch.tensor([[0, -88, -1e4, -3e38, -torch.inf, torch.nan]])

    by_pieces(exponentiate, values, torch.zeros(6), None)

    assert values[0, :5].tolist() == [1, 0, 0, 0, 0]
    assert values[0, 5].isnan()


def test_rounding_to_bfloat16_is_pytorchs():
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32).unsqueeze(1) << 16
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    values = (upper | lower).flatten().view(torch.float32)
    out = torch.empty_like(values, dtype=torch.bfloat16)

    narrow(len(values), values, out)

    torch.testing.assert_close(out, values.bfloat16(), rtol=0, atol=0, equal_nan=True)


@every_shape
@both_dtypes
@pytest.mark.parametrize("offset", [3, 0, -9], ids=["positive", "mixed", "negative"])
def test_the_peak_is_the_maximum_whatever_its_sign(shape, dtype, offset):
    values = (torch.randn(shape) + offset).to(dtype)
    values[1], values[-1, -1] = -torch.inf, torch.inf

    assert torch.equal(by_pieces(peaks, values).amax(0), values.amax(0).float())


@every_shape
def test_sums_take_every_row_and_no_factor(shape):
    values, shift, factors = torch.randn(shape), torch.randn(shape[1]), torch.rand(shape[0], 1)
    exact = (values.double() - shift).exp()

    sums = by_pieces(exponentiate, values, shift, factors).sum(0)

    assert relative_error(sums, exact.sum(0)) < 1e-6
    assert relative_error(values, exact * factors) < 1e-6


@both_routes
@both_dtypes
def test_any_number_of_threads_does_every_row_once(monkeypatch, set_threads, backend, dtype):
    monkeypatch.setattr(launch, "_FEWEST_TO_SHARE", 1)
    head = MarginHead(67, 701, ArcFace(scale=16), backend=backend)
    x, labels = batch_for(head, 101)
    labels[::3] = 700
    exact = copy.deepcopy(head).double()
    exact.backend = "plain"
    expected = step_of(exact, x.double(), labels)

    for threads in (2, 3, 7):
        set_threads(threads)
        for ours, theirs in zip(step_of(head, x, labels, dtype), expected, strict=True):
            assert relative_error(ours, theirs) < (1e-5 if dtype == torch.float32 else 5e-3)


@both_routes
def test_pythons_threads_may_call_at_once(set_threads, backend):
    set_threads(2)
    head = MarginHead(128, 900, ArcFace(scale=16), backend=backend)
    batches = [batch_for(head, 128) for _ in range(24)]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda batch: step_of(head, *batch), batches))

    torch.testing.assert_close(together, [step_of(head, *batch) for batch in batches])


@both_rules
@both_dtypes
@pytest.mark.parametrize("margin", [LSoftmax(), SphereFace(), ArcFace(scale=16)], ids=repr)
def test_training_is_the_same_without_numba(monkeypatch, pair, dtype, margin):
    first = MarginHead(40, 600, margin, backend="blocked")
    (x, labels), moves = batch_for(first, 33), []
    for has_numba in (True, False):
        monkeypatch.setattr(cpu, "_numba_compiles", lambda answer=has_numba: answer)
        head = copy.deepcopy(first)
        optimizer = pair[0](head, **pair[2])
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(head, x, labels, dtype).backward()
            optimizer.step()
        moves.append(head.weight - first.weight)

    assert relative_error(*moves) < (1e-4 if dtype == torch.float32 else 5e-2)


def test_memory_that_is_not_there_is_never_touched():
    values, out = torch.randn(8), torch.empty(8)
    with pytest.raises(RuntimeError, match="contiguous"):
        narrow(4, values[::2], out)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert not cpu.suits_kernels(values)
    values.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="hold values"):
        narrow(8, values, out)


def test_a_kernel_runs_where_nothing_can_be_cached(monkeypatch):
    def refuse(**_):
        raise PermissionError

    def negate(part, values):
        for at in share(part, len(values)):
            values[at] = -values[at]

    monkeypatch.setattr("numba.core.caching.tempfile.TemporaryFile", refuse)
    values = torch.arange(3)

    launch.Kernel(negate)(3, values)

    assert values.tolist() == [0, -1, -2]


def test_a_second_process_compiles_nothing(tmp_path):
    program = (
        "import sys, torch, largemargin; head = largemargin.MarginHead(4, 3); "
        "assert 'numba' not in sys.modules; head(torch.ones(2, 4), torch.arange(2))"
    )
    settings = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}

    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=settings, text=True)
        for _ in range(2)
    )

    assert "data saved" in first
    assert "data loaded" in second
    assert "data saved" not in second

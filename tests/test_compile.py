"""`torch.compile` gives eager's results, from one graph."""

import copy

import pytest
import torch
from support import assert_all_near, assert_near, batch_for, with_grads
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from largemargin import AdaFace, ArcFace, InverseDecay, LSoftmax, MarginHead
from largemargin.functional import margin_cross_entropy
from largemargin.ops.rivals import op
from largemargin.ops.rivals.contract import Spec

DECAY = LSoftmax(4, InverseDecay(8, 0.5, 1))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("margin", [DECAY, AdaFace(momentum=0.5)], ids=["decay", "adaface"])
def test_inductor_follows_a_schedule_without_recompiling(margin, backend):
    eager = MarginHead(6, 5, margin, backend=backend)
    head, counter = copy.deepcopy(eager), CompileCounterWithBackend("inductor")
    compiled = torch.compile(head, fullgraph=True, backend=counter)
    x, labels = batch_for(eager)
    labels[1] = -100

    for _ in range(20):
        ours = with_grads(compiled(x, labels), x, head.weight)
        assert_all_near(ours, with_grads(eager(x, labels), x, eager.weight), 1e-4)
        assert_near(head.stats, eager.stats, 1e-4)

    assert head.step == 20
    assert counter.frame_count == 1
    if not labels.is_cuda:
        with pytest.raises(RuntimeError, match="labels must be in the range"):
            compiled(x, labels.clamp_min(5))


def test_new_batch_sizes_and_mixup_shares_reuse_a_graph(backend):
    head = MarginHead(6, 5, ArcFace(scale=8), backend=backend, label_smoothing=0.1, sub_centers=2)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(head, fullgraph=True, backend=counter)

    for rows in range(7, 13):
        x, labels = batch_for(head, rows)
        mix = (labels.flip(0), 1 / rows)
        ours = with_grads(compiled(x, labels, mix=mix), x, head.weight)
        assert_all_near(ours, with_grads(head(x, labels, mix=mix), x, head.weight))

    assert counter.frame_count == 2  # The first is specialised to its shapes.


@pytest.mark.parametrize("inside", [True, False], ids=["checkpoint-inside", "checkpoint-outside"])
def test_compiling_and_checkpointing_combine(inside, backend):
    eager = MarginHead(6, 5, DECAY, backend=backend)
    head, settings = copy.deepcopy(eager), {"fullgraph": True, "backend": "aot_eager"}
    inner = head if inside else torch.compile(head, **settings)
    x, labels = batch_for(eager)

    def loss_of(x, labels):
        return checkpoint(inner, x, labels, use_reentrant=False)

    call = torch.compile(loss_of, **settings) if inside else loss_of
    for _ in range(3):
        ours = with_grads(call(x, labels), x, head.weight)
        assert_all_near(ours, with_grads(eager(x, labels), x, eager.weight))

    assert head.step == 3
    assert_near(head.stats, eager.stats)


@pytest.mark.parametrize("margin", [DECAY, ArcFace()], ids=["decay", "auto"])
def test_the_functional_form_compiles(backend, margin):
    head = MarginHead(6, 5)
    x, labels = batch_for(head)

    def loss_of(step):
        return margin_cross_entropy(x, head.weight, labels, margin, step=step, backend=backend)

    compiled = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    assert_near(compiled(torch.tensor(3)), loss_of(3))


def test_sampling_logits_and_predict_compile():
    head = MarginHead(6, 200, sample_rate=0.2, backend="blocked")
    x, labels = batch_for(head)

    def everything():
        torch.manual_seed(1)
        return run(x, labels)

    def run(x, labels):
        return head(x, labels), head.logits(x, labels), head(x), *head.predict(x, 3)

    expected = everything()
    run = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_all_near(everything(), expected)


@pytest.mark.parametrize("backend", ["blocked", "triton"], indirect=True)
def test_the_registered_op_describes_itself_truly(backend):
    tensors = (torch.randn(5, 4), torch.randn(12, 4), torch.randint(6, (5,)), *torch.rand(2, 6))
    spec = Spec(backend, 8.0, True, 2, -100, True, torch.float32, 2**20, True, False, True, 2)
    arguments = (*tensors, None, *spec)

    results = torch.library.opcheck(
        op._forward_op, arguments, test_utils=("test_schema", "test_faketensor")
    )

    assert set(results.values()) == {"SUCCESS"}

"""The fused optimisers equal PyTorch's, or refuse and name the fix."""

import copy
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from optimizer_pairs import ADAMW, SGD, both_rules
from support import CLASSES, DETERMINISTIC_MARGINS, MARGINS, autocast, relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint

from largemargin import ArcFace, MarginHead
from largemargin.ops.deferred.gradient import DeferredGradient
from largemargin.optim import FusedAdamW, FusedSGD, SparseAdamW, SparseSGD, clip_grad_norm_

WIDTH = 8


def new_head(classes=200, margin=None, **options):
    """By default its classes take many blocks, of which some are kept."""
    options = {"backend": "blocked", "memory_budget": 2**14, "dtype": torch.float64, **options}
    return MarginHead(WIDTH, classes, margin or ArcFace(scale=8), **options)


def loss_of(head, rows=6):
    x = torch.randn(rows, WIDTH, dtype=head.weight.dtype, requires_grad=True)
    return head(x, torch.randint(head.num_classes, (rows,)))


def plain_step(head, optimizer):
    optimizer.zero_grad()
    loss_of(head).backward()
    optimizer.step()


def assert_same_training(head, pair, step=plain_step, steps=4, tolerance=1e-9):
    """Both optimisers change the weight alike. Return the fused one's head."""
    ours, theirs, settings = pair
    heads = copy.deepcopy(head), copy.deepcopy(head)
    optimizers = ours(heads[0], **settings), theirs(heads[1].parameters(), **settings)
    for each, optimizer in zip(heads, optimizers, strict=True):
        torch.manual_seed(1)
        for _ in range(steps):
            step(each, optimizer)
    assert relative_error(*((each.weight - head.weight).double() for each in heads)) < tolerance
    return heads[0]


def was_fused(head):
    return isinstance(head.weight.grad, DeferredGradient) and head.weight.grad.terms.is_spent


@both_rules
@pytest.mark.parametrize("margin", MARGINS.values(), ids=MARGINS)
def test_every_margin_trains_as_with_pytorchs_optimiser(pair, margin):
    head = new_head(CLASSES, margin, memory_budget=2**11)

    assert was_fused(assert_same_training(head, pair, steps=12))


@pytest.mark.parametrize(
    ("pair", "settings"),
    [
        (SGD, {"momentum": 0}),
        (SGD, {"dampening": 0.3, "maximize": True}),
        (SGD, {"nesterov": True, "lr": torch.tensor(0.125)}),
        (ADAMW, {}),
        (ADAMW, {"amsgrad": True, "maximize": True, "betas": (0.5, 0.25), "weight_decay": 0.3}),
    ],
)
def test_every_setting_means_what_it_does_to_pytorch_on_every_back_end(backend, pair, settings):
    head = new_head(40, backend=backend, dtype=torch.float32)

    trained = assert_same_training(head, (*pair[:2], pair[2] | settings), steps=3, tolerance=1e-4)

    assert was_fused(trained) == (backend in ("blocked", "triton"))


@both_rules
def test_the_arguments_and_defaults_are_pytorchs(pair):
    ours, theirs = (list(inspect.signature(kind).parameters.values())[1:] for kind in pair[:2])

    assert [(p.name, p.default, p.kind) for p in ours] == [
        (p.name, p.default, p.kind) for p in theirs
    ]


@both_rules
@pytest.mark.parametrize(
    "options",
    [
        {"sub_centers": 3},
        {"label_smoothing": 0.1, "class_weight": torch.linspace(1, 2, 200)},
        {"sample_rate": 0.2, "sub_centers": 2},
        {"ignore_index": 1, "classes": 3},
        {"backend": "auto", "memory_budget": None},
    ],
    ids=lambda options: "-".join(options),
)
def test_every_option_trains_alike(pair, options):
    assert_same_training(new_head(**options), pair)


@pytest.mark.parametrize(("fused", "sparse"), [(FusedSGD, SparseSGD), (FusedAdamW, SparseAdamW)])
def test_a_sparse_head_trains_as_with_the_sparse_optimiser(fused, sparse):
    assert_same_training(new_head(sample_rate=0.2, sparse=True), (fused, sparse, {"lr": 0.1}))


def accumulate_scale_clip_and_skip(head, optimizer, clip=clip_grad_norm_):
    scaler = torch.amp.GradScaler(head.weight.device.type, init_scale=64)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 6)
    for overflows in (False, True, False):
        head.zero_grad(set_to_none=overflows)
        for rows in (5, 3):
            scaler.scale(loss_of(head, rows) * (torch.inf if overflows else 1)).backward()
        scaler.unscale_(optimizer)
        clip(head.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    assert scaler.get_scale() == 32


@both_rules
@pytest.mark.parametrize("rate", [1, 0.2])
@pytest.mark.parametrize(
    "clip", [clip_grad_norm_, nn.utils.clip_grad_norm_], ids=["ours", "theirs"]
)
def test_a_whole_loop_never_makes_the_dense_gradient(pair, rate, clip):
    def step(head, optimizer):
        accumulate_scale_clip_and_skip(head, optimizer, clip)

    head = assert_same_training(new_head(sample_rate=rate), pair, step, steps=1)

    assert head.weight.grad.terms.dense is None


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), (torch.float16, 2e-3)], ids=str)
def test_a_whole_loop_in_tritons_kernels(triton_device, dtype, tolerance):
    def step(head, optimizer):
        with autocast(dtype):
            accumulate_scale_clip_and_skip(head, optimizer)

    head = new_head(130, backend="triton", dtype=torch.float32)
    assert was_fused(assert_same_training(head, SGD, step, steps=1, tolerance=tolerance))


def other_loss(head):
    return loss_of(head) + head.weight.square().sum() / 10


def tied_embedding(head):
    labels = torch.randint(200, (6,))
    return head(F.embedding(labels.flip(0), head.weight), labels)


def through_logits(head):
    x, labels = torch.randn(4, WIDTH).double(), torch.arange(4)
    return head(x, labels) + F.cross_entropy(head.logits(x, labels), labels)


def two_calls(head):
    return loss_of(head) + 2 * loss_of(head, 3)


def checkpointed(head, reentrant=False):
    x = torch.randn(4, WIDTH).double().requires_grad_()
    return checkpoint(head, x, torch.arange(4), use_reentrant=reentrant)


def twice_backward(head):
    loss = loss_of(head)
    loss.backward(retain_graph=True)
    return loss


def with_hook(head):
    head.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return loss_of(head)


def frozen_features(head):
    return head(torch.randn(4, WIDTH).double(), torch.arange(4))


@pytest.mark.parametrize(
    ("loss", "stays_factored"),
    [
        (other_loss, True),
        (tied_embedding, True),
        (through_logits, True),
        (two_calls, True),
        (checkpointed, True),
        (lambda head: checkpointed(head, True), True),
        (twice_backward, True),
        (frozen_features, True),
        (with_hook, False),
        (lambda head: loss_of(head, 0), False),
    ],
)
def test_other_uses_of_the_weight_give_the_dense_result(loss, stays_factored):
    def step(head, optimizer):
        head.zero_grad()
        loss(head).backward()
        loss(head).backward()
        optimizer.step()

    assert was_fused(assert_same_training(new_head(), SGD, step, steps=2)) == stays_factored


def test_a_closure_and_a_step_without_a_backward_pass():
    def step(head, optimizer):
        optimizer.step(lambda: loss_of(head).backward())
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()  # Momentum and decay go on.
        optimizer.zero_grad()
        optimizer.step()

    assert_same_training(new_head(), SGD, step)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_defers_unless_it_must_be_one_graph(fullgraph):
    def step(head, optimizer):
        torch.compiler.reset()
        model = torch.compile(lambda x, y: head(2 * x, y), fullgraph=fullgraph, backend="aot_eager")
        run = model if isinstance(optimizer, FusedSGD) else lambda x, y: head(2 * x, y)
        run(torch.randn(4, WIDTH).double(), torch.arange(4)).backward()
        optimizer.step()

    assert was_fused(assert_same_training(new_head(), SGD, step, steps=1)) != fullgraph


@pytest.mark.parametrize(
    "change",
    [lambda weight: weight.detach()[7].zero_(), lambda weight: weight.data.mul_(2)],
    ids=["in-place", "through-data"],
)
def test_a_weight_changed_before_the_step_is_refused(change):
    head = new_head()
    optimizer = FusedAdamW(head)
    loss_of(head).backward()
    change(head.weight)
    before = head.weight.detach().clone()

    with pytest.raises(RuntimeError, match=r"changed after backward.*Change it after"):
        optimizer.step()

    assert head.weight.equal(before)
    assert not optimizer.state
    plain_step(head, optimizer)


def test_a_weight_given_new_data_before_the_step_gets_the_dense_result():
    def step(head, optimizer):
        optimizer.zero_grad()
        loss_of(head).backward()
        head.weight.data = F.normalize(head.weight.data)
        optimizer.step()

    assert_same_training(new_head(), SGD, step)


@pytest.mark.parametrize(
    "use", [lambda head, _: head.weight.grad.norm(), lambda head, _: loss_of(head).backward(),
            lambda _, optimizer: optimizer.step()],
)  # fmt: skip
def test_a_gradient_that_a_step_has_used_up_is_refused(use):
    head = new_head()
    optimizer = FusedSGD(head)
    plain_step(head, optimizer)

    with pytest.raises(RuntimeError, match=r"call zero_grad\(\)"):
        use(head, optimizer)


@pytest.mark.parametrize("steps_first", [False, True])
def test_a_head_can_be_cast_before_or_after_its_step(steps_first):
    def step(head, optimizer):
        loss_of(head).backward()
        actions = [head.float, optimizer.step]
        for action in actions[::-1] if steps_first else actions:
            action()

    assert_same_training(new_head(), SGD, step, steps=1, tolerance=1e-4)


def test_a_step_inside_a_cuda_graph_is_refused(monkeypatch):
    optimizer = FusedAdamW(new_head())
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)

    with pytest.raises(RuntimeError, match="would freeze"):
        optimizer.step()


def test_a_replaced_weight_is_refused():
    head = new_head()
    optimizer = FusedSGD(head)
    head.weight = nn.Parameter(head.weight.detach().clone())

    with pytest.raises(RuntimeError, match="Make the optimiser after"):
        plain_step(head, optimizer)


def test_only_a_head_with_a_living_optimiser_defers():
    head = new_head()
    optimizer = FusedSGD(head)
    pair, alone = copy.deepcopy((head, optimizer)), copy.deepcopy(head)
    del optimizer

    for each in (head, pair[0], alone):
        loss_of(each).backward()

    kinds = [type(each.weight.grad) for each in (head, pair[0], alone)]
    assert kinds == [torch.Tensor, DeferredGradient, torch.Tensor]


def test_a_model_with_a_head_is_trained_whole():
    class Net(nn.ModuleList):
        weight = property(lambda self: torch.cat([p.flatten() for p in self.parameters()]))

    def step(net, optimizer):
        optimizer.zero_grad()
        net[1](net[0](torch.randn(4, 3).double()), torch.arange(4)).backward()
        optimizer.step()

    net = Net([nn.Linear(3, WIDTH).double(), new_head()])
    assert was_fused(assert_same_training(net, ADAMW, step)[1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda head: FusedSGD(head.parameters()), r"Write FusedSGD\(head\)"),
        (lambda head: FusedSGD(head, momentum=0.5, dampening=0.1, nesterov=True), "^dampening"),
        (lambda head: FusedSGD(head, lr=torch.ones(2)), "^lr must"),
        (lambda head: FusedAdamW(head, capturable=True), "cannot be capturable"),
        (lambda head: plain_step(head.half(), FusedAdamW(head)), "in bfloat16"),
    ],
)
def test_a_bad_argument_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(new_head())


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@both_rules
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_resumed_run_equals_an_unbroken_one(pair, dtype):
    head = new_head(margin=DETERMINISTIC_MARGINS["adaface"], dtype=dtype)
    optimizer = pair[0](head, **pair[2])
    for _ in range(3):
        plain_step(head, optimizer)
    resumed = new_head(margin=head.margin, dtype=dtype)
    again = pair[0](resumed)
    resumed.load_state_dict(through_a_file(head.state_dict()))
    again.load_state_dict(through_a_file(optimizer.state_dict()))

    for run in ((head, optimizer), (resumed, again)):
        torch.manual_seed(1)
        for _ in range(3):
            plain_step(*run)

    assert resumed.weight.equal(head.weight)


@both_rules
def test_state_passes_to_and_from_pytorchs_optimiser(pair):
    def step(head, optimizer):
        plain_step(head, optimizer)
        other = pair[1](head.parameters()) if isinstance(optimizer, pair[0]) else pair[0](head)
        other.load_state_dict(through_a_file(optimizer.state_dict()))
        other.zero_grad()
        loss_of(head).backward(inputs=[head.weight])
        other.step()
        optimizer.load_state_dict(through_a_file(other.state_dict()))

    assert_same_training(new_head(), pair, step, steps=2)

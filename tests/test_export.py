"""Every exported or traced form equals eager at other batch sizes, or is refused when made."""

import io

import onnxruntime
import pytest
import torch
from support import assert_all_near, assert_near, batch_for
from torch import nn

from largemargin import AdaFace, ArcFace, LSoftmax, MarginHead, SphereFace
from largemargin._torch import is_exported

pytestmark = pytest.mark.filterwarnings("ignore")


class Calls(nn.Module):
    def __init__(self, head, call):
        super().__init__()
        self.head, self.call = head, call

    def forward(self, x, labels=None):
        return self.call(self.head, x) if labels is None else self.call(self.head, x, labels)


def any_batch(example):
    batch = torch.export.Dim("B")
    return tuple({0: batch} for _ in example)


def by_onnx(model, example, dynamo):
    names, file = [f"input{index}" for index in range(len(example))], io.BytesIO()
    if dynamo:
        shapes = any_batch(example)
        program = torch.onnx.export(model, example, input_names=names, dynamic_shapes=shapes)
        file.write(program.model_proto.SerializeToString())
    else:
        axes = {name: {0: "B"} for name in names}
        torch.onnx.export(model, example, file, input_names=names, dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    return lambda *batch: session.run(
        None, dict(zip(names, (x.numpy() for x in batch), strict=True))
    )


def by_trace(model, example):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    return torch.jit.trace(model, example)


EXPORTERS = {
    "trace": by_trace,
    "export": lambda model, example: torch.export.export(
        model, example, dynamic_shapes=any_batch(example)
    ).module(),
    "onnx": lambda model, example: by_onnx(model, example, True),
    "legacy-onnx": lambda model, example: by_onnx(model, example, False),
}
each_exporter = pytest.mark.parametrize("export", EXPORTERS.values(), ids=EXPORTERS)


@each_exporter
@pytest.mark.parametrize(
    ("margin", "classes", "sub_centers"),
    [(LSoftmax(), 3, 1), (SphereFace(), 5000, 2), (ArcFace(), 2 * 2**14 + 2, 1)],
    ids=["few", "sub-centres", "blocks"],
)
def test_logits_and_predict_hold_at_other_batch_sizes(export, margin, classes, sub_centers):
    head = MarginHead(16, classes, margin, sub_centers=sub_centers)
    head.weight.data[1] = 0
    model = Calls(head, lambda head, x: (head(x), *head.predict(x, 3))).eval()

    exported = export(model, (torch.randn(40, 16),))

    for rows in (1, 7, 130):
        x = torch.randn(rows, 16)
        assert_all_near(exported(x), model(x), 1e-4)
    assert_near(exported(x * 0)[0], model(x * 0)[0])


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda model, x: model(x), 0),
        (lambda model, x: torch.compile(model, backend="eager", fullgraph=True)(x), 0),
        (lambda model, x: torch.export.export(model, (x,), strict=False).module()(x), 1),
        (lambda model, x: torch.export.export(model, (x,), strict=True).module()(x), 1),
    ],
    ids=["eager", "compile", "export", "strict export"],
)
def test_exporting_is_told_from_compiling(run, expected):
    model = Calls(None, lambda _, x: x + int(is_exported()))

    assert run(model, torch.zeros(())) == expected


@pytest.mark.parametrize("name", ["trace", "export"])
def test_a_loss_and_labelled_logits_hold_for_other_batches(name):
    head = MarginHead(6, 5, AdaFace(scale=8))
    model = Calls(head, lambda head, x, y: (head(x, y), head.logits(x, y))).eval()
    x, labels = batch_for(head, 30)

    exported = EXPORTERS[name](model, (x[:4].detach(), labels[:4]))

    labels[::3] = -100
    x = x.detach() * torch.randn(30, 1)  # On both sides of every branch.
    assert_all_near(exported(x, labels), model(x, labels))


@pytest.mark.parametrize("name", ["trace", "export"])
def test_a_schedule_that_would_stand_still_is_refused(name):
    head = MarginHead(6, 5, ArcFace(warmup_steps=10))
    x, labels = batch_for(head)

    with pytest.raises(RuntimeError, match="cannot count the training steps"):
        EXPORTERS[name](Calls(head, MarginHead.forward), (x.detach(), labels))

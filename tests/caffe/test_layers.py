import math

import numpy as np
import pytest
import torch
from prototxt import layer, loss, margin
from torch.testing import assert_close

from largemargin import InverseDecay, LSoftmax


def pool_by_hand(image, method, kernel, stride, pad):
    """Caffe rounds the size up, and averages over a window cut off at the padding's end."""

    def spans(size):
        count = math.ceil((size + 2 * pad - kernel) / stride) + 1
        starts = [i * stride - pad for i in range(count) if i * stride - pad < size or not pad]
        return [(start, min(start + kernel, size + pad)) for start in starts]

    def pooled(top, bottom, left, right):
        window = image[max(top, 0) : bottom, max(left, 0) : right]
        if not window.numel():
            return torch.finfo().min if method == "MAX" else 0
        return window.max() if method == "MAX" else window.sum() / (bottom - top) / (right - left)

    rows, columns = map(spans, image.shape)
    return torch.tensor([[pooled(*row, *column) for column in columns] for row in rows])


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize(
    ("kernel", "stride", "pad"),
    [
        (2, 2, 0),
        (3, 2, 0),
        (3, 2, 1),
        (2, 2, 1),
        (3, 2, 2),
        (4, 3, 3),
        (1, 2, 0),
        (2, 3, 0),
        (2, 3, 1),
    ],
)
def test_pooling_treats_edges_as_caffe_does(build, method, kernel, stride, pad):
    x = torch.randn(1, 1, 6, 7)
    expected = pool_by_hand(x[0, 0], method, kernel, stride, pad)
    settings = f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad}"

    net = build(
        layer("Pooling", f"pooling_param {{ {settings} }}")
        + layer("InnerProduct", "inner_product_param { num_output: 2 }", "b", "a"),
        x.shape,
    )

    assert_close(net.backbone.a(x)[0, 0], expected)
    assert net.backbone.b.in_features == expected.numel()


def test_convolution_takes_sides_groups_and_dilation(build):
    x, weight = torch.randn(2, 4, 9, 8), torch.randn(6, 2, 3, 1)
    settings = "num_output: 6 kernel_h: 3 kernel_w: 1 stride: [1, 2] pad_h: 1 dilation: 2 group: 2"
    text = layer("Convolution", f"convolution_param {{ {settings} bias_term: false }}")

    net = build(text, x.shape, {"a": [weight]})

    assert_close(net(x), torch.conv2d(x, weight, None, (1, 2), (1, 0), 2, 2))


def test_batch_norm_and_scale_equal_pytorchs_batch_norm(build):
    peer = torch.nn.BatchNorm2d(2).eval()
    for values in (peer.weight, peer.bias, peer.running_mean, peer.running_var):
        values.detach().uniform_(0.5, 2)
    weights = {
        "a": [peer.running_mean * 40, peer.running_var * 40, [40]],
        "b": [peer.weight.detach(), peer.bias.detach()],
    }
    scale = layer("Scale", "scale_param { bias_term: true }", "b", "a", top="a")
    x = torch.randn(3, 2, 5, 5)

    net = build(layer("BatchNorm") + scale, weights=weights)

    assert_close(net(x), peer(x))
    assert_close(net.train()(x), peer.train()(x))


def test_batch_norm_keeps_a_decaying_average_of_unbiased_statistics(build):
    old, new = torch.randn(2, 4, 3)
    settings = "batch_norm_param { moving_average_fraction: 0.5 use_global_stats: false }"
    net = build(layer("BatchNorm", settings), (4, 3), phase="TRAIN")

    net(old), net(new)

    mean, variance = (old.mean(0) + 2 * new.mean(0)) / 3, (old.var(0) + 2 * new.var(0)) / 3
    assert_close(net.eval()(new), (new - mean) / (variance + 1e-5).sqrt())


def test_use_global_stats_overrides_the_phase(build):
    x, weights = torch.randn(6, 2), {"a": [[1, 1], [4, 4], [1]]}
    stored, own = (
        layer("BatchNorm", f"batch_norm_param {{ use_global_stats: {flag} }}")
        for flag in ("true", "false")
    )

    assert_close(build(stored, x.shape, weights, phase="TRAIN")(x), (x - 1) / 2)
    assert_close(build(own, x.shape, weights)(x).mean(0), torch.zeros(2))


@pytest.mark.parametrize("frozen", [False, True])
def test_bn_averages_the_inverse_deviation_unless_frozen(build, frozen):
    x = torch.randn(3, 2, 5, 5) * 4 + 1
    settings = f"bn_param {{ slope_filler {{ value: 1 }} momentum: 0.75 frozen: {frozen} }}"
    net = build(layer("BN", settings), phase="TRAIN")

    net(x)

    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    expected = x if frozen else (x - mean / 4) * (0.75 + (variance + 1e-5).rsqrt() / 4)
    assert_close(net.eval()(x), expected)


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("ReLU", "relu_param { negative_slope: 0.5 }", lambda x: x.maximum(x / 2)),
        ("PReLU", "prelu_param { channel_shared: true }", lambda x: x.maximum(x / 4)),
        ("Scale", "scale_param { axis: 2 num_axes: -1 filler { value: 3 } }", lambda x: 3 * x),
        ("Scale", "", lambda x: x),
        ("Dropout", "", lambda x: x),
        ("Split", "", lambda x: x),
        ("Sigmoid", "", lambda x: 1 / (1 + (-x).exp())),
        ("TanH", "", lambda x: x.tanh()),
        ("Power", "power_param { power: 2 scale: 3 shift: 1 }", lambda x: (3 * x + 1).square()),
        ("Scale", "scale_param { filler { value: 3 } max_value: 2 }", lambda x: 2 * x),
        ("Flip", "", lambda x: x[..., [4, 3, 2, 1, 0]]),
        ("Flip", "flip_param { flip_width: false flip_height: true }", lambda x: x.flip(2)),
        ("Reshape", "reshape_param { shape { dim: [0, -1, 5] } }", lambda x: x.view(3, 10, 5)),
        ("Reshape", "reshape_param { shape { dim: [-1, 25] } }", lambda x: x.view(6, 25)),
        (
            "Reshape",
            "reshape_param { shape { dim: 1 } axis: -1 num_axes: 0 }",
            lambda x: x[..., None],
        ),
        ("Reduction", "reduction_param { axis: 2 operation: MEAN }", lambda x: x.mean((2, 3))),
        ("Reduction", "reduction_param { operation: ASUM coeff: 2 }", lambda x: 2 * x.abs().sum()),
        ("Normalize", "", lambda x: x / (x[:, :1] ** 2 + x[:, 1:] ** 2 + 1e-6).sqrt()),
        (
            "Normalize",
            "normalize_param { normalize_type: 'L1' }",
            lambda x: x / (x[:, :1].abs() + x[:, 1:].abs() + 1e-6),
        ),
        (
            "LRN",
            "lrn_param { local_size: 3 alpha: 6 beta: 1 k: 2 }",
            lambda x: x / (2 + 2 * x.square().sum(1, keepdim=True)),
        ),
        (
            "LRN",
            "lrn_param { local_size: 9 alpha: 81 beta: 1 norm_region: WITHIN_CHANNEL }",
            lambda x: x / (1 + x.square().sum((2, 3), keepdim=True)),
        ),
        ("Flatten", "flatten_param { end_axis: -2 }", lambda x: x.view(3, 10, 5)),
        ("Softmax", "", lambda x: x.softmax(1)),
        ("Softmax", "softmax_param { axis: -2 }", lambda x: x.softmax(2)),
        (
            "Pooling",
            "pooling_param { pool: AVE global_pooling: true }",
            lambda x: x.mean((2, 3), keepdim=True),
        ),
    ],
)
def test_simple_layers(build, kind, settings, expected):
    x = torch.randn(3, 2, 5, 5)

    assert_close(build(layer(kind, settings))(x), expected(x))


def test_dropout_rescales_what_it_keeps_in_training(build):
    net = build(layer("Dropout", "dropout_param { dropout_ratio: 0.75 }"), phase="TRAIN")

    assert net(torch.ones(9, 2, 5, 5)).unique().tolist() == [0, 4]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [("coeff: [2, -1]", [-4, 3]), ("operation: PROD", [0, 9]), ("operation: MAX", [0, 3])],
)
def test_eltwise(build, settings, expected):
    net = build(layer("ReLU") + layer("Eltwise", f"eltwise_param {{ {settings} }}", "b", "x a"))

    assert net(torch.tensor([-2.0, 3.0])).tolist() == expected


@pytest.mark.parametrize("kind", ["BatchNorm", "BN"])
def test_one_value_a_channel_is_normalised_to_zero(build, kind):
    net = build(layer(kind, "bn_param { bias_filler { value: 0.5 } }"), (1, 3), phase="TRAIN")
    x = torch.tensor([[1.0, 2, 3]], requires_grad=True)

    y = net(x)

    assert y.tolist() == [[0.5 * (kind == "BN")] * 3]
    assert not torch.autograd.grad(y.sum(), x)[0].any()
    assert all(buffer.isfinite().all() for buffer in net.buffers())


def test_a_mirror_net_sums_each_image_with_its_flip_at_any_batch_size(build):
    net = build(
        layer("Flip", name="flipped")
        + layer("Concat", "concat_param { axis: 0 }", "both", "x flipped")
        + layer("InnerProduct", "inner_product_param { num_output: 4 }", "fc", "both")
        + layer("Slice", "slice_param { axis: 0 }", "halves", "fc", "plain mirrored")
        + layer("Eltwise", "", "sum", "plain mirrored"),
        weights={"fc": [weight := torch.randn(4, 50), torch.zeros(4)]},
    )

    for x in (torch.randn(1, 2, 5, 5), torch.randn(3, 2, 5, 5)):
        assert_close(net(x), (x + x.flip(3)).flatten(1) @ weight.T)


def test_slices_and_their_join_size_the_next_layer(build):
    x = torch.randn(3, 2, 5, 5)
    net = build(
        layer("Slice", "slice_param { slice_dim: 2 slice_point: [1, 3] }", top="p q r")
        + layer("Silence", "", "drop", "q")
        + layer("Concat", "concat_param { concat_dim: 2 }", "b", "r p")
        + layer("InnerProduct", "inner_product_param { num_output: 1 }", "c", "b"),
        weights={"c": [weight := torch.randn(1, 30), [0]]},
    )

    assert_close(net(x), x[:, :, [3, 4, 0]].flatten(1) @ weight.T)


def test_a_blob_can_scale_anothers_channels(build):
    x = torch.randn(3, 2, 5, 5)
    net = build(
        layer("Reduction", "reduction_param { axis: 2 operation: SUMSQ }")
        + layer("Scale", "scale_param { axis: 0 }", "b", "x a")
    )

    assert_close(net(x), x * x.square().sum((2, 3), keepdim=True))


def test_output_chooses_among_the_tops(build):
    x, text = torch.randn(3, 2, 5, 5), layer("ReLU") + layer("TanH", name="b")

    assert_close(build(text, output="b")(x), x.tanh())
    assert_close(build(text + loss(), output="a")(x), x.relu())
    with pytest.raises(ValueError, match=r"output must be a layer's top.*got 'c'"):
        build(text, output="c")


def test_any_layer_name_works(build):
    names = ["conv1/3x3", "block.0", "train", "train", ""]
    net = build("".join(layer("ReLU", name=name, top="x") for name in names))

    assert len(list(net.backbone.children())) == 5
    assert net(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("filler", "mean", "std"),
    [
        ("type: 'constant' value: 2", 2, 0),
        ("type: 'uniform' min: -1 max: 3", 1, 4 / 12**0.5),
        ("type: 'gaussian' mean: 1 std: 2", 1, 2),
        ("type: 'xavier'", 0, (1 / 180) ** 0.5),
        ("type: 'xavier' variance_norm: FAN_OUT", 0, (1 / 900) ** 0.5),
        ("type: 'msra' variance_norm: AVERAGE", 0, (2 / 540) ** 0.5),
        ("type: 'gaussian_unitball'", 0, (1 / 180) ** 0.5),
        ("type: 'positive_unitball'", 1 / 180, 1 / 180 / 3**0.5),
    ],
)
def test_fillers(build, filler, mean, std):
    settings = f"num_output: 100 kernel_size: 3 weight_filler {{ {filler} }}"
    net = build(layer("Convolution", f"convolution_param {{ {settings} }}"), (1, 20, 3, 3))

    assert net.backbone.a.weight.mean().item() == pytest.approx(mean, abs=0.03 * std)
    assert net.backbone.a.weight.std().item() == pytest.approx(std, rel=0.03)


def test_margin_layer_has_caffes_defaults_and_every_setting(build):
    settings = (
        "num_output: 3 type: TRIPLE base: 8 gamma: 0.5 power: 2 iteration: 7 lambda_min: 0.25"
    )

    assert build(margin()).head.margin == LSoftmax(1, InverseDecay(1, 0, 1))
    assert build(margin(settings)).head.margin == LSoftmax(3, InverseDecay(8, 0.5, 2, 0.25, 7))


def test_margin_layer_flattens_from_its_axis(build):
    x, labels = torch.randn(4, 2, 5, 5), torch.randint(3, (8,))
    net = build(margin("num_output: 3 axis: 2") + loss("softmax_param { axis: 2 }"))

    logits = x.view(4, 2, 25) @ net.head.weight.T
    assert_close(net(x), logits)
    assert_close(net(x, labels), torch.nn.functional.cross_entropy(logits.view(8, 3), labels))


def test_a_biased_classifier_is_a_head_too(build):
    x, labels, peer = torch.randn(4, 6), torch.tensor([0, 2, 1, 2]), torch.nn.Linear(6, 3)
    text = layer("InnerProduct", "inner_product_param { num_output: 3 }")
    weights = {"a": [peer.weight.detach(), peer.bias.detach()]}
    torch.nn.functional.cross_entropy(peer(x), labels).backward()

    net, deployed = (
        build(text + end, x.shape, weights) for end in (loss(), layer("Softmax", "", "p", "a"))
    )
    net(x, labels).backward()

    assert_close(net(x), peer(x))
    assert_close((net.head.weight.grad, net.head.bias.grad), (peer.weight.grad, peer.bias.grad))
    assert_close(deployed(x), peer(x).softmax(1))
    assert_close(tuple(deployed.head.predict(x, k=2)), tuple(peer(x).softmax(1).topk(2))[::-1])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("settings", "divisors"),  # For 2 rows of 5 labels with 4 ignored, and for 10 rows of 1.
    [
        ("", (6, 6)),
        ("normalization: FULL", (10, 10)),
        ("normalization: BATCH_SIZE", (2, 10)),
        ("normalization: NONE", (1, 1)),
        ("normalize: false", (2, 10)),
        ("normalize: false normalization: VALID", (6, 6)),
    ],
)
def test_loss_normalisations(build, fused, settings, divisors):
    logits, labels = torch.randn(10, 3), torch.tensor([0, 1, 2, 1, 0, 2, 1, 1, 0, 2])
    total = sum(-logits[i].log_softmax(0)[y] for i, y in enumerate(labels) if y != 1)
    end = f"loss_weight: 0.5 loss_param {{ ignore_label: 1 {settings} }}"
    if fused:
        x, net = logits, build(margin() + loss(end), (10, 3), {"a": [np.eye(3)]})
    else:
        x, net = logits.view(2, 5, 3).mT, build(loss(end, bottom="x"), (2, 3, 5))

    assert_close(net(x, labels), 0.5 * total / divisors[fused])
    assert net(x, torch.ones_like(labels)) == 0


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        ("include { phase: TRAIN }", False),
        ("include { phase: TRAIN } include { stage: 'val' }", True),
        ("include { stage: ['val', 'other'] }", False),
        ("exclude { not_stage: 'val' }", True),
        ("exclude { min_level: 2 max_level: 2 }", False),
        ("include { min_level: 3 }", False),
    ],
)
def test_rules_select_layers(build, rule, kept):
    text = "state { level: 2 stage: 'val' }" + layer("Dropout") + layer("ReLU", rule, "b", "a", "a")

    assert hasattr(build(text).backbone, "b") == kept

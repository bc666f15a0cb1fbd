import pytest
import torch
from prototxt import layer, loss, margin
from torch.testing import assert_close

from largemargin.caffe import load
from largemargin.caffe._prototxt import parse_prototxt
from largemargin.caffe._schema import NetMessage

FC = "inner_product_param { num_output: 3 weight_filler { type: 'msra' } }"
SHAPE = "shape { dim: [9, 2, 4, 4] }"
INPUT = layer("Input", f"input_param {{ {SHAPE} }}", "in", "", "x")
LABELS = layer("Input", "input_param { shape { dim: 9 } }", "label", "")
PLAIN = INPUT + layer("InnerProduct", FC)
SPELLINGS = [
    f"input: 'x' input_{SHAPE}" + layer("InnerProduct", FC),
    f"input: ['x', 'label'] input_{SHAPE} input_shape {{ dim: 9 }}" + layer("InnerProduct", FC),
    "input: ['x', 'label'] input_dim: [9, 2, 4, 4, 9, 1, 1, 1]" + layer("InnerProduct", FC),
    LABELS + PLAIN + loss(),
    PLAIN + LABELS + loss("propagate_down: [true, false]"),
    layer("MemoryData", "memory_data_param { channels: 2 height: 4 width: 4 }", "in", "", "x label")
    + layer("InnerProduct", FC),
    f"input: 'x' input_{SHAPE} "
    f"layers {{ name: 'a' type: INNER_PRODUCT bottom: 'x' top: 'a' {FC} }}",
    "debug_info: true force_backward: true " + PLAIN,
    INPUT + layer("InnerProduct", FC + "loss_weight: 0 phase: TRAIN propagate_down: false"),
    INPUT + layer("InnerProduct", FC + "param { share_mode: PERMISSIVE } relu_param {}"),
    INPUT + layer("InnerProduct", FC.replace("'msra' }", "'msra' sparse: -1 } transpose: false")),
    PLAIN + LABELS + loss("loss_weight: 0", "x") + loss() + layer("Accuracy", "", "top", "x label"),
    "# Zoë 人脸\n" + PLAIN,
]


@pytest.mark.parametrize("text", SPELLINGS)
@pytest.mark.parametrize("phase", ["TEST", "TRAIN"])
def test_one_net_in_many_spellings_gives_one_output(tmp_path, write_weights, text, phase):
    x, weight, bias = torch.randn(5, 2, 4, 4), torch.randn(3, 32), torch.randn(3)
    (tmp_path / "net.prototxt").write_text(text, "gb18030")

    net = load(tmp_path / "net.prototxt", write_weights({"a": [weight, bias]}), phase=phase)

    assert_close(net(x), x.flatten(1) @ weight.T + bias)


def test_the_old_syntax_keeps_its_multipliers_and_transform():
    old = """
        layers { type: IMAGE_DATA image_data_param { scale: 0.5 mirror: true } }
        layers { type: CONVOLUTION param: "w" blobs_lr: [1, 2] weight_decay: [3, 0] }
        layers { type: SOFTMAX_LOSS include { phase: TRAIN } }
    """
    new = """
        layer { type: "ImageData" image_data_param { scale: 0.5 mirror: true }
                transform_param { scale: 0.5 mirror: true } }
        layer { type: "Convolution" param { name: "w" lr_mult: 1 decay_mult: 3 }
                param { lr_mult: 2 decay_mult: 0 } }
        layer { type: "SoftmaxWithLoss" include { phase: TRAIN } }
    """

    assert parse_prototxt(old, NetMessage) == parse_prototxt(new, NetMessage)


def convolution(settings="", **names):
    text = f"convolution_param {{ num_output: 2 kernel_size: 1 {settings} }}"
    return layer("Convolution", f"param {{ name: 'w' }} {text}", **names)


# In each net, the fault is in the layer "a".
REFUSALS = {
    "this type is not supported": layer("Crop", "crop_param { axis: 1 }"),
    "line 3: the setting 'relu_param.cap' is not": layer("ReLU", "# }\nrelu_param { cap: 6 }"),
    "the setting 'blobs'": "layer { blobs { data: 1 } type: 'ReLU' name: 'a' }",
    "'pooling_param.pool'.*DEF": layer("Pooling", "pooling_param { pool: DEF }"),
    "'convolution_param.group'.*1.5": convolution("group: 1.5"),
    "'convolution_param.num_output'.*multiple": convolution("num_output: 2"),
    "cut short": layer("ReLU")[:-4],
    "weight_filler.sparse: 3": convolution("weight_filler { sparse: 3 }"),
    "bias_filler 'bilinear'": convolution("bias_filler { type: 'bilinear' }"),
    "axis: 2": convolution("axis: 2"),
    "group: 3": convolution("group: 3"),
    "but not both": convolution("kernel_h: 1 kernel_w: 1"),
    "kernel_size must be": layer("Convolution", "convolution_param { num_output: 2 }"),
    "sharing the param 'w'": convolution(name="b") + convolution(bottom="b"),
    "loss_weight must be 0": layer("ReLU", "loss_weight: 1"),
    "propagate_down": layer("ReLU", name="b") + layer("ReLU", "propagate_down: false", bottom="b"),
    "phase: TEST": layer("Dropout", "phase: TEST"),
    "dropout_ratio": layer("Dropout", "dropout_param { dropout_ratio: 1 }"),
    "pool: STOCHASTIC": layer("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }"),
    "kernel_size.*does not fit": layer("Pooling", "pooling_param { kernel_size: 9 }"),
    "pad must be less": layer("Pooling", "pooling_param { kernel_size: 2 pad: 2 }"),
    "local_size must be odd": layer("LRN", "lrn_param { local_size: 2 }"),
    "transpose: true": layer("InnerProduct", "inner_product_param { transpose: true }"),
    "must be a Parameter": layer("InnerProduct", bottom="x x"),
    "normalize_type": layer("Normalize", "normalize_param { normalize_type: 'L3' }"),
    "fix_gradient: true": layer("Normalize", "normalize_param { fix_gradient: true }"),
    r"slice_point \[2\]": layer("Slice", "slice_param { slice_point: 2 }", top="p q"),
    "its 3 tops must divide": layer("Slice", top="p q r"),
    r"shape \[0, 7\]": layer("Reshape", "reshape_param { shape { dim: [0, 7] } }"),
    "end_axis 7": layer("Flatten", "flatten_param { end_axis: 7 }"),
    "lambda_min": margin("num_output: 3 lambda_min: -1"),
    "num_output must be 2": margin("num_output: 1"),
    "its bottom 'y'": layer("ReLU", bottom="y"),
    "cannot be the labels": layer("ReLU", bottom="label"),
    "1 bottom entries here, got 2": layer("ReLU", bottom="x x"),
    "may follow a margin layer": margin() + layer("ReLU", "", "b", "a"),
    "must have one shape": layer("Flatten", name="b") + layer("Eltwise", bottom="x b"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_the_layer_and_the_field(build, message):
    with pytest.raises(ValueError, match=rf"net\.prototxt: layer 'a'.*{message}"):
        build(REFUSALS[message], phase="TRAIN")


WHOLE_NETS = {
    r"one output, got \['a', 'b'\]": layer("ReLU") + layer("ReLU", name="b"),
    r"only one loss.*\['loss', 'loss'\]": margin() + loss() + loss(),
    "'loss'.*axis must be the margin layer's": margin("num_output: 3 axis: 2") + loss(),
    "either 'layer' or the old 'layers'": "layers { type: RELU }",
    r"'old' \(HINGE_LOSS\): this type": "layers { name: 'old' type: HINGE_LOSS x {} }",
    "line 3: the setting 'mem_param'": layer("ReLU") + "mem_param {}",
}


@pytest.mark.parametrize("message", WHOLE_NETS)
def test_a_net_that_we_cannot_honour_is_refused(build, message):
    with pytest.raises(ValueError, match=rf"net\.prototxt: .*{message}"):
        build(WHOLE_NETS[message])

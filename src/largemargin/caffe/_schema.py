"""The part of Caffe's file formats that we support, with Caffe's defaults.

The parser refuses any setting that is not here. ``_protobuf`` explains the notation.
"""

from typing import Any

from largemargin.caffe._protobuf import Choice, Numbered, Only, message_class

_ENGINE = Choice("DEFAULT CAFFE CUDNN")  # It picks a kernel, and does not change the result.
_SHAPE = {"dim": Numbered(1, [0])}
_FILLER = {
    "type": "constant",
    "value": 0.0,
    "min": 0.0,
    "max": 1.0,
    "mean": 0.0,
    "std": 1.0,
    "sparse": Only(-1),
    "variance_norm": Choice("FAN_IN FAN_OUT AVERAGE"),
}
_WEIGHTS = {"num_output": 0, "bias_term": True, "weight_filler": _FILLER, "bias_filler": _FILLER}
_SIDES = {f"{name}_{side}": 0 for name in ("kernel", "stride", "pad") for side in "hw"}
_MARGIN = {
    "num_output": 0,
    "type": Choice("SINGLE DOUBLE TRIPLE QUADRUPLE"),
    "axis": 1,
    "weight_filler": _FILLER,
    "base": 1.0,
    "gamma": 0.0,
    "power": 1.0,
    "iteration": 0,
    "lambda_min": 0.0,
}
_TRANSFORM = {
    "scale": 1.0,
    "mirror": False,
    "crop_size": 0,
    "mean_file": "",
    "mean_value": [0.0],
    "force_color": False,
    "force_gray": False,
}
# Caffe reads these in a data layer's own settings only in the old ``layers`` syntax.
OLD_TRANSFORM = {name: _TRANSFORM[name] for name in ("scale", "mirror", "crop_size", "mean_file")}
_SOFTMAX = {
    "axis": 1,
    "engine": _ENGINE,
    "normalize_type": Only("Softmax"),
    "hard_ratio": Only(1.0),
    "label_smooth_factor": Only(0.0),
}

# Each layer type, and the settings that it may have.
LAYER_SETTINGS: dict[str, dict[str, Any]] = {
    "Input": {"input_param": {"shape": [_SHAPE]}},
    "MemoryData": {
        "memory_data_param": dict.fromkeys(("batch_size", "channels", "height", "width"), 0)
    },
    "Data": {
        "transform_param": _TRANSFORM,
        "data_param": {
            "source": "",
            "batch_size": 0,
            "backend": Choice("LEVELDB LMDB"),
            "prefetch": 4,
            "rand_skip": Only(0),
            "force_encoded_color": False,  # Caffe never reads it.
            **OLD_TRANSFORM,
        },
    },
    "ImageData": {
        "transform_param": _TRANSFORM,
        "image_data_param": {
            "source": "",
            "root_folder": "",
            "batch_size": 1,
            "shuffle": False,
            "new_height": 0,
            "new_width": 0,
            "is_color": True,
            "rand_skip": Only(0),
            **OLD_TRANSFORM,
        },
    },
    "Convolution": {
        "convolution_param": {
            **_WEIGHTS,
            **_SIDES,
            "kernel_size": [0],
            "stride": [0],
            "pad": [0],
            "dilation": [0],
            "group": 1,
            "axis": 1,
            "engine": _ENGINE,
            "force_nd_im2col": False,
            "cudnn_convolution_algo_seeker": Choice("GET FINDEX"),
        }
    },
    "Pooling": {
        "pooling_param": {
            **_SIDES,
            "pool": Choice("MAX AVE STOCHASTIC"),
            "kernel_size": 0,
            "stride": 1,
            "pad": 0,
            "global_pooling": False,
            "round_mode": Choice("CEIL FLOOR INSIDE"),  # The last is ours, for runs of version 1.
            "engine": _ENGINE,
        }
    },
    "LRN": {
        "lrn_param": {
            "local_size": 5,
            "alpha": 1.0,
            "beta": 0.75,
            "k": 1.0,
            "norm_region": Choice("ACROSS_CHANNELS WITHIN_CHANNEL"),
            "engine": _ENGINE,
        }
    },
    "InnerProduct": {
        "inner_product_param": {**_WEIGHTS, "axis": 1, "normalize": False, "transpose": Only(False)}
    },
    "Parameter": {"parameter_param": {"shape": _SHAPE, "blob_filler": _FILLER}},
    "LargeMarginInnerProduct": {"largemargin_inner_product_param": _MARGIN},
    "MarginInnerProduct": {"margin_inner_product_param": _MARGIN},
    "LabelSpecificAdd": {
        "label_specific_add_param": {
            **dict.fromkeys(("bias", "bias_base", "bias_gamma", "bias_min", "bias_max"), 0.0),
            "bias_power": 1.0,
            "iteration": 0,
            "transform_test": False,  # The layer reads it only in TRAIN, where it changes nothing.
        }
    },
    "Normalize": {
        "normalize_param": {"normalize_type": "L2", "bp_norm": False, "fix_gradient": Only(False)}
    },
    "BN": {
        "bn_param": {
            "slope_filler": _FILLER,
            "bias_filler": _FILLER,
            "momentum": 0.9,
            "eps": 1e-5,
            "frozen": False,
            "engine": _ENGINE,
        }
    },
    "BatchNorm": {
        "batch_norm_param": {
            "use_global_stats": False,
            "moving_average_fraction": 0.999,
            "eps": 1e-5,
            "engine": _ENGINE,
            "disable_mean": Only(False),
            "disable_variance": Only(False),
        }
    },
    "Scale": {
        "scale_param": {
            "axis": 1,
            "num_axes": 1,
            "filler": _FILLER,
            "bias_term": False,
            "bias_filler": _FILLER,
            "min_value": 0.0,
            "max_value": 0.0,
        }
    },
    "ChannelScale": {
        "channel_scale_param": {
            **dict.fromkeys(("do_forward", "do_backward_feature", "do_backward_scale"), Only(True)),
            "global_scale": Only(False),
        }
    },
    "Power": {"power_param": {"power": 1.0, "scale": 1.0, "shift": 0.0}},
    "Sigmoid": {"sigmoid_param": {"engine": _ENGINE}},
    "TanH": {"tanh_param": {"engine": _ENGINE}},
    "ReLU": {"relu_param": {"negative_slope": 0.0, "engine": _ENGINE}},
    "PReLU": {"prelu_param": {"filler": _FILLER, "channel_shared": False}},
    "Eltwise": {
        "eltwise_param": {
            "operation": Choice("PROD SUM MAX", default=1),
            "coeff": [0.0],
            "stable_prod_grad": True,
        }
    },
    "Dropout": {"dropout_param": {"dropout_ratio": 0.5, "sqrt_scale": Only(False)}},
    "Flatten": {"flatten_param": {"axis": 1, "end_axis": -1}},
    "Reshape": {"reshape_param": {"shape": _SHAPE, "axis": 0, "num_axes": -1}},
    "Concat": {"concat_param": {"axis": 1, "concat_dim": 1}},
    "Slice": {"slice_param": {"axis": 1, "slice_dim": 1, "slice_point": [0]}},
    "Flip": {"flip_param": {"flip_width": True, "flip_height": False}},
    "Reduction": {
        "reduction_param": {"operation": Choice("SUM ASUM SUMSQ MEAN"), "axis": 0, "coeff": 1.0}
    },
    "Softmax": {"softmax_param": _SOFTMAX},
    "SoftmaxWithLoss": {
        "softmax_param": _SOFTMAX,
        "loss_param": {
            "ignore_label": 0,
            "normalization": Choice("FULL VALID BATCH_SIZE NONE", default=1),
            "normalize": True,
        },
    },
    "Accuracy": {
        "accuracy_param": {"top_k": 1, "axis": 1, "ignore_label": 0, "min_is_better": False}
    },
    "Split": {},
    "Silence": {},
}

_STATE = {"phase": Choice("TRAIN TEST", default=1), "level": 0, "stage": [""]}
_RULE = {
    "phase": Choice("TRAIN TEST"),
    "min_level": 0,
    "max_level": 0,
    "stage": [""],
    "not_stage": [""],
}
_SHARE_MODE = Choice("STRICT PERMISSIVE")
COMMON_SETTINGS = {
    "name": "",
    "type": "",
    "bottom": [""],
    "top": [""],
    "param": [{"name": "", "lr_mult": 1.0, "decay_mult": 1.0, "share_mode": _SHARE_MODE}],
    "phase": Choice("TRAIN TEST"),
    "loss_weight": [0.0],
    "propagate_down": [False],
    "include": [_RULE],
    "exclude": [_RULE],
}
_LAYER = COMMON_SETTINGS | {
    name: field for settings in LAYER_SETTINGS.values() for name, field in settings.items()
}
_OLD_TYPES = """
    NONE ABSVAL ACCURACY ARGMAX BNLL CONCAT CONTRASTIVE_LOSS CONVOLUTION DATA DECONVOLUTION DROPOUT
    DUMMY_DATA EUCLIDEAN_LOSS ELTWISE EXP FLATTEN HDF5_DATA HDF5_OUTPUT HINGE_LOSS IM2COL IMAGE_DATA
    INFOGAIN_LOSS INNER_PRODUCT LRN MEMORY_DATA MULTINOMIAL_LOGISTIC_LOSS MVN POOLING POWER RELU
    SIGMOID SIGMOID_CROSS_ENTROPY_LOSS SILENCE SOFTMAX SOFTMAX_LOSS SPLIT SLICE TANH WINDOW_DATA
    THRESHOLD
"""
OLD_SETTINGS = {
    "type": Choice(_OLD_TYPES),
    "param": [""],
    "blobs_lr": [0.0],
    "weight_decay": [0.0],
    "blob_share_mode": [_SHARE_MODE],
}
_NET = {
    "name": "",
    "input": [""],
    "input_shape": [_SHAPE],
    "input_dim": [0],
    "force_backward": False,  # Autograd gives an input's gradient to whoever asks for it.
    "state": _STATE,
    "debug_info": False,
    "layer": [_LAYER],
    "layers": [_LAYER | OLD_SETTINGS],
}
_SOLVER = {
    "net": "",
    "net_param": _NET,
    "train_net": "",
    "test_net": [""],
    "train_net_param": _NET,
    "test_net_param": [_NET],
    "weights": [""],
    "train_state": _STATE,
    "test_state": [_STATE],
    "type": "SGD",
    "solver_type": Choice("SGD NESTEROV ADAGRAD RMSPROP ADADELTA ADAM"),
    "max_iter": 0,
    "iter_size": 1,
    "base_lr": 0.0,
    "lr_policy": "",
    "gamma": 0.0,
    "power": 0.0,
    "stepsize": 0,
    "stepvalue": [0],
    "momentum": 0.0,
    "weight_decay": 0.0,
    "regularization_type": "L2",
    "clip_gradients": -1.0,
    "test_iter": [0],
    "test_interval": 0,
    "test_initialization": True,
    "test_compute_loss": False,
    "display": 0,
    "average_loss": 1,
    "snapshot": 0,
    "snapshot_prefix": "",
    "snapshot_after_train": True,
    "solver_mode": Choice("CPU GPU", default=1),
    "device_id": 0,
    "random_seed": -1,
    "snapshot_diff": False,
    "snapshot_format": Choice("HDF5 BINARYPROTO", default=1),
    "debug_info": False,
    "layer_wise_reduce": True,
    **dict.fromkeys(("momentum2", "delta", "rms_decay"), 0.0),  # SGD reads none of these.
}

# Packed numbers are laid out as bytes are, and NumPy reads those without a Python loop.
_BLOB = {
    "num": Numbered(1, 0),
    "channels": Numbered(2, 0),
    "height": Numbered(3, 0),
    "width": Numbered(4, 0),
    "data": Numbered(5, [b""]),
    "shape": Numbered(7, _SHAPE),
    "double_data": Numbered(8, [b""]),
}
# Only names and blobs are read from a .caffemodel, as forks number the other fields differently.
_MODEL = {
    "layer": Numbered(100, [{"name": Numbered(1, ""), "blobs": Numbered(7, [_BLOB])}]),
    "layers": Numbered(2, [{"name": Numbered(4, ""), "blobs": Numbered(6, [_BLOB])}]),
}

NetMessage = message_class("Net", _NET)
SolverMessage = message_class("Solver", _SOLVER)
ModelMessage = message_class("Model", _MODEL)
BlobMessage = message_class("Blob", _BLOB)

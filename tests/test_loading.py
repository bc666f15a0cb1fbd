"""However a head was made, each tensor is loaded or freshly initialised, and stays loaded."""

import copy
import math
import pickle

import pytest
import torch
from support import assert_all_near, assert_near, batch_for, head_with
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from largemargin import AdaFace, ArcFace, MarginHead

SIZES, WEIGHTS = torch.linspace(0.1, 0.4, 50), torch.linspace(1, 2, 50)
MARGIN = AdaFace(SIZES, 16, momentum=0.5, warmup_steps=9)


@pytest.fixture(autouse=True)
def _empty_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def new_head(margin=MARGIN, classes=50, **options):
    return MarginHead(32, classes, margin, **{"class_weight": WEIGHTS[:classes], **options})


def trained(head):
    for _ in range(3):
        head(*batch_for(head)).backward()
    return head


def assert_fresh(head, weight_too=True):
    x, labels = batch_for(head)
    assert all(math.isnan(value) for value in head.stats)
    assert not weight_too or head.weight.std().item() == pytest.approx(0.25, rel=0.1)
    twin = head_with(head.weight.detach(), MARGIN, class_weight=WEIGHTS)
    assert_all_near(head.state_dict().values(), twin.state_dict().values())
    assert_near(head(x, labels), twin(x, labels))
    assert [type(head.weight), *map(type, head.buffers())] == [nn.Parameter, *[torch.Tensor] * 4]


def on_meta(build=new_head):
    with torch.device("meta"):
        return build()


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(on_meta, id="context"),
        pytest.param(lambda: new_head(device="meta"), id="argument"),
        pytest.param(lambda: trained(new_head()).to("meta"), id="moved"),
        pytest.param(lambda: trained(new_head()), id="real"),
        pytest.param(lambda: copy.deepcopy(on_meta()), id="copied"),
        pytest.param(lambda: pickle.loads(pickle.dumps(on_meta())), id="pickled"),
        pytest.param(lambda: on_meta().half().float(), id="cast"),
    ],
)
def test_to_empty_gives_a_fresh_head(make):
    assert_fresh(nn.Sequential(make()).to_empty(device="cpu")[0])


def test_a_reset_restarts_everything():
    head = trained(new_head())

    head.reset_parameters()

    assert_fresh(head)


@pytest.mark.parametrize("convert", [nn.Module.double, nn.Module.cpu, nn.Module.share_memory])
def test_other_conversions_keep_everything(convert):
    head = trained(new_head())
    before = copy.deepcopy(head.state_dict())

    assert_all_near(convert(head).state_dict().values(), before.values())


@pytest.mark.parametrize("how", ["assign", "setattr"])
def test_a_meta_head_that_is_given_only_a_weight_is_whole(how):
    head, weight = on_meta(), torch.randn(50, 32)

    if how == "assign":
        head.load_state_dict({"weight": weight}, assign=True)
    else:
        head.weight = nn.Parameter(weight)

    assert torch.equal(head.weight, weight)
    assert_fresh(head, weight_too=False)


def test_a_linear_layers_state_loads_strictly_and_a_partial_one_does_not():
    head, linear = nn.Sequential(new_head()), nn.Sequential(nn.Linear(32, 50, bias=False))

    head.load_state_dict(linear.state_dict())

    assert torch.equal(head[0].weight, linear[0].weight)
    assert_fresh(head[0], weight_too=False)
    with pytest.raises(RuntimeError, match=r"Missing.*margin_state"):
        head[0].load_state_dict(new_head(ArcFace()).state_dict())


def test_class_weights_that_never_had_values_are_refused_until_loaded():
    head = on_meta(lambda: new_head(class_weight=torch.ones(50))).to_empty(device="cpu")

    with pytest.raises(ValueError, match="class_weight is uninitialised"):
        head(*batch_for(head))
    head.load_state_dict(new_head().state_dict())

    assert_fresh(head)


class Config(PretrainedConfig):
    model_type = "tiny"


class Classifier(PreTrainedModel):
    config_class = Config

    def __init__(self, config, build=new_head):
        super().__init__(config)
        self.body, self.head = nn.Linear(8, 32), build()
        self.post_init()


class ResettingClassifier(Classifier):
    def _init_weights(self, module):
        if isinstance(module, MarginHead):
            module.reset_parameters()


each_model = pytest.mark.parametrize("kind", [Classifier, ResettingClassifier])


@each_model
@pytest.mark.parametrize(
    "saved",
    [nn.Identity, lambda: new_head(ArcFace(), classes=7)],
    ids=["no-head", "other-classes"],
)
def test_from_pretrained_gives_a_new_head_its_first_values(kind, saved, tmp_path):
    Classifier(Config(), saved).save_pretrained(tmp_path)

    assert_fresh(kind.from_pretrained(tmp_path, ignore_mismatched_sizes=True).head.train())


@each_model
def test_from_pretrained_completes_a_head_of_another_kind(kind, tmp_path):
    saved = Classifier(Config(), lambda: new_head(ArcFace(), class_weight=None))
    saved.save_pretrained(tmp_path)

    head = kind.from_pretrained(tmp_path).head.train()

    assert torch.equal(head.weight, saved.head.weight)
    assert_fresh(head, weight_too=False)


@each_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_from_pretrained_keeps_all_that_was_saved(kind, dtype, tmp_path):
    saved = Classifier(Config(), lambda: new_head(class_weight=WEIGHTS.flip(0))).to(dtype)
    trained(saved.head)
    saved.save_pretrained(tmp_path)

    head = kind.from_pretrained(tmp_path, dtype=dtype).head

    assert_all_near(head.state_dict().values(), saved.head.state_dict().values())
    assert head.step == 3

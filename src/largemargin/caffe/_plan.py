"""A solver with its nets, in a form that a run folder can hold."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from largemargin.caffe._files import naming, naming_layer, parse_prototxt, read_prototxt
from largemargin.caffe._paths import SearchPath
from largemargin.caffe._phases import select_phase
from largemargin.caffe._protobuf import Message
from largemargin.caffe._schema import NetMessage, SolverMessage
from largemargin.caffe._sgd import check_solver
from largemargin.caffe._sources import pin_paths


@dataclass(frozen=True)
class Plan:
    """What to train. The nets have one phase each, and absolute paths."""

    solver: Message
    train_net: Message
    test_net: Message | None

    @classmethod
    def read(cls, path: Path, *, own_data: bool) -> "Plan":
        """Read a solver's file and its nets. Their sources must exist if ``own_data``."""
        solver = read_prototxt(path, SolverMessage)
        with naming(path):
            check_solver(solver)
            search = SearchPath.of(path, solver.net or solver.train_net)
            train_net, test_net = _nets(solver, search)
            for net in filter(None, (train_net, test_net)):
                with naming_layer(net.layer[0]):
                    pin_paths(net.layer[0], search, own_data=own_data)
                _check_judges(net)
        solver.ClearField("net_param")
        return cls(solver, train_net, test_net)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Plan":
        """Return the plan that :meth:`settings` described."""
        test_text = settings["test_net"]
        return cls(
            parse_prototxt(settings["solver"], SolverMessage),
            parse_prototxt(settings["train_net"], NetMessage),
            test_text and parse_prototxt(test_text, NetMessage),
        )

    def settings(self) -> dict[str, Any]:
        """Return the plan as prototxt text, for a run folder."""
        return {
            name: message and text_format.MessageToString(message, as_one_line=True)
            for name, message in vars(self).items()
        }

    @property
    def train_source(self) -> Message:
        """The data layer of training."""
        return self.train_net.layer[0]

    @property
    def test_source(self) -> Message:
        """The data layer whose transform the trained model applies."""
        return (self.test_net or self.train_net).layer[0]


def _nets(solver: Message, search: SearchPath) -> tuple[Message, Message | None]:
    given = [name for name in ("net", "net_param", "train_net") if solver.HasField(name)]
    if len(given) != 1:
        raise ValueError(f"a solver must have one of net, net_param and train_net, got {given}.")
    if max(len(solver.test_iter), len(solver.test_net), len(solver.test_state)) > 1:
        raise ValueError("only one test net is supported, with one test_iter.")

    def read(name: str) -> Message:
        return read_prototxt(search.find(name), NetMessage)

    inline = NetMessage.FromString(solver.net_param.SerializeToString())
    net = inline if given == ["net_param"] else read(solver.net or solver.train_net)
    train_net = select_phase(net, "TRAIN", solver.train_state)
    if not any(layer.type == "SoftmaxWithLoss" for layer in train_net.layer):
        raise ValueError("the TRAIN net has no SoftmaxWithLoss layer. Is its file cut short?")
    if not solver.test_iter and not solver.test_net:
        return train_net, None
    if min(solver.test_iter, default=0) < 1 or (solver.train_net and not solver.test_net):
        raise ValueError("testing needs a test_iter of 1 or more, and net or test_net.")
    net = read(solver.test_net[0]) if solver.test_net else net
    return train_net, select_phase(net, "TEST", *solver.test_state)


def _check_judges(net: Message) -> None:
    """Refuse an Accuracy layer that asks for more than the run reports."""
    losses = [layer.loss_param for layer in net.layer if layer.type == "SoftmaxWithLoss"]
    ignored = [loss.ignore_label for loss in losses if loss.HasField("ignore_label")]
    for layer in net.layer:
        settings = layer.accuracy_param
        with naming_layer(layer):
            if settings.top_k != 1:
                raise ValueError(f"top_k: {settings.top_k} is not supported in training, only 1.")
            if settings.HasField("ignore_label") and [settings.ignore_label] != ignored:
                raise ValueError("its ignore_label must be the loss's.")

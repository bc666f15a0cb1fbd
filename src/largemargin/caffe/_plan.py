"""A solver with its nets, in a form that a run folder can hold."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from google.protobuf import text_format

from largemargin.caffe._build import losses_of
from largemargin.caffe._files import naming, naming_layer
from largemargin.caffe._paths import SearchPath
from largemargin.caffe._phases import select_phase
from largemargin.caffe._protobuf import Message, choice
from largemargin.caffe._prototxt import parse_prototxt, read_prototxt
from largemargin.caffe._schema import NetMessage, SolverMessage
from largemargin.caffe._sgd import check_solver
from largemargin.caffe._sources import pin_paths

_TRAIN_NETS = ("net", "net_param", "train_net", "train_net_param")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What to train. The nets have one phase each, and absolute paths."""

    solver: Message
    train_net: Message
    test_net: Message | None

    @classmethod
    def read(cls, path: Path, *, own_data: bool, own_weights: bool) -> Self:
        """Read a solver's file and its nets. The sources and weights that are used must exist."""
        solver = read_prototxt(path, SolverMessage)
        with naming(path):
            check_solver(solver)
            search = SearchPath.of(path, solver.net or solver.train_net)
            train_net, test_net = _nets(solver, search)
            for net in filter(None, (train_net, test_net)):
                with naming_layer(net.layer[0]):
                    pin_paths(net.layer[0], search, own_data=own_data)
            names = [name.strip() for entry in solver.weights for name in entry.split(",")]
            with naming("weights"):
                solver.weights[:] = [str(search.find(name)) for name in names if own_weights]
        if unmet := _unmet_accuracies(test_net or train_net):
            _log.warning("A run reports the top-1 error of its loss, and leaves out %s.", unmet)
        for name in ("net_param", "train_net_param", "test_net_param"):
            solver.ClearField(name)
        return cls(solver, train_net, test_net)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Return the plan that `settings` described."""
        test_text = settings["test_net"]
        plan = cls(
            parse_prototxt(settings["solver"], SolverMessage),
            parse_prototxt(settings["train_net"], NetMessage),
            test_text and parse_prototxt(test_text, NetMessage),
        )
        if settings.get("version", 1) == 1:  # Its pooling never had a window past the image.
            for net in filter(None, (plan.train_net, plan.test_net)):
                for layer in net.layer:
                    if (
                        layer.type == "Pooling"
                        and choice(layer.pooling_param, "round_mode") == "CEIL"
                    ):
                        layer.pooling_param.round_mode = "INSIDE"
        return plan

    def settings(self) -> dict[str, Any]:
        """Return the plan as prototxt text, for a run folder."""
        return {"version": 2} | {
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
    given = [name for name in _TRAIN_NETS if solver.HasField(name)]
    if len(given) != 1:
        raise ValueError(f"a solver must have one of {', '.join(_TRAIN_NETS)}, got {given}.")
    test_nets = [*solver.test_net, *solver.test_net_param]
    if max(len(solver.test_iter), len(test_nets), len(solver.test_state)) > 1:
        raise ValueError("only one test net is supported, with one test_iter.")

    def read(net: str | Message) -> Message:
        if isinstance(net, str):
            return read_prototxt(search.find(net), NetMessage)
        return NetMessage.FromString(net.SerializeToString())  # Their classes differ.

    net = read(getattr(solver, given[0]))
    train_net = select_phase(net, "TRAIN", solver.train_state)
    if not losses_of(train_net.layer):
        raise ValueError("the TRAIN net has no SoftmaxWithLoss layer. Is its file cut short?")
    if not solver.test_iter and not test_nets:
        return train_net, None
    if min(solver.test_iter, default=0) < 1 or (given[0].startswith("train") and not test_nets):
        raise ValueError("testing needs a test_iter of 1 or more, and net or test_net.")
    net = read(test_nets[0]) if test_nets else net
    return train_net, select_phase(net, "TEST", *solver.test_state)


def _unmet_accuracies(net: Message) -> str:
    """Name the Accuracy layers that ask for another figure than the run reports."""
    losses = [loss.loss_param for loss in losses_of(net.layer)]
    ignored = [loss.ignore_label for loss in losses if loss.HasField("ignore_label")]
    unmet = []
    for layer in net.layer:
        settings = layer.accuracy_param
        differs = {
            "top_k": settings.top_k != 1,
            "min_is_better": settings.min_is_better,
            "ignore_label": settings.HasField("ignore_label")
            and [settings.ignore_label] != ignored,
        }
        unmet += [f"the {name} of layer {layer.name!r}" for name in differs if differs[name]]
    return ", ".join(unmet)

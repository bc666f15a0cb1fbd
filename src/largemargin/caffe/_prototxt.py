"""Reads the text of a net or a solver, and refuses by name what we cannot honour."""

import re
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, NoReturn

from google.protobuf import text_format

from largemargin.caffe._files import naming, naming_layer
from largemargin.caffe._protobuf import Message, Only, choice
from largemargin.caffe._schema import (
    COMMON_SETTINGS,
    LAYER_SETTINGS,
    OLD_SETTINGS,
    OLD_TRANSFORM,
    NetMessage,
    SolverMessage,
)

# For each kind of text file: the kind that gets mistaken for it, and what to say then.
_MIX_UPS = {
    NetMessage: (SolverMessage, "expected a net, got a solver. Give the net that it names."),
    SolverMessage: (NetMessage, "expected a solver, got a net. Give the solver that names it."),
}
_TYPES_BY_OLD_NAME = {kind.upper(): kind for kind in LAYER_SETTINGS} | {
    "SOFTMAXLOSS": "SoftmaxWithLoss"
}
_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|(\w+)(?=\s*[:{<])|[{}<>]""")


def read_prototxt(path: Path, message_class: Any) -> Message:
    """Parse a net's or a solver's file."""
    with naming(path):
        # Caffe reads bytes, so its users' comments come in any code page.
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if "\0" in text:
            raise ValueError("expected a .prototxt saved as UTF-8, got other bytes.")
        return parse_prototxt(text, message_class)


def parse_prototxt(text: str, message_class: Any) -> Message:
    """Parse the text of a net or a solver. Its layers keep only the settings that they read."""
    message = message_class()
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        other_class, mix_up = _MIX_UPS[message_class]
        with suppress(text_format.ParseError):
            text_format.Parse(text, other_class())
            raise ValueError(mix_up) from None
        _explain(error, text, message)
    for net in _nets(message):
        _upgrade(net)
        for layer in net.layer:
            with naming_layer(layer):
                _check_type(layer)
                _keep_own_settings(layer)
    return message


def _nets(message: Message) -> list[Message]:
    if isinstance(message, NetMessage):
        return [message]
    return [message.net_param, message.train_net_param, *message.test_net_param]


def _check_type(layer: Message) -> None:
    if layer.type not in LAYER_SETTINGS:
        supported = ", ".join(sorted(LAYER_SETTINGS))
        raise ValueError(f"this type is not supported. These are: {supported}.")


def _keep_own_settings(layer: Message) -> None:
    own = LAYER_SETTINGS[layer.type]
    for field, _ in layer.ListFields():
        if field.name not in COMMON_SETTINGS | own:
            layer.ClearField(field.name)  # Caffe ignores the settings of other types too.
    _check_defaults(layer, own, "")
    if layer.type != "SoftmaxWithLoss" and any(layer.loss_weight):
        raise ValueError("loss_weight must be 0 here, as only SoftmaxWithLoss can be the loss.")


def _check_defaults(message: Message, fields: dict[str, Any], path: str) -> None:
    for field, value in message.ListFields():
        kind = fields.get(field.name)
        if isinstance(kind, dict):
            _check_defaults(value, kind, f"{path}{field.name}.")
        elif isinstance(kind, Only) and value != kind.default:
            given, allowed = (
                str(setting).lower() if isinstance(setting, bool) else repr(setting)
                for setting in (value, kind.default)
            )
            raise ValueError(f"{path}{field.name}: {given} is not supported, only {allowed}.")


def _upgrade(net: Message) -> None:
    """Rewrite the old ``layers`` as ``layer``, as Caffe does."""
    if net.layers and net.layer:
        raise ValueError("a net has either 'layer' or the old 'layers', but this one has both.")
    for old in net.layers:
        kind = _old_type(old)
        specs = zip_longest(old.param, old.blobs_lr, old.weight_decay)
        params = [dict(zip(("name", "lr_mult", "decay_mult"), spec, strict=True)) for spec in specs]
        for name in OLD_SETTINGS:
            old.ClearField(name)
        layer = net.layer.add(type=kind, param=params)
        layer.MergeFromString(old.SerializeToString())
        for options in (layer.data_param, layer.image_data_param):
            for name in filter(options.HasField, OLD_TRANSFORM):
                setattr(layer.transform_param, name, getattr(options, name))
    if net.layers:
        net.ClearField("layers")


def _old_type(layer: Message) -> str:
    name = choice(layer, "type")
    return _TYPES_BY_OLD_NAME.get(name.replace("_", ""), name)


def _explain(error: text_format.ParseError, text: str, so_far: Message) -> NoReturn:
    """Raise an error that names the layer and the field. ``so_far`` is what had been parsed."""
    lines = text.split("\n")[: error.GetLine()]
    offset = len("\n".join(lines)) - len(lines[-1]) + (error.GetColumn() or len(lines[-1]))
    path = _path_at(text, offset)
    depth = next((i + 1 for i, name in enumerate(path[:-1]) if name in ("layer", "layers")), 0)
    setting = ".".join(path[depth:])
    if "has no field named" in str(error):
        problem = f"the setting {setting!r} is not supported"
    else:
        reason = str(error)[-200:].split("': ")[-1]
        problem = f"the text is cut short or malformed at {setting!r} ({reason})"
    problem = f"line {len(lines)}: {problem}."
    if not depth:
        raise ValueError(problem) from None

    # A second, lenient pass reads on, and so finds a name that comes after the mistake.
    whole = type(so_far)()
    with suppress(text_format.ParseError):
        text_format.Parse(text, whole, allow_unknown_field=True)
    for name in path[:depth]:
        so_far, whole = getattr(so_far, name), getattr(whole, name)
        if hasattr(so_far, "add"):
            so_far, whole = so_far[-1], whole[len(so_far) - 1]
    kind = whole.type if isinstance(whole.type, str) else _old_type(whole)
    layer = NetMessage().layer.add(name=whole.name, type=kind)
    with naming_layer(layer):
        if kind:  # An unknown type says more than the unknown setting that comes with it.
            _check_type(layer)
        raise ValueError(problem)


def _path_at(text: str, offset: int) -> list[str]:
    """Return the names of the messages that are open at ``offset``, and of the field there."""
    path = [""]
    for token in _TOKEN.finditer(text):
        if token.start() >= offset:
            break
        if token[1]:
            path[-1] = token[1]
        elif token[0] in "{<":
            path.append("")
        elif token[0] in "}>" and len(path) > 1:
            path.pop()
    return path

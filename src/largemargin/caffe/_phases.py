"""Picks the layers that a phase of a net has."""

from largemargin.caffe._protobuf import Message
from largemargin.caffe._schema import NetMessage

SOURCES = ("Input", "MemoryData", "Data", "ImageData")


def select_phase(net: Message, phase: str, *solver_states: Message) -> Message:
    """Return the net as ``phase`` sees it: no rules, and one source layer, which comes first."""
    state = NetMessage().state
    for settings in (net.state, *solver_states):
        state.MergeFromString(settings.SerializeToString())  # Their classes differ.
    state.phase = phase

    selected = NetMessage(name=net.name)
    if net.input:
        dims = [{"dim": net.input_dim[:4]}] if net.input_dim else []
        shapes = [{"dim": shape.dim} for shape in net.input_shape] or dims
        selected.layer.add(name="input", type="Input", top=net.input, input_param={"shape": shapes})
    for layer in sorted(net.layer, key=lambda layer: layer.type not in SOURCES):
        if layer.include and layer.exclude:
            raise ValueError(f"layer {layer.name!r} may have include or exclude rules, not both.")
        met = any(_meets(state, rule) for rule in layer.include or layer.exclude)
        if met if layer.include else not met:
            selected.layer.append(layer)
            selected.layer[-1].ClearField("include")
            selected.layer[-1].ClearField("exclude")

    if [layer.type for layer in selected.layer[:2]] == ["Input", "Input"]:
        _join_inputs(selected)
    sources = [layer.name for layer in selected.layer if layer.type in SOURCES]
    if len(sources) != 1:
        raise ValueError(
            f"the {phase} net must have one source ({', '.join(SOURCES)}), got {sources}."
        )
    return selected


def _join_inputs(net: Message) -> None:
    """Make one layer of an ``Input`` for the data and another for the labels."""
    read_first = {name for layer in net.layer for name in layer.bottom[:1]}
    data, labels = sorted(range(2), key=lambda i: read_first.isdisjoint(net.layer[i].top))
    if read_first.isdisjoint(net.layer[labels].top):
        net.layer[data].top.extend(net.layer[labels].top)
        del net.layer[labels]


def _meets(state: Message, rule: Message) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )

"""Margins, rules and lambda schedules, to and from the text of a command or a run folder."""

from dataclasses import astuple, fields
from typing import Any

from largemargin import margins, rules
from largemargin.annealing import InverseDecay, SelfPaced
from largemargin.margins import Margin

_MARGINS: dict[str, type[Margin]] = {
    "lsoftmax": margins.LSoftmax,
    "sphereface": margins.SphereFace,
    "normface": margins.NormFace,
    "cosface": margins.CosFace,
    "arcface": margins.ArcFace,
    "combined": margins.CombinedMargin,
    "adaface": margins.AdaFace,
    "magface": margins.MagFace,
    "elasticface": margins.ElasticFace,
    "sphereface2": margins.SphereFace2,
}
_RULES: dict[str, type] = {
    "inter-top-k": rules.InterTopK,
    "filter": rules.InterClassFilter,
    "mv": rules.MisclassifiedVectors,
    "curricular": rules.Curricular,
}
_SCHEDULES: dict[str, type] = {"self-paced": SelfPaced, "inverse": InverseDecay}
# Among many classes, more of a doubled angle separates unseen ones better than a little of a
# quadrupled one. With fewer they tie. docs/results.md has the folds.
_MANY_CLASSES = 1000
_LSOFTMAX_FOR_MANY = {"m": 2, "anneal": "self-paced:3,2"}


def parse_anneal(text: str) -> float | InverseDecay | SelfPaced:
    """Return the lambda schedule that a text stands for.

    Args:
        text: A number, ``self-paced[:MINIMUM[,CAP]]`` or
            ``inverse:BASE,GAMMA,POWER[,MINIMUM[,START]]``. A minimum alone has no cap.

    Example:
        >>> parse_anneal("inverse:1000,0.12,1,5")
        InverseDecay(base=1000.0, gamma=0.12, power=1.0, minimum=5.0, start=0)
    """
    name, _, arguments = text.strip().lower().partition(":")
    try:
        if name not in _SCHEDULES:
            return float(text)
        numbers = [float(number) for number in arguments.split(",") if arguments]
        if name == "self-paced" and len(numbers) == 1:
            numbers.append(float("inf"))  # As runs from before the cap record it.
        return _SCHEDULES[name](*(int(n) if n.is_integer() else n for n in numbers))
    except (TypeError, ValueError) as error:
        raise ValueError(
            "anneal must be a number, self-paced[:MINIMUM[,CAP]] or "
            f"inverse:BASE,GAMMA,POWER[,MINIMUM[,START]], got {text!r} ({error})"
        ) from error


def parse_rule(text: str) -> rules.Rule:
    name, _, arguments = text.strip().lower().partition(":")
    try:
        numbers = [float(number) for number in arguments.split(",") if arguments]
        return _RULES[name](*(int(n) if n.is_integer() else n for n in numbers))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            "rivals must be inter-top-k[:K[,PENALTY]], filter[:THRESHOLD], mv[:T] or "
            f"curricular[:MOMENTUM], got {text!r} ({error})"
        ) from error


def complete_rule(text: str) -> str:
    """Return the text with all of the rule's settings."""
    rule = parse_rule(text)
    name = next(name for name, kind in _RULES.items() if isinstance(rule, kind))
    return f"{name}:{','.join(map(repr, astuple(rule)))}"


def build_margin(name: str, options: dict[str, Any]) -> Margin:
    if name == "softmax":
        if options:
            raise ValueError(f"the margin softmax has no settings, got {', '.join(options)}")
        return margins.LSoftmax(m=1, anneal=0)
    if name not in _MARGINS:
        raise ValueError(f"margin must be one of softmax, {', '.join(_MARGINS)}, got {name!r}")
    known = [setting.name for setting in fields(_MARGINS[name])]
    if unknown := [option for option in options if option not in known]:
        raise ValueError(f"{name} has no setting {unknown[0]}. It has {', '.join(known)}.")
    if options.get("anneal") == "self-paced" and "scale" in known:
        # As by default: all of an additive margin, where `SelfPaced()` suits a multiplied angle.
        options = {**options, "anneal": margins.ArcFace().for_classes(2).anneal}
    elif "anneal" in options:
        options = {**options, "anneal": parse_anneal(str(options["anneal"]))}
    try:
        return _MARGINS[name](**options)
    except TypeError as error:
        raise ValueError(f"{name}: {error}") from error


def complete_options(name: str, options: dict[str, Any], num_classes: int) -> dict[str, Any]:
    """Return all of a margin's settings, so that a run does not depend on later defaults."""
    if name == "lsoftmax" and num_classes >= _MANY_CLASSES and not {"m", "anneal"} & set(options):
        options = _LSOFTMAX_FOR_MANY | options
    margin = build_margin(name, options).for_classes(num_classes)
    if name == "softmax":
        return {}
    options = {setting.name: getattr(margin, setting.name) for setting in fields(margin)}
    for prefix, schedule in _SCHEDULES.items():
        if isinstance(options.get("anneal"), schedule):
            options["anneal"] = f"{prefix}:{','.join(map(repr, astuple(options['anneal'])))}"
    return options

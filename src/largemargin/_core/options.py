"""The settings that heads and the functional forms share, checked once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from largemargin import _checks
from largemargin._torch import is_traced, on_gpu
from largemargin.margins import Margin, SphereFace2
from largemargin.ops.deferred.readers import is_deferred
from largemargin.ops.gpu import default_budget
from largemargin.ops.precision import product_dtype
from largemargin.ops.rivals.contract import BACKENDS, Spec
from largemargin.ops.rivals.small import MOST_WEIGHTS
from largemargin.rules import InterTopK, QuadraticRule, Rule

LEARNT_SCALES = (1.0, 100.0)
_CACHED_WEIGHTS = MOST_WEIGHTS  # The short cut for small heads defers nothing.


class Options(NamedTuple):
    """`MarginHead`'s arguments of the same names. Nothing in the margin is left open."""

    margin: Margin
    num_classes: int
    sub_centers: int = 1
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    sample_rate: float = 1.0
    sparse: bool = False
    backend: str = "auto"
    memory_budget: int | None = None
    rivals: Rule | None = None
    has_bias: bool = False
    learn_scale: bool = False


def scale_of(options: Options) -> float | None:
    return options.margin.scale  # type: ignore[return-value]


def checked_options(margin: Margin, num_classes: int, **keywords: Any) -> Options:
    if not isinstance(margin, Margin):
        raise TypeError(f"margin must be a Margin such as LSoftmax(m=4), got {margin!r}.")
    num_classes = _checks.check_integer("num_classes", num_classes, minimum=2)
    given = Options(margin.for_classes(num_classes), num_classes, **keywords)
    _checks.check_reduction(given.reduction)
    _checks.check_choice("backend", given.backend, BACKENDS)
    _check_combination(given)
    budget = given.memory_budget
    return given._replace(
        sub_centers=_checks.check_integer("sub_centers", given.sub_centers, minimum=1),
        ignore_index=_checks.check_integer("ignore_index", given.ignore_index),
        label_smoothing=_checks.check_number("label_smoothing", given.label_smoothing, 0, 1),
        sample_rate=_checks.check_number("sample_rate", given.sample_rate, 0, 1, above=True),
        memory_budget=None if budget is None else _checks.check_integer("memory_budget", budget, 1),
    )


def _check_combination(options: Options) -> None:
    margin, rule, scale = options.margin, options.rivals, scale_of(options)
    if rule is not None and not isinstance(rule, (InterTopK, QuadraticRule)):
        raise TypeError(f"rivals must be a rule such as InterTopK(), or None, got {rule!r}.")
    if rule is not None and (scale is None or not margin.normalize_weight):
        raise ValueError(f"rivals must go with a normalised margin such as ArcFace, got {margin}.")
    if isinstance(rule, InterTopK) and rule.k >= options.num_classes:
        raise ValueError(f"k must be below num_classes ({options.num_classes}), got {rule.k}.")
    if options.learn_scale and not (
        scale is not None and LEARNT_SCALES[0] < scale < LEARNT_SCALES[1]
    ):
        raise ValueError(
            f"learn_scale must start from a scale within {LEARNT_SCALES}, got {margin}."
        )
    clashes = {"bias": options.has_bias, "learn_scale": options.learn_scale}
    if isinstance(margin, SphereFace2):
        clashes.update(rivals=rule is not None, label_smoothing=bool(options.label_smoothing))
    if rule is not None or isinstance(margin, SphereFace2):
        other = "SphereFace2" if isinstance(margin, SphereFace2) else "a rule on the rivals"
        for name, is_set in clashes.items():
            if is_set:
                raise ValueError(f"{name} must be left off with {other}.")


def class_sizes(options: Options) -> dict[str, Tensor]:
    sizes = options.margin.class_sizes()
    for name, values in sizes.items():
        _checks.check_class_values(f"the margin's {name}", values, options.num_classes)
    return sizes


def spec_for(options: Options, features: Tensor, weight: Tensor) -> Spec:
    """Return the op's settings. Call it with the user's features, under the user's autocast."""
    return Spec(
        options.backend,
        scale_of(options),
        options.margin.normalize_weight,
        options.sub_centers,
        options.ignore_index,
        options.label_smoothing > 0,
        product_dtype(features, weight),
        options.memory_budget or default_budget(weight),
        torch.is_grad_enabled()
        and (features.requires_grad or weight.requires_grad or options.learn_scale),
        not is_traced() and is_deferred(weight) and _deferring_pays(weight, options),
    )


def _deferring_pays(weight: Tensor, options: Options) -> bool:
    """A gradient that a CPU's cache holds is cheaper to write than to keep account of."""
    is_cached = weight.numel() <= _CACHED_WEIGHTS and weight.itemsize >= 4 and not on_gpu(weight)
    return not (is_cached and options.backend == "auto")

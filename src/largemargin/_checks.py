"""Checks of arguments. Each error names the argument, what was expected and what arrived."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from largemargin._torch import assert_on_device, can_read

_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_integer(name: str, value: object, minimum: int | None = None) -> int:
    """Return ``value`` as a Python int, if it is an integer of at least ``minimum``."""
    if not isinstance(value, bool) and isinstance(value, (int, Integral)):
        number = int(value)
        if minimum is None or number >= minimum:
            return number
    bound = "" if minimum is None else f" of at least {minimum}"
    raise ValueError(f"{name} must be an integer{bound}, got {value!r}.")


def check_number(
    name: str,
    value: object,
    minimum: float = 0.0,
    maximum: float = math.inf,
    *,
    above: bool = False,
    hint: str = "",
) -> float:
    """Return ``value`` as a float, if it is finite and in range. ``above`` excludes the minimum."""
    if not isinstance(value, bool) and isinstance(value, (float, int, Real)):
        number = float(value)
        high_enough = number > minimum if above else number >= minimum
        if high_enough and number <= maximum and number < math.inf:
            return number
    lower = f"above {minimum:g}" if above else f"of at least {minimum:g}"
    upper = "" if maximum == math.inf else f" and at most {maximum:g}"
    raise ValueError(f"{name} must be a finite number {lower}{upper}, got {value!r}.{hint}")


def check_numbers(name: str, values: Tensor, maximum: float = math.inf, hint: str = "") -> None:
    """Check that a setting's values are finite and lie in [0, maximum], if it has values yet."""
    for bound in () if values.is_meta else torch.aminmax(values):
        check_number(name, bound.item(), 0, maximum, hint=hint)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def check_reduction(reduction: object) -> None:
    check_choice("reduction", reduction, ("mean", "sum", "none"))


def check_floating(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {_kind(value)}.")


def check_features(features: Tensor, weight: Tensor) -> None:
    check_floating("features", features)
    if features.ndim == 0 or features.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"features must have shape (..., {weight.shape[1]}), got {tuple(features.shape)}. "
            "Flatten the backbone's output, or set in_features to its width."
        )
    check_device("features", features, weight.device)


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, like the rest, got {tensor.device}.")


def check_class_values(name: str, values: Tensor, num_classes: int) -> None:
    check_floating(name, values)
    if values.shape != (num_classes,):
        raise ValueError(
            f"{name} must have shape ({num_classes},), a value for each class, "
            f"got {tuple(values.shape)}."
        )


def check_labels(name: str, labels: Tensor, shape: Sequence[int], source: str, of: Tensor) -> None:
    """Check the type, shape and device of the labels for the tensor ``of``, named ``source``."""
    if not isinstance(labels, Tensor) or labels.dtype not in _LABEL_DTYPES:
        raise TypeError(f"{name} must be a tensor of integer class indices, got {_kind(labels)}.")
    if tuple(labels.shape) != tuple(shape):
        raise ValueError(
            f"{name} must have shape {tuple(shape)} to match {source} of shape "
            f"{tuple(of.shape)}, got {tuple(labels.shape)}."
        )
    check_device(name, labels, of.device)


def check_range(name: str, values: Tensor, maximum: int, note: str = "") -> None:
    """Check that ``values`` lie in [0, maximum], without making a GPU or a compiled graph wait."""
    if values.numel() == 0:
        return
    expected = f"{name} must be in the range [0, {maximum}]{note}"
    if not can_read(values):
        assert_on_device(((values >= 0) & (values <= maximum)).all(), expected)
        return
    for value in (bound.item() for bound in torch.aminmax(values)):
        if not 0 <= value <= maximum:
            raise ValueError(f"{expected}, got {value}.")


def check_true(conditions: Tensor, message: str) -> None:
    """Check that all hold, without making a GPU or a compiled graph wait."""
    if not can_read(conditions):
        assert_on_device(conditions.all(), message)
    elif not conditions.all():
        raise ValueError(message)


def _kind(value: object) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__

"""The settings that heads and the functional forms share."""

from typing import NamedTuple

import torch
from torch import Tensor

from largemargin import _checks
from largemargin.margins import Margin
from largemargin.ops.spec import BACKENDS, Spec, default_budget, product_dtype


class Options(NamedTuple):
    """`MarginHead`'s arguments of the same names."""

    margin: Margin
    num_classes: int
    sub_centers: int = 1
    class_weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    backend: str = "auto"
    memory_budget: int | None = None

    def check(self) -> None:
        if not isinstance(self.margin, Margin):
            raise TypeError(f"margin must be a Margin such as LSoftmax(m=4), got {self.margin!r}.")
        _checks.check_integer("ignore_index", self.ignore_index)
        _checks.check_reduction(self.reduction)
        _checks.check_number("label_smoothing", self.label_smoothing, 0, 1)
        _checks.check_choice("backend", self.backend, BACKENDS)
        if self.memory_budget is not None:
            _checks.check_integer("memory_budget", self.memory_budget, minimum=1)
        if self.class_weight is not None:
            _checks.check_class_values("class_weight", self.class_weight, self.num_classes)

    def spec(self, features: Tensor, weight: Tensor) -> Spec:
        """Return the op's settings. Call it with the user's features, under the user's autocast."""
        return Spec(
            self.backend,
            self.margin.normalize_weight,
            self.sub_centers,
            product_dtype(features, weight),
            self.memory_budget or default_budget(weight.device),
            torch.is_grad_enabled() and (features.requires_grad or weight.requires_grad),
        )


class Progress(NamedTuple):
    """Where training stands, and the margin's tensors on the weight's device."""

    training: bool
    step: Tensor | None  # Finished steps.
    state: Tensor | None  # The margin's running statistics.
    class_sizes: dict[str, Tensor]


def checked_class_sizes(margin: Margin, num_classes: int) -> dict[str, Tensor]:
    sizes = margin._class_sizes()
    for name, values in sizes.items():
        _checks.check_class_values(f"the margin's {name}", values, num_classes)
    return sizes

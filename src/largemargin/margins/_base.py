"""The base class of every margin."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from largemargin._checks import check_integer, check_number, check_numbers
from largemargin.margins._target import Target


@dataclass(frozen=True, eq=False, repr=False)
class Margin(ABC):
    """An immutable rule for the label's logit. Subclass it as a frozen dataclass.

    Write `apply`, and the margin runs on every back end, with every loss option. Two attributes
    say what the other logits are. With a ``scale`` field, features are set to that length;
    without one they keep their own. Weights are set to length 1 unless the class sets
    ``normalize_weight = False``. A class that draws random numbers sets ``is_random = True``, so
    that the ranks of a sharded head draw the same ones.

    Args:
        warmup_steps: Grow the margin linearly from nothing over this many training steps.
        detach_margin: Leave the margin out of the gradient: the label's logit has the margined
            value and the plain logit's derivative.

    Example:
        >>> @dataclass(frozen=True)
        ... class Linear(Margin):
        ...     m: float = 0.3
        ...     scale: float = 32.0
        ...
        ...     def apply(self, target):
        ...         return 1 - 2 * (target.angle + target.size("m")) / math.pi
    """

    normalize_weight: ClassVar[bool] = True
    is_random: ClassVar[bool] = False
    warmup_steps: int = field(default=0, kw_only=True)
    detach_margin: bool = field(default=False, kw_only=True)

    if TYPE_CHECKING:

        @property
        def scale(self) -> float | None: ...

    else:
        # Not a field, so that each subclass chooses its place among the arguments.
        scale = None

    def __post_init__(self) -> None:
        self._set("warmup_steps", check_integer("warmup_steps", self.warmup_steps, minimum=0))
        if any(setting.name == "scale" for setting in fields(self)):
            self._set("scale", check_number("scale", self.scale, above=True))

    @abstractmethod
    def apply(self, target: Target) -> Tensor:
        """Return what stands in for ``target.cos`` in the label's logit."""

    def penalty(self, target: Target) -> Tensor | None:
        """Return a term to add to each row's loss, or None."""
        return None

    def initial_state(self) -> Tensor | None:
        """Return the first value of running statistics for the head to keep, or None."""
        return None

    def next_state(self, state: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Return the statistics after a training batch; ``counted`` is False for ignored rows."""
        return state

    def _alpha(
        self, log_odds: Tensor | None, num_classes: int, step: Tensor | None, training: bool
    ) -> Tensor | float:
        """The share of the margined logit in the label's; the rest is the plain one."""
        return 1.0

    def _is_identity(self) -> bool:
        """Whether `apply` changes nothing. Skipping it keeps the gradient at a zero feature."""
        return False

    def _needs_step(self) -> bool:
        return self.warmup_steps > 0

    def _class_sizes(self) -> dict[str, Tensor]:
        """The settings that have a value for each class."""
        return {name: value for name, value in self._settings() if isinstance(value, Tensor)}

    def _check_size(self, name: str, *, angle: bool) -> None:
        """Check a setting that is a number, or a tensor with one for each class."""
        size = getattr(self, name)
        maximum = math.pi / 2 if angle else 2.0
        hint = " Angles are radians: use math.radians." if angle else ""
        if not isinstance(size, Tensor):
            self._set(name, check_number(name, size, 0, maximum, hint=hint))
            return
        if size.ndim != 1 or len(size) < 2:
            raise ValueError(
                f"{name} must be a number or a (C,) tensor, got shape {tuple(size.shape)}."
            )
        if size.is_meta:
            raise ValueError(f"{name} is not saved in checkpoints, so make it with device='cpu'.")
        check_numbers(name, size, maximum, hint)
        self._set(name, size.detach().clone())

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _settings(self) -> list[tuple[str, object]]:
        ordered = sorted(fields(self), key=lambda setting: bool(setting.kw_only))
        return [(setting.name, getattr(self, setting.name)) for setting in ordered]

    def _key(self) -> tuple[object, ...]:
        return tuple(
            tuple(value.tolist()) if isinstance(value, Tensor) else value
            for _, value in self._settings()
        )

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        shown = (
            f"{name}=<{len(value)} classes>" if isinstance(value, Tensor) else f"{name}={value!r}"
            for name, value in self._settings()
            if name not in ("warmup_steps", "detach_margin") or value
        )
        return f"{type(self).__name__}({', '.join(shown)})"

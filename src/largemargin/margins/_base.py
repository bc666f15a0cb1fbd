"""The base class of every margin."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from torch import Tensor

from largemargin._checks import check_choice, check_integer, check_number, check_numbers
from largemargin.annealing import InverseDecay, SelfPaced
from largemargin.margins._target import Target

Scale = float | Literal["auto"]

_AUTO_ANNEAL = SelfPaced(0)
# An open scale and size start small, and grow to the published ones at the number of classes that
# those were tuned on. Up to a few thousand classes, the published ones lose to softmax.
_PUBLISHED_SCALE, _PUBLISHED_CLASSES, _STEEPNESS = 64.0, 90_000, 10
_LEAST_SCALE, _LEAST_SHARE = 5.0, 0.4


@dataclass(frozen=True, eq=False, repr=False)
class Margin(ABC):
    """An immutable rule for the label's logit. Subclass it as a frozen dataclass.

    Write `apply`, and the margin runs on every back end, with every loss option. Two attributes
    say what the other logits are. With a ``scale`` field, features are set to that length;
    without one they keep their own. Weights are set to length 1 unless the class sets
    ``normalize_weight = False``. A class that draws random numbers sets ``is_random = True``, so
    that the ranks of a sharded head draw the same ones.

    With ``scale="auto"`` the head chooses the scale, and any size left at None, from its number
    of classes (see `for_classes`), and the margin is self-paced unless it is given ``anneal``
    or a warm-up. A number as ``scale`` gives the paper's formula and sizes exactly.

    Args:
        warmup_steps: Grow the margin from nothing over this many training steps.
        warmup_delay: The training steps before it starts to grow.
        warmup_shape: ``"linear"``, or ``"exp"`` for ``1 - 0.001^u`` at a share ``u`` of the way,
            which rises fastest at first.
        warmup_start: The share of the margin to start from, in place of nothing.
        detach_margin: Leave the margin out of the gradient: the label's logit has the margined
            value and the plain logit's derivative.
        anneal: Lambda, the weight of the plain logit in the label's: `SelfPaced`, `InverseDecay`
            or a constant, of which 0 is the whole margin. In eval mode the first two drop the
            margin, and a constant keeps it.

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
    warmup_delay: int = field(default=0, kw_only=True)
    warmup_shape: str = field(default="linear", kw_only=True)
    warmup_start: float = field(default=0.0, kw_only=True)
    detach_margin: bool = field(default=False, kw_only=True)
    anneal: float | InverseDecay | SelfPaced | None = field(default=None, kw_only=True)

    if TYPE_CHECKING:

        @property
        def scale(self) -> Scale | None: ...

    else:
        # Not a field, so that each subclass chooses its place among the arguments.
        scale = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # `dataclass` leaves alone what a class defines itself, and its own cannot compare tensors.
        for name in ("__eq__", "__hash__", "__repr__"):
            if name not in vars(cls):
                setattr(cls, name, getattr(cls, name))

    def __post_init__(self) -> None:
        self.class_sizes()
        for name in ("warmup_steps", "warmup_delay"):
            self.settle(name, check_integer(name, getattr(self, name), minimum=0))
        check_choice("warmup_shape", self.warmup_shape, ("linear", "exp"))
        self.settle("warmup_start", check_number("warmup_start", self.warmup_start, 0, 1))
        if self.scale != "auto" and any(setting.name == "scale" for setting in fields(self)):
            hint = ' Or leave it at "auto".'
            self.settle("scale", check_number("scale", self.scale, above=True, hint=hint))
        if self.anneal is None:
            self.settle("anneal", None if self.scale == "auto" else 0.0)
        elif not isinstance(self.anneal, (InverseDecay, SelfPaced)):
            hint = " It is a constant lambda, or else an InverseDecay or a SelfPaced."
            self.settle("anneal", check_number("anneal", self.anneal, hint=hint))

    @abstractmethod
    def apply(self, target: Target) -> Tensor:
        """Return what stands in for ``target.cos`` in the label's logit."""

    def strength(self, target: Target, margined: Tensor) -> Tensor | float:
        """Return the share of the ``margined`` logit in the label's; the rest is the plain one.

        This is ``alpha = 1 / (1 + lambda)``, as ``anneal`` gives it.
        """
        anneal = self.anneal
        if not isinstance(anneal, (InverseDecay, SelfPaced)):
            return 1 / (1 + (anneal or 0))
        if target.log_odds is None:
            return 0.0
        if isinstance(anneal, SelfPaced):
            fall = target.plain.detach() - margined.detach()
            return anneal.alpha(target.log_odds, target.num_classes, fall)
        assert target.step is not None
        return 1 / (1 + anneal(target.step))

    def penalty(self, target: Target) -> Tensor | None:
        """Return a term to add to each row's loss, or None."""
        return None

    def initial_state(self) -> Tensor | None:
        """Return the first value of running statistics for the head to keep, or None."""
        return None

    def next_state(self, state: Tensor, feature_norm: Tensor, counted: Tensor) -> Tensor:
        """Return the statistics after a training batch; ``counted`` is False for ignored rows."""
        return state

    def for_classes(self, num_classes: int) -> Self:
        """Return the margin that a head of this size uses: with a number for all that is open."""
        if self.scale != "auto":
            return self
        numbers: dict[str, Any] = {"scale": open_scale(num_classes, _PUBLISHED_SCALE)}
        published = replace(self, **numbers)
        share = _LEAST_SHARE + (1 - _LEAST_SHARE) * _growth(num_classes)
        for name, value in published._settings():
            if value is not None and getattr(self, name) is None:
                numbers[name] = round(value * share, 3)
        if self.anneal is None and not self.has_warm_up:
            numbers["anneal"] = _AUTO_ANNEAL
        return replace(self, **numbers)

    @property
    def is_identity(self) -> bool:
        """Whether `apply` changes nothing. The head then skips it."""
        return False

    @property
    def has_warm_up(self) -> bool:
        """Whether the margin's size depends on the step."""
        return self.warmup_steps > 0 or self.warmup_delay > 0

    @property
    def needs_step(self) -> bool:
        """Whether the margin follows a schedule, so that the head must count steps for it."""
        return self.has_warm_up or isinstance(self.anneal, InverseDecay)

    def class_sizes(self) -> dict[str, Tensor]:
        """Return the settings that have a value for each class, which `Target.size` looks up."""
        sizes = {name: value for name, value in self._settings() if isinstance(value, Tensor)}
        for name, value in sizes.items():
            if value.requires_grad:
                raise TypeError(
                    f"{name} must be a constant, got a tensor that requires a gradient. A margin "
                    "is not learnt, since the loss would shrink it to nothing."
                )
        return sizes

    def check_size(self, name: str, *, angle: bool, published: float = 0.0) -> None:
        """Check and settle a setting that is a number, or a tensor with one for each class.

        Args:
            name: The field.
            angle: Whether it is in radians, up to pi / 2, or taken from a cosine, up to 2.
            published: What None stands for when the scale is a number. When it is ``"auto"``, None
                stands for a share of this.
        """
        size = getattr(self, name)
        maximum = math.pi / 2 if angle else 2.0
        hint = " Angles are radians: use math.radians." if angle else ""
        if size is None:
            size = None if self.scale == "auto" else published
        elif not isinstance(size, Tensor):
            size = check_number(name, size, 0, maximum, hint=hint)
        elif size.ndim != 1 or len(size) < 2:
            raise ValueError(
                f"{name} must be a number or a (C,) tensor, got shape {tuple(size.shape)}."
            )
        elif size.is_meta:
            raise ValueError(f"{name} is not saved in checkpoints, so make it with device='cpu'.")
        else:
            check_numbers(name, size, maximum, hint)
            size = size.clone()
        self.settle(name, size)

    def settle(self, name: str, value: object) -> None:
        """Give a field its checked value, from ``__post_init__`` only."""
        object.__setattr__(self, name, value)

    def _settings(self) -> list[tuple[str, Any]]:
        ordered = sorted(fields(self), key=lambda setting: bool(setting.kw_only))
        return [(setting.name, getattr(self, setting.name)) for setting in ordered]

    def _key(self) -> tuple[object, ...]:
        return tuple(
            tuple(value.flatten().tolist()) if isinstance(value, Tensor) else value
            for _, value in self._settings()
        )

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        unsaid = {field.name: field.default or 0 for field in fields(self) if field.kw_only}
        shown = (
            f"{name}=<{value.numel()} classes>"
            if isinstance(value, Tensor)
            else f"{name}={value!r}"
            for name, value in self._settings()
            if isinstance(value, Tensor) or name not in unsaid or (value or 0) != unsaid[name]
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def open_scale(num_classes: int, published: float) -> float:
    """Return the number that ``scale="auto"`` stands for."""
    log = math.log(num_classes)
    least = max(min(3 * log, 5 * math.sqrt(log)), _LEAST_SCALE)
    return round(least + (published - least) * _growth(num_classes), 1)


def _growth(num_classes: int) -> float:
    return min(math.log(num_classes) / math.log(_PUBLISHED_CLASSES), 1) ** _STEEPNESS

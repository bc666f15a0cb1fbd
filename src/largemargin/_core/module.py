"""What the plain and the sharded head share: settings, parameters, buffers and statistics."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from largemargin import _torch
from largemargin._checks import check_class_values, check_integer, check_numbers, check_true
from largemargin._core import state
from largemargin._core.options import LEARNT_SCALES, Options, checked_options, class_sizes, scale_of
from largemargin._core.rows import State
from largemargin._core.score import Learnt
from largemargin._core.tail import Outcome
from largemargin._core.whole_state import WholeState, accepts_init
from largemargin.annealing import InverseDecay
from largemargin.margins import LSoftmax, Margin, SphereFace2
from largemargin.rules import Curricular, Rule
from largemargin.stats import Record, Stats, summarize

DEFAULT_MARGIN = LSoftmax()
_KEYWORD_DEFAULTS = {"class_weight": None, "class_offset": None, **Options._field_defaults}
_OPTIONS = set(Options._fields)
_RUNNING = ("margin_state", "rivals_state")
_STARTED = ("weight", "bias", "scale_logit", "margin_bias", "step", "_compiled_stats", *_RUNNING)


class Seen(NamedTuple):
    """All of a head but its parameters, as one call sees it."""

    options: Options
    state: State
    stamp: object


class HeadBase(WholeState):
    _GIVEN = ("class_weight", "class_offset")

    bias: nn.Parameter | None
    scale_logit: nn.Parameter | None
    margin_bias: nn.Parameter | None
    margin_state: Tensor | None
    rivals_state: Tensor | None
    class_weight: Tensor | None
    class_offset: Tensor | None
    margin: Margin
    rivals: Rule | None
    num_classes: int
    sub_centers: int
    ignore_index: int
    reduction: str
    label_smoothing: float
    sample_rate: float
    sparse: bool
    backend: str
    memory_budget: int | None
    _options: Options
    _compiled_stats: Tensor

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        margin: Margin = DEFAULT_MARGIN,
        *,
        rivals: Rule | None = None,
        bias: bool = False,
        learn_scale: bool = False,
        sub_centers: int = 1,
        class_weight: Tensor | None = None,
        class_offset: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        sample_rate: float = 1.0,
        sparse: bool = False,
        backend: str = "auto",
        memory_budget: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = check_integer("in_features", in_features, minimum=1)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype}.")
        options = checked_options(
            margin,
            num_classes,
            rivals=rivals,
            has_bias=bool(bias),
            learn_scale=bool(learn_scale),
            sub_centers=sub_centers,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            sample_rate=sample_rate,
            sparse=sparse,
            backend=backend,
            memory_budget=memory_budget,
        )
        self._take(options, margin)
        own = self._count_own_classes()
        for name, shape in {
            "weight": (own * self.sub_centers, self.in_features),
            "bias": (own,) if bias else None,
            "scale_logit": (1,) if learn_scale else None,
            "margin_bias": (1,) if isinstance(margin, SphereFace2) else None,
        }.items():
            empty = None if shape is None else torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, None if empty is None else nn.Parameter(empty))
        self.register_buffer("step", torch.zeros((), dtype=torch.int64, device=device))
        for name, values in (("class_weight", class_weight), ("class_offset", class_offset)):
            self.register_buffer(name, None)
            setattr(self, name, None if values is None else self._copy_of(name, values))
        # An eager step leaves a record, which costs nothing. A graph may only write to a buffer.
        self._record: tuple[Record | None, int] = (None, 0)
        summary = torch.empty(len(Stats._fields), dtype=torch.float32, device=device)
        self.register_buffer("_compiled_stats", summary, persistent=False)
        for name in _RUNNING:
            self.register_buffer(name, self._first_running(name))
        self._settle_tensors()
        self.reset_parameters()

    @property
    def scale(self) -> float | None:
        """The length that features are set to, or None if they keep their own."""
        learnt = self._learnt_scale(self.scale_logit)
        return scale_of(self._options) if learnt is None else learnt.item()

    @property
    def stats(self) -> Stats:
        """The last training batch's `Stats`. They are worked out when read; a GPU then syncs."""
        return Stats(*self.stats_tensor().tolist())

    def stats_tensor(self) -> Tensor:
        """Return the fields of `stats` as one tensor on the head's device, without a sync."""
        self._materialize()
        record, version = self._record
        eager = summarize(record, self.step.device).to(self.step.device)
        if version == _torch.version_of(self._compiled_stats):
            return eager
        return torch.where(self._compiled_stats.isnan().all(), eager, self._compiled_stats)

    def reset_parameters(self) -> None:
        """Draw He ("msra") weights, ``N(0, 2 / in_features)``, and restart all else that learns."""
        for name, tensor in self._own_tensors().items():
            if name in _STARTED and accepts_init(tensor):
                self._fill(name, tensor)

    def extra_repr(self) -> str:
        defaults = {**_KEYWORD_DEFAULTS, "bias": False}
        changed = (
            f", {name}={'...' if isinstance(value, Tensor) else repr(value)}"
            for name, value in self._keywords().items()
            if isinstance(value, Tensor) or value != defaults[name]
        )
        shape = f"in_features={self.in_features}, num_classes={self.num_classes}"
        return f"{shape}, margin={self.margin}{''.join(changed)}"

    # Settings.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS:
            self._change(**{name: value})
            return
        if name == "bias" and (value is None) == self._options.has_bias:
            self._take(self._changed_options(has_bias=value is not None), self.margin)
        elif name in self._GIVEN and value is not None:
            self._check_given(name, value)
        elif name == "_compiled_stats":
            value.fill_(torch.nan)  # Loaders hand over empty memory for what is not saved.
        elif name in _RUNNING and value is not None and value.itemsize < 4:
            value.data = value.data.float()
        super().__setattr__(name, value)

    def _changed_options(self, **changes: Any) -> Options:
        return checked_options(**{**self._options._asdict(), "margin": self.margin, **changes})

    def _change(self, **changes: Any) -> None:
        old_margin, old_rule, margin = self.margin, self.rivals, changes.get("margin", self.margin)
        options = self._changed_options(**changes)
        is_binary = isinstance(margin, SphereFace2)
        if changes.keys() & {"has_bias", "learn_scale"} or (is_binary and self.margin_bias is None):
            raise ValueError(
                f"{next(iter(changes))} must be given when the head is built, since it needs a "
                "parameter that the optimiser must hold."
            )
        self._take(options, margin)
        if not is_binary:
            self.margin_bias = None
        if type(margin) is not type(old_margin):
            self.margin_state = self._first_running("margin_state")
        if type(self.rivals) is not type(old_rule):
            self.rivals_state = self._first_running("rivals_state")
        same_decay = isinstance(margin.anneal, InverseDecay) and margin.anneal == old_margin.anneal
        if margin.needs_step and (margin.has_warm_up or not same_decay) and margin != old_margin:
            self.step.zero_()
        self._settle_tensors()

    def _take(self, options: Options, margin: Margin) -> None:
        # The sizes are not buffers: no checkpoint holds them.
        vars(self).update(_class_sizes=class_sizes(options), _options=options)
        vars(self).update(options._asdict(), margin=margin)

    def _check_given(self, name: str, values: Tensor) -> None:
        check_class_values(name, values, self.num_classes)
        old = self._buffers[name]
        if values.is_meta or (old is not None and old.is_meta):
            return  # A loader may be handing over a stand-in.
        if name == "class_weight":
            check_numbers(name, values)
        else:
            message = "class_offset must be finite. Give an empty class a small count."
            check_true(values.isfinite().cpu(), message)

    def _keywords(self) -> dict[str, Any]:
        """The keyword arguments that build a head with the same settings."""
        return {name.removeprefix("has_"): getattr(self, name) for name in _KEYWORD_DEFAULTS}

    @torch.no_grad()
    def _adopt(self, source: "HeadBase") -> None:
        """Take over all of another head's that is neither a setting nor kept by class."""
        theirs = source._own_tensors()
        for name, tensor in self._own_tensors().items():
            if name in theirs and name in ("step", "scale_logit", "margin_bias", *_RUNNING):
                tensor.copy_(source._whole(theirs[name]))
            if name in theirs and name in self._parameters:
                tensor.requires_grad_(theirs[name].requires_grad)
        self.train(source.training)

    # One call.

    def _whole(self, parameter: Tensor) -> Tensor:
        """The parameter as a call is to use it."""
        return parameter

    def _learnt(self) -> Learnt:
        weight, own = self.weight, self._count_own_classes()
        if weight.shape != (own * self.sub_centers, self.in_features):
            raise ValueError(
                f"weight must have shape {(own * self.sub_centers, self.in_features)} for "
                f"num_classes={self.num_classes}, sub_centers={self.sub_centers} and "
                f"in_features={self.in_features}, got {tuple(weight.shape)}."
            )
        options = self._options
        bias = self.bias if options.has_bias else None
        if bias is not None and bias.shape != (own,):
            raise ValueError(f"bias must have shape ({own},), got {tuple(bias.shape)}.")
        shift = self.margin_bias if isinstance(options.margin, SphereFace2) else None
        return Learnt(
            self._whole(weight),
            None if bias is None else self._whole(bias),
            self._learnt_scale(self.scale_logit) if options.learn_scale else None,
            None if shift is None else self._whole(shift),
        )

    def _learnt_scale(self, logit: Tensor | None) -> Tensor | None:
        # Unbounded, it would grow for ever once rows are right, and fall to 0 while they are wrong.
        if logit is None:
            return None
        logit = self._whole(logit).to(torch.promote_types(logit.dtype, torch.float32))
        return LEARNT_SCALES[0] + (LEARNT_SCALES[1] - LEARNT_SCALES[0]) * logit.sigmoid()

    def _see(self) -> Seen:
        if self._is_unsettled:
            self._check_settled()
        buffers: dict[str, Any] = self._buffers
        moving = [buffers["step"], buffers["margin_state"], buffers["rivals_state"]]
        is_running, stamp = moving[1] is not None or moving[2] is not None, None
        counts = self.training and (is_running or self.margin.needs_step)
        if counts and _torch.is_exported():
            raise RuntimeError(
                f"A traced or exported head cannot count the training steps that {self.margin} "
                "needs. Call head.eval() first, or use torch.compile."
            )
        sizes = {name: values.to(moving[0].device) for name, values in self._class_sizes.items()}
        if torch.compiler.is_compiling() and (counts or is_running) and not _torch.is_exported():
            moving = state.snapshot(moving)
        elif counts and moving[1] is not None and not _torch.is_traced():
            stamp = state.stamp(moving[0], moving[1])
        step, margin_state, rivals_state = moving
        weights, offsets = buffers["class_weight"], buffers["class_offset"]
        counted = step if counts else None
        now = State(self.training, counted, margin_state, weights, sizes, offsets, rivals_state)
        seen = Seen(self._options, now, stamp)
        return seen if _torch.is_traced() else state.recall(step, seen, _frozen)

    def _finish(self, outcome: Outcome, seen: Seen) -> Tensor:
        """Keep a training batch's statistics, and have its backward pass count as a step."""
        if outcome.record is None or _torch.is_exported():
            return outcome.value
        if torch.compiler.is_compiling():
            self._compiled_stats.copy_(summarize(outcome.record, self.step.device))
        elif _torch.backward_pass() is None:
            summary: Any = self._buffers["_compiled_stats"]
            vars(self)["_record"] = (outcome.record, _torch.version_of(summary))
        if seen.state.step is None:
            return outcome.value
        margin = seen.options.margin
        running = (
            self.margin_state if type(margin) is type(self.margin) else None,
            self.rivals_state,
        )
        return state.count_in_backward(outcome, margin, self.step, *running, seen.stamp)

    # What the tensors start as.

    def _count_own_classes(self) -> int:
        return self.num_classes

    def _rng(self, device: torch.device) -> torch.Generator | None:
        return None

    def _copy_of(self, name: str, values: Tensor) -> Tensor:
        check_class_values(name, values, self.num_classes)
        copy = values.detach().clone()
        return copy if self.step.is_meta or copy.is_meta else copy.to(self.step.device)

    def _first_running(self, name: str, device: torch.device | None = None) -> Tensor | None:
        with torch.device("cpu"):
            first = self.margin.initial_state() if name == "margin_state" else None
            if name == "rivals_state" and isinstance(self.rivals, Curricular):
                first = torch.zeros(())
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        return None if first is None else first.to(device or self.step.device, dtype, copy=True)

    def _start(self, name: str, tensor: Tensor) -> None:
        margin: Any = self._options.margin
        if name == "weight":
            tensor.normal_(std=math.sqrt(2 / self.in_features), generator=self._rng(tensor.device))
        elif name == "scale_logit":
            odds = (margin.scale - LEARNT_SCALES[0]) / (LEARNT_SCALES[1] - margin.scale)
            tensor.fill_(math.log(odds))
        elif name == "margin_bias":
            tensor.fill_(margin.first_bias(self.num_classes, self.in_features))
        elif name in _RUNNING:
            tensor.copy_(self._first_running(name, tensor.device))  # type: ignore[arg-type]
        elif name == "_compiled_stats":
            self._record = (None, _torch.version_of(tensor.fill_(torch.nan)))
        elif name in _STARTED:
            tensor.zero_()

    def _settle_tensors(self) -> None:
        # A new tensor counts its versions afresh.
        self._record = (self._record[0], _torch.version_of(self._compiled_stats.fill_(torch.nan)))
        super()._settle_tensors()
        if not self.step.is_meta:
            sizes = self.margin.class_sizes()
            self._class_sizes = {name: size.to(self.step.device) for name, size in sizes.items()}


def _frozen(seen: Seen) -> Seen:
    return seen._replace(state=seen.state.frozen())

"""What the plain and the sharded head share: settings, buffers, and keeping them whole."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from largemargin import _torch
from largemargin._checks import check_class_values, check_integer, check_numbers
from largemargin._core import placeholders, state
from largemargin._core.options import Options, checked_options, class_sizes, scale_of
from largemargin._core.tail import Outcome, State
from largemargin.annealing import InverseDecay
from largemargin.margins import LSoftmax, Margin
from largemargin.stats import Record, Stats, summarize

DEFAULT_MARGIN = LSoftmax()
_KEYWORD_DEFAULTS = {"class_weight": None, **Options._field_defaults}
_OPTIONS = set(Options._fields)
_PROGRESS = ("step", "margin_state")


class Seen(NamedTuple):
    """All of a head but its weight, as one call sees it."""

    options: Options
    state: State
    stamp: object


class HeadBase(nn.Module):
    weight: nn.Parameter
    step: Tensor
    margin_state: Tensor | None
    class_weight: Tensor | None
    margin: Margin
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
        sub_centers: int = 1,
        class_weight: Tensor | None = None,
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
        shape = (self._count_own_classes() * self.sub_centers, self.in_features)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_buffer("step", torch.zeros((), dtype=torch.int64, device=device))
        self.register_buffer("class_weight", None)
        self.class_weight = None if class_weight is None else self._copy_of(class_weight)
        # An eager step leaves a record, which costs nothing. A graph may only write to a buffer.
        self._record: tuple[Record | None, int] = (None, 0)
        summary = torch.empty(len(Stats._fields), dtype=torch.float32, device=device)
        self.register_buffer("_compiled_stats", summary, persistent=False)
        self.register_buffer("margin_state", self._initial_state())
        self._settle_tensors()
        self.reset_parameters()

    @property
    def scale(self) -> float | None:
        """The length that features are set to, or None if they keep their own."""
        return scale_of(self._options)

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
        """Draw He ("msra") weights, ``N(0, 2 / in_features)``, and restart the margin."""
        for name, tensor in self._own_tensors().items():
            if name in ("weight", *_PROGRESS) and placeholders.accepts_init(tensor):
                self._fill(name, tensor)
        self._compiled_stats = torch.empty_like(self._compiled_stats)
        self._record = (None, _torch.version_of(self._compiled_stats))

    def extra_repr(self) -> str:
        changed = (
            f", {name}={'...' if isinstance(value, Tensor) else repr(value)}"
            for name, value in self._keywords().items()
            if isinstance(value, Tensor) or value != _KEYWORD_DEFAULTS[name]
        )
        shape = f"in_features={self.in_features}, num_classes={self.num_classes}"
        return f"{shape}, margin={self.margin}{''.join(changed)}"

    # Settings.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS:
            before = self.margin
            settings = {**self._options._asdict(), "margin": before, name: value}
            self._take(checked_options(**settings), settings["margin"])
            if name == "margin":
                self._follow_margin(before)
            self._settle_tensors()
            return
        if name == "class_weight" and value is not None:
            check_class_values(name, value, self.num_classes)
            if self.class_weight is None or not self.class_weight.is_meta:
                check_numbers(name, value)
        elif name == "_compiled_stats":
            value.fill_(torch.nan)  # Loaders hand over empty memory for what is not saved.
        elif name == "margin_state" and value is not None and value.itemsize < 4:
            value.data = value.data.float()
        super().__setattr__(name, value)

    def _take(self, options: Options, margin: Margin) -> None:
        sizes = class_sizes(options)
        vars(self).update(options._asdict(), margin=margin)
        # Not buffers: no checkpoint holds them.
        vars(self).update(_options=options, _class_sizes=sizes)

    def _follow_margin(self, before: Margin) -> None:
        margin = self.margin
        if type(margin) is not type(before):
            self.register_buffer("margin_state", self._initial_state())
        same_decay = isinstance(margin.anneal, InverseDecay) and margin.anneal == before.anneal
        if margin.needs_step and (margin.warmup_steps or not same_decay) and margin != before:
            self.step.zero_()

    def _keywords(self) -> dict[str, Any]:
        """The keyword arguments that build a head with the same settings."""
        return {name: getattr(self, name) for name in _KEYWORD_DEFAULTS}

    def _adopt(self, source: "HeadBase") -> None:
        """Take over everything of another head's that is neither a setting nor its weight."""
        self.step.copy_(source.step)
        if source.margin_state is not None:
            self.margin_state = source.margin_state.to(self.step.device, copy=True)
        self.weight.requires_grad_(source.weight.requires_grad)
        self.train(source.training)

    # One call.

    def _checked_weight(self) -> Tensor:
        weight, shape = (
            self.weight,
            (self._count_own_classes() * self.sub_centers, self.in_features),
        )
        if weight.shape != shape:
            raise ValueError(
                f"weight must have shape {shape} for num_classes={self.num_classes}, "
                f"sub_centers={self.sub_centers} and in_features={self.in_features}, "
                f"got {tuple(weight.shape)}."
            )
        return weight

    def _see(self) -> Seen:
        if self._is_unsettled:
            self._materialize()
            self._check_class_weight_is_known()
        buffers: dict[str, Any] = self._buffers
        step, margin_state, stamp = buffers["step"], buffers["margin_state"], None
        counts = self.training and (margin_state is not None or self.margin.needs_step)
        if counts and _torch.is_exported():
            raise RuntimeError(
                f"A traced or exported head cannot count the training steps that {self.margin} "
                "needs. Call head.eval() first, or use torch.compile."
            )
        sizes, device = self._class_sizes, step.device
        sizes = {name: values.to(device) for name, values in sizes.items()}
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and (counts or margin_state is not None) and not _torch.is_exported():
            step, *others = state.snapshot(step, margin_state)
            margin_state = others[0] if others else None
        elif counts and margin_state is not None and not _torch.is_traced():
            stamp = state.stamp(step, margin_state)
        now = State(
            self.training, step if counts else None, margin_state, buffers["class_weight"], sizes
        )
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
        margin_state = self.margin_state if type(margin) is type(self.margin) else None
        return state.count_in_backward(outcome, margin, self.step, margin_state, seen.stamp)

    # Tensors, however the module was made.

    def _count_own_classes(self) -> int:
        return self.num_classes

    def _rng(self, device: torch.device) -> torch.Generator | None:
        return None

    def _own_tensors(self) -> dict[str, Tensor]:
        tensors = {**self._parameters, **self._buffers}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _copy_of(self, class_weight: Tensor) -> Tensor:
        check_class_values("class_weight", class_weight, self.num_classes)
        copy = class_weight.detach().clone()
        return copy if self.step.is_meta or copy.is_meta else copy.to(self.step.device)

    def _initial_state(self) -> Tensor | None:
        with torch.device("cpu"):
            first = self.margin.initial_state()
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        return None if first is None else first.to(self.step.device, dtype, copy=True)

    @torch.no_grad()
    def _fill(self, name: str, tensor: Tensor) -> None:
        """Give ``tensor`` the value that the head's tensor ``name`` starts with."""
        if tensor.is_meta:
            return
        if name == "weight":
            tensor.normal_(std=math.sqrt(2 / self.in_features), generator=self._rng(tensor.device))
        elif name == "step":
            tensor.zero_()
        elif name == "margin_state":
            with torch.device("cpu"):
                tensor.copy_(self.margin.initial_state())  # type: ignore[arg-type]
        elif name == "class_weight" and self._given_class_weight is not None:
            tensor.copy_(self._given_class_weight)
        else:
            tensor.fill_(torch.nan)

    def _settle_tensors(self) -> None:
        """Put the margin's sizes beside the buffers, and mark what has no memory yet."""
        vars(self).setdefault("_given_class_weight", None)
        vars(self).setdefault("_is_unsettled", False)
        if self.step.is_meta and self.class_weight is not None and not self.class_weight.is_meta:
            self._given_class_weight: Tensor | None = self.class_weight
            self._buffers["class_weight"] = self.class_weight.to("meta")
        if not self.step.is_meta:
            sizes = self.margin.class_sizes()
            self._class_sizes = {name: size.to(self.step.device) for name, size in sizes.items()}
        for tensor in self._own_tensors().values():
            self._is_unsettled: bool = self._is_unsettled or tensor.is_meta
            placeholders.mark(tensor)
        state.LIVE_HEADS.add(self)

    def _materialize(self) -> None:
        """Once the weight is real, give first values to the buffers that nothing has loaded."""
        if not self._is_unsettled or self.weight.is_meta:
            return
        for name, buffer in self._buffers.items():
            if buffer is not None and buffer.is_meta:
                real = torch.empty(buffer.shape, dtype=buffer.dtype, device=self.weight.device)
                self._fill(name, real)
                self._buffers[name] = real
        self._settle_tensors()
        # Class weights that were made on the meta device are known only if something loads them.
        self._is_unsettled = self.class_weight is not None and self._given_class_weight is None

    def _check_class_weight_is_known(self) -> None:
        if not self._is_unsettled or self.weight.is_meta or _torch.is_traced():
            return
        if self.class_weight is not None and self.class_weight.isnan().any():
            raise ValueError(
                "class_weight is uninitialised: it was made on the meta device, and nothing has "
                "loaded it. Make it with device='cpu', or assign head.class_weight."
            )
        self._is_unsettled = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HeadBase":
        before = self._own_tensors()
        if self.class_weight is not None and not self.class_weight.is_meta:
            self._given_class_weight = self.class_weight
        for tensor in before.values():
            placeholders.unmark(tensor)
        super()._apply(fn, recurse)
        is_empty = placeholders.discards_values(fn)
        for name, tensor in self._own_tensors().items():
            # `.half()` is meant for the weight: a running mean would stall.
            if name in self._buffers and tensor.dtype != before[name].dtype and tensor.itemsize < 4:
                kept = before[name]
                kept = torch.empty_like(kept, device=tensor.device) if is_empty else kept
                tensor = self._buffers[name] = kept.to(tensor.device)
            if is_empty:
                self._fill(name, tensor)
        self._compiled_stats = torch.empty_like(self._compiled_stats)
        self._record = (None, 0) if is_empty else self._record
        self._settle_tensors()
        self._materialize()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._materialize()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._materialize()
        missing, buffers = arguments[2], {f"{prefix}{name}" for name in self._buffers}
        if f"{prefix}weight" in state_dict and buffers.isdisjoint(state_dict):
            missing[:] = [key for key in missing if key not in buffers]  # As from `nn.Linear`.

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._settle_tensors()


def _frozen(seen: Seen) -> Seen:
    return seen._replace(state=seen.state.frozen())

"""What the plain and the sharded head share: settings, buffers and the step count."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from largemargin._checks import check_integer, check_number, check_numbers
from largemargin._forward import Sampling
from largemargin._loss import Outcome
from largemargin._options import Options, Progress, checked_class_sizes
from largemargin._step import snapshot, write_after_backward
from largemargin.margins import LSoftmax, Margin
from largemargin.stats import Record, Stats, summarize

DEFAULT_MARGIN = LSoftmax()
_KEYWORD_DEFAULTS = {**Options._field_defaults, "sample_rate": 1.0, "sparse": False}


class HeadBase(nn.Module):
    weight: nn.Parameter
    step: Tensor
    margin_state: Tensor | None
    class_weight: Tensor | None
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
        self.num_classes = check_integer("num_classes", num_classes, minimum=2)
        self.sub_centers = check_integer("sub_centers", sub_centers, minimum=1)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.sample_rate = check_number("sample_rate", sample_rate, 0, 1, above=True)
        self.sparse = sparse
        self.backend = backend
        self.memory_budget = memory_budget
        self._options_with(margin, class_weight)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype}.")

        shape = (self._count_own_classes() * self.sub_centers, self.in_features)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_buffer("step", torch.zeros((), dtype=torch.int64, device=device))
        if class_weight is not None:
            check_numbers("class_weight", class_weight)
            class_weight = self._beside_weight(class_weight.detach().clone())
        self.register_buffer("class_weight", class_weight)
        # An eager step leaves a record, which costs nothing. A graph may only write to a buffer.
        self._record: tuple[Record | None, int] = (None, 0)
        summary = torch.empty(len(Stats._fields), dtype=torch.float32, device=device)
        self.register_buffer("_compiled_stats", summary, persistent=False)
        self.margin = margin
        self.reset_parameters()

    @property
    def margin(self) -> Margin:
        """The margin. Assigning one of the same kind keeps the running statistics."""
        return self._margin

    @margin.setter
    def margin(self, margin: Margin) -> None:
        self._options_with(margin, self.class_weight)
        self._place_class_sizes(margin)
        if type(margin) is not type(self.__dict__.get("_margin")):
            self.register_buffer("margin_state", self._initial_state(margin))
        self._margin: Margin = margin

    @property
    def stats(self) -> Stats:
        """The last training batch's `Stats`. They are worked out when read; a GPU then syncs."""
        return Stats(*self.stats_tensor().tolist())

    def stats_tensor(self) -> Tensor:
        """Return the fields of `stats` as one tensor on the head's device, without a sync."""
        record, version = self._record
        eager = summarize(record, self.step.device).to(self.step.device)
        if version == self._compiled_stats_version():
            return eager
        return torch.where(self._compiled_stats.isnan().all(), eager, self._compiled_stats)

    def reset_parameters(self) -> None:
        """Draw He ("msra") weights, ``N(0, 2 / in_features)``, and restart the margin."""
        nn.init.normal_(self.weight, std=math.sqrt(2 / self.in_features), generator=self._rng())
        self.step.zero_()
        self._compiled_stats = torch.full_like(self._compiled_stats, torch.nan)
        self._record = (None, self._compiled_stats_version())
        self.margin_state = self._initial_state(self.margin)

    def extra_repr(self) -> str:
        changed = (
            f", {name}={'...' if isinstance(value, Tensor) else repr(value)}"
            for name, value in self._keywords().items()
            if isinstance(value, Tensor) or value != _KEYWORD_DEFAULTS[name]
        )
        shape = f"in_features={self.in_features}, num_classes={self.num_classes}"
        return f"{shape}, margin={self.margin}{''.join(changed)}"

    def _beside_weight(self, values: Tensor) -> Tensor:
        return values if self.weight.is_meta else values.to(self.weight.device)

    def _place_class_sizes(self, margin: Margin) -> None:
        # Not buffers: no checkpoint holds them, and loaders leave such buffers uninitialised.
        sizes = checked_class_sizes(margin, self.num_classes)
        self._class_sizes = {name: self._beside_weight(values) for name, values in sizes.items()}

    def _count_own_classes(self) -> int:
        return self.num_classes

    def _rng(self) -> torch.Generator | None:
        return None

    def _initial_state(self, margin: Margin) -> Tensor | None:
        state = margin.initial_state()
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        return None if state is None else state.to(self.weight.device, dtype)

    def _keywords(self) -> dict[str, Any]:
        """The keyword arguments that build a head with the same settings."""
        return {name: getattr(self, name) for name in _KEYWORD_DEFAULTS}

    def _adopt(self, source: "HeadBase") -> None:
        """Take over everything of another head's that is neither a setting nor its weight."""
        self.step.copy_(source.step)
        if source.margin_state is not None:
            self.margin_state = source.margin_state.clone()
        self.weight.requires_grad_(source.weight.requires_grad)
        self.train(source.training)

    def _options_with(self, margin: Margin, class_weight: Tensor | None) -> Options:
        # Checked on every call, because the settings are plain attributes that users may assign.
        options = Options(
            margin,
            self.num_classes,
            self.sub_centers,
            class_weight,
            self.ignore_index,
            self.reduction,
            self.label_smoothing,
            self.backend,
            self.memory_budget,
        )
        options.check()
        return options

    def _options(self) -> Options:
        return self._options_with(self._margin, self.class_weight)

    def _sampling(self) -> Sampling | None:
        if self.training and (self.sample_rate != 1 or self.sparse):
            rate = check_number("sample_rate", self.sample_rate, 0, 1, above=True)
            return Sampling(rate, self.sparse)
        return None

    def _progress(self) -> Progress:
        state = self.margin_state
        counts = self.training and (state is not None or self._margin._needs_step())
        return Progress(
            self.training,
            snapshot(self.step) if counts else None,
            None if state is None else snapshot(state),
            {name: self._beside_weight(values) for name, values in self._class_sizes.items()},
        )

    def _finish(self, outcome: Outcome, progress: Progress) -> Tensor:
        """Keep a training batch's statistics, and have its backward pass count as a step."""
        if outcome.record is not None and torch.compiler.is_compiling():
            self._compiled_stats.copy_(summarize(outcome.record, self.step.device))
        elif outcome.record is not None:
            # Past `nn.Module.__setattr__`, whose checks take a hundredth of a small step.
            self.__dict__["_record"] = (outcome.record, self._compiled_stats_version())
        if progress.step is None:
            return outcome.value
        buffers, values = [self.step], [progress.step + 1]
        if self.margin_state is not None and outcome.state is not None:
            buffers.append(self.margin_state)
            values.append(outcome.state)
        return write_after_backward(outcome.value, buffers, values)

    def _compiled_stats_version(self) -> int:
        return 0 if self._compiled_stats.is_inference() else self._compiled_stats._version

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HeadBase":
        before, was_meta = dict(self._buffers), self.weight.is_meta
        super()._apply(fn, recurse)
        for name, buffer in self.named_buffers(recurse=False):
            original = before[name]
            assert original is not None
            # `.half()` is meant for the weight: a running mean would stall.
            narrowed = buffer.is_floating_point() and buffer.itemsize < 4
            # So is `to_empty`, and not for class weights that were given as real numbers.
            if narrowed or (was_meta and not original.is_meta):
                self._buffers[name] = original.to(buffer.device)
        self._compiled_stats = torch.full_like(self._compiled_stats, torch.nan)
        self._place_class_sizes(self.margin)
        return self

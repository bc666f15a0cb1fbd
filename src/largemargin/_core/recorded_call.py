"""A formula for a head's outcome as one replay, which returns the loss with its slopes.

Autograd finds the slopes while the graph is recorded. So a user's margin is as fast as ours, and
nothing is derived by hand.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from largemargin._core import purity, recording
from largemargin._core.options import Options
from largemargin._core.recording import InPlace, Loan, Tensors
from largemargin._core.rows import State
from largemargin._core.tail import Outcome
from largemargin._torch import keeps_graph
from largemargin.ops.precision import working_dtype
from largemargin.ops.second_derivatives import grads_by_autograd
from largemargin.stats import Record

_MOVING = ("step", "margin_state", "rivals_state")
_OF_STATE = (*_MOVING, "class_weight", "class_offset")
_OF_OUTCOME = ("next_step", "next_margin_state", "drift")
_MOST_VERDICTS = 256
_VERDICTS: OrderedDict[Hashable, bool] = OrderedDict()


class RecordedCall:
    """``formula(given, state)``. The key names all else that it reads, but for the options.

    A ``weight`` is handed to the formula under that name, without being copied.
    """

    def __init__(
        self,
        formula: Callable[[Tensors, State], Outcome],
        key: Hashable,
        given: Tensors,
        state: State,
        options: Options,
        weight: InPlace | None = None,
    ) -> None:
        self.formula, self.options, self.weight = formula, options, weight
        self.training, self.sizes = state.training, tuple(state.class_sizes)
        fixed = {f"size {name}": sizes for name, sizes in state.class_sizes.items()}
        fixed.update((name, x) for name in _OF_STATE if (x := getattr(state, name)) is not None)
        self.names, self.fixed, self.inputs = tuple(given), fixed, {**given, **fixed}
        self.sloped: Tensors = {}
        if torch.is_grad_enabled():
            given = given if weight is None else {**given, "weight": weight.tensor}
            self.sloped = {name: x for name, x in given.items() if x.requires_grad}
        margin = options.margin
        self.is_ours = purity.is_built_in(margin) and (
            isinstance(margin.anneal, float) or purity.is_built_in(margin.anneal)
        )
        self.margin_key: Hashable
        if self.is_ours:
            settings = (value for value in vars(margin).values() if not isinstance(value, Tensor))
            self.margin_key = (type(margin), *settings)
        else:
            self.margin_key = purity.fingerprint(margin)
        self.key = (key, self.margin_key, options[1:], self.training, *self.sloped)

    def can_be_recorded(self) -> bool:
        first = self.inputs[self.names[0]]
        if any(x.device != first.device or x.requires_grad for x in self.fixed.values()):
            return False
        if self.is_ours or self.margin_key is None:
            return self.is_ours
        key = (self.key, *recording.layout(self.inputs))
        if key not in _VERDICTS:
            with recording.rehearsal(first):
                _VERDICTS[key] = self._is_pure() and self._keeps_rows_apart()
            if len(_VERDICTS) > _MOST_VERDICTS:
                _VERDICTS.popitem(last=False)
        return _VERDICTS[key]

    def replay(self) -> Outcome:
        sloped = list(self.sloped.values())
        is_random = self.options.margin.is_random and sloped
        random_state = recording.generator_of(sloped[0]).get_state() if is_random else None
        outputs, slopes = recording.replay(self.key, self._run, self.inputs, self.weight)
        value = outputs["value"]
        if sloped:
            # The buffers will have moved on by the time that a second derivative asks.
            self.inputs.update((name, outputs[name]) for name in _MOVING if name in outputs)
            value = _Slopes.apply((value, slopes, partial(self._again, random_state)), *sloped)
        record = Record(*outputs["record"].unbind()) if self.training else None
        next_step, next_state, drift = map(outputs.get, _OF_OUTCOME)
        return Outcome(value, record, next_step, next_state, drift=drift)

    def _all(self, inputs: Tensors) -> Tensors:
        return inputs if self.weight is None else {**inputs, "weight": self.weight.tensor}

    def _outcome(self, inputs: Tensors, sloped: Sequence[Tensor]) -> Outcome:
        given = {name: x.detach() for name, x in self._all(inputs).items()}
        given.update(zip(self.sloped, sloped, strict=True))
        sizes = {name: given.pop(f"size {name}") for name in self.sizes}
        fields = {name: given.pop(name, None) for name in _OF_STATE}
        return self.formula(given, State(self.training, class_sizes=sizes, **fields))

    def _run(self, inputs: Tensors, upstream: Tensor | None = None) -> recording.Results:
        outputs = {name: inputs[name].clone() for name in _MOVING if name in inputs}
        sloped = [_wide_leaf(self._all(inputs)[name]) for name in self.sloped]
        slopes: list[Tensor] = []
        with (
            torch.enable_grad(),
            torch.autocast(inputs[self.names[0]].device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
            # Activation checkpointing's hooks must not see this inner backward pass.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same),
        ):
            outcome = self._outcome(inputs, sloped)
            if sloped:
                upstream = torch.ones_like(outcome.value) if upstream is None else upstream
                slopes += torch.autograd.grad(
                    outcome.value, sloped, upstream, materialize_grads=True
                )
        outputs["value"] = outcome.value.detach()
        if (record := outcome.record) is not None:
            ones = torch.ones_like(record.cos)
            fields = (ones if field is None else (ones * field).to(ones.dtype) for field in record)
            outputs["record"] = torch.stack(list(fields))
        outputs.update(
            (name, x) for name in _OF_OUTCOME if (x := getattr(outcome, name)) is not None
        )
        return outputs, slopes

    def _again(self, random_state: Tensor | None, *sloped: Tensor) -> list[Tensor]:
        first = sloped[0]
        with recording.rehearsal(first), torch.autocast(first.device.type, enabled=False):
            if random_state is not None:
                recording.generator_of(first).set_state(random_state)
            return [self._outcome(self.inputs, sloped).value]

    def _is_pure(self) -> bool:
        known = self._all(self.inputs).values()
        with purity.Watcher(known, self.options.margin.is_random) as watcher:
            self._run(self.inputs)
        return watcher.is_pure

    def _keeps_rows_apart(self) -> bool:
        """Unreduced, the slopes serve any upstream gradient only if the rows are independent."""
        if self.options.reduction != "none" or not self.sloped:
            return True
        table = self.inputs[self.names[0]]
        for row in (0, table.shape[-1] - 1):
            is_probed = torch.arange(table.shape[-1], device=table.device) == row
            upstream = table.new_zeros(table.shape[-1]).masked_fill_(is_probed, torch.nan)
            with torch.autograd.set_detect_anomaly(False):
                slopes = self._run(self.inputs, upstream)[1][0]
            if slopes.masked_fill(is_probed, 0).isnan().any():
                return False
        return True


def _wide_leaf(tensor: Tensor) -> Tensor:
    """In half precision a slope would underflow, as it comes before any scaling of the loss."""
    return tensor.detach().to(working_dtype(tensor)).requires_grad_()


def _same(tensor: Tensor) -> Tensor:
    return tensor


class _Slopes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replayed: tuple[Tensor, Loan, Any], *sloped: Tensor) -> Tensor:
        ctx.save_for_backward(*sloped)
        value, ctx.slopes, ctx.formula = replayed
        return value.detach()  # Autograd forbids in-place use of a returned view.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sloped, slopes, formula = ctx.saved_tensors, ctx.slopes, ctx.formula
        if not keeps_graph():  # As saved tensors go, for a loss that its owner holds on to.
            ctx.slopes = ctx.formula = None
        if not torch.is_grad_enabled():
            return None, *slopes.times(grad)
        return None, *grads_by_autograd(formula, list(sloped), [grad])

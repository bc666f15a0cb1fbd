"""The tail on a GPU, where its sixty small ops and their derivatives would be most of a step.

They run as one replay, which returns the loss with its slopes in the scores. So a user's margin is
as fast as ours, and nothing is derived by hand.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from largemargin._core import purity, recording
from largemargin._core.options import Options
from largemargin._core.recording import Tensors
from largemargin._core.rows import State, Truth
from largemargin._core.tail import Outcome, tail
from largemargin.ops.precision import without_autocast
from largemargin.ops.rivals.contract import read_table
from largemargin.ops.second_derivatives import grads_by_autograd
from largemargin.stats import Record

_MOVING = ("step", "margin_state")
_MOST_VERDICTS = 256
_VERDICTS: OrderedDict[Hashable, bool] = OrderedDict()


def tail_of_table(
    table: Tensor, by_row: Tensors, truth: Truth, state: State, options: Options
) -> Outcome:
    """Return `tail`'s outcome, from a replay where that is sure to give the same."""
    if recording.applies_to(table):
        rows = {"table": table, **by_row}
        call = _Call(rows, truth, state, options)
        if call.can_be_recorded():
            return call.replay([rows[name] for name in call.sloped])
    return tail(read_table(table), by_row, truth, state.frozen(), options)


class _Call:
    """A call of the tail as a function from named tensors to named tensors."""

    def __init__(self, rows: Tensors, truth: Truth, state: State, options: Options) -> None:
        self.options, self.training, self.truth = (
            options,
            state.training,
            (truth.is_soft, truth.num_scored),
        )
        self.by_row, self.sizes = tuple(rows)[1:], tuple(state.class_sizes)
        is_wanted = torch.is_grad_enabled()
        self.sloped = tuple(name for name, x in rows.items() if x.requires_grad and is_wanted)
        tensors = {
            **{name: tensor.detach() for name, tensor in rows.items()},
            "labels": truth.labels,
            "scored_weight": truth.scored_weight,
            "step": state.step,
            "margin_state": state.margin_state,
            "class_weight": state.class_weight,
            **{f"size {name}": sizes for name, sizes in state.class_sizes.items()},
        }
        self.inputs = {name: tensor for name, tensor in tensors.items() if tensor is not None}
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
        self.key = (self.margin_key, options[1:], self.training, self.truth, self.sloped)

    def can_be_recorded(self) -> bool:
        device = self.inputs["table"].device
        if any(tensor.device != device or tensor.requires_grad for tensor in self.inputs.values()):
            return False
        if self.is_ours or self.margin_key is None:
            return self.is_ours
        key = (self.key, *recording.layout(self.inputs))
        if key not in _VERDICTS:
            with recording.same_random_numbers_after(self.inputs["table"]):
                _VERDICTS[key] = self._is_pure() and self._keeps_rows_apart()
            if len(_VERDICTS) > _MOST_VERDICTS:
                _VERDICTS.popitem(last=False)
        return _VERDICTS[key]

    def replay(self, sloped: list[Tensor]) -> Outcome:
        is_random = self.options.margin.is_random and sloped
        random_state = recording.generator_of(sloped[0]).get_state() if is_random else None
        outputs = recording.replay(self.key, self._run, self.inputs)
        value = outputs["value"]
        if sloped:
            # The buffers will have moved on by the time that a second derivative asks.
            self.inputs.update((name, outputs[name]) for name in _MOVING if name in outputs)
            slopes = [outputs[f"slope {name}"] for name in self.sloped]
            value = _Slopes.apply((value, slopes, partial(self._again, random_state)), *sloped)
        record = Record(*outputs["record"].unbind()) if self.training else None
        return Outcome(value, record, outputs.get("next_step"), outputs.get("next_margin_state"))

    def _tail(self, inputs: Tensors, sloped: Sequence[Tensor]) -> Outcome:
        inputs = {**inputs, **dict(zip(self.sloped, sloped, strict=True))}
        given, sizes = inputs.get, {name: inputs[f"size {name}"] for name in self.sizes}
        is_soft, num_scored = self.truth
        truth = Truth(inputs["labels"], False, is_soft, num_scored, given("scored_weight"))
        state = State(
            self.training, given("step"), given("margin_state"), given("class_weight"), sizes
        )
        table, by_row = inputs["table"], {name: inputs[name] for name in self.by_row}
        with without_autocast(table):
            return tail(read_table(table), by_row, truth, state, self.options)

    def _run(self, inputs: Tensors, upstream: Tensor | None = None) -> Tensors:
        outputs = {name: inputs[name].clone() for name in _MOVING if name in inputs}
        sloped = [inputs[name].detach().requires_grad_() for name in self.sloped]
        # Activation checkpointing's hooks must not see this inner backward pass.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same):
            outcome = self._tail(inputs, sloped)
            if sloped:
                upstream = torch.ones_like(outcome.value) if upstream is None else upstream
                slopes = torch.autograd.grad(
                    outcome.value, sloped, upstream, materialize_grads=True
                )
                outputs.update(zip((f"slope {name}" for name in self.sloped), slopes, strict=True))
        outputs["value"] = outcome.value.detach()
        if (record := outcome.record) is not None:
            ones = torch.ones_like(record.cos)
            fields = (ones if field is None else (ones * field).to(ones.dtype) for field in record)
            outputs["record"] = torch.stack(list(fields))
        if outcome.next_step is not None and outcome.next_margin_state is not None:
            outputs.update(next_step=outcome.next_step, next_margin_state=outcome.next_margin_state)
        return outputs

    def _again(self, random_state: Tensor | None, *sloped: Tensor) -> list[Tensor]:
        with recording.same_random_numbers_after(sloped[0]):
            if random_state is not None:
                recording.generator_of(sloped[0]).set_state(random_state)
            return [self._tail(self.inputs, sloped).value]

    def _is_pure(self) -> bool:
        with purity.Watcher(self.inputs.values(), self.options.margin.is_random) as watcher:
            self._run(self.inputs)
        return watcher.is_pure

    def _keeps_rows_apart(self) -> bool:
        """Unreduced, the slopes serve any upstream gradient only if the rows are independent."""
        if self.options.reduction != "none" or not self.sloped:
            return True
        table = self.inputs["table"]
        for row in (0, table.shape[-1] - 1):
            is_probed = torch.arange(table.shape[-1], device=table.device) == row
            upstream = table.new_zeros(table.shape[-1]).masked_fill_(is_probed, torch.nan)
            with torch.autograd.set_detect_anomaly(False):
                slopes = self._run(self.inputs, upstream)[f"slope {self.sloped[0]}"]
            if slopes.masked_fill(is_probed, 0).isnan().any():
                return False
        return True


def _same(tensor: Tensor) -> Tensor:
    return tensor


class _Slopes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replayed: tuple[Tensor, list[Tensor], Any], *sloped: Tensor) -> Tensor:
        ctx.save_for_backward(*sloped)
        value, ctx.slopes, ctx.formula = replayed
        return value.detach()  # Autograd forbids in-place use of a returned view.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, *(slopes * grad for slopes in ctx.slopes)
        return None, *grads_by_autograd(ctx.formula, list(ctx.saved_tensors), [grad])

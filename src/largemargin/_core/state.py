"""Moving a head's step count and statistics once for each backward pass.

Forward changes nothing. A backward pass collects the calls that it goes through, and when it ends,
adds one to the count and folds their batches into the statistics as they then stand. Activation
checkpointing runs a call again in the middle of backward, perhaps steps later, and is given what
the first run saw.

All of this is kept by the step buffer's storage, so copies and pickles of a head start afresh.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from largemargin import _torch
from largemargin._core.rows import advance
from largemargin._core.tail import Outcome
from largemargin.margins import Margin

_MOST_CALLS_IN_FLIGHT = 4096
# A replayed CUDA graph would skip the Python that these ops run.
_TAGS = (torch.Tag.cudagraph_unsafe,)

# A compiled graph or a loader holds only a head's tensors, and finds the head here.
LIVE_HEADS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class _Update(NamedTuple):
    """One call's part in the margin's statistics."""

    margin: Margin | None
    buffer: Tensor
    feature_norm: Tensor
    weights: Tensor | None
    # What the call worked out, which holds while the buffers are as it saw them.
    stamp: object
    next_step: Tensor | None
    next_state: Tensor


class _Entry(NamedTuple):
    node: int  # Where the call lies among autograd's nodes.
    in_function: bool
    seen: Any


class _Ledger:
    def __init__(self) -> None:
        self.passes = 0
        # Only the engine holds an open pass, so one that fails is forgotten.
        self.open_pass: Callable[[], _Pass | None] = lambda: None
        self.calls: deque[_Entry] = deque(maxlen=_MOST_CALLS_IN_FLIGHT)


class _Pass:
    """A backward pass, with any that reentrant checkpoints nest in it."""

    def __init__(self, ledger: _Ledger, step: Tensor) -> None:
        self.ledger, self.step, self.task = ledger, step, _torch.backward_pass()
        self.counts = False
        self.updates: list[_Update] = []
        self.drifts: list[tuple[Tensor, Tensor]] = []  # A running mean, and `Setup.drift`.
        self.recalled: _Entry | None = None

    def __call__(self) -> None:
        self.ledger.open_pass = lambda: None
        if not self.counts:
            return
        # Through `data`, so that other live graphs that hold the buffers stay valid.
        step, first = self.step.data, self.updates[0] if len(self.updates) == 1 else None
        if first and first.next_step is not None and first.stamp == stamp(self.step, first.buffer):
            _torch.copy_together([step, first.buffer.data], [first.next_step, first.next_state])
        else:
            step.add_(1)
            # Backward meets the calls last to first.
            for margin, buffer, feature_norm, weights, *_, next_state in reversed(self.updates):
                if margin is not None:
                    next_state = advance(margin, buffer.data, feature_norm, weights)
                buffer.data.copy_(next_state)
        for mean, (towards, share) in reversed(self.drifts):
            mean.data.lerp_(towards, share)
        self.ledger.passes += 1


_LEDGERS: dict[Any, _Ledger] = {}


def stamp(step: Tensor, margin_state: Tensor) -> object:
    """A value that changes whenever either buffer does."""
    return _ledger_of(step).passes, _torch.version_of(step), _torch.version_of(margin_state)


def recall[Seen](step: Tensor, now: Seen, freeze: Callable[[Seen], Seen]) -> Seen:
    """Return what a call is to see: ``now``, or if it is being recomputed, what it saw at first."""
    if _torch.backward_pass() is not None:
        current = _join_pass(step)
        if current.task == _torch.backward_pass():
            current.recalled = _first_run(current.ledger.calls)
        entry = current.recalled
        return entry.seen if entry is not None and type(entry.seen) is type(now) else now
    in_function = _torch.inside_function_forward()
    if in_function or _torch.has_saved_tensor_hooks():
        calls, node = _ledger_of(step).calls, _torch.next_node_number() - in_function
        if calls and node < calls[-1].node - 1:
            calls.clear()  # Another thread, whose numbers cannot be compared.
        calls.append(_Entry(node, in_function, now := freeze(now)))
    return now


def snapshot(buffers: list[Tensor | None]) -> list[Tensor | None]:
    """`recall` for a compiled graph: copies of the buffers, step first, that no write reaches."""
    places = [place for place, buffer in enumerate(buffers) if buffer is not None]
    copies = _snapshot_op([buffers[place] for place in places])
    return [copies[places.index(at)] if at in places else None for at in range(len(buffers))]


def count_in_backward(
    outcome: Outcome,
    margin: Margin,
    step: Tensor,
    margin_state: Tensor | None,
    rivals_state: Tensor | None,
    seen: object,
) -> Tensor:
    """Return the outcome's value. Each backward pass through it counts as a step."""
    value, record, next_state = outcome.value, outcome.record, outcome.next_margin_state
    if not value.requires_grad:
        return value
    update = None
    if margin_state is not None and record is not None and next_state is not None:
        batch = record.feature_norm, record.weights
        update = _Update(margin, margin_state, *batch, seen, outcome.next_step, next_state)
    drift = [] if rivals_state is None or outcome.drift is None else [rivals_state, outcome.drift]
    if torch.compiler.is_compiling():
        more = () if update is None else (margin_state, next_state, *update[2:4])
        tensors = (x for x in (step, *drift, *more) if x is not None)
        return _CountInBackward.apply(value, len(drift), *tensors)
    # A view would lose its hook if the caller then changed it in place.
    _torch.base_of(value).register_hook(lambda _: _note(step, update, drift))
    return value


def _ledger_of(step: Tensor) -> _Ledger:
    memory = _torch.memory_of(step)
    if memory not in _LEDGERS:
        for gone in [other for other in list(_LEDGERS) if other.expired()]:
            _LEDGERS.pop(gone, None)
        _LEDGERS[memory] = _Ledger()
    return _LEDGERS[memory]


def _join_pass(step: Tensor) -> _Pass:
    ledger = _ledger_of(step)
    if (current := ledger.open_pass()) is None:
        current = _Pass(ledger, step)
        ledger.open_pass = weakref.ref(current)
        _torch.when_backward_ends(current)
    return current


def _note(step: Tensor, update: _Update | None, drift: list[Tensor]) -> None:
    current = _join_pass(step)
    current.counts = True
    if update is not None:
        current.updates.append(update)
    if drift:
        current.drifts.append((drift[0], drift[1]))


def _first_run(calls: deque[_Entry]) -> _Entry | None:
    """Return the call that the running node is recomputing.

    A reentrant checkpoint is a node made just before its calls. Any other recomputes when it comes
    to a node that was made after them.
    """
    node, after = _torch.running_node_number(), None
    if node is None:
        return None
    for entry in reversed(calls):
        if entry.node <= node:
            if (entry.node == node and entry.in_function) or _torch.has_saved_tensor_hooks():
                return entry
            break
        if after is None or entry.node < after.node:
            after = entry
    else:
        if len(calls) == _MOST_CALLS_IN_FLIGHT:
            raise RuntimeError(
                f"A checkpointed call was followed by over {_MOST_CALLS_IN_FLIGHT} others before "
                "its backward pass, and the head no longer knows its state at the time."
            )
    return after if after is not None and after.in_function else None


@torch.library.custom_op("largemargin::snapshot", mutates_args=(), tags=_TAGS)
def _snapshot_op(buffers: list[Tensor]) -> list[Tensor]:
    # The compiler would drop a plain clone, and read the buffers again in backward.
    def copies(tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.clone() for tensor in tensors]

    return copies(recall(buffers[0], buffers, copies))


@torch.library.custom_op("largemargin::count_in_backward", mutates_args=(), tags=_TAGS)
def _count_op(grad: Tensor, step: Tensor, drift: list[Tensor], others: list[Tensor]) -> Tensor:
    # Each list is a buffer, then values whose memory the graph may reuse before backward ends.
    drift, others = ([*part[:1], *(x.clone() for x in part[1:])] for part in (drift, others))
    update = None
    if others:
        buffer, next_state, feature_norm, *weights = others
        margin, counted = _margin_of(buffer), weights[0] if weights else None
        update = _Update(margin, buffer, feature_norm, counted, None, None, next_state)
    _note(step, update, drift)
    return grad.clone()


def _margin_of(margin_state: Tensor) -> Any:
    head: Any
    for head in LIVE_HEADS:
        own = head.margin_state
        if isinstance(own, Tensor) and own.untyped_storage() is margin_state.untyped_storage():
            return head._options.margin
    return None


_snapshot_op.register_fake(lambda buffers: [torch.empty_like(buffer) for buffer in buffers])
_count_op.register_fake(lambda grad, *_: torch.empty_like(grad))


class _CountInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, of_drift: int, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.of_drift = of_drift
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        step, *rest = ctx.saved_tensors
        grad = _count_op(grad, step, rest[: ctx.of_drift], rest[ctx.of_drift :])
        return grad, *(None,) * (2 + len(rest))

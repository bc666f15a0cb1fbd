"""The tail on a GPU, where its sixty small ops and their derivatives would be most of a step."""

from functools import partial

from torch import Tensor

from largemargin._core import recording
from largemargin._core.options import Options
from largemargin._core.recorded_call import RecordedCall
from largemargin._core.recording import Tensors
from largemargin._core.rows import State, Truth
from largemargin._core.tail import Outcome, tail
from largemargin.ops.rivals.contract import read_table


def tail_of_table(
    table: Tensor, by_row: Tensors, truth: Truth, state: State, options: Options
) -> Outcome:
    """Return `tail`'s outcome, from a replay where that is sure to give the same."""
    if recording.applies_to(table):
        given = {"table": table, "labels": truth.labels, **by_row}
        if truth.scored_weight is not None:
            given["scored_weight"] = truth.scored_weight
        facts = truth.is_soft, truth.num_scored
        read = state._replace(class_offset=None, rivals_state=None)
        call = RecordedCall(partial(_tail, options, *facts), facts, given, read, options)
        if call.can_be_recorded():
            return call.replay()
    return tail(read_table(table), by_row, truth, state.frozen(), options)


def _tail(
    options: Options, is_soft: bool, num_scored: int, given: Tensors, state: State
) -> Outcome:
    truth = Truth(given.pop("labels"), False, is_soft, num_scored, given.pop("scored_weight", None))
    return tail(read_table(given.pop("table")), given, truth, state, options)

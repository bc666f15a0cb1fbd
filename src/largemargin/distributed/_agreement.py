"""The first collective of every call: the ranks tell each other what they were given.

A rank that raised alone would leave the others waiting, so errors are shared first.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from largemargin.distributed._ranks import Ranks


class Call(NamedTuple):
    """One rank's call, as integers."""

    rows: int = 0
    by_row: int = 0  # A bit for each tensor that its rows may carry.
    features_need_grad: int = 0
    seed: int = 0
    # The rest must be the same on all ranks.
    k: int = 0  # 0 for the loss.
    num_classes: int = 0
    in_features: int = 0
    bytes_per_feature: int = 0
    training: int = 0
    is_soft: int = 0
    grad_enabled: int = 0
    weight_needs_grad: int = 0


_COMMON = Call._fields[Call._fields.index("k") :]
_REFUSED = Call(rows=-1)


def agree[Checked](
    ranks: Ranks, device: torch.device, check: Callable[[], tuple[Checked, Call]]
) -> tuple[Checked, list[Call]]:
    """Return what ``check`` made and every rank's call, or raise on every rank."""
    try:
        checked, call = check()
    except (TypeError, ValueError):
        _exchange(ranks, device, _REFUSED)
        raise
    calls = _exchange(ranks, device, call)
    if _REFUSED in calls:
        raise ValueError(
            f"Rank {calls.index(_REFUSED)} refused its arguments; its own error names the cause."
        )
    for name in _COMMON:
        values = [getattr(call, name) for call in calls]
        if len(set(values)) > 1:
            raise ValueError(f"All ranks must call the head alike, but their {name} is {values}.")
    return checked, calls


def _exchange(ranks: Ranks, device: torch.device, call: Call) -> list[Call]:
    table = ranks.gather(torch.tensor([call], device=device), [1] * ranks.size)
    return [Call(*row) for row in table.tolist()]

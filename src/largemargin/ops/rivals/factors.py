"""The rivals' part of the weight's gradient, before it is multiplied out.

It is ``values @ weighted``, projected if the weights are unit: a number for each logit, and a
vector for each feature. Backward writes it at once, or hands it to `largemargin.ops.deferred`.
"""

import math
import weakref
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from largemargin.ops.rivals import bends
from largemargin.ops.rivals.contract import FEATURE_NORM, LOG_TOTAL, SPREAD, Layout, Problem, Spec

# The factors that wait for an optimiser, oldest first.
_HELD: "weakref.WeakKeyDictionary[Factors, None]" = weakref.WeakKeyDictionary()


class Gradients(NamedTuple):
    """What a back end's `backward` returns, each None if it is not needed."""

    features: Tensor | None
    places: Tensor  # (N,): the weight rows that the labels were measured against. They may repeat.
    rows: Tensor | None  # (N, D), in the working dtype: what to add to those rows' gradient.
    offsets: Tensor | None


class Unfinished(NamedTuple):
    """A run of ``values @ weighted``, for a kernel that finishes it as it reads the weight."""

    product: Tensor  # (rows, D or more), contiguous.
    unit: bool  # Whether each row must lose its part along the weight's row,
    divided: bool  # and if so, whether it is divided by that row's length already.
    scale: Tensor | None  # Its first number is a factor for all rows.


class Factors(ABC):
    """One backward pass's. Rows may be asked for in any order while the weight's are unchanged."""

    # Places in ``saved``: of what can be recomputed, of the weight rows' inverse norms, and of
    # all that depends on the weight alone.
    KEPT: ClassVar[tuple[int, ...]]
    INVERSES: ClassVar[int]
    OF_WEIGHT: ClassVar[tuple[int, ...]]

    run_rows: int  # How many of the weight's rows to ask for at a time.

    def __init__(
        self, problem: Problem, spec: Spec, saved: list[Tensor], table: Tensor, grad: Tensor
    ) -> None:
        self.problem, self.spec, self.saved = problem, spec, saved
        self.table, self.grad = table, grad

    @abstractmethod
    def write(self, rows: range, out: Tensor) -> None:
        """Write the gradient of these rows, which are whole classes, into a contiguous ``out``."""

    def unfinished(self, rows: range) -> Unfinished | None:
        """Return the product alone, from a back end whose projection would be one more pass."""
        return None

    def largest_value(self) -> Tensor:
        """A bound on the gradient of any logit."""
        largest, weights = vector_norm(self.grad[LOG_TOTAL], torch.inf), self.problem.class_weight
        if self.spec.smoothing:
            heaviest = 1 if weights is None else weights.amax()
            largest = largest + vector_norm(self.grad[SPREAD], torch.inf) * heaviest
        return largest * bends.steepest(self.spec) if self.spec.bend else largest

    def bound(self) -> Tensor:
        """A bound on any number that `write` gives, found without a product."""
        norms, scale = self.table[FEATURE_NORM], self.spec.scale
        bound = self.largest_value() * (norms.sum() if scale is None else scale * len(norms))
        return bound * self.saved[self.INVERSES].amax() if self.spec.unit_weight else bound

    def hold(self) -> None:
        """Count what is kept against the budget of the weight's next forward pass."""
        _HELD[self] = None

    def release(self) -> None:
        """Let go of the kept values. They will be recomputed."""
        for place in self.KEPT:
            self.saved[place] = self.saved[place].new_empty(0)

    @classmethod
    def make_room(cls, weight: Tensor, spec: Spec, layouts: list[Layout]) -> dict[int, Tensor]:
        """Fit a forward pass into the budget beside earlier ones; return what it may share."""
        sizes = (math.prod(layouts[place][0]) * layouts[place][1].itemsize for place in cls.KEPT)
        room, shared = spec.kept_budget - sum(sizes), {}
        for held in reversed(list(_HELD)):
            if not held.problem.weight.is_set_to(weight):
                continue
            room -= sum(held.saved[place].nbytes for place in held.KEPT)
            if room < 0:
                held.release()
            if type(held) is cls and held.spec == spec:
                # Forward writes the same values again, which autograd need not hear of.
                alike = {place: held.saved[place].data for place in cls.OF_WEIGHT}
                shared = {at: x for at, x in alike.items() if (x.shape, x.dtype) == layouts[at]}
        return shared

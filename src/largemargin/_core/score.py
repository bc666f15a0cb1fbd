"""Setting up the rivals op for the classes that one weight holds, and what else the tail needs."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from largemargin._checks import check_class_values, check_device, check_true
from largemargin._core.batch import Batch
from largemargin._core.options import Options, scale_of
from largemargin._core.rows import Rows, State, Truth, warm_up_of
from largemargin._core.sample import sample_problem
from largemargin.margins import SphereFace2
from largemargin.ops.precision import working_dtype
from largemargin.ops.rivals import geometry
from largemargin.ops.rivals.contract import Problem, Scored, Spec, masked_labels
from largemargin.rules import Curricular, InterTopK, QuadraticRule


class Learnt(NamedTuple):
    """A head's parameters."""

    weight: Tensor
    bias: Tensor | None = None  # For each of the weight's classes.
    scale: Tensor | None = None  # (1,), in place of the margin's.
    margin_bias: Tensor | None = None  # (1,): SphereFace2's.


class Classes:
    """Who holds the classes. This is a head that has them all; a sharded one overrides it."""

    first = 0

    def owned(self, values: Tensor, labels: Tensor) -> Tensor:
        """Return values for each label, or each row, with zeros where another holder has it."""
        return values

    def total(self, values: Tensor) -> Tensor:
        """Return the sum over the holders, outside autograd."""
        return values

    def nearest(self, found: Tensor) -> Tensor:
        """Return this holder's part of the best ``k`` of all holders' (fields, k, ...)."""
        return found

    def combine(
        self, table: Tensor, measured: dict[str, Tensor], truth: Truth, problem: Problem, spec: Spec
    ) -> tuple[Tensor, dict[str, Tensor], Truth]:
        """Return the holders' tables as one, what they measured summed, and the whole truth."""
        return table, measured, truth

    def drawing_alike(self, beside: Tensor) -> AbstractContextManager[object]:
        """Return a context in which all holders draw the same random numbers."""
        return nullcontext()


class Setup(NamedTuple):
    problem: Problem
    spec: Spec
    truth: Truth
    measured: dict[str, Tensor]  # This holder's part of what the tail reads beside the table.
    drift: Tensor | None  # (2,): what the rule's running mean moves towards, and by what share.


def with_learnt_scale(features: Tensor, learnt: Learnt, spec: Spec) -> tuple[Tensor, Spec]:
    """The op takes a learnt scale as the length of features that it leaves as they are."""
    if learnt.scale is None:
        return features, spec
    unit = geometry.scale_features(features.to(working_dtype(features, learnt.weight)), 1.0)
    return unit * learnt.scale.to(unit.dtype), spec._replace(scale=None)


def set_up(
    batch: Batch,
    all_count: bool,
    learnt: Learnt,
    options: Options,
    state: State,
    spec: Spec,
    classes: Classes,
) -> Setup:
    weight, labels, measured = learnt.weight, batch.labels, {}
    count, drift = weight.shape[0] // spec.sub_centers, None
    features, spec = with_learnt_scale(batch.features, learnt, spec)
    if classes.first:
        labels = labels - classes.first
        spec = spec._replace(ignore_index=spec.ignore_index - classes.first)
    if "smoothing" in batch.by_row:
        spec = spec._replace(smoothing=True)
    weights = state.class_weight
    if weights is not None:
        weights = _own_part("class_weight", weights, features, weight, count, options, classes)
    problem = Problem(features, weight, labels, weights if spec.smoothing else None)
    if learnt.bias is not None or state.class_offset is not None:
        problem = problem._replace(
            offsets=_offsets(problem, learnt, state, count, options, classes)
        )
        spec = spec._replace(raw_best=learnt.bias is None)
        measured["offset"] = _look_up(problem.offsets, masked_labels(problem, spec))
    for name, shared in (("scale", learnt.scale), ("margin_bias", learnt.margin_bias)):
        if shared is not None:
            shared = shared.to(working_dtype(features, weight)).expand(features.shape[0])
            measured[name] = classes.owned(shared, batch.labels)
    if learnt.scale is not None:
        norms = vector_norm(batch.features.to(features.dtype), dim=1)
        measured["feature_norm"] = classes.owned(norms, batch.labels)
    truth = Truth(batch.labels, all_count, batch.is_soft, options.num_classes, None)
    if options.rivals is not None or learnt.margin_bias is not None:
        problem, spec, drift = _with_rule(
            problem, spec, batch, truth, learnt, options, state, classes
        )
    if state.training and (options.sample_rate != 1 or options.sparse):
        problem = sample_problem(problem, spec, options.sample_rate, options.sparse)
        # A sample's factors would hold on to its rows, which are as large as their gradient.
        spec = spec._replace(ignore_index=-1, defer=spec.defer and problem.weight is weight)
        truth = truth._replace(num_scored=problem.weight.shape[0] // spec.sub_centers)
    if problem.class_weight is not None:
        truth = truth._replace(scored_weight=problem.class_weight.sum())
    return Setup(problem, spec, truth, measured, drift)


def measure_nearest(scored: Scored, setup: Setup, classes: Classes) -> dict[str, Tensor]:
    """Return what the tail needs of the nearest rivals, each (k, ...) like the labels.

    Where there are too few rivals, the cosine is -2.
    """
    if scored.nearest is None or scored.nearest_rows is None:
        return {}
    problem, nearest = setup.problem, scored.nearest
    measures = geometry.measure(problem.features.to(scored.table.dtype), scored.nearest_rows)
    is_rival, zeros = nearest >= 0, torch.zeros_like(measures.cos)
    offsets = zeros if problem.offsets is None else _look_up(problem.offsets, nearest)
    weights = zeros + 1 if problem.class_weight is None else _look_up(problem.class_weight, nearest)
    fields = {
        "nearest_cos": torch.where(is_rival, measures.cos, -2),
        "nearest_sin": measures.sin,
        "nearest_offset": offsets,
        "nearest_weight": weights * is_rival,
    }
    found = classes.nearest(torch.stack(list(fields.values())))
    found = found.view(*found.shape[:2], *setup.truth.labels.shape)
    return dict(zip(fields, found.unbind(), strict=True))


def _own_part(
    name: str,
    values: Tensor,
    features: Tensor,
    weight: Tensor,
    count: int,
    options: Options,
    classes: Classes,
) -> Tensor:
    check_class_values(name, values, options.num_classes)
    check_device(name, values, weight.device)
    return values.narrow(0, classes.first, count).to(working_dtype(features, weight))


def _offsets(
    problem: Problem, learnt: Learnt, state: State, count: int, options: Options, classes: Classes
) -> Tensor | None:
    features, weight, fixed = problem.features, problem.weight, state.class_offset
    if fixed is not None:
        fixed = _own_part("class_offset", fixed, features, weight, count, options, classes).detach()
    if learnt.bias is None:
        return fixed
    bias = learnt.bias.to(working_dtype(features, weight))
    return bias if fixed is None else bias + fixed


def _look_up(values: Tensor | None, classes: Tensor) -> Tensor:
    """Return ``values[classes]``, with 0 for class -1."""
    assert values is not None
    return F.pad(values, (1, 0)).index_select(0, classes.flatten() + 1).view(classes.shape)


def _with_rule(
    problem: Problem,
    spec: Spec,
    batch: Batch,
    truth: Truth,
    learnt: Learnt,
    options: Options,
    state: State,
    classes: Classes,
) -> tuple[Problem, Spec, Tensor | None]:
    rule, margin, terms, drift = options.rivals, options.margin, None, None
    spec, work = spec._replace(raw_best=True), working_dtype(problem.features, problem.weight)
    ones = problem.features.new_ones(problem.labels.shape, dtype=work)
    scale = scale_of(options)
    assert scale is not None
    if isinstance(rule, InterTopK):
        spec = spec._replace(top_k=rule.k)
    elif isinstance(rule, QuadraticRule):
        measures = _measure_labels(problem, spec, batch.labels, classes)
        rows = Rows(measures, lambda: measures.sin, truth, batch.by_row, state.frozen(), options)
        mean = state.rivals_state
        if isinstance(rule, Curricular) and state.training and mean is not None:
            drift = _drift(measures.cos, rows.weights, rule.momentum).to(mean.dtype)
            mean = mean.lerp(drift[0], drift[1])
        # From cosines to logits.
        factors = (scale, scale, 1, 1 / scale)
        numbers = zip(rule.terms(rows.threshold(), mean), factors, strict=True)
        terms = torch.stack([ones * number * factor for number, factor in numbers]).detach()
        spec = spec._replace(bend="quadratic")
    elif isinstance(margin, SphereFace2) and learnt.margin_bias is not None:
        if "smoothing" in batch.by_row:
            check_true(batch.by_row["smoothing"] == 0, "SphereFace2 takes no smoothed labels.")
        warmup = warm_up_of(margin, state, work)
        m = ones * (margin.m * margin.rival_margin * (1 if warmup is None else warmup))
        is_arc = margin.kind == "arc" and margin.rival_margin
        shift = learnt.margin_bias.to(work) + (0 * m if is_arc else scale * m)
        terms = torch.stack([shift, m.cos(), m.sin(), ones * scale])
        bend, true_slope = "binary-arc" if is_arc else "binary", not margin.detach_margin
        spec = spec._replace(smoothing=False, bend=bend, power=margin.t, true_slope=true_slope)
        problem = problem._replace(class_weight=None)
    if problem.labels.ndim == 2:  # What is made of the rivals depends on the label: score it apart.
        features, labels = problem.features.repeat(2, 1), problem.labels.flatten()
        problem = problem._replace(features=features, labels=labels)
    return problem._replace(terms=None if terms is None else terms.flatten(1)), spec, drift


def _measure_labels(
    problem: Problem, spec: Spec, labels: Tensor, classes: Classes
) -> geometry.Measures:
    """A threshold needs the label's cosine before any rival is scored."""
    weight = problem.weight.detach()
    features = problem.features.detach().to(working_dtype(problem.features, weight))
    places = geometry.label_rows(features, weight, masked_labels(problem, spec), spec)
    norm, *by_label = geometry.measure(
        features, geometry.take_rows(weight, places).to(features.dtype)
    )
    whole = classes.total(torch.stack([classes.owned(values, labels) for values in by_label]))
    return geometry.Measures(norm, *whole.unbind())


def _drift(cos: Tensor, weights: Tensor | None, momentum: float) -> Tensor:
    weights = torch.ones_like(cos) if weights is None else weights.to(cos.dtype)
    mean = torch.where(weights > 0, cos * weights, 0).sum() / weights.sum()
    # Neither an empty batch nor one that overflowed may poison the run.
    return torch.where(mean.isfinite(), torch.stack([mean, torch.full_like(mean, momentum)]), 0)

"""What a head computes from checked settings: the loss, the logits and the top classes."""

from typing import NamedTuple

from torch import Tensor

from largemargin._checks import check_integer
from largemargin._core import recorded_step
from largemargin._core.batch import Batch, Mix, all_labels_count, flatten_batch, flatten_features
from largemargin._core.options import Options, spec_for
from largemargin._core.recorded_tail import tail_of_table
from largemargin._core.rows import State
from largemargin._core.score import Classes, Learnt, measure_nearest, set_up, with_learnt_scale
from largemargin._core.tail import Outcome, tail
from largemargin.ops.precision import without_autocast, working_dtype
from largemargin.ops.rivals.contract import Spec, read_table
from largemargin.ops.rivals.op import score
from largemargin.ops.rivals.plain import adjusted_logits, plain_logits, scores_of_logits
from largemargin.ops.rivals.small import score_small
from largemargin.ops.rivals.top_classes import TopClasses, top_classes

_ALL_CLASSES = Classes()


class Prediction(NamedTuple):
    """The result of `MarginHead.predict`.

    Attributes:
        classes: The ``k`` likeliest classes, best first; int64, ``(..., k)``.
        probabilities: Their margin-free softmax probabilities among all classes; ``(..., k)``.
    """

    classes: Tensor
    probabilities: Tensor


def loss(
    features: Tensor,
    learnt: Learnt,
    labels: Tensor,
    mix: Mix | None,
    sample_weight: Tensor | None,
    options: Options,
    state: State,
) -> Outcome:
    batch = flatten_batch(features, learnt.weight, labels, options.num_classes, mix, sample_weight)
    spec = spec_for(options, features, learnt.weight)
    outcome = recorded_step.loss(loss_of_batch, batch, learnt, options, state, spec)
    if options.reduction != "none":
        return outcome
    return outcome._replace(value=outcome.value.view(features.shape[:-1]))


def loss_of_batch(
    batch: Batch,
    learnt: Learnt,
    options: Options,
    state: State,
    spec: Spec,
    classes: Classes = _ALL_CLASSES,
) -> Outcome:
    if batch.is_soft:
        options, spec = options._replace(ignore_index=-1), spec._replace(ignore_index=-1)
    all_count = all_labels_count(batch.labels, options.num_classes, options.ignore_index)
    with without_autocast(learnt.weight):
        setup = set_up(batch, all_count, learnt, options, state, spec, classes)
        problem, spec, truth, measured, drift = setup
        scores = score_small(problem, spec) if classes is _ALL_CLASSES else None
        if scores is not None:
            return tail(scores, {**batch.by_row, **measured}, truth, state.frozen(), options)
        scored = score(problem, spec)
        table, measured = scored.table, {**measured, **measure_nearest(scored, setup, classes)}
        if problem.labels.ndim < batch.labels.ndim:  # The labels of a mix were scored apart.
            table = table.view(table.shape[0], *batch.labels.shape)
        table, measured, truth = classes.combine(table, measured, truth, problem, spec)
        with classes.drawing_alike(table):
            outcome = tail_of_table(table, {**batch.by_row, **measured}, truth, state, options)
    return outcome if drift is None else outcome._replace(drift=drift)


def unlabelled_logits(features: Tensor, learnt: Learnt, options: Options) -> Tensor:
    weight = learnt.weight
    rows, spec = flatten_features(features, weight), spec_for(options, features, weight)
    with without_autocast(weight):
        rows, spec = with_learnt_scale(rows, learnt, spec)
        logits = plain_logits(rows, weight, spec)
        logits = logits if learnt.bias is None else logits + learnt.bias.to(logits.dtype)
    return logits if features.ndim == 2 else logits.view(*features.shape[:-1], options.num_classes)


def labelled_logits(
    features: Tensor, learnt: Learnt, labels: Tensor, options: Options, state: State
) -> Outcome:
    """Return the outcome whose value is the logits that the loss is made of."""
    options = options._replace(label_smoothing=0.0, reduction="none", sample_rate=1, sparse=False)
    weight, state = learnt.weight, state.frozen()._replace(class_weight=None)
    batch, spec = flatten_batch(features, weight, labels), spec_for(options, features, weight)
    all_count = all_labels_count(batch.labels, options.num_classes, options.ignore_index)
    with without_autocast(weight):
        setup = set_up(batch, all_count, learnt, options, state, spec, _ALL_CLASSES)
        problem, spec, truth, measured, drift = setup
        # Half precision would round the margin away.
        logits = plain_logits(problem.features, weight, spec).to(working_dtype(features, weight))
        scored = scores_of_logits(
            logits.detach() if state.training or spec.top_k else None, problem, spec
        )
        measured = {**measured, **measure_nearest(scored, setup, _ALL_CLASSES)}
        outcome = tail(read_table(scored.table), measured, truth, state, options, wants_logit=True)
        assert outcome.logit is not None
        logits, is_ignored = (
            adjusted_logits(logits, problem, spec),
            batch.labels == options.ignore_index,
        )
        column, own = batch.labels.masked_fill(is_ignored, 0).unsqueeze(1), outcome.logit
        if problem.offsets is not None:  # An ignored label has no offset, but class 0 does.
            own = own + is_ignored * problem.offsets[0]
        logits.scatter_(1, column, own.unsqueeze(1))
        if scored.nearest is not None and outcome.rise is not None:
            logits.scatter_add_(1, scored.nearest.T, (outcome.rise * ~is_ignored).T)
    return outcome._replace(value=logits.view(*labels.shape, options.num_classes), drift=drift)


def check_k(k: int, num_classes: int) -> int:
    if check_integer("k", k, minimum=1) > num_classes:
        raise ValueError(f"k must be at most num_classes ({num_classes}), got {k}.")
    return int(k)


def find_top_classes(rows: Tensor, learnt: Learnt, k: int, spec: Spec) -> TopClasses:
    weight, bias = learnt.weight.detach(), None if learnt.bias is None else learnt.bias.detach()
    with without_autocast(weight):
        rows, spec = with_learnt_scale(rows, learnt, spec._replace(keep=False))
        return top_classes(rows.detach(), weight, bias, k, spec)


def predict(features: Tensor, learnt: Learnt, k: int, options: Options) -> Prediction:
    def find(rows: Tensor, learnt: Learnt, spec: Spec) -> Prediction:
        return as_prediction(find_top_classes(rows, learnt, k, spec))

    rows, spec = (
        flatten_features(features, learnt.weight),
        spec_for(options, features, learnt.weight),
    )
    found = recorded_step.top(find, k, rows, learnt, spec._replace(keep=False, defer=False))
    return shaped_like(features, *found)


def as_prediction(top: TopClasses) -> Prediction:
    return Prediction(top.classes, (top.logits - top.logits[:, :1]).exp() / top.total)


def shaped_like(features: Tensor, classes: Tensor, probabilities: Tensor) -> Prediction:
    if features.ndim == 2:
        return Prediction(classes, probabilities)
    shape = (*features.shape[:-1], classes.shape[1])
    return Prediction(classes.reshape(shape), probabilities.reshape(shape))

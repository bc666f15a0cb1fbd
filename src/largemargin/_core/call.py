"""What a head computes from checked settings: the loss, the logits and the top classes."""

from typing import NamedTuple

from torch import Tensor

from largemargin._checks import check_integer
from largemargin._core.batch import Mix, all_labels_count, flatten_batch, flatten_features
from largemargin._core.options import Options, spec_for
from largemargin._core.recorded_tail import tail_of_table
from largemargin._core.score import problem_for
from largemargin._core.tail import Outcome, State, Truth, tail
from largemargin.ops.precision import without_autocast, working_dtype
from largemargin.ops.rivals.contract import Problem, Spec, read_table
from largemargin.ops.rivals.op import score_table
from largemargin.ops.rivals.plain import plain_logits, table_of_logits
from largemargin.ops.rivals.small import score_small
from largemargin.ops.rivals.top_classes import TopClasses, top_classes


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
    weight: Tensor,
    labels: Tensor,
    mix: Mix | None,
    options: Options,
    state: State,
) -> Outcome:
    batch, spec = flatten_batch(features, weight, labels, mix), spec_for(options, features, weight)
    all_count = all_labels_count(batch.labels, options.num_classes, options.ignore_index)
    with without_autocast(weight):
        problem, spec = problem_for(batch, weight, 0, options, state, spec)
        num_scored = problem.weight.shape[0] // options.sub_centers
        scored_weight = None if problem.class_weight is None else problem.class_weight.sum()
        truth = Truth(batch.labels, batch.share, all_count, num_scored, scored_weight)
        if all_count and (scores := score_small(problem, spec)) is not None:
            outcome = tail(scores, truth, state.frozen(), options)
        else:
            outcome = tail_of_table(score_table(problem, spec), truth, state, options)
    if options.reduction != "none":
        return outcome
    return outcome._replace(value=outcome.value.view(labels.shape))


def unlabelled_logits(features: Tensor, weight: Tensor, options: Options) -> Tensor:
    rows, spec = flatten_features(features, weight), spec_for(options, features, weight)
    with without_autocast(weight):
        logits = plain_logits(rows, weight, spec)
    return logits if features.ndim == 2 else logits.view(*features.shape[:-1], options.num_classes)


def labelled_logits(
    features: Tensor, weight: Tensor, labels: Tensor, options: Options, state: State
) -> Outcome:
    """Return the outcome whose value is the logits, with the margin on each label's."""
    options = options._replace(label_smoothing=0.0, reduction="none")
    batch, spec = flatten_batch(features, weight, labels, None), spec_for(options, features, weight)
    all_count = all_labels_count(batch.labels, options.num_classes, options.ignore_index)
    truth = Truth(batch.labels, None, all_count, options.num_classes, None)
    with without_autocast(weight):
        # Half precision would round the margin away.
        logits = plain_logits(batch.features, weight, spec).to(working_dtype(features, weight))
        problem = Problem(batch.features, weight, batch.labels, None)
        table = table_of_logits(logits.detach() if state.training else None, problem, spec)
        state = state.frozen()._replace(class_weight=None)
        outcome = tail(read_table(table), truth, state, options, wants_logit=True)
        assert outcome.logit is not None
        column = batch.labels.masked_fill(batch.labels == options.ignore_index, 0).unsqueeze(1)
        logits.scatter_(1, column, outcome.logit.unsqueeze(1))
    return outcome._replace(value=logits.view(*labels.shape, options.num_classes))


def check_k(k: int, num_classes: int) -> int:
    if check_integer("k", k, minimum=1) > num_classes:
        raise ValueError(f"k must be at most num_classes ({num_classes}), got {k}.")
    return int(k)


def find_top_classes(rows: Tensor, weight: Tensor, k: int, spec: Spec) -> TopClasses:
    with without_autocast(weight):
        return top_classes(rows.detach(), weight.detach(), k, spec._replace(keep=False))


def as_prediction(top: TopClasses, features: Tensor) -> Prediction:
    probabilities = (top.logits - top.logits[:, :1]).exp() / top.total
    if features.ndim == 2:
        return Prediction(top.classes, probabilities)
    shape = (*features.shape[:-1], top.classes.shape[1])
    return Prediction(top.classes.reshape(shape), probabilities.reshape(shape))

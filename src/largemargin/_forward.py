"""What a head computes from checked settings: the loss, the logits and the top classes."""

from typing import NamedTuple

import torch
from torch import Tensor

from largemargin._batch import Batch, Labels, Mix, flatten_batch, flatten_features, read_labels
from largemargin._checks import check_device, check_integer
from largemargin._loss import Outcome, apply_margin, loss_from_scores, record_of
from largemargin._options import Options, Progress
from largemargin._sampling import sample_problem
from largemargin._scores import Scores, measure, scale_features, score
from largemargin.ops.plain import plain_logits, rivals_of_logits
from largemargin.ops.spec import Problem, Spec, gather_rows, without_autocast
from largemargin.ops.top_classes import TopClasses, top_classes


class Prediction(NamedTuple):
    """The result of `MarginHead.predict`.

    Attributes:
        classes: The ``k`` likeliest classes, best first; int64, ``(..., k)``.
        probabilities: Their margin-free softmax probabilities among all classes; ``(..., k)``.
    """

    classes: Tensor
    probabilities: Tensor


class Sampling(NamedTuple):
    rate: float
    sparse: bool


def fused_loss(
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    mix: Mix | None,
    options: Options,
    progress: Progress,
    sampling: Sampling | None = None,
) -> Outcome:
    batch = flatten_batch(features, weight, labels, mix)
    read = read_labels(batch.labels, options.num_classes, options.ignore_index)
    spec = options.spec(features, weight)
    with without_autocast(weight):
        scores = score_classes(batch, read, weight, 0, options, spec, sampling)
        loss, state, record = loss_from_scores(scores, read, batch.share, options, progress)
    return Outcome(loss.view(labels.shape) if options.reduction == "none" else loss, state, record)


def score_classes(
    batch: Batch,
    labels: Labels,
    weight: Tensor,
    first_class: int,
    options: Options,
    spec: Spec,
    sampling: Sampling | None,
) -> Scores:
    """Score the classes that ``weight`` holds. ``labels.masked`` counts from ``first_class``."""
    count, sum_weight = weight.shape[0] // options.sub_centers, None
    if options.class_weight is not None:
        check_device("class_weight", options.class_weight, weight.device)
    if options.label_smoothing and options.class_weight is None:
        sum_weight = batch.features.new_ones(count)
    elif options.label_smoothing and options.class_weight is not None:
        sum_weight = options.class_weight.narrow(0, first_class, count).to(batch.features.dtype)
    problem = Problem(batch.features, weight, labels.masked, sum_weight)
    if sampling is not None:
        problem = sample_problem(problem, options.sub_centers, *sampling)
    return score(problem, spec, options.margin)


def unlabelled_logits(features: Tensor, weight: Tensor, options: Options) -> Tensor:
    logits = _plain_logits(flatten_features(features, weight), features, weight, options)
    return logits.view(*features.shape[:-1], options.num_classes)


def labelled_logits(
    features: Tensor, weight: Tensor, labels: Tensor, options: Options, progress: Progress
) -> Outcome:
    batch, margin = flatten_batch(features, weight, labels, None), options.margin
    read = read_labels(batch.labels, options.num_classes, options.ignore_index)
    # Half precision would round the margin away, and stall the sum of the labels' gradients.
    logits = _plain_logits(batch.features, features, weight, options).to(batch.features.dtype)
    with without_autocast(weight):
        rows = gather_rows(weight.to(logits.dtype), read.safe, options.sub_centers)
        geometry = measure(batch.features, rows, margin, options.sub_centers)
        log_odds = record = None
        if progress.training:
            log_odds = geometry.plain.detach() - rivals_of_logits(logits.detach(), read.masked)
        margined = apply_margin(margin, geometry, log_odds, options.num_classes, read, progress)
        if log_odds is not None:
            record = record_of(geometry, log_odds, margined, read, None)
        column = torch.where(read.counted, margined.logit, geometry.plain)
        logits.scatter_(1, read.safe.unsqueeze(1), column.unsqueeze(1))
    return Outcome(logits.view(*labels.shape, options.num_classes), margined.target.state, record)


def _plain_logits(rows: Tensor, features: Tensor, weight: Tensor, options: Options) -> Tensor:
    spec = options.spec(features, weight)
    with without_autocast(weight):
        scaled = scale_features(rows, options.margin)
        return plain_logits(scaled, weight, spec.unit_weight, spec.sub_centers, spec.dtype)


def check_k(k: int, num_classes: int) -> int:
    if check_integer("k", k, minimum=1) > num_classes:
        raise ValueError(f"k must be at most num_classes ({num_classes}), got {k}.")
    return int(k)


def find_top_classes(
    rows: Tensor, weight: Tensor, k: int, options: Options, spec: Spec
) -> TopClasses:
    k = check_k(k, options.num_classes)
    with torch.no_grad(), without_autocast(weight):
        return top_classes(scale_features(rows, options.margin), weight, k, spec)


def as_prediction(top: TopClasses, features: Tensor) -> Prediction:
    shape = (*features.shape[:-1], top.classes.shape[1])
    probabilities = (top.logits - top.log_sum_exp.unsqueeze(1)).exp()
    return Prediction(top.classes.reshape(shape), probabilities.reshape(shape))

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.metrics.pairwise import cosine_similarity, paired_cosine_distances
from sklearn.neighbors import NearestNeighbors

from largemargin.evaluation import (
    Roc,
    _all_pairs,
    compare_all_pairs,
    eer,
    recall_at_1,
    tar_at_far,
    verify_pairs,
)


def clusters(count, classes, width=8, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    return random.normal(size=(classes, width))[labels] + random.normal(size=(count, width)), labels


def listed_pairs(embeddings, labels):
    rows, columns = np.triu_indices(len(labels), 1)
    return labels[rows] == labels[columns], cosine_similarity(embeddings)[rows, columns]


def sklearn_eer(same, scores):
    far, tar, _ = roc_curve(same, scores)
    return brentq(lambda rate: 1 - rate - np.interp(rate, far, tar), -1e-9, 1, xtol=1e-14)


def sklearn_recall(embeddings, labels):
    nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(embeddings).kneighbors()[1]
    return np.mean((labels[nearest[:, 0]] == labels)[np.bincount(labels)[labels] > 1])


@pytest.fixture(params=["listed", "counted"])
def small_blocks(request, monkeypatch):
    # With blocks of 32, a few hundred rows have pure, mixed and ragged blocks.
    monkeypatch.setattr(_all_pairs, "_BLOCK", 32)
    if request.param == "counted":
        monkeypatch.setattr(_all_pairs, "_LISTED_UP_TO", 0)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), max_size=40))
def test_curve_of_tied_scores_is_sklearns(pairs):
    scores, same = map(np.array, zip(*pairs, (3, True), (2, False), strict=True))

    roc = Roc.from_scores(scores, same)

    expected = roc_curve(same, scores, drop_intermediate=False)
    np.testing.assert_array_equal((roc.far, roc.tar, roc.thresholds), expected)
    assert roc.auc == pytest.approx(roc_auc_score(same, scores))
    assert roc.eer == pytest.approx(sklearn_eer(same, scores), abs=1e-9)
    for far in (0, 0.1, 0.25, 1):
        assert roc.tar_at_far(far) == expected[1][expected[0] <= far].max()
        assert np.mean(scores[same] >= roc.threshold_at_far(far)) == roc.tar_at_far(far)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("classes", [2, 12, 150])  # 150 leaves some classes with one sample
def test_all_pairs_agree_with_sklearn(classes):
    embeddings, labels = clusters(301, classes)
    same, scores = listed_pairs(embeddings, labels)
    far, tar, _ = roc_curve(same, scores, drop_intermediate=False)

    pairs = compare_all_pairs(embeddings, labels)

    assert (pairs.roc.same_pairs, pairs.roc.different_pairs) == (same.sum(), (~same).sum())
    assert pairs.roc.eer == pytest.approx(sklearn_eer(same, scores), abs=1e-9)
    assert pairs.roc.auc == pytest.approx(roc_auc_score(same, scores), abs=1e-6)
    assert pairs.roc.tar_at_far(0.01) == tar[far <= 0.01].max()
    assert pairs.recall_at_1 == sklearn_recall(embeddings, labels)
    edges, *histograms = pairs.roc.angle_histograms(bins=30)
    for counts, kind in zip(histograms, (same, ~same), strict=True):
        np.testing.assert_array_equal(counts, np.histogram(np.arccos(scores[kind]), edges)[0])


@pytest.mark.usefixtures("small_blocks")
def test_binary_codes_keep_their_ties():
    embeddings, labels = clusters(200, 5, width=16)
    codes = np.sign(embeddings)

    roc = compare_all_pairs(codes, labels).roc

    expected = roc_curve(*listed_pairs(codes, labels), drop_intermediate=False)
    np.testing.assert_array_equal((roc.far, roc.tar, roc.thresholds), expected)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("value", [0.0, 0.37])
def test_collapsed_features_score_at_chance(value):
    pairs = compare_all_pairs(np.full((101, 7), value), np.arange(101) % 4)

    assert (pairs.roc.eer, pairs.roc.tar_at_far(0.1), pairs.recall_at_1) == (0.5, 0, 0)


def test_shortcuts_take_tensors_and_names_and_ignore_length_and_autocast():
    embeddings, labels = clusters(120, 6)
    same, scores = listed_pairs(embeddings, labels)
    far, tar, _ = roc_curve(same, scores, drop_intermediate=False)
    huge = torch.tensor(embeddings * 1e30, dtype=torch.float32, requires_grad=True)
    names = [f"class {label}" for label in labels]

    with torch.autocast("cpu"):
        assert eer(huge, names) == pytest.approx(sklearn_eer(same, scores))
        assert tar_at_far(huge, torch.tensor(labels), 0.05) == tar[far <= 0.05].max()
    assert recall_at_1(embeddings[::-1], labels[::-1]) == sklearn_recall(embeddings, labels)


def test_thinned_curve_keeps_real_points_from_end_to_end():
    roc = compare_all_pairs(*clusters(200, 5)).roc

    far, tar = roc.thinned(50)

    assert len(far) <= 50
    assert (far[0], far[-1]) == (0, 1)
    assert list(tar) == [roc.tar_at_far(rate) for rate in far]


def test_each_fold_is_judged_by_the_best_threshold_of_the_others():
    random = np.random.default_rng(0)
    same, folds = np.arange(200) % 2 == 0, np.arange(200) // 20
    first = random.normal(size=(200, 6))
    second = first * same[:, None] + random.normal(size=(200, 6))
    scores = 1 - paired_cosine_distances(first, second)

    result = verify_pairs(first, second, same, folds)

    expected = []
    for fold in range(10):
        rest = folds != fold
        falling = np.sort(scores[rest])[::-1]
        best = max(
            (falling[1:] + falling[:-1]) / 2,
            key=lambda threshold: np.sum((scores[rest] >= threshold) == same[rest]),
        )
        expected.append(np.mean((scores[~rest] >= best) == same[~rest]))
    assert result.fold_accuracies == tuple(expected)
    assert result.accuracy == pytest.approx(np.mean(expected))
    assert result.standard_error == pytest.approx(np.std(expected) / 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eer(np.eye(3), [0, 1]), r"labels must have shape \(3,\)"),
        (lambda: eer(np.ones(3), [0, 0, 1]), r"shape \(N, D\)"),
        (lambda: eer(np.eye(3), [0, 0, 0]), "3 samples in 1 classes"),
        (lambda: eer(np.eye(3), [0, 1, 2]), "a class with two samples"),
        (lambda: eer([[1, 0], [0, 1], [np.nan, 1]], [0, 0, 1]), r"embeddings\[2\] is not finite"),
        (lambda: tar_at_far(np.eye(3), [0, 0, 1], 5), "from 0 to 1"),
        (lambda: Roc.from_scores([1, 2], [1, -1]), "only True and False"),
        (lambda: Roc.from_scores([1, 2], [1, 1]), "got 2 and 0"),
        (lambda: Roc.from_scores([1, np.nan], [1, 0]), r"scores\[1\] is not finite"),
        (lambda: Roc.from_scores([1, 9], [1, 0]).angle_histograms(), "need cosine scores"),
        (lambda: verify_pairs(np.eye(2), np.eye(2), [1, 0], [0, 0]), "two folds or more"),
        (lambda: verify_pairs(np.eye(2), np.eye(3), [1, 0], [0, 1]), "the same shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity

from largemargin.evaluation import Roc, _scoring, score_trials

RANDOM = np.random.default_rng(0)
VECTORS, COHORT = RANDOM.normal(1, 2, size=(150, 16)), RANDOM.normal(1, 3, size=(40, 16))
FIRST, SECOND = RANDOM.integers(5, 150, size=(2, 1100))


@pytest.mark.parametrize(("p", "miss", "accept"), [(0.01, 1, 1), (0.05, 10, 1), (0.9, 1, 2)])
def test_min_dcf_is_the_least_cost_of_any_threshold(p, miss, accept):
    same = np.arange(400) % 4 == 0
    scores = (np.random.default_rng(1).normal(size=400) + 3 * same).round(1)  # With ties.
    costs = [
        miss * p * (scores[same] < t).mean() + accept * (1 - p) * (scores[~same] >= t).mean()
        for t in [*scores, np.inf]
    ]

    cost = Roc.from_scores(scores, same).min_dcf(p, miss_cost=miss, false_accept_cost=accept)

    assert cost == pytest.approx(min(costs) / min(miss * p, accept * (1 - p)))


def test_useless_scores_cost_1_and_a_prior_must_be_a_probability():
    roc = Roc.from_scores([0.1, 0.9], [True, False])

    assert roc.min_dcf() == roc.min_dcf(0.99) == 1
    with pytest.raises(ValueError, match="p_target"):
        roc.min_dcf(1)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-11), ("f4", 1e-4)])
@pytest.mark.parametrize("top", [10, 40, 300])
@pytest.mark.parametrize("mean", [None, COHORT.mean(0)])
def test_scores_match_a_trial_by_trial_computation(monkeypatch, dtype, tolerance, top, mean):
    monkeypatch.setattr(_scoring, "_COSINES", 1)  # Several blocks.
    shift = 0 if mean is None else mean
    cosines = cosine_similarity(VECTORS - shift)
    highest = np.sort(cosine_similarity(VECTORS - shift, COHORT - shift))[:, -top:]
    expected = [
        sum((cosines[a, b] - highest[side].mean()) / highest[side].std() for side in (a, b)) / 2
        for a, b in zip(FIRST[:99], SECOND[:99], strict=True)
    ]
    trials = (VECTORS.astype(dtype), FIRST, SECOND)

    plain = score_trials(*trials, mean=mean)
    normalised = score_trials(*trials, cohort=COHORT, top=top, mean=mean)

    np.testing.assert_allclose(plain, cosines[FIRST, SECOND], atol=tolerance)
    np.testing.assert_allclose(normalised[:99], expected, atol=tolerance)


def test_a_cohort_that_holds_scored_embeddings_is_reported(caplog):
    score_trials(VECTORS, [0, 1], [2, 50], cohort=VECTORS[:20])

    assert "holds 3 of the scored" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"first": -FIRST}, "first must hold row numbers from 0 to 149"),
        ({"second": SECOND[1:]}, r"second must have shape \(1100,\)"),
        ({"cohort": COHORT[:, 1:]}, "width, 16, got 15"),
        ({"cohort": COHORT, "top": 1}, "2 or more"),
        ({"cohort": COHORT[[0] * 9]}, "are all equal"),
        ({"mean": [1, 2]}, r"mean must have shape \(16,\)"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        score_trials(VECTORS, **{"first": FIRST, "second": SECOND} | options)

import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import cosine_similarity

from largemargin.evaluation import OpenSet, _search, nearest, search_open_set


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Several blocks on each side, of which the last is short."""
    for name, size in {"_QUERIES": 16, "_ROWS": 64, "_RUN": 4}.items():
        monkeypatch.setattr(_search, name, size)


def clusters(classes, count, seed):
    centres = np.random.default_rng(0).normal(size=(200, 8))
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    vectors = centres[labels] + 0.4 * random.normal(size=(count, 8))
    return vectors * random.uniform(0.1, 9, size=(count, 1)), labels


@pytest.mark.parametrize("count", [3, 50])  # Fewer queries than features take another path.
@pytest.mark.parametrize("k", [1, 5, 70, 201])
def test_nearest_is_a_full_sort(count, k):
    queries, gallery = clusters(9, count, 1)[0], clusters(9, 201, 2)[0]
    cosines = cosine_similarity(queries, gallery)

    found = nearest(queries, gallery, k)

    np.testing.assert_array_equal(found.rows, (-cosines).argsort(1)[:, :k])
    np.testing.assert_allclose(found.cosines, -np.sort(-cosines)[:, :k], atol=1e-12)


def test_a_read_only_half_precision_file_is_searched_and_left_as_it_is(tmp_path):
    gallery = clusters(200, 150, 1)[0].astype(np.float16)
    np.save(tmp_path / "gallery.npy", gallery)
    queries = torch.tensor(gallery[[149, 0, 70]]).bfloat16()

    found = nearest(queries, np.load(tmp_path / "gallery.npy", mmap_mode="r"))

    assert found.rows.flatten().tolist() == [149, 0, 70]
    assert found.cosines.dtype == torch.float32


@pytest.mark.parametrize("enrolled", [1, 3, 100])
def test_misses_and_false_alarms_match_their_definitions(enrolled):
    (queries, labels), (gallery, known) = clusters(2 * enrolled, 90, 1), clusters(enrolled, 300, 2)
    cosines = cosine_similarity(queries, gallery)
    best, right, mated = cosines.max(1), known[cosines.argmax(1)] == labels, np.isin(labels, known)

    result = search_open_set(queries, labels.astype(str), gallery, known.astype(str))

    assert result.rank_1 == pytest.approx(right[mated].mean())
    for rate in (0, 0.05, 0.3, 1):
        allowed = [t for t in [*best, 2] if (best[~mated] >= t).mean() <= rate]
        least = min(1 - (right & (best >= t))[mated].mean() for t in allowed)
        assert result.misses_at(rate) == pytest.approx(least)
        assert (result.strangers >= result.threshold_at(rate)).mean() <= rate


def test_a_tie_with_another_class_is_a_miss():
    result = search_open_set(np.ones((5, 7), "f4"), [0, 1, 2, 3, 200], np.ones((99, 7)), range(99))

    assert (result.rank_1, result.misses_at(1)) == (0, 1)


def test_a_threshold_lets_through_exactly_the_stated_share():
    result = OpenSet(np.empty(0), np.arange(100) / 100)

    assert (result.strangers >= result.threshold_at(0.29)).sum() == 29


ONE, NAN = np.ones((70, 2)), np.where(np.arange(70)[:, None] == 66, np.nan, [[1, 1]])
MISTAKES = {
    "k must be from 1 to the gallery's 70": lambda: nearest(ONE, ONE, 71),
    "one width, got 3 and 2": lambda: nearest(np.ones((1, 3)), ONE),
    r"queries\[66\] is not finite": lambda: nearest(NAN, ONE),
    r"gallery\[66\] is not": lambda: search_open_set(ONE, range(70), NAN, range(70, 0, -1)),
    "both be names": lambda: search_open_set(ONE, ["0"] * 70, ONE, [0] * 70),
    "False alarms need": lambda: search_open_set(ONE, [0] * 70, ONE, [0] * 70).misses_at(0.1),
    "Misses need": lambda: search_open_set(ONE, [1] * 70, ONE, [0] * 70).misses_at(0.1),
    "share from 0 to 1": lambda: OpenSet(np.ones(1), np.ones(1)).misses_at(5),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()

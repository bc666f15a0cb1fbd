import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from largemargin.gallery import Gallery, _gallery, _segments


def units(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def people(classes, count, seed, width=24):
    """Classes of unequal spread."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(classes), count)
    noise = rng.uniform(0.3, 0.6, (classes, 1))[labels] * rng.normal(size=(len(labels), width))
    return rng.normal(size=(classes, width))[labels] + noise, labels


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def gallery(tmp_path):
    made = Gallery.create(tmp_path / "gallery", 24)
    made.add(*people(12, 3, 0))
    return made


EDITS = st.lists(
    st.one_of(
        st.dictionaries(st.integers(0, 19), st.sampled_from(["a", "bb", "ünï"]), min_size=1),
        st.sampled_from(["a", "bb", "row3"]),
    ),
    min_size=1,
    max_size=5,
)


@settings(max_examples=15)
@given(EDITS)
def test_any_edits_search_as_the_samples_that_remain(tmp_path_factory, monkeypatch, edits):
    monkeypatch.setattr(_segments, "MOST_ROWS", 8)
    vectors, queries = np.split(np.random.default_rng(0).normal(size=(25, 6)), [20])
    path, kept = tmp_path_factory.mktemp("gallery"), {}
    Gallery.create(path, 6)
    for edit in edits:
        if isinstance(edit, dict):
            Gallery(path).add(vectors[list(edit)], list(edit.values()), [f"row{i}" for i in edit])
            kept |= edit
        elif gone := [i for i, label in kept.items() if edit in (label, f"row{i}")]:
            assert Gallery(path).remove(edit) == len(gone)
            kept = {i: label for i, label in kept.items() if i not in gone}

    rows, labels = np.array(list(kept)), np.array(list(kept.values()))
    assert Gallery(path).classes() == {label: sum(labels == label) for label in kept.values()}
    listed = json.loads((path / "gallery.json").read_text())
    assert len(files(path)) == 1 + 2 * (len(listed["samples"]) + len(listed["means"]))
    if kept:
        found, classes = Gallery(path).search(queries, top=3), np.unique(labels)
        means = units(np.stack([units(vectors[rows[labels == c]]).mean(0) for c in classes]))
        cosines = units(queries) @ means.T
        assert found.classes.tolist() == classes[cosines.argmax(1)].tolist()
        np.testing.assert_allclose(found.scores, cosines.max(1), atol=1e-5)
        order = (-queries @ units(vectors[rows]).T).argsort(1)[:, :3]
        assert found.nearest_names.tolist() == [[f"row{i}" for i in row] for row in rows[order]]
        assert found.nearest_classes.tolist() == labels[order].tolist()


@pytest.mark.parametrize(("classes", "count"), [(100, 4), (1000, 2), (3000, 1)])
@pytest.mark.parametrize("share", [0.05, 0.2])
def test_strangers_get_an_answer_about_as_often_as_stated(tmp_path, classes, count, share):
    gallery = Gallery.create(tmp_path / "gallery", 24)
    gallery.add(*people(classes, count, 0))

    found = gallery.search(people(4000, 1, 1)[0], false_alarms=share)

    assert 0.3 * share < np.mean(found.predictions != "") < 1.2 * share


def test_enrolled_classes_are_found(tmp_path):
    vectors, labels = people(50, 5, 0)
    gallery = Gallery.create(tmp_path / "gallery", 24)
    gallery.add(np.delete(vectors, np.s_[::5], 0), np.delete(labels, np.s_[::5]))

    assert np.mean(gallery.search(vectors[::5]).predictions == labels[::5].astype(str)) > 0.9


def test_too_little_data_is_said(gallery, caplog):
    query = people(12, 3, 0)[0][:1]
    gallery.search(query)
    assert not caplog.text

    gallery.search(query, false_alarms=0.001)
    assert "too little data to hold false alarms at 0.001" in caplog.text

    gallery.remove(map(str, range(1, 12)))
    assert gallery.search(query).predictions == [""]
    assert "two classes at least" in caplog.text
    assert gallery.search(query, threshold=0.5).predictions == ["0"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: g.add(np.ones((1, 24)), ["a"], model="other"), "model other"),
        (lambda g: g.search(np.ones((1, 24)), model="other"), "model other"),
        (lambda g: g.add(np.ones((1, 5)), ["a"]), r"shape \(N, 24\)"),
        (lambda g: g.add(np.full((1, 24), np.nan), ["a"]), "not finite"),
        (lambda g: g.add(np.ones((1, 24)), [""]), "needs a label"),
        (lambda g: g.add(np.ones((2, 24)), ["a"]), "2 embeddings, 1 labels"),
        (lambda g: g.remove(["1", "nobody"]), "called 'nobody'"),
        (lambda g: g.search(np.ones((1, 24)), false_alarms=5), "below 1"),
    ],
)
def test_a_mistake_changes_nothing(gallery, edit, message):
    before = files(gallery.path)

    with pytest.raises(ValueError, match=message):
        edit(gallery)
    assert files(gallery.path) == before


def test_an_interrupted_edit_leaves_the_old_gallery(gallery, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = files(gallery.path)
    monkeypatch.setattr(_gallery, "write_json", interrupt)

    with pytest.raises(KeyboardInterrupt):
        gallery.add(*people(20, 2, 1))
    assert files(gallery.path) == before


def test_edits_through_two_objects_both_count(gallery):
    other = Gallery(gallery.path)

    gallery.add(np.ones((1, 24)), ["first"])
    other.add(-np.ones((1, 24)), ["second"])

    assert {"first", "second"} <= gallery.classes().keys()


def test_other_folders_and_later_formats_are_refused(gallery):
    with pytest.raises(FileExistsError, match="new or empty"):
        Gallery.create(gallery.path.parent, 4)
    file = gallery.path / "gallery.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="version 99"):
        Gallery(gallery.path)


def test_a_gallery_of_format_1_opens_and_grows(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "fixtures/gallery_v1", tmp_path / "gallery")

    Gallery(path).add([[0, 0, 1]], ["up"], model="compass")
    found = Gallery(path).search([[9, 1, 0], [0, 1, 9]], model="compass", top=1, threshold=0.9)

    assert found.predictions.tolist() == ["east", "up"]
    assert found.nearest_names[0, 0] == "a"

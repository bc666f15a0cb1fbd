import unicodedata

import pytest

from largemargin.evaluation import read_pairs

CLEAN = "2\t1\nZoë\t1\t2\nZoë\t1\tBo\t3\nBo\t3\t10\nBo\t10\tZoë\t2\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "pairs.txt").write_bytes(text.encode(encoding))
    return read_pairs(tmp_path / "pairs.txt")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        *(CLEAN.replace("\t", separator) for separator in (" ", "   ", ",", "; ", "|")),
        CLEAN.replace("\t", ",").replace("Bo", '"Bo"').replace("\n", ",,\n,,,\n"),
        CLEAN.replace("\t3\n", "\t3.0\n"),
        "My pairs, version 2\n\n" + CLEAN + "# the end\n",
        unicodedata.normalize("NFD", CLEAN),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, text):
    pairs = read(tmp_path, text)

    assert pairs.first == (("Zoë", 1), ("Zoë", 1), ("Bo", 3), ("Bo", 10))
    assert pairs.second == (("Zoë", 2), ("Bo", 3), ("Bo", 10), ("Zoë", 2))
    assert pairs.same.tolist() == [True, False, True, False]
    assert pairs.folds.tolist() == [0, 0, 1, 1]


def test_tab_separated_names_may_hold_spaces_and_commas(tmp_path):
    assert read(tmp_path, CLEAN.replace("Bo", "Bo Li, Jr")).first[2] == ("Bo Li, Jr", 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line that gives the number of folds"),
        (CLEAN[4:], "no line that gives the number of folds"),
        (CLEAN.rsplit("Bo", 1)[0], "4 in all, but holds 3"),
        (CLEAN.replace("\t10\n", "\tten\n"), "line 4: expected 'name i j'"),
        ("2 1\na 1 2\nb 1 2\na 1 b 1\na 2 b 2", "fold 1 must have 1 same-class pairs, got 2"),
    ],
)
def test_a_broken_list_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        read(tmp_path, CLEAN, "cp1252")
    assert read(tmp_path, CLEAN, "utf-16").first[0] == ("Zoë", 1)


def test_images_are_found_by_class_and_number(tmp_path):
    pairs = read(tmp_path, CLEAN)
    classes = ["Bo", "Bo", "Zoe\u0308", "Zoe\u0308"]
    paths = ["Bo/Bo_0010.jpg", "Bo/Bo_0003.jpg", "z/2024_1.JPG", "z/2024_2.JPG"]

    first, second = pairs.rows(classes, paths)

    assert (first.tolist(), second.tolist()) == ([2, 2, 1, 0], [3, 1, 0, 3])
    with pytest.raises(ValueError, match=r"no file such as Bo/Bo_0010\.jpg"):
        pairs.rows(classes[1:], paths[1:])
    with pytest.raises(ValueError, match=r"both Bo/Bo_0003\.jpg and Bo/3\.png"):
        pairs.rows([*classes, "Bo"], [*paths, "Bo/3.png"])


@pytest.mark.parametrize(
    ("top", "row", "words"),
    [
        ("", "{0} {1} {2}\n", "10"),
        ("", "{2}\t{0}\t{1}\n", ("1", "-1")),
        (",left,right,same\n", "{3},faces/{0},./faces/{1},{2}\n", ("True", "False")),
        ("My pairs\n", "{0};{1};{2}\n", ("target", "nontarget")),
    ],
)
def test_pairs_of_paths_get_folds_with_both_kinds(tmp_path, top, row, words):
    paths = ["a/1.png", "a/2.png", "b/1.png", "b/2.png"]
    listed = [(0, 1), (2, 3), (0, 2), (1, 3)]
    lines = (row.format(paths[i], paths[j], words[n // 2], n) for n, (i, j) in enumerate(listed))

    pairs = read(tmp_path, top + "".join(lines))

    assert list(zip(*pairs.rows([""] * 4, paths), strict=True)) == listed
    assert pairs.same.tolist() == [True, True, False, False]
    assert pairs.folds.tolist() == [0, 1, 0, 1]


def test_a_fold_column_is_obeyed_and_an_unclear_path_refused(tmp_path):
    pairs = read(tmp_path, "fold,a,b,same\n1,1.png,2.png,1\n0,1.png,3.png,0\n1,2.png,3.png,0\n")

    assert pairs.folds.tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match=r"could be both a/1\.png and b/1\.png"):
        pairs.rows(["a", "b"], ["a/1.png", "b/1.png"])

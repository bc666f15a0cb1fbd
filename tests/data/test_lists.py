import pytest
from PIL import Image

from largemargin.training import load_samples, load_splits

NAMES = ["a/1.png", "a/my photo.JPG", "b/é.png"]
LABELS = ["tabby cat", "tabby cat", "dog"]


@pytest.fixture
def write_list(tmp_path):
    for shade, name in enumerate([*NAMES, "b/x,y.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (2, 2), shade).save(tmp_path / name)

    def write(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return tmp_path / "list.csv"

    return write


@pytest.mark.parametrize(
    ("top", "row"),
    [
        ("", "{0},{1}\n"),
        ("", "{0} {1}\n"),
        ("", "{1}\t{0}\r\n"),
        ("\ufeffpath,label\n", '"{0}", "{1}"\n'),
        ("My images, 2024\n\nFile;Class\n", " {0} ; {1} ;;\n;;;\n"),
        ("sep=|\n# a comment\n", "{0}|{1}\n\n"),
        (",Label,width,image\n", "7,{1},640,{0}\n"),
        ("", "file,kind\n{0},{1}\n"),
    ],
)
def test_layouts_give_the_same_samples(write_list, top, row):
    file = write_list(top + "".join(map(row.format, NAMES, LABELS)))

    samples, _ = load_samples(file)

    assert list(samples.inputs) == [str(file.parent / name) for name in NAMES]
    assert list(samples.label_names) == LABELS


def test_separator_inside_quotes_and_windows_paths(write_list):
    samples, _ = load_samples(write_list('"b/x,y.png","dog, big"\na\\1.png,cat\n'))

    assert list(samples.names) == ["b/x,y.png", "a/1.png"]
    assert list(samples.label_names) == ["dog, big", "cat"]


def test_paths_alone_are_unlabelled_samples(write_list):
    samples, _ = load_samples(write_list("\n".join(NAMES)))

    assert (list(samples.names), samples.class_names) == (NAMES, [])


def test_paths_may_be_relative_to_the_working_folder(write_list, tmp_path, monkeypatch):
    file = write_list("a/1.png 0\nb/é.png 1\n").rename(tmp_path / "b" / "list.txt")
    monkeypatch.chdir(tmp_path)

    assert len(load_samples(file)[0]) == 2


def test_accents_may_be_composed_or_not(write_list, tmp_path):
    samples, _ = load_samples(write_list("b/e\u0301.png,dog\n"))

    assert (tmp_path / "b" / "é.png").samefile(samples.inputs[0])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (("3.0", "12.0"), ["3", "12"]),
        (("3.00E+00", "1.200000e+01"), ["3", "12"]),
        (("1.0", "1.5"), ["1.0", "1.5"]),
        (("007", "12"), ["007", "12"]),
    ],
)
def test_whole_numbers_saved_as_floats_name_the_same_classes(write_list, labels, classes):
    samples, _ = load_samples(write_list("a/1.png,{}\nb/é.png,{}\n".format(*labels)))

    assert samples.class_names == classes


def test_split_column_is_obeyed(write_list):
    text = "path,split,label\na/1.png,Train,a\na/my photo.JPG,test,a\nb/é.png,train,b\n"

    assert list(load_splits(write_list(text)).test.names) == ["a/my photo.JPG"]


def test_repeated_row_cannot_land_in_both_splits(write_list):
    assert len(load_samples(write_list("a/1.png,a\nb/é.png,b\na/1.png,a\n"))[0]) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line names an image"),
        ("a/1.png,a\nb/é.png,\n", "line 2: b/é.png has no label"),
        ("a/1.png,a\nb/é.png,#N/A\n", "line 2: b/é.png has no label, only '#N/A'"),
        ("a/1.png,NaN\nb/é.png,1\n", "line 1: a/1.png has no label"),
        ("a/1.png,\uff11\nb/é.png,1\n", "look like one class"),
        ("a/1.png,a\nb/2.png,b\n", r"no such image: .*2\.png \(line 2\)"),
        ("a/1.pgn,a\na/1.png,a\n", "line 1: expected an image's path"),
        ("a/1.png,a\nTotal,1\n", "line 2: expected an image's path"),
        ("a/1.png,a\na/1.png,b\n", "lines 1 and 2 disagree"),
        ("a/1.png,a,5\nb/é.png,b,6\n", "several columns could hold the label"),
        ("path,label\na/1.png,dog,big\n", "line 2 has more cells than the header"),
        ("a/1.png,Cat\nb/é.png,cat\n", "'Cat' and 'cat' look like one class"),
        ("a/1.png,1.0\nb/é.png,1\n", "look like one class"),
        ("path,label,split\na/1.png,a,extra\n", "line 2: the split must be"),
    ],
)
def test_ambiguous_or_wrong_lists_name_the_cause(write_list, text, message):
    with pytest.raises(ValueError, match=message):
        load_samples(write_list(text))


def test_other_encodings_are_refused_by_name(write_list):
    with pytest.raises(ValueError, match="not UTF-8"):
        load_samples(write_list("b/é.png,b\n", "cp1252"))


@pytest.mark.parametrize(
    ("top", "row"),
    [
        ("", "{1} {0}\n"),
        ("Class list\n", "{0}  {1}\n"),
        ("path label camera\n", "{0} {1} {2}\n"),
        ("# label path\n", "{1} {0}\n"),
        ("", "{2}\t{1}\t{0}\n"),
        (",image,breed\n", "{2},{0},{1}\n"),
        ("id,image,breed,width\n", "x{2},{0},{1},64{2}\n"),
        ('"image"\t"label"\n', '"{2}"\t"{0}"\t"{1}"\n'),
        ("path,label,note\n", '{0},{1},"never closed\n'),
        ("path,label,note\n", '{0},{1},"two\nlines"\n'),
        ("path,label\n", '{0},"{1}\n'),
        ("| path | label |\n|---|---|\n", "| {0} | {1} |\n"),
    ],
)
def test_columns_are_told_apart(write_list, top, row):
    file = write_list(top + "".join(map(row.format, NAMES, LABELS, range(3))), "utf-16")

    samples, _ = load_samples(file)

    assert (list(samples.names), list(samples.label_names)) == (NAMES, LABELS)


@pytest.mark.parametrize("label", ["nan", "NA", "<NA>", "NULL", "None", "-", "?", "#VALUE!"])
def test_a_missing_label_does_not_become_a_class(write_list, label):
    with pytest.raises(ValueError, match=r"line 2: .* has no label"):
        load_samples(write_list(f"a/1.png,cat\nb/é.png,{label}\n"))


def test_signs_are_classes_among_other_signs(write_list):
    assert load_samples(write_list("#,a/1.png\n?,b/é.png\n"))[0].class_names == ["#", "?"]


def test_an_unnamed_number_does_not_join_the_label(write_list):
    with pytest.raises(ValueError, match="several columns"):
        load_samples(write_list("a/1.png cat 1\nb/é.png cat 2\nb/x,y.png dog 1\n"))


def test_a_column_of_truth_values_divides_the_list(write_list):
    text = "path,is_valid,kind\na/1.png,False,a\na/my photo.JPG,True,a\nb/é.png,False,b\n"

    assert list(load_splits(write_list(text)).test.names) == ["a/my photo.JPG"]


def test_a_path_spelled_twice_is_one_training_sample(write_list, tmp_path):
    text = f"./a/1.png,a,test\nb/é.png,b,train\n{tmp_path}/b/../a/1.png,a,train\n"

    assert len(load_samples(write_list(text), "train")[0]) == 2
    assert len(load_samples(write_list(text), "all")[0]) == 2

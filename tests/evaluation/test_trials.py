import pytest

from largemargin.evaluation import read_trials

NAMES = [f"wav/id{row // 2}/clip/0{row % 2}.wav" for row in range(6)]
TRIALS = [(0, 1, True), (5, 0, False), (2, 3, True), (1, 4, False)]


@pytest.fixture
def read(tmp_path):
    def read(text, names=NAMES, encoding="utf-8"):
        (tmp_path / "trials.txt").write_text(text, encoding)
        return read_trials(tmp_path / "trials.txt", names)

    return read


def listing(line, spell=str):
    return "\n".join(
        line.format(a=spell(NAMES[a]), b=spell(NAMES[b]), row=row, bit=int(same), word=word)
        for row, (a, b, same) in enumerate(TRIALS)
        for word in ["target" if same else "nontarget"]
    )


@pytest.mark.parametrize(
    "text",
    [
        listing("{bit} {a} {b}"),
        listing("{a}\t{b}\t{word}\r\n"),
        listing("{a} {b} 0.{row}5 {word}"),
        "label,test,enrol\n" + listing("{bit},{b},{a}"),
        "The test trials\n" + listing("{bit}  {a}  {b} "),
        ",enrol,test,label\n" + listing("{row},{a},{b},{bit}.0,"),
        listing("{bit} {a} {b}", lambda name: name.removeprefix("wav/")),
        listing("{bit} {a} {b}", lambda name: name.removesuffix(".wav")),
        listing("{bit};{a};{b}", lambda name: f"D:/voices/{name}".replace("/", "\\")),
    ],
)
def test_every_dialect_gives_the_same_trials(read, text):
    trials = read(text, encoding="utf-16")

    assert list(zip(trials.first, trials.second, trials.same, strict=True)) == TRIALS


def test_a_list_may_have_no_labels_and_embeddings_no_suffixes(read):
    trials = read("enrol test\n" + listing("{a} {b}"), [name[:-4] for name in NAMES])

    assert (trials.first.tolist(), trials.same) == ([0, 5, 2, 1], None)
    assert trials.listed[1].tolist() == [NAMES[5], NAMES[0]]


def test_names_may_be_row_numbers_unless_they_could_be_the_labels(read):
    assert read("1 0 1\n0 2 7", range(9)).second.tolist() == [1, 7]
    assert read("0 1 target\n1 0 nontarget", range(9)).same.tolist() == [True, False]
    with pytest.raises(ValueError, match="line 1: cannot tell the names from the label"):
        read("1 0 1\n0 1 0", range(9))


@pytest.mark.parametrize("line", [1, 3, 5])
@pytest.mark.parametrize(
    ("form", "bad", "message"),
    [
        ("{a} {b} {word}", f"{NAMES[0]} {NAMES[1]} traget", "the label must be.*'traget'"),
        ("{bit} {a} {b}", f"2 {NAMES[0]} {NAMES[1]}", "the label must be.*'2'"),
        ("{bit} {a} {b}", f"1 {NAMES[0]} id9/clip/00.wav", "no embedding is named 'id9/"),
        ("{bit} {a} {b}", f"1 {NAMES[0]} id0/clip/00.mp3", "no embedding is named 'id0/"),
        ("{bit} {a} {b}", "1 ann bo", "no embedding is named 'ann'"),
        ("{a} {b}", "ann bo", "no embedding is named 'ann'"),
        ("{bit} {a} {b}", f"1 {NAMES[0]} clip/01.wav", "'clip/01.wav' could be both"),
        ("{bit} {a} {b}", f"{NAMES[0]} {NAMES[1]}", "expected 3 fields"),
    ],
)
def test_a_bad_trial_is_an_error_that_gives_its_line(read, line, form, bad, message):
    lines = listing(form).splitlines()
    lines.insert(line - 1, bad)

    with pytest.raises(ValueError, match=rf"trials\.txt: line {line}: {message}"):
        read("\n".join(lines))


def test_a_name_that_two_embeddings_have_is_ambiguous(read):
    with pytest.raises(
        ValueError, match=r"line 1: 'a' could be both 'a' \(row 0\) and 'a' \(row 2"
    ):
        read("1 a b", ["a", "b", "a"])

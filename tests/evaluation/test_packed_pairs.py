import pickle
from pathlib import Path

import numpy as np
import pytest

from largemargin.evaluation import read_packed_pairs

# Repeated objects, which a pickle stores once and then refers to.
IMAGES = [b"\xff\xd8 first", b"\x00\x80 second", b"third"] * 8
SAME = [True, False, False] * 4


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "pairs.bin").write_bytes(content)
        return read_packed_pairs(tmp_path / "pairs.bin")

    return read


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(
    "images", [IMAGES, [np.frombuffer(x, "u1")[:, None].copy() for x in IMAGES]]
)
@pytest.mark.parametrize("same", [SAME, list(np.array(SAME)), np.array(SAME, ">i8")])
def test_every_writers_form_gives_the_same_pairs(read, protocol, images, same):
    pairs = read(pickle.dumps((images, same), protocol))

    assert pairs.images == IMAGES
    assert pairs.same.tolist() == SAME
    assert pairs.folds.tolist() == [0, 0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9]


def test_python_2s_strings_are_bytes(read):
    pairs = read(b"\x80\x02](U\x02\xff\xd8q\x01h\x01e]\x88a\x86.")

    assert (pairs.images, pairs.same.tolist()) == ([b"\xff\xd8"] * 2, [True])


def test_a_call_in_the_pickle_is_refused_and_not_made(read, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    with pytest.raises(ValueError, match="which was not run"):
        read(pickle.dumps(([Touches()], [True])))

    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (pickle.dumps((IMAGES, SAME))[:-20], "damaged"),
        (pickle.dumps((IMAGES, SAME[1:])), "24 images and 11 labels"),
        (pickle.dumps((IMAGES, [2] * 12)), "true or false"),
        (pickle.dumps((["a.jpg", "b.jpg"], [True])), "an image is a str"),
        (pickle.dumps((np.array(IMAGES, object), SAME)), "array of type 'O"),
    ],
)
def test_another_file_is_refused(read, content, message):
    with pytest.raises(ValueError, match=rf"pairs\.bin.*{message}"):
        read(content)

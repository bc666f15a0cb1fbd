import numpy as np
import pytest
from PIL import ExifTags, Image

from largemargin.training import ImageFormat, Samples, load_samples, read_image

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], axis=2)
AS_GREY, AS_COLOUR = ImageFormat(1, 4, 6), ImageFormat(3, 4, 6)


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (Image.fromarray(GREY), "8-bit.png"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "16-bit.png"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "16-bit.tif"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "16-bit.pgm"),
        (Image.fromarray(GREY.astype(np.float32) / 255), "float.tiff"),
        (Image.fromarray(GREY).convert("LA"), "alpha.png"),
        (Image.fromarray(GREY).convert("RGB"), "colour.BMP"),
    ],
)
def test_every_way_to_store_a_grey_image_gives_its_pixels(tmp_path, image, name):
    image.save(tmp_path / name)

    np.testing.assert_array_equal(read_image(tmp_path / name, AS_GREY)[0], GREY)
    np.testing.assert_array_equal(read_image(tmp_path / name, AS_COLOUR)[2], GREY)


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("CMYK", "a.tif"), ("P", "a.gif")])
def test_colour_modes_become_rgb(tmp_path, mode, name):
    Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)

    np.testing.assert_array_equal(read_image(tmp_path / name, AS_COLOUR), COLOUR.transpose(2, 0, 1))


def test_black_strokes_on_a_transparent_ground_stay_visible(tmp_path):
    pixels = np.zeros((4, 6, 4), np.uint8)
    pixels[1, :, 3] = 255
    Image.fromarray(pixels).save(tmp_path / "stroke.png")

    assert read_image(tmp_path / "stroke.png", AS_GREY)[0, :, 0].tolist() == [255, 0, 255, 255]


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png"])
def test_exif_rotation_is_applied_to_pixels_and_size(tmp_path, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Turn clockwise to view.
    Image.fromarray(np.rot90(GREY)).save(tmp_path / name, exif=exif, quality=100)

    np.testing.assert_allclose(read_image(tmp_path / name, AS_GREY)[0], GREY, atol=2)
    assert load_samples(tmp_path / name)[0].natural_format() == AS_GREY


def test_floats_of_unknown_range_are_refused(tmp_path):
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "a.tif")

    with pytest.raises(ValueError, match=r"a\.tif.*between 0 and 1"):
        read_image(tmp_path / "a.tif", AS_GREY)


def test_postscript_named_as_an_image_is_not_interpreted(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.png", format="EPS")

    with pytest.raises(ValueError, match="not an image"):
        read_image(tmp_path / "a.png", AS_GREY)


def test_arrays_are_resized_exactly_as_files_are(tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "a.png")
    samples, other = Samples.from_arrays(COLOUR.transpose(2, 0, 1)[None]), ImageFormat(1, 9, 5)

    np.testing.assert_array_equal(
        samples.read([0], other)[0], read_image(tmp_path / "a.png", other)
    )

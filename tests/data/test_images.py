import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from largemargin.training import ImageFormat, Samples, load_samples, load_splits, read_image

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


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone(tmp_path, name, orientation):
    # The rows and columns of the stored picture, as the TIFF standard describes them.
    stored = GREY[
        :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1
    ]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = Image.fromarray(stored.T if orientation > 4 else stored)
    image.save(tmp_path / name, exif=exif, lossless=True)

    np.testing.assert_array_equal(read_image(tmp_path / name, AS_GREY)[0], GREY)
    assert load_samples(tmp_path / name)[0].natural_format().shape[1:] == GREY.shape


def chunk(kind, content):
    return (
        struct.pack(">I", len(content))
        + kind
        + content
        + struct.pack(">I", zlib.crc32(kind + content))
    )


def write_deep_png(path, values, extra=b""):
    """Pillow cannot write 16 bits in colour."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    body = chunk(b"IHDR", header) + extra + chunk(b"IDAT", zlib.compress(rows))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body + chunk(b"IEND", b""))


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_one_bit_depth_serves_the_whole_data_set(tmp_path, bits, channels):
    scenes = np.stack([255 - COLOUR, COLOUR // 5])[..., : 1 if channels < 3 else 3]
    for name, scene in zip(("bright", "dim"), scenes, strict=True):
        values = (scene * ((2**bits - 1) / 255)).round()
        opaque = [np.full((4, 6, 1), 65535)] * (channels % 2 == 0)
        write_deep_png(tmp_path / name / "a.png", np.concatenate([values, *opaque], axis=2))

    splits = load_splits(tmp_path)

    pixels = splits.train.read([0, 1], splits.image_format).permute(0, 2, 3, 1)
    np.testing.assert_array_equal(pixels, np.broadcast_to(scenes, pixels.shape))
    alone = read_image(tmp_path / "dim" / "a.png", splits.image_format)
    np.testing.assert_array_equal(alone[0], scenes[1, ..., 0])
    assert load_samples(tmp_path)[0].levelled(AS_GREY).levels == (0, 2**bits - 1)


def test_one_bright_image_among_many_sets_the_depth(tmp_path):
    for number in range(130):
        values = np.full((1, 1, 1), 4095 if number == 101 else 800 + number)
        write_deep_png(tmp_path / "ab"[number % 2] / f"{number:03d}.png", values)

    splits = load_splits(tmp_path, test_fraction=0)

    assert splits.train.read([0], splits.image_format).item() == round(800 / 4095 * 255)


def test_images_deeper_than_the_models_are_refused(tmp_path):
    write_deep_png(tmp_path / "a.png", GREY[..., None] * np.uint16(256))

    with pytest.raises(ValueError, match=r"between 0 and 4095.* bit depth"):
        read_image(tmp_path / "a.png", ImageFormat(1, 4, 6, levels=(0, 4095)))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_transparent_value_of_16_bits_becomes_white(tmp_path, channels):
    values = np.repeat(GREY[..., None] * np.uint16(257), channels, axis=2)
    write_deep_png(tmp_path / "a.png", values, chunk(b"tRNS", b"\x0a\x0a" * channels))

    assert read_image(tmp_path / "a.png", AS_GREY)[0, 0, :3].tolist() == [0, 255, 20]


def test_white_strokes_on_a_transparent_ground_stay_visible(tmp_path):
    pixels = np.zeros((4, 6, 4), np.uint8)
    pixels[1] = 255
    Image.fromarray(pixels).save(tmp_path / "stroke.png")

    assert read_image(tmp_path / "stroke.png", AS_GREY)[0, :, 0].tolist() == [0, 255, 0, 0]
    assert read_image(tmp_path / "stroke.png", ImageFormat(1, 4, 6, plain=True)).min() == 255


@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"zTXt", b"History\0\0" + zlib.compress(bytes(2**21))),
        chunk(b"iCCP", b"Profile\0\0" + zlib.compress(b"not a profile")),
        chunk(b"eXIf", b"not EXIF"),
        chunk(b"tEXt", b"a\0b")[:-1] + b"?",
    ],
    ids=["huge text", "bad profile", "bad EXIF", "bad checksum"],
)
def test_metadata_does_not_keep_a_picture_from_being_read(tmp_path, extra):
    write_deep_png(tmp_path / "a.png", COLOUR * np.uint16(257), extra)

    np.testing.assert_array_equal(
        read_image(tmp_path / "a.png", AS_COLOUR), COLOUR.transpose(2, 0, 1)
    )


def test_a_colour_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # With its red and blue primaries exchanged, the first channel shows as blue.
    profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "mine".encode("utf-16-be"))
    Image.fromarray(COLOUR).save(tmp_path / "a.png", icc_profile=profile)

    shown = read_image(tmp_path / "a.png", AS_COLOUR).astype(int)

    np.testing.assert_allclose(shown, COLOUR.transpose(2, 0, 1)[::-1], atol=2)


def test_a_deep_tiff_whose_zero_is_white_is_inverted(tmp_path):
    Image.fromarray(GREY * np.uint16(257)).save(tmp_path / "a.tif")
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    content = (tmp_path / "a.tif").read_bytes()
    (tmp_path / "a.tif").write_bytes(content.replace(black_is_zero, white_is_zero))

    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", AS_GREY)[0], 255 - GREY)

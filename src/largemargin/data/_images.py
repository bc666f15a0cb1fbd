"""Decode image files, in whatever mode they were saved, to pixels of one format."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".pbm", ".pgm", ".ppm", ".pnm"),
)
# Pillow picks a decoder by content, and its EPS decoder would run the file in Ghostscript.
_DECODERS = sorted(
    {name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES}
)
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


@dataclass(frozen=True)
class ImageFormat:
    """The shape that every image is brought to before it reaches a model.

    Attributes:
        channels: 1 for grey, 3 for RGB.
        height: Rows of pixels.
        width: Columns of pixels.
    """

    channels: int
    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """``(channels, height, width)``."""
        return self.channels, self.height, self.width


def is_image_name(name: str) -> bool:
    """Return whether a file name has an image's suffix, in any letter case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def read_image(path: str | Path, image_format: ImageFormat) -> np.ndarray:
    """Decode an image file, upright, and stretch it to a format.

    Transparent parts become white, and 16-bit values are scaled to 8 bits.

    Args:
        path: The file.
        image_format: The shape to return.

    Returns:
        ``uint8`` pixels, ``(channels, height, width)``, grey or RGB.

    Raises:
        ValueError: The file is missing, damaged or not an image.
    """
    with _opened(path) as image:
        # A JPEG can be decoded at a fraction of its size, many times faster.
        enough = 2 * max(image_format.height, image_format.width)
        image.draft(None, (enough, enough))
        ImageOps.exif_transpose(image, in_place=True)
        return _conform(_opaque_8_bit(image), image_format)


def reformat(pixels: np.ndarray, image_format: ImageFormat) -> np.ndarray:
    """Bring ``uint8`` pixels ``(C, H, W)`` to a format, exactly as a file of them would be."""
    planes = pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)
    return _conform(Image.fromarray(planes), image_format)


def typical_format(paths: Sequence[str]) -> ImageFormat:
    """Return the files' median size, in colour if any of them is. Reads only their headers."""
    sizes, colour = [], False
    for path in paths:
        with _opened(path) as image:
            # A PNG's EXIF block may follow its pixels, and asking for it would decode them.
            exif = image.getexif() if image.format != "PNG" or "exif" in image.info else None
            turned = exif and exif.get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS
            sizes.append(image.size[::-1] if turned else image.size)
            colour |= image.mode == "P" or Image.getmodebase(image.mode) != "L"
    width, height = map(statistics.median_low, zip(*sizes, strict=True))
    return ImageFormat(3 if colour else 1, height, width)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_DECODERS) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"cannot read {path}: it is damaged or not an image") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {path}: {reason}") from error


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        # Image.convert would clip these at 255 instead of scaling them.
        white = 1 if image.mode == "F" else 65535
        values = np.asarray(image, dtype=np.float32)
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its values do not lie between 0 and {white}")
        return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _conform(image: Image.Image, image_format: ImageFormat) -> np.ndarray:
    channels, height, width = image_format.shape
    image = image.convert("L" if channels == 1 else "RGB")
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.array(image).reshape(height, width, channels).transpose(2, 0, 1)

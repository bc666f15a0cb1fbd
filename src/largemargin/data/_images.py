"""Decode images, however they were saved, to the pixels that a viewer shows, in one format."""

import io
import statistics
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import numpy as np
from PIL import ExifTags, Image, ImageCms

from largemargin.data._depth import Span, deep_values, is_deep, span_of, to_8_bit

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".pbm", ".pgm", ".ppm", ".pnm"),
)
# Pillow picks a decoder by content, and its EPS decoder would run the file in Ghostscript.
_DECODERS = sorted(
    {name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES},
    key=lambda name: (name not in ("JPEG", "PNG"), name),
)
_DAMAGED = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_PICTURE = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
_NEARLY_WHITE = 224
_PHOTOMETRIC = ExifTags.Base.PhotometricInterpretation


@dataclass(frozen=True)
class ImageFormat:
    """The shape that every image is brought to before it reaches a model.

    Attributes:
        channels: 1 for grey, 3 for RGB.
        height: Rows of pixels.
        width: Columns of pixels.
        levels: The values that are black and white in images of more than 8 bits, such as
            ``(0, 4095)``. None means 16 bits for integers, and 0 to 1 for floats.
        plain: Whether to ignore colour profiles and make every transparent ground white, as the
            models of format version 1 expect.
        crop: None stretches an image of another size. A number keeps its aspect ratio: it takes
            the largest middle part of this format's shape, and of that this share of each side.
        bicubic: Whether to scale with a bicubic filter, and not a bilinear one.
    """

    channels: int
    height: int
    width: int
    levels: tuple[float, float] | None = field(default=None, compare=False)
    plain: bool = field(default=False, compare=False)
    crop: float | None = None
    bicubic: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """``(channels, height, width)``."""
        return self.channels, self.height, self.width


class StoredImage(Protocol):
    """An image that lies elsewhere than in a file of its own. Its ``str`` says where."""

    def load(self) -> bytes | np.ndarray:
        """Return the bytes of an image file, or ``uint8`` pixels ``(C, H, W)``."""


@dataclass(frozen=True, eq=False)
class LazyImages:
    """Stored pixels of one shape, which stand in for an array ``(N, C, H, W)`` of any size."""

    images: np.ndarray
    image_shape: tuple[int, int, int]
    ndim = 4

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.image_shape

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: np.ndarray | slice | int) -> np.ndarray:
        chosen = self.images[rows]
        if not isinstance(chosen, np.ndarray):
            return chosen.load()
        return np.array([image.load() for image in chosen], np.uint8).reshape(-1, *self.image_shape)


ImageSource = str | PathLike[str] | StoredImage | np.ndarray | bytes


class Decoded(NamedTuple):
    """An image as it is stored, its pixels, and the range of its values if it is deep."""

    stored: bytes | np.ndarray
    pixels: np.ndarray
    span: Span | None = None


def is_image_name(name: str) -> bool:
    """Return whether a file name has an image's suffix, in any letter case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def read_image(path: ImageSource, image_format: ImageFormat) -> np.ndarray:
    """Decode an image file, upright and in sRGB, and bring it to a format.

    Transparent parts become white, or black if the picture itself is nearly white. Values of more
    than 8 bits are scaled by the format's ``levels``.

    Args:
        path: The file.
        image_format: The shape to return.

    Returns:
        ``uint8`` pixels, ``(channels, height, width)``, grey or RGB.

    Raises:
        ValueError: The file is missing, damaged or not an image.
    """
    return decode(path, image_format).pixels


def load_stored(source: ImageSource) -> bytes | np.ndarray:
    """Return an image as it is stored: a file's bytes, or an array."""
    if isinstance(source, (np.ndarray, bytes)):
        return source
    if not isinstance(source, (str, PathLike)):
        return source.load()
    try:
        with open(source, "rb", buffering=0) as file:  # noqa: PTH123  A Path takes as long again.
            return file.read()
    except OSError as error:
        raise ValueError(f"cannot read {source}: {error.strerror}") from error


def decode(source: ImageSource, image_format: ImageFormat, *, clip: bool = False) -> Decoded:
    """Read an image. With ``clip``, values outside the format's levels are no error."""
    stored = load_stored(source)
    if isinstance(stored, np.ndarray):
        if stored.shape == image_format.shape:
            return Decoded(stored, stored)
        planes = stored[0] if len(stored) == 1 else stored.transpose(1, 2, 0)
        return Decoded(stored, _conform(Image.fromarray(planes), image_format))

    def view(image: Image.Image, stream: IO[bytes]) -> Decoded:
        # A JPEG can be decoded at a fraction of its size, many times faster.
        enough = 2 * max(image_format.height, image_format.width)
        image.draft(None, (enough, enough))
        shown, span = _in_8_bits(image, stream, image_format, clip)
        turn = _TURNS.get(_orientation(image))
        if not image_format.plain and (profile := image.info.get("icc_profile")):
            shown = _in_srgb(shown, profile)
        if shown.has_transparency_data:
            shown = _opaque(shown, image_format.plain)
        upright = shown if turn is None else shown.transpose(turn)
        return Decoded(stored, _conform(upright, image_format), span)

    return _with_image(source, io.BytesIO(stored), view)


class Header(NamedTuple):
    """What an image says of itself before it is decoded."""

    height: int
    width: int
    colour: bool
    deep: bool


def read_header(source: ImageSource) -> Header:
    """Return an image's upright size and its kind, without decoding it."""

    def describe(image: Image.Image, _stream: IO[bytes]) -> Header:
        # A PNG's EXIF block may follow its pixels, and asking for it would decode them.
        known = image.format != "PNG" or "exif" in image.info
        width, height = image.size[::-1] if known and _orientation(image) > 4 else image.size
        colour = image.mode == "P" or Image.getmodebase(image.mode) != "L"
        return Header(height, width, colour, is_deep(image))

    if isinstance(source, (str, PathLike)) and Path(source).is_file():
        with Path(source).open("rb") as file:
            return _with_image(source, file, describe)
    stored = load_stored(source)
    if isinstance(stored, np.ndarray):
        return Header(stored.shape[1], stored.shape[2], len(stored) > 1, deep=False)
    return _with_image(source, io.BytesIO(stored), describe)


def typical_format(paths: Sequence[ImageSource]) -> ImageFormat:
    """Return the files' median size, in colour if any of them is. Reads only their headers."""
    heights, widths, colour, _ = zip(*map(read_header, paths), strict=True)
    height, width = statistics.median_low(heights), statistics.median_low(widths)
    return ImageFormat(3 if any(colour) else 1, height, width)


def _with_image[Result](
    source: object, stream: IO[bytes], use: Callable[[Image.Image, IO[bytes]], Result]
) -> Result:
    source = "an image's bytes" if isinstance(source, bytes) else source
    # Given a path, Pillow would map an uncompressed TIFF, and scramble it if it lies on its side.
    try:
        try:
            return use(Image.open(stream, formats=_DECODERS), stream)
        except _DAMAGED:
            stream.seek(0)
            if stream.read(len(_PNG)) != _PNG:
                raise
        stream = _without_metadata(stream)
        return use(Image.open(stream, formats=_DECODERS), stream)
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"cannot read {source}: it is damaged or not an image") from error
    except (*_DAMAGED, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {source}: {error}") from error


def _without_metadata(chunks: IO[bytes]) -> IO[bytes]:
    """Rebuild a PNG from the chunks of its picture. Pillow refuses large or damaged others."""
    content, kept, start = chunks.read(), [_PNG], 0
    while start + 8 <= len(content):
        size, kind = struct.unpack_from(">I4s", content, start)
        if kind in _PNG_PICTURE:
            kept.append(content[start : start + size + 12])
        start += size + 12
    return io.BytesIO(b"".join(kept))


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF by itself. Few other files have any of these, and parsing is slow.
    blocks = ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif")
    if image.format == "TIFF" or image.info.keys().isdisjoint(blocks):
        return 1
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except _DAMAGED:
        return 1
    return value if isinstance(value, int) and value in _TURNS else 1


def _in_8_bits(
    image: Image.Image, stream: IO[bytes], image_format: ImageFormat, clip: bool
) -> tuple[Image.Image, Span | None]:
    if not is_deep(image) or (image_format.plain and image.mode[:3] == "RGB"):
        image.load()
        return image, None
    values, alpha = deep_values(image, stream)
    pixels = to_8_bit(values, image_format.levels, floats=image.mode == "F", clip=clip)
    if not image_format.plain and getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0:
        pixels = 255 - pixels  # Zero is white, which Pillow heeds only up to 8 bits.
    shown = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if alpha is not None:
        shown.putalpha(Image.fromarray(alpha))
    return shown, span_of(values)


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    if image.mode in ("P", "PA") or (image.mode == "RGB" and image.has_transparency_data):
        image = image.convert("RGBA")
    transform = _srgb_transform(profile, image.mode) if isinstance(profile, bytes) else None
    return image if transform is None else transform.apply(image)


@lru_cache(maxsize=16)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None where a viewer would change nothing, as for a damaged profile."""
    if mode not in ("RGB", "RGBA", "CMYK"):
        return None
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(own):
            return None
        target = "RGB" if mode == "CMYK" else mode
        return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, target)
    except (OSError, ImageCms.PyCMSError):
        return None


def _opaque(image: Image.Image, always_white: bool) -> Image.Image:
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return image
    opacity = np.asarray(alpha, dtype=np.float32)
    light = np.vdot(opacity, np.asarray(image.convert("L"))) > _NEARLY_WHITE * opacity.sum()
    ground = "black" if light and not always_white else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image)


def _conform(image: Image.Image, image_format: ImageFormat) -> np.ndarray:
    channels, height, width = image_format.shape
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        if image_format.crop:
            scale = min(image.width / width, image.height / height) * image_format.crop
            across, down = (max(1, round(side * scale)) for side in (width, height))
            left, top = (image.width - across) // 2, (image.height - down) // 2
            image = image.crop((left, top, left + across, top + down))
        smoothing = Image.Resampling.BICUBIC if image_format.bicubic else Image.Resampling.BILINEAR
        image = image.resize((width, height), smoothing)
    pixels = np.frombuffer(bytearray(image.tobytes()), np.uint8)
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)

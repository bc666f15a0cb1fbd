"""Images with more than 8 bits a channel: their values, and which of those are black and white."""

import re
import sys
from typing import IO

import numpy as np
from PIL import Image

Span = tuple[float, float]

_FULL_RANGE = (0, 65535)
# What sensors and float files really use. A data set takes the first that holds all its values.
_WHITES = (1, 2, 4, 255, *(2**bits - 1 for bits in (10, 12, 14, 16, 20, 24, 32)))
_SATURATED_SHARE = 0.01
_WIDE_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")


def is_deep(image: Image.Image) -> bool:
    """Return whether an image that is not loaded yet has more than 8 bits a channel."""
    return image.mode[0] in "IF" or (image.mode[:3] == "RGB" and bool(_wide_layout(image)))


def deep_values(image: Image.Image, stream: IO[bytes]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a deep image's values ``(H, W, C)``, and any 8-bit opacity ``(H, W)``."""
    alpha = None
    if layout := _wide_layout(image):
        # Pillow keeps only each value's high byte. Told the other byte order, it keeps the low one.
        bands, order = layout.groups()
        little = order == "L" or (order == "N" and sys.byteorder == "little")
        high = np.asarray(image)
        if bands == "LA":
            low = _decoded_as(image, stream, "RGBA")[..., 1:2]
        else:
            low = _decoded_as(image, stream, f"{bands};16{'B' if little else 'L'}")[..., :3]
        values = high[..., : low.shape[2]] * np.float32(256) + low
        alpha = high[..., 3] if image.mode == "RGBA" else None
    else:
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)[..., None]
    if (clear := image.info.get("transparency")) is not None:
        alpha = (values != clear).any(axis=2) * np.uint8(255)
    return values, alpha


def span_of(values: np.ndarray) -> Span:
    """Return the range that a data set needs to hold these values."""
    lowest, highest = float(values.min()), float(values.max())
    if highest > 0 and not (values % 257).any():  # Widened from 8 bits, however dim it is.
        highest = max(highest, _FULL_RANGE[1])
    return lowest, highest


def levels_for(spans: list[Span]) -> Span | None:
    """Return one black and one white for all the deep images of a data set, if it has any."""
    if not spans:
        return None
    lowest, highest = min(span[0] for span in spans), max(span[1] for span in spans)
    black = 0 if lowest >= 0 else -(2 ** float(np.ceil(np.log2(-lowest))))
    return black, next((white for white in _WHITES if white >= highest), highest)


def to_8_bit(values: np.ndarray, levels: Span | None, *, floats: bool, clip: bool) -> np.ndarray:
    """Scale values so that ``levels`` become 0 and 255. Others are refused, unless ``clip``."""
    black, white = levels or ((0, 1) if floats else _FULL_RANGE)
    lowest, highest = values.min(), values.max()
    if floats and white >= 255 and lowest >= black == 0 and highest <= 1:
        white = 1  # Floats from 0 to 1, among files of integers.
    # A few bright spots may pass the range that the training images had, and saturate.
    allowed = _SATURATED_SHARE * values.size if levels else 0
    if not clip and np.count_nonzero((values < black) | (values > white)) > allowed:
        raise ValueError(
            f"its values, {lowest:g} to {highest:g}, do not lie between {black:g} and {white:g}, "
            "the range of the bit depth that the model takes"
        )
    return ((values - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)


def _wide_layout(image: Image.Image) -> re.Match[str] | None:
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else None
    return _WIDE_COLOUR.fullmatch(str(arguments[0] if isinstance(arguments, tuple) else arguments))


def _decoded_as(image: Image.Image, stream: IO[bytes], layout: str) -> np.ndarray:
    again = Image.open(stream, formats=[str(image.format)])
    again.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
        for tile in again.tile
    ]
    return np.asarray(again)

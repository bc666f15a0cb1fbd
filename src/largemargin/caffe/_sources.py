"""What a ``Data`` or ``ImageData`` layer feeds to a net, and in which order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from largemargin._progress import progress
from largemargin.caffe._files import naming, read_mean
from largemargin.caffe._layers.site import options_of
from largemargin.caffe._paths import SearchPath
from largemargin.caffe._protobuf import Message, choice
from largemargin.data import (
    ImageFormat,
    Samples,
    is_image_name,
    load_batches,
    read_lmdb,
    read_table,
    some_of,
    typical_format,
    whole_number,
)

_IMAGES_IN_A_MEAN = 10_000


@dataclass(frozen=True)
class Source:
    """A phase's images, the format that they are read in, and its mean image if any."""

    samples: Samples
    image_format: ImageFormat
    mean: Tensor | None


def pin_paths(layer: Message, search: SearchPath, *, own_data: bool) -> None:
    """Make a data layer's paths absolute, so that a run resumes from any working folder."""
    if layer.type not in ("Data", "ImageData") or len(layer.top) != 2:
        raise ValueError("training needs a Data or ImageData layer whose tops are data and label.")
    options, transform = options_of(layer), layer.transform_param
    if options.batch_size < 1:
        raise ValueError(f"batch_size must be 1 or more, got {options.batch_size}.")
    if own_data:
        options.source = str(search.find(options.source))
        if layer.type == "ImageData":
            first = options.root_folder + _read_entries(Path(options.source))[0][0]
            if not Path(first).is_absolute():
                # Caffe joins root_folder and a name as text, with no separator of its own.
                options.root_folder = f"{search.start_of(first)}/{options.root_folder}"
    if transform.mean_file:
        try:
            transform.mean_file = str(search.find(transform.mean_file))
        except ValueError:
            if own_data:
                raise
            transform.mean_file = ""  # Set but empty: see needs_mean_of_data.


def needs_mean_of_data(layer: Message) -> bool:
    """Return whether a layer's mean file is missing along with its data."""
    return layer.transform_param.HasField("mean_file") and not layer.transform_param.mean_file


def open_source(layer: Message) -> Source:
    """Open the data that a layer names. Its labels are the file's own numbers."""
    options = options_of(layer)
    if layer.type == "Data":
        if choice(options, "backend") != "LMDB":
            raise ValueError("backend LEVELDB, the default, is not supported. Use backend: LMDB.")
        samples = read_lmdb(options.source)
        image_format = _lmdb_format(samples, _stated_channels(layer))
    else:
        names, labels = zip(*_read_entries(Path(options.source)), strict=True)
        paths = [options.root_folder + name for name in names]
        remedy = "Set new_height and new_width"
        size = _stated_size(layer) or _common_format(paths, remedy).shape[1:]
        image_format = ImageFormat(_stated_channels(layer) or 3, *size)
        samples = Samples.from_arrays(np.array(paths, dtype=object), np.array(labels), names)
    return Source(samples, image_format, _mean(layer, image_format))


def substitute_source(
    layer: Message,
    samples: Samples,
    natural: ImageFormat,
    image_size: tuple[int, int] | None,
) -> Source:
    """Stand other images in for a layer's own. What the layer leaves open is ``natural``."""
    transform = layer.transform_param
    channels, height, width = natural.shape
    if transform.mean_file:
        channels, height, width = read_mean(Path(transform.mean_file)).shape
    size = image_size or _stated_size(layer)
    size = size or (max(height, transform.crop_size), max(width, transform.crop_size))
    channels = _stated_channels(layer) or (3 if len(transform.mean_value) == 3 else channels)
    image_format = ImageFormat(channels, *size)
    return Source(samples, image_format, _mean(layer, image_format))


def mean_image(samples: Samples, image_format: ImageFormat) -> Tensor:
    """Return the BGR mean of up to 10,000 of the images."""
    rows = sampled_rows(len(samples), _IMAGES_IN_A_MEAN)
    batches = load_batches(samples, image_format, np.array_split(rows, -(-len(rows) // 64)))
    total = torch.zeros(image_format.shape, dtype=torch.int64)
    with progress("Averaging images", len(rows)) as bar:
        for pixels, _ in batches:
            total += pixels.sum(0)
            bar.update(len(pixels))
    return total.flip(0) / len(rows)


def sampled_rows(count: int, most: int) -> np.ndarray:
    """Return all rows, or always the same ``most`` of them, in order."""
    # Drawn at random, since a prefix or a stride would miss classes in ordered data.
    return np.sort(np.random.RandomState(0).permutation(count)[:most])


def wrapping_rows(
    count: int, batch_size: int, first_batch: int, seed: int | None
) -> Iterator[np.ndarray]:
    """Yield batches that run on into the next pass. With a seed, each pass is shuffled."""
    lap, skipped = divmod(first_batch * batch_size, count)
    waiting = np.arange(0)
    while True:
        order = np.arange(count)
        if seed is not None:
            np.random.RandomState([seed, lap]).shuffle(order)
        waiting = np.concatenate([waiting, order[skipped:]])
        whole = len(waiting) - len(waiting) % batch_size
        yield from waiting[:whole].reshape(-1, batch_size)
        waiting, lap, skipped = waiting[whole:], lap + 1, 0


def _read_entries(path: Path) -> list[tuple[str, int]]:
    """Read a list as Caffe does. Unlike in our own lists, a repeated line counts again."""
    entries = []
    with naming(path):
        table = read_table(path, _is_entry)
        untitled = [row for row in table.above if any(map(is_image_name, row.cells))]
        for row in untitled + table.rows:
            cells = [cell for cell in row.cells if cell]
            if row.text and len(cells) > 2:  # The path has spaces.
                cells = row.text.rsplit(maxsplit=1)
            if len(cells) != 2 or (label := whole_number(cells[1])) is None:
                raise ValueError(f"line {row.line}: expected a path and a class number: {cells}.")
            entries.append((cells[0].replace("\\", "/"), label))
        if not entries:
            raise ValueError("it has no line with a path and a class number.")
    return entries


def _is_entry(cells: list[str]) -> bool:
    *path, label = [cell for cell in cells if cell] or [""]
    like_a_path = len(path) == 1 or any(mark in word for word in path for mark in "./\\")
    return like_a_path and whole_number(label) is not None


def _stated_channels(layer: Message) -> int | None:
    transform = layer.transform_param
    if layer.type == "ImageData":
        if transform.force_color or transform.force_gray:
            raise ValueError("force_color and force_gray are for Data layers. Use is_color.")
        return 3 if layer.image_data_param.is_color else 1
    if transform.force_color and transform.force_gray:
        raise ValueError("give force_color or force_gray, not both.")
    return 3 if transform.force_color else 1 if transform.force_gray else None


def _stated_size(layer: Message) -> tuple[int, int] | None:
    size = (layer.image_data_param.new_height, layer.image_data_param.new_width)
    if any(size) and min(size) < 1:
        raise ValueError(f"new_height and new_width must both be 1 or more, got {size}.")
    return size if any(size) else None


def _lmdb_format(samples: Samples, channels: int | None) -> ImageFormat:
    raw = samples.inputs[0].shape is not None  # Then all records have that one shape.
    records = list(samples.inputs[: 1 if raw else None])
    found = _common_format(records, "Resize them when you make the LMDB")
    if raw and channels not in (None, found.channels):
        raise ValueError("force_color and force_gray apply only to encoded images.")
    return replace(found, channels=channels or found.channels)


def _common_format(images: list[str], remedy: str) -> ImageFormat:
    """Return the one size that the images must have, in colour if any of them is."""
    formats = {}
    with progress("Reading sizes", len(images)) as bar:
        for image in images:
            formats[typical_format([image])] = image
            bar.update()
    sizes = {found.shape[1:]: image for found, image in formats.items()}
    if len(sizes) > 1:
        examples = some_of([f"{image} is {h} x {w}" for (h, w), image in sizes.items()])
        raise ValueError(f"its images differ in size ({examples}). {remedy}.")
    return max(formats, key=lambda found: found.channels)


def _mean(layer: Message, image_format: ImageFormat) -> Tensor | None:
    if not (path := layer.transform_param.mean_file):
        return None
    mean = read_mean(Path(path))
    if mean.shape != image_format.shape:
        raise ValueError(
            f"the mean in {path} has shape {tuple(mean.shape)}, "
            f"but the images have {image_format.shape}."
        )
    return mean

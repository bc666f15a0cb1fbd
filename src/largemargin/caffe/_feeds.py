"""The training and test data of a solver: the nets' own, or a data set in their place."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from largemargin.caffe._files import naming_layer
from largemargin.caffe._model import blank, make_transform
from largemargin.caffe._plan import Plan
from largemargin.caffe._sources import (
    Source,
    mean_image,
    needs_mean_of_data,
    open_source,
    substitute_source,
)
from largemargin.data import (
    ImageFormat,
    Samples,
    Splits,
    describe_samples,
    load_splits,
    some_of,
    trained_rows,
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Feeds:
    """Both phases' data.

    Attributes:
        train: The training data.
        test: The test data, or the training data again if ``tested`` is false. Either way it
            gives the trained model its image format and its mean.
        tested: Whether there is test data.
        record: What the run remembers of the samples. Its ``path`` is that of a data set which
            replaces the nets' sources, or None.
    """

    train: Source
    test: Source
    tested: bool
    record: dict[str, Any]

    @property
    def substituted(self) -> bool:
        """Whether a data set replaces the nets' sources."""
        return self.record["path"] is not None

    @classmethod
    def own(cls, plan: Plan, *, plain: bool = False) -> Self:
        """Open the sources that the nets name. ``plain`` is as in `ImageFormat`."""
        with naming_layer(plan.train_source):
            train = open_source(plan.train_source)
        test = None
        if plan.test_net is not None:
            with naming_layer(plan.test_source):
                test = open_source(plan.test_source)
        _try_net(plan, train.image_format)

        read_as = train.samples.levelled(replace(train.image_format, plain=plain))
        assert read_as is not None
        with naming_layer(plan.train_source):
            train = Source(train.samples.checked(read_as), read_as, train.mean)
        fresh = None
        if test is not None:
            test = _read_like(test, read_as)
            with naming_layer(plan.test_source):
                samples = test.samples.checked(test.image_format)
                copies = trained_rows(samples, describe_samples(train.samples, None, read_as))
            warning = "Not testing on samples that are also in the training part"
            fresh = samples.without(copies, warning) or None
            test = replace(test, samples=fresh or train.samples)
        record = {
            "path": None,
            "test_path": None,
            **describe_samples(train.samples, fresh, read_as),
        }
        return cls(train, test or train, fresh is not None, record)

    @classmethod
    def of_data(cls, plan: Plan, data: str, image_size: tuple[int, int] | None) -> Self:
        """Open a data set in place of the nets' sources."""

        def choose_format(samples: Samples) -> ImageFormat:
            if (natural := samples.natural_format()) is None:
                raise ValueError("a Caffe net takes images, but the data holds feature vectors.")
            with naming_layer(plan.train_source):
                source = substitute_source(plan.train_source, samples, natural, image_size)
            _try_net(plan, source.image_format)
            return source.image_format

        return cls.of_splits(plan, load_splits(data, choose_format=choose_format), image_size)

    @classmethod
    def of_splits(cls, plan: Plan, splits: Splits, image_size: tuple[int, int] | None) -> Self:
        """Feed the nets from ``splits``, through their own transforms."""
        read_as = splits.image_format
        assert read_as is not None
        # A plain format is that of a run of format version 1, which did not record the TRAIN net's.
        natural = (splits.train.natural_format() if read_as.plain else None) or read_as
        if any(map(needs_mean_of_data, (plan.train_source, plan.test_source))):
            _log.warning("The net's mean_file is missing, so the data's own mean is used.")
        sources: list[Source] = []
        parts = (plan.train_source, splits.train), (plan.test_source, splits.test or splits.train)
        for layer, samples in parts:
            with naming_layer(layer):
                source = _read_like(substitute_source(layer, samples, natural, image_size), read_as)
            if needs_mean_of_data(layer):
                source = replace(source, mean=mean_image(splits.train, source.image_format))
            sources.append(source)
            natural = sources[0].image_format
        return cls(sources[0], sources[1], splits.test is not None, splits.record)

    def class_names(self, rows: int, ignore_label: int) -> list[str]:
        """Name the classifier's rows. Classes that are numbers keep them, as in Caffe."""
        numbers = [str(row) for row in range(rows)]
        names = [*dict.fromkeys(self.train.samples.class_names + self.test.samples.class_names)]
        known = {*numbers, str(ignore_label)}
        if not (strays := [name for name in names if name not in known]):
            return numbers
        if not self.substituted:
            raise ValueError(
                f"labels must be from 0 to {rows - 1}, as num_output is {rows}, "
                f"but the data has {some_of(strays)}."
            )
        if len(names) > rows:
            raise ValueError(
                f"the data has {len(names)} classes, but the classifier's num_output is {rows}. "
                f"Set it to {len(names)}."
            )
        if len(names) < rows:
            _log.warning("The data has %d classes, but num_output is %d.", len(names), rows)
        return names + [f"unused {row}" for row in range(len(names), rows)]


def _try_net(plan: Plan, image_format: ImageFormat) -> None:
    """Let a mistake in the net show before the long pass over the images."""
    transform = make_transform(plan.train_source, image_format, None, random=True)
    blank(plan.train_net, "TRAIN", transform.output_shape)


def _read_like(source: Source, other: ImageFormat) -> Source:
    """Return a source that keeps its shape, and is otherwise decoded as ``other`` says."""
    image_format = replace(source.image_format, levels=other.levels, plain=other.plain)
    return replace(source, image_format=image_format)


def labelled_by_row(samples: Samples, class_names: list[str], ignore_label: int) -> Samples:
    """Return the samples with the classifier's rows as labels, and the ignored label as itself."""
    samples = samples.relabelled(class_names)
    return replace(samples, labels=np.where(samples.labels < 0, ignore_label, samples.labels))

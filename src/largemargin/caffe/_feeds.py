"""The training and test data of a solver: the nets' own, or a data set in their place."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from largemargin.caffe._files import naming_layer
from largemargin.caffe._plan import Plan
from largemargin.caffe._sources import (
    Source,
    mean_image,
    needs_mean_of_data,
    open_source,
    substitute_source,
)
from largemargin.data import Samples, Splits, some_of

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Feeds:
    """Both phases' data.

    Attributes:
        train: The training data.
        test: The test data, or the training data again if ``tested`` is false. Either way it
            gives the trained model its image format and its mean.
        tested: Whether there is test data.
        record: The ``Splits.record`` of a data set that replaces the nets' sources.
    """

    train: Source
    test: Source
    tested: bool
    record: dict[str, Any] | None = None

    @classmethod
    def own(cls, plan: Plan) -> "Feeds":
        """Open the sources that the nets name."""
        sources = []
        for net in filter(None, (plan.train_net, plan.test_net)):
            with naming_layer(net.layer[0]):
                sources.append(open_source(net.layer[0]))
        return cls(sources[0], sources[-1], tested=plan.test_net is not None)

    @classmethod
    def substitute(cls, plan: Plan, splits: Splits, image_size: tuple[int, int] | None) -> "Feeds":
        """Feed the nets from ``splits``, through their own transforms."""
        natural = splits.train.natural_format()
        if natural is None:
            raise ValueError("a Caffe net takes images, but the data holds feature vectors.")
        if any(map(needs_mean_of_data, (plan.train_source, plan.test_source))):
            _log.warning("The net's mean_file is missing, so the data's own mean is used.")
        sources: list[Source] = []
        parts = (plan.train_source, splits.train), (plan.test_source, splits.test or splits.train)
        for layer, samples in parts:
            with naming_layer(layer):
                source = substitute_source(layer, samples, natural, image_size)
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
        if self.record is None:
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


def labelled_by_row(samples: Samples, class_names: list[str], ignore_label: int) -> Samples:
    """Return the samples with the classifier's rows as labels, and the ignored label as itself."""
    samples = samples.relabelled(class_names)
    return replace(samples, labels=np.where(samples.labels < 0, ignore_label, samples.labels))

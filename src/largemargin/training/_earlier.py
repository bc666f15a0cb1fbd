"""Going on from an earlier run, with the same classes or others."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from largemargin._core.means import point_at_means
from largemargin.data import Samples, respelled, some_of
from largemargin.models import Model, PretrainedModel
from largemargin.training._checkpoints import load_weights
from largemargin.training._inference import embed, evaluating
from largemargin.training._run_folder import RunFolder
from largemargin.training._saved import KIND, mapped_model, saved_settings
from largemargin.training._settings import Settings
from largemargin.training._shards import own_classes

_LAYOUT = ("backbone", "pretrained", "architecture", "image_size", "embedding_size")
_SAMPLES_A_MEAN = 64

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Earlier:
    """A run to go on from, and its trained model."""

    folder: RunFolder
    model: Model

    @classmethod
    def open(cls, path: str | Path, out: str | Path) -> Self:
        folder = RunFolder.open(path)
        if folder.kind != KIND:
            raise ValueError(f"{path} is a run of a Caffe solver, which goes on with --weights")
        if folder.path.resolve() == Path(out).resolve():
            raise ValueError("--out must not be the run to go on from, which a failure would lose")
        if not load_weights(folder, model := mapped_model(folder)):
            _log.warning("%s has not finished training. Using its last checkpoint.", path)
        return cls(folder, model)

    def inherited(self, settings: Settings) -> Settings:
        """Return the settings with this run's model, and its margin unless they name another."""
        old = saved_settings(self.folder)
        if settings.sub_centers == 1:
            settings = replace(settings, sub_centers=old.sub_centers)
        for name in (*_LAYOUT, "sub_centers"):
            if getattr(settings, name) not in (None, getattr(old, name)):
                raise ValueError(
                    f"{self.folder.path} has {name} {getattr(old, name)}, not "
                    f"{getattr(settings, name)}. A run that goes on from it keeps its model."
                )
        if settings.fine_tune and not old.architecture:
            raise ValueError(f"{self.folder.path} has no frozen backbone, so all of it is trained")
        if settings.margin in (None, old.margin):
            options = old.margin_options | settings.margin_options
            settings = replace(settings, margin=old.margin, margin_options=options)
            settings = replace(
                settings,
                bias=settings.bias or old.bias,
                learn_scale=settings.learn_scale or old.learn_scale,
            )
        return replace(settings, **{name: getattr(old, name) for name in _LAYOUT})

    @torch.no_grad()
    def hand_over(self, model: Model, train: Samples) -> None:
        """Give an untrained model's head this run's classes; new ones start at their means.

        The rest of the model must have this run's weights already.
        """
        old, head = self.model.head, model.head
        places = {name: index for index, name in enumerate(self.model.class_names)}
        names = respelled(model.class_names, self.model.class_names)
        own = own_classes(model)
        sources = torch.tensor([places.get(name, -1) for name in names[own]], dtype=torch.int64)
        added = [name for name in names if name not in places]
        dropped = sorted(set(places) - set(names))
        _log.info(
            "Going on from %s with %s of its classes. Added: %s. Dropped: %s.",
            *(self.folder.path, f"{len(names) - len(added):,}"),
            *(some_of(part) if part else "none" for part in (added, dropped)),
        )
        weight = head.weight.view(len(sources), head.sub_centers, head.in_features)
        every_row = old.weight.view(old.num_classes, *weight.shape[1:])
        length, rows = every_row.norm(dim=2).mean().item(), every_row[sources[sources >= 0]]
        if old.margin.normalize_weight != head.margin.normalize_weight:
            rows = F.normalize(rows, dim=2) * length  # Lengths that meant nothing now count.
        weight[sources >= 0] = rows.to(weight.device)
        if head.bias is not None and old.bias is not None:
            head.bias.copy_(old.bias[sources].where(sources >= 0, old.bias.mean()))
        for name, learnt in head.named_parameters():
            if learnt.numel() == 1 and old.margin == head.margin and getattr(old, name) is not None:
                learnt.copy_(getattr(old, name))  # Such as a learnt scale.
        if (sources >= 0).all():
            return
        order = train.labels.argsort(kind="stable")
        place_in_class = np.arange(len(order)) - train.labels[order].searchsorted(
            train.labels[order]
        )
        new = np.isin(train.labels[order], np.flatnonzero(sources < 0) + own.start)
        examples = train.select(order[new & (place_in_class < _SAMPLES_A_MEAN)])
        embeddings, labels = _embeddings(model, examples), torch.from_numpy(examples.labels)
        places_here = (labels - own.start).to(weight.device)
        point_at_means(head, embeddings.to(weight.device), places_here, length)

    def lend_weights(self, model: Model) -> None:
        """Give an untrained model of the same layout all but this run's head."""
        model.preprocess.load_state_dict(self.model.preprocess.state_dict())
        model.backbone.load_state_dict(self.model.backbone.state_dict())


def _embeddings(model: Model, samples: Samples) -> Tensor:
    if not isinstance(model, PretrainedModel):
        return embed(model, samples)
    with evaluating(model):  # The samples hold the trunk's features.
        return model.embed(torch.from_numpy(samples.inputs).to(model.head.weight.device)).cpu()

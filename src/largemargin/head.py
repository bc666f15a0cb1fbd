"""`MarginHead`: a classifier's last layer and its loss, as one module."""

from typing import Any

import torch
from torch import Tensor, nn

from largemargin._core import call
from largemargin._core.batch import (
    Mix,
    all_labels_count,
    flatten_batch,
    flatten_features,
    read_labels,
)
from largemargin._core.call import Prediction
from largemargin._core.module import DEFAULT_MARGIN, HeadBase
from largemargin._core.options import spec_for
from largemargin._torch import is_exported, may_break_graph
from largemargin.margins import Margin
from largemargin.ops.deferred.readers import is_deferred
from largemargin.ops.precision import without_autocast, working_dtype
from largemargin.ops.rivals.geometry import label_rows

__all__ = ["MarginHead", "Prediction"]

_VOTING_ROWS = 8192


class MarginHead(HeadBase):
    """A bias-free linear classifier with a margin, fused with its cross-entropy.

    ``head(x, y)`` equals ``F.cross_entropy(head.logits(x, y), y)``, but holds no more of the
    ``(B, C)`` logits than ``memory_budget`` allows.

    Args:
        in_features: The width ``D`` of the features.
        num_classes: ``C``, at least 2.
        margin: The margin; ``LSoftmax(m=4)`` by default.
        sub_centers: Weight rows for each class. A class's logit is the largest of its rows'.
        class_weight: ``(C,)``; ``nn.CrossEntropyLoss``'s ``weight``.
        ignore_index: The label of rows that do not count.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. The mean of no rows is 0.
        label_smoothing: As in ``nn.CrossEntropyLoss``.
        sample_rate: The share of the classes that a training step scores: those in the batch,
            and random others. Eval mode, `logits` and `predict` use all of them.
        sparse: Give the weight a sparse gradient, as ``nn.Embedding`` can; see `largemargin.optim`.
        backend: ``"auto"``, ``"plain"`` (whole logits), ``"blocked"`` or ``"triton"``.
        memory_budget: Bytes for all that grows with ``B * C``. By default 384 MiB, or a
            sixteenth of a GPU's memory. Less costs up to a third more time.
        device: Where the weight is made.
        dtype: The weight's dtype.

    Attributes:
        weight: ``(C * sub_centers, D)``, laid out like ``nn.Linear``'s; a class's rows adjoin.
        step: Backward passes so far, counted while the margin has a schedule or statistics.
        margin: The margin, which may be assigned. One of the same kind keeps the running
            statistics, and a new schedule starts from its beginning.
        margin_state: The margin's running statistics, or None.

    Example:
        >>> head = MarginHead(in_features=64, num_classes=1000)
        >>> loss = head(torch.randn(32, 64), torch.randint(1000, (32,)))
        >>> head.predict(torch.randn(32, 64), k=5).classes.shape
        torch.Size([32, 5])
    """

    def forward(
        self, features: Tensor, labels: Tensor | None = None, *, mix: Mix | None = None
    ) -> Tensor:
        """Return the loss, in float32 or better; or without labels, the margin-free logits.

        Args:
            features: ``(..., D)``.
            labels: ``(...)``, integers in ``[0, C)`` or ``ignore_index``.
            mix: ``(other_labels, share)`` for mixup and CutMix. The loss is then
                ``(1 - share) * head(features, labels) + share * head(features, other_labels)``.
                ``share`` is a number, or a tensor shaped like the labels.
        """
        if labels is None:
            if mix is not None:
                raise ValueError("labels are required with mix.")
            return self.logits(features)
        if torch.compiler.is_compiling() and self._leaves_graph():
            return torch.compiler.disable(MarginHead.forward)(self, features, labels, mix=mix)
        weight, seen = self._whole_weight(), self._see()
        return self._finish(
            call.loss(features, weight, labels, mix, seen.options, seen.state), seen
        )

    def logits(self, features: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the logits ``(..., C)``.

        With labels, each label's logit has the margin, and the result is float32 or better.
        Without, there is no margin, and the dtype follows autocast as ``nn.Linear``'s does.
        """
        weight = self._whole_weight()
        if labels is None:
            return call.unlabelled_logits(features, weight, self._options)
        seen = self._see()
        outcome = call.labelled_logits(features, weight, labels, seen.options, seen.state)
        return self._finish(outcome, seen)

    def predict(self, features: Tensor, k: int = 1) -> Prediction:
        """Return the ``k`` likeliest classes and their probabilities, without the whole logits."""
        weight, k = self._whole_weight(), call.check_k(k, self.num_classes)
        rows, spec = flatten_features(features, weight), spec_for(self._options, features, weight)
        return call.as_prediction(call.find_top_classes(rows, weight, k, spec), features)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, margin: Margin = DEFAULT_MARGIN, **options: Any
    ) -> "MarginHead":
        """Return a head with a copy of a trained bias-free ``nn.Linear``'s weight.

        Args:
            linear: The layer. With ``sub_centers=K``, each ``K`` adjacent outputs are a class.
            margin: The margin.
            **options: `MarginHead`'s keyword arguments.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}.")
        if linear.bias is not None:
            raise ValueError(
                "linear must have no bias, as a margin head has none and would predict otherwise. "
                "To drop it anyway, set linear.bias = None first."
            )
        head = cls._around(linear.weight, margin, options)
        head.weight.requires_grad_(linear.weight.requires_grad)
        return head.train(linear.training)

    @torch.no_grad()
    def dominant_centers(self, features: Tensor, labels: Tensor) -> "MarginHead":
        """Return a new head with one row a class: the sub-centre nearest to most of its features.

        Args:
            features: ``(..., D)``, from the training set.
            labels: ``(...)``. Every class must occur.
        """
        weight, count = self._whole_weight(), self.sub_centers
        batch = flatten_batch(features, weight, labels, None)
        all_labels_count(batch.labels, self.num_classes, self.ignore_index)
        read = read_labels(batch.labels, self.num_classes, self.ignore_index)
        votes = batch.labels.new_zeros(self.num_classes, count)
        spec, work = spec_for(self._options, features, weight), working_dtype(features, weight)
        parts = (tensor.split(_VOTING_ROWS) for tensor in (batch.features, *read))
        with without_autocast(weight):
            for rows, counted, classes in zip(*parts, strict=True):
                nearest = label_rows(rows.to(work), weight, classes, spec)
                votes.view(-1).index_add_(0, nearest, counted.long())
        absent = (votes.sum(1) == 0).nonzero().flatten()
        if len(absent):
            raise ValueError(
                f"labels must include every class, but {len(absent)} are missing, "
                f"such as {absent[:5].tolist()}."
            )
        dominant = torch.arange(self.num_classes, device=votes.device) * count + votes.argmax(1)
        head = self._around(weight[dominant], self.margin, {**self._keywords(), "sub_centers": 1})
        head._adopt(self)
        return head

    @classmethod
    def _around(cls, weight: Tensor, margin: Margin, options: dict[str, Any]) -> "MarginHead":
        """Return a head with a copy of ``weight``."""
        num_classes, spare = divmod(len(weight), options.get("sub_centers") or 1)
        if spare:
            raise ValueError(f"sub_centers must divide the weight's {len(weight)} rows.")
        placed = {"device": weight.device, "dtype": weight.dtype, **options}
        head = cls(weight.shape[1], num_classes, margin, **placed)
        with torch.no_grad():
            head.weight.copy_(weight)
        return head

    def _leaves_graph(self) -> bool:
        """A compiled backward pass can only give the dense gradient."""
        return is_deferred(self.weight) and not is_exported() and may_break_graph()

    def _whole_weight(self) -> Tensor:
        """The weight, gathered if ``fully_shard`` has split it and its forward is not running."""
        weight: Any = self._checked_weight()
        if not hasattr(weight, "full_tensor"):
            return weight
        from torch.distributed.tensor import Partial

        return weight.full_tensor(grad_placements=[Partial("avg")] * weight.device_mesh.ndim)

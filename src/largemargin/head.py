"""`MarginHead`: a classifier's last layer and its loss, as one module."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from largemargin._checks import check_range
from largemargin._core import call
from largemargin._core.batch import (
    Mix,
    all_labels_count,
    flatten_batch,
    read_labels,
)
from largemargin._core.call import Prediction
from largemargin._core.means import point_at_means
from largemargin._core.mining import mined_weights
from largemargin._core.module import DEFAULT_MARGIN, HeadBase
from largemargin._core.options import class_sizes, spec_for
from largemargin._torch import is_exported, may_break_graph
from largemargin.margins import Margin
from largemargin.ops.deferred.readers import is_deferred
from largemargin.ops.precision import without_autocast, working_dtype
from largemargin.ops.rivals.contract import rows_of
from largemargin.ops.rivals.geometry import label_rows

__all__ = ["MarginHead", "Prediction"]

_VOTING_ROWS = 8192


class MarginHead(HeadBase):
    """A linear classifier with a margin, fused with its cross-entropy.

    ``head(x, y)`` equals ``F.cross_entropy(head.logits(x, y), y)``, but holds no more of the
    ``(B, C)`` logits than ``memory_budget`` allows.

    Args:
        in_features: The width ``D`` of the features.
        num_classes: ``C``, at least 2.
        margin: The margin; ``LSoftmax(m=4)`` by default.
        rivals: A rule that changes the other classes' logits, such as `InterTopK`.
        bias: Learn a number for each class, added to its logit after the margin and the scale.
        learn_scale: Learn the margin's ``scale``, from its given value and between 1 and 100.
        sub_centers: Weight rows for each class. A class's logit is the largest of its rows'.
        class_weight: ``(C,)``; ``nn.CrossEntropyLoss``'s ``weight``.
        class_offset: ``(C,)``, added to the logits in the loss only. For logit adjustment, the
            logarithm of each class's frequency.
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
        bias: ``(C,)``, or None.
        scale_logit: With ``learn_scale``, the parameter: ``scale = 1 + 99 sigmoid(scale_logit)``.
        margin_bias: `SphereFace2`'s learnt bias, or None.
        step: Backward passes so far, counted while there is a schedule or running statistics.
        margin: The margin, which may be assigned. One of the same kind keeps the running
            statistics, and a new schedule starts from its beginning.
        margin_state: The margin's running statistics, or None.
        rivals_state: `Curricular`'s ``t``, or None.

    Example:
        >>> head = MarginHead(in_features=64, num_classes=1000)
        >>> loss = head(torch.randn(32, 64), torch.randint(1000, (32,)))
        >>> head.predict(torch.randn(32, 64), k=5).classes.shape
        torch.Size([32, 5])
    """

    def forward(
        self,
        features: Tensor,
        labels: Tensor | None = None,
        indices_tuple: Sequence[Tensor] | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
        *,
        mix: Mix | None = None,
        sample_weight: Tensor | None = None,
    ) -> Tensor:
        """Return the loss, in float32 or better; or without labels, the margin-free logits.

        Args:
            features: ``(..., D)``.
            labels: ``(...)``, integers in ``[0, C)`` or ``ignore_index``. Or ``(..., C)``,
                probabilities with at most two classes above an even floor: one-hot labels, or
                what mixup and CutMix make of them. The floor counts as label smoothing.
            indices_tuple: What a pytorch-metric-learning miner returns. Each row is weighted by
                how often it was mined, relative to the most.
            ref_emb: None, or the features themselves, as that library's wrappers pass them.
            ref_labels: Likewise.
            mix: ``(other_labels, share)`` for mixup and CutMix. The loss is then
                ``(1 - share) * head(features, labels) + share * head(features, other_labels)``.
                ``share`` is a number, or a tensor shaped like the labels.
            sample_weight: ``(...)``, a factor on each row's loss. The mean's divisor ignores it.
        """
        if labels is None:
            if not (mix is None and sample_weight is None and indices_tuple is None):
                raise ValueError("labels are required with mix, sample_weight or indices_tuple.")
            return self.logits(features)
        if not (indices_tuple is None and ref_emb is None and ref_labels is None):
            references = ref_emb, ref_labels
            sample_weight = mined_weights(
                features, labels, indices_tuple, references, sample_weight
            )
        if torch.compiler.is_compiling() and self._leaves_graph():
            eager = torch.compiler.disable(MarginHead.forward)
            return eager(self, features, labels, mix=mix, sample_weight=sample_weight)
        learnt, seen = self._learnt(), self._see()
        outcome = call.loss(features, learnt, labels, mix, sample_weight, seen.options, seen.state)
        return self._finish(outcome, seen)

    def logits(self, features: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the logits ``(..., C)``.

        With labels they are those of the loss, with the margin, the rule and the offsets, in
        float32 or better. Without, they have only the bias, and the dtype follows autocast as
        ``nn.Linear``'s does.
        """
        learnt = self._learnt()
        if labels is None:
            return call.unlabelled_logits(features, learnt, self._options)
        seen = self._see()
        outcome = call.labelled_logits(features, learnt, labels, seen.options, seen.state)
        return self._finish(outcome, seen)

    def predict(self, features: Tensor, k: int = 1) -> Prediction:
        """Return the ``k`` likeliest classes and their probabilities, without the whole logits."""
        return call.predict(
            features, self._learnt(), call.check_k(k, self.num_classes), self._options
        )

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, margin: Margin = DEFAULT_MARGIN, **options: Any
    ) -> Self:
        """Return a head with a copy of a trained ``nn.Linear``'s weight and bias.

        Args:
            linear: The layer. With ``sub_centers=K``, each ``K`` adjacent outputs are a class, and
                it may have no bias.
            margin: The margin.
            **options: `MarginHead`'s keyword arguments.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}.")
        if linear.bias is not None and options.get("sub_centers", 1) != 1:
            raise ValueError("linear must have no bias with sub_centers, as a class has only one.")
        head = cls._around(linear.weight, linear.bias, margin, options)
        head.weight.requires_grad_(linear.weight.requires_grad)
        if head.bias is not None and linear.bias is not None:
            head.bias.requires_grad_(linear.bias.requires_grad)
        return head.train(linear.training)

    @torch.no_grad()
    def resize(self, num_classes: int, keep: Sequence[int] | Tensor | None = None) -> Self:
        """Change the number of classes in place, and return the head.

        The weight and the bias become new parameters, so build the optimiser afterwards. New
        classes start as a new head's do, with a ``class_weight`` of 1 and a ``class_offset`` of 0.

        Args:
            num_classes: The new ``C``.
            keep: The old classes that come first, in their new order. By default as many as fit.
        """
        old, options = self._learnt(), self._changed_options(num_classes=num_classes)
        class_sizes(options)  # Refuses a margin that has a size for each old class.
        kept = torch.as_tensor(range(min(num_classes, self.num_classes)) if keep is None else keep)
        if kept.ndim != 1 or len(kept) > num_classes or (len(kept) and kept.is_floating_point()):
            raise ValueError(f"keep must list at most {num_classes} classes, got {keep!r}.")
        check_range("keep", kept.cpu(), self.num_classes - 1)
        kept = kept.to(old.weight.device, torch.int64)
        self._change(num_classes=num_classes)
        sources = {"weight": old.weight, "bias": old.bias, **self._real_given()}
        for name, source in ((name, x) for name, x in sources.items() if x is not None):
            rows = rows_of(kept, self.sub_centers if name == "weight" else 1).flatten()
            count = num_classes * (self.sub_centers if name == "weight" else 1)
            resized = source.new_full((count, *source.shape[1:]), name == "class_weight")
            self._start(name, resized[len(rows) :])
            resized[: len(rows)] = source[rows]
            needs_grad = getattr(self, name).requires_grad
            is_parameter = name in self._parameters
            setattr(self, name, nn.Parameter(resized, needs_grad) if is_parameter else resized)
        return self

    @torch.no_grad()
    def init_from_means(self, features: Tensor, labels: Tensor) -> Self:
        """Point each class that occurs at the mean of its features, and return the head.

        Its rows get the weight's mean length. The other classes are left as they are.

        Args:
            features: ``(..., D)``, from the training set.
            labels: ``(...)``.
        """
        rows, counted, classes = self._read(features, labels)
        length = torch.linalg.vector_norm(self.weight, dim=1, dtype=working_dtype(self.weight))
        point_at_means(self, rows[counted], classes[counted], length.mean().item())
        return self

    @torch.no_grad()
    def dominant_centers(self, features: Tensor, labels: Tensor) -> Self:
        """Return a new head with one row a class: the sub-centre nearest to most of its features.

        Args:
            features: ``(..., D)``, from the training set.
            labels: ``(...)``. Every class must occur.
        """
        (weight, bias, *_), count = self._learnt(), self.sub_centers
        read = self._read(features, labels)
        votes = read[2].new_zeros(self.num_classes, count)
        spec, work = spec_for(self._options, features, weight), working_dtype(features, weight)
        parts = (tensor.split(_VOTING_ROWS) for tensor in read)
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
        options = {**self._keywords(), "sub_centers": 1}
        head = self._around(weight[dominant], bias, self.margin, options)
        head._adopt(self)
        return head

    def _read(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows, which of them count, and their classes."""
        batch = flatten_batch(features, self.weight, labels)
        all_labels_count(batch.labels, self.num_classes, self.ignore_index)
        return batch.features, *read_labels(batch.labels, self.num_classes, self.ignore_index)

    @classmethod
    @torch.no_grad()
    def _around(
        cls, weight: Tensor, bias: Tensor | None, margin: Margin, options: dict[str, Any]
    ) -> Self:
        """Return a head with a copy of the weight and the bias."""
        num_classes, spare = divmod(len(weight), options.get("sub_centers") or 1)
        if spare:
            raise ValueError(f"sub_centers must divide the weight's {len(weight)} rows.")
        placed = {"device": weight.device, "dtype": weight.dtype, "bias": bias is not None}
        head = cls(weight.shape[1], num_classes, margin, **{**placed, **options})
        head.weight.copy_(weight)
        if head.bias is not None and bias is not None:
            head.bias.copy_(bias)
        return head

    def _leaves_graph(self) -> bool:
        """A compiled backward pass can only give the dense gradient."""
        return is_deferred(self.weight) and not is_exported() and may_break_graph()

    def _whole(self, parameter: Any) -> Tensor:
        """Gathered, if ``fully_shard`` has split it and its forward is not running."""
        if not hasattr(parameter, "full_tensor"):
            return parameter
        from torch.distributed.tensor import Partial

        return parameter.full_tensor(grad_placements=[Partial("avg")] * parameter.device_mesh.ndim)

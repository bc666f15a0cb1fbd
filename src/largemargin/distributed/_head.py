"""`ShardedMarginHead`: `MarginHead` with its classes split over a process group."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from largemargin._core import call
from largemargin._core.batch import (
    Batch,
    Mix,
    all_labels_count,
    flatten_batch,
    flatten_features,
)
from largemargin._core.call import Prediction
from largemargin._core.module import DEFAULT_MARGIN, HeadBase
from largemargin._core.options import spec_for
from largemargin._core.recorded_tail import tail_of_table
from largemargin._core.recording import generator_of, same_random_numbers_after
from largemargin._core.sample import sample_size
from largemargin._core.score import problem_for
from largemargin._core.tail import Truth
from largemargin.distributed import _trainers
from largemargin.distributed._agreement import Call, agree
from largemargin.distributed._norms import share_norms
from largemargin.distributed._ranks import Ranks, pack, unpack
from largemargin.distributed._whole_batch import gather_batch
from largemargin.distributed._whole_scores import combine_tables
from largemargin.distributed._wrappers import register
from largemargin.head import MarginHead
from largemargin.margins import Margin
from largemargin.ops.precision import without_autocast, working_dtype
from largemargin.ops.rivals.op import score_table
from largemargin.ops.rivals.top_classes import TopClasses, merge


class ShardedMarginHead(HeadBase):
    """A `MarginHead` whose classes are split over the ranks of a process group.

    Every rank makes the same calls in the same order, each with its own rows, which may be none.

    Args:
        in_features: The width ``D`` of the features.
        num_classes: ``C``, over all ranks.
        margin: The margin; ``LSoftmax(m=4)`` by default.
        group: The process group; by default, all processes.
        scale_feature_grad: Multiply the features' gradient by the number of ranks. DDP and FSDP
            average a backbone's gradients, and this makes that average the single-process
            gradient. Turn it off if you add the ranks' gradients up instead.
        **options: `MarginHead`'s keyword arguments. ``class_weight`` has all ``C`` values.

    Attributes:
        classes: The range of classes that this rank holds, as ``torch.chunk`` splits them.
        weight: Their rows. In a ``state_dict`` it is a ``DTensor`` of all the classes.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        margin: Margin = DEFAULT_MARGIN,
        *,
        group: dist.ProcessGroup | None = None,
        scale_feature_grad: bool = True,
        **options: Any,
    ) -> None:
        self._ranks = Ranks(group)
        self.scale_feature_grad = scale_feature_grad
        self._has_trained = False
        super().__init__(in_features, num_classes, margin, **options)
        register(self, self._ranks)

    @property
    def classes(self) -> range:
        """The classes whose rows this rank holds."""
        return self._ranks.split(self.num_classes)[self._ranks.rank]

    @torch.compiler.disable
    def forward(
        self, features: Tensor, labels: Tensor | None = None, *, mix: Mix | None = None
    ) -> Tensor:
        """Return the loss of all ranks' rows. The arguments are `MarginHead.forward`'s.

        With ``reduction="none"`` the result has every rank's rows, flattened, in rank order.
        It takes four collectives, and its backward pass two.
        """

        def check() -> tuple[Batch, Call]:
            if labels is None:
                raise TypeError(
                    "labels are required: no rank of a sharded head has the whole logits. "
                    "Use predict, or to_head."
                )
            if self.training and not self._has_trained:
                _trainers.refuse_unsafe_checkpoints(self._ranks)
                self._has_trained = True
            batch = flatten_batch(features, self._checked_weight(), labels, mix)
            batch = batch._replace(features=batch.features.to(working_dtype(features, self.weight)))
            return batch, self._describe(batch.features)._replace(
                mixed=mix is not None,
                features_need_grad=features.requires_grad and torch.is_grad_enabled(),
                seed=_draw_seed() if is_random else 0,
                grad_enabled=torch.is_grad_enabled(),
                weight_needs_grad=self.weight.requires_grad,
                training=state.training,
            )

        ranks, own, seen = self._ranks, self.classes, self._see()
        options, state = seen.options, seen.state
        is_random = state.training and options.margin.is_random
        batch, calls = agree(ranks, self.weight.device, check)
        share_norms(self.weight, ranks)
        factor = ranks.size if self.scale_feature_grad else 1
        batch, weight = gather_batch(batch, self.weight, ranks, calls, factor)
        all_count = all_labels_count(batch.labels, self.num_classes, options.ignore_index)

        spec = spec_for(options, features, self.weight)
        keep = spec.keep or batch.features.requires_grad
        spec = spec._replace(keep=keep, ignore_index=options.ignore_index - own.start)
        local = batch._replace(labels=batch.labels - own.start)
        # Someone must measure an ignored label too, and class 0 stands in for it.
        classes = batch.labels.masked_fill(batch.labels == options.ignore_index, 0)
        owned = (classes >= own.start) & (classes < own.stop)
        rate = options.sample_rate if state.training else 1.0
        shards = ranks.split(self.num_classes)
        num_scored = sum(sample_size(len(shard), classes.numel(), rate) for shard in shards)
        with without_autocast(weight):
            problem, spec = problem_for(local, weight, own.start, options, state, spec)
            table = score_table(problem, spec)
            table, scored_weight = combine_tables(table, problem, spec, owned, ranks)
            truth = Truth(batch.labels, batch.share, all_count, num_scored, scored_weight)
            with _seeded(calls[0].seed, table) if is_random else contextlib.nullcontext():
                outcome = tail_of_table(table, truth, state, options)
        return self._finish(outcome, seen)

    @torch.compiler.disable
    def predict(self, features: Tensor, k: int = 1) -> Prediction:
        """Return the ``k`` likeliest of all classes for this rank's rows, in three collectives."""

        def check() -> tuple[Tensor, Call]:
            rows = flatten_features(features, self._checked_weight()).detach()
            rows = rows.to(working_dtype(rows, self.weight))
            return rows, self._describe(rows)._replace(k=call.check_k(k, self.num_classes))

        ranks = self._ranks
        rows, calls = agree(ranks, self.weight.device, check)
        counts, spec = [each.rows for each in calls], spec_for(self._options, features, self.weight)
        top = call.find_top_classes(ranks.gather(rows, counts), self.weight, k, spec)
        spare = (0, k - top.logits.shape[1])
        tables = [
            F.pad(top.logits, spare, value=-torch.inf),
            F.pad(top.classes + self.classes.start, spare),
            top.total,
        ]
        parts = map(TopClasses, *unpack(ranks.return_to_owners(pack(tables), counts), tables))
        return call.as_prediction(merge(list(parts), k), features)

    @classmethod
    def from_head(cls, head: MarginHead, **options: Any) -> "ShardedMarginHead":
        """Return a sharded head with this rank's rows of ``head``, its settings and its state.

        Args:
            head: A head that is the same on every rank.
            **options: Keyword arguments to add or change, such as ``group`` or ``device``.
        """
        if not isinstance(head, MarginHead):
            raise TypeError(f"head must be a MarginHead, got {type(head).__name__}.")
        weight = head._whole_weight().detach()
        settings = {"device": weight.device, "dtype": weight.dtype, **head._keywords(), **options}
        sharded = cls(head.in_features, head.num_classes, head.margin, **settings)
        if sharded.sub_centers != head.sub_centers:
            raise ValueError(f"sub_centers must stay {head.sub_centers}, as in the head.")
        sharded.weight.detach().copy_(sharded._own_rows(weight))
        sharded._adopt(head)
        return sharded

    def to_head(self) -> MarginHead:
        """Return a `MarginHead` with all the classes, on every rank. Every rank must call it."""
        counts = [len(shard) * self.sub_centers for shard in self._ranks.split(self.num_classes)]
        weight = self._ranks.gather(self.weight.detach(), counts)
        head = MarginHead._around(weight, self.margin, self._keywords())
        head._adopt(self)
        return head

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, classes={self.classes}"

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP and DataParallel put pieces or copies of a parameter in its place.
        replaces_weight = name == "weight" and hasattr(self, "weight")
        if replaces_weight and not (
            type(value) is nn.Parameter and value.shape == self.weight.shape
        ):
            raise TypeError(
                "A ShardedMarginHead's weight is split already, so a wrapper cannot take it over. "
                "Wrap the backbone alone, or call fully_shard(model, ignored_params={head.weight})."
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        now = Ranks(self._ranks.group)
        if (now.rank, now.size) != (self._ranks.rank, self._ranks.size):
            raise ValueError(f"This head holds the shard of rank {self._ranks.rank}. {_USE_OURS}")
        register(self, self._ranks)

    def _describe(self, rows: Tensor) -> Call:
        return Call(
            len(rows),
            num_classes=self.num_classes,
            in_features=self.in_features,
            bytes_per_feature=rows.itemsize,
        )

    def _count_own_classes(self) -> int:
        return len(self.classes)

    def _rng(self, device: torch.device) -> torch.Generator | None:
        # Ranks are often seeded alike, and must still draw different shards.
        return torch.Generator(device).manual_seed(_draw_seed() + self._ranks.rank)

    def _own_rows(self, whole: Tensor) -> Tensor:
        return whole[self.classes.start * self.sub_centers : self.classes.stop * self.sub_centers]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        _trainers.refuse_saving_one_rank()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Plain shards would pass for copies of one tensor, and a checkpoint would keep only one.
        centres = () if self.sub_centers == 1 else (self.sub_centers,)
        local = self.weight.detach().view(len(self.classes), *centres, self.in_features)
        whole = local.new_empty(self.num_classes, *local.shape[1:], device="meta")
        mesh = DeviceMesh.from_group(self._ranks.process_group(), local.device.type)
        destination[f"{prefix}weight"] = DTensor.from_local(
            local, mesh, [Shard(0)], run_check=False, shape=whole.shape, stride=whole.stride()
        )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        key, rows = f"{prefix}weight", self.num_classes * self.sub_centers
        weight = state_dict.get(key)
        if isinstance(weight, DTensor):
            mesh = weight.device_mesh
            if (mesh.size(), *(mesh.get_coordinate() or ())) != (
                self._ranks.size,
                self._ranks.rank,
            ):
                raise ValueError(f"{key} is the shard of another rank or world size. {_USE_OURS}")
            state_dict[key] = weight.to_local().flatten(0, -2)
        elif isinstance(weight, Tensor):
            weight = weight.flatten(0, 1) if weight.ndim == 3 else weight
            if weight.shape != (rows, self.in_features):
                raise ValueError(
                    f"{key} must be the whole weight, of shape {(rows, self.in_features)}, "
                    f"got {tuple(weight.shape)}. {_USE_OURS}"
                )
            state_dict[key] = self._own_rows(weight)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


_USE_OURS = "Use largemargin.distributed.save_checkpoint and load_checkpoint."


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


@contextlib.contextmanager
def _seeded(seed: int, beside: Tensor) -> Iterator[None]:
    """Give every rank the same random numbers for a while, and leave its own stream as it was."""
    with same_random_numbers_after(beside):
        generator_of(beside).manual_seed(seed)
        yield

"""`ShardedMarginHead`: `MarginHead` with its classes split over a process group."""

from collections.abc import Sequence
from typing import Any, Self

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
    flatten_batch,
    flatten_features,
)
from largemargin._core.call import Prediction
from largemargin._core.mining import mined_weights
from largemargin._core.module import DEFAULT_MARGIN, HeadBase
from largemargin._core.options import spec_for
from largemargin._core.score import Learnt
from largemargin.distributed import _trainers
from largemargin.distributed._agreement import Call, agree
from largemargin.distributed._norms import share_norms
from largemargin.distributed._ranks import Ranks, pack, unpack
from largemargin.distributed._whole_batch import bits_of, gather_batch
from largemargin.distributed._whole_scores import Shards, replicated
from largemargin.distributed._wrappers import register
from largemargin.head import MarginHead
from largemargin.margins import Margin
from largemargin.ops.precision import working_dtype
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
        """Return the loss of all ranks' rows. The arguments are `MarginHead.forward`'s.

        With ``reduction="none"`` the result has every rank's rows, flattened, in rank order.
        It takes four collectives, and its backward pass two. A rule on the rivals adds one to
        forward; a learnt scale or SphereFace2, one to backward.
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
            weight, references = self._learnt().weight, (ref_emb, ref_labels)
            weights = mined_weights(features, labels, indices_tuple, references, sample_weight)
            batch = flatten_batch(features, weight, labels, self.num_classes, mix, weights)
            if any(values.requires_grad for values in batch.by_row.values()):
                raise ValueError("A sharded head gives sample_weight and mix's share no gradient.")
            batch = batch._replace(features=batch.features.to(working_dtype(features, weight)))
            return batch, self._describe(batch.features)._replace(
                by_row=bits_of(batch),
                is_soft=batch.is_soft,
                features_need_grad=features.requires_grad and torch.is_grad_enabled(),
                seed=_draw_seed() if is_random else 0,
                grad_enabled=torch.is_grad_enabled(),
                weight_needs_grad=self.weight.requires_grad,
                training=state.training,
            )

        ranks, seen = self._ranks, self._see()
        options, state = seen.options, seen.state
        is_random = state.training and options.margin.is_random
        batch, calls = agree(ranks, self.weight.device, check)
        for shard in self._shards().values():
            share_norms(shard, ranks)
        factor, learnt = ranks.size if self.scale_feature_grad else 1, self._learnt()
        batch, weight = gather_batch(batch, learnt.weight, ranks, calls, factor)
        learnt = Learnt(weight, learnt.bias, *(replicated(x, ranks) for x in learnt[2:]))
        spec = spec_for(options, features, self.weight)
        spec = spec._replace(keep=spec.keep or batch.features.requires_grad)
        rate = options.sample_rate if state.training else 1.0
        ignored = -1 if batch.is_soft else options.ignore_index
        shards = Shards(
            ranks, self.num_classes, ignored, rate, calls[0].seed if is_random else None
        )
        return self._finish(call.loss_of_batch(batch, learnt, options, state, spec, shards), seen)

    @torch.compiler.disable
    def predict(self, features: Tensor, k: int = 1) -> Prediction:
        """Return the ``k`` likeliest of all classes for this rank's rows, in three collectives."""

        def check() -> tuple[Tensor, Call]:
            rows = flatten_features(features, self._learnt().weight).detach()
            rows = rows.to(working_dtype(rows, self.weight))
            return rows, self._describe(rows)._replace(k=call.check_k(k, self.num_classes))

        ranks = self._ranks
        rows, calls = agree(ranks, self.weight.device, check)
        counts, spec = [each.rows for each in calls], spec_for(self._options, features, self.weight)
        top = call.find_top_classes(ranks.gather(rows, counts), self._learnt(), k, spec)
        spare = (0, k - top.logits.shape[1])
        tables = [
            F.pad(top.logits, spare, value=-torch.inf),
            F.pad(top.classes + self.classes.start, spare),
            top.total,
        ]
        parts = map(TopClasses, *unpack(ranks.return_to_owners(pack(tables), counts), tables))
        return call.shaped_like(features, *call.as_prediction(merge(list(parts), k)))

    @classmethod
    def from_head(cls, head: MarginHead, **options: Any) -> Self:
        """Return a sharded head with this rank's rows of ``head``, its settings and its state.

        Args:
            head: A head that is the same on every rank.
            **options: Keyword arguments to add or change, such as ``group`` or ``device``.
        """
        if not isinstance(head, MarginHead):
            raise TypeError(f"head must be a MarginHead, got {type(head).__name__}.")
        weight, bias, *_ = head._learnt()
        settings = {"device": weight.device, "dtype": weight.dtype, **head._keywords(), **options}
        sharded = cls(head.in_features, head.num_classes, head.margin, **settings)
        if sharded.sub_centers != head.sub_centers:
            raise ValueError(f"sub_centers must stay {head.sub_centers}, as in the head.")
        sharded.weight.detach().copy_(sharded._own_rows(weight.detach()))
        if sharded.bias is not None and bias is not None:
            sharded.bias.detach().copy_(sharded._own_rows(bias.detach()))
        sharded._adopt(head)
        return sharded

    def to_head(self) -> MarginHead:
        """Return a `MarginHead` with all the classes, on every rank. Every rank must call it."""
        counts = [len(shard) for shard in self._ranks.split(self.num_classes)]
        weight = self._ranks.gather(self.weight.detach(), [n * self.sub_centers for n in counts])
        bias = None if self.bias is None else self._ranks.gather(self.bias.detach(), counts)
        head = MarginHead._around(weight, bias, self.margin, self._keywords())
        head._adopt(self)
        return head

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, classes={self.classes}"

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP and DataParallel put pieces or copies of a parameter in its place.
        old = self._shards().get(name) if name in ("weight", "bias") else None
        if old is not None and not (type(value) is nn.Parameter and value.shape == old.shape):
            raise TypeError(
                f"A ShardedMarginHead's {name} is split already, so a wrapper cannot take it over. "
                "Wrap the backbone alone, or call "
                "fully_shard(model, ignored_params=set(head.parameters()))."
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

    def _shards(self) -> dict[str, Tensor]:
        """The parameters that are split by class."""
        return {name: x for name, x in self._own_tensors().items() if name in ("weight", "bias")}

    def _own_rows(self, whole: Tensor) -> Tensor:
        each = len(whole) // self.num_classes
        return whole[self.classes.start * each : self.classes.stop * each]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        _trainers.refuse_saving_one_rank()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Plain shards would pass for copies of one tensor, and a checkpoint would keep only one.
        for name, shard in self._shards().items():
            local = shard.detach()
            if name == "weight" and self.sub_centers > 1:
                local = local.view(len(self.classes), self.sub_centers, self.in_features)
            whole = local.new_empty(self.num_classes, *local.shape[1:], device="meta")
            mesh = DeviceMesh.from_group(self._ranks.process_group(), local.device.type)
            destination[f"{prefix}{name}"] = DTensor.from_local(
                local, mesh, [Shard(0)], run_check=False, shape=whole.shape, stride=whole.stride()
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        weight = (self.num_classes * self.sub_centers, self.in_features)
        for key, shape in ((f"{prefix}weight", weight), (f"{prefix}bias", (self.num_classes,))):
            if isinstance(saved := state_dict.get(key), Tensor):
                state_dict[key] = self._own_part(key, saved, shape)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _own_part(self, key: str, saved: Tensor, shape: tuple[int, ...]) -> Tensor:
        if isinstance(saved, DTensor):
            place = (saved.device_mesh.size(), *(saved.device_mesh.get_coordinate() or ()))
            if place != (self._ranks.size, self._ranks.rank):
                raise ValueError(f"{key} is the shard of another rank or world size. {_USE_OURS}")
            return saved.to_local().flatten(0, -len(shape))
        whole = saved.flatten(0, 1) if saved.ndim == 3 else saved
        if whole.shape != shape:
            raise ValueError(
                f"{key} must be the whole {key.rpartition('.')[2]}, of shape {shape}, "
                f"got {tuple(whole.shape)}. {_USE_OURS}"
            )
        return self._own_rows(whole)


_USE_OURS = "Use largemargin.distributed.save_checkpoint and load_checkpoint."


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))

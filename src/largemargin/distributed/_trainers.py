"""Refusing trainers whose checkpoints would hold one rank's classes and lose the rest.

Hugging Face's and Lightning's write the model and the optimiser from the first rank alone. Neither
tells a module that it runs in one, so the callers are looked at.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from largemargin.distributed._ranks import Ranks

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_SAVERS = ("transformers", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
_FIX = (
    "Save on every rank with largemargin.distributed.save_checkpoint, from a callback or after "
    "training, or put head.to_head() in the head's place before you save."
)


def refuse_unsafe_checkpoints(ranks: Ranks) -> None:
    """Raise now, and not after hours of training, if the running trainer will save by itself."""
    for frame in _callers():
        if (setting := _setting_to_change(frame.f_locals.get("self"))) is not None:
            raise ValueError(
                f"This trainer's checkpoints would hold one of a ShardedMarginHead's {ranks.size} "
                f"shards. Turn them off with {setting}. {_FIX}"
            )


def refuse_saving_one_rank() -> None:
    """Raise if ``state_dict`` was asked for by a framework that writes it from one rank."""
    for frame in _callers():
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        package = module.partition(".")[0]
        if package in _SAVERS and "save" in function:
            raise ValueError(f"{function} would write one shard of a ShardedMarginHead. {_FIX}")
        is_ours = package == "largemargin" and not module.endswith("._checkpoint")
        if not (is_ours or package in ("torch", *_SAVERS) or "state_dict" in function):
            return  # The user's own code asked, or `save_checkpoint` did.


def _setting_to_change(trainer: Any) -> str | None:
    def is_trainer_of(*modules: str) -> bool:
        kinds = (getattr(sys.modules.get(name), "Trainer", None) for name in modules)
        return isinstance(trainer, tuple(kind for kind in kinds if kind is not None))

    if is_trainer_of("transformers.trainer") and trainer.args.save_strategy != "no":
        return 'TrainingArguments(save_strategy="no")'
    if is_trainer_of(*_LIGHTNING) and trainer.checkpoint_callbacks:
        return "Trainer(enable_checkpointing=False)"
    return None


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back

"""Keeping a module's tensors loaded or freshly initialised, however it was made.

Loaders build a model on the meta device, and call ``empty_like`` on whatever the checkpoint lacks.
They then initialise the layers that they know, which a head is not among. So its meta tensors
answer ``empty_like`` with their first values. What a loader assigns is never touched.
"""

import random
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from largemargin._core.state import LIVE_HEADS
from largemargin._torch import is_traced, version_of, without_torch_function
from largemargin.ops.deferred.gradient import settle_gradient


class WholeState(nn.Module):
    """A subclass has a ``weight`` and a ``step``, and says what each tensor starts as."""

    # Buffers whose values the user gives. A checkpoint may replace them.
    _GIVEN: ClassVar[tuple[str, ...]] = ()

    weight: nn.Parameter
    step: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._given: dict[str, Tensor] = {}
        self._is_unsettled = False  # Whether any tensor may still lack memory or values.

    def _start(self, name: str, tensor: Tensor) -> None:
        """Give ``tensor`` the value that the tensor ``name`` starts with."""
        raise NotImplementedError

    @torch.no_grad()
    def _fill(self, name: str, tensor: Tensor) -> None:
        if name in self._given:
            tensor.copy_(self._given[name])
        elif name in self._GIVEN:
            tensor.fill_(torch.nan)
        elif not tensor.is_meta:
            self._start(name, tensor)

    def _own_tensors(self) -> dict[str, Tensor]:
        tensors = {**self._parameters, **self._buffers}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _real_given(self) -> dict[str, Tensor]:
        tensors = self._own_tensors().items()
        return {name: x for name, x in tensors if name in self._GIVEN and not x.is_meta}

    def _settle_tensors(self) -> None:
        """Mark what has no memory yet. Call it whenever tensors have been replaced."""
        if self.step.is_meta:
            self._given.update(given := self._real_given())
            self._buffers.update({name: values.to("meta") for name, values in given.items()})
        for tensor in self._own_tensors().values():
            self._is_unsettled = self._is_unsettled or tensor.is_meta
            _mark(tensor)
        LIVE_HEADS.add(self)

    def _materialize(self) -> None:
        """Once the weight is real, give first values to the buffers that nothing has loaded."""
        if not self._is_unsettled or self.weight.is_meta:
            return
        for name, buffer in self._buffers.items():
            if buffer is not None and buffer.is_meta:
                real = torch.empty(buffer.shape, dtype=buffer.dtype, device=self.weight.device)
                self._fill(name, real)
                self._buffers[name] = real
        self._settle_tensors()
        # What was given on the meta device is known only if something loads it.
        self._is_unsettled = any(name not in self._given for name in self._real_given())

    def _check_settled(self) -> None:
        self._materialize()
        if not self._is_unsettled or self.weight.is_meta or is_traced():
            return
        for name, values in self._real_given().items():
            if values.isnan().any():
                raise ValueError(
                    f"{name} is uninitialised: it was made on the meta device, and nothing has "
                    f"loaded it. Make it with device='cpu', or assign head.{name}."
                )
        self._is_unsettled = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before, given = self._own_tensors(), self._real_given()
        for tensor in before.values():
            _unmark(tensor)
        for parameter in self.parameters():
            settle_gradient(parameter)
        super()._apply(fn, recurse)
        is_empty = _discards_values(fn)
        if is_empty or self.step.is_meta:
            self._given.update(given)
        for name, tensor in self._own_tensors().items():
            # `.half()` is meant for the weight: a running mean would stall.
            if name in self._buffers and tensor.dtype != before[name].dtype and tensor.itemsize < 4:
                tensor = self._buffers[name] = before[name].to(tensor.device)
            if is_empty:
                self._fill(name, tensor)
        self._settle_tensors()
        self._materialize()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._materialize()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._materialize()
        missing, of_linear = arguments[2], ("weight", "bias")
        others = {f"{prefix}{name}" for name in self._own_tensors() if name not in of_linear}
        if f"{prefix}weight" in state_dict and others.isdisjoint(state_dict):
            missing[:] = [key for key in missing if key not in others]

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._settle_tensors()


def _mark(tensor: Tensor) -> None:
    if tensor.is_meta and type(tensor) in (Tensor, nn.Parameter):
        tensor.__class__ = _MetaParameter if isinstance(tensor, nn.Parameter) else _MetaBuffer


def _unmark(tensor: Any) -> None:
    if type(tensor) in (_MetaBuffer, _MetaParameter):
        tensor.__class__ = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor


def _discards_values(convert: Callable[[Tensor], Tensor]) -> bool:
    """Whether a function for ``Module._apply`` is ``to_empty``'s, which gives no other sign."""
    # Small integers survive any cast, and chance memory will not hold these.
    values = list(random.SystemRandom().randbytes(32))
    probe = convert(torch.tensor(values, dtype=torch.int64, device="cpu"))
    return not probe.is_meta and probe.tolist() != values


def accepts_init(tensor: Tensor) -> bool:
    """Zero the tensor, unless a loader has told ``nn.init`` to leave loaded ones alone."""
    before = version_of(tensor)
    nn.init.zeros_(tensor)
    return tensor.is_inference() or version_of(tensor) != before


def _filling(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with without_torch_function():
        result = function(*args, **kwargs or {})
        if function is torch.empty_like and args and not result.is_meta:
            head: Any
            for head in LIVE_HEADS:
                for name, tensor in head._own_tensors().items():
                    if tensor is args[0]:
                        head._fill(name, result)
                        return result
    return result


class _MetaBuffer(Tensor):
    __torch_function__: Any = classmethod(_filling)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


class _MetaParameter(nn.Parameter):
    __torch_function__: Any = classmethod(_filling)

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # Loaders rebuild a parameter in its own class.

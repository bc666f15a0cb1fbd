"""Whether a user's margin can be recorded: it must read nothing that a replay would miss.

Both checks err towards no, which costs only speed.
"""

import builtins
import dataclasses
import dis
import enum
import functools
from collections.abc import Hashable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from largemargin._torch import TorchDispatchMode, leaves_of, memory_of, version_of

_CONSTANTS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)
_PURE_PACKAGES = {"torch", "math", "largemargin", "abc", "typing", "operator", "_operator"}
_PURE_BUILTINS = {
    abs, all, any, bool, divmod, enumerate, float, int, isinstance, len, list, map, max, min,
    object, pow, range, reversed, round, sorted, str, sum, super, tuple, type, zip,
    AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError,
}  # fmt: skip
_EFFECTS = {"IMPORT_NAME", "STORE_ATTR", "STORE_GLOBAL"}
_READ_IMPLICITLY = {"__call__", "__getattr__", "__getattribute__"}
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}  # See `triton/products.py`.


class _MayChangeError(Exception):
    pass


def is_built_in(value: object) -> bool:
    return type(value).__module__.startswith("largemargin.")


def fingerprint(value: object) -> Hashable | None:
    """Return all Python values that the value's code can read; None if any may change unseen."""
    try:
        return _fingerprint(value, set())
    except _MayChangeError:
        return None


class Watcher(TorchDispatchMode):
    """Notes any op that waits for the device, uses cuBLAS, or takes a tensor from outside."""

    def __init__(self, inputs: Iterable[Tensor], may_be_random: bool) -> None:
        super().__init__()
        self.is_pure, self._may_be_random = True, may_be_random
        self._known = set(map(memory_of, inputs))
        self._device = next(iter(inputs)).device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        taken, made = leaves_of((args, kwargs)), leaves_of(result)
        if (
            # Indexing is tagged for its sake, but only a mask makes it wait.
            (_WAITS & set(op.tags) and not _is_look_up(op, taken))
            or _is_masked_write(op, taken)
            or op.overloadpacket.__name__ in _PRODUCTS
            or (torch.Tag.nondeterministic_seeded in op.tags and not self._may_be_random)
            or not self._known.issuperset(map(memory_of, taken))
            or any(tensor.device != self._device for tensor in made)
        ):
            self.is_pure = False
        self._known.update(map(memory_of, made))
        return result


def _is_look_up(op: Any, taken: list[Tensor]) -> bool:
    return op is torch.ops.aten.index.Tensor and not _has_mask(taken)


def _is_masked_write(op: Any, taken: list[Tensor]) -> bool:
    return "index_put" in op.name() and _has_mask(taken)


def _has_mask(taken: list[Tensor]) -> bool:
    return any(tensor.dtype == torch.bool for tensor in taken[1:])


def _fingerprint(value: Any, seen: set[int]) -> Hashable:
    if isinstance(value, _CONSTANTS):
        return value
    if isinstance(value, tuple):
        return tuple(_fingerprint(item, seen) for item in value)
    if isinstance(value, Tensor):
        return id(value), version_of(value)  # `Watcher` objects if an op reads it.
    if isinstance(value, (property, staticmethod, classmethod)):
        return _fingerprint(value.fget if isinstance(value, property) else value.__func__, seen)
    if id(value) in seen or _is_pure(value):
        return value if callable(value) else id(value)
    seen.add(id(value))
    if isinstance(value, type):
        members = (item for name, item in vars(value).items() if _is_read(name))
        return value, _fingerprint((*value.__bases__, *members), seen)
    if isinstance(value, FunctionType):
        return value.__code__, _fingerprint(tuple(_reach_of(value)), seen)
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return _fingerprint((type(value), *fields, *getattr(value, "__dict__", {}).values()), seen)
    raise _MayChangeError


def _is_pure(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _PURE_PACKAGES
    if not isinstance(value, (type, FunctionType, type(abs))):
        return False
    return value in _PURE_BUILTINS or str(value.__module__).partition(".")[0] in _PURE_PACKAGES


def _is_read(member: str) -> bool:
    return member in _READ_IMPLICITLY or not member.startswith(("__", "_abc_"))


def _reach_of(function: FunctionType) -> Iterable[object]:
    """Every value that the function can name without being given it."""
    for name in _global_names(function.__code__):
        yield function.__globals__.get(name, getattr(builtins, name, None))
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    yield from (value for name, value in vars(function).items() if not name.startswith("__"))


@functools.lru_cache(256)
def _global_names(code: CodeType) -> tuple[str, ...]:
    instructions = list(dis.get_instructions(code))
    if any(instruction.opname in _EFFECTS for instruction in instructions):
        raise _MayChangeError
    inner = (_global_names(item) for item in code.co_consts if isinstance(item, CodeType))
    own = (item.argval for item in instructions if item.opname == "LOAD_GLOBAL")
    return (*own, *(name for names in inner for name in names))

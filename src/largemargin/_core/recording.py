"""Replaying a pure function of tensors as a CUDA graph: three launches in place of many.

A graph freezes every Python value and every address that the function reads. So tensors are copied
in and out, and the caller's key names all else. The graphs belong to no head, which keeps them out
of copies and pickles.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from largemargin._torch import has_dispatch_mode, in_forward_ad, is_traced, memory_of, on_gpu

Tensors = dict[str, Tensor]
Results = tuple[Tensors, list[Tensor]]  # Those to copy out, and those for a `Loan`.
Function = Callable[[Tensors], Results]

_MOST_GRAPHS = 32
_MOST_KEYS = 1024
_ALIGNMENT = 16
# Recording takes as long as five plain runs. What changes at every call is never recorded, and
# more kinds of call than there are graphs do not take turns evicting each other.
_CALLS_TO_RECORD, _CALLS_TO_EVICT = 2, 64

_GRAPHS: OrderedDict[Hashable, "_Graph"] = OrderedDict()
_CALLS: OrderedDict[Hashable, float] = OrderedDict()
_LOCK = threading.RLock()
_PLAIN_THREADS: set[int] = set()


class InPlace(NamedTuple):
    """A tensor that a graph reads where it lies. The graph goes when its memory does."""

    tensor: Tensor
    share: float  # Of the room that all graphs have, which this one's own memory takes.


class Loan:
    """Results too large to copy for nothing. They leave a graph only if it is replayed again."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors

    def times(self, factor: Tensor) -> list[Tensor]:
        with _LOCK:
            return [tensor * factor for tensor in self.tensors]


def applies_to(tensor: Tensor) -> bool:
    """Whether to use `replay`. Compilers, and a user's own graph, want the plain ops."""
    return (
        not is_traced()
        and on_gpu(tensor)
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.numel() > 0
        and torch.version.hip is None
        and threading.get_ident() not in _PLAIN_THREADS
        and not (in_forward_ad() or _is_capturing(tensor.is_cuda))
    )


def replay(
    key: Hashable, function: Function, inputs: Tensors, in_place: InPlace | None = None
) -> tuple[Tensors, Loan]:
    """Return ``function(inputs)``, by a graph if such a call was made before."""
    device = next(iter(inputs.values())).device
    stream = torch.accelerator.current_stream(device.index) if device.type == "cuda" else None
    if in_place is not None:
        lying = in_place.tensor
        key = (key, memory_of(lying), lying.data_ptr(), lying.shape, lying.stride(), lying.dtype)
    key = (key, stream, torch.are_deterministic_algorithms_enabled(), *layout(inputs))
    with _LOCK:
        graph = _GRAPHS.get(key) or _record_if_due(key, function, inputs, in_place)
        if graph is not None:
            _GRAPHS.move_to_end(key)
            return graph(inputs)
    outputs, lent = function(inputs)
    return outputs, Loan(lent)


@contextmanager
def rehearsal(beside: Tensor) -> Iterator[None]:
    """Run plain ops, with no replay among them, and leave the random numbers as they were."""
    _PLAIN_THREADS.add(threading.get_ident())
    try:
        with same_random_numbers_after(beside):
            yield
    finally:
        _PLAIN_THREADS.discard(threading.get_ident())


def layout(tensors: Tensors) -> list[tuple[str, torch.Size, torch.dtype]]:
    return [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]


def generator_of(tensor: Tensor) -> torch.Generator:
    if tensor.is_cuda:
        return torch.cuda.default_generators[tensor.device.index]
    return torch.default_generator


def same_random_numbers_after(tensor: Tensor) -> AbstractContextManager[object]:
    return torch.random.fork_rng([tensor.device] if tensor.is_cuda else [])


def capture(run: Callable[[], list[Tensor]], device: torch.device) -> Callable[[], list[Tensor]]:
    """Record ``run``, and return a function that replays it into the same outputs."""
    graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
    # Streams come from two small pools, and users' own graphs are recorded on the other's.
    side = torch.cuda.Stream(device, priority=-1)
    side.wait_stream(main)
    # `torch.cuda.graph` would wait for the device, and empty the allocator's cache.
    with torch.cuda.device(device), torch.cuda.stream(side):
        # A loader's pinning thread must stay free to call CUDA meanwhile.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            outputs = run()
        finally:
            graph.capture_end()
    main.wait_stream(side)

    def again() -> list[Tensor]:
        graph.replay()
        return outputs

    return again


def _is_capturing(on_cuda: bool) -> bool:
    return on_cuda and torch.cuda.is_current_stream_capturing()


def _record_if_due(
    key: Hashable, function: Function, inputs: Tensors, in_place: InPlace | None
) -> "_Graph | None":
    calls = _CALLS[key] = _CALLS.pop(key, 0) + 1
    if len(_CALLS) > _MOST_KEYS:
        _CALLS.popitem(last=False)
    share = max(1 / _MOST_GRAPHS, 0 if in_place is None else in_place.share)
    is_watched = has_dispatch_mode() or torch.is_anomaly_enabled()
    if calls < (_CALLS_TO_RECORD if _has_room(share) else _CALLS_TO_EVICT) or is_watched:
        return None
    while _GRAPHS and not _has_room(share):
        _GRAPHS.popitem(last=False)
    _CALLS[key] = -torch.inf  # If recording fails, it is not tried again.
    try:
        graph = _GRAPHS[key] = _Graph(function, inputs, share)
    except RuntimeError:
        return None  # An error of the function's own comes up again when it is run plainly.
    del _CALLS[key]
    if in_place is not None:
        memory = in_place.tensor.untyped_storage()
        weakref.finalize(memory, _forget, key, in_place.tensor.is_cuda).atexit = False
    return graph


def _has_room(share: float) -> bool:
    return share + sum(graph.share for graph in list(_GRAPHS.values())) <= 1


def _forget(key: Hashable, on_cuda: bool) -> None:
    if not _is_capturing(on_cuda):  # It would spoil that recording. Eviction will see to it.
        _GRAPHS.pop(key, None)


def _bytes_of(tensor: Tensor) -> Tensor:
    # One number counts as contiguous whatever its stride, which a view as bytes would refuse.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class _Packing:
    """Tensors of any dtypes as one run of bytes, so that one launch copies them all."""

    def __init__(self, tensors: Tensors) -> None:
        self.places: dict[str, tuple[Any, ...]] = {}
        # Aligned like fresh memory, or kernels would be compiled anew and sum in another order.
        gap = next(iter(tensors.values())).new_empty(_ALIGNMENT, dtype=torch.uint8)
        self.gaps, size = [gap[: -x.nbytes % _ALIGNMENT] for x in tensors.values()], 0
        for (name, tensor), after in zip(tensors.items(), self.gaps, strict=True):
            like = torch.empty_like(tensor, device="meta").contiguous()
            self.places[name] = (like.dtype, like.shape, like.stride(), size // like.itemsize)
            size += like.nbytes + after.nbytes
        self.dtypes = {tensor.dtype for tensor in tensors.values()}

    def pack(self, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        parts: list[Tensor] = []
        for tensor, gap in zip(tensors.values(), self.gaps, strict=True):
            parts += _bytes_of(tensor), gap
        return torch.cat(parts, out=out)

    def read(self, packed: Tensor) -> Tensors:
        typed = {dtype: packed.view(dtype) for dtype in self.dtypes}
        return {name: typed[dtype].as_strided(*at) for name, (dtype, *at) in self.places.items()}


class _Graph:
    def __init__(self, function: Function, inputs: Tensors, share: float) -> None:
        first, self.share = next(iter(inputs.values())), share
        self._last_loan: Callable[[], Loan | None] = lambda: None

        def run() -> list[Tensor]:
            outputs, lent = function(self._inputs.read(self._given))
            self._outputs = _Packing(outputs)
            return [self._outputs.pack(outputs), *lent]

        with torch.inference_mode(False), torch.no_grad(), rehearsal(first):
            self._inputs = _Packing(inputs)
            self._given = self._inputs.pack(inputs)
            run()  # Loads every kernel, which cannot be done while recording.
            self._again = capture(run, first.device)

    def __call__(self, inputs: Tensors) -> tuple[Tensors, Loan]:
        if (earlier := self._last_loan()) is not None:
            earlier.tensors = [tensor.clone() for tensor in earlier.tensors]
        self._inputs.pack(inputs, self._given)
        packed, *lent = self._again()
        self._last_loan = weakref.ref(loan := Loan(lent))
        return self._outputs.read(packed.clone()), loan  # The next replay overwrites its own.

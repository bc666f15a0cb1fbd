"""Replaying a pure function of small tensors as a CUDA graph: three launches in place of many.

A graph freezes every Python value and every address that the function reads. So tensors are copied
in and out, and the caller's key names all else. The graphs belong to no head, which keeps them out
of copies and pickles.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from largemargin._torch import has_dispatch_mode, is_traced, on_gpu

Tensors = dict[str, Tensor]

_MOST_GRAPHS = 32
_MOST_KEYS = 1024
# Recording takes as long as five plain runs. What changes at every call is never recorded, and
# more kinds of call than there are graphs do not take turns evicting each other.
_CALLS_TO_RECORD, _CALLS_TO_EVICT = 2, 64

_GRAPHS: OrderedDict[Hashable, "_Graph"] = OrderedDict()
_CALLS: OrderedDict[Hashable, float] = OrderedDict()
_LOCK = threading.RLock()


def applies_to(tensor: Tensor) -> bool:
    """Whether to use `replay`. Compilers, and a user's own graph, want the plain ops."""
    return (
        not is_traced()
        and on_gpu(tensor)
        and type(tensor) is Tensor
        and tensor.numel() > 0
        and torch.version.hip is None
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def replay(key: Hashable, function: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
    """Return ``function(inputs)``, by a graph if such a call was made before."""
    first = next(iter(inputs.values()))
    stream = torch.cuda.current_stream(first.device).cuda_stream if first.is_cuda else 0
    key = (key, first.device, stream, torch.are_deterministic_algorithms_enabled(), *layout(inputs))
    with _LOCK:
        graph = _GRAPHS.get(key) or _record_if_due(key, function, inputs)
        if graph is not None:
            _GRAPHS.move_to_end(key)
            return graph(inputs)
    return function(inputs)


def layout(tensors: Tensors) -> list[tuple[str, torch.Size, torch.dtype]]:
    return [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]


def generator_of(tensor: Tensor) -> torch.Generator:
    if tensor.is_cuda:
        return torch.cuda.default_generators[tensor.device.index]
    return torch.default_generator


def same_random_numbers_after(tensor: Tensor) -> AbstractContextManager[object]:
    return torch.random.fork_rng([tensor.device] if tensor.is_cuda else [])


def capture(run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Record ``run``, and return a function that replays it into the same output."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()):
        # A loader's pinning thread must stay free to call CUDA meanwhile.
        side = torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            output = run()

    def again() -> Tensor:
        graph.replay()
        return output

    return again


def _record_if_due(
    key: Hashable, function: Callable[[Tensors], Tensors], inputs: Tensors
) -> "_Graph | None":
    calls = _CALLS[key] = _CALLS.pop(key, 0) + 1
    if len(_CALLS) > _MOST_KEYS:
        _CALLS.popitem(last=False)
    is_full = len(_GRAPHS) >= _MOST_GRAPHS
    is_watched = has_dispatch_mode() or torch.is_anomaly_enabled()
    if calls < (_CALLS_TO_EVICT if is_full else _CALLS_TO_RECORD) or is_watched:
        return None
    _CALLS[key] = -torch.inf  # If recording fails, it is not tried again.
    try:
        graph = _GRAPHS[key] = _Graph(function, inputs)
    except RuntimeError:
        return None  # An error of the function's own comes up again when it is run plainly.
    del _CALLS[key]
    if is_full:
        _GRAPHS.popitem(last=False)
    return graph


class _Packing:
    """Tensors of any dtypes as one run of bytes, so that one launch copies them all."""

    def __init__(self, tensors: Tensors) -> None:
        # The widest first, so that each is aligned.
        self.names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
        self.places: list[tuple[Any, ...]] = []
        size = 0
        for name in self.names:
            like = torch.empty_like(tensors[name], device="meta").contiguous()
            self.places.append((like.dtype, like.shape, like.stride(), size // like.itemsize))
            size += like.nbytes
        self.size, self.dtypes = size, {place[0] for place in self.places}

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(-(-self.size // 8) * 8, dtype=torch.uint8, device=device)

    def write(self, tensors: Tensors, out: Tensor) -> None:
        parts = [tensors[name].detach().contiguous().view(-1) for name in self.names]
        torch.cat([part.view(torch.uint8) for part in parts], out=out[: self.size])

    def read(self, packed: Tensor) -> Tensors:
        typed = {dtype: packed.view(dtype) for dtype in self.dtypes}
        return {
            name: typed[dtype].as_strided(*place)
            for name, (dtype, *place) in zip(self.names, self.places, strict=True)
        }


class _Graph:
    def __init__(self, function: Callable[[Tensors], Tensors], inputs: Tensors) -> None:
        first = next(iter(inputs.values()))

        def run() -> Tensor:
            outputs = function(self._inputs.read(self._given))
            self._outputs = _Packing(outputs)
            packed = self._outputs.empty(first.device)
            self._outputs.write(outputs, packed)
            return packed

        with torch.inference_mode(False), torch.no_grad(), same_random_numbers_after(first):
            self._inputs = _Packing(inputs)
            self._given = self._inputs.empty(first.device)
            self._inputs.write(inputs, self._given)
            run()  # Loads every kernel, which cannot be done while recording.
            self._again = capture(run, first.device)

    def __call__(self, inputs: Tensors) -> Tensors:
        self._inputs.write(inputs, self._given)
        return self._outputs.read(self._again().clone())  # The next replay overwrites its own.

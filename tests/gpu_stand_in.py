"""The GPU's route on CPU tensors: a stand-in for CUDA graphs, and a log of what a call launches."""

import contextlib
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from largemargin._core import recording

aten = torch.ops.aten
_WAITS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten._coalesce, aten.masked_select}
_WAITS |= {aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.bincount}
_WAITS |= {aten.lift_fresh}  # `torch.tensor` copies from the host.
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view}
_ALLOCATIONS |= {aten._sparse_coo_tensor_with_dims_and_tensors, aten.is_coalesced}


class _Recorder(TorchDispatchMode):
    active = None

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.overloadpacket in _WAITS:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = op(*arguments, **keywords or {})
        if not op.is_view and op.overloadpacket not in _ALLOCATIONS:
            self.calls.append((op, arguments, keywords or {}, result))
        return result


def capture(run, device):
    """As a CUDA graph does, freeze the ops, their numbers and the memory that they work on."""
    with _Recorder() as recorder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(_Recorder, "active", recorder)
        outputs = run()
    for output in outputs:
        output.fill_(255)  # A real capture runs nothing.

    @torch.inference_mode(False)
    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def again():
        for op, arguments, keywords, result in recorder.calls:
            fresh = op(*arguments, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if old is not new:
                    old.data.copy_(new)
        return outputs

    return again


class Launches(TorchDispatchMode):
    """Logs PyTorch's ops and, while `logging` is installed, Triton's kernels and the replays."""

    active = None

    def __init__(self):
        super().__init__()
        self.names, self.waits, self.products = [], [], []

    def __enter__(self):
        Launches.active = self
        return super().__enter__()

    def __exit__(self, *error):
        Launches.active = None
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result, packet = op(*arguments, **keywords or {}), op.overloadpacket
        has_mask = packet in (aten.index, aten.index_put_, aten.index_put) and any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        if packet in _WAITS or has_mask:
            self.waits.append(packet.__name__)
        if packet is aten.mm:
            self.products.append((*arguments[:2], result))
        if not (op.is_view or packet in _ALLOCATIONS or _stands_in_for_out_dtype(packet)):
            self.names.append(packet.__name__)
        return result


def _stands_in_for_out_dtype(packet):
    """A CPU widens a product's operands, which cuBLAS takes as they are."""
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "float32_product":
        frame = frame.f_back
    return packet is aten._to_copy and frame is not None


@contextlib.contextmanager
def _one_launch(name):
    if Launches.active is not None:
        Launches.active.names.append(name)
    with _disable_current_modes():
        yield


def logging(monkeypatch):
    """Have `Launches` count a kernel or a replay as one, on a GPU or without."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    for kind in (InterpretedFunction, JITFunction):

        def on_grid(self, grid, _on_grid=kind.__getitem__):
            def launch(*given, **named):
                _on_grid(self, grid)(*given, **named)

            @_one_launch(self.fn.__name__)
            def logged(*given, **named):
                if _Recorder.active is not None:
                    _Recorder.active.calls.append((launch, given, named, None))
                launch(*given, **named)

            return logged

        monkeypatch.setattr(kind, "__getitem__", on_grid)
    record = recording.capture
    monkeypatch.setattr(recording, "capture", lambda *given: _one_launch("replay")(record(*given)))

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    # Triton reads this as it defines each kernel, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LARGEMARGIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["auto", "plain", "blocked", "triton"])
def backend(request):
    """Each back end in turn. Triton's makes the GPU the default device, if there is one."""
    if request.param == "triton":
        request.getfixturevalue("triton_device")
    return request.param


@pytest.fixture
def triton_device(monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        with torch.device("cuda"):
            yield "cuda"
    else:
        from interpreter import mend_bfloat16, patch_once_a_launch, use_tensors_in_place

        mend_bfloat16(monkeypatch)
        patch_once_a_launch(monkeypatch)
        use_tensors_in_place(monkeypatch)
        yield "cpu"


@pytest.fixture
def gpu_route(triton_device, monkeypatch):
    """All that a head does on a GPU by default; without one, on CPU tensors by stand-ins."""
    import gpu_stand_in

    from largemargin import _torch
    from largemargin._core import recording

    if triton_device == "cpu":
        monkeypatch.setattr(_torch, "GPU_TYPES", {"cpu"})
        monkeypatch.setattr(recording, "capture", gpu_stand_in.capture)
    for cache in ("_GRAPHS", "_CALLS"):
        monkeypatch.setattr(recording, cache, type(getattr(recording, cache))())
    gpu_stand_in.logging(monkeypatch)
    return triton_device

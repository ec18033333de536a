"""The two places where the CUDA back end's tests run: the warp emulator and a real GPU."""

import pytest
import torch


def emulator(**options):
    from cuda_emulator import emulated_gpu  # skips the test if something is missing

    return emulated_gpu(**options)


def require_gpus(count=1):
    if torch.cuda.device_count() < count:
        pytest.skip("needs a GPU" if count == 1 else f"needs {count} GPUs")
    pytest.importorskip("comet_graph.codec.cuda", reason="needs CuPy", exc_type=ImportError)


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    """Where to put tensors so that they reach the CUDA back end."""
    if request.param == "emulated":
        with emulator():
            yield "cpu"
    else:
        require_gpus()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield "cuda"

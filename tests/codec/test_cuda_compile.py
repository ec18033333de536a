"""Every kernel compiles with NVRTC, and what comes out suits a GPU. None is needed."""

import re
import sys
from unittest import mock

import pytest
import torch

from comet_graph.codec import backends, reference
from comet_graph.codec.chain import Link, Program
from comet_graph.errors import CometError, CometWarning

cuda = pytest.importorskip("comet_graph.codec.cuda", reason="needs CuPy and NVRTC", exc_type=ImportError)
compiler, jobs = cuda.compiler, cuda.jobs

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
TYPES = {
    "encode.cu": FLOATS,
    "decode.cu": FLOATS,
    "statistics.cu": FLOATS,
    "typical.cu": FLOATS,
    "norm_forward.cu": FLOATS,
    "norm_backward.cu": FLOATS,
    "norm_vectors.cu": FLOATS,
    "masks.cu": (*FLOATS, torch.bool),
    "offsets.cu": (torch.int64,),
    "pointwise.cu": [
        Program((dtype, dtype, torch.bool), (Link("mask", (0, 2), dtype), Link("mul", (1, 3), torch.float32)), (3, 4))
        for dtype in FLOATS
    ],
}
KERNELS = {kernel.name: kernel for kernel in vars(jobs).values() if isinstance(kernel, jobs.EntryPoint)}


def test_every_file_is_covered():
    assert {file.name for file in compiler.SOURCES.glob("*.cu")} == set(TYPES)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("file", TYPES)
def test_kernels_compile(file, architecture):
    found = set()
    # Where there is a driver, newer NVRTCs keep a cache, and a hit prints no report.
    uncached = ["--no-cache"] if compiler.nvrtc.getVersion() >= (12, 9) else []
    for dtype in TYPES[file]:
        compiled = compiler.run_nvrtc(file, dtype, architecture, "--ptxas-options=-v", *uncached)
        ptx, log = compiled.ptx.decode(), compiled.log
        assert compiled.cubin.startswith(b"\x7fELF")
        assert "warning" not in log, log

        entries = re.findall(r"\.entry (\w+)\(\s*\.param \.align 8 \.b8 \w+\[(\d+)\]\s*\)", ptx)
        assert {name: int(size) for name, size in entries} == {name: KERNELS[name].job.size for name, _ in entries}
        found |= {name for name, _ in entries}

        spills = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
        assert len(spills) >= len(entries) and set(spills) == {("0", "0", "0")}, log
        # Room for 24 warps on a multiprocessor, or for the 12 that sm_75's shared memory holds.
        assert max(map(int, re.findall(r"Used (\d+) registers", log))) <= (168 if architecture == "sm_75" else 80), log

        # Any of these could round differently from the CPU. So could a mul or add without .rn, which may be fused.
        assert not re.findall(r"\bfma\.|\.ftz|\.approx|\.full|\b(?:mul|add|sub)\.f32", ptx)
        if file in ("encode.cu", "statistics.cu", "masks.cu", "pointwise.cu"):
            assert re.search(r"ld\.global\S*\.v4\.[ubf]32", ptx)
        if file in ("decode.cu", "masks.cu", "pointwise.cu"):
            assert re.search(r"st\.global\S*\.v4\.[ub]32", ptx)
    assert found == {name for name, kernel in KERNELS.items() if kernel.file == file}


def test_a_chain_of_every_activation_stays_in_registers():
    names = [kind + end for kind in ("silu", "gelu", "gelu_tanh") for end in ("", "_gradient")]
    links = tuple(Link(name, (at + 1, 0)[: 1 + at % 2], torch.bfloat16) for at, name in enumerate(names))
    compiled = compiler.run_nvrtc("pointwise.cu", Program((torch.bfloat16,) * 2, links, (7,)), "sm_90")
    assert compiled.cubin and b".local" not in compiled.ptx


def test_machine_code_is_cached_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "run_nvrtc", mock.Mock(wraps=compiler.run_nvrtc))
    first, other, again = (compiler.compile_source("masks.cu", FLOATS[kind], "sm_80").cubin for kind in (0, 1, 0))
    assert first == again != other and compiler.run_nvrtc.call_count == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(next((tmp_path / "comet-graph").iterdir())))  # a file, so not writable
    assert compiler.compile_source("masks.cu", FLOATS[0], "sm_80").cubin == first


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    assert compiler.architecture_for(80) == "sm_80"
    compiled = compiler.run_nvrtc("offsets.cu", torch.int64, compiler.architecture_for(990))
    assert not compiled.cubin and b".entry pack_offsets" in compiled.ptx


def test_refusals_say_what_to_do():
    with pytest.raises(CometError, match=r"capability 2\.0.*cuda12"):
        compiler.architecture_for(20)
    with pytest.raises(CometError, match=r"offsets\.cu for sm_1\b.*same CUDA version"):
        compiler.run_nvrtc("offsets.cu", torch.int64, "sm_1")


def test_cuda_tensors_get_the_kernels():
    assert backends._device_backend.__wrapped__("cuda") is cuda


@pytest.mark.parametrize("missing", ["CuPy", "NVRTC"])
def test_the_reference_takes_over_with_a_warning(missing, monkeypatch):
    monkeypatch.delitem(sys.modules, cuda.__name__)
    if missing == "CuPy":
        monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    else:
        monkeypatch.setattr(compiler.nvrtc, "getVersion", mock.Mock(side_effect=RuntimeError("no libnvrtc")))
    with pytest.warns(CometWarning, match=r"pip install 'comet-graph\[cuda1[23]\]'"):
        assert backends._device_backend.__wrapped__("cuda") is reference

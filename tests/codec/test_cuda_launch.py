"""The CUDA back end's host side, in the emulator: late sizes, streams, threads, and indices past 32 bits."""

import copy
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import codec_cases as cases
import pytest
import torch
from cuda_emulator import CONTEXT, Gpu, Stream, cuda, emulated_gpu

from comet_graph import codec
from comet_graph.codec import Grid, reference
from comet_graph.codec.layout import layout_of
from comet_graph.codec.packed import Buffer
from comet_graph.errors import CometError

X = torch.randn(4096, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def gpu():
    with emulated_gpu() as gpu:
        yield gpu


def allocated(packed):
    return packed.buffer.data.untyped_storage().nbytes()


def assert_holds(packed, x=X):
    assert (codec.decompress(packed) - x).abs().max() <= 0.1


def test_nothing_waits_until_a_size_is_asked_for(gpu):
    packed = codec.compress(X, 0.1)
    assert_holds(packed)
    codec.statistics(X)
    codec.apply_mask(codec.pack_mask(X), X)
    assert not gpu.waits and allocated(packed) > X.nbytes
    assert packed.nbytes == allocated(packed) < X.nbytes / 4
    assert len(gpu.waits) == 1
    assert_holds(packed)


@pytest.mark.parametrize("later", [lambda packed: codec.compress(X, 0.1), codec.decompress])
def test_a_later_call_gives_finished_scratch_back(gpu, later):
    packed = codec.compress(X, 0.1)
    gpu.catch_up()
    later(packed)
    assert allocated(packed) < X.nbytes / 4 and not gpu.waits
    assert_holds(packed)


def test_release_scratch(gpu):
    cuda.release_scratch()  # before any launch
    packed = codec.compress(X, 0.1)
    gpu.catch_up()
    cuda.release_scratch()
    assert allocated(packed) < X.nbytes / 4


def test_scratch_stays_bounded_when_the_host_runs_ahead(gpu, monkeypatch):
    monkeypatch.setattr(cuda.scratch, "BACKLOG_BYTES", 2 * X.nbytes)
    held = []
    for number in range(10):
        held.append(codec.compress(X * number, 0.1))
        assert sum(allocated(packed) > X.nbytes for packed in held) <= 2
    assert gpu.waits and min(gpu.waits) >= 1, "the GPU must have newer work whenever the host waits"
    for number, packed in enumerate(held):
        assert_holds(packed, X * number)


def learn(gpu, x, sites):
    for site in sites:
        codec.encode(x, Grid(0.2), site=site)
    gpu.catch_up()
    gpu.waits.clear()


def test_a_site_gets_the_room_that_it_needed_before_and_never_waits(gpu, monkeypatch):
    monkeypatch.setattr(cuda.scratch, "BACKLOG_BYTES", 0)
    x = X.repeat(8)
    learn(gpu, x, range(6))
    for _ in range(3):
        held = [codec.encode(x.flip(0), Grid(0.2), site=site) for site in range(6)]
        rooms = [packed.buffer.data.data_ptr() for packed in held]
        assert all(allocated(packed) < x.nbytes / 4 and packed.expected_bytes < x.nbytes / 5 for packed in held)
        assert_holds(held[0], x.flip(0))
        gpu.catch_up()
        cuda.release_scratch()
        assert rooms == [packed.buffer.data.data_ptr() for packed in held], "a good forecast needs no copy"
    assert not gpu.waits and not gpu.slab_bytes()


@pytest.mark.parametrize("coder", ["blocks", "entropy"])
@pytest.mark.parametrize("scale", [1.3, 40.0, 1e30])
def test_data_that_overflows_its_room_loses_nothing(gpu, scale, coder):
    x = X.repeat(3)
    learn(gpu, x / 4, ["a"])
    with cases.using(reference):
        expected = codec.encode(x * scale, Grid(0.2), coder)
    packed = codec.encode(x * scale, Grid(0.2), coder, site="a")
    assert 4 * packed.buffer.storage.limit < expected.nbytes
    assert_holds(packed, x * scale)  # from both places
    gpu.catch_up()
    assert_holds(packed, x * scale)  # and after they were joined
    assert not gpu.waits and allocated(packed) == packed.expected_bytes == expected.nbytes
    assert not packed.buffer.data[-32:].any()
    assert allocated(codec.encode(x * scale, Grid(0.2), coder, site="a")) >= expected.nbytes


def test_every_limit_around_the_end_of_the_data(gpu, monkeypatch):
    learn(gpu, X, ["a"])
    size = codec.compress(X, 0.1).nbytes
    for limit in range(size - 48, size + 8, 4):
        monkeypatch.setattr(cuda.scratch, "MARGIN", (limit + 1) / size)
        packed = codec.encode(X, Grid(0.2), site="a")
        assert packed.nbytes == size and not packed.buffer.data[-32:].any()
        assert_holds(packed)


@pytest.mark.parametrize("short_of", ["host_bytes", "pinnable_bytes"])
def test_without_pinned_memory_a_site_gets_scratch(gpu, short_of):
    setattr(gpu, short_of, 1000)
    learn(gpu, X, ["a"])
    packed = codec.encode(X * 1e30, Grid(0.2), site="a")
    assert allocated(packed) > X.nbytes
    assert_holds(packed, X * 1e30)


@pytest.mark.parametrize("short_of", ["host_bytes", "pinnable_bytes"])
def test_incompressible_data_keeps_within_the_budget_for_overflows(gpu, monkeypatch, short_of):
    """The budget takes 16 of the 20 overflows."""
    budget = 16 * X.nbytes
    monkeypatch.setattr(cuda.overflow, "_SMALLEST_SLAB", X.nbytes)
    setattr(gpu, short_of, budget / cuda.overflow.HOST_SHARE if short_of == "host_bytes" else budget)
    learn(gpu, X, range(20))
    held = []
    for site in range(20):
        held.append(codec.encode(X * 1e30 * (site + 1), Grid(0.2), site=site))
        assert gpu.slab_bytes() <= budget and allocated(held[-1]) < X.nbytes / 2
    assert len(gpu.waits) == 1 and gpu.waits[0] >= 8, "one wait, with work left for the GPU"
    for site, packed in enumerate(held):
        assert_holds(packed, X * 1e30 * (site + 1))
    gpu.catch_up()
    cuda.release_scratch()
    assert not gpu.slab_bytes()


def test_an_overflow_outlives_its_code_until_no_stream_can_touch_it(gpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, stream: None)
    home, other, guarded = gpu.current_stream, Stream(gpu), []
    monkeypatch.setattr(cuda.overflow, "guard", lambda block, place: guarded.append(gpu.current_stream))
    learn(gpu, X, ["a"])
    packed = codec.encode(X * 9, Grid(0.2), site="a")
    with gpu.on(other):
        assert_holds(packed, X * 9)
        del packed
        cuda.release_scratch()
        assert gpu.slab_bytes(), "the encoder may still be running"
        gpu.catch_up()
        cuda.release_scratch()
    assert guarded == [other, home] and not gpu.slab_bytes()


def test_more_tensors_than_slots(gpu, monkeypatch):
    monkeypatch.setattr(cuda.scratch, "SLOTS", 3)
    inputs = [X[: 400 * number] for number in range(1, 11)]
    held = [codec.compress(x, 0.1) for x in inputs]
    with cases.using(reference):
        assert [packed.nbytes for packed in held[::-1]] == [codec.compress(x, 0.1).nbytes for x in inputs[::-1]]


def test_dropping_a_packed_tensor_frees_its_scratch(gpu):
    packed = codec.compress(X, 0.1)
    storage = weakref.ref(packed.buffer.data.untyped_storage())
    del packed
    assert storage() is None
    assert codec.compress(X, 0.1).nbytes < X.nbytes / 4


def test_running_out_of_memory_loses_nothing(gpu, monkeypatch):
    packed = codec.compress(X, 0.1)

    def no_room(x, size):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(torch.Tensor, "new_empty", no_room)
        packed.buffer.settle()
    assert packed.nbytes < X.nbytes / 4
    assert_holds(packed)


def test_a_copy_is_settled_and_independent(gpu):
    twin = copy.deepcopy(codec.compress(X, 0.1))
    assert type(twin.buffer) is Buffer and allocated(twin) < X.nbytes / 4
    assert_holds(twin)


def test_reading_on_another_stream(gpu, monkeypatch):
    home, other, events = gpu.current_stream, Stream(gpu), []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, stream: events.append(("guarded for", stream)))
    copy_ = torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *x: events.append(("copied on", gpu.current_stream)) or copy_(*x))
    packed = codec.compress(X, 0.1)
    gpu.catch_up()
    with gpu.on(other):
        assert_holds(packed)
    assert [launch.stream for launch in gpu.launches] == [home, other]
    assert events == [("copied on", home), ("guarded for", other)] and other.waited_for == [home]


@pytest.mark.parametrize("context", [0, CONTEXT + 1], ids=["none", "another GPU's"])
def test_launching_from_a_thread_with_a_different_context(gpu, context):
    packed = codec.compress(X, 0.1)

    def decode():
        gpu.ctxSetCurrent(context)
        assert_holds(packed)
        return gpu.ctxGetCurrent()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(decode).result() == context


def test_graph_capture_is_refused(gpu):
    gpu.capturing = True
    with pytest.raises(CometError, match="CUDA graph"):
        codec.compress(X, 0.1)


def test_the_stand_in_driver_has_cupys_signatures():
    from cupy.cuda import driver, runtime

    names = ("launchKernel", "moduleLoadData", "moduleGetFunction", "ctxGetCurrent", "ctxSetCurrent")
    others = ("setDevice", "free")
    for real in (*(getattr(driver, name) for name in names), *(getattr(runtime, name) for name in others)):
        declared = real.__doc__.split("(")[1].split(")")[0]  # Cython puts the signature first
        ours = inspect.signature(getattr(Gpu, real.__name__)).parameters
        assert len(ours) - 1 == (declared.count(",") + 1 if declared else 0), real.__doc__


@pytest.mark.parametrize("strides", [(1536, 1, 192, 24), (1536, 64, 8, 1)], ids=["channels-last", "contiguous"])
def test_decoding_past_element_four_billion(strides):
    """Every entry of the directory points at one chunk, so that the tensor is huge but its bytes are not."""
    shape = torch.Size((2**32 // 1536 + 4, 24, 8, 8))
    grid, layout = Grid(torch.linspace(0.1, 1, 24), seed=3), layout_of(shape, strides, True)
    with cases.using(reference):
        chunk = codec.compress(X[:1024], 0.1).buffer.data[4:]
        directory = torch.full((layout.chunks,), layout.chunks, dtype=torch.int32).view(torch.uint8)
        packed = codec.Packed(Buffer(torch.cat([directory, chunk])), layout, torch.float16, grid, "blocks")
        rows = (shape[0] - 6, shape[0])
        expected = codec.decode(packed, rows)
    with emulated_gpu():
        cases.assert_same(codec.decode(packed, rows), expected)

"""What only a real GPU can show: streams, the allocator, several devices, offloading and very large tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda_places import require_gpus
from region_cases import resnet

import comet_graph
from comet_graph import codec
from comet_graph.runtime.storage.spill import SpillStore

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 10**9  # about half a second


@pytest.fixture
def x():
    """16 MiB. The kernels are loaded by then, since loading waits for the GPU."""
    require_gpus()
    x = torch.randn(2**22, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    assert_round_trip(x)
    return x


def assert_close(restored, x):
    assert restored.device == x.device and (restored.double() - x.double()).abs().max() <= 0.1


def assert_round_trip(x):
    packed = comet_graph.compress(x, 0.1)
    assert_close(comet_graph.decompress(packed), x)
    assert packed.nbytes < x.nbytes / 2
    assert_close(comet_graph.decompress(packed), x)


def test_the_host_does_not_wait_for_the_stream(x):
    for _ in range(2):  # the first round leaves blocks in the allocator's cache, since cudaMalloc may wait
        restored = None
        torch.cuda.synchronize()
        torch.cuda._sleep(BUSY_CYCLES)
        busy = torch.cuda.current_stream().record_event()
        restored = comet_graph.decompress(comet_graph.compress(x, 0.1))
    assert not busy.query()
    assert_close(restored, x)


def test_scratch_is_given_back_although_the_host_runs_ahead(x):
    from comet_graph.codec.cuda.scratch import BACKLOG_BYTES

    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda._sleep(BUSY_CYCLES)
    held = [comet_graph.compress(x, 1.0) for _ in range(64)]
    peak = torch.cuda.max_memory_allocated() - before
    rounding = len(held) * 2**20  # the allocator may add up to 1 MiB to a block
    assert peak <= sum(packed.nbytes for packed in held) + rounding + BACKLOG_BYTES + 3 * x.nbytes


def test_overflow_into_pinned_memory(x):
    assert codec.encode(x * 0, codec.Grid(0.2), site="overflows").nbytes < x.nbytes / 100
    torch.cuda._sleep(BUSY_CYCLES)
    packed = codec.encode(x, codec.Grid(0.2), site="overflows")
    assert_close(codec.decode(packed), x)  # from both places
    assert packed.nbytes > x.nbytes / 10
    assert_close(codec.decode(packed), x)


def test_kernels_run_on_the_current_stream(x):
    side, home = torch.cuda.Stream(), torch.cuda.current_stream()
    late = torch.zeros_like(x)
    side.wait_stream(home)
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY_CYCLES)
        packed = comet_graph.compress(late.copy_(x), 0.1)
    assert_close(comet_graph.decompress(packed), x)


def test_threads_that_have_no_context_yet(x):
    with ThreadPoolExecutor(4) as pool:
        held = list(pool.map(lambda _: comet_graph.compress(x, 0.1), range(16)))
    with ThreadPoolExecutor(4) as pool:
        for restored in pool.map(comet_graph.decompress, held):
            assert_close(restored, x)


def test_a_gpu_that_is_not_the_current_one(x):
    require_gpus(2)
    assert_round_trip(x.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    assert_round_trip(x)


def test_offloading_and_fetching(x):
    spill_store = SpillStore()
    spilled = [spill_store.put(x + 0), spill_store.put(comet_graph.compress(x, 0.1))]
    torch.full_like(x, 7.0)  # would take the first tensor's memory if that were free already
    for item in spilled:
        item.start()
    assert torch.equal(spilled[0].wait(), x)
    assert_close(comet_graph.decompress(spilled[1].wait()), x)


@pytest.mark.filterwarnings("ignore:.*folded", "ignore:.*prototype")
def test_a_settled_step_reads_nothing_back(tmp_path, monkeypatch):
    require_gpus()
    twin = resnet()
    net, batches = twin.rewrite(tmp_path).cuda(), [twin.batch(seed).cuda() for seed in range(12)]
    try:
        for step, batch in enumerate(batches):
            if step == len(batches) - 1:
                torch.cuda.set_sync_debug_mode("error")  # which doesn't see the next two
                monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: event.query() or pytest.fail("wait"))
                monkeypatch.setattr(torch.cuda.Stream, "synchronize", lambda stream: pytest.fail("wait"))
            net(batch).square().mean().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.grad.isfinite().all() for weight in net.parameters())


def test_more_elements_than_an_int32_counts():
    require_gpus()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    x = torch.zeros(2**21 + 8, 1024, dtype=torch.float16, device="cuda")
    rows = (len(x) - 16, len(x))
    tail = x[rows[0] :].normal_()
    assert_close(codec.decode(comet_graph.compress(x, 0.1), rows), tail)
    assert torch.equal(codec.unpack_mask(codec.pack_mask(x), rows), tail > 0)
    assert codec.statistics(x)[2] == tail.abs().max()

"""The emulator notices the mistakes that it claims to."""

import struct

import pytest
import torch
from cuda_emulator import Fault, cuda, emulated_gpu

SOURCE = """
struct Job { int* data; long long mistake; };
extern "C" __global__ void sample(const Job job) {
    __shared__ int cells[4 * 32];
    int lane = threadIdx.x % 32, *row = cells + (job.mistake == 7 ? 0 : threadIdx.x - lane);
    if (job.mistake == 1) job.data[64] = 0;
    if (job.mistake == 2) job.data[0] = job.data[-1];
    if (job.mistake == 3) __stwb((uint4*)(job.data + 1), uint4{});
    if (job.mistake == 4 && lane == 5) return;
    if (job.mistake != 5 || lane) row[lane] = lane;
    if (job.mistake == 6) __ballot_sync(0xffffffff, true);
    else __syncwarp();
    int mirrored = row[31 - lane];
    if (threadIdx.x == 0) job.data[1 + atomicAdd(job.data, 1)] = blockIdx.x + mirrored - 31;
}
"""
FAULTS = (
    *("write out of bounds", "read out of bounds", "misaligned", "diverged"),
    *("unwritten shared memory", "race between lanes", "race between warps"),
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    file = tmp_path_factory.mktemp("kernel") / "sample.cu"
    file.write_text(SOURCE)

    def launch(mistake):
        data = torch.zeros(66, dtype=torch.int32)[:64]
        with emulated_gpu():
            kernel = cuda.device.EntryPoint(str(file), "sample", struct.Struct("Pq"))
            cuda.device.Device(0).launch(kernel, torch.int32, 40, data.data_ptr(), mistake)
        return data

    return launch


def test_blocks_run_once_each_in_shuffled_order(run):
    order = run(0)[1:11].tolist()
    assert order != sorted(order) == list(range(10))


@pytest.mark.parametrize(("mistake", "message"), list(enumerate(FAULTS, 1)))
def test_mistakes_are_caught(run, mistake, message):
    with pytest.raises(Fault, match=message):
        run(mistake)

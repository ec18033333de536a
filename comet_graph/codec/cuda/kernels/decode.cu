// Decodes a range of elements, a chunk to a warp.
#include "decoder.cuh"

struct ActivatedJob {
    DecodeJob code;
    int silu;
};

KERNEL decode(const ActivatedJob whole) {
    __shared__ Tile tiles[WARPS];
    const DecodeJob& job = whole.code;
    if (job.first_chunk + warp_in_grid() >= job.last_chunk) return;
    Tile& tile = tiles[warp_in_group()];
    u32 chunk = job.first_chunk + warp_in_grid();
    decode_chunk(job, chunk, tile);
#pragma unroll 1
    for (int slot = 0; whole.silu && slot < 32; ++slot) tile.mine(slot) = from_float(silu(to_float(tile.mine(slot))));
    store_tile(tile, job.shape, chunk, job.out, job.start, job.stop);
}

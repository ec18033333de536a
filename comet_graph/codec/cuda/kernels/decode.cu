// Decodes a range of elements, a chunk to a warp.
#include "decoder.cuh"

KERNEL decode(const DecodeJob job) {
    __shared__ Tile tiles[WARPS];
    if (job.first_chunk + warp_in_grid() >= job.last_chunk) return;
    Tile& tile = tiles[warp_in_group()];
    u32 chunk = job.first_chunk + warp_in_grid();
    decode_chunk(job, chunk, tile);
    store_tile(tile, job.shape, chunk, job.out, job.start, job.stop);
}

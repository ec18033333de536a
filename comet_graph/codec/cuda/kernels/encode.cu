// Encodes a tensor in one pass, a chunk to a warp.
#include "encoder.cuh"

KERNEL encode(const EncodeJob job) {
    __shared__ Tile tiles[WARPS];
    if (warp_in_grid() < job.chunks) encode_chunk(job, warp_in_grid(), tiles[warp_in_group()]);
}
